"""Sampled text has the target's distribution, and a seed gives one text."""

import itertools
import secrets
from collections import Counter

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlx_lm import sample_utils
from support import tiny
from support.drafting import unroll
from support.oracles import END, PROMPT, SETTINGS, chi_squared_fits, dense, plain, script, stock_model

import mlxspec
from mlxspec._api import load_core
from mlxspec._backends import choose
from mlxspec._backends.selection import SORT_WHOLE, top_k
from mlxspec._decode.accept import rejection_sample
from mlxspec._decode.candidates import Candidates
from mlxspec._decode.draft import Budget, Draft
from mlxspec._decode.sampling import Sampler
from mlxspec._engine.conversation import Conversation
from mlxspec._options import Options

P = np.array([0.5, 0.3, 0.2])
Q = np.array([0.2, 0.3, 0.5])
LARGE = SORT_WHOLE + 953  # A vocabulary of this size is searched by blocks, and its last block is not whole.
seeds = st.integers(0, 999)


@pytest.fixture(autouse=True)
def repeatable_entropy(monkeypatch):
    counter = itertools.count(1000)
    monkeypatch.setattr(secrets, "randbits", lambda bits: next(counter))


def sampler_for(size, backend=None, xtc_spared=(), **options):
    return Sampler(Options().updated(options), size, [0], backend, xtc_spared=xtc_spared)


def scores_of(sampler, logits):
    """Score rows as those of one block, at positions 1, 2 and so on."""
    rows = (logits.logits if isinstance(logits, Candidates) else logits).shape[0]
    return sampler.scores(logits, mx.zeros(rows, mx.int32), 0)


def distribution(sampler, logits):
    return np.array(mx.softmax(dense(scores_of(sampler, logits), sampler.vocab_size), axis=-1))


def many_trials(draft_logits, target_logits, draws, draft_ids=None, **options):
    """Each row of one long block is an independent trial of the acceptance rule."""
    sampler = sampler_for(target_logits.size, **options)
    ids = None if draft_ids is None else mx.array([draft_ids])
    scores = scores_of(sampler, Candidates(mx.tile(draft_logits, (draws, 1)), ids))
    draft_tokens = sampler.draw(scores, list(range(1, draws + 1)))
    draft = Draft(mx.concatenate([mx.array([0]), draft_tokens]), scores)
    sampled = rejection_sample(draft, mx.tile(target_logits, (draws + 1, 1)), sampler, 0)
    return np.array(draft_tokens), np.array(sampled)[:-1]


def mlx_lm_survivors(logits, top_p=1.0, min_p=0.0, top_k=0, min_tokens_to_keep=1, xtc_threshold=None, spared=()):
    x = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    x = sample_utils.apply_top_p(x, top_p) if top_p < 1 else x
    x = sample_utils.apply_min_p(x, min_p, min_tokens_to_keep) if min_p else x
    x = x if xtc_threshold is None else sample_utils.apply_xtc(x, 1.0, xtc_threshold, list(spared))
    return sample_utils.apply_top_k(x, top_k) if top_k else x


def mlx_lm_distribution(logits, temp, **truncation):
    return np.array(mx.softmax(mlx_lm_survivors(logits, **truncation) / temp, axis=-1), np.float64)


def test_the_ratio_test_is_unbiased():
    draft_tokens, sampled = many_trials(mx.array(np.log(Q)), mx.array(np.log(P)), 50_000, temp=1.0)
    assert chi_squared_fits(np.bincount(sampled), P)
    assert not chi_squared_fits(np.bincount(draft_tokens), P)
    assert np.mean(draft_tokens == sampled) == pytest.approx(np.minimum(P, Q).sum(), abs=0.01)


@pytest.mark.parametrize("top_k", [0, 3, 7], ids=["whole rows", "matched lists", "long lists"])
@pytest.mark.parametrize("draft_ids", [None, [9, 0, 4, 2, 7, 12]], ids=["dense draft", "listed draft"])
def test_the_ratio_test_is_unbiased_where_the_two_lists_differ(top_k, draft_ids):
    """The listed draft has an id past the target's vocabulary, as a head with more padding may."""
    target = mx.array([2.0, 1.5, 1.2, 0.9, 0.5, 0.3, 0.0, -0.2, -0.5, -1.0])
    drafter = mx.array([0.1, 1.0, 2.0, 0.0, 1.5, 1.4, -1.0, 0.3, 0.2, 0.9])[: len(draft_ids or target)]
    options = {"temp": 0.8, "top_k": top_k, "top_p": 0.93}
    draft_tokens, sampled = many_trials(drafter, target, 20_000, draft_ids, **options)
    p = mlx_lm_distribution(target[None], **options)[0]
    q = np.bincount(draft_tokens, minlength=10) / draft_tokens.size
    assert chi_squared_fits(np.bincount(sampled, minlength=10), p)
    assert np.mean(draft_tokens == sampled) == pytest.approx(np.minimum(p, q).sum(), abs=0.015)


@pytest.mark.parametrize("top_k", [0, 2])
def test_a_drafter_that_gives_nan_does_not_bias_the_text(backend, top_k):
    target = mx.array(np.log(P))
    options = {"temp": 1.0, "top_k": top_k}
    _, sampled = many_trials(mx.full(3, mx.nan), target, 5000, backend=choose(backend), **options)
    assert chi_squared_fits(np.bincount(sampled, minlength=3), mlx_lm_distribution(target[None], **options)[0])


def test_shared_noise_is_unbiased_and_accepts_more_than_chance():
    draft_tokens, sampled = many_trials(mx.array(np.log(Q)), mx.array(np.log(P)), 3000, temp=1.0, seed=3)
    assert chi_squared_fits(np.bincount(sampled), P)
    assert np.mean(draft_tokens == sampled) > (1 - 0.3) / (1 + 0.3)  # This is the bound at a total variation of 0.3.


def test_a_bfloat16_draft_is_scored_as_it_was_drawn():
    # Dividing these by the temperature in bfloat16 would move the probabilities by several percent.
    logits = mx.array([40.25, 40.0, 39.5, 40.5], mx.bfloat16)
    exact = np.exp((np.array(logits.astype(mx.float32), np.float64) - 40) / 0.7)
    draft_tokens, sampled = many_trials(logits, logits.astype(mx.float32), 50_000, temp=0.7)
    assert chi_squared_fits(np.bincount(draft_tokens), exact / exact.sum())
    assert (draft_tokens == sampled).all()
    draft = unroll([0], Budget(2), sampler_for(4, temp=0.7), logits[None], lambda *_: logits[None])
    assert draft.scores.logits.dtype == mx.float32


@given(seeds, st.sampled_from([40, LARGE, 4096]), st.sampled_from([1, 2, 20, 700]), st.sampled_from([2, 30, 10**6]))
def test_the_short_list_is_the_start_of_a_stable_sort(seed, size, count, distinct):
    values = np.random.default_rng(seed).integers(distinct, size=(3, size)).astype(np.float32)
    values[1, 5:] = -np.inf  # A grammar may allow fewer tokens than the list has places.
    values[2] = np.sort(values[2])  # The best values are all in the last blocks.
    np.testing.assert_array_equal(top_k(mx.array(values), count), np.argsort(-values, kind="stable")[:, :count])


@given(
    seeds,
    st.sampled_from([40, LARGE]),
    st.sampled_from([0.3, 1.7]),
    st.fixed_dictionaries(
        {
            "top_p": st.sampled_from([1, 0.6]),
            "min_p": st.sampled_from([0, 0.3]),
            "top_k": st.sampled_from([0, 5]),
            "min_tokens_to_keep": st.sampled_from([1, 3, 8]),
        }
    ),
    st.sampled_from([None, 0.0, 0.05]),
)
def test_the_distribution_is_mlx_lms(seed, size, temp, truncation, xtc_threshold):
    logits = 2 * mx.random.normal((3, size), key=mx.random.key(seed))
    spared = [int(logits[0].argmax())]
    xtc = {} if xtc_threshold is None else {"xtc_probability": 1.0, "xtc_threshold": xtc_threshold}
    ours = distribution(sampler_for(size, xtc_spared=spared, temp=temp, **truncation, **xtc), logits)
    theirs = mlx_lm_distribution(logits, temp, **truncation, xtc_threshold=xtc_threshold, spared=spared)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@given(seeds, st.sampled_from([1, 0.9, 0.5]), st.sampled_from([0, 0.05]), st.sampled_from([0, 1, 20]))
def test_a_seed_picks_the_token_that_whole_rows_would_even_among_ties(seed, top_p, min_p, top_k):
    """The noise is keyed by the seed and the position, and covers the whole vocabulary."""
    logits = mx.round(4 * mx.random.normal((4, LARGE), key=mx.random.key(seed))) / 2
    truncation = {"top_p": top_p, "min_p": min_p, "top_k": top_k}
    keys = [np.random.SeedSequence(seed, spawn_key=(0, position)).generate_state(2) for position in range(1, 5)]
    noise = mx.stack([mx.random.gumbel((LARGE,), key=mx.array(key)) for key in keys])
    expected = (mlx_lm_survivors(logits, **truncation) / 1.3 + noise).argmax(axis=-1)
    sampler = sampler_for(LARGE, temp=1.3, seed=seed, **truncation)
    assert sampler.draw(scores_of(sampler, logits), [1, 2, 3, 4]).tolist() == expected.tolist()


@pytest.mark.parametrize("top_k", [0, 2])
@pytest.mark.parametrize(
    "extreme", [{"top_p": 1e-46}, {"logit_bias": {1: 1e300}}, {"repetition_penalty": 1e-46}], ids=str
)
def test_a_setting_beyond_float32_gives_the_best_token(extreme, top_k):
    sampler = sampler_for(3, temp=1.0, top_k=top_k, **extreme)
    scores = sampler.scores(mx.array([[0.9, 1.0, 0.8]] * 50), mx.ones(50, mx.int32), 0)
    assert sampler.draw(scores, list(range(1, 51))).tolist() == [1] * 50


@pytest.mark.parametrize("seed", [None, 5])
def test_xtc_applies_to_its_share_of_tokens_under_drafting(seed):
    options = {"temp": 1.0, "xtc_probability": 0.3, "xtc_threshold": 0.25, "seed": seed}
    _, sampled = many_trials(mx.array(np.log(Q)), mx.array(np.log(P)), 3000, **options)
    assert chi_squared_fits(np.bincount(sampled), 0.7 * P + 0.3 * np.array([0, 0.6, 0.4]))


@pytest.mark.parametrize(("token", "is_spared"), [(ord("\n"), True), (END, True), (ord("a"), False)])
def test_xtc_spares_the_newline_and_the_end_tokens(checkpoint, token, is_spared):
    engine = mlxspec.load(checkpoint("llama"), backend="stock", method="none", max_tokens=1)
    logprobs = plain(checkpoint("llama"), count=1)[1][0]
    # These two tokens then have all the probability, and XTC leaves only the second unless the first is spared.
    bias = {token: 51 - float(logprobs[token]), ord("b"): 50 - float(logprobs[ord("b")])}
    result = engine.generate(PROMPT, temp=0.01, logit_bias=bias, xtc_probability=1.0)
    assert (result.tokens or [END]) == [token if is_spared else ord("b")]


def test_the_xtc_and_min_tokens_flags_reach_the_sampler(checkpoint, cli):
    def tokens(*flags):
        usual = ["--model", checkpoint("llama"), "--backend", "stock", "--temp", 1.5, "--seed", 1, "-m", 12]
        return cli("generate", *usual, "--json", *flags).json()["tokens"]

    assert tokens("--min-p", 1, "--min-tokens-to-keep", 4) == tokens("--top-k", 4) != tokens("--min-p", 1)
    assert tokens("--xtc-probability", 1, "--xtc-threshold", 0.5) != tokens("--xtc-probability", 1)
    cli("generate", "--model", checkpoint("llama"), "--xtc-threshold", 0.6).refused("--xtc-threshold", "0.5")


@given(seeds, st.integers(1, 30), st.lists(st.integers(1, 9), min_size=1, max_size=8))
def test_whole_reply_penalties_count_the_reply_and_a_window_counts_repetition(seed, prompt_length, rounds):
    text = np.random.default_rng(seed).integers(6, size=200).tolist()
    options = Options(repetition_penalty=2.0, presence_penalty=0.5, frequency_penalty=0.25)
    history = text[: prompt_length + seed % 3]  # A preempted request starts again with some of its reply.
    sampler = Sampler(options, 6, history, prompt_length=prompt_length)
    for accepted in rounds:
        start = len(history) - 1
        scores = sampler.scores(mx.ones((10, 6)), mx.array(text[start : start + 10]), start).logits
        for row in range(10):
            before = text[: start + row + 1]
            counts = np.bincount(before[prompt_length:], minlength=6)
            repeated = np.isin(np.arange(6), before[-20:])
            np.testing.assert_allclose(scores[row], np.where(repeated, 0.5, 1) - 0.5 * (counts > 0) - 0.25 * counts)
        history += text[len(history) : len(history) + accepted]


class WatchedList(list):
    """It counts the items that are read through slices."""

    items_read = 0

    def __getitem__(self, index):
        items = super().__getitem__(index)
        self.items_read += len(items) if isinstance(index, slice) else 1
        return items


def test_a_round_with_whole_reply_penalties_does_no_more_work_after_20000_tokens():
    history = WatchedList([0] * 30)
    options = Options(repetition_penalty=1.1, frequency_penalty=0.1)
    sampler = Sampler(options, 64, history)

    def work_of_a_round(new_tokens):
        history.extend([1, 2, 3, 4] * (new_tokens // 4))
        history.items_read = 0
        before = mx.get_active_memory()
        scores = sampler.scores(mx.zeros((4, 64)), mx.arange(4), len(history) - 1).logits
        bytes_sent = mx.get_active_memory() - before
        mx.eval(scores)
        return history.items_read, bytes_sent

    work_of_a_round(100)
    early = work_of_a_round(4)
    work_of_a_round(20_000)
    late = work_of_a_round(4)
    assert late[0] == early[0] > 0
    assert late[1] < early[1] + 20_000  # That is less than a byte for each token of the reply.


def poisoned(folder, tensor, row):
    def edit(weights):
        weights[tensor][row] = np.nan
        return weights

    return tiny.write("llama", folder, edit=edit)


@pytest.mark.parametrize("options", [{}, {"temp": 0.7}, {"temp": 0.7, "top_k": 5, "top_p": 0.9}], ids=str)
def test_one_nan_logit_is_an_error_that_names_the_cause(tmp_path, backend, options):
    engine = mlxspec.load(poisoned(tmp_path / "model", "lm_head.weight", 77), backend=backend)
    with pytest.raises(mlxspec.MlxspecError, match=r"token 1 of the reply are NaN.*weights"):
        engine.generate(PROMPT, max_tokens=4, **options)


@pytest.mark.parametrize("method", ["none", "ngram"])
def test_nan_logits_end_only_their_own_request_after_the_tokens_before_them(checkpoint, tmp_path, method):
    expected, _ = plain(checkpoint("llama"), count=12)
    place = next(index for index, token in enumerate(expected) if index > 1 and token not in PROMPT + expected[:index])
    other_prompt = list(b"one two")
    other_expected, _ = plain(checkpoint("llama"), other_prompt, count=12)
    assert expected[place] not in other_prompt + other_expected

    folder = poisoned(tmp_path / "model", "model.embed_tokens.weight", expected[place])
    core = load_core(folder, backend="stock", method=method, max_tokens=12)
    scheduler = Conversation(core).scheduler
    failing = core.request(core.encode(PROMPT, core.defaults), core.defaults)
    other = core.request(core.encode(other_prompt, core.defaults), core.defaults)
    scheduler.add(failing)
    scheduler.add(other)
    while scheduler.busy:
        scheduler.step()
    assert failing.reply.tokens == expected[: place + 1] and "NaN" in str(failing.error)
    assert other.reply.tokens == other_expected and other.error is None


@pytest.mark.parametrize(
    ("seeded", "tree_nodes"), [(False, 0), (False, 4), pytest.param(True, 0, marks=pytest.mark.slow)]
)
def test_whole_replies_have_the_targets_distribution(checkpoint, seeded, tree_nodes):
    folder = checkpoint("llama")
    options = {"temp": 1.5, "top_k": 3, "top_p": 0.95}
    prompt = PROMPT[:3]
    model = stock_model(folder)[0]
    chances = {(): 1.0}
    for _ in range(4):
        grown = {}
        for reply, chance in chances.items():
            if END in reply:
                grown[reply] = chance
            else:
                row = mlx_lm_distribution(model(mx.array([[*prompt, *reply]]))[:, -1], **options)[0]
                grown |= {(*reply, int(token)): chance * row[token] for token in row.nonzero()[0]}
        chances = grown

    engine = mlxspec.load(folder, draft_model=checkpoint("llama", bits=3), backend="stock", max_tokens=4, **options)
    if tree_nodes:  # A batch is quicker, and each of its replies has noise of its own.
        results = engine.generate_many([prompt] * 500, tree_nodes=tree_nodes)
    else:
        results = [engine.generate(prompt, seed=index if seeded else None) for index in range(500)]
    replies = Counter((*result.tokens, END)[:4] for result in results)
    assert set(replies) <= set(chances)
    assert chi_squared_fits([replies[reply] for reply in chances], list(chances.values()))
    assert 0.1 < sum(result.accepted for result in results) / sum(result.drafted for result in results) < 0.9


@pytest.mark.parametrize(("backend", "dtype"), SETTINGS)
@pytest.mark.parametrize("more", [{}, {"top_k": 8, "xtc_probability": 0.5}], ids=["top-p", "top-k and XTC"])
@pytest.mark.matrix
def test_a_seed_gives_one_text_whatever_drafts(checkpoint, backend, dtype, more):
    options = {"temp": 0.9, "top_p": 0.95, "repetition_penalty": 1.1, "max_tokens": 24, "seed": 7} | more
    folder = checkpoint("llama", dtype=dtype)
    drafter = checkpoint("llama", bits=4, dtype=dtype)
    engine = mlxspec.load(folder, draft_model=drafter, backend=backend, **options)
    expected = engine.generate(PROMPT, method="none").tokens
    assert expected != engine.generate(PROMPT, seed=8).tokens
    results = [engine.generate(PROMPT, num_draft_tokens=depth) for depth in (1, 3, 6)]
    results.append(script(engine, PROMPT + expected, (2, 0, 4)).generate(PROMPT))
    assert all(result.accepted for result in results)
    if mx.default_device() == mx.cpu:
        assert all(result.tokens == expected for result in results)
    else:  # A GPU may, rarely, round a tie the other way.
        assert sum(result.tokens[:8] == expected[:8] for result in results) >= 3


def test_without_a_seed_replies_differ_and_global_randomness_is_untouched(checkpoint):
    engine = mlxspec.load(checkpoint("llama"), temp=1.0, max_tokens=16)
    mx.random.seed(0)
    expected = mx.random.uniform().item()
    mx.random.seed(0)
    assert engine.generate(PROMPT).tokens != engine.generate(PROMPT).tokens
    assert mx.random.uniform().item() == expected
