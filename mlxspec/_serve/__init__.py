"""`mlxspec serve`: the OpenAI and Anthropic protocols, over one thread that does all MLX work."""
