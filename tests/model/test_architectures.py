"""Every architecture of mlx-lm gives stock mlx-lm's tokens with drafting on, or is refused with a reason."""

import importlib
import itertools
from functools import cache, partial

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache
from support.oracles import MLX_BACKEND, linux_only
from support.tiny import architectures
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

import mlxspec
from mlxspec._decode.draft import Draft, Drafter, DrafterSpec
from mlxspec._model.model import Model
from mlxspec._model.tree import Tree

# The prompts end within the tiny models' windows. The replies pass them, and their sparse selections and RoPE's
# original length too.
PROMPT = [11, 187, 64, 5, 230]
LONGER_BY = 2
REPLY_LENGTH = 14
DEPTH = 4
# This is in float32, where the logits have a spread of 2 to 4.
LOGPROB_TOLERANCE = 2e-3

# mlx-lm adds a boolean mask to Phi-3 Small's scores, so in a pass of several tokens each one sees the later ones.
REFUSED = {"phi3small"}
MUST_DO_ALL = {"llama", "smollm3", "qwen3", "qwen3_moe", "gemma4", "gpt_oss", "deepseek_v3"}
MUST_DO_ALL |= {"qwen3_5", "qwen3_5_moe", "qwen3_next", "nemotron_h", "granitemoehybrid", "lfm2"}
# Our CPU kernels replace parts of a family's code, so they get a family with each unusual part.
ON_CPU_KERNELS = ["baichuan_m1", "cohere", "deepseek_v32", "gpt_neox", "lfm2", "nemotron_h", "olmo2", "smollm3"]
# At seed 0 this model is too sure of its tokens for their log-probabilities to tell anything.
SEEDS = {"gemma2": 2}


@cache
def tokenizer():
    """It has no end token, so every reply has its full length."""
    words = models.WordLevel({f"t{index}": index for index in range(architectures.VOCAB)}, "t0")
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))


def stock_reply(network):
    """The untouched network's greedy tokens, in the passes that mlx-lm makes, and the log-probability of each."""
    caches = make_prompt_cache(network)
    network(mx.array([PROMPT[:-1]]), cache=caches)
    tokens = []
    logprobs = []
    for _ in range(REPLY_LENGTH):
        logits = np.array(network(mx.array([tokens[-1:] or PROMPT[-1:]]), cache=caches)[0, -1], dtype=np.float64)
        tokens.append(int(logits.argmax()))
        logprobs.append(-np.log(np.exp(logits - logits.max()).sum()))
    return tokens, logprobs


class Forced(Drafter):
    """Drafts from the true text, with so many right tokens in successive rounds."""

    def __init__(self, truth, tokens, cache):
        super().__init__(tokens, cache)
        self.truth = truth
        self.right_in_chains = itertools.cycle([0, 2, DEPTH, 1, 3])
        self.right_in_trees = itertools.cycle([3, 1, 0, 2, 3, 3])

    def propose(self, budget, sampler):
        right = next(self.right_in_trees if budget.nodes else self.right_in_chains)
        true = (self.truth[len(self.tokens) :] + [0] * DEPTH)[:DEPTH]
        path = [token if depth < right else token ^ 1 for depth, token in enumerate(true)]
        if not budget.nodes:
            return Draft.after(self.tokens, path[: budget.depth])
        # A wrong sibling comes before each token of the path, so no row's position is its place in the pass.
        nodes = [self.tokens[-1], true[0] ^ 2, path[0], true[1], true[1] ^ 2, path[1], path[2]]
        return Draft(mx.array(nodes), tree=Tree([-1, 0, 0, 1, 2, 2, 5]))


def assert_is_stock(result, expected, skipped=0):
    tokens, logprobs = expected
    count = len(result.tokens)
    assert result.tokens == tokens[skipped : skipped + count] and count >= REPLY_LENGTH - LONGER_BY
    found = [entry.logprob for entry in result.logprobs]
    np.testing.assert_allclose(found, logprobs[skipped : skipped + count], atol=LOGPROB_TOLERANCE)


def check_family(name, backend, monkeypatch, notices):
    network = architectures.build(name, SEEDS.get(name, 0), **architectures.fewest_layers(name))
    expected = stock_reply(network)
    assert np.ptp(expected[1]) > 25 * LOGPROB_TOLERANCE, "a model that ignores its past would hide a wrong rollback"
    engine = mlxspec.load(network, tokenizer(), backend=backend, max_tokens=REPLY_LENGTH, logprobs=0)
    capabilities = engine._core.target.capabilities
    assert bool(capabilities.rollback) == (name not in REFUSED), capabilities.rollback.reason
    if not capabilities.rollback:
        assert capabilities.rollback.reason in notices.text
        assert_is_stock(engine.generate(PROMPT), expected)
        return

    engine._core.methods.insert(0, DrafterSpec("forced", DEPTH, partial(Forced, PROMPT + expected[0])))
    chain = engine.generate(PROMPT, num_draft_tokens=DEPTH)
    assert_is_stock(chain, expected)
    assert 0 < chain.accepted < chain.drafted

    assert capabilities.trees or name not in MUST_DO_ALL, capabilities.trees.reason
    assert capabilities.batching or name not in MUST_DO_ALL, capabilities.batching.reason
    if not capabilities.trees:
        with pytest.raises(mlxspec.MlxspecError) as refusal:
            engine.generate(PROMPT, tree_nodes=6)
        assert capabilities.trees.reason in str(refusal.value)
    if not capabilities.trees and not capabilities.batching:
        return

    sharing = []
    verify = Model.verify
    monkeypatch.setattr(Model, "verify", lambda model, blocks: sharing.append(len(blocks)) or verify(model, blocks))
    skips = [0, LONGER_BY] if capabilities.batching else [0]
    prompts = [PROMPT + expected[0][:skipped] for skipped in skips]
    options = {"num_draft_tokens": DEPTH, "tree_nodes": 6 if capabilities.trees else 0}
    results = engine.generate_many(prompts, max_tokens=REPLY_LENGTH - skips[-1], **options)
    for skipped, result in zip(skips, results, strict=True):
        assert_is_stock(result, expected, skipped)
        assert 0 < result.accepted < result.drafted
    assert max(sharing) == len(prompts)


def test_only_modules_without_a_model_are_left_out():
    for name in architectures.SHARED_CODE.split():
        assert not hasattr(importlib.import_module(f"mlx_lm.models.{name}"), "Model"), name


@pytest.mark.parametrize("name", architectures.NAMES)
def test_drafting_gives_stock_tokens(name, monkeypatch, notices):
    if name in architectures.METAL_ONLY and not mx.metal.is_available():
        pytest.skip("mlx-lm has only Metal code for it")
    check_family(name, MLX_BACKEND, monkeypatch, notices)


@linux_only
@pytest.mark.parametrize("name", ON_CPU_KERNELS)
def test_drafting_gives_stock_tokens_on_our_cpu_kernels(name, monkeypatch, notices):
    check_family(name, "auto", monkeypatch, notices)
