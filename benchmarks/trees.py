"""The time of a round with a tree, against a chain of as many rows. See docs/benchmarks.md."""

import argparse
import time
from collections import defaultdict
from statistics import mean

import mlx.core as mx
from compare import table

from mlxspec import _machine
from mlxspec._api import load_core
from mlxspec._decode.draft import Budget
from mlxspec._decode.loop import Decoder
from mlxspec._decode.policy import Policy
from mlxspec._tools.bench import suite

# A chain of as many rows takes more draft steps than a tree, so each tree is also timed without its drafting.
BUDGETS = {"tree of 4": Budget(2, 4), "chain of 4": Budget(4), "tree of 6": Budget(3, 6), "chain of 6": Budget(6)}


class TimedDecoder(Decoder):
    drafting_seconds = 0.0

    def propose(self, requests: list, plans: list) -> list:
        started = time.perf_counter()
        drafts = super().propose(requests, plans)
        mx.eval([draft.tokens for draft in drafts])
        self.drafting_seconds = time.perf_counter() - started
        return drafts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--draft-model", required=True)
    args = parser.parse_args()
    core = load_core(args.model, draft_model=args.draft_model)
    method = core.methods[0]
    options = core.defaults.updated({"method": method.name, "max_tokens": 96})
    policy = Policy(method, Budget(1))
    decoder = TimedDecoder(policy)
    rounds = defaultdict(list)
    for task in suite.tasks(core, suite.read(None, []), [0]):
        request = core.request(core.encode(task.tokens, options), options)
        request.begin_prefill(core.sequences(options)())
        request.sequence.prefill(task.tokens, len(task.tokens))
        request.begin_decoding()
        decoder.step([request])
        while not request.reply.finish_reason:
            # The budgets take turns within each reply, so that all meet the same text and the same noise.
            name = min(BUDGETS, key=lambda name: len(rounds[name]))
            policy.budget = BUDGETS[name]
            before = len(request.reply.tokens)
            started = time.perf_counter()
            decoder.step([request])
            mx.eval(request.sequence.cache.arrays())  # A tree's commit would otherwise count in the next round.
            seconds = time.perf_counter() - started
            rounds[name].append((seconds, seconds - decoder.drafting_seconds, len(request.reply.tokens) - before))
    means = {name: [mean(column) for column in zip(*own, strict=True)] for name, own in rounds.items()}
    rows = []
    for name in BUDGETS:
        whole, verifying, tokens = means[name]
        chain = means[name.replace("tree", "chain")]
        rows.append(
            [name, f"{whole * 1e3:.1f}", *(f"{x:.2f}" for x in (whole / chain[0], verifying / chain[1], tokens))]
        )
    print(f"{_machine.chip()}, {len(rounds[name])} rounds of each\n")
    table(["Draft", "Round, ms", "Against the chain", "Verify and commit, against the chain", "Tokens"], *rows)


if __name__ == "__main__":
    main()
