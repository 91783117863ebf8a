"""The names that clients know a server's models by."""

import os
from pathlib import Path

from .chat_request import Refusal

# This names the model for a request whose own name is unknown. Agents send names of their vendors' for some roles.
FALLBACK_HEADER = "X-Mlxspec-Fallback-Model"
UNNAMED = "default_model"  # Clients of mlx_lm.server send this.


def root(given: str) -> str:
    """What a --model stands for: a folder's whole path, or else the name itself."""
    folder = os.path.expanduser(given)
    return os.path.abspath(folder) if os.path.isdir(folder) else given


class ModelNames:
    def __init__(self, given: list[str]) -> None:
        """`given` has the values of --model. A folder goes by its own name, unless another model has that too."""
        self.roots = [root(name) for name in given]
        short = [Path(name).name if os.path.isabs(name) else name for name in self.roots]
        self.ids = [own if short.count(own) == 1 else whole for own, whole in zip(short, self.roots, strict=True)]
        self._given = given

    def find(self, name: str, fallback: str = "") -> int:
        """The number of the model that a client means. With no name, or only one model, that is the first."""
        for candidate in filter(None, (name, fallback)):
            if len(numbers := self._matches(candidate)) == 1:
                return numbers[0]
        if name in ("", UNNAMED) or len(self.ids) == 1:
            return 0
        message = (
            f"The name {name[:200]!r} does not pick one of this server's models. Use one of {', '.join(self.ids)}."
        )
        raise Refusal(404, message, "model")

    def _matches(self, name: str) -> list[int]:
        """An exact name comes first. Otherwise its case, its owner and its parent folders do not matter."""
        for names in (self.ids, self._given, self.roots):
            if name in names:
                return [names.index(name)]
        return [number for number, own in enumerate(self.roots) if _last_part(own) == _last_part(name)]


def _last_part(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2].lower()
