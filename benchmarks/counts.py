"""What a round of Qwen3.8-27B at 4 bits asks of Metal, counted on any machine. See docs/benchmarks.md.

The engine's own loop and controller build the graphs, on the hollow device. A script stands in for the model's tokens.
"""

import json
import random
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
from hollow import THEIR_PRIMITIVES, Device, Graph, HollowBackend, cut_graphs
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.sample_utils import make_sampler
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from mlxspec._backends import tiles
from mlxspec._chat.parser import OutputParser
from mlxspec._chat.transcript import Transcript
from mlxspec._checkpoint import language_model
from mlxspec._control.calibration import Calibration
from mlxspec._control.controller import Controller
from mlxspec._control.costs import Setup
from mlxspec._decode import continuation, lattice, unroll
from mlxspec._decode.detokenizer import Detokenizer
from mlxspec._decode.draft import Budget, Draft, DrafterSpec
from mlxspec._decode.loop import Decoder
from mlxspec._decode.policy import Policy
from mlxspec._decode.prompt import Prompt
from mlxspec._decode.reply import Reply
from mlxspec._decode.request import Request
from mlxspec._decode.round import Round
from mlxspec._decode.sequence import Sequence
from mlxspec._decode.vocabulary import Spelling, common_prefix_length
from mlxspec._drafters import lookup
from mlxspec._drafters.block import config as block_config
from mlxspec._drafters.block.drafter import BLOCK_FORMATS
from mlxspec._drafters.block.network import BlockHead
from mlxspec._drafters.heads import quantize
from mlxspec._drafters.loading import head_method
from mlxspec._drafters.mtp.drafter import MTP
from mlxspec._drafters.mtp.network import FAMILIES, MTPHead
from mlxspec._model.capabilities import Capabilities
from mlxspec._model.model import Block, Model, Output
from mlxspec._model.probe import Verdict
from mlxspec._options import Options
from mlxspec._resolve import catalogue
from mlxspec._views import view

MODEL = "Qwen/Qwen3.8-27B"
# These are the sizes of z-lab/Qwen3.8-27B-DFlash2.
DFLASH2 = json.loads(Path(__file__).with_name("qwen-27b-dflash2.json").read_text())
SAMPLING: dict[str, Any] = {"temp": 0.7, "top_k": 20, "top_p": 0.95}
CONTEXT = 2000
LONGEST_REPLY = 4000
ACCEPTANCE = 0.75  # This is the chance that a head's draft token is accepted, if those before it were.
RARE_SHARE = 0.01  # This share of the text lies outside the trimmed draft vocabulary.
EDIT_EVERY = 12  # A reply that copies its prompt changes one token in this many.
WARM_UP_ROUNDS = 3
COUNTED_ROUNDS = 3
TIMED_ROUNDS = 100  # The first round of each shape traces its rollback, so a median needs many.
PLAIN = "mlx-lm, plain step"


@dataclass(frozen=True)
class Case:
    head: str
    depth: int | None = None  # Without a fixed depth, the controller decides, and has lookup too.
    max_depth: int | None = None
    watched: bool = False  # The host then reads each confidence, as it does when the controller may stop a chain.
    copies_prompt: bool = False  # The rounds that are measured are then the lookup's.


CASES = {
    "MTP, depth 3": Case("mtp", depth=3),
    "MTP, depth 3, watched": Case("mtp", depth=3, watched=True),
    "MTP, controller up to 3": Case("mtp", max_depth=3),
    "MTP, controller": Case("mtp"),
    "DFlash 2, depth 7": Case("dflash2", depth=7),
    "DFlash 2, controller": Case("dflash2"),
    "Lookup, controller": Case("mtp", copies_prompt=True),
}


class Models:
    """The 27B and its heads, each built when it is first needed."""

    def __init__(self) -> None:
        self.config = catalogue.config(MODEL)
        self._pairs: dict[str, tuple[Model, DrafterSpec]] = {}

    def network(self) -> nn.Module:
        build, arguments = language_model.stock_classes(self.config)
        network = build(arguments.from_dict(self.config))
        network.set_dtype(mx.bfloat16)
        nn.quantize(network, 64, 4)
        return network

    def pair(self, name: str) -> tuple[Model, DrafterSpec]:
        """The head is readied as `load` does it, so its draft vocabulary is the default one."""
        if name not in self._pairs:
            verdict = Verdict(Capabilities())
            target = Model(view(self.network()), self.config, HollowBackend(), verdict, owns_weights=True)
            head: nn.Module
            if name == "mtp":
                head = MTPHead(FAMILIES[self.config["model_type"]], self.config)
            else:
                head = BlockHead(block_config.read(name, DFLASH2, [], name))
            head.set_dtype(mx.bfloat16)
            quantize.quantize(head, 4)
            kind = next(kind for kind in (MTP, *BLOCK_FORMATS) if kind.name == name)
            special = list(range(248_044, 248_077))
            self._pairs[name] = target, head_method(kind, head, target, None, special)
        return self._pairs[name]

    @cached_property
    def tokenizer(self) -> Any:
        """Turning tokens into text is part of a round's host time."""
        words = {f"w{token}": token for token in range(DFLASH2["vocab_size"])}
        return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel(words, "w0")))


@dataclass
class Tally:
    """One case's figures. A period runs from one round's read to the next one's."""

    counts: list[dict[str, float]] = field(default_factory=list)
    draft_tokens: list[int] = field(default_factory=list)
    host_seconds: list[float] = field(default_factory=list)
    idle_seconds: list[float] = field(default_factory=list)


def _count(device: Device, backend: HollowBackend, buffers: list[mx.array], matmuls: int) -> dict[str, float]:
    matrices = backend.matrices + backend.gathered
    graph = Graph(device.outputs, [matrix for matrix, _ in matrices] + buffers)
    waits = device.waits()
    # A sort that was not seen being built, as in a compiled function, is taken to be of the whole vocabulary.
    all_seen = graph.count(THEIR_PRIMITIVES) <= len(device.sorted_lengths)
    return {
        "Primitives": len(graph.kinds),
        "Matmuls in the target's pass": matmuls,
        "Weights read, GB": sum(nbytes * graph.times_read(matrix) for matrix, nbytes in matrices) / 1e9,
        "Longest sort or scan": max(device.sorted_lengths, default=0) if all_seen else DFLASH2["vocab_size"],
        "Host waits": device.reads,
        "Cache copies": sum(graph.copies(buffer, waits) for buffer in buffers),
    }


def _stock_steps(built: Models, device: Device, counted: int, timed: int) -> Tally:
    """Run the step of mlx-lm's `generate_step`. It builds a step while the last one runs, so it is never idle."""
    network = built.network()
    backend = HollowBackend()
    backend.load(network)
    cache = make_prompt_cache(network)
    network(mx.zeros((1, CONTEXT), mx.int32), cache=cache)
    sampler = make_sampler(**SAMPLING)
    mx.random.seed(0)  # The random state is otherwise a lazy chain through every layer's initial weights.
    tally = Tally(draft_tokens=[0], idle_seconds=[0.0])
    for step in range(counted + timed):
        buffers = cut_graphs(cache)
        device.start_period()
        logits = network(mx.array([[0]]), cache=cache)[:, -1, :]
        logprobs = logits - mx.logsumexp(logits, keepdims=True)
        mx.eval(sampler(logprobs), logprobs)
        tally.host_seconds.append(device.host_seconds)
        if step < counted:
            tally.counts.append(_count(device, backend, buffers, device.matmuls))
    return tally


def _script(case: Case, chance: random.Random) -> list[int]:
    """Return the prompt and the reply."""

    def token() -> int:
        return chance.randrange(100_000, 240_000) if chance.random() < RARE_SHARE else chance.randrange(60_000)

    text = [token() for _ in range(CONTEXT)]
    for index in range(LONGEST_REPLY):
        is_copied = case.copies_prompt and index % EDIT_EVERY
        text.append(text[index] if is_copied else token())
    return text


class Run:
    """One scripted reply. It answers the loop's host reads, and takes the figures at each round's read."""

    def __init__(self, case: Case, built: Models, device: Device, counted: int) -> None:
        self.device = device
        self.counted = counted
        self.chance = random.Random(0)
        self.text = _script(case, self.chance)
        self.tally = Tally()
        self.rounds = 0  # These are the rounds of the kind that is measured.
        self.buffers: list[mx.array] = []
        self.matmuls = 0  # The last verify pass had this many.

        self.target, head = built.pair(case.head)
        self.measured = "ngram" if case.copies_prompt else head.name
        stop_rule = (lambda confidences: (True, True)) if case.watched else None
        policy = Policy(head, Budget(case.depth or 0, stop_rule=stop_rule))
        methods = [head]
        if case.depth is None:
            # Its clock is the device's alone. That makes the run repeatable, and makes host reads look free.
            calibration = Calibration(Setup(head.relative_cost, head.one_pass, tiles.TILE_ROWS))
            policy = Controller(calibration, case.max_depth, clock=lambda: device.busy_seconds)
            methods.append(lookup.ngram(lookup.Replies()))
        self.decoder = Decoder(policy)

        prompt = self.text[:CONTEXT]
        self.sequence = Sequence(self.target, methods)
        self.sequence.prefill(prompt, CONTEXT)
        detokenizer = Detokenizer(Spelling(built.tokenizer), self.target.vocab_size)
        reply = Reply(detokenizer, Transcript(OutputParser(None)), set(), LONGEST_REPLY)
        self.request = Request(Prompt(prompt), Options(**SAMPLING), reply)
        self.request.begin_prefill(self.sequence)
        self.request.begin_decoding()

    def verify(self, blocks: list[Block]) -> list[Output]:
        before = self.device.matmuls
        outputs = Model.verify(self.target, blocks)
        self.matmuls = self.device.matmuls - before
        return outputs

    def read_confidences(self, confidences: mx.array) -> list[float]:
        self.device.wait(confidences)
        return [self.chance.uniform(2 * ACCEPTANCE - 1, 1) for _ in range(confidences.size)]

    def read_draft_tokens(self, draft: Draft) -> list[int]:
        self.device.wait(draft.tokens)
        return self.text[len(self.sequence.tokens) :][: draft.num_draft_tokens]

    def read_round(self, verified: Round) -> tuple[list[int], list[int]]:
        self.device.wait(verified.outcome)
        if verified.plan.method and verified.plan.method.name == self.measured:
            self._take_figures(verified)
        self.buffers = cut_graphs(self.sequence, self.request.sampler, verified)

        coming = self.text[len(self.sequence.tokens) :][: verified.num_draft_tokens + 1]
        if verified.plan.found:
            accepted = common_prefix_length(verified.plan.found.tokens, coming)
        else:
            accepted = 0
            while accepted < verified.num_draft_tokens and self.chance.random() < ACCEPTANCE:
                accepted += 1
        self.device.start_period()
        return coming[: accepted + 1], list(range(accepted + 1))

    def _take_figures(self, verified: Round) -> None:
        self.rounds += 1
        if self.rounds > WARM_UP_ROUNDS + self.counted:
            self.tally.host_seconds.append(self.device.host_seconds)
            self.tally.idle_seconds.append(self.device.idle_seconds)
            self.tally.draft_tokens.append(verified.num_draft_tokens)
        elif self.rounds > WARM_UP_ROUNDS:
            self.tally.counts.append(_count(self.device, self.target.backend, self.buffers, self.matmuls))

    @contextmanager
    def attached(self) -> Iterator[None]:
        with (
            mock.patch.object(self.target, "verify", self.verify),
            mock.patch.object(Round, "read", lambda verified: self.read_round(verified)),
            mock.patch.object(continuation, "read_draft_tokens", self.read_draft_tokens),
            mock.patch.object(unroll, "read_confidences", self.read_confidences),
            mock.patch.object(lattice, "read_confidences", self.read_confidences),
        ):
            yield


def _our_rounds(case: Case, built: Models, device: Device, counted: int, timed: int) -> Tally:
    run = Run(case, built, device, counted)
    with run.attached():
        while run.rounds < WARM_UP_ROUNDS + counted + timed:
            if run.request.reply.finish_reason:
                raise RuntimeError(f"The controller made only {run.rounds} rounds with {run.measured}.")
            run.decoder.step([run.request])
    return run.tally


def _greatest(tally: Tally) -> dict[str, float]:
    return {name: max(counts[name] for counts in tally.counts) for name in tally.counts[0]}


def measure(cases: dict[str, Case], counted: int, timed: int) -> dict[str, dict[str, float]]:
    """Each count is the greatest in `counted` rounds. Each time is of `timed` further rounds."""
    built = Models()
    device = Device()
    with device.attached():
        tallies = {PLAIN: _stock_steps(built, device, 2, timed)}
        tallies |= {name: _our_rounds(case, built, device, counted, timed) for name, case in cases.items()}

    table = {}
    plain_bytes = _greatest(tallies[PLAIN])["Weights read, GB"]
    for name, tally in tallies.items():
        table[name] = _greatest(tally)
        table[name]["Bytes against the plain step"] = table[name]["Weights read, GB"] / plain_bytes
        if timed:
            table[name] |= {
                "Draft tokens, mean": statistics.mean(tally.draft_tokens),
                "Python, median ms": 1e3 * statistics.median(tally.host_seconds),
                "With nothing queued, median ms": 1e3 * statistics.median(tally.idle_seconds),
                "With nothing queued, mean ms": 1e3 * statistics.mean(tally.idle_seconds),
            }
    return table


def main() -> None:
    table = measure(CASES, COUNTED_ROUNDS, TIMED_ROUNDS)
    print(f"| | {' | '.join(table)} |")
    print("|---" * (1 + len(table)) + "|")
    for figure in table[PLAIN]:
        digits = 3 if figure.startswith("Bytes") else 2
        print(f"| {figure} | " + " | ".join(f"{round(row[figure], digits):,g}" for row in table.values()) + " |")


if __name__ == "__main__":
    main()
