"""Imports point one way, those inside functions too."""

import ast
from importlib.util import resolve_name

from support import ROOT

# A package may import only from later lines. The modules that are not named here lie below them all.
LAYERS = [
    ["__init__", "__main__"],
    ["_api", "_cli", "events"],
    ["_serve", "_tools"],
    ["_resolve"],
    ["_engine"],
    ["_chat", "_embedding"],
    ["_control", "_drafters", "_vision"],
    ["_decode"],
    ["_checkpoint"],
    ["_model", "_backends"],
]
DEPTH = {package: depth for depth, layer in enumerate(LAYERS) for package in layer}
# Within a layer, only these imports are allowed.
BESIDE = {("_cli", "_api"), ("_model", "_backends"), ("_tools", "_serve")}
NETWORK = ("huggingface_hub", "httpx", "requests", "socket", "urllib.request", "http.")


def imports(source, package):
    """Yields the full name of everything that a module imports."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def edges():
    """Yields each file with its top-level package and a name that it imports."""
    for path in (ROOT / "mlxspec").rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        for name in imports(path.read_bytes(), ".".join(parts[:-1])):
            yield "/".join(parts), parts[1], name


def points_down(package, name):
    top, _, rest = name.partition(".")
    other = rest.partition(".")[0]
    if top != "mlxspec" or other == package or other not in DEPTH:
        return True
    return DEPTH.get(package, len(LAYERS)) < DEPTH[other] or (package, other) in BESIDE


def test_imports_point_down():
    assert [(file, name) for file, package, name in edges() if not points_down(package, name)] == []


def test_a_lazy_import_that_points_up_would_be_found():
    [name] = imports("def later():\n    from .._resolve import hub", "mlxspec._engine")
    assert not points_down("_engine", name) and not points_down("_errors", name) and points_down("_tools", name)


def test_every_package_has_a_layer():
    assert {path.parent.name for path in (ROOT / "mlxspec").glob("*/__init__.py")} <= DEPTH.keys()


def test_the_engine_and_what_lies_below_it_cannot_reach_the_hub():
    below = [(file, name) for file, package, name in edges() if DEPTH.get(package, len(LAYERS)) >= DEPTH["_engine"]]
    assert [(file, name) for file, name in below if name.startswith(NETWORK)] == []
