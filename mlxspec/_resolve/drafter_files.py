"""The files that a drafter needs. A head's repository may also hold a tokenizer, an optimizer or a whole model."""

from .._checkpoint import layout
from .._checkpoint.files import read_config
from .._drafters.block import kinds as block_kinds
from .._drafters.mtp import files as mtp_files
from .._drafters.registry import format_of
from . import hub, inventory

CONFIGS = ["config.json", "peagle_config.json"]


def wanted_files(source: hub.Listing, method: str, with_code: bool) -> tuple[list[str], list[str]]:
    """Returns the small files and the weights that loading this drafter downloads."""
    if weights := _head_files(source, method):
        return layout.matching(source.sizes, CONFIGS), weights
    weights = source.weight_files() or layout.matching(source.sizes, inventory.HEAD_WEIGHTS)
    return source.small_files(with_code), weights


def _head_files(source: hub.Listing, method: str) -> list[str]:
    """Returns the files with a head's weights, or none if the config does not show that only a head is wanted."""
    if "config.json" not in source.sizes:
        return []
    config = read_config(source.download(layout.matching(source.sizes, CONFIGS)), source.name)
    if block_kinds.kind_of(config, []):
        block_kinds.require_supported(config, [], source.name)
    if format_of(config):
        return source.weight_files()
    if method != "mtp" or not mtp_files.declares_head(config):
        return []
    is_head = mtp_files.is_head_tensor(config)
    weight_map = source.weight_map()
    if not any(map(is_head, weight_map)):
        return []
    # The head is inside a whole model, whose final norm tells whether it is the target's own.
    shards = {shard for key, shard in weight_map.items() if is_head(key) or mtp_files.FINAL_NORM.fullmatch(key)}
    # The shape of any one convolution tells whether a Qwen checkpoint is an original.
    convolutions = sorted(shard for key, shard in weight_map.items() if key.endswith("conv1d.weight"))
    if shards.isdisjoint(convolutions):
        shards.update(convolutions[:1])
    return sorted(shards)
