"""A head that was trained on short text has a window. The oracle is what a draft depends on."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from support import ROOT
from support.oracles import BACKENDS, PROMPT, draft_logits, sequence_of
from support.tiny import heads

import mlxspec
from mlxspec._api import load_core
from mlxspec._decode.draft import Budget
from mlxspec._decode.sampling import Sampler
from mlxspec._drafters.heads import window
from mlxspec._engine.conversation import Conversation
from mlxspec._options import Options

RELEASE = ROOT / "tests/release"
WINDOW = 6
KINDS = ["trained", "eagle", "eagle3_specforge", "dflash"]


@pytest.fixture
def pair(checkpoint, tmp_path):
    """Returns `load`'s keywords for a target and a head whose config has some further keys."""

    def make(kind, **keys):
        folder = tmp_path / f"{kind}{len(list(tmp_path.iterdir()))}"
        if kind == "trained":
            target, head = RELEASE / "common/llama", shutil.copytree(RELEASE / "932f3be/trained", folder)
        else:
            target, head = checkpoint("qwen3", **heads.TARGET), heads.write(kind, folder)
        if kind == "dflash":
            keys = {"layer_types": ["full_attention"] * 2} | keys
        config = head / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | keys))
        return {"model": target, "draft_model": head}

    return make


def first_draft(core, changed_position):
    """The head's logits after a prompt, with the target's hidden states at one position negated."""
    sequence = core.sequences(core.defaults)()
    hidden = core.target.forward(mx.array(PROMPT[:-1]), sequence.cache).hidden
    signs = mx.where(mx.arange(len(PROMPT) - 1) == changed_position, -1, 1)[:, None]
    sequence.tokens += PROMPT
    sequence.drafters.observe({tap: signs * states for tap, states in hidden.items()}, len(PROMPT) - 1)
    sampler = Sampler(Options(), core.target.vocab_size, PROMPT)
    return draft_logits(sequence.drafters.propose(core.methods[0], Budget(1), sampler), core.target.vocab_size)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_draft_depends_on_just_the_positions_in_the_window(pair, kind, backend):
    def reach(size):
        core = load_core(**pair(kind, attention_window=size), backend=backend)
        usual = first_draft(core, -1)
        last = len(PROMPT) - 2
        return [not np.array_equal(usual, first_draft(core, last - back)) for back in (WINDOW - 3, WINDOW)]

    assert reach(WINDOW) == [True, False] and reach(0) == [True, True]


@pytest.mark.parametrize("kind", ["trained", "dflash"])
def test_past_the_window_a_reply_is_plain_decodings_and_any_prefix_is_resumed(pair, kind):
    settings = pair(kind, attention_window=WINDOW)
    engine = mlxspec.load(**settings, max_tokens=10)
    for sampling in ({}, {"temp": 0.8, "seed": 3}):
        expected = engine.generate(PROMPT, method="none", **sampling).tokens
        for drafting in ({"num_draft_tokens": 3}, {"tree_nodes": 6}):
            result = engine.generate(PROMPT, **sampling, **drafting)
            assert result.drafted and result.tokens == expected

    def draft_after(*prompts):
        conversation = Conversation(engine._core, max_tokens=1)
        *_, last = (chunk for prompt in prompts for chunk in conversation.stream(prompt))
        sequence = sequence_of(conversation)
        sampler = Sampler(Options(), engine._core.target.vocab_size, sequence.tokens)
        draft = sequence.drafters.propose(sequence.methods[0], Budget(3), sampler)
        return last.result.cached_tokens, draft_logits(draft, sampler.vocab_size)

    edited = [*PROMPT[:12], 7, 8]
    (none, fresh), (cached, resumed) = draft_after(edited), draft_after(PROMPT * 2, edited)
    assert (none, cached) == (0, 11)
    np.testing.assert_allclose(resumed, fresh, atol=2e-2)


@pytest.mark.parametrize(
    ("kind", "keys", "expected"),
    [
        ("trained", {}, window.OWN_WINDOW),
        ("eagle3_specforge", {"training": {"answer_tokens": 9}}, window.OWN_WINDOW),
        ("eagle3_specforge", {"max_position_embeddings": 2048}, 2048),
        ("eagle3_specforge", {"max_position_embeddings": 40960}, None),
        ("dflash", {}, 3072),
        ("dflash", {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 8}, None),
    ],
)
def test_only_a_head_that_is_known_to_be_from_short_text_gets_a_window(pair, kind, keys, expected):
    head = load_core(**pair(kind, **keys), backend="stock").methods[0].network
    assert (head.config.window(0) if kind == "dflash" else head.layers[0].window) == expected


@pytest.mark.parametrize("stated", [-1, "wide", 2.5, True])
@pytest.mark.parametrize("kind", ["trained", "dflash"])
def test_a_window_that_is_no_count_is_refused(pair, kind, stated):
    with pytest.raises(mlxspec.MlxspecError, match="attention_window"):
        load_core(**pair(kind, attention_window=stated))
