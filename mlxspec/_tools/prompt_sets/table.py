"""Reads a CSV or TSV file whose header names a prompt column. The header also shows which delimiter is in use."""

import csv
import io
import re
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from ..._errors import MlxspecError, log
from .entry import PROMPT_FIELDS, SYSTEM_FIELDS, field_name

SUFFIXES = (".csv", ".tsv", ".tab")
DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 20
KNOWN_COLUMNS = {*PROMPT_FIELDS, *SYSTEM_FIELDS, "category", "tools", "id"}
COLUMN_NAME = re.compile(r"([^\W_]+(_[^\W_]+){0,2})?")  # A column's name has at most three words.

Row = tuple[int, list[str]]  # A row is the number of its first line, and its cells.


@dataclass(frozen=True)
class _Header:
    delimiter: str
    line: int
    columns: list[str]

    @property
    def rank(self) -> tuple[int, int]:
        """A title above the table may have the word "prompts" as well, but it names fewer columns."""
        return len(KNOWN_COLUMNS.intersection(self.columns)), len([name for name in self.columns if name])


@contextmanager
def _long_cells(size: int) -> Iterator[None]:
    """The csv module has one limit on a cell's length for the whole process, and a long prompt exceeds it."""
    before = csv.field_size_limit(max(size, csv.field_size_limit()))
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _rows(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    """Yields the rows that are not empty."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise MlxspecError(
            f"Line {line} of {path} is not valid CSV: {error}. Put quotes around the whole cell, and double "
            "those inside it."
        ) from error


def _rows_if_valid(text: str, delimiter: str, path: Path, limit: int | None = None) -> list[Row]:
    """Returns the rows before the first error. Under the wrong delimiter, quotes seem to be out of place."""
    rows: list[Row] = []
    with suppress(MlxspecError):
        rows.extend(islice(_rows(text, delimiter, path), limit))
    return rows


def _headers(text: str, path: Path, is_named_a_table: bool) -> list[_Header]:
    """Returns the likeliest header. A table of one column has the same header under every delimiter."""
    found = []
    for delimiter in DELIMITERS:
        for number, (line, cells) in enumerate(_rows_if_valid(text, delimiter, path, MAX_TITLE_ROWS)):
            header = _Header(delimiter, line, [field_name(cell) for cell in cells])
            has_prompts = not set(header.columns).isdisjoint(PROMPT_FIELDS)
            if has_prompts and (is_named_a_table or _is_surely_header(header, is_first=number == 0)):
                found.append(header)
    best = max(found, key=lambda header: header.rank, default=None)
    return [header for header in found if best and (header.rank, header.line) == (best.rank, best.line)]


def _is_surely_header(header: _Header, is_first: bool) -> bool:
    """In a file that may be plain text, a prompt that happens to list such words must not pass for a header."""
    known, named = header.rank
    if named == 1:
        return is_first and header.columns[0] in ("prompt", "prompts")
    are_names = all(COLUMN_NAME.fullmatch(name) for name in header.columns)
    return are_names and (is_first or known == named)


def _records(text: str, header: _Header, path: Path) -> list[tuple[str, Any]]:
    for name in KNOWN_COLUMNS:
        if header.columns.count(name) > 1:
            raise MlxspecError(f"{path} has two columns named {name!r}. Rename or remove one.")
    # A delimiter that ends every line makes a last column with no name. Text there was split off a cell.
    width = max(index for index, name in enumerate(header.columns) if name) + 1
    records = []
    for line, cells in _rows(text, header.delimiter, path):
        if line <= header.line or [field_name(cell) for cell in cells] == header.columns:
            continue  # Files that were joined repeat their header.
        named = dict.fromkeys(header.columns, "") | dict(zip(header.columns, cells, strict=False))
        if any(cells[width:]):
            raise MlxspecError(
                f"Line {line} of {path} has more cells than its header. Put quotes around a cell that holds "
                f"{header.delimiter!r}."
            )
        records.append((f"Line {line} of {path}", {name: cell for name, cell in named.items() if name}))
    return records


def _one_column(text: str, path: Path) -> list[tuple[str, Any]]:
    """Reads a table with no header, which is clear only if it has one column under every usual delimiter."""
    rows: list[Row] = []
    for delimiter in "\t;,":
        rows = list(_rows(text, delimiter, path)) if delimiter == "," else _rows_if_valid(text, delimiter, path)
        if wide := [(line, cells) for line, cells in rows if any(cells[1:])]:
            line, cells = wide[0]
            raise MlxspecError(
                f'{path} is a table with no column named "prompt": line {line} has {reprlib.repr(cells)}. Name the '
                "column in a header row, or save one prompt on each line as a .txt file."
            )
    log.warning(f'{path} has no column named "prompt", so every row is read as a prompt, the first one too.')
    return [(f"Line {line} of {path}", cells[0]) for line, cells in rows]


def read(text: str, path: Path, is_named_a_table: bool) -> list[tuple[str, Any]] | None:
    """Returns each row's place and its cells by column, or None if the text is not a table."""
    with _long_cells(len(text)):
        problems = []
        for header in _headers(text, path, is_named_a_table):
            try:
                return _records(text, header, path)
            except MlxspecError as error:
                problems.append(error)
        if problems:
            raise problems[0]
        return _one_column(text, path) if is_named_a_table else None
