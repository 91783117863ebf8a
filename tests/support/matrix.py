"""A test marked `matrix` has many combinations of parameters. By default, it runs enough to use each value once.

A case marked `slow` is costly, and mostly a further variant of another. It too runs only with --whole-matrix.
"""

from collections import Counter, defaultdict

import pytest


def pytest_addoption(parser):
    parser.addoption("--whole-matrix", action="store_true", help="run every combination of a matrix test's parameters")


def covering(cases):
    """Takes the case with the most values that are still missing, and of equals the one whose values are least used."""
    values = {case: [(name, repr(value)) for name, value in case.callspec.params.items()] for case in cases}
    uses = Counter()
    chosen = []
    while True:
        best = min(cases, key=lambda case: sorted(uses[value] for value in values[case]))
        if all(uses[value] for value in values[best]):
            return chosen
        chosen.append(best)
        uses.update(values[best])


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--whole-matrix"):
        return
    matrices = defaultdict(list)
    for item in items:
        if item.get_closest_marker("matrix"):
            matrices[item.function].append(item)
    dropped = {case for cases in matrices.values() for case in set(cases) - set(covering(cases))}
    dropped |= {item for item in items if item.get_closest_marker("slow")}
    config.hook.pytest_deselected(items=[item for item in items if item in dropped])
    items[:] = [item for item in items if item not in dropped]
