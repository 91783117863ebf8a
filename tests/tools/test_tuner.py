"""The tuner, on every kind of drafter. The oracle is the engine, which drafts one position at a time."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_map
from support.oracles import MLX_BACKEND, PROMPT, draft_logits
from support.tuning import EVERY_DRAFTER, core_and_tuner, write_pair

from mlxspec._decode.draft import Budget
from mlxspec._decode.sampling import Sampler
from mlxspec._drafters.heads.head import parameters
from mlxspec._engine.conversation import generate
from mlxspec._tools.train import data
from mlxspec._tools.train import tuner as tuning
from mlxspec._tools.train.pieces import complete

ONE_OF_EACH_KIND = [
    *("qwen3_5", "eagle", "eagle3_specforge", "peagle_specforge", "medusa_vllm", "dflash", "dflash2"),
    *("dspark_deepspec", "gemma4_assistant", "llama_tied model"),
]


def drafters(*usual):
    """Those that are not named are marked slow."""
    return [name if name in usual else pytest.param(name, marks=pytest.mark.slow) for name in EVERY_DRAFTER]


@pytest.fixture
def pair(checkpoint, tmp_path):
    return lambda name: write_pair(name, checkpoint, tmp_path / "base")


def engines_draft(core, method, tokens, depth):
    """The draft after `tokens`, and its logits."""
    tokens = list(tokens)
    cache = core.target.make_cache()
    drafter = method.start(tokens, cache)
    drafter.observe(core.target.forward(mx.array(tokens[:-1]), cache).hidden)
    sampler = Sampler(core.defaults, core.target.vocab_size, tokens)
    draft = drafter.propose(Budget(depth), sampler)
    return draft.tokens.tolist()[1:], draft_logits(draft)


def at_random(tuner):
    return {name: 0.05 * mx.random.normal(x.shape) for name, x in tuner.difference().items()}


@pytest.mark.parametrize("name", drafters(*ONE_OF_EACH_KIND, "deepseek_v3", "eagle3_sliding", "dspark_nvidia"))
def test_a_tuner_learns_from_the_logits_that_the_engine_drafts_with(pair, name, monkeypatch):
    core, tuner = core_and_tuner(pair(name), backend=MLX_BACKEND)
    tuner.go_on_from(at_random(tuner))
    student = tuner.student
    depth = min(3, len(student.depth_weights))
    drafted, expected = engines_draft(core, tuner.drafter(), PROMPT, depth)
    assert not np.allclose(expected, engines_draft(core, core.methods[0], PROMPT, depth)[1], atol=0.05)

    anchor = len(PROMPT) - 1
    (example,) = complete(tuner.study([*PROMPT, *drafted], anchor, rows=5))
    # A draft must not see the target's later states, so those are noise. Nor may it see another example.
    example.hidden[anchor:] = mx.random.normal(example.hidden[anchor:].shape)
    other = replace(example, tokens=example.tokens[::-1], hidden=example.hidden[::-1])
    complete(tuner.score([example]))
    found, positions = student.logits(data.pad([other, example]), None, step=0)
    ids = np.arange(256) if student.draft_ids is None else np.array(student.draft_ids)
    for ours, theirs in zip(found, expected[:, ids], strict=False):
        kept = np.isfinite(theirs)  # A selector or a cluster leaves tokens out, and shifts the others alike.
        errors = np.array(ours[1, positions.tolist().index(anchor - 1)])[kept] - theirs[kept]
        assert errors.std() < 0.02 * theirs[kept].std()


def replies(core, seeds, length=24):
    prompts = [np.random.default_rng(seed).integers(97, 100, 4).tolist() for seed in seeds]
    return [(prompt, generate(core, prompt, method="none", max_tokens=length, temp=0).tokens) for prompt in prompts]


def examples_of(tuner, conversations):
    return [each for prompt, reply in conversations for each in complete(tuner.study(prompt + reply, len(prompt)))]


def layout(method):
    return tree_map(lambda x: (x.shape, x.dtype), parameters(method.network)), method.relative_cost


@pytest.mark.parametrize("name", drafters(*ONE_OF_EACH_KIND))
def test_each_kind_of_drafter_gains_acceptance_and_costs_no_more(pair, name, monkeypatch):
    monkeypatch.setattr(tuning, "RATE", 0.1)
    monkeypatch.setattr(tuning, "WARM_UP_STEPS", 1)
    core, tuner = core_and_tuner(pair(name))
    conversations = replies(core, range(2))
    examples = examples_of(tuner, conversations)
    before = complete(tuner.score(examples))
    while complete(tuner.score(examples)).acceptance[0] < before.acceptance[0] + 0.17:
        assert tuner.steps < 60
        for _ in range(6):
            complete(tuner.step(examples, 0))
    tuned = tuner.drafter()

    def accepted(method):
        variant = core.variant([method], num_draft_tokens=1, max_tokens=24, temp=0)
        results = [generate(variant, prompt) for prompt, _ in conversations]
        assert [result.tokens for result in results] == [reply for _, reply in conversations]
        return sum(result.accepted for result in results) / sum(result.drafted for result in results)

    assert accepted(tuned) > accepted(core.methods[0]) + 0.1
    assert layout(tuned) == layout(core.methods[0])
