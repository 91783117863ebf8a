"""Fetches chosen tensors from a Hub repository by byte range, leaving the rest of its shards there."""

import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants, parse_local_safetensors_file_metadata
from huggingface_hub.utils import SafetensorsFileMetadata

from .._checkpoint import files, layout
from .._errors import MlxspecError
from .._progress import Progress
from . import hub, transfer


@dataclass(frozen=True)
class _Span:
    file: str
    start: int
    size: int


def _read(source: hub.Listing, span: _Span) -> Iterator[bytes]:
    size = source.sizes[span.file]
    if span.start + span.size > size:
        raise MlxspecError(f"{span.file} in {source.name} is incomplete. Name the original repository.")
    with hub.explained(source.name):
        try:
            yield from transfer.read(source.url(span.file), span.start, span.start + span.size, size)
        except transfer.RangeIgnoredError:
            raise MlxspecError(
                f"The server of {source.repo} does not send parts of files. Download the repository, "
                "and give its folder."
            ) from None


def _shards_with(source: hub.Listing, wanted: Callable[[str], bool]) -> list[str]:
    weight_map = source.weight_map()
    weights = source.weight_files()
    if not weights:
        raise MlxspecError(f"{source.name} has no safetensors weights. Name the original repository.")
    if not layout.indexed_shards(weight_map) <= source.sizes.keys():  # This index was left from another model.
        return weights
    unindexed = set(weights) - set(weight_map.values())
    return sorted(unindexed | {shard for name, shard in weight_map.items() if wanted(name) and shard in source.sizes})


def _header(source: hub.Listing, shard: str) -> tuple[SafetensorsFileMetadata, int]:
    """Returns a shard's header and the offset at which its tensors start."""
    prefix = b"".join(_read(source, _Span(shard, 0, files.LENGTH_BYTES)))
    length = int.from_bytes(prefix, "little")
    if not 0 < length <= min(constants.SAFETENSORS_MAX_HEADER_LENGTH, source.sizes[shard]):
        raise MlxspecError(f"{shard} in {source.name} is not a safetensors file. Name the original repository.")
    with tempfile.NamedTemporaryFile() as scratch, hub.explained(source.name):  # The parser reads only files.
        scratch.write(prefix + b"".join(_read(source, _Span(shard, files.LENGTH_BYTES, length))))
        scratch.flush()
        return parse_local_safetensors_file_metadata(scratch.name), files.LENGTH_BYTES + length


def _plan(
    source: hub.Listing, wanted: Callable[[str], bool], added: Mapping[str, str] = {}
) -> tuple[bytes, list[_Span], int]:
    """Returns the header of a file of the wanted tensors, where their bytes are, and how much was read to tell."""
    spans: list[_Span] = []
    entries = {}
    metadata: dict[str, str] = {}
    total = 0
    header_bytes = 0
    for shard in _shards_with(source, wanted):
        header, data_start = _header(source, shard)
        header_bytes += data_start
        metadata |= header.metadata or {}
        for name, tensor in sorted(header.tensors.items(), key=lambda item: item[1].data_offsets):
            if wanted(name) and name not in entries:
                begin, end = tensor.data_offsets
                spans.append(_Span(shard, data_start + begin, end - begin))
                offsets = [total, total + end - begin]
                entries[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
                total += end - begin
    metadata |= added
    metadata["source"] = f"{source.repo}@{source.commit}"  # A download resumes only if its whole header matches.
    encoded = json.dumps({"__metadata__": metadata} | entries).encode()
    return len(encoded).to_bytes(files.LENGTH_BYTES, "little") + encoded, _merged(spans), header_bytes


def download_bytes(name: str, wanted: Callable[[str], bool]) -> int:
    """Returns how much this call and `fetch_tensors` download together. Both read the shards' headers."""
    source = hub.listing(name)
    index_bytes = source.missing_bytes(layout.matching(source.sizes, [layout.INDEX]))
    _, spans, header_bytes = _plan(source, wanted)
    return index_bytes + 2 * header_bytes + sum(span.size for span in spans)


def fetch_tensors(
    name: str, wanted: Callable[[str], bool], path: Path, progress: Progress, metadata: Mapping[str, str] = {}
) -> None:
    """Writes the repository's tensors whose names are `wanted` to one safetensors file, or finishes that file."""
    source = hub.listing(name)
    header, spans, _ = _plan(source, wanted, metadata)
    total = sum(span.size for span in spans)
    with path.open("a+b") as file:
        done = file.tell() - len(header)
        file.seek(0)
        if file.read(len(header)) != header or done > total:
            file.truncate(0)
            file.write(header)
            done = 0
        hub.require_disk(path, 2 * total - done, f"Fetching tensors of {name}", "and run the command again")
        for span in _after(spans, done):
            for chunk in _read(source, span):
                done += file.write(chunk)
                progress(done, total)


def _after(spans: list[_Span], skipped: int) -> Iterator[_Span]:
    """Yields what is left of the spans after their first `skipped` bytes."""
    for span in spans:
        if skipped < span.size:
            yield _Span(span.file, span.start + skipped, span.size - skipped)
        skipped = max(0, skipped - span.size)


def _merged(spans: list[_Span]) -> list[_Span]:
    """Joins neighbouring tensors into one request, since a mixture-of-experts head has hundreds."""
    merged: list[_Span] = []
    for span in spans:
        last = merged[-1] if merged else None
        if last and last.file == span.file and last.start + last.size == span.start:
            merged[-1] = _Span(last.file, last.start, last.size + span.size)
        elif span.size:
            merged.append(span)
    return merged
