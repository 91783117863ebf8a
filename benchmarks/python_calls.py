"""What Python's calls cost, as a share of the speed of the same reply decoded on the caller's own thread.

An engine decodes on a thread of its own, and hands each chunk to its caller. That shows most on a small model.
"""

import argparse
import asyncio
import statistics
import time
from collections.abc import Callable
from typing import Any

import mlxspec
from mlxspec._engine.conversation import generate

PROMPT = "Write a long story about a lighthouse."


async def read_all(engine: mlxspec.Engine, options: dict[str, Any]) -> None:
    async for _ in engine.astream(PROMPT, **options):
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()
    engine = mlxspec.load(args.model)
    options: dict[str, Any] = {"max_tokens": args.tokens, "method": "none"}
    ways: dict[str, Callable[[], object]] = {
        "own thread": lambda: generate(engine._core, PROMPT, **options),
        "generate": lambda: engine.generate(PROMPT, **options),
        "stream": lambda: list(engine.stream(PROMPT, **options)),
        "astream": lambda: asyncio.run(read_all(engine, options)),
    }
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(1 + args.repeats):  # The first is a warm-up.
        for name, way in ways.items():
            engine.clear_cache()
            started = time.perf_counter()
            way()
            seconds[name].append(time.perf_counter() - started)
    for name in list(ways)[1:]:
        ratios = [base / own for base, own in zip(seconds["own thread"][1:], seconds[name][1:], strict=True)]
        print(f"{name}: {statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})")


if __name__ == "__main__":
    main()
