"""Turns a file into records. The content decides the format as much as the suffix does, since files get misnamed."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from pathlib import Path
from typing import Any

import yaml
from striprtf.striprtf import rtf_to_text

from ..._decoding import decode
from ..._errors import MlxspecError, brief
from . import table
from .entry import PROMPT_FIELDS, SYSTEM_FIELDS, field_name, is_messages

MAX_BYTES = 200_000_000
COMPRESSED: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh91AY": bz2.open, b"\xfd7zXZ": lzma.open}
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")
EXPORT = "Export it as JSON Lines or CSV."
# These are the formats that are not read, by their first bytes.
REFUSED = {
    b"PAR1": f"a Parquet file. {EXPORT} With pandas: read_parquet(FILE).to_json(OUT, orient='records', lines=True)",
    b"ARROW1": f"an Arrow file. {EXPORT}",
    b"\xff\xff\xff\xff": f"an Arrow file. {EXPORT}",
    b"PK\x03\x04": "a ZIP archive, or an Excel, Numbers or Word file. Unpack it, or export it as CSV or plain text.",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file. Export it as CSV or plain text.",
    b"%PDF-": "a PDF file. Save its prompts as plain text, one on each line.",
    b"SQLite format": f"an SQLite database. {EXPORT}",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it with `zstd -d`.",
    b"version https://git-lfs": "a Git LFS pointer, not the prompts. Run `git lfs pull` there.",
}
REFUSED_SUFFIXES = {".xml": "XML", ".html": "HTML", ".htm": "HTML", ".toml": "TOML"}
MARKUP_START = re.compile(r"\s*<(?:\?(xml)|(?:!doctype )?(html))\b", re.IGNORECASE)
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
JSON_START = re.compile(r'\s*(\{\s*"|\[\s*[{"\[])')
NEXT_VALUE = re.compile(r"\S")
YAML_SUFFIXES = (".yaml", ".yml")
YAML_START = re.compile(r"\s*(---\s+)?(- +(prompt|messages|category|id):\s|prompts:\s+- )")
# Text that was copied from a chat is often in a code fence. The fence's line break stays, so line numbers hold.
CODE_FENCE = re.compile(r"```\w*([\r\n].*)```\s*", re.DOTALL)
LINE_END = re.compile(r"\r\n|\r|\n")

Records = list[tuple[str, Any]]  # Each is a place in the file, as in "Line 3 of FILE", and what is there.


def read_records(path: Path) -> Records:
    data = _read_bytes(path)
    for start, description in REFUSED.items():
        if data.startswith(start):
            raise MlxspecError(f"{path} is {description}")
    text = decode(data)
    name = path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path
    suffix = name.suffix.lower()
    if text.lstrip().startswith("{\\rtf"):
        text = _rich_text(text, path)
        suffix = ".txt"
    if text.count("```") == 2 and (fenced := CODE_FENCE.fullmatch(text)):
        text = fenced[1]
    if not text.strip():
        return []
    if (markup := MARKUP_START.match(text)) or suffix in REFUSED_SUFFIXES:
        kind = (markup[1] or markup[2]).upper() if markup else REFUSED_SUFFIXES[suffix]
        raise MlxspecError(f"{path} is {kind}, which is not read. If it came from a link, fetch the raw file. {EXPORT}")
    if suffix in JSON_SUFFIXES or JSON_START.match(text):
        return _json(text, path, is_named_lines=suffix in (".jsonl", ".ndjson"))
    if suffix in YAML_SUFFIXES or YAML_START.match(text):
        return _yaml(text, path)
    rows = table.read(text, path, is_named_a_table=suffix in table.SUFFIXES)
    return [(f"Line {number} of {path}", line) for number, line in _lines(text)] if rows is None else rows


def _read_bytes(path: Path) -> bytes:
    """Reads a file or a pipe, and unpacks it. Neither has a size that could be checked first."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (FileNotFoundError, IsADirectoryError) as error:
        raise MlxspecError(f"There is no file {path}. Give a file of prompts, such as JSON Lines or CSV.") from error
    except OSError as error:
        raise MlxspecError(f"Cannot read {path}: {error.strerror}. Give a file that you can read.") from error
    for start, unpack in COMPRESSED.items():
        if data.startswith(start) and len(data) <= MAX_BYTES:
            try:
                data = unpack(io.BytesIO(data)).read(MAX_BYTES + 1)
            except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                raise MlxspecError(f"Cannot unpack {path}: {brief(error)}. Download it again.") from error
    if len(data) > MAX_BYTES:
        raise MlxspecError(f"{path} holds more than {MAX_BYTES // 10**6} MB. Use a part of it.")
    return data


def _lines(text: str) -> list[tuple[int, str]]:
    return [(number, line.strip()) for number, line in enumerate(LINE_END.split(text), 1) if line.strip()]


def _rich_text(text: str, path: Path) -> str:
    try:
        # RTF writes a character past U+FFFF as two UTF-16 surrogates, and the library leaves them apart.
        return rtf_to_text(text).encode("utf-16", "surrogatepass").decode("utf-16")
    except (ValueError, LookupError) as error:
        raise MlxspecError(f"Cannot read {path} as RTF: {brief(error)}. Save it as plain text.") from error


def _json(text: str, path: Path, is_named_lines: bool) -> Records:
    """Reads JSON Lines, one JSON document, or several indented documents in a row, as `jq` writes them."""
    text = LINE_END.sub("\n", text)
    decoder = json.JSONDecoder()
    documents: Records = []
    line = 1
    counted = 0
    position = 0
    while start := NEXT_VALUE.search(text, position):
        line += text.count("\n", counted, start.start())
        counted = start.start()
        try:
            document, position = decoder.raw_decode(text, counted)
        except (ValueError, RecursionError) as error:
            # In JSON Lines, a line that breaks off is found to be wrong only on the next one.
            is_one_line = documents or (is_named_lines and text[counted + 1 : counted + 2] != "\n")
            reason = getattr(error, "msg", "it is nested too deeply, or has too long a number")
            line = line if is_one_line else getattr(error, "lineno", line)
            raise MlxspecError(f"Line {line} of {path} is not valid JSON: {reason}. Fix or remove it.") from error
        documents.append((f"Line {line} of {path}", document))
    return documents if len(documents) > 1 else _records_in(documents[0][1], path)


def _yaml(text: str, path: Path) -> Records:
    try:
        documents = [document for document in yaml.safe_load_all(text) if document]
    except (yaml.YAMLError, RecursionError) as error:
        raise MlxspecError(f"{path} is not valid YAML: {brief(error)}. Fix it, or export it as JSON Lines.") from error
    return _records_in(documents[0] if len(documents) == 1 else documents, path)


def _records_in(document: Any, path: Path) -> Records:
    """A document is a list of records, an object that holds such a list, or one record."""
    if isinstance(document, dict):
        fields = {field_name(key): value for key, value in document.items()}
        lists = {name: value for name, value in fields.items() if isinstance(value, list)}
        if "prompts" in lists or (len(lists) == 1 and fields.keys().isdisjoint(PROMPT_FIELDS)):
            name = "prompts" if "prompts" in lists else next(iter(lists))
            shared = {
                key: fields[key] for key in ("category", "tools", *SYSTEM_FIELDS) if key in fields.keys() - {name}
            }
            document = [shared | (item if isinstance(item, dict) else {"prompt": item}) for item in lists[name]]
    records = document if isinstance(document, list) and not is_messages(document) else [document]
    return [(f"Entry {number} of {path}", record) for number, record in enumerate(records, 1)]
