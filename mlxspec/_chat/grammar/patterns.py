"""The regular expressions in schemas, which come in the dialects of JavaScript, Python and Rust."""

from collections.abc import Iterator

import regex

ANYTHING = "(?s:.*)"
# A piece is an escape, a class, a count, some flags, the start of a group, or any other character.
PIECE = regex.compile(
    r"\\[pPux]\{[^{}]*\}|\\k<\w+>|\\.|\[(?:\\.|[^\]\\])*+\]?|\{\d+(?:,\d*)?\}|\(\?[a-z]+\)"
    r"|\((?:\?(?:<?[=!]|[a-z]*:|P?<\w+>))?|.",
    regex.DOTALL,
)
COUNT = regex.compile(r"\{(\d{1,9})\d*(?:,(\d{0,9})\d*)?\}")
FLAGS = regex.compile(r"\(\?([a-z]+)\)")
LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
WORD_EDGES = (r"\b", r"\B")
STARTS = ("^", r"\A")
ENDS = ("$", r"\z", r"\Z")


def portable(pattern: str) -> str:
    """The pattern without the spellings that only JavaScript has."""

    def respelled(piece: str) -> str:
        if piece.startswith(r"\k<"):
            return f"(?P={piece[3:-1]})"
        return regex.sub(r"\\\\(*SKIP)(*FAIL)|\\u\{(\w+)\}", lambda found: rf"\U{found[1]:0>8}", piece)

    if r"\u{" in pattern or r"\k<" in pattern:
        pattern = "".join(map(respelled, PIECE.findall(pattern)))
    return pattern.replace("[^]", r"[\s\S]") if "[^]" in PIECE.findall(pattern) else pattern


def repeated_length(pattern: str) -> int:
    """The number of pieces once each count is written out, as the `regex` package does when it compiles."""
    groups = [0]
    last = 0
    for piece, step in _nesting(PIECE.findall(pattern)):
        if step > 0:
            groups.append(0)
        elif count := COUNT.fullmatch(piece):
            groups[-1] += last * int(count[1])
        else:
            last = groups.pop() if step < 0 and len(groups) > 1 else 1
            groups[-1] += last
    return sum(groups)


def longest_count(pattern: str) -> int:
    return max((int(most or least) for least, most in COUNT.findall(pattern)), default=0)


def whole(pattern: str) -> str:
    """A pattern with no anchors for each whole text in which `pattern` is found.

    No grammar can look around, so those parts are left out. The result then allows more texts, but never fewer.
    """
    if flags := FLAGS.match(pattern):
        return f"(?{flags[1]}:{whole(pattern[flags.end() :])})"
    return _padded(_without_lookarounds(PIECE.findall(pattern)), ANYTHING, ANYTHING)


def _nesting(pieces: list[str]) -> Iterator[tuple[str, int]]:
    """Each piece, with 1 if it opens a group and -1 if it closes one."""
    for piece in pieces:
        yield piece, (piece.startswith("(") and not piece.endswith(")")) - (piece == ")")


def _without_lookarounds(pieces: list[str]) -> list[str]:
    kept = []
    depth = 0  # This counts the groups that are open since a lookaround began.
    for piece, step in _nesting(pieces):
        if depth or piece in LOOKAROUNDS:
            depth += step
        elif piece not in WORD_EDGES:
            kept.append(piece)
    return kept


def _padded(pieces: list[str], before: str, after: str) -> str:
    """An anchor belongs to its own branch, so `^a|b$` allows both `ac` and `cb`."""
    branches: list[list[str]] = [[]]
    depth = 0
    for piece, step in _nesting(pieces):
        depth += step
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)
    return "(?:" + "|".join(_padded_branch(branch, before, after) for branch in branches) + ")"


def _padded_branch(pieces: list[str], before: str, after: str) -> str:
    if pieces and pieces[0] in STARTS:
        return _padded_branch(pieces[1:], "", after)
    if pieces and pieces[-1] in ENDS:
        return _padded_branch(pieces[:-1], before, "")
    if _is_one_group(pieces):
        return _padded(pieces[1:-1], before, after)
    return before + "".join(pieces) + after


def _is_one_group(pieces: list[str]) -> bool:
    depth = 0
    for _, step in _nesting(pieces[:-1]):
        depth += step
        if not depth:
            return False
    return depth == 1 and pieces[0] in ("(", "(?:") and pieces[-1] == ")"
