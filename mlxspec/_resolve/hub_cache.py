"""Hub ids, and the Hub client's cache on this disk. Nothing here uses the network, or imports the client itself.

A Hub id is `owner/name`, or `owner/name@revision` for a branch, a tag or a commit.
"""

import os
from pathlib import Path

from huggingface_hub import constants

from .._checkpoint import files
from .._errors import MlxspecError, log


def split(name: str) -> tuple[str, str]:
    """Returns a Hub id's repository and revision."""
    repo, _, revision = name.partition("@")
    return repo, revision or constants.DEFAULT_REVISION


def is_local(name: str) -> bool:
    """Whether `name` means a path. A path that is not there is an error, never a Hub id."""
    if name and os.path.exists(os.path.expanduser(name)):
        return True
    if name.lower().endswith(".gguf"):
        raise MlxspecError(f"{name} is a GGUF file. {files.GGUF_REMEDY}")
    repo, _ = split(name)
    if not repo or repo.startswith(("/", ".", "~")) or repo.count("/") > 1:
        raise MlxspecError(f"There is no folder {name!r}. Give a model's folder, or a Hub id such as owner/name.")
    return False


def local_folder(name: str) -> Path:
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    with folder.open("rb") as file:
        if file.read(4) == b"GGUF" or folder.suffix == ".gguf":
            raise MlxspecError(f"{name} is a GGUF file. {files.GGUF_REMEDY}")
    raise MlxspecError(f"{name} is a file. Give the folder that holds the model's config.json.")


def root() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser().resolve()


def storage_of(name: str) -> Path:
    """Returns the repository's folder in the Hub client's cache."""
    repo, _ = split(name)
    return root() / f"models--{repo.replace('/', '--')}"


def _repo_in(storage: Path) -> str:
    return storage.name.removeprefix("models--").replace("--", "/")


def known_as(name: str) -> str:
    """Returns the repository whose snapshot in the cache is at this path, and any other name as it is."""
    path = Path(name)
    is_snapshot = path.match("models--*/snapshots/*") and path.parents[2] == root()
    return _repo_in(path.parents[1]) if is_snapshot else name


def cached_names() -> list[str]:
    """Returns the Hub ids in the cache. A repository that is there only at other revisions has one for each commit."""
    names = []
    for storage in sorted(root().glob("models--*/")):
        repo = _repo_in(storage)
        if ref_of(repo).exists() or not any(storage.glob("snapshots/*/")):
            names.append(repo)
        else:
            names += [f"{repo}@{snapshot.name}" for snapshot in sorted(storage.glob("snapshots/*/"))]
    return names


def ref_of(name: str) -> Path:
    """Returns the file in which the Hub client notes the commit that a revision means when it is offline."""
    _, revision = split(name)
    return storage_of(name) / "refs" / revision


def cached_commit(name: str) -> str | None:
    return ref_of(name).read_text().strip() if ref_of(name).is_file() else None


def cached(name: str) -> Path | None:
    """Returns the folder of a Hub id in the cache, with no network. Its download may be unfinished."""
    snapshots = sorted(storage_of(name).glob("snapshots/*/"), key=os.path.getmtime, reverse=True)
    commit = cached_commit(name) or split(name)[1]
    folder = next((snapshot for snapshot in snapshots if snapshot.name.startswith(commit)), None)
    if "@" in name or not ref_of(name).exists() or (folder and files.is_complete(folder)):
        return folder
    # Any tool that reads one file of a newer commit moves the ref there, away from the weights.
    named = {ref.read_text().strip() for ref in storage_of(name).glob("refs/**/*") if ref.is_file()}
    for snapshot in snapshots:
        if snapshot.name not in named and files.is_complete(snapshot):
            log.info(f"The newest commit of {name} is not in the cache, so commit {snapshot.name[:8]} is used.")
            return snapshot
    return folder
