"""What a model and its drafter need of a machine: memory, and time."""
