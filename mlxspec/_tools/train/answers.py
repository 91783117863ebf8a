"""The target answers a batch of prompts, and its hidden states are kept."""

from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from ..._checkpoint.files import read_tensors
from ..._decode.vocabulary import common_prefix_length
from ..._model.model import Model

# At this temperature a prompt has many answers, and they still resemble greedy ones.
TEMPERATURE = 0.5
SPARE_NOISE = 2**20
# Dropping finished rows copies the KV cache, so it waits until only this share of the batch is still running.
COMPACT_AT = 0.75
ROWS_AT_ONCE = 256
CHOICES = 32  # This many of the target's likeliest tokens are kept at each place in an answer.


@dataclass
class Example:
    tokens: np.ndarray  # These are the prompt's tokens and then the answer's.
    prompt_length: int
    hidden: mx.array  # [tokens - 1, taps, width]
    choices: np.ndarray  # [answer tokens, CHOICES], the tokens that the target ranked highest there, the best first
    logits: np.ndarray  # These are the choices' logits, less that of the best.
    start: int = 0  # This is the first token's position, if the example is a stretch of a longer text.


def likeliest(target: Model, logits: mx.array) -> tuple[np.ndarray, np.ndarray]:
    """Returns an example's `choices` and `logits` for some rows of the target's logits."""
    choices = target.backend.top_k(logits, CHOICES)
    kept = mx.take_along_axis(logits, choices, axis=-1).astype(mx.float32)
    return np.array(choices.astype(mx.int32)), np.array((kept - kept[:, :1]).astype(mx.float16))


def batch_size(target: Model, wanted: int) -> int:
    return wanted if all(hasattr(layer, "merge") for layer in make_prompt_cache(target.network)) else 1


def _forward(target: Model, tokens: list[list[int]], caches: list, taps: list[int]) -> tuple[mx.array, mx.array]:
    """Returns the logits, and the hidden states as [batch, tokens, taps, width]."""
    output = target.run(mx.array(tokens), caches)
    return output.logits, mx.stack([output.hidden[tap] for tap in taps], axis=2).astype(mx.bfloat16)


def _prefill(target: Model, prompts: list[list[int]], taps: list[int]) -> tuple[list, list[list[mx.array]]]:
    """Prefills all but the last token of each prompt. Returns one cache for the batch, and each prompt's states.

    What all the prompts start with is prefilled once. A template's system prompt may be longer than an answer.
    """

    def extend(cache: list, tokens: list[int]) -> list[mx.array]:
        if not tokens:
            return []
        _, hidden = _forward(target, [tokens], cache, taps)
        mx.eval(hidden, [layer.state for layer in cache])
        return [hidden[0]]

    shared = min(common_prefix_length(prompts[0], prompt[:-1]) for prompt in prompts)
    shared_cache = make_prompt_cache(target.network)
    shared_states = extend(shared_cache, prompts[0][:shared])
    caches = [deepcopy(shared_cache) for _ in prompts]
    states = [shared_states + extend(cache, prompt[shared:-1]) for cache, prompt in zip(caches, prompts, strict=True)]
    if len(caches) == 1:
        return caches[0], states
    return [layers[0].merge(layers) for layers in zip(*caches, strict=True)], states


def answer(
    target: Model, prompts: list[list[int]], taps: list[int], eos_tokens: set[int], limit: int, seed: int
) -> list[Example]:
    """Samples an answer to each prompt, with the hidden states at every position.

    The engine's scheduler would be slower here. So that each sequence can be rolled back, it keeps a KV cache and
    runs attention for each one, and samples each by itself. Nothing is rolled back here, so mlx-lm's batch caches
    serve all the rows with one attention call, and one argmax samples them all.
    """
    caches, states = _prefill(target, prompts, taps)
    tokens = [list(prompt) for prompt in prompts]

    # This is Gumbel-max sampling. Fresh noise for every logit would cost a CPU more than the model does, so each
    # step reads one table of noise at a random offset.
    rng = np.random.default_rng(seed)
    vocab_size = target.vocab_size
    noise = mx.array((rng.gumbel(size=len(prompts) * vocab_size + SPARE_NOISE) * TEMPERATURE).astype(np.float32))
    in_batch = list(range(len(prompts)))
    running = set(in_batch)
    ranked: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in prompts]
    for _ in range(min(limit, target.context_length - max(map(len, prompts)))):
        logits, hidden = _forward(target, [tokens[index][-1:] for index in in_batch], caches, taps)
        offset = int(rng.integers(SPARE_NOISE))
        step_noise = noise[offset : offset + len(in_batch) * vocab_size].reshape(-1, vocab_size)
        sampled = mx.argmax(logits[:, 0] + step_noise, axis=-1)
        mx.eval(sampled, hidden)
        choices, their_logits = likeliest(target, logits[:, 0])
        for row, (index, token) in enumerate(zip(in_batch, np.array(sampled).tolist(), strict=True)):
            if index in running:
                tokens[index].append(token)
                states[index].append(hidden[row])
                ranked[index].append((choices[row], their_logits[row]))
                if token in eos_tokens:
                    running.remove(index)
        if not running:
            break
        if len(running) <= COMPACT_AT * len(in_batch):
            for layer in caches:
                layer.filter([row for row, index in enumerate(in_batch) if index in running])
            in_batch = [index for index in in_batch if index in running]
    examples = []
    for index, prompt in enumerate(prompts):
        choices, their_logits = map(np.stack, zip(*ranked[index], strict=True))
        hidden = mx.concatenate(states[index])
        examples.append(Example(np.array(tokens[index]), len(prompt), hidden, choices, their_logits))
    return examples


def save(path: Path, examples: list[Example]) -> None:
    tensors = {
        "tokens": mx.array(np.concatenate([example.tokens for example in examples]).astype(np.int32)),
        "lengths": mx.array([[example.prompt_length, len(example.tokens)] for example in examples]),
        "hidden": mx.concatenate([example.hidden for example in examples]),
        "choices": mx.array(np.concatenate([example.choices for example in examples])),
        "logits": mx.array(np.concatenate([example.logits for example in examples])),
        "starts": mx.array([example.start for example in examples]),
    }
    mx.save_safetensors(str(path), tensors)


def load(path: Path) -> list[Example]:
    """The hidden states stay on disk until one of them is used."""
    tensors = read_tensors(path)
    prompt_lengths, lengths = np.array(tensors["lengths"]).T
    tokens = np.split(np.array(tensors["tokens"]), np.cumsum(lengths)[:-1])
    hidden = mx.split(tensors["hidden"], np.cumsum(lengths - 1)[:-1].tolist())  # A last token has no hidden state.
    answer_ends = np.cumsum(lengths - prompt_lengths)[:-1]
    choices, logits = (np.split(np.array(tensors[name]), answer_ends) for name in ("choices", "logits"))
    starts = np.array(tensors["starts"]).tolist()
    return list(map(Example, tokens, prompt_lengths.tolist(), hidden, choices, logits, starts))


def with_choices(path: Path, target: Model) -> dict[str, mx.array] | None:
    """Returns a file of workspace version 1 or 2 in today's form, or None if it has that form already."""
    tensors = read_tensors(path)
    if "choices" in tensors:
        return None
    lengths = np.array(tensors["lengths"])
    in_answer = np.concatenate([np.arange(1, length) >= prompt_length for prompt_length, length in lengths])
    states = tensors["hidden"][mx.array(np.flatnonzero(in_answer)), -1].astype(target.dtype)
    pieces = mx.split(states, list(range(ROWS_AT_ONCE, len(states), ROWS_AT_ONCE)))
    ranked = [likeliest(target, target.output_matrix(piece)) for piece in pieces]
    choices, logits = (mx.array(np.concatenate(part)) for part in zip(*ranked, strict=True))
    return tensors | {"choices": choices, "logits": logits, "starts": mx.zeros(len(lengths), mx.int32)}
