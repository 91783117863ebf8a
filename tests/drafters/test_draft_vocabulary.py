"""The draft vocabulary is trimmed by default where that pays, and widens when the text leaves it."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.oracles import PROMPT, drafts_along
from support.tiny import block_heads

import mlxspec
from mlxspec._api import load_core
from mlxspec._drafters import vocabulary

SIZE = 128  # The tiny models' tokens are bytes, so the first 128 are ASCII.
SPECIAL = list(range(248, 256))
ENGLISH = list(b"The quick brown fox jumps over the lazy dog. " * 4)
RUSSIAN = list("Съешь же ещё этих мягких французских булок".encode())


@pytest.fixture
def least_saving(monkeypatch):
    """Sets a rule for the tiny vocabulary. It seldom widens, since a random model's first token may well be rare."""
    return lambda share: monkeypatch.setattr(vocabulary, "RULES", [vocabulary.Rule(SIZE, share, 0.5)])


@pytest.fixture(scope="module")
def target(checkpoint):
    return load_core(checkpoint("llama", bits=4), backend="stock").target


def scores_of(logits, target):
    width = target.output_rows(mx.array([0])).shape[1]
    states = mx.random.normal((1, width), key=mx.random.key(0)).astype(target.dtype)
    return np.array(vocabulary.score([logits], [states])[0][0].astype(mx.float32))


def scored(logits, target):
    return set(np.flatnonzero(np.isfinite(scores_of(logits, target))).tolist())


def test_the_default_widens_for_russian_and_narrows_again_for_english(target):
    tokens = [*ENGLISH, 200]
    logits = vocabulary.trim(target, SIZE, SPECIAL, vocabulary.RULES[0].max_missed)(tokens)
    assert scored(logits, target) == {*range(SIZE), 200, *SPECIAL}
    tokens += RUSSIAN[:12]
    assert scored(logits, target) == set(range(256))
    tokens += ENGLISH
    assert scored(logits, target) == {*range(SIZE), 200, *RUSSIAN[:12], *SPECIAL}


def test_a_size_that_the_user_chose_never_widens(target):
    assert scored(vocabulary.trim(target, SIZE, [])(RUSSIAN), target) == {*range(SIZE), *RUSSIAN}


def test_a_4_bit_model_lends_its_rows_and_they_give_its_logits(target):
    trimmed = vocabulary.trim(target, SIZE, [])
    assert np.shares_memory(trimmed.frequent.layers[0].weight, target.network.lm_head.weight)
    assert (trimmed.bytes_copied, trimmed.bytes_saved) == (0, target.output_bytes // 2)
    expected = scores_of(vocabulary.Logits(target.output_matrix), target)
    kept = [*range(SIZE), 200]
    np.testing.assert_allclose(scores_of(trimmed([200]), target)[kept], expected[kept], atol=0.02)


@given(st.lists(st.tuples(st.integers(0, 30), st.lists(st.integers(124, 136), max_size=12)), max_size=6))
def test_after_any_rewinds_it_scores_what_a_new_one_would(target, edits):
    """Every text ends with the same four tokens, so the ending cannot tell one text from another."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vocabulary, "MAX_RARE", 3)
        trimmed = vocabulary.trim(target, SIZE, [])
        tokens = []
        logits = trimmed(tokens)
        for length, more in edits:
            logits.rewind(length)
            tokens[length:] = [*more, 1, 2, 3, 4]
            rare = scored(logits, target) - set(range(SIZE))
            assert rare == scored(trimmed(list(tokens)), target) - set(range(SIZE))
            assert len(rare) == min(3, len({token for token in tokens if token >= SIZE}))


def first_draft(engine):
    tokens = PROMPT[:6] + engine.generate(PROMPT[:6], max_tokens=4, method="none").tokens
    seen, result = drafts_along(engine, tokens)
    assert result.tokens == tokens[6:]
    return seen[6][0]


@pytest.mark.parametrize("name", ["qwen3_5", "llama"])
def test_heads_and_draft_models_are_trimmed_by_default_and_keep_their_calibration(checkpoint, least_saving, name):
    least_saving(0.001)
    options = {"draft_model": checkpoint(name) if name == "llama" else None, "backend": "stock"}
    trimmed = mlxspec.load(checkpoint(name), **options)
    assert SIZE < np.isfinite(first_draft(trimmed)).sum() < SIZE + 16
    assert np.isfinite(first_draft(mlxspec.load(checkpoint(name), draft_vocab=256, **options))).all()

    least_saving(0.5)
    whole = mlxspec.load(checkpoint(name), **options)
    assert np.isfinite(first_draft(whole)).all()
    assert trimmed._core.calibration.path == whole._core.calibration.path
    assert trimmed._core.methods[0].relative_cost < whole._core.methods[0].relative_cost


@pytest.mark.parametrize("name", ["dflash2", "dspark_nvidia"])
def test_a_block_head_is_trimmed_by_default_and_widens_sooner(checkpoint, least_saving, tmp_path, name):
    least_saving(0.001)
    head = block_heads.write(name, tmp_path)
    engine = mlxspec.load(checkpoint(block_heads.target(name)), draft_model=head, backend="stock", max_tokens=8)
    expected = engine.generate(PROMPT, method="none").tokens
    for drafting in ({"num_draft_tokens": 3}, {"tree_nodes": 6}):
        assert engine.generate(PROMPT, **drafting).tokens == expected

    def drafts_from(tokens):
        core = engine._core
        return scored(core.methods[0].start(tokens, core.target.make_cache()).logits, core.target)

    assert 200 not in drafts_from([*ENGLISH[:8], 201, 202])
    assert 200 in drafts_from([*ENGLISH[:7], 201, 202, 203])  # A head that drafts token by token would wait for six.


def test_a_draft_model_that_scales_its_logits_is_left_whole(checkpoint, least_saving, target):
    least_saving(0)
    drafter = load_core(checkpoint("llama"), backend="stock").target
    assert vocabulary.trim_if_it_pays(drafter, target, []) is not None
    unscaled = drafter.output_matrix
    drafter.output_matrix = lambda states: 8 * unscaled(states)
    assert vocabulary.trim_if_it_pays(drafter, target, []) is None


@pytest.mark.parametrize(
    ("vocab_size", "width", "target_gb", "size"),
    [
        pytest.param(248_320, 5120, 15.1, 65536, id="the 27B's head"),
        pytest.param(49_152, 960, 0.204, 16384, id="SmolLM2-360M's head"),
        pytest.param(49_152, 576, 0.963, None, id="SmolLM2-135M for the 1.7B"),
        pytest.param(128_256, 2048, 39.7, None, id="Llama's 1B for the 70B"),
    ],
)
def test_the_default_size_for_real_pairs(vocab_size, width, target_gb, size):
    rule = vocabulary.default_rule(vocab_size, width, vocab_size * width * 4.5 / 8, target_gb * 1e9)
    assert (rule and rule.size) == size
