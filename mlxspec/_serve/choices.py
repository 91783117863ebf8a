"""Several replies in one answer, for OpenAI's `n` and a list of prompts. They are batched as any requests are."""

from dataclasses import replace

from .chat_request import ChatRequest, Json, Refusal

MAX_CHOICES = 32


def each_choice(ask: ChatRequest, streams: bool) -> list[ChatRequest]:
    """A request for each reply, in the order of their indexes."""
    count = ask.replies_each * (1 + len(ask.further_prompts))
    if count == 1:
        return [ask]
    field = "prompt" if ask.further_prompts else "n"
    if streams or count > MAX_CHOICES:
        most = "A stream has one reply" if streams else f"An answer may have {MAX_CHOICES} replies"
        message = f"{most}, and {field!r} asks for {count}. Send several requests at once: they are batched."
        raise Refusal(400, message, field)
    seed = ask.options.get("seed")
    # With one seed, a prompt's replies would all be the same.
    seeds = [{} if seed is None else {"seed": (seed + number) % 2**64} for number in range(ask.replies_each)]
    prompts = [ask.prompt, *ask.further_prompts]
    return [replace(ask, prompt=prompt, options=ask.options | own) for prompt in prompts for own in seeds]


def joined(answers: list[Json], replies_each: int) -> Json:
    """One answer from the whole answers of `each_choice`. A prompt's tokens count once."""
    if len(answers) == 1:
        return answers[0]
    read = sum(answer["usage"]["prompt_tokens"] for answer in answers[::replies_each])
    written = sum(answer["usage"]["completion_tokens"] for answer in answers)
    return {key: answers[0][key] for key in ("id", "object", "created", "model")} | {
        "choices": [answer["choices"][0] | {"index": index} for index, answer in enumerate(answers)],
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }
