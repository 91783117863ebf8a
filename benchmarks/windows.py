"""How often a head's first draft token is right after a long context, by the size of its window. Nothing is timed.

The target answers the built-in prompts twice: alone, and as the last turn of a long conversation, which consists of
the project's docs. The head is then scored on every token of those replies.
"""

import argparse
import json
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
from compare import table

from mlxspec._api import load_core
from mlxspec._decode.draft import Budget, DrafterSpec
from mlxspec._decode.sampling import Sampler
from mlxspec._decode.sequence import Sequence
from mlxspec._drafters.heads import window
from mlxspec._drafters.loading import LocalDrafter, open_drafter
from mlxspec._engine.core import EngineCore
from mlxspec._options import Options
from mlxspec._tools.bench import suite

DOCS = Path(__file__).parents[1] / "docs"
CHUNK = 128


def with_window(core: EngineCore, head: Path, size: int | None) -> DrafterSpec:
    """Load a copy of the head whose config states this window. With None, it has its default."""
    config = json.loads((head / "config.json").read_text()) | ({} if size is None else {window.KEY: size})
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(head, Path(scratch, "head"))
        (folder / "config.json").write_text(json.dumps(config))
        return open_drafter(LocalDrafter(head.name, folder), core.source, core.resolved.config).finish(core.target)


def history(core: EngineCore, length: int) -> list[dict[str, str]]:
    text = "\n".join(path.read_text() for path in sorted(DOCS.glob("*.md")))
    document = core.tokenizer.decode(core.tokenizer.encode(text[: 5 * length])[:length])
    return [
        {"role": "user", "content": f"Keep these notes in mind.\n\n{document}"},
        {"role": "assistant", "content": "I have read the notes. What would you like me to do?"},
    ]


def hits(core: EngineCore, sequence: Sequence, prompt: list[int], length: int) -> Iterator[list[bool]]:
    """Decode greedily. For each token but the first, yield whether each head would have drafted it."""
    sequence.prefill(prompt, CHUNK)
    sampler = Sampler(Options(), core.target.vocab_size, prompt)
    for index in range(length):
        drafts = [sequence.drafters.propose(head, Budget(1), sampler) for head in sequence.methods if index]
        output = core.target.forward(mx.array(sequence.tokens[-1:]), sequence.cache)
        token = int(output.logits[0].argmax())
        if drafts:
            yield [int(draft.tokens[1]) == token for draft in drafts]
        sequence.commit(1, [token], [0], output.hidden)
        if token in core.tokenizer.eos_token_ids:
            return


def acceptance(core: EngineCore, heads: list[DrafterSpec], before: list[dict[str, str]], length: int) -> mx.array:
    """Returns [prompts, heads]. Each prompt counts alike, since a reply's length depends on its context."""
    sequence = Sequence(core.target, heads)
    rates = []
    for entry in suite.read(None, []):
        messages = [*before, {"role": "user", "content": entry.text}]
        prompt = core.encode(messages, core.defaults).tokens
        rates.append(mx.array(list(hits(core, sequence, prompt, length))).mean(axis=0))
    return mx.stack(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--draft-model", type=Path, required=True, help="a head's folder")
    parser.add_argument("--windows", default="0", help="sizes to compare with the default, with commas; 0 is none")
    parser.add_argument("--context", type=int, default=4000)
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()

    core = load_core(args.model, draft_model=args.draft_model)
    sizes = {"default": None} | {size: int(size) for size in args.windows.split(",")}
    heads = [replace(with_window(core, args.draft_model, size), name=name) for name, size in sizes.items()]
    short = acceptance(core, heads, [], args.max_tokens)
    long = acceptance(core, heads, history(core, args.context), args.max_tokens)
    ratios = long.mean(axis=0) / short.mean(axis=0)
    errors = (long - short).std(axis=0, ddof=1) / len(long) ** 0.5 / short.mean(axis=0)
    columns = [column.tolist() for column in (short.mean(axis=0), long.mean(axis=0), ratios, errors)]
    rows = ([name, *(f"{x:.3f}" for x in row)] for name, *row in zip(sizes, *columns, strict=True))
    table(["Window", "Short context", f"After {args.context:,} tokens", "Ratio", "Its standard error"], *rows)


if __name__ == "__main__":
    main()
