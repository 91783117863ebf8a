"""The first phase of training: the target answers prompts until its time is spent. Each batch is one file."""

import shutil
import sys
from collections.abc import Callable
from functools import partial

from ..._engine.core import EngineCore
from ..._errors import log
from ..prompt_sets.entry import Entry
from ..prompt_sets.tokens import EntryEncoder
from . import answers
from .fit import write_tensors
from .pieces import complete
from .prompts import BuiltIn, Given
from .students import Student
from .study import study
from .workspace import Workspace

BATCH = 32
ANSWER_TOKENS = 176
PROMPT_TOKENS = 1024  # Only the end of a longer prompt is kept.
READ_ROWS = 128
MIXED_EVERY = 5  # One batch in this many keeps a drafter that is tuned to one job from forgetting other text.
MIN_FREE_BYTES = 5e9


def collect(
    core: EngineCore,
    entries: list[Entry] | None,
    mixed: bool,
    student: Student,
    workspace: Workspace,
    seconds: float,
    report: Callable[[str], None],
) -> int:
    """Returns how many tokens all the answers have. If `mixed`, some built-in prompts join the given ones."""
    target = core.target
    tokenizer = core.tokenizer
    encode = EntryEncoder(core, context_length=sys.maxsize)
    given = Given(entries, encode) if entries else None
    built_in = BuiltIn()
    size = answers.batch_size(target, BATCH)
    max_prompt = min(PROMPT_TOKENS, target.context_length // 2)
    count = 0
    for tap in student.taps:
        target.tap(tap)

    def record(number: int, examples: list[answers.Example]) -> None:
        nonlocal count
        replies = [example.tokens[example.prompt_length :].tolist() for example in examples]
        known = [[token for token in reply if token < core.known_ids] for reply in replies]
        built_in.answered(number, [tokenizer.decode(reply, skip_special_tokens=True) for reply in known])
        count += sum(map(len, replies))

    for number, path in enumerate(workspace.batches()):
        if upgraded := answers.with_choices(path, target):
            write_tensors(workspace, path.name, upgraded)
        record(number, answers.load(path))
    # Training needs at least two batches, so that one has an answer to hold out.
    while (number := len(workspace.batches())) < 2 or workspace.seconds("answering") < seconds:
        if number >= 2 and shutil.disk_usage(workspace.folder).free < MIN_FREE_BYTES:
            log.warning(
                f"The disk has under {MIN_FREE_BYTES / 1e9:.0f} GB free, so the drafter learns from only {count:,} "
                "tokens. For a better one, press Ctrl-C before learning ends, free some space, and repeat the command."
            )
            break
        built_in_batches = (number + 1) // MIXED_EVERY if mixed else 0
        if given and not (mixed and (number + 1) % MIXED_EVERY == 0):
            prompts = given.batch(number - built_in_batches, size)
        else:
            prompts = [encode(Entry(text)) for text in built_in.batch(number, size)]
        # A prompt of one token is doubled, since prefill takes all but the last token.
        prompts = [tokens[-max_prompt:] if len(tokens) > 1 else tokens * 2 for tokens in prompts]
        examples = answers.answer(target, prompts, student.taps, set(tokenizer.eos_token_ids), ANSWER_TOKENS, number)
        if student.reads_cache:  # A batch's cache does not keep a row for every position, so each answer is read again.
            readings = (study(student, each.tokens.tolist(), each.prompt_length, READ_ROWS) for each in examples)
            examples = [example for reading in readings for example in complete(reading)]
        workspace.write(f"answers-{number:06}.safetensors", partial(answers.save, examples=examples))
        workspace.spend("answering")
        record(number, examples)
        report(f"Answering: {workspace.seconds('answering') / 60:.1f} of {seconds / 60:.1f} minutes, {count:,} tokens")
    if given and given.refusals:
        log.warning(f"{len(given.refusals):,} of the prompts were skipped, since the model does not take them.")
    return count
