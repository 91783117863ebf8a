"""Resolves the name of an embedding model: a short name, a Hub id or a folder."""

from contextlib import suppress

from .._checkpoint import layout
from .._embedding.stored import StoredEmbedder, require_supported
from .._errors import MlxspecError
from . import catalogue, hub, hub_cache
from .supply import Supply, find

PIPELINE_FILES = ("modules.json", layout.POOLING)


def find_embedder(name: str) -> Supply:
    """No weights are downloaded yet."""
    supply = find(catalogue.embedding_model(name))
    require_supported(supply.config, supply.name)
    return supply


def resolve_embedder(name: str) -> StoredEmbedder:
    supply = find_embedder(name)
    folder = supply.get()
    if not hub_cache.is_local(name) and not all(any(folder.glob(pattern)) for pattern in PIPELINE_FILES):
        # transformers leaves a model in the cache without these. If they cannot be had, opening it says so.
        with suppress(MlxspecError):
            listing = hub.listing(f"{hub_cache.split(supply.name)[0]}@{folder.name}")
            listing.download(listing.small_files())
    return StoredEmbedder(supply.name, folder)
