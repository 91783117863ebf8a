"""Qwen3.6's two shapes at 4 bits, with random weights, on the CPU kernels. It prints Markdown tables.

It times plain steps, depth-3 MTP rounds and the memory's bandwidth in turns. The checkpoint is written to --folder
once. Its head is never right, so each round also pays for a rollback. See docs/benchmarks.md.
"""

import argparse
import json
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from compare import bandwidth, table
from mlx.utils import tree_flatten
from mlx_lm.utils import quantize_model
from tokenizers import Tokenizer, models

import mlxspec
from mlxspec import _machine
from mlxspec._checkpoint import language_model
from mlxspec._drafters.heads import quantize
from mlxspec._drafters.mtp import files as mtp_files
from mlxspec._drafters.mtp.network import FAMILIES, MTPHead
from mlxspec._drafters.vocabulary import RULES
from mlxspec._engine.conversation import Conversation
from mlxspec._model.parts import weight_bytes
from mlxspec._resolve import catalogue

SHAPES = {"27B": "Qwen/Qwen3.6-27B", "35B-A3B": "Qwen/Qwen3.6-35B-A3B"}
DEPTH = 3
DRAFT_VOCABULARY = RULES[0].size
WARM_UP_ROUNDS = 2
# With a smaller embedding, a deep random network magnifies rounding so much that the probe may take it for a fault.
EMBEDDING_SIZE = 8


def build(shape: str, layers: int | None) -> tuple[nn.Module, dict[str, Any]]:
    """Return the quantized network, whose weights are lazy and never computed, and its config."""
    config = catalogue.config(SHAPES[shape])
    if layers:
        config["text_config"]["num_hidden_layers"] = layers
    kind, arguments = language_model.stock_classes(config)
    network = kind(arguments.from_dict(config))
    network.set_dtype(mx.bfloat16)
    with redirect_stdout(None):
        return quantize_model(network, config, group_size=64, bits=4)


def random_tensors(network: nn.Module, random: np.random.Generator) -> Iterator[dict[str, mx.array]]:
    """Yield each module's own tensors. A matrix has mean zero, and keeps the size of its input."""
    for path, module in network.named_modules():
        own = {name: x for name, x in module.items() if isinstance(x, mx.array)}
        if "scales" in own:
            words = random.bit_generator.random_raw(module.weight.size // 2).view(np.uint32)
            levels = 2**module.bits
            width = module.scales.shape[-1] * module.group_size
            scales = np.full(module.scales.shape, (12 / width) ** 0.5 / levels, np.float32)
            if path.endswith("lm_head"):  # As in real text, the tokens are then the ones that a draft step scores.
                scales[DRAFT_VOCABULARY:] /= 2
            if path.endswith("embed_tokens"):
                scales *= EMBEDDING_SIZE * width**0.5
            own["weight"] = mx.array(words.reshape(module.weight.shape))
            own["scales"] = mx.array(scales)
            own["biases"] = mx.array(scales * (1 - levels) / 2)
        if own:
            yield {f"{path}.{name}": x if x.dtype == mx.uint32 else x.astype(mx.bfloat16) for name, x in own.items()}


def write(folder: Path, network: nn.Module, config: dict[str, Any]) -> None:
    """The config comes last, so a folder that has one is whole."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    mx.random.seed(0)
    for number, tensors in enumerate(random_tensors(network, random)):
        mx.save_safetensors(str(folder / f"model-{number:05}.safetensors"), tensors, {"format": "mlx"})

    head = MTPHead(FAMILIES[config["model_type"]], config)
    quantize.quantize(head, 4)
    tensors = {name: x for own in random_tensors(head, random) for name, x in own.items()}
    mtp_files.save(folder / mtp_files.SIDE_FILE, tensors, mtp_files.describe(tensors, network.model.norm.weight))

    words = {f"w{token}": token for token in range(config["text_config"]["vocab_size"])}
    Tokenizer(models.WordLevel(words, "w0")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    (folder / "config.json").write_text(json.dumps(config))


def step_bytes(engine: mlxspec.Engine, network: nn.Module, context: int) -> float:
    """What a plain step must read: the caches once, and all weights but the embedding and the idle experts."""
    target = engine._core.target
    text = target.config["text_config"]
    experts = sum(x.nbytes for name, x in tree_flatten(network.parameters()) if "switch_mlp" in name)
    idle_share = 1 - text["num_experts_per_tok"] / text["num_experts"] if experts else 0
    caches = target.cache_size()
    state = caches.state_bytes / 2  # The other half is kept for a rollback.
    unread = weight_bytes(network.model.embed_tokens) + idle_share * experts
    return target.weight_bytes - unread + state + context * caches.token_bytes


@dataclass
class Run:
    tokens: list[int]
    seconds: float  # This is the median round.
    kernel_share: float  # Our kernels ran for this share of the time.


def run(engine: mlxspec.Engine, prompt: list[int], rounds: int, **options: Any) -> Run:
    busy = engine._core.target.backend.native.busy_seconds
    tokens = []
    ends = []
    with closing(Conversation(engine._core, max_tokens=1000 * rounds, **options).stream(prompt)) as chunks:
        for chunk in chunks:
            tokens.append(chunk.token)
            if not chunk.from_draft:
                ends.append((time.perf_counter(), busy()))
            if len(ends) == WARM_UP_ROUNDS + rounds:
                break
    seconds, in_kernels = np.diff(ends[WARM_UP_ROUNDS - 1 :], axis=0).T
    return Run(tokens, float(np.median(seconds)), in_kernels.sum() / seconds.sum())


def spread(values: list[float], form: str) -> str:
    return f"{median(values):{form}} ({min(values):{form}}-{max(values):{form}})"


def report(engine: mlxspec.Engine, network: nn.Module, args: argparse.Namespace, probe: Path) -> None:
    plain, drafted, speeds = [], [], []
    for turn in range(args.turns):
        prompt = np.random.default_rng(turn).integers(DRAFT_VOCABULARY, size=args.prompt_tokens).tolist()
        speeds.append(bandwidth(probe))
        plain.append(run(engine, prompt, args.rounds, method="none"))
        drafted.append(run(engine, prompt, args.rounds, method="mtp", num_draft_tokens=DEPTH))
        if drafted[-1].tokens[: len(plain[-1].tokens)] != plain[-1].tokens:
            raise SystemExit("The drafted reply differs from the plain one.")

    gigabytes = step_bytes(engine, network, args.prompt_tokens + args.rounds // 2) / 1e9
    shares = [gigabytes / step.seconds / speed for step, speed in zip(plain, speeds, strict=True)]
    costs = [round_.seconds / step.seconds for round_, step in zip(drafted, plain, strict=True)]
    peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    table(
        ["Measure", "Median (range)"],
        [f"A depth-{DEPTH} MTP round, in plain steps", spread(costs, ".2f")],
        ["A plain step reads, GB", f"{gigabytes:.2f}"],
        ["Memory gives, GB/s", spread(speeds, ".1f")],
        ["Plain decoding's share of that", spread(shares, ".0%")],
        ["Weights, GB", f"{engine._core.weight_bytes / 1e9:.2f}"],
        ["Peak resident, GB", f"{peak / 1e9:.2f}"],
    )
    rows = []
    for name, runs in (("Plain step", plain), ("MTP round", drafted)):
        milliseconds = 1e3 * median(each.seconds for each in runs)
        share = median(each.kernel_share for each in runs)
        rows.append([name, *(f"{milliseconds * part:.1f}" for part in (1, share, 1 - share))])
    table(["Milliseconds", "All", "In our kernels", "The rest"], *rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--folder", type=Path, required=True, help="where the checkpoints are kept")
    parser.add_argument("--layers", type=int, help="a multiple of 4; all of them by default")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=5, help="the steps or rounds that are timed in a turn")
    parser.add_argument("--prompt-tokens", type=int, default=8)
    parser.add_argument("--stop-after", choices=["write", "load"], help="the first load also probes the model")
    args = parser.parse_args()

    network, config = build(args.shape, args.layers)
    layers = len(network.layers)
    folder = args.folder / f"{args.shape}-{layers}"
    if not (folder / "config.json").exists():
        write(folder, network, config)
        mx.clear_cache()
    if args.stop_after == "write":
        return
    started = time.perf_counter()
    engine = mlxspec.load(folder, method="mtp")
    loading = time.perf_counter() - started
    print(f"{SHAPES[args.shape]} with {layers} layers, loaded in {loading:.0f} s. {_machine.chip()}\n")
    if args.stop_after == "load":
        return
    with tempfile.TemporaryDirectory() as scratch:
        probe = Path(scratch, "bandwidth")
        source = Path(__file__).with_name("bandwidth.cpp")
        subprocess.run(["g++", "-std=c++20", "-O2", "-pthread", source, "-o", probe], check=True)
        report(engine, network, args, probe)


if __name__ == "__main__":
    main()
