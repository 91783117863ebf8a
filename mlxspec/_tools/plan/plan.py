"""Which quantization fits, with what drafter and context, how fast, and the commands that get there."""

import shlex
from pathlib import Path
from typing import Any

from ..._checkpoint import language_model
from ..._drafters.registry import format_of
from ..._errors import MlxspecError
from ..._model.config import Config
from ..._quantization import UNQUANTIZED, Quantization
from ..._resolve import catalogue, hub
from ..._resolve.fit import drafters
from ..._resolve.fit.candidate import (
    DEFAULT_CONTEXT,
    GROUP_SIZE,
    Candidate,
    preferred_widths,
    stored_quantization,
    widths,
)
from ..._resolve.fit.chips import GIB, Machine
from ..._resolve.fit.drafters import Option
from ..._resolve.fit.footprint import Footprint, with_float_layers

VERSION = 1


def _config(name: str) -> tuple[Config, Path | None]:
    if hub.is_local(name):
        folder = hub.fetch(name)
    elif config := catalogue.config(name):
        return config, None
    else:
        folder = hub.download(name, ["config.json", "README.md"], quiet=True)
    return language_model.read_config(folder, name), folder


def _quantizations(config: Config, name: str, machine: Machine, asked: int | None) -> list[Quantization | None]:
    """The model's own quantization if it has one, and otherwise those that it could be converted to."""
    if stored := stored_quantization(config, name):
        return [stored]
    possible = [asked] if asked else widths(machine)
    return [None if bits == UNQUANTIZED else Quantization(GROUP_SIZE, bits) for bits in possible]


def _choose(candidates: list[Candidate], options: list[Option]) -> tuple[Candidate, Option]:
    """The first that fits. A lesser drafter is preferred to fewer bits, which would change the text."""
    for candidate in candidates:
        for option in options:
            if candidate.fits(option):
                return candidate, option
    return candidates[0], options[0]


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


def plan(typed: str, machine: Machine, context: int | None, prefill_step: int) -> dict[str, Any]:
    short = catalogue.by_short_name(typed)
    published = catalogue.conversion(short.entry, short.bits) if short and short.bits else None
    name = published or catalogue.original(typed)
    config, folder = _config(name)
    if format_of(config) or config.get("model_file"):
        raise MlxspecError(f"{name} is a draft head, or needs its own code. Give a target that mlx-lm knows.")
    language_model.require_supported(config, name, False)
    model = Footprint(with_float_layers(config, folder), name, machine, prefill_step)
    if context is not None and context > model.context_length:
        raise MlxspecError(f"--context is {context:,}, and this model holds {model.context_length:,}. Use less.")
    context = context or min(DEFAULT_CONTEXT, model.context_length)

    quantizations = _quantizations(config, name, machine, short.bits if short else None)
    candidates = [Candidate(model, quantization, context) for quantization in quantizations]
    preferred = [each for each in candidates if each.bits in preferred_widths(machine)] or candidates
    options = drafters.find(name, folder, config, preferred[0].weights.nbytes)
    chosen, drafter = _choose(preferred, options)
    fits = chosen.fits(drafter)
    needs_converting = config.get("quantization") is None
    bits = chosen.bits if needs_converting else UNQUANTIZED
    by_hand = _commands(name, bits, drafter, machine.prefers_float16(config))
    options.sort(key=lambda option: option is not drafter)
    return {
        "version": VERSION,
        "model": name,
        "machine": describe(machine),
        "context": context,
        "quantizations": [candidate.row(drafter) for candidate in candidates],
        "recommended_bits": chosen.bits if fits else None,
        "drafters_at_bits": chosen.bits,
        "drafters": [chosen.drafter_row(option) for option in options],
        "projected_row_costs": chosen.row_costs(),
        "notes": notes(machine, context) + _remedies(typed, machine, context, fits, options),
        "run": _run_command(typed, needs_converting) if fits else None,
        "commands": by_hand if fits else [],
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


def _remedies(name: str, machine: Machine, context: int, fits: bool, options: list[Option]) -> list[str]:
    if not fits:
        raised = "" if machine.on_cpu else ", or raise macOS's limit with `sudo sysctl iogpu.wired_limit_mb=N`"
        return [f"Nothing fits with {context:,} tokens. Use a smaller model, a shorter --context or --kv-bits{raised}."]
    if options == [drafters.LOOKUP]:
        command = shlex.join(["mlxspec", "train", "--model", name])
        return [f"No drafter with weights is known for this model. `{command}` makes a head, in a few hours."]
    return []


def _run_command(name: str, needs_converting: bool) -> str | None:
    """`run` converts only the models that it knows."""
    if entry := catalogue.by_id(name):
        name = catalogue.short_name(entry)
    elif needs_converting and not catalogue.by_short_name(name):
        return None
    return shlex.join(["mlxspec", "run", name])


def _commands(name: str, bits: int, drafter: Option, as_float16: bool) -> list[str]:
    """`bits` is what to quantize to, if anything."""
    commands = []
    if bits != UNQUANTIZED:
        converted = f"{Path(name).absolute().name}-{bits}bit"
        dtype = ["--dtype", "float16"] if as_float16 else []
        commands.append(["convert", "--hf-path", name, "-q", "--q-bits", str(bits), *dtype, "--mlx-path", converted])
        name = converted
    if drafter.needs_add_head:
        commands.append(["add-head", "--model", name])
    draft_model = ["--draft-model", drafter.id] if drafter.id else []
    commands.append(["chat", "--model", name, *draft_model])
    return [shlex.join(["mlxspec", *command]) for command in commands]
