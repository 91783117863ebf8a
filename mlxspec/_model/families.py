"""What the probe cannot know about a family, mostly because it shows only in a context longer than the probe's.

A family is named by its file in `mlx_lm.models`, so a model that runs another family's code gets that family's
entry too. A family with no entry gets whatever the probe finds.
"""

from dataclasses import dataclass

import mlx.nn as nn

from .._views import modules, origin


@dataclass(frozen=True)
class FamilyQuirks:
    no_trees: str | None = None  # This is why its trees would be wrong in a long context.
    absorbs_latent: bool = True  # If it has latent attention, that has the form that `latent.py` expects.


_SPARSE = "its sparse attention picks keys by their place in the cache"
_SCALED = "it scales its queries by their place in the pass"

FAMILIES = {
    "deepseek_v32": FamilyQuirks(no_trees=_SPARSE),
    "deepseek_v41": FamilyQuirks(no_trees=_SPARSE),
    "iquestloopcoder": FamilyQuirks(no_trees="its second loop has a window of its own"),
    "llama4": FamilyQuirks(no_trees="it cuts attention into chunks by each token's place in the pass"),
    "minimax_m3_vl": FamilyQuirks(no_trees=_SPARSE),
    "ministral3": FamilyQuirks(no_trees=_SCALED),
    "mistral4": FamilyQuirks(no_trees=_SCALED, absorbs_latent=False),
    "phi3small": FamilyQuirks(no_trees=_SPARSE),
}


def of(module: nn.Module) -> FamilyQuirks:
    """The entry for the code of this very module."""
    return FAMILIES.get(origin(module).__module__.removeprefix("mlx_lm.models."), FamilyQuirks())


def tree_obstacle(network: nn.Module) -> str | None:
    return next((reason for module in modules(network) if (reason := of(module).no_trees)), None)
