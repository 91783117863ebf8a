"""Which quantization fits, with what drafter and context, how fast, and the commands that get there."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..._checkpoint import files, language_model
from ..._drafters.mtp import layout as mtp_layout
from ..._drafters.registry import format_of
from ..._errors import MlxspecError
from ..._model.config import Config
from ..._options import Options
from ..._quantization import UNQUANTIZED, Quantization
from ..._resolve import catalogue, drafters, hub, hub_cache, inventory, sources, towers
from ..._resolve.drafters import LOOKUP, KnownDrafter
from ..._resolve.fit.chips import GIB, Machine
from ..._resolve.fit.fit import DEFAULT_CONTEXT, GROUP_SIZE, Fit, preferred_widths, stored_quantization, widths
from ..._resolve.fit.footprint import Footprint, with_float_layers
from ..._resolve.sources import Version
from ..._vision.families.base import MAX_IMAGE_TOKENS
from ..._vision.sight import PASS_ROW_BYTES

VERSION = 1


def _config(name: str) -> tuple[Config, Path | None]:
    if hub_cache.is_local(name):
        folder = hub_cache.local_folder(name)
    elif config := catalogue.config(name):
        return config, None
    else:
        folder = hub.download(name, ["config.json", "README.md"])
    return files.read_config(folder, name), folder


@dataclass(frozen=True)
class DrafterChoice:
    fit: Fit
    drafter: KnownDrafter
    others: list[KnownDrafter]


def choose(version: Version, fit: Fit) -> DrafterChoice:
    """Returns the drafter that `run` takes for these weights: the first that fits, or else the first."""
    name, folder, config = version.name, version.folder, fit.model.config
    if folder and files.is_complete(folder):
        has_head = drafters.has_own_head(folder, config)
    else:  # Without the weights to look at, a conversion is taken to have dropped its head, as most do.
        entry = catalogue.by_name(name)
        is_original = name == entry["id"] if entry else "quantization" not in config
        has_head = mtp_layout.declares_head(config) and (is_original or inventory.added_head_path(name).exists())
    ranked = [*drafters.ranked(name, folder, config, has_head), LOOKUP]
    drafter = next(filter(fit.fits, ranked), ranked[0])
    return DrafterChoice(fit, drafter, [other for other in ranked if other is not drafter])


def describe(machine: Machine) -> dict[str, Any]:
    """`memory_gb` is the figure that a Mac is sold with, which is in GiB. Every other size is in GB."""
    return {
        "chip": machine.chip,
        "gpu_cores": None if machine.on_cpu else list(machine.variants),
        "memory_gb": round(machine.memory / GIB, 1),
        "memory_bytes": int(machine.memory),
        "usable_gb": machine.usable / 1e9,
        "room_gb": machine.room / 1e9,
    }


def plan(typed: str, machine: Machine, context: int | None, options: Options) -> dict[str, Any]:
    # An original is planned at each width, as the short name that gets those.
    entry = catalogue.by_id(typed)
    run_name = catalogue.short_name(entry) if entry else typed
    short = catalogue.by_short_name(run_name)
    published = catalogue.conversion(short.entry, short.bits) if short and short.bits else None
    name = published or catalogue.original(typed)
    config, folder = _config(name)
    if format_of(config) or config.get("model_file"):
        raise MlxspecError(f"{name} is a draft head, or needs its own code. Give a target that mlx-lm knows.")
    language_model.require_supported(config, name, False)
    model = Footprint(with_float_layers(config, folder), name, machine)
    if context is not None and context > model.context_length:
        raise MlxspecError(f"--context is {context:,}, and this model holds {model.context_length:,}. Use less.")
    context = context or min(DEFAULT_CONTEXT, model.context_length)

    stored = stored_quantization(config, name)
    if short:
        versions = sources.versions(short, preferred_widths(machine))
    else:
        versions = [Version(bits, name, folder) for bits in ([stored.bits] if stored else preferred_widths(machine))]
    other_widths = () if stored or (short and short.bits) else widths(machine)
    shown = sorted({*other_widths, *(version.bits for version in versions)}, reverse=True)

    def fit_at(bits: int) -> Fit:
        if stored or bits == UNQUANTIZED:
            return Fit(model, stored, context, options)
        quantization = Quantization(GROUP_SIZE, bits)
        converted = sources.converted_config(config, quantization, short.entry if short else None, folder)
        is_uniform = converted["quantization"] == vars(quantization)
        return Fit(model if is_uniform else Footprint(converted, name, machine), quantization, context, options)

    fits = {bits: fit_at(bits) for bits in shown}
    # A lesser drafter is preferred to fewer bits, which would change the text.
    fitting = next((version for version in versions if fits[version.bits].fits(LOOKUP)), None)
    version = fitting or versions[0]
    choice = choose(version, fits[version.bits])
    # Nobody is sent to fetch an original where a conversion of it is published.
    is_converted = bool(stored) or version.name != name
    to_bits = UNQUANTIZED if is_converted else version.bits
    by_hand = _commands(version.name, to_bits, choice.drafter, machine.prefers_float16(config))
    tower_bytes = towers.nbytes(name, folder, config)
    return {
        "version": VERSION,
        "model": name,
        "machine": describe(machine),
        "context": context,
        "quantizations": [width_row(fit, choice.drafter, tower_bytes) for fit in fits.values()],
        "recommended_bits": version.bits if fitting else None,
        "drafters_at_bits": version.bits,
        "drafters": [choice.fit.drafter_row(drafter) for drafter in [choice.drafter, *choice.others]],
        "projected_row_costs": choice.fit.row_costs(),
        "notes": notes(machine, context) + _remedies(typed, choice),
        # `run` converts only the models that it knows.
        "run": shlex.join(["mlxspec", "run", run_name]) if fitting and (short or stored) else None,
        "commands": by_hand if fitting else [],
    }


def width_row(fit: Fit, drafter: KnownDrafter, tower_bytes: int) -> dict[str, Any]:
    """The tower is loaded only at the first image, so it has no say in what fits."""
    memory = fit.memory(drafter) + tower_bytes + PASS_ROW_BYTES * MAX_IMAGE_TOKENS
    return fit.row(drafter) | {
        "tower_gb": tower_bytes / 1e9,
        "memory_with_images_gb": memory / 1e9 if tower_bytes else None,
        "fits_with_images": bool(tower_bytes) and memory <= fit.room,
    }


def notes(machine: Machine, context: int) -> list[str]:
    basis = "a typical CPU's bandwidth" if machine.on_cpu else "the kernels that MLX picks on this chip"
    found = [
        f"Memory includes the drafter. Speeds are projections for greedy replies after {context:,} tokens, from "
        f"{basis} and others' reports of acceptance. They are not measurements: `mlxspec bench` measures."
    ]
    if machine.on_cpu and not machine.cpu_kernels:
        found.append("MLX's stock CPU back end is far slower than these projections, and gains nothing from drafting.")
    return found


def _remedies(name: str, choice: DrafterChoice) -> list[str]:
    machine, context = choice.fit.model.machine, choice.fit.context
    if not choice.fit.fits(choice.drafter):
        raised = "" if machine.on_cpu else ", or raise macOS's limit with `sudo sysctl iogpu.wired_limit_mb=N`"
        return [f"Nothing fits with {context:,} tokens. Use a smaller model, a shorter --context or --kv-bits{raised}."]
    if not choice.others:
        command = shlex.join(["mlxspec", "train", "--model", name])
        return [f"No drafter with weights is known for this model. `{command}` makes a head, in a few hours."]
    return []


def _commands(name: str, bits: int, drafter: KnownDrafter, as_float16: bool) -> list[str]:
    """`bits` is what to quantize to, if anything."""
    commands = []
    if bits != UNQUANTIZED:
        converted = f"{Path(name).absolute().name}-{bits}bit"
        dtype = ["--dtype", "float16"] if as_float16 else []
        commands.append(["convert", "--hf-path", name, "-q", "--q-bits", str(bits), *dtype, "--mlx-path", converted])
        name = converted
    elif drafter.needs_add_head:
        commands.append(["add-head", "--model", name])
    draft_model = ["--draft-model", drafter.id] if drafter.id else []
    commands.append(["chat", "--model", name, *draft_model])
    return [shlex.join(["mlxspec", *command]) for command in commands]
