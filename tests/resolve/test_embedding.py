"""A conversion keeps the input embedding wide where rounding would blur the markers of the chat template."""

import io
import json
import shutil

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from support import tiny
from support.hub_stand_in import serving
from support.oracles import PROMPT, plain

import mlxspec
from mlxspec._resolve import inventory

START, END, UNUSED = 254, 255, 250  # The template names the first two.


def with_close_rows(name, folder, share=0.03, token=START, **options):
    """The row of `token` differs from that of <|im_end|> by this share. At 4 bits, rounding moves a row by 9%."""

    def edit(tensors):
        (table,) = (x for key, x in tensors.items() if key.endswith(("embed_tokens.weight", "wte.weight")))
        table[token] = table[END] + share * table[token]
        return tensors

    return tiny.write(name, folder, edit=edit, **options)


@pytest.fixture
def convert(cli, tmp_path):
    def run(source, *flags):
        outcome = cli("convert", "--hf-path", source, "--mlx-path", tmp_path / "out", "-q", *flags)
        assert outcome.status == 0, outcome.err
        return tmp_path / "out", outcome.err

    return run


@pytest.mark.parametrize(
    ("name", "dtype", "flags"),
    [("llama_tied", "bfloat16", []), ("llama", "float32", ["--q-mode", "mxfp4"]), ("qwen3_5", "float16", [])],
)
def test_close_markers_stay_apart_and_the_output_matrix_stays_narrow(convert, tmp_path, name, dtype, flags):
    source = with_close_rows(name, tmp_path / "source", dtype=dtype, shards=2)
    folder, notes = convert(source, *flags)
    assert "input embedding keeps 8 bits" in notes

    def text_model(path):
        network = mlx_lm.load(str(path))[0]
        return network.get("language_model", network)

    def difference(network):
        rows = np.array(network.model.embed_tokens(mx.array([START, END])).astype(mx.float32))
        return rows[0] - rows[1]

    original, ours = text_model(source), text_model(folder)
    assert np.corrcoef(difference(original), difference(ours))[0, 1] > 0.9
    output = original.get("lm_head", original.model.embed_tokens)
    narrow = output.to_quantized(ours.lm_head.group_size, 4, ours.lm_head.mode)
    assert mx.array_equal(ours.lm_head.weight, narrow.weight)
    assert mlxspec.load(folder, backend="stock").generate(PROMPT, max_tokens=4).tokens == plain(folder, count=4)[0]


@pytest.mark.parametrize(
    ("closeness", "flags"),
    [({"share": 0.5}, []), ({"share": 0.0001}, []), ({"token": UNUSED}, []), ({}, ["--q-bits", 6])],
    ids=["far apart", "never trained", "not in the template", "enough bits"],
)
def test_any_other_embedding_stays_tied_and_narrow(convert, tmp_path, closeness, flags):
    folder, notes = convert(with_close_rows("llama_tied", tmp_path / "source", **closeness), *flags)
    config = json.loads((folder / "config.json").read_text())
    assert config["tie_word_embeddings"] and set(config["quantization"]) == {"group_size", "bits", "mode"}
    assert "markers" not in notes


def test_markers_are_found_as_transformers_4_saves_them(convert, tmp_path):
    source = with_close_rows("llama_tied", tmp_path / "source")
    settings = json.loads((source / "tokenizer_config.json").read_text())
    (source / "chat_template.jinja").write_text(settings.pop("chat_template"))
    added = json.loads((source / "tokenizer.json").read_text())["added_tokens"]
    settings["added_tokens_decoder"] = {token.pop("id"): token for token in added}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    assert "keeps 8 bits" in convert(source)[1]


def test_a_family_that_always_ties_the_two_is_told_the_remedy(convert, tmp_path):
    folder, notes = convert(with_close_rows("gpt2", tmp_path / "source"))
    assert "--q-bits 8" in notes
    mlx_lm.load(str(folder))


def tensor_bytes(folder):
    return sum(x.nbytes for path in folder.glob("*.safetensors") for x in mx.load(str(path)).values())


def planned_bytes(cli, model):
    rows = cli("plan", "--model", model, "--chip", "M4", "--memory", 16, "--json").json()["quantizations"]
    return round(1e9 * next(row["weights_gb"] for row in rows if row["bits"] == 4))


def test_the_plan_has_the_size_of_the_conversion(convert, cli, tmp_path):
    source = with_close_rows("llama_tied", tmp_path / "source", dtype="bfloat16")
    folder, _ = convert(source)
    assert planned_bytes(cli, source) == planned_bytes(cli, folder) == tensor_bytes(folder)


@pytest.mark.parametrize("original", ["in the cache", "on the Hub"])
def test_run_replaces_a_conversion_that_it_once_spoiled(cli, monkeypatch, tmp_path, original):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"n\n")))
    repo = "HuggingFaceTB/SmolLM3-3B"
    with serving(monkeypatch, tmp_path) as hub:
        source = hub.repos[repo] = with_close_rows("llama_tied", tmp_path / "source", dtype="bfloat16")
        folder = inventory.converted_folder(repo, 4)
        mlx_lm.convert(str(source), str(folder), quantize=True)
        spoiled = tensor_bytes(folder)
        if original == "in the cache":
            mlx_lm.load(repo)
        else:
            refused = cli("run", "smollm3-3b", "Hello", "--backend", "stock")
            assert refused.status == 1 and "name that folder" in refused.err and tensor_bytes(folder) == spoiled
        planned = planned_bytes(cli, "smollm3-3b")

        arguments = ["run", "smollm3-3b", "Hello", "-m", 2, "--backend", "stock", "--yes"]
        first = cli(*arguments)
        assert first.status == 0 and "made again" in first.err
        assert list(folder.parent.iterdir()) == [folder] and tensor_bytes(folder) == planned > spoiled
        assert "Quantiz" not in cli(*arguments).err
        shutil.rmtree(tmp_path / "hub-cache")
        again = cli(*arguments)
        assert again.status == 0 and "Quantiz" not in again.err
