"""`mlxspec bench`."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Exit, Option

from .._config import LoadConfig
from .._errors import MlxspecError, OptionError, log
from .._options import Options
from . import flags, terminal

T = TypeVar("T")


def _listed(text: str, flag: str, kind: Callable[[str], T], like: str | None = None) -> list[T]:
    """Parses a list with commas. Each item is checked as the option `like` would be."""
    try:
        items = list(dict.fromkeys(kind(item.strip()) for item in text.split(",") if item.strip()))
        if like:
            for item in items:
                Options().updated({like: item})
    except OptionError as error:
        raise MlxspecError(f"Each item of {flag} {error.reason}") from error
    except ValueError as error:
        raise MlxspecError(f"{flag} takes a list with commas, and cannot use {text!r}: {error}") from error
    return items


@flags.with_flags(
    flags.without(flags.MODELS, "method", "num_draft_tokens", "tree_nodes"),
    flags.only(flags.REPLY, "system_prompt", "chat_template_config", "top_p", "top_k", "min_p", "seed"),
    flags.CACHE,
)
def bench(
    config: LoadConfig,
    case: Annotated[str | None, Option(help="A named set-up, such as smollm2 or qwen-27b-4bit.")] = None,
    prompts: Annotated[Path | None, Option(help="Your own prompts: JSON, CSV, YAML or one on each line.")] = None,
    categories: Annotated[str, Option(help="Only the prompts of these categories, with commas.")] = "",
    methods: Annotated[str, Option(help="What to time, such as auto,ngram,mtp:3. By default, every method.")] = "",
    depths: Annotated[str, Option(help="Also time these fixed depths.")] = "",
    temps: Annotated[str, Option(help="Temperatures, such as 0,0.8.")] = "0",
    contexts: Annotated[str, Option(help="Lengths to pad the prompts to, such as 0,4096.")] = "0",
    max_tokens: Annotated[int, Option("--max-tokens", "-m", min=2, help="Longest reply.")] = 128,
    repeats: Annotated[int, Option(help="Runs of each prompt with each method.")] = 3,
    also_draft_model: Annotated[list[str] | None, Option(help="A further drafter to compare. Repeatable.")] = None,
    control: Annotated[bool, Option("--control", help="Time plain decoding twice, to show the noise.")] = False,
    mlx_lm: Annotated[bool, Option(help="Time stock mlx-lm too.")] = True,
    llama_cpp: Annotated[Path | None, Option(help="Folder of llama.cpp's programs, to time it too.")] = None,
    gguf: Annotated[Path | None, Option(help="The same model for llama.cpp.")] = None,
    report: Annotated[Path | None, Option(help="Write an HTML report with plots to this file.")] = None,
    with_prompts: Annotated[
        bool, Option("--with-prompts", help="Put the prompts and the replies in --report and --json.")
    ] = False,
    log_file: Annotated[Path | None, Option("--log", help="Keep every run in this file, and go on from it.")] = None,
    markdown: Annotated[bool, Option("--markdown", help="Print Markdown, to paste into an issue or a forum.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Time plain decoding against each way of drafting."""
    if markdown and as_json:
        raise MlxspecError("--markdown and --json both go to standard output. Choose one.")
    if report:
        _require_writable(report, [prompts, log_file])
    lists: dict[str, Any] = {
        "methods": [name for name in _listed(methods, "--methods", str) if name != "none"],
        "depths": _listed(depths, "--depths", int, "num_draft_tokens"),
        "temps": _listed(temps, "--temps", float, "temp") or [0.0],
        "contexts": _listed(contexts, "--contexts", int, "quantized_kv_start") or [0],
    }
    from .._files import write_text
    from .._tools.bench import bench as run
    from .._tools.bench import cases, page, peers, suite, tables

    named = cases.read(case) if case else {}
    if case and (config.model != flags.DEFAULT_MODEL or config.draft_model):
        raise MlxspecError("--case chooses the models. Leave out --model and --draft-model, or --case.")
    sweep = run.Sweep(
        suite.read(prompts, _listed(categories, "--categories", str)),
        **lists,
        repeats=repeats,
        other_drafters=[*named.get("other_drafters", []), *(also_draft_model or [])],
        control=control,
        mlx_lm=mlx_lm,
        llama_cpp=peers.llama_cpp(llama_cpp, gguf, max_tokens),
        published=named.get("published", []),
        with_prompts=with_prompts,
    )
    config = config.updated(max_tokens=max_tokens, **{key: named[key] for key in cases.SETTINGS if key in named})
    with terminal.progress_bar("Timing") as progress:
        found, remarks = run.bench(config, sweep, log_file, progress)

    if as_json or markdown:
        print(json.dumps(found) if as_json else terminal.inert(tables.markdown(found)))
    else:
        for text, command in tables.opening(found):
            print(terminal.inert(f"{text}\n  {command}" if command else text))
        print()
        for table in tables.tables(found):
            terminal.table(table.title, table.header, table.rows)
        print(terminal.inert("\n".join(tables.footnotes(found))))
    for remark in remarks:
        log.info(remark)
    if report:
        write_text(report, page.render(found))
        log.info(f"Wrote {report}.")
    if not found["complete"]:
        raise Exit(130)


def _require_writable(report: Path, inputs: list[Path | None]) -> None:
    folder = next(parent for parent in report.absolute().parents if parent.exists())
    if report.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise MlxspecError(f"Cannot write the report to {report}. Give a file in a folder that you can write to.")
    if any(path and path.resolve() == report.resolve() for path in inputs):
        raise MlxspecError(f"--report would overwrite {report}, which this command reads. Choose another name.")
