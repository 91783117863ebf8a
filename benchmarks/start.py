"""Processor time of the commands that should start quickly, as a share of what importing mlx-lm takes.

    python benchmarks/start.py

`list` reads the models that are on this disk. `rm` is given a name that is not, so nothing is removed.
"""

import resource
import statistics
import subprocess
import sys

ROUNDS = 7
COMMANDS = [["--help"], ["list"], ["rm", "nobody/nothing"], ["run", "--help"]]


def seconds(*arguments: str) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *arguments], stdin=subprocess.DEVNULL, capture_output=True, check=False)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    rounds = []
    for _ in range(ROUNDS):
        baseline = seconds("-c", "import mlx_lm")
        rounds.append([seconds("-m", "mlxspec", *command) / baseline for command in COMMANDS])
    for command, shares in zip(COMMANDS, zip(*rounds, strict=True), strict=True):
        print(f"{' '.join(command):<20}{statistics.median(shares):.2f} ({min(shares):.2f} to {max(shares):.2f})")


if __name__ == "__main__":
    main()
