"""`mlxspec plan`."""

import json
from typing import Annotated, Any

from typer import Option

from . import flags, terminal


@flags.with_flags(flags.only(flags.MODELS, "model", "backend"), flags.only(flags.CACHE, "prefill_step_size"))
def plan(
    settings: dict[str, Any],
    chip: Annotated[str | None, Option(help='Plan for this chip, such as "M2 Max". By default, this machine.')] = None,
    memory: Annotated[float | None, Option(help="Its memory, in GB.")] = None,
    context: Annotated[int | None, Option(min=1, help="Tokens that must fit. By default 8,192.")] = None,
    as_json: flags.Json = False,
) -> None:
    """Say what fits a machine, with which drafter and how fast, without downloading weights."""
    from .._plan import chips
    from .._plan.plan import plan as run

    found = run(
        settings["model"], chips.machine(chip, memory, settings["backend"]), context, settings["prefill_step_size"]
    )
    if as_json:
        print(json.dumps(found))
        return

    where = "{chip} with {memory_gb:g} GB, of which {usable_gb:.1f} GB usable".format(**found["machine"])
    header = ["Bits", "Weights, GB", f"With {found['context']:,} tokens, GB", "Longest context", "At --kv-bits 8"]
    header += ["At 4", "Projected tokens/s", "Drafting"]
    terminal.table(f"{found['model']} on {where}", header, list(map(_cells, found["quantizations"])))
    rows = [[drafter["method"], drafter["id"] or "", drafter["where"]] for drafter in found["drafters"]]
    terminal.table("Drafters, the preferred first", ["Method", "Drafter", "Where"], rows)
    print(terminal.inert("\n".join([*found["notes"], "", *found["commands"]])))


def _cells(row: dict[str, Any]) -> list[str]:
    def speeds(bounds: list[float] | None) -> str:
        return "-".join(f"{speed:.{int(speed < 10)}f}" for speed in bounds or [])

    sizes = [f"{row['weights_gb']:.2f}", f"{row['memory_gb']:.2f}" + ("" if row["fits"] else " (too much)")]
    contexts = [f"{tokens:,}" for tokens in row["longest_context"].values()]
    return [
        str(row["bits"]),
        *sizes,
        *contexts,
        speeds(row["projected_plain_tps"]),
        speeds(row["projected_drafting_tps"]),
    ]
