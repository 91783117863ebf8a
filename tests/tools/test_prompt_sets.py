"""Prompt sets, as they are published and as spreadsheets export them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlxspec
from mlxspec._api import load_core
from mlxspec._tools.prompt_sets import formats
from mlxspec._tools.prompt_sets.entry import Entry
from mlxspec._tools.prompt_sets.read import read_entries
from mlxspec._tools.prompt_sets.tokens import EntryEncoder

PROMPTS = ["A café, please", "Two"]
LINES = '{"prompt": "A café, please"}\n\n{"prompt": "Two", "category": "x"}\n'
ARRAY = json.dumps([{"prompt": PROMPTS[0]}, PROMPTS[1]], indent=2)
WEATHER = {"name": "weather", "parameters": {"type": "object"}}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")

    def entries(name, data):
        (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_entries(folder / name)

    return entries


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("p.jsonl", LINES),
        ("p.jsonl", LINES.replace("\n", "\r\n").encode("utf-8-sig")),
        ("p.txt", LINES.encode("utf-16")),
        ("p.jsonl", LINES.encode("cp1252")),
        ("p.jsonl.gz", gzip.compress(LINES.encode())),
        ("p.jsonl.bz2", bz2.compress(LINES.encode())),
        ("p.txt.xz", lzma.compress("\n".join(PROMPTS).encode())),
        ("p.json", ARRAY),
        ("p.json", f"```json\n{ARRAY}\n```\n"),
        ("p.jsonl", ARRAY),
        ("p.json", "\n".join(json.dumps({"prompt": prompt}, indent=2) for prompt in PROMPTS)),
        ("p.json", json.dumps({"version": 1, "data": [{"Question": prompt} for prompt in PROMPTS]})),
        ("p.json", json.dumps({"prompts": PROMPTS})),
        ("p.txt", "A café, please\r\r Two \r"),
        ("p.yaml", "# Mine\n- A café, please\n- prompt: Two\n"),
        ("p", "- prompt: A café, please\n- prompt: Two\n"),
        ("p.rtf", "{\\rtf1\\ansi\\ansicpg1252{\\fonttbl\\f0 Menlo;}\n\\f0 A caf\\'e9, please\\\nTwo}"),
        ("p.csv", 'id,Prompt\r\n1,"A café, please"\r\n,\r\n2,Two\r\n'.encode("utf-8-sig")),
        ("p.csv", "sep=;\nPrompts;\n\nid;prompt;\n1;A café, please;\n2;Two;\n".encode("cp1252")),
        ("p.csv", "prompt\nA café, please\nTwo"),
        ("p.csv", '"A café, please"\nTwo'),
        ("p.csv.gz", gzip.compress('n,question\n1,"A café, please"\nn,question\n2,Two'.encode())),
        ("p.tsv", "prompt\tcategory\nA café, please\ta\nTwo\n"),
        ("p.txt", "category\tprompt\r\na\tA café, please\r\nb\tTwo\r\n".encode("utf-16")),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_each_form_gives_the_same_prompts(read, name, data):
    assert [entry.prompt for entry in read(name, data)] == PROMPTS


def test_a_pipe_is_read():
    reader, writer = os.pipe()
    os.write(writer, gzip.compress(LINES.encode()))
    os.close(writer)
    assert [entry.prompt for entry in read_entries(Path(f"/dev/fd/{reader}"))] == PROMPTS
    os.close(reader)


@pytest.mark.parametrize("line", ["Define these: input, output, text", "What is a prompt, a question, a query?"])
def test_plain_text_that_lists_column_names_is_not_a_table(read, line):
    assert [entry.prompt for entry in read("p.txt", f"{line}\nTwo")] == [line, "Two"]


CELL = st.text('aé ,;|\t"\n', min_size=1).map(str.strip).filter(bool)


@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=4), st.sampled_from(",;\t"), st.booleans())
def test_whatever_the_csv_module_writes_is_read_back(read, rows, delimiter, quote_all):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL)
    writer.writerows([("notes", "prompt"), *rows])
    assert [entry.prompt for entry in read("p.csv", text.getvalue())] == [prompt for _, prompt in rows]


def test_a_long_cell_is_read_and_the_csv_modules_limit_is_left_as_it_was(read):
    limit = csv.field_size_limit()
    assert read("p.csv", "id,prompt\n1," + "a" * 2 * limit)[0].prompt == "a" * 2 * limit
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"instruction": "Translate.", "input": "Salut", "output": "Hi"}, "Translate.\n\nSalut"),
        ({"instruction": "Count.", "input": ""}, "Count."),
        ({"question": "Which?", "choices": ["x", "y"], "answer": 0}, "Which?\n\nA. x\nB. y"),
        ({"prompt": "Hi", "messages": None}, "Hi"),
        ({"text": "Hi"}, "Hi"),
        ({"turns": ["Hi", "Again"]}, "Hi"),
        ({"system": "Be brief.", "prompt": "Hi"}, [{"role": "system", "content": "Be brief."}, user("Hi")]),
        ({"messages": [user("Hi"), {"role": "assistant", "content": "Hello"}]}, [user("Hi")]),
        ({"messages": [user([{"type": "text", "text": "Hi"}]) | {"name": None}]}, [user("Hi")]),
        ({"messages": json.dumps([user("Hi")])}, [user("Hi")]),
        ({"custom_id": "1", "body": {"messages": [user("Hi")]}}, [user("Hi")]),
        ({"conversations": [{"from": "Human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]}, [user("Hi")]),
    ],
)
def test_published_schemas(read, record, prompt):
    assert [entry.prompt for entry in read("p.jsonl", f"{json.dumps(record)}\n" * 2)] == [prompt] * 2


def test_what_is_not_used_is_named(read, notices):
    read("p.jsonl", '{"turns": ["Hi", "Again"], "reference": "x"}')
    assert 'from "turns"' in notices.text and "not used: reference" in notices.text and "Only the first" in notices.text
    notices.clear()
    read("p.jsonl", LINES)
    assert not notices.text


@pytest.mark.parametrize(
    "tools",
    [
        [{"type": "function", "function": WEATHER}],
        json.dumps([WEATHER]),
        [{"name": "weather", "input_schema": {"type": "object"}}],
    ],
)
def test_tools_are_kept(read, tools):
    (entry,) = read("p.json", json.dumps({"prompt": "Hi", "tools": tools}))
    assert entry.tools == [{"type": "function", "function": WEATHER}]


def test_tools_reach_the_template_or_the_user_is_told(checkpoint, tmp_path, notices):
    def encoded(folder):
        core = load_core(folder, backend="stock")
        return bytes(EntryEncoder(core, 1000)(Entry("Hi", tools=[{"type": "function", "function": WEATHER}])))

    folder = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    assert b"weather" not in encoded(folder) and "leaves them out" in notices.text
    (folder / "chat_template.jinja").write_text("{{ tools[0].function.name if tools }}:{{ messages[0].content }}")
    assert encoded(folder) == b"weather:Hi"


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("p.jsonl", LINES + '{"prompt": \n{"prompt": "a"}', "Line 4 .* not valid JSON"),
        ("p.json", '[\n"a",\n"b"\n"c"]', "Line 4 .* not valid JSON"),
        ("p.jsonl", LINES + '{"title": "a"}', "Line 4 .* no prompt. Its fields are: title"),
        ("p.jsonl", '{"instruction": "", "input": "a"}', "no prompt"),
        ("p.jsonl", "\n", "no prompts"),
        ("p.jsonl", '[{"role": "Narrator"}]', "role 'Narrator'"),
        ("p.jsonl", '[{"role": "user", "text": "a"}]', 'no "content"'),
        ("p.jsonl", json.dumps([user([{"type": "image_url", "image_url": "x"}])]), "image"),
        ("p.jsonl", '{"prompt": "a", "tools": ["weather"]}', "tools"),
        ("p.csv", "id,prompt\n1,a\n2,b, c\n", "Line 3 .* more cells"),
        ("p.csv", 'id,prompt\n1,"a\n2,b\n', "Line 2 .* not valid CSV"),
        ("p.csv", "id,prompt\n1,a\n2,\n", "Line 3 .* no prompt"),
        ("p.csv", "Nr;Frage\n1;Wo?\n", "no column named"),
        ("p.csv", "prompt,prompt\na,b\n", "two columns"),
        ("p.yaml", "- [a\n", "not valid YAML"),
        ("p.yaml", "- No\n", "Entry 1 .* not text"),
        ("p.jsonl.gz", gzip.compress(LINES.encode())[:-9], "Cannot unpack"),
        ("p.parquet", b"PAR1\0\0", "Parquet"),
        ("p.xlsx", b"PK\3\4\0", "Excel"),
        ("p.jsonl", "<!DOCTYPE html>\n<html>", "HTML"),
        ("p.jsonl", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("p.toml", 'prompts = ["a"]', "TOML"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_what_cannot_be_read_is_named(read, name, data, words):
    with pytest.raises(mlxspec.MlxspecError, match=words):
        read(name, data)


def test_the_size_limit_holds_after_unpacking(read, monkeypatch):
    monkeypatch.setattr(formats, "MAX_BYTES", 1000)
    with pytest.raises(mlxspec.MlxspecError, match="more than"):
        read("p.txt.gz", gzip.compress(b"a\n" * 501))
