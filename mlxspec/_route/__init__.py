"""From a name to a model and its drafter on disk: `run`, `list` and short names."""
