"""What a trace records of each round."""

from functools import partial

import mlx.core as mx
import pytest
from support.oracles import PROMPT, plain, script

import mlxspec
from mlxspec._decode.draft import Draft, Drafter, DrafterSpec
from mlxspec._decode.trace import Trace
from mlxspec._model.tree import Tree


@pytest.fixture(scope="module")
def truth(checkpoint):
    return plain(checkpoint("llama"))[0]


def traced(engine, **settings):
    """Each round's number of tokens, its number of accepted draft tokens, and its rejected ones."""
    core = engine._core
    options = core.defaults.updated(settings)
    request = core.request(core.encode(PROMPT, options), options)
    request.stats.trace = Trace()
    sequence = core.sequences(options)()
    sequence.prefill(PROMPT, 64)
    request.begin_prefill(sequence)
    request.begin_decoding()
    decoder = core.decoder(options)
    while not request.reply.finish_reason:
        decoder.step([request])
    rounds = request.stats.trace.rounds
    return [(each.written, each.accepted, [token for token, _ in each.rejected]) for each in rounds]


def wrong(tokens):
    return [(token + 1) % 248 for token in tokens]


def test_a_chain_is_recorded_from_its_first_wrong_guess_on(checkpoint, truth):
    engine = script(mlxspec.load(checkpoint("llama"), backend="stock"), PROMPT + truth, pattern=(2, 0, 4))
    assert traced(engine, max_tokens=10) == [
        (1, 0, []),
        (3, 2, wrong(truth[3:5])),
        (1, 0, wrong(truth[4:8])),
        (5, 4, []),
    ]


def test_guesses_after_the_replys_end_are_not_rejected(checkpoint, truth):
    engine = script(mlxspec.load(checkpoint("llama"), backend="stock"), PROMPT + truth, pattern=(3,))
    assert traced(engine, extra_eos_token=[truth[2]]) == [(1, 0, []), (1, 2, [])]


class Forking(Drafter):
    """Its first branch is wrong at once. Its second is right for one token, and then forks into two wrong ones."""

    def __init__(self, truth, tokens, cache):
        super().__init__(tokens, cache)
        self.truth = truth

    def propose(self, budget, sampler):
        first, second = self.truth[len(self.tokens) :][:2]
        rows = [self.tokens[-1], *wrong([first]), first, 7, *wrong([second]), *wrong(wrong([second])), 8, 9]
        return Draft(mx.array(rows), tree=Tree([-1, 0, 0, 1, 2, 2, 5, 4]))


def test_a_tree_is_recorded_along_the_first_branch_after_the_accepted_path(checkpoint, truth):
    engine = mlxspec.load(checkpoint("llama"), backend="stock")
    engine._core.methods = [DrafterSpec("forking", 3, partial(Forking, PROMPT + truth))]
    assert traced(engine, tree_nodes=7, max_tokens=8)[1] == (2, 1, [*wrong(truth[2:3]), 9])
