"""The Hub's repositories: what they hold, and downloading it."""

import errno
import glob
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, RepoFile, constants, errors, get_cached_repo_tree, hf_hub_url, snapshot_download
from huggingface_hub.utils import WeakFileLock, tqdm

from .._checkpoint import files, layout
from .._errors import MlxspecError, brief, log
from .._files import write_text
from . import catalogue, transfer
from .hub_cache import cached, cached_commit, ref_of, split, storage_of


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})


def _status(error: BaseException | None) -> int | None:
    """Returns the HTTP status behind an error. The Hub client wraps some in a "not in the cache" error."""
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code
    return _status(error.__cause__) if error else None


def _did_you_mean(name: str) -> str:
    similar = [] if "/" in name else catalogue.similar_short_names(name)
    return f" Similar short names: {', '.join(similar)}." if similar else ""


def is_not_found(error: MlxspecError) -> bool:
    """Whether the Hub answered that it has no such repository."""
    return type(error.__cause__) is errors.RepositoryNotFoundError


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turns the Hub client's failures into our errors."""
    try:
        yield
    except MlxspecError:
        raise
    except errors.GatedRepoError as error:
        raise MlxspecError(f"{name} is gated. Accept its terms on its Hub page, then run `hf auth login`.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise MlxspecError(
            f"{name} is neither a folder here nor a model on the Hub. Check the spelling; for a private model, "
            f"run `hf auth login`.{_did_you_mean(name)}"
        ) from error
    except errors.RevisionNotFoundError as error:
        repo, revision = split(name)
        raise MlxspecError(f"{repo} has no revision {revision!r}. After @, give a branch, tag or commit.") from error
    except Exception as error:  # The HTTP client's exceptions differ between releases of the Hub client.
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
            message = f"Cannot store {name}: {error.strerror}. Free some space, or set HF_HOME to another disk."
        elif _status(error) == 401:
            message = f"The Hub does not accept your token for {name}. Run `hf auth login` again, or unset HF_TOKEN."
        elif _status(error) == 403:
            message = (
                f"The Hub refused access to {name} (403). Give your token permission to read this repository, "
                "or run `hf auth login` with another token."
            )
        else:
            message = (
                f"{name} is not a folder here, and the Hub did not supply it ({brief(error, 160)}). Check the name "
                f"and the connection, then run the command again.{_did_you_mean(name)}"
            )
        raise MlxspecError(message) from error


@dataclass(frozen=True)
class Listing:
    """The files of a repository at one commit, so that a push during a download cannot mix two versions."""

    name: str
    commit: str
    sizes: dict[str, int]
    blob_ids: dict[str, str]  # These change only with a file's content.
    hashes: dict[str, str]  # A large file's blob id is that of its pointer, so it has another hash.

    @property
    def repo(self) -> str:
        return split(self.name)[0]

    @property
    def folder(self) -> Path:
        return storage_of(self.name) / "snapshots" / self.commit

    def url(self, file: str) -> str:
        return hf_hub_url(self.repo, file, revision=self.commit)

    def small_files(self, with_code: bool = False) -> list[str]:
        code = layout.CODE if with_code else []
        return layout.matching(self.sizes, [*layout.CONFIG_AND_TOKENIZER, "README.md", *code])

    def weight_map(self) -> dict[str, str]:
        self.download(layout.matching(self.sizes, [layout.INDEX]))
        return files.weight_map(self.folder)

    def weight_files(self) -> list[str]:
        """Returns the model's shards, and the side files of its head and its vision tower."""
        shards = layout.weight_files(self.sizes, self.weight_map())
        towers = [name for name in layout.matching(self.sizes, layout.TOWER_FILES) if name not in shards]
        return shards + layout.side_files(self.sizes) + towers

    def missing_bytes(self, names: list[str]) -> int:
        """Returns how much of these files is still to be downloaded."""
        return sum(download.size - download.done for download in self._downloads(names))

    def download(self, names: list[str]) -> Path:
        """Downloads small files, quietly."""
        return self._download(names, quiet=True)

    def preview(self, patterns: list[str]) -> Path:
        """Downloads the small files that match. An older commit may have the weights, so it stays the offline one."""
        self.download(layout.matching(self.sizes, patterns))
        if cached_commit(self.name) is None:
            self.use_offline()
        return self.folder

    def download_weights(self, names: list[str]) -> Path:
        """Downloads large files, with a progress bar. After an interruption it goes on from the byte it reached."""
        return self._download(names, quiet=False)

    def _download(self, names: list[str], quiet: bool) -> Path:
        if not self._absent(names):  # A cache that has everything may be read-only.
            return self.folder
        storage = storage_of(self.name)
        # Small files have a lock of their own, so that they do not wait for another process's weights.
        lock = storage.parent / ".locks" / storage.name / ("mlxspec-small.lock" if quiet else "mlxspec.lock")
        with explained(self.name):
            lock.parent.mkdir(parents=True, exist_ok=True)
        with explained(self.name), WeakFileLock(lock):
            if downloads := self._downloads(names):
                missing = sum(download.size - download.done for download in downloads)
                require_disk(storage, missing, f"Downloading {self.name}", "or set HF_HOME to a larger disk")
                if not quiet:
                    log.info(f"Downloading {missing / 1e9:.2f} GB of {self.name}.")
                transfer.finish_all(downloads, self.repo, quiet)
            self._snapshot_download(names, dry_run=False)  # It finds the blobs there, and only links them.
        return self.folder

    def _absent(self, names: list[str]) -> list[str]:
        return [name for name in names if not (self.folder / name).exists()]

    def _downloads(self, names: list[str]) -> list[transfer.Download]:
        """A file that an earlier commit shares is in the cache already, and two equal files are fetched once."""
        planned = self._snapshot_download(names, dry_run=True)
        by_blob = {self.blob_ids[file.filename]: file.filename for file in planned if file.will_download}
        blobs = storage_of(self.name) / "blobs"
        return [
            transfer.Download(
                self.url(name), self.sizes[name], self.hashes[name], blobs / f"{blob_id}.mlxspec.incomplete"
            )
            for blob_id, name in by_blob.items()
        ]

    def _snapshot_download(self, names: list[str], dry_run: bool) -> Any:
        patterns = [glob.escape(name) for name in self._absent(names)]
        if not patterns:
            return []
        with explained(self.name):
            return snapshot_download(
                self.repo, revision=self.commit, allow_patterns=patterns, tqdm_class=_NoBar, dry_run=dry_run
            )

    def use_offline(self) -> None:
        """Makes this commit the one that the revision means offline, for mlx-lm too. The cache may be read-only."""
        if not self.commit.startswith(split(self.name)[1]) and cached_commit(self.name) != self.commit:
            with suppress(OSError):
                write_text(ref_of(self.name), self.commit)


def listing(name: str) -> Listing:
    """Asks the Hub what a repository holds now. Nothing is downloaded."""
    repo, revision = split(name)
    api = HfApi()
    with explained(name):
        commit = str(api.model_info(repo, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha)
        tree = api.list_repo_tree(repo, revision=commit, recursive=True)
        entries = [entry for entry in tree if isinstance(entry, RepoFile)]
    sizes = {entry.path: entry.size for entry in entries}
    blob_ids = {entry.path: entry.blob_id for entry in entries}
    hashes = blob_ids | {entry.path: entry.lfs.sha256 for entry in entries if entry.lfs}
    return Listing(name, commit, sizes, blob_ids, hashes)


def download(name: str, patterns: list[str]) -> Path:
    """Returns a folder with the repository's small files that match. If the Hub does not answer, the cache will do."""
    try:
        return listing(name).preview(patterns)
    except MlxspecError:
        if folder := cached(name):
            return folder
        raise


def file_names(name: str, folder: Path) -> list[str]:
    """Returns all that the repository held at the commit in `folder`, as far as the cache knows."""
    try:
        return [entry.path for entry in get_cached_repo_tree(split(name)[0], revision=folder.name)]
    except errors.CachedRepoTreeNotFoundError:
        return layout.names_in(folder)


def require_disk(place: Path, needed: int, task: str, alternative: str) -> None:
    existing = next(folder for folder in [place, *place.absolute().parents] if folder.exists())
    free = shutil.disk_usage(existing).free
    if needed > free:
        raise MlxspecError(
            f"{task} needs {needed / 1e9:.1f} GB of disk space, and {existing} has {free / 1e9:.1f} GB. "
            f"Free some, {alternative}."
        )
