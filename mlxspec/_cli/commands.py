"""The table of commands. Only the chosen one's module is imported."""

import re
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from .. import __version__
from .._errors import MlxspecError

# Each command has its module and function, and its line in `mlxspec --help`. `app.QUICK` has those with none.
COMMANDS = {
    "run": ("run", "run", "Chat with a model, or ask it one question."),
    "serve": ("serve", "serve", "Serve models to apps, in OpenAI's and Anthropic's protocols."),
    "launch": ("launch", "launch", "Start a coding agent on a local model."),
    "plan": ("plan", "plan", "Say which models fit a Mac, and how fast they should run."),
    "pull": ("run", "pull", "Download a model and its drafter."),
    "list": (None, None, "Show the models on disk."),
    "rm": (None, None, "Remove models from the disk."),
    "generate": ("generate", "generate", "Answer one prompt, with mlx-lm's flags."),
    "chat": ("chat", "chat", "Chat, with mlx-lm's flags."),
    "convert": ("convert", "convert", "Convert or quantize a checkpoint."),
    "add-head": ("convert", "add_head", "Give a conversion its MTP head back."),
    "check": ("check", "check", "Test a model and its drafter, or this machine."),
    "bench": ("bench", "bench", "Measure the gain from drafting."),
    "train": ("train", "train", "Tune a drafter, or train a new one."),
    "cache": ("cache", "cache", "Show what mlxspec has stored, or clear cached prompts."),
}
TAKE_A_MODEL = ("serve", "plan", "generate", "chat", "convert", "add-head", "check", "bench", "train")
# Ollama has these.
ELSEWHERE = {
    "ls": "`mlxspec list` shows the models on disk.",
    "show": "`mlxspec plan MODEL` shows a model's sizes, context and drafters.",
    "ps": "Nothing runs in the background. A server that you started shows its models at its own address.",
    "stop": "Nothing runs in the background. Ctrl-C stops a server, and --idle-unload frees its memory.",
}


class _CommandWithModel(TyperCommand):
    """It takes `MODEL` for `--model MODEL`, as `run` does."""

    allow_extra_args = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given, names, _ = self.make_parser(ctx).parse_args(list(args))
        option = next(parameter for parameter in self.params if "--model" in parameter.opts)
        if not option.multiple and len(names) + (option.name in given) > 1:
            raise MlxspecError(f"`{self.name}` takes one model, and {names[-1]!r} is a word too many. See its --help.")
        return super().parse_args(ctx, [*(f"--model={name}" for name in names), *args])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[MODEL]", *super().collect_usage_pieces(ctx)]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"mlxspec {__version__}")
        raise typer.Exit


def _top(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Make a language model write faster on MLX without changing what it writes."""


def application(chosen: str | None) -> typer.Typer:
    """Commands other than the chosen one are there only to be listed."""
    if chosen in ELSEWHERE:
        raise MlxspecError(f"There is no command `{chosen}`. {ELSEWHERE[chosen]}")
    app = typer.Typer(
        callback=_top,
        add_completion=False,
        rich_markup_mode="rich" if chosen else None,  # The list of commands is plain text, which is quicker.
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, (module_name, function, summary) in COMMANDS.items():
        if name != chosen or module_name is None or function is None:
            app.command(name, help=summary)(lambda: None)
            continue
        module = import_module(f".{module_name}", __package__)
        kind = _CommandWithModel if name in TAKE_A_MODEL else None
        settings = module.PARSING if name == "launch" else None
        app.command(name, cls=kind, short_help=summary, context_settings=settings)(getattr(module, function))
    return app


def in_our_spelling(arguments: list[str]) -> list[str]:
    """mlx-lm takes `--extra-eos-token a b`, and its server has a second name for a flag, too long for our help."""
    result: list[str] = []
    for argument in arguments:
        if result[-2:-1] == ["--extra-eos-token"] and not argument.startswith("-"):
            result.append("--extra-eos-token")
        result.append(re.sub(r"^--chat-template-args(?==|$)", "--chat-template-config", argument))
    return result
