"""What `check` says of the target itself: what the probe allows it, and whether its replies are mlx-lm's."""

from collections.abc import Iterator

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from ..._engine.conversation import generate
from ..._engine.core import EngineCore
from ..._model import parts
from ..._model.model import Model
from .findings import Finding

CAPABILITY_NAMES = {
    "rollback": "rollback",
    "replay": "rollback within the pass",
    "trees": "trees",
    "batching": "shared passes",
}
STOCK_CHUNK = 256
# Rounding may put a token this many logits behind mlx-lm's best, in a float32 model and in any other.
FLOAT32_MARGIN = 0.02
ROUNDED_MARGIN = 0.5
# Rounding that swaps an expert, or meets an outlier, moves a few tokens further. A fault moves more, or by more.
RARE_SHARE = 0.05
WILD_MARGIN = 3.0


def limits(target: Model) -> list[str]:
    """A sentence for each thing that the probe took away."""
    found = {name: getattr(target.capabilities, field) for field, name in CAPABILITY_NAMES.items()}
    if not found["rollback"]:
        return [f"Nothing can draft for this model: {found['rollback'].reason}."]
    sentences = [f"No {name}: {capability.reason}." for name, capability in found.items() if not capability]
    return sentences + [f"The probe turned off {path}, which disagreed with mlx-lm." for path in target.turned_off]


def capabilities(target: Model) -> Finding:
    if not target.capabilities.rollback:
        return Finding("capabilities", "FAILED", " ".join(limits(target)))
    able = [name for field, name in CAPABILITY_NAMES.items() if getattr(target.capabilities, field)]
    detail = " ".join([f"It has {', '.join(able)}.", *limits(target)])
    return Finding("capabilities", "warning" if target.turned_off else "ok", detail)


def _gaps(network: nn.Module, prompt: list[int], reply: list[int]) -> Iterator[float]:
    """How far each token of the reply is behind the best, by mlx-lm's own forward code and caches."""
    caches = make_prompt_cache(network)
    for start in range(0, len(prompt) - 1, STOCK_CHUNK):
        network(mx.array([prompt[:-1][start : start + STOCK_CHUNK]]), cache=caches)
        mx.eval([cache.state for cache in caches])
    inputs = prompt[-1:] + reply[:-1]
    for start in range(0, len(reply), STOCK_CHUNK):
        rows = slice(start, start + STOCK_CHUNK)
        logits = network(mx.array([inputs[rows]]), cache=caches)[0].astype(mx.float32)
        ours = mx.take_along_axis(logits, mx.array(reply[rows])[:, None], axis=-1)[:, 0]
        yield from (logits.max(axis=-1) - ours).tolist()


def same_as_mlx_lm(core: EngineCore, replies: list[tuple[list[int], list[int]]]) -> Finding:
    """Scores each greedy reply to its prompt with the network as it was loaded, which none of our wiring touches."""
    if core.defaults.kv_bits:  # A quantized cache changes the text, and is not what is being checked.
        replies = [(prompt, generate(core, prompt, kv_bits=None).tokens) for prompt, _ in replies]
    network = core.source.network
    exact = core.target.dtype == mx.float32 and not parts.is_16_bit(network) and not parts.is_quantized(network)
    margin = FLOAT32_MARGIN if exact else ROUNDED_MARGIN
    gaps = [gap for prompt, reply in replies for gap in _gaps(network, prompt, reply)]
    beyond = [gap for gap in gaps if not gap <= margin]  # A NaN is beyond it too.
    if not beyond:
        ties = sum(gap > 0 for gap in gaps)
        rounding = f", {ties} of them up to a rounding tie" if ties else ""
        return Finding("mlx-lm", "ok", f"Its own code picks the same {len(gaps)} tokens{rounding}.", bool(ties))
    detail = f"Its own code prefers another token at {len(beyond)} of {len(gaps)}, by up to {max(beyond):.3g} logits."
    if not exact and len(beyond) <= RARE_SHARE * len(gaps) and all(gap < WILD_MARGIN for gap in beyond):
        return Finding("mlx-lm", "warning", f"{detail} Rounding can do that now and then, above all with experts.")
    return Finding("mlx-lm", "FAILED", f"{detail} Rounding explains {margin}, so this is a bug. Please report it.")
