"""Grammars: building them from schemas and tools, and holding a reply to them."""
