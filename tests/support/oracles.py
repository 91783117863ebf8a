"""Oracles, and drafters whose drafts a test controls."""

import itertools
import subprocess
import sys
from dataclasses import replace
from functools import cache, partial

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.generate import generate_step

from mlxspec._decode.draft import Draft, Drafter, DrafterSpec
from support import DATA

END = 255
PROMPT = list(b"six ten, six ten, six")
DTYPES = ["float32", "float16", "bfloat16"]
# On stock MLX, rounding may depend on the rows in a pass. A reply may leave plain decoding's only at a token
# whose logit is this close to the best. The tiny models' logits have a spread of 2 to 3.
MARGIN = {"float32": 1e-3, "float16": 0.04, "bfloat16": 0.3}
HAS_CPU_KERNELS = sys.platform == "linux" and mx.default_device() == mx.cpu
linux_only = pytest.mark.skipif(not HAS_CPU_KERNELS, reason="the CPU kernels are for Linux")
# The back end that runs MLX's own kernels. On a Mac, and under the Metal stand-in, that is the default one.
MLX_BACKEND = "stock" if HAS_CPU_KERNELS else "auto"
BACKENDS = [MLX_BACKEND, "auto"] if HAS_CPU_KERNELS else [MLX_BACKEND]
# Each is a back end and a dtype: every dtype on MLX's own kernels, and one on our CPU kernels.
SETTINGS = [(MLX_BACKEND, dtype) for dtype in DTYPES] + [(backend, "bfloat16") for backend in BACKENDS[1:]]


@cache
def stock_model(folder):
    return mlx_lm.load(str(folder))


def plain(folder, prompt=PROMPT, count=40, **options):
    """Stock mlx-lm's plain decoding, up to the end token: its tokens and the log-probabilities behind them."""
    tokens, logprobs = [], []
    for token, row in generate_step(mx.array(prompt), stock_model(folder)[0], max_tokens=count, **options):
        logprobs.append(np.array(row.astype(mx.float32)))
        if token == END:
            break
        tokens.append(token)
    return tokens, logprobs


def assert_follows(tokens, oracle, margin):
    expected, logprobs = oracle
    for index, (ours, theirs) in enumerate(itertools.zip_longest(tokens, expected, fillvalue=END)):
        if ours != theirs:
            assert index < len(logprobs), "the reply is too long"
            gap = logprobs[index][theirs] - logprobs[index][ours]
            assert gap <= margin, f"token {index} is {ours}, not {theirs}, at a logit margin of {gap}"
            return


def rigged_block(tokens, truth, depth, right):
    """The true continuation, wrong from draft token number `right` on."""
    draft_tokens = (truth[len(tokens) :] + [END] * depth)[:depth]
    return mx.array(
        tokens[-1:] + draft_tokens[:right] + [(draft_token + 1) % 248 for draft_token in draft_tokens[right:]]
    )


class Scripted(Drafter):
    def __init__(self, truth, pattern, tokens, cache):
        super().__init__(tokens, cache)
        self.truth, self.pattern = truth, itertools.cycle(pattern)

    def propose(self, budget, sampler):
        return Draft(rigged_block(self.tokens, self.truth, budget.depth, next(self.pattern)))


def script(engine, truth, pattern=(64,)):
    """Make the engine draft from `truth` (prompt and reply), with `pattern` right tokens in successive rounds."""
    engine._core.methods = [DrafterSpec("scripted", 4, partial(Scripted, truth, pattern)), *engine._core.methods]
    engine._core.defaults = engine._core.defaults.updated(
        {"num_draft_tokens": engine._core.defaults.num_draft_tokens or 4}
    )
    return engine


def intercept(engine, change):
    """Pass each proposal of the engine's own drafter through `change(drafter, propose, budget, sampler)`."""
    method = engine._core.methods[0]

    def start(tokens, cache):
        drafter = method.start(tokens, cache)
        drafter.propose_batch = propose_batch
        return drafter

    def propose_batch(drafters, budgets, samplers):
        return [change(own, partial(usual, own), *rest) for own, *rest in zip(drafters, budgets, samplers, strict=True)]

    def usual(drafter, budget, sampler):
        return type(drafter).propose_batch([drafter], [budget], [sampler])[0]

    engine._core.methods[0] = replace(method, start=start)
    engine._core.defaults = engine._core.defaults.updated(
        {"num_draft_tokens": engine._core.defaults.num_draft_tokens or method.depth}
    )
    return engine


def sequence_of(conversation):
    """The sequence of the reply in progress, or else of the last one."""
    scheduler = conversation.scheduler
    return scheduler.running[0].sequence if scheduler.running else scheduler.cache.sequence


def reference(name):
    return np.load(DATA / "reference" / f"{name}.npz")


def dense(candidates, vocab_size):
    """Their logits as [rows, vocabulary]."""
    if candidates.ids is None:
        return candidates.logits
    rows = candidates.logits.shape[0]
    nothing = mx.full((rows, vocab_size), -np.inf, candidates.logits.dtype)
    # A masked candidate may repeat the id of a real one, and must not overwrite it.
    return nothing.at[mx.arange(rows)[:, None], candidates.ids].maximum(candidates.logits)


def draft_logits(draft, vocab_size=256):
    """The scores that a chain was drawn from: [draft tokens, vocabulary]."""
    return np.array(dense(draft.scores, vocab_size))


def drafts_along(engine, tokens, pattern=(0, 3, 1, 0, 2, 3)):
    """The logits of the engine's drafter by root position, while `pattern` of its draft tokens are made right."""
    seen, rights, methods = {}, itertools.cycle(pattern), list(engine._core.methods)

    def note(drafter, propose, budget, sampler):
        seen[len(drafter.tokens) - 1] = draft_logits(propose(budget, sampler), sampler.vocab_size)
        return Draft(rigged_block(drafter.tokens, tokens, budget.depth, next(rights)))

    try:
        result = intercept(engine, note).generate(tokens[:6], max_tokens=len(tokens) - 6, num_draft_tokens=3)
    finally:
        engine._core.methods = methods
    return seen, result


def assert_drafts_match(engine, stored, suffix="", tolerance=3e-3):
    tokens = stored["tokens"].tolist()
    seen, result = drafts_along(engine, tokens)
    assert result.tokens == tokens[6:] and 0 < result.accepted < result.drafted and len(seen) >= 6
    for position, logits in seen.items():
        if position < 20:
            expected = stored[f"draft_logits{suffix}"][position - 6, : len(logits)]
            # Tokens that a head does not score have no probability here; some references give them a floor.
            floor = expected == expected.min(axis=-1, keepdims=True)
            np.testing.assert_allclose(logits, np.where(floor & np.isinf(logits), -np.inf, expected), atol=tolerance)


def peak_gb(model, tokens):
    """The peak of a process of its own that reads a prompt and fills this context."""
    # The peak is reset after loading, because only a model's first load runs the probe.
    code = "import mlxspec, sys, mlx.core as mx; engine = mlxspec.load(sys.argv[1]); mx.reset_peak_memory(); "
    code += "print(engine.generate([7, 8] * int(sys.argv[2]), max_tokens=16, num_draft_tokens=3).peak_memory)"
    command = [sys.executable, "-c", code, str(model), str(tokens // 2 - 8)]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


def chi_squared_fits(counts, probabilities):
    """Pearson's test at about five standard deviations, with rare outcomes pooled."""
    counts, expected = np.asarray(counts), np.sum(counts) * np.asarray(probabilities, dtype=np.float64)
    if counts[expected == 0].any():
        return False
    rare = expected < 10
    counts, expected = np.append(counts[~rare], counts[rare].sum()), np.append(expected[~rare], expected[rare].sum())
    freedom = max(1, (expected > 0).sum() - 1)
    statistic = ((counts - expected)[expected > 0] ** 2 / expected[expected > 0]).sum()
    return (statistic / freedom) ** (1 / 3) < 1 - 2 / (9 * freedom) + 5 * (2 / (9 * freedom)) ** 0.5
