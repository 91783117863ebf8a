"""The packages that the extra `vision` installs."""

import shlex
import sys
from importlib.metadata import distribution
from importlib.util import find_spec

from .._errors import MlxspecError

MODULES = ("mlx_vlm", "PIL", "pillow_heif")


def is_installed() -> bool:
    return all(map(find_spec, MODULES))


def require(purpose: str = "Images") -> None:
    if not is_installed():
        raise MlxspecError(f"{purpose} need the extra `vision`. Install it: {_install_command()}")


def _install_command() -> str:
    """It names this very environment, and those that uv makes have no pip."""
    if "uv" in (distribution("mlxspec").read_text("INSTALLER") or ""):
        return shlex.join(["uv", "pip", "install", "--python", sys.executable, "mlxspec[vision]"])
    return shlex.join([sys.executable, "-m", "pip", "install", "mlxspec[vision]"])
