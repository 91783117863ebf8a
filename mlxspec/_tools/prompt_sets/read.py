"""Reads a file of prompts, and says how it was read wherever that is not obvious."""

from pathlib import Path

from ..._errors import MlxspecError, log
from .entry import Entry, Record
from .formats import read_records


def read_entries(path: Path) -> list[Entry]:
    records = [Record(value, where) for where, value in read_records(path)]
    entries = [record.entry() for record in records]
    if not entries:
        raise MlxspecError(f"{path} holds no prompts. Put one on each line.")

    used = dict.fromkeys(f'"{record.prompt_field}"' for record in records)
    unused = dict.fromkeys(name for record in records for name in record.unread)
    if unused or not used.keys() <= {'"prompt"', '"messages"'}:
        others = f" These fields are not used: {', '.join(unused)[:200]}." if unused else ""
        log.info(f"Read {len(entries):,} prompts from {' and '.join(used)} in {path}.{others}")
    if count := sum(record.has_later_turns for record in records):
        log.info(f"{count:,} of the prompts in {path} have several turns. Only the first is used.")
    return entries
