"""`mlxspec launch`."""

import inspect
from typing import Annotated, Any

import typer

from .._errors import OptionError
from . import serve

# What `launch` does not know belongs to the agent.
PARSING = {"ignore_unknown_options": True, "allow_extra_args": True}
# Agents set their own limit on a reply, and several of them have another meaning for -m.
LEFT_TO_THE_AGENT = {"max_tokens", "model"}
# These matter to `launch` itself, and not only to a server that it starts.
READ_HERE = {"agent", "model", "host", "port", "api_key", "max_context", "sampling"}


def launch(
    context: typer.Context,
    agent: Annotated[str, typer.Argument(help="claude, codex, opencode or aider. Further arguments go to it.")],
    model: Annotated[str | None, typer.Option(help="Short name, Hub id or folder, unless a server runs.")] = None,
    **given: Any,
) -> None:
    """Start a coding agent that is set up for a local model, and a server if none is running.

    The other flags are those of `serve`. Put -- before an argument for the agent that has the name of one of them.
    """
    from .._tools.launch import run
    from .._tools.launch.server import Address

    if given["max_context"] is not None and given["max_context"] < 2:
        raise OptionError("max_context", f"must be at least 2, not {given['max_context']}.")
    address = Address(given["host"], given["port"], given["api_key"])
    choice = run.ServerChoice(
        address,
        port_given=_was_typed(context, "port"),
        model=model,
        max_context=given["max_context"],
        sampling=given["sampling"],
        flags=_typed_flags(context),
    )
    raise typer.Exit(run.launch(agent, context.args, choice))


def _was_typed(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def _typed_flags(context: typer.Context) -> dict[str, list[str]]:
    """The flags of `serve` that the user typed, each with the arguments that give it to the server."""
    flags = {}
    for parameter in context.command.params:
        name = str(parameter.name)
        if name in READ_HERE or not _was_typed(context, name):
            continue
        flag = parameter.opts[0]
        value = context.params[name]
        if isinstance(value, bool):
            flags[flag] = [flag if value else parameter.secondary_opts[0]]
        elif isinstance(value, list | tuple):
            flags[flag] = [f"{flag}={item}" for item in value]
        else:
            flags[flag] = [f"{flag}={value}"]
    return flags


def _take_flags_of_serve() -> None:
    own = [parameter for parameter in inspect.signature(launch).parameters.values() if parameter.name != "given"]
    shared = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for parameter in inspect.signature(serve.serve).parameters.values()
        if parameter.name not in LEFT_TO_THE_AGENT and parameter.annotation is not typer.Context
    ]
    launch.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    launch.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *shared]}


_take_flags_of_serve()
