"""Where LM Studio keeps its models. They are read from there, and nothing is written there."""

from contextlib import suppress
from pathlib import Path

from .._checkpoint import files
from .._errors import MlxspecError


def _homes() -> list[Path]:
    """Older releases use the second folder, and a pointer file names any other."""
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache" / "lm-studio"]
    with suppress(OSError, UnicodeError):
        homes.append(Path((Path.home() / ".lmstudio-home-pointer").read_text(encoding="utf-8").strip()))
    return [home for home in homes if home.is_absolute()]


def _roots() -> list[Path]:
    roots = []
    for home in _homes():
        roots.append(home / "models")
        with suppress(MlxspecError, KeyError, TypeError):
            roots.append(Path(files.read_json(home / "settings.json")["downloadsFolder"]))
    return list(dict.fromkeys(root.resolve() for root in roots if root.is_absolute()))


def folders() -> list[Path]:
    """Returns the folder of each model, which lies in its publisher's."""
    return [folder for root in _roots() for folder in sorted(root.glob("*/*/"))]


def owns(folder: Path) -> bool:
    return folder.absolute().parent.parent.resolve() in _roots()
