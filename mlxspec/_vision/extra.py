"""The packages that the extra `vision` installs."""

from importlib.util import find_spec

from .._errors import MlxspecError

MODULES = ("mlx_vlm", "PIL", "pillow_heif")


def is_installed() -> bool:
    return all(map(find_spec, MODULES))


def require(purpose: str = "Images") -> None:
    if not is_installed():
        raise MlxspecError(f"{purpose} need the extra `vision`. Install it: pip install 'mlxspec[vision]'")
