"""What an image costs: in decoding, in a second turn, beside mlx-vlm, and for those who give none.

Each comparison takes its arms in turn, and prints the median ratio with its range. mlx-vlm runs once, since its first
token takes minutes on a CPU.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

import mlxspec

QUESTION = "Describe this image."
# Each of these runs in a process of its own, and prints one figure for each line that it reads.
MLX_VLM = """
import sys, time, mlx_vlm
model, processor = mlx_vlm.load(sys.argv[1])
processor.image_processor.do_image_splitting = False
prompt = mlx_vlm.apply_chat_template(processor, model.config, sys.argv[3], num_images=1)
for _ in sys.stdin:
    started = time.perf_counter()
    first = next(mlx_vlm.stream_generate(model, processor, prompt, [sys.argv[2]], max_tokens=1))
    print(time.perf_counter() - started, flush=True)
    print(f"mlx-vlm's prompt has {first.prompt_tokens} tokens.", file=sys.stderr)
"""
TEXT_ONLY = """
import sys, mlxspec
engine = mlxspec.load(sys.argv[1], method="none", max_tokens=int(sys.argv[2]))
endless = dict.fromkeys(engine._core.tokenizer.eos_token_ids, -100)
for _ in sys.stdin:
    print(engine.generate("Write a long story about a lighthouse.", logit_bias=endless).generation_tps, flush=True)
"""


def drawn(number: int) -> Image.Image:
    """No two numbers give the same picture."""
    picture = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(picture).ellipse((100 + number, 100, 400, 400), fill="red")
    return picture


def asking(picture: Image.Image) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [{"type": "image", "image": picture}, {"type": "text", "text": QUESTION}]}]


def first_token_seconds(engine: mlxspec.Engine, messages: list[dict[str, Any]]) -> float:
    started = time.perf_counter()
    engine.generate(messages, max_tokens=1)
    return time.perf_counter() - started


def show(label: str, ratios: list[float]) -> None:
    print(f"{label}: {statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})", flush=True)


def interleaved(ours: Callable[[], float], base: Callable[[], float], repeats: int) -> list[float]:
    """The arms take turns to go first, after one run each to warm up."""
    ratios = []
    for repeat in range(1 + repeats):
        figures = {arm: arm() for arm in ((ours, base) if repeat % 2 else (base, ours))}
        ratios.append(figures[ours] / figures[base])
    return ratios[1:]


@contextmanager
def worker(code: str, *arguments: object, checkout: Path | None = None) -> Iterator[Callable[[], float]]:
    environment = os.environ | ({"PYTHONPATH": str(checkout)} if checkout else {})
    command = [sys.executable, "-P", "-c", code, *map(str, arguments)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as process:

        def figure() -> float:
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield figure


def decoding(engine: mlxspec.Engine, args: argparse.Namespace) -> None:
    """The text goes to an engine that has never had an image."""
    for_text = mlxspec.load(args.model, method="none")
    options = {"max_tokens": args.tokens, "logit_bias": dict.fromkeys(engine.tokenizer.eos_token_ids, -100)}
    messages = asking(drawn(0))
    length = engine.generate(messages, max_tokens=1).prompt_tokens
    text = engine.tokenizer.encode("The lighthouse stood on a rock. " * length)[:length]
    ratios = interleaved(
        lambda: engine.generate(messages, **options).generation_tps,
        lambda: for_text.generate(text, **options).generation_tps,
        args.repeats,
    )
    show(f"Speed after an image, over that after as many text tokens ({length})", ratios)


def second_turn(engine: mlxspec.Engine, args: argparse.Namespace) -> None:
    ratios = []
    for number in range(1, 1 + args.turns):
        messages = asking(drawn(number))
        first = first_token_seconds(engine, messages)
        messages += [{"role": "assistant", "content": "A red circle."}, {"role": "user", "content": "Is it large?"}]
        ratios.append(first / first_token_seconds(engine, messages))
    show("A first turn's wait for its first token, over a second turn's", ratios)


def beside_mlx_vlm(ours: float, args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        drawn(0).save(path := Path(folder, "picture.png"))
        with worker(MLX_VLM, args.model, path, QUESTION) as seconds:
            theirs = seconds()
    print(f"mlx-vlm's first token, over ours: {theirs / ours:.1f} ({theirs:.1f} s and {ours:.1f} s)", flush=True)


def text_only(args: argparse.Namespace) -> None:
    with ExitStack() as stack:
        checkouts = (Path(mlxspec.__file__).parents[1], args.earlier.resolve())
        workers = [worker(TEXT_ONLY, args.text_model, args.tokens, checkout=checkout) for checkout in checkouts]
        ours, earlier = map(stack.enter_context, workers)
        show(f"Speed on text alone, over that of {args.earlier}", interleaved(ours, earlier, args.repeats))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a model that sees")
    parser.add_argument("--earlier", type=Path, help="a checkout of an earlier mlxspec, to compare on text alone")
    parser.add_argument("--text-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model that both run")
    parser.add_argument("--no-mlx-vlm", action="store_true", help="leave out that comparison")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    engine = mlxspec.load(args.model, method="none")
    # This includes importing mlx-vlm and loading the tower, both of which mlx-vlm's own figure leaves out.
    cold = first_token_seconds(engine, asking(drawn(0)))
    decoding(engine, args)
    second_turn(engine, args)
    if args.earlier:
        text_only(args)
    if not args.no_mlx_vlm:
        beside_mlx_vlm(cold, args)


if __name__ == "__main__":
    main()
