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


@dataclass
class Example:
    tokens: np.ndarray  # These are the prompt's tokens and then the answer's.
    prompt_length: int
    hidden: mx.array  # [tokens - 1, taps, width]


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
    for _ in range(min(limit, target.context_length - max(map(len, prompts)))):
        logits, hidden = _forward(target, [tokens[index][-1:] for index in in_batch], caches, taps)
        offset = int(rng.integers(SPARE_NOISE))
        step_noise = noise[offset : offset + len(in_batch) * vocab_size].reshape(-1, vocab_size)
        sampled = mx.argmax(logits[:, 0] + step_noise, axis=-1)
        mx.eval(sampled, hidden)
        for row, (index, token) in enumerate(zip(in_batch, np.array(sampled).tolist(), strict=True)):
            if index in running:
                tokens[index].append(token)
                states[index].append(hidden[row])
                if token in eos_tokens:
                    running.remove(index)
        if not running:
            break
        if len(running) <= COMPACT_AT * len(in_batch):
            for layer in caches:
                layer.filter([row for row, index in enumerate(in_batch) if index in running])
            in_batch = [index for index in in_batch if index in running]
    return [
        Example(np.array(tokens[index]), len(prompt), mx.concatenate(states[index]))
        for index, prompt in enumerate(prompts)
    ]


def save(path: Path, examples: list[Example]) -> None:
    tensors = {
        "tokens": mx.array(np.concatenate([example.tokens for example in examples]).astype(np.int32)),
        "lengths": mx.array([[example.prompt_length, len(example.tokens)] for example in examples]),
        "hidden": mx.concatenate([example.hidden for example in examples]),
    }
    mx.save_safetensors(str(path), tensors)


def load(path: Path) -> list[Example]:
    """The hidden states stay on disk until one of them is used."""
    tensors = read_tensors(path)
    tokens = np.array(tensors["tokens"])
    examples = []
    token_start = 0
    hidden_start = 0
    for prompt_length, length in np.array(tensors["lengths"]).tolist():
        hidden = tensors["hidden"][hidden_start : hidden_start + length - 1]  # The last token has no hidden state.
        examples.append(Example(tokens[token_start : token_start + length], prompt_length, hidden))
        token_start += length
        hidden_start += length - 1
    return examples
