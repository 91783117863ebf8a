"""`mlxspec rm`: what a name stands for on this disk, what must stay, and deleting the rest.

Only a repository's folder in the Hub's cache, and folders in mlxspec's own cache, are ever deleted.
"""

import difflib
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from .._drafters import trained
from .._errors import MlxspecError
from . import catalogue, drafters, hub_cache, inventory
from .inventory import CONVERTED, HUB_CACHE, LM_STUDIO, Copy, brief_name


@dataclass(frozen=True)
class Removable:
    name: str
    path: Path
    store: str


@dataclass(frozen=True)
class Removal:
    items: list[Removable]
    staying: list[str]  # Each is a sentence that says what stays, and why.


def _everything() -> list[Copy]:
    """A download that was broken off, or a damaged conversion, has no config here."""
    readable = {copy.name: copy for copy in inventory.copies()}
    found = []
    for name, store in inventory.names():
        folder = hub_cache.storage_of(name) if store == HUB_CACHE else Path(name)
        if os.path.lexists(folder):
            found.append(readable.get(name) or Copy(name, folder, store, {}))
    return found


def _place(copy: Copy) -> Path:
    return hub_cache.storage_of(copy.name) if copy.store == HUB_CACHE else copy.folder


def _meant_by(name: str, everything: list[Copy]) -> list[Copy]:
    """A short name means each known copy of its model, unless it has a width. It never means another owner's."""
    name = catalogue.embedding_model(name)
    if short := catalogue.by_short_name(name):
        namesakes = [copy for copy in everything if catalogue.by_name(copy.name) is short.entry]
        known = [copy for copy in namesakes if inventory.is_known(copy, short.entry)]
        if short.bits == short.entry.get("bits"):
            return known
        return [copy for copy in known if copy.config and inventory.bits_of(copy.config) == short.bits]
    if name and os.path.lexists(os.path.expanduser(name)):
        path = Path(os.path.abspath(os.path.expanduser(name)))
        if not (found := [copy for copy in everything if path in (copy.folder.absolute(), _place(copy))]):
            raise MlxspecError(f"{name} is yours, not something that mlxspec stored. Delete it yourself if you wish.")
        return found
    in_cache = [copy for copy in everything if copy.store == HUB_CACHE]
    return [copy for copy in in_cache if name in (copy.name, hub_cache.split(copy.name)[0])]


def _named(name: str, everything: list[Copy]) -> list[Copy]:
    found = _meant_by(name, everything)
    if not found:
        names = [brief_name(copy.name) for copy in everything]
        nearest = "".join(f" Did you mean {other}?" for other in difflib.get_close_matches(name, names, n=1))
        raise MlxspecError(f"{name!r} is not on disk.{nearest} `mlxspec list` shows what is.")
    # A revision, or a snapshot's path, names a part of a repository, and the whole of that would go.
    is_part = "@" in name or hub_cache.known_as(os.path.abspath(name)) != os.path.abspath(name)
    if is_part and len(list(_place(found[0]).glob("snapshots/*"))) > 1:
        repo, _ = hub_cache.split(found[0].name)
        raise MlxspecError(f"The cache has several revisions of {repo}. Name only that for all, or use `hf cache rm`.")
    return found


def _listed_drafters(copy: Copy) -> list[dict[str, str]]:
    entry = catalogue.of_model(copy.name, copy.folder)
    return [drafter for drafter in entry["drafters"] if drafter["id"] != entry["id"]] if entry else []


def _lies_in(path: Path, place: Path) -> bool:
    return path.resolve().is_relative_to(place.resolve())


def _why_it_drafts(copy: Copy, models: list[Copy]) -> str | None:
    for model in models:
        has_head = drafters.has_own_head(model.folder, model.config)
        ranked = drafters.ranked(model.name, model.folder, model.config, has_head)
        if ranked and ranked[0].id == copy.name:
            return f"{brief_name(model.name)} drafts with it"
    tuned = (note for note in trained.notes() if note.base and _lies_in(note.base, _place(copy)))
    return next((f"{note.output} was tuned from it, and holds only the difference" for note in tuned), None)


def _why_it_stays(copy: Copy, models: list[Copy], force: bool) -> str | None:
    """`models` are those that will be left."""
    if copy.store == LM_STUDIO:
        return "it is LM Studio's. Remove it there"
    if copy.store not in (HUB_CACHE, CONVERTED):
        return "it is a folder of your own. Delete it yourself if you wish"
    for model in models:
        if not _place(copy).is_symlink() and any(_lies_in(file, _place(copy)) for file in model.folder.iterdir()):
            return f"{brief_name(model.name)} is made of links to its files. Remove that first"
    reason = None if force else _why_it_drafts(copy, models)
    return reason and f"{reason}. --force removes it all the same"


def _heads_of(going: list[Copy], everything: list[Copy], models: list[Copy]) -> tuple[list[Copy], list[str]]:
    """Returns the heads that none of `models` can use, and a sentence for each drafter that stays."""
    theirs = {drafter["id"] for copy in going for drafter in _listed_drafters(copy)}
    heads = []
    staying = []
    for copy in everything:
        entry = catalogue.by_name(copy.name)  # Only a draft model has one.
        name = entry["id"] if entry else copy.name
        if name not in theirs or copy in going:
            continue
        users = [model for model in models if name in (drafter["id"] for drafter in _listed_drafters(model))]
        if users:
            staying.append(f"{brief_name(copy.name)} stays: {brief_name(users[0].name)} can draft with it.")
        elif reason := "it is a model in its own right" if entry else _why_it_stays(copy, models, force=False):
            staying.append(f"{brief_name(copy.name)} stays: {reason}.")
        else:
            heads.append(copy)
    return heads, staying


def _added_parts(going: list[Copy], models: list[Copy]) -> list[Removable]:
    """Returns the MTP heads and the vision towers that were fetched for these copies alone."""
    needed = {catalogue.origin(model.name, model.folder) for model in models}
    parts = []
    for copy in going:
        if copy.store == HUB_CACHE and not os.path.exists(copy.name):
            head = inventory.added_head_path(hub_cache.split(copy.name)[0])
            parts.append(Removable(f"the MTP head of {copy.name}", head.parent, CONVERTED))
        if (origin := catalogue.origin(copy.name, copy.folder)) and origin not in needed:
            tower = inventory.added_tower_path(origin)
            parts.append(Removable(f"the vision tower of {origin}", tower.parent, CONVERTED))
    return [part for part in parts if part.path.parent.parent == inventory.cache_folder() and part.path.exists()]


def plan(names: list[str], force: bool) -> Removal:
    """Nothing is changed."""
    everything = _everything()
    going = list({copy.name: copy for name in names for copy in _named(name, everything)}.values())
    staying: list[str] = []
    while True:  # A model that stays may keep another, which is its drafter.
        models = [copy for copy in everything if copy not in going and inventory.is_model(copy)]
        reasons = {copy.name: reason for copy in going if (reason := _why_it_stays(copy, models, force))}
        if not reasons:
            break
        staying += [f"{brief_name(name)} stays: {reason}." for name, reason in reasons.items()]
        going = [copy for copy in going if copy.name not in reasons]
    heads, staying_drafters = _heads_of(going, everything, models)
    items = [Removable(brief_name(copy.name), _place(copy), copy.store) for copy in going + heads]
    unique = {item.path: item for item in items + _added_parts(going, models)}
    return Removal(list(unique.values()), staying + staying_drafters)


def freed_bytes(item: Removable) -> int:
    """What a link leads to is not freed, but for a file in the Hub client's shared store that no other model has."""
    if item.path.is_symlink():
        return 0
    paths = [Path(folder, name) for folder, _, names in os.walk(item.path) for name in names]
    own = [path for path in paths if not path.is_symlink()]
    linked = {path.resolve() for path in item.path.glob("blobs/*") if _lies_in(path, hub_cache.root() / "blobs")}
    if linked:
        linked -= {path.resolve() for path in hub_cache.root().glob("*--*/blobs/*") if path.parents[1] != item.path}
    return sum(path.stat().st_size for path in (*own, *linked) if path.exists())


def delete(items: list[Removable]) -> None:
    """A link is removed, and what it leads to is left."""
    repos = frozenset(item.path for item in items if item.store == HUB_CACHE and not item.path.is_symlink())
    if repos:
        from huggingface_hub import scan_cache_dir

        # They are named by folder, since two repositories may share a commit, and the scan passes over damaged ones.
        replace(scan_cache_dir(hub_cache.root()).delete_revisions(), repos=repos).execute()
    for item in items:
        if item.path.is_symlink():
            item.path.unlink()
        elif item.path not in repos:
            shutil.rmtree(item.path)
    if left := [item.path for item in items if os.path.lexists(item.path)]:  # The Hub client only logs a failure.
        raise MlxspecError(f"{left[0]} could not be removed whole. Check its permissions, and try again.")
