"""Every drafter, driven through random plans, idle stretches, rewinds and forks.

The oracle is the same drafter on a new sequence that has only prefilled the same tokens.
"""

from collections import Counter

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from support.oracles import BACKENDS, PROMPT, draft_logits
from support.tiny import block_heads, heads

from mlxspec._api import load_core
from mlxspec._decode import drafter_set
from mlxspec._decode.draft import Budget
from mlxspec._decode.loop import Decoder
from mlxspec._decode.policy import Policy
from mlxspec._decode.round import Plan
from mlxspec._decode.sampling import Sampler
from mlxspec._drafters import cross_tokenizer

PAIRS = {
    "mtp": ("qwen3_5", None),
    "assistant": ("gemma4", "gemma4_assistant"),
    "draft-model": ("llama", "llama_tied"),
    "hybrid draft-model": ("llama", "qwen3_5"),
    "other tokenizer": ("llama", "llama_tied"),
    "ngram": ("llama", None),
    "suffix": ("llama", None),
}
PUBLISHED = ["eagle", "eagle3_speculators", "peagle_specforge", "medusa", "dflash"]
SLIDING_BLOCK_HEADS = ["dflash2", "dspark_speculators"]
IDLE = 6


class RandomPlans(Policy):
    def __init__(self, method, trees, rng):
        self.method, self.trees, self.rng, self.idle = method, trees, rng, 0

    def plan(self, requests):
        (request,) = requests
        depth = min(int(self.rng.integers(1, 4)), request.max_depth())
        if self.idle or not depth:
            self.idle = max(0, self.idle - 1)
            return [Plan(can_pipeline=bool(self.rng.integers(2)))]
        if self.rng.random() < 0.3:  # Stretches end just before, at and just after an idle drafter's flush.
            self.idle = int(self.rng.integers(IDLE - 2, IDLE + 2))
        nodes = 4 if self.trees and self.rng.random() < 0.3 else 0
        return [Plan(self.method, Budget(depth, nodes))]


@pytest.fixture
def core(request, checkpoint, tmp_path):
    return loaded(request.param, checkpoint, tmp_path, "stock")


def loaded(name, checkpoint, tmp_path, backend):
    if name in PUBLISHED:
        target = checkpoint("qwen3", **heads.TARGET)
        return load_core(target, draft_model=heads.write(name, tmp_path), backend=backend)
    if name in SLIDING_BLOCK_HEADS:
        return load_core(checkpoint("qwen3_5"), draft_model=block_heads.write(name, tmp_path), backend=backend)
    target, drafter = PAIRS[name]
    core = load_core(checkpoint(target), draft_model=drafter and checkpoint(drafter), backend=backend)
    if name == "other tokenizer":
        core.methods[0] = cross_tokenizer.method(core.methods[0], core.tokenizer, core.tokenizer)
    return core.variant([method for method in core.methods if method.name == name] or core.methods[:1])


def next_draft(core, sequence):
    sampler = Sampler(core.defaults, core.target.vocab_size, sequence.tokens)
    return sequence.drafters.propose(sequence.methods[0], Budget(2), sampler)


def moved(sequence, new, rng):
    """Returns a sequence and a prompt that goes on from some point of the old one."""
    prompt = sequence.tokens[: rng.integers(3, len(sequence.tokens) + 1)] + rng.integers(97, 123, 3).tolist()
    length = sequence.reusable(prompt)
    if length and rng.random() < 0.6:
        fork = new()
        fork.restore(prompt, sequence.snapshot(length))
        return fork, prompt
    return sequence, prompt


@pytest.mark.parametrize("core", [*PAIRS, *PUBLISHED, *SLIDING_BLOCK_HEADS], indirect=True)
def test_a_drafter_drafts_the_same_whatever_it_has_been_through(core, monkeypatch):
    monkeypatch.setattr(drafter_set, "MAX_PENDING", IDLE)
    rng = np.random.default_rng(0)
    method = core.methods[0]
    options = core.defaults.updated({"method": method.name, "max_tokens": 14, "logit_bias": {255: -100}})
    new = core.sequences(options)
    trees = method.supports_trees and bool(core.target.capabilities.trees)
    decoder = Decoder(RandomPlans(method, trees, rng))
    sequence, prompt, resumed = new(), list(PROMPT), 0
    for _ in range(5):
        sequence.resume(prompt)
        resumed += sequence.cache.length
        request = core.request(core.encode(prompt, options), options)
        request.begin_prefill(sequence)
        while len(sequence.tokens) < len(prompt):
            sequence.prefill_chunk(prompt, 7, [4, len(prompt) - 4])
            sequence.checkpoint()
        request.begin_decoding()
        while not request.reply.finish_reason:
            decoder.step([request])
            if rng.random() < 0.2:  # The prompt cache may look at a sequence between any two rounds.
                mx.eval(sequence.snapshot(len(sequence.tokens) - 1).rows)
            if rng.random() < 0.1:
                sequence.drafters.catch_up()
        decoder.release(request)
        request.finish("length")

        fresh = new()
        fresh.prefill(sequence.tokens, 64)
        ours, expected = next_draft(core, sequence), next_draft(core, fresh)
        assert ours.tokens.tolist() == expected.tokens.tolist()
        if expected.scores is not None:
            np.testing.assert_allclose(ours.scores.logits, expected.scores.logits, atol=5e-3)
        sequence, prompt = moved(sequence, new, rng)
    assert resumed > 0


WITH_WEIGHTS = [name for name in (*PAIRS, *PUBLISHED, *SLIDING_BLOCK_HEADS) if name not in ("ngram", "suffix")]


def drafted(core, prompts, budgets):
    """Returns a function that drafts after each prompt, all in one call. The drafters have caught up before it."""
    method = core.methods[0]
    sequences = [core.sequences(core.defaults.updated({"method": method.name}))() for _ in prompts]
    for sequence, prompt in zip(sequences, prompts, strict=True):
        sequence.prefill(prompt, 64)
        sequence.drafters.catch_up()
    drafters = [sequence.drafters.wake(method.name) for sequence in sequences]
    samplers = [Sampler(core.defaults, core.target.vocab_size, sequence.tokens) for sequence in sequences]
    return lambda: drafters[0].propose_batch(drafters, budgets, samplers)


@pytest.mark.matrix
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", WITH_WEIGHTS)
def test_a_batch_drafts_what_each_sequence_would_alone(checkpoint, tmp_path, name, backend):
    core = loaded(name, checkpoint, tmp_path, backend)
    prompts = [PROMPT[:7], PROMPT, PROMPT[2:7], PROMPT[::-1]]
    nodes = 5 if core.methods[0].supports_trees else 0
    budgets = [Budget(1), Budget(3), Budget(3, nodes), Budget(3, stop_rule=lambda seen: (True, len(seen) < 2))]
    for prompt, budget, ours in zip(prompts, budgets, drafted(core, prompts, budgets)(), strict=True):
        (alone,) = drafted(core, [prompt], [budget])()
        assert ours.tokens.tolist() == alone.tokens.tolist()
        assert (ours.tree and ours.tree.parents) == (alone.tree and alone.tree.parents)
        if alone.scores:
            np.testing.assert_allclose(draft_logits(ours), draft_logits(alone), atol=2e-3)


@pytest.mark.parametrize("name", [name for name in WITH_WEIGHTS if name != "other tokenizer"])
def test_a_batch_reads_each_of_a_drafters_matrices_as_often_as_one_sequence(checkpoint, tmp_path, monkeypatch, name):
    reads = Counter()
    usual = nn.Linear.__call__

    def counted(layer, x):
        reads[id(layer.weight)] += 1
        return usual(layer, x)

    monkeypatch.setattr(nn.Linear, "__call__", counted)
    core = loaded(name, checkpoint, tmp_path, "stock")
    # A block head's small corrections belong to each sequence's own walk through its block.
    modules = core.methods[0].network.named_modules()
    walked = {id(layer.get("weight")) for path, layer in modules if path.startswith(("candidate_sel", "markov_head"))}

    def count(sequences):
        propose = drafted(core, [PROMPT[start:] for start in range(sequences)], [Budget(3)] * sequences)
        reads.clear()
        propose()
        return {matrix: times for matrix, times in reads.items() if matrix not in walked}

    alone = count(1)
    assert alone and count(3) == alone
