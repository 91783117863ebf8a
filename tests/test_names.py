"""One name has one meaning in the package."""

import ast
from collections import defaultdict

from support import ROOT


def test_no_two_classes_share_a_name_even_if_one_is_private():
    places = defaultdict(list)
    for path in (ROOT / "mlxspec").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(str(path.relative_to(ROOT)))
    assert places["Scheduler"] == ["mlxspec/_engine/scheduler.py"]
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}
