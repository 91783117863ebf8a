"""`mlxspec rm`."""

from argparse import ArgumentParser

from rich.filesize import decimal

from .._errors import MlxspecError, log, silenced
from .._resolve import removal
from . import questions, terminal


def main(arguments: list[str]) -> None:
    about = "Remove models, and the draft heads that only they use. It shows what it will free, and asks first."
    parser = ArgumentParser("mlxspec rm", description=about, allow_abbrev=False)
    parser.add_argument("model", nargs="+", help="A name from `mlxspec list`. A short name alone means every width.")
    parser.add_argument("--yes", "-y", action="store_true", help="Remove without asking.")
    parser.add_argument("--force", action="store_true", help="Remove a drafter even though another model uses it.")
    given = parser.parse_intermixed_args(arguments)
    with silenced():
        planned = removal.plan(given.model, given.force)
    if not planned.items:
        raise MlxspecError(f"Nothing was removed. {' '.join(planned.staying)}")
    sizes = [removal.freed_bytes(item) for item in planned.items]
    rows = [
        [item.name, "only a link" if item.path.is_symlink() else decimal(size), str(item.path)]
        for item, size in zip(planned.items, sizes, strict=True)
    ]
    terminal.table("To remove", ["What", "Size", "Where"], rows)
    for sentence in planned.staying:
        log.info(sentence)
    if not (given.yes or questions.consents(f"Remove this, and free {decimal(sum(sizes))}?", by_default=False)):
        raise MlxspecError("Nothing was removed. Answer y, or pass --yes.")
    removal.delete(planned.items)
    print(f"Freed {decimal(sum(sizes))}.")
