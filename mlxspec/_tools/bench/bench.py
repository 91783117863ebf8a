"""One benchmark, from its settings to its report."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ... import _machine
from ..._config import LoadConfig
from ..._drafters.registry import LOOKUPS
from ..._engine.core import EngineCore
from ..._engine.opening import open_core, with_drafter
from ..._errors import MlxspecError
from ..._progress import Progress
from ..._resolve.route import resolve, resolve_drafter
from ..prompt_sets.entry import Entry
from . import arms, peers, public, runs, suite
from .summary import summarise
from .tables import Report
from .verdict import command, verdicts

VERSION = 2  # This is the version of the report's format.
MAX_REPEATS = 1000


@dataclass(frozen=True)
class Sweep:
    prompts: list[Entry]
    methods: list[str] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    temps: list[float] = field(default_factory=lambda: [0.0])
    contexts: list[int] = field(default_factory=lambda: [0])
    repeats: int = 3
    other_drafters: list[str] = field(default_factory=list)
    control: bool = False
    mlx_lm: bool = True
    llama_cpp: arms.Arm | None = None
    published: list[dict[str, Any]] = field(default_factory=list)
    with_prompts: bool = False  # If so, the report has the prompts and the replies.


def engines(config: LoadConfig, others: list[str]) -> dict[str | None, EngineCore]:
    """Returns a core for each drafter. They share one copy of the target."""
    resolved = resolve(config)
    first = open_core(replace(resolved, drafters=resolved.drafters[:1]))  # No other may be timed under this one's name.
    found = {config.draft_model: first}
    any_kind = config.updated(method="auto")
    for name in others:
        if name not in found:
            drafter = resolve_drafter(name, any_kind)
            core = with_drafter(first, drafter, any_kind)
            found[name] = replace(core, resolved=replace(resolved, drafters=(drafter,)))
    return found


def _open_log(path: Path | None, settings: dict[str, Any], cores: list[EngineCore], sweep: Sweep) -> runs.Log:
    identities = [[method.identity for method in core.methods] for core in cores]
    prompts = [_hashed_prompt(entry) for entry in sweep.prompts]
    subject = [_machine.describe(), runs.hashed_settings(settings), cores[0].target.signature, identities, prompts]
    return runs.Log(path, subject)


def _hashed_prompt(entry: Entry) -> list[Any]:
    """Tools count only where there are some, so that older logs resume."""
    return [entry.category, entry.prompt, entry.tools] if entry.tools else [entry.category, entry.prompt]


def bench(config: LoadConfig, sweep: Sweep, log: Path | None, progress: Progress) -> tuple[Report, list[str]]:
    """Returns the report, and remarks for the user alone, since they have paths.

    After Ctrl-C the report has what was finished, and is not `complete`.
    """
    if not 1 <= sweep.repeats <= MAX_REPEATS:
        raise MlxspecError(f"--repeats must be from 1 to {MAX_REPEATS}, not {sweep.repeats}.")
    settings = config.keywords()
    cores = engines(config, sweep.other_drafters)
    core = next(iter(cores.values()))
    tasks = suite.tasks(core, sweep.prompts, sweep.contexts)
    notes: list[str] = []
    remarks: list[str] = []
    plain = arms.plain(core)
    timed = [plain, arms.plain(core, arms.CONTROL)] if sweep.control else [plain]
    timed += arms.ours(cores, sweep.methods, sweep.depths)
    results = _open_log(log, settings, list(cores.values()), sweep)
    if sweep.mlx_lm:
        stock = peers.mlx_lm(core, settings["adapter_path"], config.trust_remote_code)
        if isinstance(stock, str):
            notes.append(stock)
        else:
            timed.append(stock)
    if sweep.llama_cpp:
        timed.append(sweep.llama_cpp)

    planned = runs.schedule(timed, tasks, sweep.temps, sweep.repeats)
    try:
        runs.measure(planned, results, progress)
    except KeyboardInterrupt:
        notes.append("Interrupted.")
        if results.path:
            remarks.append(f"The same command goes on from the runs in {results.path}.")
    finished = [results.rows[key] for key, _, _ in planned if key in results.rows]
    complete = len(finished) == len(planned)
    if complete and log is None and results.path:
        results.path.unlink(missing_ok=True)

    timed = [replace(arm, name=public.arm_name(arm.name, list(cores))) for arm in timed]
    finished = [run | {"arm": public.arm_name(run["arm"], list(cores))} for run in finished]
    about = public.settings(settings, sweep.with_prompts)
    about |= {"draft_models": [public.name(name) for name in cores if name], "repeats": sweep.repeats}
    found = report(core, about, tasks if sweep.with_prompts else [], finished, [arm.name for arm in timed], notes)
    for verdict in verdicts(finished, found["totals"], timed):
        advised = next((arm for arm in timed if arm.name == verdict["arm"]), None)
        verdict["command"] = None
        if advised:
            own = settings | advised.settings | {"temp": verdict["temp"]}
            verdict["command"] = command(public.settings(own, sweep.with_prompts))
            if command(own) != verdict["command"]:
                remarks.append(f"With what the report leaves out, its command is: {command(own)}")
        found["verdicts"].append(verdict)
    drafters = {arm.name: _drafter(arm, cores) for arm in timed if arm.drafts}
    return found | {"complete": complete, "published": sweep.published, "drafters": drafters}, remarks


def _drafter(arm: arms.Arm, cores: dict[str | None, EngineCore]) -> str:
    with_weights = arm.settings["method"] not in LOOKUPS and public.drafter(cores[arm.settings["draft_model"]])
    return with_weights or "lookup in the text"


def report(
    core: EngineCore,
    settings: dict[str, Any],
    tasks: list[suite.Task],
    finished: list[arms.Run],
    names: list[str],
    notes: list[str],
) -> Report:
    """It has the prompts of `tasks`, with plain decoding's replies."""
    rows, totals = summarise(finished, names, settings.get("seed") is not None)
    own_rows = [row for row in totals if row["memory_gb"]]  # Other engines report no memory, and may round otherwise.
    if any(row["identical"] is False for row in own_rows):
        notes = [
            *notes,
            "Some replies differ from plain decoding's. `mlxspec check` tells a rounding tie from a fault.",
        ]
    texts = {run["prompt"]: run["text"] for run in reversed(finished) if run["arm"] == arms.PLAIN}
    shown = {task.number: task for task in tasks if task.number in texts}
    return {
        "version": VERSION,
        "complete": True,
        "machine": _machine.describe(),
        "model": public.model(core),
        "drafters": {},
        "settings": settings | {"backend": core.target.backend.name},
        "verdicts": [],
        "notes": notes,
        "totals": totals,
        "rows": rows,
        "published": [],
        "replies": [
            {"category": task.category, "prompt": task.text, "text": texts[number]} for number, task in shown.items()
        ],
    }
