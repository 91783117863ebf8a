"""`mlxspec plan` with no model: which of the suggested models are worth running on a machine."""

from typing import Any

from ..._quantization import Quantization
from ..._resolve import catalogue
from ..._resolve.fit import drafters
from ..._resolve.fit.candidate import DEFAULT_CONTEXT, GROUP_SIZE, Candidate
from ..._resolve.fit.chips import Machine
from ..._resolve.fit.footprint import Footprint
from . import plan

BITS = 4
READING_SPEED = 10  # A model is suggested first only if it is projected to write this many tokens a second.


def _row(short_name: str, machine: Machine, context: int, prefill_step: int) -> dict[str, Any]:
    name = catalogue.original(short_name)
    config = catalogue.config(name)
    assert config is not None
    model = Footprint(config, name, machine, prefill_step)
    candidate = Candidate(model, Quantization(GROUP_SIZE, BITS), min(context, model.context_length))
    options = drafters.find(name, None, config, candidate.weights.nbytes)
    drafter = next((option for option in options if candidate.fits(option)), drafters.LOOKUP)
    return {"name": short_name, "model": name, "method": drafter.method, "drafter": drafter.id} | candidate.row(drafter)


def _slowest(row: dict[str, Any]) -> float:
    return (row["projected_drafting_tps"] or row["projected_plain_tps"])[0]


def _recommended(rows: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The first that has room for a drafter and keeps up with a reader; failing that, the fastest that fits."""
    fitting = [row for row in rows if row["fits"]]
    good = (row for row in fitting if row["projected_drafting_tps"] and _slowest(row) >= READING_SPEED)
    return next(good, max(fitting, key=_slowest, default=None))


def overview(machine: Machine, context: int | None, prefill_step: int) -> dict[str, Any]:
    """It needs no network."""
    context = context or DEFAULT_CONTEXT
    rows = [_row(name, machine, context, prefill_step) for name in catalogue.suggested()]
    best = _recommended(rows)
    return {
        "version": plan.VERSION,
        "machine": plan.describe(machine),
        "context": context,
        "bits": BITS,
        "models": rows,
        "notes": plan.notes(machine, context),
        "run": f"mlxspec run {best['name']}" if best else None,
    }
