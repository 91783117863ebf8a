"""`mlxspec add-head`: gives a conversion back the MTP head that it lost."""

from collections.abc import Callable
from pathlib import Path

from ..._checkpoint import files, language_model
from ..._checkpoint.language_model import LanguageModel
from ..._drafters.heads.head import HeadCheckpoint, parameters
from ..._drafters.mtp import files as mtp_files
from ..._drafters.mtp import layout as mtp_layout
from ..._drafters.mtp.drafter import MTP
from ..._drafters.mtp.network import FAMILIES
from ..._drafters.registry import build_head
from ..._errors import MlxspecError, log
from ..._files import staged
from ..._model.config import Config
from ..._model.parts import find_trunk
from ..._progress import Progress
from ..._quantization import Quantization
from .. import catalogue, hub_cache, inventory, remote, supply
from .tensors import head_quantization, require_requantizable, shrink_head


def _quantization_of(config: Config) -> Quantization | None:
    if not (setting := config.get("quantization")):
        return None
    return Quantization(setting["group_size"], setting["bits"], setting.get("mode", "affine"))


def fetched_tensors(config: Config) -> Callable[[str], bool]:
    """Returns a test for the tensors to fetch: the head's, and the final norm that identifies its target."""
    is_head = mtp_layout.is_head_tensor(config)
    return lambda name: is_head(name) or bool(mtp_files.FINAL_NORM.fullmatch(name))


def _usable_head(model: LanguageModel, folder: Path) -> HeadCheckpoint | None:
    try:
        if stored := mtp_files.find(folder, model.name, model.config):
            build_head(MTP, stored, model)
    except MlxspecError:
        return None
    return stored


def add_head(name: str, source: str | None, head_bits: int | None, progress: Progress) -> None:
    head_quantization(head_bits, None)  # This refuses a bad --head-bits before anything is downloaded.
    found = supply.find(name)
    name, folder = found.name, found.get()
    model = language_model.open_folder(folder, name)
    if model.config["model_type"] not in FAMILIES:
        raise MlxspecError(
            f"{model.config['model_type']} models have no MTP head. For those, use --draft-model with `generate`."
        )
    destination = inventory.added_head_path(name)
    if destination.exists():
        raise MlxspecError(f"{name} already has a head, in {destination}. To replace it, delete that file first.")
    if present := _usable_head(model, folder):
        raise MlxspecError(
            f"{name} already has a head, in {present.where}. To replace one that has a file to itself, delete "
            "that file first."
        )
    source = source or catalogue.origin(name, folder)
    if source is None:
        raise MlxspecError(f"Cannot tell what {name} was converted from. Name the original with --hf-path.")

    # The download lies outside the stage, so that after an interruption the next run finishes it.
    download = destination.with_name(f".{destination.name}.download")
    with staged(destination) as stage:
        if hub_cache.is_local(source):
            original = hub_cache.local_folder(source)
            paths = files.shards(original, source) + files.side_files(original)
        else:
            paths = [download]
            remote.fetch_tensors(source, fetched_tensors(model.config), download, progress)
        try:
            _write_head(stage, model, source, paths, head_bits)
        except MlxspecError:
            download.unlink(missing_ok=True)
            raise
    download.unlink(missing_ok=True)
    log.info(f"Wrote {destination}. `mlxspec generate --model {name}` now uses it.")


def _write_head(path: Path, model: LanguageModel, source: str, sources: list[Path], head_bits: int | None) -> None:
    stored = HeadCheckpoint.read(source, model.config, sources, mtp_layout.is_head_tensor(model.config))
    stored.original = stored.metadata.get("format") != "mlx"
    if not stored.tensors:
        raise MlxspecError(f"{source} has no MTP head either. Name the original repository with --hf-path.")
    mtp_files.note_target(stored, sources, model.config)
    head = parameters(build_head(MTP, stored, model))
    final_norm = find_trunk(model.network).norm.weight
    require_requantizable(head, head_bits)
    tensors = shrink_head(head, final_norm.dtype, head_quantization(head_bits, _quantization_of(model.config)))
    mtp_files.save(path, tensors, mtp_files.describe(head, final_norm))
