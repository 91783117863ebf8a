"""Lookup in the sequence, in earlier replies and in a prediction."""

import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.oracles import MARGIN, MLX_BACKEND, PROMPT, SETTINGS, assert_follows, plain, sequence_of

import mlxspec
from mlxspec._cli.generate import _read_prediction
from mlxspec._decode.draft import Budget, Source
from mlxspec._decode.vocabulary import common_prefix_length, common_subsequence_length
from mlxspec._drafters import lookup
from mlxspec._drafters.text_index import KEYS, LINKS, LONGEST, TextIndex, pack
from mlxspec._engine.conversation import Conversation
from mlxspec._options import MAX_PREDICTION, Options


def draft(method, tokens, depth=8, nodes=0):
    return method().start(list(tokens), None).propose(Budget(depth, nodes), None)


def shared(tokens, end):
    """The length of the match of the text's ending that ends at `end`."""
    return min(next((n for n in range(end) if tokens[end - 1 - n] != tokens[-1 - n]), end), LONGEST)


@given(st.lists(st.sampled_from([0, 1, 2, 250_000]), min_size=1, max_size=120), st.integers(0, 120))
def test_the_index_gives_true_matches_however_it_was_filled(tokens, cut):
    index = TextIndex(tokens[:cut])
    index.extend(tokens[cut:])
    matches = {position - LONGEST: length for position, length in index.matches(pack(tokens)).items()}
    assert len(matches) <= LINKS
    assert matches == {end: shared(tokens, end) for end in matches}
    longest = max(shared(tokens, end) for end in range(len(tokens)))
    assert max(matches.values(), default=0) >= max(key for key in (*KEYS, 0) if key <= longest)


def test_the_index_finds_old_text_after_it_has_grown_and_stays_small():
    tokens = random.Random(0).choices(range(50_000), k=9000)
    index = TextIndex()
    for start in range(0, len(tokens), 50):
        index.extend(tokens[start : start + 50])
    for end in range(40, len(tokens), 97):
        assert index.matches(pack(tokens[:end])) == {LONGEST + end: LONGEST}
    assert index.nbytes < 80 * len(tokens)


def test_the_commonest_continuation_wins_over_the_latest():
    assert bytes(draft(lookup.ngram, b"1ab+ 2ab+ 3ab- 4ab", depth=1).tokens.tolist()) == b"b+"
    tree = draft(lookup.suffix, b"1ab+ 2ab+ 3ab- 4ab", depth=1, nodes=4)
    assert (bytes(tree.tokens.tolist()), tree.tree.parents) == (b"b+-", [-1, 0, 0])


def test_a_long_match_wins_over_several_short_ones():
    assert bytes(draft(lookup.ngram, b"wxyzab+ 1ab- 2ab- wxyzab", depth=1).tokens.tolist()) == b"b+"


def test_a_match_near_the_end_repeats():
    assert bytes(draft(lookup.ngram, b"xabcab").tokens.tolist()) == b"bcabcabca"
    assert bytes(lookup.ngram().start(list(b"xabcab"), None).look_up(5, list(b"ca")).tokens) == b"bcabc"


def test_suffix_drafts_twice_its_match_and_ngram_the_whole_depth():
    text = b"abcdefghijklmnopqrstuvwxyz "
    for method, expected in [(lookup.suffix, [0, 4, 8, 12]), (lookup.ngram, [0, 12, 12, 12])]:
        assert [draft(method, text + text[:shown], depth=12).num_draft_tokens for shown in (1, 2, 4, 9)] == expected


def test_the_oldest_replies_are_forgotten_and_no_draft_runs_into_the_next(monkeypatch):
    monkeypatch.setattr(lookup, "CAPACITY", 200)
    replies = lookup.Replies()
    for start in range(0, 1000, 20):
        replies.add(list(range(start, start + 20)), "")
        assert len(replies.index("")) <= 200
    start = lookup.ngram(replies).start
    assert start([3, 4, 5], None).look_up(8) is None
    assert start([973, 974, 975], None).look_up(8)[:2] == ([976, 977, 978, 979], Source.REPLIES)


def rounds_to_write(reply, prediction):
    """The first token is given, and each later round verifies 15 draft tokens."""
    tokens = [7, 8, 9, reply[0]]
    drafter = lookup.ngram().start(tokens, None)
    drafter.begin(prediction, 3)
    for rounds in itertools.count():
        rest = reply[len(tokens) - 3 :]
        if not rest:
            return rounds
        found = drafter.look_up(15)
        tokens += rest[: 1 + common_prefix_length(found.tokens if found else [], rest)]


@pytest.mark.parametrize(("removed", "added", "rounds"), [(0, 0, 2), (1, 1, 2), (9, 0, 2), (0, 5, 7), (3, 20, 22)])
def test_a_draft_rejoins_the_prediction_straight_after_an_edit_and_at_the_right_place(removed, added, rounds):
    """The same lines come again later with other endings, so the latest match would be the wrong one."""
    head = list(range(100, 116))
    cut = list(range(200, 200 + removed))
    tail = list(range(300, 316))
    decoys = [token for number in range(2 * LINKS) for token in (*tail[:4], 400 + number)]
    reply = [*head, *range(500, 500 + added), *tail]
    assert rounds_to_write(reply, head + cut + tail + decoys) == rounds


@pytest.fixture(scope="module")
def engine(checkpoint):
    """It writes only ASCII, so that its text gives its tokens again."""
    bias = dict.fromkeys([*range(33), *range(127, 256)], -100.0)
    return mlxspec.load(checkpoint("llama"), max_tokens=60, logit_bias=bias, temp=1.0, seed=1)


def test_a_prediction_saves_rounds_and_changes_no_token(engine):
    expected = engine.generate(PROMPT, method="none")
    edited = expected.text[:20] + "an old line" + expected.text[23:]
    settings = {"method": "ngram", "num_draft_tokens": 15}
    predicted, misled = (engine.generate(PROMPT, prediction=text, **settings) for text in (edited, edited[::-1]))
    assert predicted.tokens == misled.tokens == expected.tokens
    assert predicted.rounds <= 9 and misled.rounds > 40 and predicted.method == "ngram"


def test_auto_drafts_from_a_prediction_and_from_earlier_replies_and_names_them(engine):
    expected = engine.generate(PROMPT, method="none")
    engine._core.forget_replies()
    predicted = engine.generate(PROMPT, prediction=expected.text, num_draft_tokens=9)
    repeated = engine.generate(PROMPT, num_draft_tokens=9)
    assert (predicted.method, repeated.method) == ("prediction", "suffix")
    assert predicted.tokens == repeated.tokens == engine.generate(PROMPT).tokens == expected.tokens
    assert predicted.rounds == repeated.rounds == 6
    engine._core.forget_replies()
    assert engine.generate(PROMPT, num_draft_tokens=9).rounds > 40


def test_nothing_is_indexed_before_the_first_token(engine):
    conversation = Conversation(engine._core, prediction="abc")
    stream = conversation.stream(PROMPT)
    next(stream)
    assert sequence_of(conversation).drafters.nbytes == 0
    list(stream)
    assert sequence_of(conversation).drafters.nbytes > 0


def test_a_prediction_that_cannot_be_used_is_named_once(checkpoint, notices):
    engine = mlxspec.load(checkpoint("llama"), method="none", max_tokens=1)
    for _ in range(2):
        engine.generate(PROMPT, prediction="abc")
    assert notices.text.count("only lookup reads it") == 1


def test_a_prediction_is_text_or_openais_object():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    for given_as in ("ab", {"type": "content", "content": "ab"}, {"type": "content", "content": parts}):
        assert Options().updated({"prediction": given_as}).prediction == "ab"
    assert Options().updated({"prediction": "a\ud83d"}).prediction == "a?"
    for bad in (5, {"content": "ab"}, {"type": "content"}, {"type": "content", "content": [{"type": "image"}]}):
        with pytest.raises(mlxspec.MlxspecError, match="prediction should be text, or"):
            Options().updated({"prediction": bad})
    with pytest.raises(mlxspec.MlxspecError, match="at most 1000000"):
        Options().updated({"prediction": "a" * (MAX_PREDICTION + 1)})


def test_generate_takes_a_prediction_as_text_or_as_a_file_from_any_system(checkpoint, cli, tmp_path):
    command = ["generate", "--model", checkpoint("llama"), "--ignore-chat-template", "-p", "a\\nb\\nc\\nd", "-m", 4]
    command += ["--json", "--num-draft-tokens", 2]
    path = tmp_path / "old.txt"
    assert "prediction" in cli(*command, "--prediction", "a\\nb\\nc").json()["method"]
    for newline in ("\r\n", "\r"):
        path.write_text("a\nb\nc", encoding="utf-16", newline=newline)
        assert _read_prediction(path) == "a\nb\nc"
        assert "prediction" in cli(*command, "--prediction-file", path).json()["method"]
    cli(*command, "--prediction-file", tmp_path / "missing").refused("Cannot read", "missing")
    cli(*command, "--prediction-file", path, "--prediction", "a").refused("one of the two")


@given(st.lists(st.integers(0, 3), max_size=20), st.lists(st.integers(0, 3), max_size=20))
def test_the_common_subsequence_has_the_length_that_the_table_gives(ours, theirs):
    row = [0] * (len(ours) + 1)
    for token in theirs:
        above = list(row)
        for index, own in enumerate(ours):
            row[index + 1] = above[index] + 1 if own == token else max(row[index], above[index + 1])
    assert common_subsequence_length(ours, theirs) == row[-1]


@pytest.mark.parametrize(("backend", "dtype"), SETTINGS)
@pytest.mark.parametrize("nodes", [0, 6])
@pytest.mark.matrix
def test_suffix_drafts_from_earlier_replies_and_ngram_does_not(checkpoint, nodes, backend, dtype):
    folder = checkpoint("qwen3", dtype=dtype)
    engine = mlxspec.load(folder, backend=backend, max_tokens=30, num_draft_tokens=15)
    first, again = (engine.generate(PROMPT, method="suffix", tree_nodes=nodes) for _ in range(2))
    _, ngram = (engine.generate(PROMPT, method="ngram") for _ in range(2))
    if backend == MLX_BACKEND:
        assert_follows(again.tokens, plain(folder, count=30), MARGIN[dtype])
    else:
        assert again.tokens == first.tokens == ngram.tokens
    assert again.rounds < min(first.rounds, ngram.rounds) / 2
