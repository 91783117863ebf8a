"""Two faults that leave a head working, only worse: layer ids that are off by one, and the wrong anchor row.

Publishers disagree on both conventions, and nothing in the weights tells which was meant. So the head drafts at
every position of the same replies under each convention, and the accepted lengths are compared in pairs.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import mlx.core as mx
import numpy as np

from ..._decode.draft import Budget, DrafterSpec
from ..._decode.drafter_set import Hidden
from ..._decode.sampling import Sampler
from ..._decode.vocabulary import common_prefix_length
from ..._drafters.block.network import BlockHead
from ..._engine.core import EngineCore
from ..._options import Options
from .findings import Finding

DEPTH = 3
MAX_POSITIONS = 128  # This many positions of each reply are used.
PREFILL_STEP = 128
# Another convention must gain this share of the tokens a round, and by this many standard errors.
LEAST_GAIN = 0.03
LEAST_Z = 3.0
LEAST_SAMPLES = 8


@dataclass(frozen=True)
class _Convention:
    fault: str
    change: str
    remedy: str
    method: DrafterSpec
    shift: int = 0  # It reads each hidden state this many layers later.


def _others(method: DrafterSpec) -> Iterator[_Convention]:
    config = method.network.config if isinstance(method.network, BlockHead) else None
    ids = f"each of {config.taps_key}" if config else "each layer id"
    for shift, word, verb in ((1, "later", "Add 1 to"), (-1, "earlier", "Take 1 from")):
        remedy = f"{verb} {ids} in the head's config.json."
        yield _Convention("hidden-state tap", f"reading each state one layer {word}", remedy, method, shift)
    if config:
        row, value = ("the anchor's own row", "true") if config.first_row else ("the row after the anchor", "false")
        remedy = f"Set sample_from_anchor to {value} in the head's config.json."
        other = replace(method, start=partial(method.start, other_anchor=True))  # type: ignore[call-arg]
        yield _Convention("anchor row", f"drafting from {row}", remedy, other)


def check(core: EngineCore, method: DrafterSpec, texts: list[tuple[list[int], list[int]]]) -> Finding:
    """`method` has taps of its own choosing. Each text is a prompt and its greedy reply."""
    others = list(_others(method))
    conventions = [_Convention("", "", "", method), *others]
    layers = len(core.target.network.layers)
    sources = [{tap: min(max(tap + each.shift, 0), layers) for tap in method.taps} for each in conventions]
    for tap in {tap for source in sources for tap in source.values()}:
        core.target.tap(tap)

    lengths: list[list[int]] = [[] for _ in conventions]
    for prompt, reply in texts:
        text = prompt + reply[:MAX_POSITIONS]
        hidden = _hidden_states(core, text)
        for convention, source, found in zip(conventions, sources, lengths, strict=True):
            shown = {tap: hidden[source[tap]] for tap in method.taps}
            found += _accepted_lengths(core, convention.method, shown, text, len(prompt) + 1)

    own, *rest = (1 + np.array(found, float) for found in lengths)
    if own.size < LEAST_SAMPLES * (DEPTH + 1):
        return Finding("alignment", "warning", "The replies are too short to check the head's layer ids. Raise -m.")
    best, tokens = max(zip(others, rest, strict=True), key=lambda pair: pair[1].mean())
    if not is_better(tokens, own):
        return Finding("alignment", "ok", "No other convention for its layer ids or its anchor row drafts better.")
    detail = f"Tokens a round go from {own.mean():.2f} to {tokens.mean():.2f} on {best.change}. {best.remedy}"
    return Finding(best.fault, "FAILED", detail)


def _hidden_states(core: EngineCore, tokens: list[int]) -> Hidden:
    cache = core.target.make_cache()
    chunks = []
    for start in range(0, len(tokens), PREFILL_STEP):
        chunks.append(core.target.forward(mx.array(tokens[start : start + PREFILL_STEP]), cache).hidden)
        mx.eval(chunks[-1], cache.arrays())
    return {tap: mx.concatenate([chunk[tap] for chunk in chunks], axis=1) for tap in chunks[0]}


def _accepted_lengths(core: EngineCore, method: DrafterSpec, hidden: Hidden, text: list[int], first: int) -> list[int]:
    """How many draft tokens would be accepted after each prefix of the text, from the one of `first` tokens on."""
    tokens: list[int] = []
    drafter = method.start(tokens, core.target.make_cache())
    sampler = Sampler(Options(), core.target.vocab_size, tokens, core.target.backend)
    lengths = []
    for known in range(first, len(text)):
        observed = max(0, len(tokens) - 1)
        tokens += text[len(tokens) : known]
        drafter.observe({tap: states[:, observed : known - 1] for tap, states in hidden.items()})
        draft: list[int] = drafter.propose(Budget(DEPTH), sampler).tokens.tolist()  # type: ignore[assignment]
        lengths.append(common_prefix_length(draft[1:], text[known:]))
    return lengths


def is_better(other: np.ndarray, own: np.ndarray) -> bool:
    """A paired test. Neighbouring drafts overlap, so each sample is the mean over a stretch of positions."""
    stretches = (other - own)[: own.size - own.size % (DEPTH + 1)].reshape(-1, DEPTH + 1).mean(axis=1)
    standard_error = stretches.std(ddof=1) / np.sqrt(stretches.size)
    return bool(stretches.mean() > max(LEAST_GAIN * own.mean(), LEAST_Z * standard_error))
