"""How long work reports to whoever shows it."""

from collections.abc import Callable

Progress = Callable[[int, int], None]  # what is done, and the total
