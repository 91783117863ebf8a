"""From an image's bytes to its embeddings. The packages of the extra `vision` are imported only for an image."""
