"""Embedding models, on mlx-vlm's encoders. It is imported only when one is loaded."""
