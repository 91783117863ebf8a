"""The commands of a chat. A turn that starts like one never reaches the model."""

import difflib
import json
import os
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from .._errors import MlxspecError, brief
from .._vision.image import Image
from . import chat_settings, documents, dropped, saved_chats, terminal
from .chat_input import unquoted
from .terminal import tell

if TYPE_CHECKING:
    from .chat_session import ChatSession

HELP = '''\
/retry            Answer the last question again
/clear, r         Start over
/file PATH...     Attach text files or images to your next message
/system TEXT      Set the system prompt; off removes it
/set NAME VALUE   Change a setting, such as temp or max-tokens; alone, show them
/think [on|off]   Switch the model's reasoning
/model [NAME]     Show the model, or go on with another
/save NAME        Keep the chat, as it is now, under a name
/load [NAME]      Go on with a saved chat, or list them
/stats            Show the last reply's figures, and how full the context is
/help, h          Show this
/bye, q, Ctrl-D   Leave. `mlxspec run --resume` brings the chat back.

Enter             Send. A paste is one message.
Alt-Enter         Start a new line. So does \\ before Enter.
"""               Open or close a message of several lines, or one that starts with a slash
Drop a file       Show the model an image. A path in backticks stays text.
Up, Ctrl-R        Recall or search earlier messages
Ctrl-C            Stop the reply'''
LEAVING = ("/bye", "/exit", "/quit")
OTHER_SPELLINGS = {"r": "/clear", "h": "/help", "/?": "/help", "q": "/bye", "exit": "/bye", "quit": "/bye"}
# A path such as /etc/hosts, and a comment such as /* this */, are text.
COMMAND = re.compile(r"\s*(/[a-z?][\w-]*)(?:\s+(.*))?", re.IGNORECASE | re.DOTALL)
RECENT_SHOWN = 10


def parsed(turn: str) -> tuple[str, str] | None:
    """Returns a command's name and the rest of its turn, or None for a message."""
    found = COMMAND.fullmatch(OTHER_SPELLINGS.get(turn, turn))
    return (found[1].lower(), found[2] or "") if found else None


def carry_out(session: "ChatSession", name: str, rest: str) -> None:
    if name in WITH_ARGUMENTS:
        try:
            WITH_ARGUMENTS[name](session, rest)
        except OSError as error:
            raise MlxspecError(f"{brief(error)}. Check the path, its permissions and the free disk space.") from error
    elif name not in NAMES:
        nearest = "".join(f" Did you mean {other}?" for other in difflib.get_close_matches(name, NAMES, n=1))
        tell(f'{name} is not a command.{nearest} /help lists them. To send it as text, put it between """.')
    elif rest and name != "/help":
        tell(f"{name} takes nothing after it, so nothing was done.")
    else:
        ALONE[name](session)


def _first_word(text: str) -> tuple[str, str]:
    word, *rest = text.split(maxsplit=1) or [""]
    return word, "".join(rest)


def _set(session: "ChatSession", rest: str) -> None:
    word, text = _first_word(rest)
    if word == "parameter":  # This and the next are Ollama's forms.
        word, text = _first_word(text)
    if word in ("think", "nothink"):
        _think(session, text or ("on" if word == "think" else "off"))
        return
    names = [chat_settings.name_of(word)] if word else chat_settings.NAMES
    if text:
        session.change({names[0]: chat_settings.value_of(names[0], unquoted(text))})
    for name in names:
        value = getattr(session.options_in_effect, name)
        tell(f"{name}: {'off' if value in (None, ()) else json.dumps(value, ensure_ascii=False)}")


def _think(session: "ChatSession", rest: str) -> None:
    """With no word, it switches to the other state."""
    if rest not in ("", "on", "off"):
        raise MlxspecError("/think takes on or off. Put your question in a message of its own.")
    template = session.core.prompts.template
    if template.family.reasoning is None:
        tell("This model does not reason.")
        return
    options = session.options
    variables = dict(options.chat_template_config or {})
    switches = (variables.pop("enable_thinking", None), options.thinking, template.thinks_by_default)
    is_on = next(switch for switch in switches if switch is not None) and not options.thinking_is_off
    thinking = rest == "on" if rest else not is_on
    budget = options.thinking_budget or None  # A budget of zero would keep reasoning off.
    session.change({"thinking": thinking, "thinking_budget": budget, "chat_template_config": variables})
    tell(f"Thinking is {'on' if thinking else 'off'}.")


def _attachment(session: "ChatSession", path: str) -> str | Image:
    if not re.search(f"{dropped.SUFFIX}$", path, re.IGNORECASE):
        return documents.attached(path)
    image = Image.from_file(path)
    session.core.sight.grid(image)
    return image


def _file(session: "ChatSession", rest: str) -> None:
    """A path is taken as it was typed, or as a terminal quotes a dropped one."""
    words = [rest]
    if not os.path.exists(os.path.expanduser(rest)):
        with suppress(ValueError):
            words = shlex.split(rest)
    if not words:
        raise MlxspecError("/file needs a path. Type it, or drop the file here.")
    paths = [os.path.expanduser(word) for word in words]
    session.attached += [_attachment(session, path) for path in paths]
    tell(f"Your next message comes with {', '.join(map(os.path.basename, paths))}.")


def _model(session: "ChatSession", rest: str) -> None:
    if rest:
        session.switch_to(rest)
    tell(f"The model is {session.chat.model}.")


def _save(session: "ChatSession", rest: str) -> None:
    if not rest:
        raise MlxspecError("/save needs a name, as in /save holiday.")
    path = saved_chats.path_of(rest)
    if path.exists():
        kept = saved_chats.new_path()
        saved_chats.write(saved_chats.read(path), kept)
        tell(f"What had that name is among the recent chats now, as {kept.stem}.")
    saved_chats.write(session.recorded(), path)
    session.keep()
    tell(f"Saved. /load {rest} brings it back.")


def _load(session: "ChatSession", rest: str) -> None:
    if rest:
        session.go_on_with(saved_chats.find(rest))
        return
    paths = saved_chats.named() + saved_chats.recent()[:RECENT_SHOWN]
    for path in paths:
        try:
            opening = "".join(map(terminal.gist, saved_chats.read(path).messages[:1]))
        except MlxspecError as error:
            opening = str(error)
        tell(f"{path.stem:<24}{opening}")
    tell(f"/load NAME goes on with one. They are in {saved_chats.folder()}." if paths else "No chat is saved yet.")


def _stats(session: "ChatSession") -> None:
    if session.last is None:
        tell("There are no figures until the model has written something.")
        return
    terminal.summarise(session.last)
    used = session.last.prompt_tokens + len(session.last.tokens)
    tell(f"Context: {used:,} of {session.core.context_length:,} tokens")


def _show(session: "ChatSession", _: str) -> None:
    _model(session, "")
    _set(session, "")


WITH_ARGUMENTS: dict[str, Callable[["ChatSession", str], None]] = {
    "/file": _file,
    "/system": lambda session, rest: _set(session, f"system {rest}"),
    "/set": _set,
    "/show": _show,
    "/think": _think,
    "/model": _model,
    "/save": _save,
    "/load": _load,
}
ALONE: dict[str, Callable[["ChatSession"], None]] = {
    "/retry": lambda session: session.retry(),
    "/clear": lambda session: session.clear(),
    "/stats": _stats,
    "/help": lambda _: tell(HELP),
}
NAMES = [*WITH_ARGUMENTS, *ALONE, *LEAVING]
