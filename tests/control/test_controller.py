"""The controller, in the real loop, on a simulated machine whose clock moves only by what each pass costs."""

import json
from collections import Counter
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, simulated
from support.drafting import unroll
from support.oracles import END, MLX_BACKEND, PROMPT, plain, sequence_of

import mlxspec
from mlxspec import _machine
from mlxspec._api import load_core
from mlxspec._backends.base import Backend
from mlxspec._chat.parser import OutputParser
from mlxspec._chat.transcript import Transcript
from mlxspec._control.calibration import Calibration
from mlxspec._control.controller import Controller
from mlxspec._control.costs import Costs, Setup, Work
from mlxspec._control.planner import DraftPlanner
from mlxspec._decode import drafter_set
from mlxspec._decode.draft import Budget, Drafter, DrafterSpec
from mlxspec._decode.loop import Decoder
from mlxspec._decode.policy import Policy
from mlxspec._decode.prompt import Prompt
from mlxspec._decode.reply import Reply
from mlxspec._decode.request import Request
from mlxspec._decode.sampling import Sampler
from mlxspec._decode.sequence import Sequence
from mlxspec._decode.trace import Trace
from mlxspec._drafters import lookup
from mlxspec._engine.conversation import Conversation
from mlxspec._model.cache import Cache
from mlxspec._model.capabilities import Capabilities, Capability
from mlxspec._model.model import Output
from mlxspec._options import Options

# The costs of a verify pass by its rows, in plain steps, as reported for older releases of MLX. CPUs are much alike.
CURVES = {
    "M1": {1: 1, 3: 2.5, 64: 48},
    "M1 round": {1: 1, 2: 1.35 + 0.346 * 2, 64: 1.35 + 0.346 * 64},
    "M4": {1: 1, 2: 1.03, 3: 1.22, 4: 1.47, 6: 2.07, 8: 2.69, 10: 4.5, 32: 4.5, 64: 9},
    "M5": {1: 1, 3: 1.11, 4: 1.29, 8: 2.2, 16: 3.9, 64: 8},
}
SETUP = Setup(relative_cost=0.05)
VOCABULARY = 1024
NOISE = 0.04
ONE_HOT = np.eye(VOCABULARY, dtype=np.float32)


class Machine:
    """A target that writes a given text, and a drafter that is right where `known` says so."""

    capabilities = Capabilities(trees=Capability("it is simulated"))
    vocab_size = VOCABULARY
    backend = Backend()

    def __init__(self, curve, step, chance, length=600, later=None, text=None, informative=False, seed=0):
        self.rng = np.random.default_rng(seed)
        self.curves = [curve, later or curve]
        self.step = step
        self.length = length
        self.text = text or self.rng.permutation(VOCABULARY).tolist() * 2
        chances = np.resize(chance, len(self.text))
        if informative:  # The mean is the same, but the drafter can tell its good tokens from its bad ones.
            chances = np.where(self.rng.random(len(chances)) < (chances - 0.1) / 0.87, 0.97, 0.1)
        self.chances = chances
        self.known = self.rng.random(len(chances)) < chances
        self.informative = informative
        self.now = 0.0
        self.rows = []

    def spend(self, steps):
        self.now += 0.03 * steps * np.exp(NOISE * self.rng.standard_normal())

    def make_cache(self, _):
        return Cache([])

    def verify(self, blocks):
        curve = self.curves[blocks[0].cache.length > self.length // 2]
        outputs = []
        self.rows.append(sum(block.tokens.size for block in blocks))
        self.spend(np.interp(self.rows[-1], list(curve), list(curve.values())))
        for block in blocks:
            start = block.cache.length
            block.cache.end_pass(block.tokens, block.tokens.size)
            outputs.append(Output(mx.array(ONE_HOT[self.text[start + 1 : block.cache.length + 1]]), {}))
        return outputs

    def run(self, policy, methods, clients=1, traced=False):
        """The simulated seconds that the replies take."""
        requests = []
        started = self.now
        for _ in range(clients):
            sequence = Sequence(self, methods)
            sequence.tokens += self.text[:1]
            reply = Reply(SimpleNamespace(add=str, flush=str), Transcript(OutputParser(None)), set(), self.length)
            requests.append(Request(Prompt(self.text[:1]), Options(), reply))
            requests[-1].stats.trace = Trace() if traced else None
            requests[-1].begin_prefill(sequence)
            requests[-1].begin_decoding()
        decoder = Decoder(policy)
        self.rows = []
        self.requests = requests
        while running := [request for request in requests if not request.reply.finish_reason]:
            decoder.step(running)
            for request in running:
                if request.reply.finish_reason:
                    decoder.release(request)
        assert all(request.reply.tokens == self.text[1 : self.length + 1] for request in requests)
        return self.now - started

    @property
    def method(self):
        return DrafterSpec("simulated", 3, partial(SimulatedDrafter, self), relative_cost=0.05)

    def controlled(self, methods=(), calibration=None, cap=None, clients=1, traced=False):
        controller = Controller(calibration or Calibration(SETUP), cap, lambda: self.now)
        return self.run(controller, list(methods or [self.method]), clients, traced)

    def best_fixed(self):
        """The same seconds for the best depth, worked out without the engine."""

        def seconds(depth):
            at = 0
            total = 0.0
            while at < self.length:
                curve = self.curves[at > self.length // 2]
                draft_tokens = min(depth, self.length - at - 1) if at else 0
                total += np.interp(draft_tokens + 1, list(curve), list(curve.values())) + draft_tokens * self.step
                at += 1 + next((n for n in range(draft_tokens) if not self.known[at + 1 + n]), draft_tokens)
            return 0.03 * total

        return min(map(seconds, range(17)))


class SimulatedDrafter(Drafter):
    def __init__(self, machine, tokens, cache):
        super().__init__(tokens, cache)
        self.machine = machine

    def propose(self, budget, sampler):
        machine = self.machine
        places = iter(range(len(self.tokens), 10**6))

        def step(*_):
            at = next(places)
            machine.spend(machine.step)
            sure = machine.chances[at] if machine.informative else 0.6
            draft_token = (machine.text[at] + (not machine.known[at])) % VOCABULARY
            return mx.array(ONE_HOT[draft_token][None] * float(np.log(sure / (1 - sure) * (VOCABULARY - 1))))

        return unroll(self.tokens, budget, sampler, step(), step)


SEEDS = range(20)


@pytest.mark.parametrize("chip", CURVES)
@pytest.mark.parametrize(("step", "chance"), [(0.06, 0.85), (0.06, 0.6), (0.2, 0.7), (0.06, 0.02)])
@pytest.mark.parametrize(
    ("seeds", "least"), [(range(2), 0.95), pytest.param(SEEDS, 0.9, marks=pytest.mark.slow)], ids=["two", "twenty"]
)
def test_near_the_best_fixed_depth_from_a_cold_start_where_every_row_costs(chip, step, chance, seeds, least):
    """Where drafting barely pays, a few early rejections can leave it off for hundreds of tokens."""
    head = simulated.Head(0.05, first=0.0, step=step)
    replies = [simulated.Reply(CURVES[chip], head, chance, seed, length=1000) for seed in seeds]
    shares = [reply.best_fixed() / reply.controlled(Calibration(SETUP)) for reply in replies]
    assert min(shares) > least and np.median(shares) > 0.95


@pytest.mark.parametrize("chip", simulated.STEPPED_CURVES)
@pytest.mark.parametrize(("head", "chance"), [(simulated.MTP, 0.7), (simulated.BLOCK, 0.8)], ids=["mtp", "block"])
@pytest.mark.parametrize(("length", "least"), [(1000, 0.95), pytest.param(400, 0.9, marks=pytest.mark.slow)])
def test_each_of_twenty_seeds_is_near_the_best_fixed_depth_on_metals_stepped_curves(chip, head, chance, length, least):
    """The best depth is chosen in hindsight for each seed. In a short reply, luck alone can put it 5% ahead."""
    replies = [simulated.Reply(simulated.STEPPED_CURVES[chip], head, chance, seed, length) for seed in SEEDS]
    shares = [reply.best_fixed() / reply.controlled() for reply in replies]
    assert min(shares) > least and np.mean(shares) > 0.96
    assert max(count for reply in replies for _, count in reply.plans) <= 7


def test_a_long_block_is_cut_at_the_tile_unless_further_rows_are_cheap():
    def share_past_a_tile(curve):
        reply = simulated.Reply(curve, simulated.LONG_BLOCK, 0.9, seed=0, length=1500)
        reply.controlled()
        return np.mean([count > 7 for _, count in reply.plans])

    assert share_past_a_tile(simulated.STEPPED_CURVES["M2 Max, 4 bits"]) < 0.05
    assert share_past_a_tile(simulated.FREE_ROWS) > 0.5


def test_a_block_drafter_is_priced_by_the_pass():
    """Charged by the token, as an MTP head of its size would be, it starts with drafts that are too short."""
    lengths = {}
    for one_pass in (True, False):
        curve = simulated.STEPPED_CURVES["M2 Max, 4 bits"]
        replies = [simulated.Reply(curve, simulated.BLOCK, 0.8, seed, length=40) for seed in SEEDS]
        for reply in replies:
            reply.controlled(Calibration(Setup(simulated.BLOCK.relative_cost, one_pass, tile_rows=8)))
        lengths[one_pass] = np.mean([count for reply in replies for _, count in reply.plans if count])
    assert lengths[True] > 6 > lengths[False]


def test_a_block_drafters_confidence_saves_rows_where_they_are_dear():
    curve = simulated.STEPPED_CURVES["M2 Max, experts"]
    replies = [simulated.Reply(curve, simulated.BLOCK, 0.75, seed, informative=True) for seed in range(3)]
    assert min(reply.best_fixed() / reply.controlled() for reply in replies) > 1.1


def test_trees_are_used_where_they_pay():
    def with_trees(curve):
        reply = simulated.Reply(curve, simulated.BLOCK, 0.55, seed=0, length=800)
        share = reply.best_fixed() / reply.controlled(trees=True)
        return share, np.mean([plan.budget.nodes > 7 for plan, _ in reply.plans])

    share, large_trees = with_trees(simulated.FREE_ROWS)
    assert share > 1.1 and large_trees > 0.3
    share, large_trees = with_trees(simulated.STEPPED_CURVES["M4 Pro, 4 bits"])
    assert share > 0.95 and large_trees < 0.03


def test_trees_are_given_up_when_the_drafter_stops_being_right():
    reply = simulated.Reply(simulated.FREE_ROWS, simulated.BLOCK, 0.6, seed=0, length=500)
    reply.ranks[250:] = [99] * len(reply.ranks[250:])
    reply.controlled(trees=True)
    assert any(plan.budget.nodes for plan, _ in reply.plans[:60])
    assert np.mean([count > 0 for _, count in reply.plans[-120:]]) < 0.3


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (CURVES["M5"], {rows: cost * (51 / 37 if rows > 1 else 1) for rows, cost in CURVES["M5"].items()}),  # heat
        (CURVES["M5"], CURVES["M1"]),
        (CURVES["M1"], CURVES["M5"]),
        (CURVES["M4"], {rows: 2 * cost for rows, cost in CURVES["M4"].items()}),  # another program takes half
    ],
)
@pytest.mark.parametrize("chance", [0.5, 0.8])
def test_within_five_percent_when_the_costs_shift_mid_reply(before, after, chance):
    machine = Machine(before, 0.06, chance, length=800, later=after)
    assert machine.best_fixed() / machine.controlled() > 0.95


def test_a_useless_drafter_is_probed_cheaply_and_used_once_it_is_right():
    machine = Machine(CURVES["M5"], 0.1, [0.0] * 400 + [0.95] * 400, length=800)
    machine.controlled()
    assert 2 <= sum(rows > 1 for rows in machine.rows[50:390]) <= 0.015 * 340 / 0.155  # what one probe costs
    assert len(machine.rows) < 400 + 400 / 2


@pytest.mark.parametrize("head", [simulated.MTP, simulated.BLOCK], ids=["mtp", "block"])
def test_a_good_drafter_is_soon_given_up_in_a_short_reply_where_it_is_useless_and_is_back_in_the_next(head):
    """With the long run as the only prior, such a reply ran at 0.8 of plain decoding's speed."""
    curve = simulated.STEPPED_CURVES["M2 Max, 4 bits"]
    speedups = []
    for seed in range(6):
        good, useless, after = (
            simulated.Reply(curve, head, 0.7, [seed, turn], length) for turn, length in enumerate([300, 96, 96])
        )
        useless.ranks = [99] * len(useless.ranks)
        calibration = good.calibration()
        speedups.append([reply.fixed(0) / reply.controlled(calibration) for reply in (good, useless, after)])
    _, in_useless, in_next = np.mean(speedups, axis=0)
    assert in_useless > 0.93 and in_next > 1.5


def test_a_useless_drafter_is_never_asked_for_a_tree_and_costs_little_after_its_first_reply():
    curve = simulated.STEPPED_CURVES["M2 Max, 4 bits"]
    replies = [simulated.Reply(curve, simulated.BLOCK, 0.0, seed, length=96) for seed in range(6)]
    calibration = replies[0].calibration()
    speedups = []
    for reply in replies:
        reply.ranks = [99] * len(reply.ranks)
        speedups.append(reply.fixed(0) / reply.controlled(calibration, trees=True))
    assert not any(plan.budget.nodes for reply in replies for plan, _ in reply.plans)
    assert speedups[0] > 0.92 and min(speedups[1:]) > 0.97


@pytest.mark.parametrize(("chip", "rows"), [("Apple M4 Max", 8), ("Apple M5 Pro", 16)])
def test_a_chain_may_fill_the_chips_tile_from_the_start(checkpoint, monkeypatch, chip, rows):
    core = load_core(checkpoint("llama"), backend=MLX_BACKEND)
    monkeypatch.setattr(_machine, "chip", lambda: chip)
    monkeypatch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu))
    assert DrafterSpec("head", 3, None).max_depth == rows - 1
    prices = np.mean([core.calibration.costs.draw(17).rows for _ in range(30)], axis=0)
    assert [count for count in range(5, 17) if prices[count + 1] - prices[count] > 0.3] == sorted({rows, 16})


def test_the_drafters_confidence_beats_every_fixed_depth():
    machine = Machine(CURVES["M4"], 0.2, 0.7, informative=True)
    assert machine.best_fixed() / machine.controlled() > 1.03


def test_lookup_and_a_drafter_work_together():
    fresh = np.random.default_rng(1).permutation(VOCABULARY).tolist()
    machine = Machine(CURVES["M5"], 0.1, 0.7, text=fresh[:200] + fresh[:200] + fresh[200:])
    together = machine.controlled([machine.method, lookup.ngram()])
    assert machine.requests[0].method == "simulated+ngram"
    assert together < 0.9 * min(machine.controlled([machine.method]), machine.controlled([lookup.ngram()]))


def test_lookup_extends_a_chain_where_rows_are_cheap_and_not_where_they_are_dear(monkeypatch):
    """The text has a new token before each stock phrase. A drafter can start a phrase, and lookup can finish it."""
    rng = np.random.default_rng(0)
    phrases = np.arange(40).reshape(5, 8)[rng.integers(5, size=40)]
    text = np.column_stack([np.arange(100, 140), phrases]).flatten().tolist()

    def run(curve):
        machine = Machine(curve, 0.05, 0.95, length=300, text=text)
        seconds = machine.controlled([replace(machine.method, max_depth=2), lookup.ngram()])
        return seconds, np.mean([proposed > 0 and bool(found) for proposed, found in parts])

    parts = []
    learn = DraftPlanner.learn

    def spy(planner, verified, tokens):
        parts.append((verified.num_proposed, verified.found))
        learn(planner, verified, tokens)

    monkeypatch.setattr(DraftPlanner, "learn", spy)
    seconds, extended = run(simulated.FREE_ROWS)
    assert extended > 0.2
    parts.clear()
    assert run({1: 1, 3: 1.1, 64: 120})[1] < 0.05
    monkeypatch.setattr(DraftPlanner, "_should_extend", lambda *_: False)
    assert seconds < 0.9 * run(simulated.FREE_ROWS)[0]


@pytest.mark.parametrize(("chip", "rows"), [("M4", range(28, 33)), ("M1", range(2, 13))])
def test_a_long_match_is_drafted_as_deep_as_the_curve_pays(chip, rows):
    fresh = np.random.default_rng(1).permutation(VOCABULARY).tolist()
    machine = Machine(CURVES[chip], 0.0, 0.0, length=500, text=fresh[:25] * 22)
    machine.controlled([lookup.ngram()])
    assert int(np.median(machine.rows[-9:])) in rows


def test_passes_are_queued_ahead_while_nothing_drafts():
    machine = Machine(CURVES["M5"], 0.1, 0.0, length=600)
    waits = []

    class Watched(Controller):
        def learn(self, rounds, tokens, queued, ahead):
            waits.append(not queued)
            super().learn(rounds, tokens, queued, ahead)

    machine.run(Watched(Calibration(SETUP), clock=lambda: machine.now), [machine.method, lookup.ngram()])
    assert sum(waits) < 0.25 * len(waits)  # a probe takes two


@pytest.mark.parametrize("cap", [1, 3])
def test_the_cap_holds(cap):
    machine = Machine(CURVES["M5"], 0.01, 1.0, length=100, text=[1, 2, 3, 4, 5] * 40)
    machine.controlled([machine.method, lookup.ngram()], cap=cap)
    assert max(machine.rows) == cap + 1


@pytest.mark.parametrize("seed", SEEDS)
def test_drafts_shorten_as_the_batch_grows_and_no_batch_is_slowed(seed):
    calibration = Calibration(SETUP)
    depths = {}
    for clients in (1, 4, 8):
        batch = simulated.Batch(CURVES["M5"], simulated.MTP, 0.75, seed, clients, joining=1.0)
        assert batch.fixed(0) / batch.controlled(calibration) > 0.97
        depths[clients] = np.mean(batch.rows) / clients - 1
    assert depths[1] > 1.5 and depths[8] < 0.5


@pytest.mark.parametrize("seed", range(5))
def test_a_batch_learns_whether_its_sequences_share_the_drafters_steps(seed):
    """A step costs more than one sequence's draft token gains, so the batch drafts together or not at all."""
    head = simulated.Head(0.25, first=0.0, step=0.4)
    speedups = {}
    for joining in (0.05, 1.0):
        batch = simulated.Batch(simulated.FREE_ROWS, head, 0.75, seed, 4, joining, length=300)
        speedups[joining] = batch.fixed(0) / batch.controlled(Calibration(Setup(head.relative_cost, tile_rows=8)))
    assert speedups[0.05] > 1.12 and speedups[1.0] > 0.95


def test_a_batch_does_not_give_up_queueing_for_small_gains():
    """Building a pass takes time for each sequence, and only a pass that is queued ahead hides it."""
    machine = Machine(CURVES["M5"], 0.05, 0.6, length=200)
    calibration = Calibration(SETUP)

    class Waiting(Controller):
        def learn(self, rounds, tokens, queued, ahead):
            machine.spend(0 if queued else 0.3 * len(rounds))
            super().learn(rounds, tokens, queued, ahead)

    for clients in (1, 4, 1, 4):
        seconds = machine.run(Waiting(calibration, clock=lambda: machine.now), [machine.method], clients)
        assert seconds < 1.045 * machine.run(Policy(None, Budget(0)), [], clients)


def test_no_price_is_learned_as_negative():
    costs = Costs(SETUP)
    for rows, seconds in [(1, 1.0), (2, 0.7), (4, 1.3)] * 30:
        costs.observe(rows, Work(), seconds)
    cost = np.mean([costs.draw(4).rows[4] for _ in range(50)])
    assert costs.mean[1:].min() > -0.02 and cost > 1.3


@given(st.lists(st.tuples(st.integers(1, 64), st.integers(0, 8), st.floats(0, 1e4)), max_size=40))
def test_no_timings_make_the_prices_absurd(rounds):
    costs = Costs(SETUP)
    for rows, steps, seconds in rounds:
        costs.observe(rows, Work(waits=1, drafts=steps > 0, steps=steps), seconds)
    prices = costs.draw(64)
    assert prices.rows[1] == 1 and (np.diff(prices.rows[1:]) > 0).all() and min(prices.each) >= 0


def test_what_was_learned_is_kept_between_runs():
    machine = Machine(CURVES["M1"], 0.2, 0.3, length=40)
    first = Calibration(SETUP, "a model")
    machine.controlled(calibration=first)
    assert sum(machine.rows) > 40
    again = Calibration(SETUP, "a model")
    other = Calibration(SETUP, "another")
    assert (
        again.acceptance == first.acceptance != other.acceptance
        and again.costs.mean[1:].tolist() == first.costs.mean[1:].tolist()
    )


DAMAGE = [b"", b"\xff\x00", b"[]", b'{"version": "1"}', b"[" * 100_000]
DAMAGE += [{"prices": [1]}, {"credit": float("nan")}, {"odds": {"a": 1}}, {"odds": {"a": [1, -3]}}, {"odds": []}]
DAMAGE += [{"covariance": (-np.eye(26)).tolist()}]


@pytest.mark.parametrize("damage", DAMAGE, ids=range(len(DAMAGE)))
def test_a_damaged_calibration_is_rebuilt(checkpoint, calibrations, notices, damage):
    folder = checkpoint("llama")
    expected = mlxspec.load(folder).generate(PROMPT, max_tokens=8).tokens
    (path,) = calibrations.iterdir()
    whole = json.loads(path.read_text())
    path.write_bytes(damage if isinstance(damage, bytes) else json.dumps(whole | damage).encode())
    for _ in range(2):
        assert mlxspec.load(folder).generate(PROMPT, max_tokens=8).tokens == expected
    assert notices.text.count("will be rebuilt") == 1 and json.loads(path.read_text()).keys() == whole.keys()


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_calibration_opens_whole(calibrations, notices, version):
    """Version 2 added the two prices of steps at the end, and version 3 those of batches after the ninth."""
    released = json.loads((ROOT / "tests/release/af9650d/calibration.json").read_text())
    assert released["version"] == 1
    if version == 2:
        covariance = np.pad(released["covariance"], (0, 2)) + np.diag([0] * 22 + [0.002] * 2)
        released |= {"version": 2, "prices": [*released["prices"], 0.4, 0.7], "covariance": covariance.tolist()}
    Calibration(SETUP, "a model").path.write_text(json.dumps(released))
    opened = Calibration(SETUP, "a model")
    places = [*range(1, 10), *range(12, 3 + len(released["prices"]))]
    assert not notices.text
    assert opened.costs.mean[places].tolist() == released["prices"]
    assert opened.costs.mean[10:12].tolist() == Costs(SETUP).mean[10:12].tolist()
    np.testing.assert_allclose(opened.costs.covariance[np.ix_(places, places)], released["covariance"], atol=0.003)
    assert {kind: list(counts) for kind, counts in opened.acceptance.items()} == released["odds"]
    assert opened.credit == released["credit"]


def test_a_loaded_engine_keeps_a_drafter_that_is_right_and_gives_up_one_that_is_wrong(checkpoint):
    def drafted_for_each_round(drafter):
        engine = mlxspec.load(checkpoint("llama"), draft_model=drafter, method="draft-model")
        result = engine.generate(PROMPT, max_tokens=80, logit_bias={END: -100})
        return result.drafted / result.rounds

    assert drafted_for_each_round(checkpoint("llama", bits=4)) > 1.5
    assert drafted_for_each_round(checkpoint("llama", bits=4, seed=1)) < 0.5


def test_a_newer_calibration_is_left_alone_and_an_unwritable_one_is_named(checkpoint, calibrations, notices):
    mlxspec.load(checkpoint("llama")).generate(PROMPT, max_tokens=4)
    (path,) = calibrations.iterdir()
    path.write_text('{"version": 4}')
    mlxspec.load(checkpoint("llama")).generate(PROMPT, max_tokens=4)
    assert path.read_text() == '{"version": 4}' and "newer mlxspec" in notices.text
    path.unlink(), calibrations.rmdir(), calibrations.touch()
    assert len(mlxspec.load(checkpoint("llama")).generate(PROMPT, max_tokens=4).tokens) == 4
    assert "Cannot keep the calibration" in notices.text


@pytest.mark.parametrize(("name", "drafter"), [("qwen3_5", None), ("llama", "llama"), ("gemma4", "gemma4_assistant")])
@pytest.mark.parametrize("store", [4, 256])
def test_an_idle_drafter_catches_up_to_the_same_drafts(checkpoint, monkeypatch, name, drafter, store):
    monkeypatch.setattr(drafter_set, "MAX_PENDING", store)
    engine = mlxspec.load(checkpoint(name), draft_model=drafter and checkpoint(drafter), backend="stock")

    def draft_after(conversation, prompt, tokens):
        list(conversation.stream(prompt))
        sequence = sequence_of(conversation)
        assert sequence.tokens == tokens and max(sequence.drafters._pending_positions.values()) < store
        draft = sequence.drafters.propose(sequence.methods[0], Budget(3), Sampler(Options(), 256, tokens))
        return np.array(draft.scores.logits)

    tokens = PROMPT + plain(checkpoint(name), count=14)[0]
    idle = Conversation(engine._core, max_tokens=len(tokens) - len(PROMPT))
    idle.scheduler.decoder.policy = Policy(None, Budget(0))
    fresh = draft_after(Conversation(engine._core, max_tokens=1), tokens[:-1], tokens)
    np.testing.assert_allclose(draft_after(idle, PROMPT, tokens), fresh, atol=2e-3)


@pytest.mark.parametrize("idle_for", range(5, 10))
def test_a_head_can_draft_in_any_round_after_an_idle_stretch(checkpoint, monkeypatch, idle_for):
    monkeypatch.setattr(drafter_set, "MAX_PENDING", 6)
    conversation = Conversation(load_core(checkpoint("qwen3_5"), backend="stock"), max_tokens=14)
    idle, drafting = Policy(None, Budget(0)), Policy(conversation.core.methods[0], Budget(1))
    conversation.scheduler.decoder.policy = Policy(None, Budget(0))
    conversation.scheduler.decoder.policy.plan = lambda requests: (
        idle if len(requests[0].reply.tokens) < idle_for else drafting
    ).plan(requests)
    *_, last = conversation.stream(PROMPT)
    assert last.result.drafted and last.result.tokens == plain(checkpoint("qwen3_5"), count=14)[0]


def test_an_idle_head_says_how_far_behind_it_is(checkpoint):
    conversation = Conversation(load_core(checkpoint("qwen3_5"), backend="stock"), max_tokens=30)
    conversation.scheduler.decoder.policy = Policy(None, Budget(0))
    *_, last = conversation.stream(PROMPT)
    sequence, head = sequence_of(conversation), sequence_of(conversation).methods[0]
    assert len(last.result.tokens) == 30 and 20 <= sequence.drafters.behind(head) <= 30
    sequence.drafters.propose(head, Budget(1), Sampler(Options(), 256, sequence.tokens))
    assert sequence.drafters.behind(head) == 0


def test_a_draft_model_does_nothing_before_the_first_token(checkpoint):
    conversation = Conversation(load_core(checkpoint("llama"), draft_model=checkpoint("llama")))
    next(conversation.stream(PROMPT))
    assert sequence_of(conversation).drafters.by_name["draft-model"].cache.length == 0


def test_the_cap_and_a_fixed_depth_must_agree(checkpoint, cli):
    command = ["generate", "--model", checkpoint("llama"), "-m", 8, "--json", "--max-draft-tokens"]
    cli(*command, 2, "--num-draft-tokens", 3).refused("more than --max-draft-tokens")
    assert cli(*command, 0).json()["method"] == "none"


@pytest.mark.parametrize(("chance", "clients"), [(0.9, 1), (0.6, 1), (0.05, 1), (0.9, 3)])
def test_a_trace_estimates_the_gain_that_a_race_against_plain_decoding_shows(chance, clients):
    machine = partial(Machine, CURVES["M4"], 0.06, chance, length=300)
    plain_seconds = machine().run(Policy(None, Budget(0)), [], clients)
    traced = machine()
    seconds = traced.controlled(clients=clients, traced=True)
    assert seconds == machine().controlled(clients=clients)  # Being watched changes no decision.
    gain = traced.requests[0].stats.trace.gain
    assert gain.plain_seconds / gain.seconds == pytest.approx(plain_seconds / seconds, rel=0.08)


def test_a_trace_has_no_gain_without_enough_timed_rounds():
    short = Machine(CURVES["M4"], 0.06, 0.9, length=10)
    short.controlled(traced=True)
    fixed = Machine(CURVES["M4"], 0.06, 0.9, length=60)
    fixed.run(Policy(fixed.method, Budget(3)), [fixed.method], traced=True)
    assert [machine.requests[0].stats.trace.gain for machine in (short, fixed)] == [None, None]


@pytest.mark.parametrize(
    ("has_drafter", "clients", "kind"), [(True, 1, "loss"), (True, 3, "batch"), (False, 1, "no_match")]
)
def test_a_trace_says_why_nothing_was_drafted(has_drafter, clients, kind):
    machine = Machine(CURVES["M1"], 0.2, 0.02, length=120)
    machine.controlled([] if has_drafter else [lookup.ngram()], clients=clients, traced=True)
    rounds = machine.requests[0].stats.trace.rounds
    kinds = Counter(traced.back_off.kind for traced in rounds if traced.back_off)
    assert kinds[kind] > 90 and kinds["timing"] > 0
    assert not any(traced.back_off for traced in rounds if traced.accepted or traced.rejected)
