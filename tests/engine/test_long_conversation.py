"""A coding agent's long session on models whose state cannot be cut, under templates that rewrite its history."""

from pathlib import Path

import pytest
from support.batching import Batch
from support.conversations import SYSTEM, TOOLS, assistant, result, shared_length, user
from support.dialects import model
from support.oracles import END

from mlxspec._api import load_core
from mlxspec._engine.conversation import generate

TURNS, STEPS = 10, 5


def requests_of_a_session():
    messages = [SYSTEM]
    for turn in range(TURNS):
        messages.append(user(f"Task {turn}."))
        for step in range(turn * STEPS, (turn + 1) * STEPS):
            yield list(messages)
            call = assistant(calls=[("run", {"text": "ls"})], reasoning=f"Step {step} needs a look.", step=step)
            messages += [call, result(f"Output {step}.", step=step)]
        yield list(messages)
        messages.append(assistant("Done.", reasoning="That was all."))


@pytest.mark.parametrize(
    ("name", "own", "published"), [("qwen3_5", "qwen3_8", "qwen3_6"), ("gemma4", "gemma4", "gemma4_31b_2026-07")]
)
def test_no_request_prefills_much_that_an_earlier_one_had(checkpoint, pytestconfig, name, own, published):
    folder = pytestconfig.getoption("--templates")
    chat = model(Path(folder, f"{published}.jinja") if folder else own)
    shallow = {"num_hidden_layers": 2, "full_attention_interval": 2} if name == "qwen3_5" else {}
    core = load_core(checkpoint(name, vocab_size=320, max_position_embeddings=20_000, **shallow))
    batch = Batch(core, conversations=10)
    earlier, wasted = [], []
    for number, messages in enumerate(requests_of_a_session()):
        prompt = chat.encode(messages, TOOLS[:1], thinking=True)
        request = batch.ask(prompt.tokens, 2, checkpoints=chat.prompts.boundaries(prompt))
        shared = max((shared_length(prompt.tokens, tokens) for tokens in earlier[-STEPS - 2 :]), default=0)
        wasted.append(shared - request.cached_tokens)
        earlier.append(prompt.tokens)
        if number in (STEPS + 1, 2 * STEPS + 3):
            assert request.reply.tokens == generate(core, prompt.tokens, max_tokens=2, logit_bias={END: -100}).tokens
    assert len(earlier[STEPS]) - len(earlier[0]) > 256  # So a checkpoint that was lost in a tool loop would show.
    assert len(wasted) == TURNS * (STEPS + 1) and max(wasted) <= 256
