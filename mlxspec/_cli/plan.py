"""`mlxspec plan`."""

import json
from typing import Annotated, Any

from typer import Option

from .._config import LoadConfig
from . import flags, terminal

SHOWN_ROWS = (2, 3, 4, 8, 9, 16)
SPEED_COLUMNS = ["Projected tokens/s\nwithout drafting", "Projected tokens/s\nwith drafting"]


@flags.with_flags(flags.only(flags.MODELS, "backend"), flags.only(flags.CACHE, "prefill_step_size"))
def plan(
    config: LoadConfig,
    model: Annotated[str | None, Option(help="Short name, Hub id or folder. Without it, compare models.")] = None,
    chip: Annotated[str | None, Option(help='Plan for this chip, such as "M2 Max". By default, this machine.')] = None,
    memory: Annotated[float | None, Option(help="Its memory as it is sold, such as 96.")] = None,
    gpu_cores: Annotated[int | None, Option(help="Its GPU cores. By default, any that it is sold with.")] = None,
    context: Annotated[int | None, Option(min=1, help="Tokens that must fit. By default 8,192.")] = None,
    as_json: flags.Json = False,
) -> None:
    """Say what fits a machine, with which drafter and how fast, without downloading weights."""
    from .._resolve.fit import chips
    from .._tools.plan.overview import overview
    from .._tools.plan.plan import plan as make_plan

    machine = chips.machine(chip, memory, config.backend, gpu_cores)
    if model is None:
        report = overview(machine, context, config.options)
    else:
        report = make_plan(model, machine, context, config.options)
    if as_json:
        print(json.dumps(report))
    elif model is None:
        _show_overview(report)
    else:
        _show_plan(report)


def _range(bounds: list[float] | None) -> str:
    ends = [f"{bound:.1f}" if round(bound, 1) < 10 else f"{bound:.0f}" for bound in bounds or []]
    return "-".join(dict.fromkeys(ends))


def _gigabytes(size: float, fits: bool = True) -> str:
    return f"{size:.2f} GB" if fits else f"{size:.2f} GB (too much)"


def _machine(report: dict[str, Any]) -> str:
    from .._machine import memory_in_words

    machine = report["machine"]
    memory = memory_in_words(machine["memory_bytes"])
    return f"{machine['chip']} with {memory}, of which a model can have {_gigabytes(machine['room_gb'])}"


def _show_overview(report: dict[str, Any]) -> None:
    header = [
        "Model",
        "Drafter",
        "Weights",
        f"Memory with\n{report['context']:,} tokens",
        "Longest context,\nin tokens",
    ]
    rows = [
        [
            row["name"],
            row["method"] if row["projected_drafting_tps"] else "no room for one",
            _gigabytes(row["weights_gb"]),
            _gigabytes(row["memory_gb"]),
            f"{row['longest_context']['unquantized']:,}",
            _range(row["projected_plain_tps"]),
            _range(row["projected_drafting_tps"]),
        ]
        for row in report["models"]
        if row["fits"]
    ]
    terminal.table(f"At {report['bits']} bits on {_machine(report)}", header + SPEED_COLUMNS, rows)
    lines = [*report["notes"], "`mlxspec plan --model NAME` shows a model's other widths and drafters."]
    if too_large := [f"{row['name']} ({_gigabytes(row['memory_gb'])})" for row in report["models"] if not row["fits"]]:
        lines.insert(0, f"Too large, even without a drafter: {', '.join(too_large)}.")
    if report["run"]:
        lines += ["", "To start with:", report["run"]]
    print(terminal.inert("\n".join(lines)))


def _show_plan(report: dict[str, Any]) -> None:
    _show_quantizations(report)
    _show_drafters(report)
    costs = ", ".join(f"{rows} rows {_range(report['projected_row_costs'][rows - 1])}" for rows in SHOWN_ROWS)
    lines = [f"Projected cost of a verify pass, in plain steps: {costs}.", *report["notes"], ""]
    if report["run"]:
        lines += ["In one command:", report["run"], "", "Or step by step:"]
    print(terminal.inert("\n".join(lines + report["commands"])))


def _show_quantizations(report: dict[str, Any]) -> None:
    can_see = report["quantizations"][0]["memory_with_images_gb"] is not None
    header = ["Bits", "Weights", f"Memory with\n{report['context']:,} tokens", *(["With images"] if can_see else [])]
    header += ["Longest context,\nin tokens", "Longest with\n--kv-bits 8", "Longest with\n--kv-bits 4"]
    rows = [
        [
            str(row["bits"]),
            _gigabytes(row["weights_gb"]),
            _gigabytes(row["memory_gb"], row["fits"]),
            *([_gigabytes(row["memory_with_images_gb"], row["fits_with_images"])] if can_see else []),
            *(f"{tokens:,}" for tokens in row["longest_context"].values()),
            _range(row["projected_plain_tps"]),
            _range(row["projected_drafting_tps"]),
        ]
        for row in report["quantizations"]
    ]
    terminal.table(f"{report['model']} on {_machine(report)}", header + SPEED_COLUMNS, rows)


def _show_drafters(report: dict[str, Any]) -> None:
    header = ["Method", "Drafter", "Where", "Its weights\nin memory"]
    header += ["Projected tokens/s\non prose", "Projected tokens/s\non code"]
    rows = []
    for drafter in report["drafters"]:
        speeds = drafter["projected_tps"] or {}
        rows.append(
            [
                drafter["method"],
                drafter["id"] or "",
                drafter["where"],
                _gigabytes(drafter["loaded_gb"], drafter["fits"]) if speeds else "",
                _range(speeds.get("prose")),
                _range(speeds.get("code")),
            ]
        )
    terminal.table(f"Drafters at {report['drafters_at_bits']} bits, the preferred first", header, rows)
