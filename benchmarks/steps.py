"""The bytes and the time of a plain step of one conversion, against another's. The two take turns, step by step."""

import argparse
import time
from statistics import median, quantiles

import mlx.core as mx

from mlxspec._api import load_core
from mlxspec._model.model import Model
from mlxspec._model.parts import output_layer, weight_bytes

WARM_UP = 8


def step_bytes(target: Model) -> int:
    """A step reads every weight, but only one row of an embedding that is not also the output matrix."""
    is_tied = output_layer(target.network) is target.embedding
    return weight_bytes(target.network) - (0 if is_tied else weight_bytes(target.embedding))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--baseline", required=True)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    targets = [load_core(name, method="none").target for name in (args.model, args.baseline)]
    caches = [target.make_cache() for target in targets]
    ratios = []
    for step in range(WARM_UP + args.steps):
        seconds = [0.0, 0.0]
        for side in (step % 2, 1 - step % 2):
            started = time.perf_counter()
            mx.eval(targets[side].forward(mx.array([100 + step]), caches[side]).logits)
            seconds[side] = time.perf_counter() - started
        ratios.append(seconds[0] / seconds[1])
    ours, theirs = map(step_bytes, targets)
    low, _, high = quantiles(ratios[WARM_UP:], n=4)
    print(f"A step reads {ours:,} bytes, against {theirs:,}.")
    print(f"It takes {median(ratios[WARM_UP:]):.3f} times as long, with quartiles of {low:.3f} and {high:.3f}.")


if __name__ == "__main__":
    main()
