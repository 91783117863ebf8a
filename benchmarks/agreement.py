"""How often a drafter is right, untuned and tuned. It counts and needs no clock. See docs/benchmarks.md.

The target's greedy replies are written once. Each drafter then drafts along them as it does in the engine.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import mlx.core as mx
import numpy as np
from compare import table

from mlxspec._api import load_core
from mlxspec._config import LoadConfig
from mlxspec._decode.draft import Budget, DrafterSpec
from mlxspec._decode.sampling import Sampler
from mlxspec._decode.vocabulary import common_prefix_length
from mlxspec._engine.conversation import generate
from mlxspec._engine.core import EngineCore
from mlxspec._engine.opening import with_drafter
from mlxspec._resolve.route import resolve_drafter
from mlxspec._tools.bench import suite


def accepted_along(core: EngineCore, methods: list[DrafterSpec], prompt: list[int], reply: list[int], depth: int):
    """Returns [methods, positions]: how many tokens are right in the draft from each position of the reply."""
    tokens = [*prompt, reply[0]]
    cache = core.target.make_cache()
    drafters = [method.start(tokens, cache) for method in methods]
    sampler = Sampler(core.defaults, core.target.vocab_size, tokens)
    # Only an assistant reads the target's cache. For any other drafter, one pass gives all the states.
    is_stepped = any(method.name == "assistant" for method in methods)
    whole = {} if is_stepped else core.target.forward(mx.array([*prompt, *reply]), cache).hidden
    observed = 0
    accepted = []
    for position in range(1, len(reply)):
        new = slice(observed, len(tokens) - 1)
        observed = new.stop
        hidden = {tap: states[:, new] for tap, states in whole.items()}
        if is_stepped:
            hidden = core.target.forward(mx.array(tokens[new]), cache).hidden
        drafts = []
        for drafter in drafters:
            drafter.observe(hidden)
            drafts.append(drafter.propose(Budget(depth), sampler).tokens.tolist()[1:])
        accepted.append([common_prefix_length(draft, reply[position:]) for draft in drafts])
        tokens.append(reply[position])
    return np.array(accepted, int).reshape(-1, len(methods)).T


def rounds(accepted: np.ndarray) -> int:
    """Each round takes its accepted tokens and one more."""
    count = position = 0
    while position < len(accepted):
        position += 1 + accepted[position]
        count += 1
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--draft-model", required=True, nargs="+", help="The first is also measured untuned.")
    parser.add_argument("--prompts", type=Path, help="By default, the benchmark's.")
    parser.add_argument("--max-tokens", type=int, default=160)
    parser.add_argument("--depth", type=int, default=3)
    args = parser.parse_args()
    core = load_core(args.model, method="none", temp=0)
    arms = {"untuned": (args.draft_model[0], True)} | {Path(name).name: (name, False) for name in args.draft_model}
    methods = []
    for name, untuned in arms.values():
        config = LoadConfig(untuned=untuned)
        methods.append(with_drafter(core, resolve_drafter(name, config), config).methods[0])

    writer = core.variant(methods[:1], method="auto", num_draft_tokens=2, max_tokens=args.max_tokens)
    by_category = defaultdict(list)
    for task in suite.tasks(core, suite.read(args.prompts, []), [0]):
        reply = generate(writer, task.tokens).tokens
        by_category[task.category].append(accepted_along(core, methods, task.tokens, reply, args.depth))
    by_category["all"] = [each for own in by_category.values() for each in own]

    rows = []
    for category, replies in by_category.items():
        accepted = np.concatenate(replies, axis=1)
        tokens = accepted.shape[1]
        per_round = [tokens / sum(rounds(reply[arm]) for reply in replies) for arm in range(len(arms))]
        for arm, name in enumerate(arms):
            figures = [
                f"{(accepted[arm] > 0).mean():.3f}",
                f"{per_round[arm]:.2f}",
                f"{per_round[arm] / per_round[0]:.3f}",
            ]
            rows.append([category, name, str(tokens), *figures])
    table(["Prompts", "Drafter", "Tokens", "First choice agrees", "Tokens a round", "Against untuned"], *rows)


if __name__ == "__main__":
    main()
