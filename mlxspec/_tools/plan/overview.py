"""`mlxspec plan` with no model: which of the suggested models are worth running on a machine."""

from dataclasses import replace
from typing import Any

from ..._options import Options
from ..._quantization import Quantization
from ..._resolve import catalogue, sources, towers
from ..._resolve.drafters import LOOKUP
from ..._resolve.fit.chips import Machine
from ..._resolve.fit.fit import DEFAULT_CONTEXT, GROUP_SIZE, Fit, stored_quantization
from ..._resolve.fit.footprint import Footprint
from . import plan

BITS = 4
READING_SPEED = 10  # A model is suggested first only if it is projected to write this many tokens a second.


def _row(short_name: str, machine: Machine, context: int, options: Options) -> dict[str, Any]:
    name = catalogue.original(short_name)
    short = catalogue.by_short_name(short_name)
    config = catalogue.config(name)
    assert short is not None and config is not None
    short = replace(short, bits=short.bits or BITS)
    quantization = stored_quantization(config, name) or Quantization(GROUP_SIZE, BITS)
    model = Footprint(config, name, machine)
    fit = Fit(model, quantization, min(context, model.context_length), options)
    drafter = plan.choose(sources.versions(short, [])[0], fit).drafter if fit.fits(LOOKUP) else LOOKUP
    figures = plan.width_row(fit, drafter, towers.nbytes(name, None, config))
    return {"name": short_name, "model": name, "method": drafter.method, "drafter": drafter.id} | figures


def _slowest(row: dict[str, Any]) -> float:
    return (row["projected_drafting_tps"] or row["projected_plain_tps"])[0]


def _recommended(rows: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The first that has room for a drafter and keeps up with a reader; failing that, the fastest that fits."""
    fitting = [row for row in rows if row["fits"]]
    good = (row for row in fitting if row["projected_drafting_tps"] and _slowest(row) >= READING_SPEED)
    return next(good, max(fitting, key=_slowest, default=None))


def overview(machine: Machine, context: int | None, options: Options) -> dict[str, Any]:
    """It needs no network."""
    context = context or DEFAULT_CONTEXT
    rows = [_row(name, machine, context, options) for name in catalogue.suggested()]
    best = _recommended(rows)
    narrower = [f"{row['name']} is published at {row['bits']} bits only." for row in rows if row["bits"] != BITS]
    return {
        "version": plan.VERSION,
        "machine": plan.describe(machine),
        "context": context,
        "bits": BITS,
        "models": rows,
        "notes": narrower + plan.notes(machine, context),
        "run": f"mlxspec run {best['name']}" if best else None,
    }
