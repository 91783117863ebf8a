"""Resolves the name of an embedding model: a short name, a Hub id or a folder."""

from contextlib import suppress

from .._checkpoint import layout
from .._embedding.stored import StoredEmbedder, require_supported
from .._errors import MlxspecError
from . import catalogue, hub, hub_cache, inventory
from .route import Ask, Route
from .supply import find


def means_embedder(name: str) -> bool:
    if catalogue.by_short_name(name):
        return False
    return catalogue.embedding_model(name) != name or inventory.is_embedder(find(name).folder)


def resolve_embedder(name: str, ask: Ask | None = None) -> StoredEmbedder:
    supply = find(catalogue.embedding_model(name))
    require_supported(supply.config, supply.name)
    if ask and not ask(Route(f"{supply.name}, an embedding model", supply.steps)):
        raise MlxspecError("No weights were downloaded. Answer y, or pass --yes.")
    folder = supply.get()
    if not hub_cache.is_local(name) and not all(any(folder.glob(file)) for file in (layout.MODULES, layout.POOLING)):
        # transformers leaves a model in the cache without these. If they cannot be had, opening it says so.
        with suppress(MlxspecError):
            listing = hub.listing(f"{hub_cache.split(supply.name)[0]}@{folder.name}")
            listing.download(listing.small_files())
    return StoredEmbedder(supply.name, folder)
