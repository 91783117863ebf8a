"""Ridge regression from the normal equations, for the starting weights of a new head. Weights are [outputs, inputs]."""

import mlx.core as mx
import numpy as np

# The ridge grows with the rows, and with the inputs, since few rows determine many weights badly.
RIDGE_PER_ROW = 0.01
RIDGE_PER_INPUT = 0.2


class LeastSquares:
    def __init__(self, inputs: int, outputs: int) -> None:
        """The inputs should have a root mean square near 1."""
        self.gram = np.zeros((inputs, inputs))
        self.cross = np.zeros((inputs, outputs))
        self.rows = 0

    def add(self, inputs: mx.array, outputs: mx.array) -> None:
        x = np.array(inputs)
        self.gram += x.T @ x
        self.cross += x.T @ np.array(outputs)
        self.rows += len(x)

    def solve(self) -> np.ndarray:
        size = len(self.gram)
        ridge = RIDGE_PER_ROW * self.rows + RIDGE_PER_INPUT * size
        return np.linalg.solve(self.gram + ridge * np.eye(size), self.cross).T

    def rms(self, weight: np.ndarray) -> float:
        """Returns the root mean square of `weight`'s outputs, or 1 if there are none to measure."""
        return float(np.sqrt((weight @ self.gram * weight).sum() / max(self.rows * len(weight), 1))) or 1.0

    def factors(self, weight: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the two matrices, of this rank, whose product changes `weight`'s outputs the least."""
        _, directions = np.linalg.eigh(weight @ self.gram @ weight.T)
        outer = directions[:, ::-1][:, :rank]
        outer = np.pad(outer, [(0, 0), (0, rank - outer.shape[1])])
        return outer, outer.T @ weight

    def random_features(self, count: int) -> np.ndarray:
        """Returns random weights whose outputs have unit size, and leave out what all the inputs have in common."""
        size = len(self.gram)
        directions = np.random.default_rng(0).normal(size=(size, count))
        weight = np.linalg.solve(self.gram / max(self.rows, 1) + np.eye(size), directions).T
        return weight / self.rms(weight)
