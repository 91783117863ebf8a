"""Turns the entries of a prompt set into token ids."""

from ..._engine.core import EngineCore
from ..._errors import MlxspecError, log
from ..._options import Options
from .entry import Entry


class EntryEncoder:
    def __init__(self, core: EngineCore, context_length: int) -> None:
        self._core = core
        self._context_length = context_length
        self._has_checked_tools = False

    def __call__(self, entry: Entry) -> list[int]:
        """An error names the entry's place in its file."""
        defaults = self._core.defaults
        if not entry.tools:
            return self._encode(entry, defaults)
        template_config = {**(defaults.chat_template_config or {}), "tools": entry.tools}
        tokens = self._encode(entry, defaults.updated({"chat_template_config": template_config}))
        if not self._has_checked_tools and tokens == self._encode(entry, defaults):
            log.warning(f"{entry.where} has tools, and this model's chat template leaves them out of the prompt.")
        self._has_checked_tools = True
        return tokens

    def _encode(self, entry: Entry, options: Options) -> list[int]:
        try:
            return self._core.prompts.encode(entry.prompt, options, self._context_length).tokens
        except MlxspecError as error:
            raise MlxspecError(f"{entry.where}: {error}") from error
