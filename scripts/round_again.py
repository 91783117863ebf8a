"""Fits a 4-bit draft model to its original, as a start for tuning. See models/SmolLM2-135M-Instruct-tuned/README.md.

A small model loses much to rounding, and learning wins that back only slowly. So each matrix is first
fitted to the 16-bit original's outputs. Some weights move one step, as in GPTQ (Frantar et al., 2022), but only where
that is worth its bits on disk. Then the groups' gains and shifts are solved for by least squares.
"""

import argparse
from collections import defaultdict
from functools import partial
from itertools import islice
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlxspec._checkpoint.language_model import open_folder
from mlxspec._config import LoadConfig
from mlxspec._drafters import difference
from mlxspec._drafters.loading import open_drafter
from mlxspec._engine.opening import open_core
from mlxspec._resolve.route import resolve, resolve_drafter
from mlxspec._tools.train import answers, data
from mlxspec._tools.train.pieces import complete
from mlxspec._tools.train.tuner import BATCH_ROWS, Tuner
from mlxspec._views import wrap

BITS = 4
GROUP = 64
TOP = 2**BITS - 1
NIBBLES = np.arange(0, 32, BITS, dtype=np.uint32)
MOVE_COST = 1e-9  # A weight moves if that is expected to lower the loss by this much. It decides the file's size.
COLUMNS_AT_ONCE = 32
# These matrices have the input of another, whose gradient weighs the positions.
SAME_INPUT = {"q_proj": "v_proj", "k_proj": "v_proj", "gate_proj": "up_proj"}
OUTPUT_INPUT = "model.norm"  # The output matrix reads what this gives.


def floats(x: mx.array) -> np.ndarray:
    return np.array(x.astype(mx.float32))


class Sensitivities:
    """An error e in row i of a matrix is taken to add rows[i] * e H e / 2 to the loss, where H is its `moments`."""

    def __init__(self, tuner: Tuner, groups: list[list[answers.Example]]) -> None:
        self._seen: dict[str, tuple[mx.array, mx.array]] = {}
        self._moments: dict[str, np.ndarray] = defaultdict(float)
        self._rows: dict[str, np.ndarray] = defaultdict(float)
        self._doubts = np.zeros(tuner.student.target.vocab_size)
        for path, layer in tuner.student.network.named_modules():
            if path.endswith("_proj") or path == OUTPUT_INPUT:
                wrap(layer, partial(self._note, path))
        for group in groups:
            complete(tuner.step(group, 0))
            tuner.go_on_from({})
            self._add(group, 1 / len(groups))

    def _note(self, path: str, call, x: mx.array) -> mx.array:
        def note(output: mx.array, gradient: mx.array, _: mx.array) -> mx.array:
            self._seen[path] = output if path == OUTPUT_INPUT else x, gradient
            return gradient

        identity = mx.custom_function(lambda y: y)
        identity.vjp(note)
        return identity(call(x))

    def _add(self, group: list[answers.Example], share: float) -> None:
        tokens = sum(len(example.choices) for example in group)
        while self._seen:
            path, pair = self._seen.popitem()
            x, gradient = (floats(each.flatten(0, 1)) for each in pair)
            self._rows[path] += share * tokens * np.square(gradient).sum(0)
            if path.rpartition(".")[2] not in SAME_INPUT:
                # A position counts by its gradient. The first has huge inputs, which hardly matter.
                weights = np.linalg.norm(gradient, axis=1)
                weights = np.sign(weights) if path == OUTPUT_INPUT else weights
                x = (x * np.sqrt(weights / weights.sum())[:, None])[weights > 0]
                self._moments[path] += share * (x.T @ x)
        for example in group:
            chances = np.exp(example.logits.astype(np.float32))
            chances /= chances.sum(-1, keepdims=True)
            np.add.at(self._doubts, example.choices, share / tokens * chances * (1 - chances))
        mx.clear_cache()

    def of(self, path: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the moments and the rows' weights. Both are smoothed, since they come from few tokens."""
        stem, _, name = path.rpartition(".")
        is_output = path not in self._rows
        moments = self._moments[OUTPUT_INPUT if is_output else f"{stem}.{SAME_INPUT.get(name, name)}"]
        diagonal = np.diag(moments)
        if is_output:  # It is also the embedding, whose errors count in every direction.
            return moments + np.diag(np.full_like(diagonal, 0.1 * np.median(diagonal))), self._doubts + 2e-6
        rows = self._rows[path]
        return 0.92 * moments + np.diag(0.08 * diagonal + 1e-3 * np.median(diagonal)), 0.8 * rows + 0.2 * rows.mean()


def moved(original, codes, scales, biases, moments, rows) -> np.ndarray:
    """Rounds a column at a time, the weightiest first, and lets the later ones make up for its error."""
    order = np.argsort(-np.diag(moments))
    factor = np.linalg.cholesky(np.linalg.inv(moments[order][:, order].astype(np.float64))).T.astype(np.float32)
    wanted, codes, scales, biases = original.T[order], codes.T.copy(), scales.T.copy(), biases.T.copy()
    for first in range(0, len(order), COLUMNS_AT_ONCE):
        end = first + COLUMNS_AT_ONCE
        errors = np.empty_like(wanted[first:end])
        for place, column in enumerate(order[first:end], first):
            step = scales[column // GROUP]
            value = wanted[place] - factor[first:place, place] @ errors[: place - first]
            exact = (value - biases[column // GROUP]) / step
            nearer = np.clip(codes[column] + np.sign(exact - codes[column]), 0, TOP)
            unit = step / factor[place, place]
            saving = ((exact - codes[column]) ** 2 - (exact - nearer) ** 2) * unit**2 * rows / 2
            codes[column] = np.where(saving > MOVE_COST, nearer, codes[column])
            errors[place - first] = (exact - codes[column]) * unit
        wanted[end:] -= factor[first:end, end:].T @ errors
    return np.ascontiguousarray(codes.T)


def gains_and_shifts(original, codes, scales, biases, moments) -> tuple[np.ndarray, np.ndarray]:
    """Solves one small least-squares problem for each row."""
    height, groups = scales.shape
    weights = codes.reshape(height, groups, GROUP) * scales[..., None] + biases[..., None]
    blocks = moments.reshape(groups, GROUP, groups, GROUP)
    matrix = np.empty((height, 2 * groups, 2 * groups))
    for group in range(groups):
        pulled = (weights[:, group] @ blocks[group].reshape(GROUP, -1)).reshape(weights.shape)
        matrix[:, group] = np.concatenate([np.einsum("rgi,rgi->rg", pulled, weights), pulled.sum(-1)], axis=1)
    matrix[:, groups:, :groups] = matrix[:, :groups, groups:].swapaxes(1, 2)
    matrix[:, groups:, groups:] = blocks.sum((1, 3))
    pulled = ((original - weights.reshape(height, -1)) @ moments).reshape(weights.shape)
    goal = np.concatenate([np.einsum("rgi,rgi->rg", pulled, weights), pulled.sum(-1)], axis=1)
    gains, shifts = np.split(np.linalg.solve(matrix, goal[..., None])[..., 0].astype(np.float32), 2, axis=1)
    return gains, shifts / (np.abs(scales) * TOP / difference.RANGE_IN_UNITS)


def fitted(layer, original: np.ndarray, moments: np.ndarray, rows: np.ndarray) -> dict[str, mx.array]:
    assert (layer.bits, layer.group_size) == (BITS, GROUP)
    codes = (np.array(layer.weight)[..., None] >> NIBBLES & TOP).reshape(original.shape).astype(np.float32)
    scales, biases = floats(layer.scales), floats(layer.biases)
    codes = moved(original, codes, scales, biases, moments, rows.astype(np.float32))
    gains, shifts = gains_and_shifts(original, codes, scales, biases, moments)
    words = (codes.astype(np.uint32).reshape(*layer.weight.shape, -1) << NIBBLES).sum(-1, dtype=np.uint32)
    return {"weight": mx.array(words), "gains": mx.array(gains), "shifts": mx.array(shifts)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--draft-model", required=True, help="The 4-bit base, of Llama's form.")
    parser.add_argument("--original", required=True, help="The 16-bit model that the base was converted from.")
    parser.add_argument("--answers", required=True, type=Path, help="The .training folder of a run on the target.")
    parser.add_argument("--batches", type=int, default=30, help="The sensitivities are measured on this many.")
    parser.add_argument("--output", required=True, type=Path)
    args = parser.parse_args()
    config = LoadConfig(args.model, untuned=True)
    core = open_core(resolve(config.without_drafter()))
    opened = open_drafter(resolve_drafter(args.draft_model, config), core.source, config)
    originals = dict(open_folder(resolve_drafter(args.original, config).source, args.original).network.named_modules())
    tuner = Tuner(opened, core.target)
    batches = data.Data(sorted(args.answers.glob("answers-*.safetensors")), BATCH_ROWS).batches(0)
    sensitivities = Sensitivities(tuner, list(islice(batches, args.batches)))

    learned = {}
    for path, layer in tuner.base.named_modules():
        if "scales" in layer:
            own = fitted(layer, floats(originals[path].weight), *sensitivities.of(path))
            learned |= {f"{path}.{name}": x for name, x in own.items()}
    tuner.go_on_from(learned)
    tuner.write(args.output, args.draft_model, core.source, {})


if __name__ == "__main__":
    main()
