"""`mlxspec train`: the target answers prompts, and a head learns from what it computed on the way."""
