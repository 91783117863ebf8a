"""What `--learn` keeps on disk, and which of it is held out."""

import random
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxspec._chat.prompt import EncodedPrompt
from mlxspec._decode.prompt import Prompt
from mlxspec._errors import MlxspecError
from mlxspec._tools.learn import store as storing
from mlxspec._tools.learn.store import LearningStore, ListedTurn
from mlxspec._tools.learn.syllabus import Syllabus
from mlxspec._tools.learn.turns import Turn


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # `cache clear` must not find the user's prompts.
    return LearningStore()


def words(seed, count=40):
    return "".join(random.Random(seed).choices("abcdefghij ", k=count))


def keep(store, texts, reply, system="", is_chat=True):
    """`texts` are the user's and the assistant's by turns. A byte is a token."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    tokens = list("|".join([system, *texts]).encode())
    prompt = EncodedPrompt(tokens, [{"role": "system", "content": system}, *messages]) if is_chat else Prompt(tokens)
    store.add("target", "owner/model", prompt, Turn.excerpt(tokens, [*reply.encode(), 0]))
    return store.listing("target")[0].conversation


def test_the_turns_of_a_conversation_are_known_however_a_client_resends_them(store):
    first = keep(store, ["one"], "fine", system="Monday")
    second = keep(store, ["two"], words(2), system="Monday")
    assert first != second
    assert keep(store, ["one", "fine, reworded", "yes"], "good", system="Tuesday") == first
    assert keep(store, ["two", words(2), "yes"], words(3)) == second
    assert keep(store, ["a summary", "fine, reworded", "yes", "good", "more"], "done") == first
    assert keep(store, ["a rewritten question", words(3), "more"], "done") == second
    assert keep(store, ["one"], "another try") == first
    assert keep(store, ["three", "fine", "yes"], "good") not in (first, second)


def test_prompts_that_share_only_their_examples_are_separate_conversations(store):
    assert len({keep(store, ["example", words(0), question], words(question)) for question in "abc"}) == 3


def test_a_raw_prompt_that_quotes_a_reply_goes_on_with_its_conversation(store):
    story, other = (keep(store, [words(seed)], words(seed + 10), is_chat=False) for seed in (1, 2))
    assert keep(store, [words(1) + words(11) + " and then"], "the end", is_chat=False) == story != other


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(1, 1500)), max_size=60))
def test_the_newest_whole_conversations_are_held_out_and_never_one_that_was_learned_from(arrivals):
    listing, began, learned_from = [], {}, set()
    for number, (conversation, length) in enumerate(arrivals, 1):
        listing.insert(0, ListedTurn(number, began.setdefault(conversation, number), length))
        syllabus = Syllabus.of(listing, last_turn=0)
        held_out = {turn.conversation for turn in syllabus.held_out}
        learned_from |= {turn.conversation for turn in syllabus.training}
        assert max(learned_from, default=0) < min(held_out)
        if not syllabus.missing:
            assert len(held_out) >= 3 and sum(turn.reply_length for turn in syllabus.training) >= 2000
            assert Syllabus.of(listing, last_turn=syllabus.newest).missing


def test_one_long_session_does_not_crowd_the_other_conversations_out_of_a_lesson():
    others = [ListedTurn(number, number, 700) for number in range(1, 11)]
    session = [ListedTurn(number, 1, 700) for number in range(11, 200)]
    syllabus = Syllabus.of((others + session)[::-1], last_turn=0)
    assert {turn.conversation for turn in syllabus.training} == set(range(1, 8)) and not syllabus.missing


def test_the_oldest_turns_go_at_the_limit_and_leave_no_trace(store, monkeypatch):
    monkeypatch.setattr(storing, "MAX_BYTES", 100_000)
    for seed in range(30):
        keep(store, [words(seed, 5000)], words(-seed, 100))
    kept = store.turns(store.listing("target"))
    assert [bytes(turn.reply[:-1]).decode() for turn in kept] == [words(-29 + age, 100) for age in range(len(kept))]
    assert len(kept) > 3 and bytes(kept[0].prompt[-1000:]).decode() == words(29, 5000)[-1000:]
    data = (store.path / "conversations.sqlite").read_bytes()
    assert len(data) <= 100_000
    assert [words(-seed, 100)[:12].encode("utf-32-le") in data for seed in (0, 29)] == [False, True]


def test_cache_shows_and_removes_what_only_its_owner_can_read(store, cli):
    assert cli("cache", "--json").json()["conversations"] == [] and not store.path.exists()
    keep(store, ["one"], "fine")
    keep(store, ["two"], "fine")
    store.drafter_file("pair").touch(mode=0o600)
    assert [path for path in (store.path, *store.path.iterdir()) if path.stat().st_mode & 0o077] == []
    assert cli("cache", "--json").json()["conversations"] == [{"model": "owner/model", "conversations": 2, "bytes": 72}]
    assert "conversations with model: 2" in cli("cache").out
    assert "conversations" in cli("cache", "clear").err and not store.path.exists()


@pytest.mark.parametrize("fault", ["newer", "damaged"])
def test_a_store_that_cannot_be_read_is_named_and_left_alone_until_it_is_cleared(store, cli, fault):
    keep(store, ["one"], "fine")
    path = store.path / "conversations.sqlite"
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 2")
    if fault == "damaged":
        path.write_bytes(b"not a database" * 100)
    before = path.read_bytes()
    with pytest.raises(MlxspecError, match=f"{fault}.*mlxspec cache clear"):
        keep(store, ["two"], "fine")
    assert fault in cli("cache").err and path.read_bytes() == before
    assert cli("cache", "clear").status == 0 and keep(store, ["two"], "fine")
