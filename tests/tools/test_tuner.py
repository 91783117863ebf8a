"""The tuner, on every kind of drafter. The oracle is the engine, which drafts one position at a time."""

import json
from dataclasses import replace
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT
from support.oracles import MLX_BACKEND, PROMPT, draft_logits, linux_only
from support.tuning import EVERY_DRAFTER, core_and_tuner, write_pair

from mlxspec import _backends as backends
from mlxspec._backends.base import Backend
from mlxspec._decode.draft import Budget
from mlxspec._decode.sampling import Sampler
from mlxspec._drafters import difference
from mlxspec._drafters.block import config as block_config
from mlxspec._drafters.block.network import BlockHead
from mlxspec._drafters.heads import quantize
from mlxspec._drafters.heads.head import parameters
from mlxspec._engine.conversation import generate
from mlxspec._model.parts import weight_bytes
from mlxspec._tools.train import data, memory, ops, study
from mlxspec._tools.train import tuner as tuning
from mlxspec._tools.train.pieces import complete
from mlxspec._tools.train.score import HeldOutScore
from mlxspec._tools.train.students import BlockStudent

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
    monkeypatch.setattr("mlxspec._tools.train.students.base.OUTPUT_BLOCK", 100)
    core, tuner = core_and_tuner(pair(name), backend=MLX_BACKEND)
    tuner.go_on_from(at_random(tuner))
    student = tuner.student
    depth = min(3, len(student.depth_weights))
    drafted, expected = engines_draft(core, tuner.drafter(), PROMPT, depth)
    assert not np.allclose(expected, engines_draft(core, core.methods[0], PROMPT, depth)[1], atol=0.05)

    anchor = len(PROMPT) - 1
    (example,) = complete(tuner.study([*PROMPT, *drafted], anchor - 6, rows=5))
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
    return {name: (x.shape, x.dtype) for name, x in parameters(method.network).items()}, method.relative_cost


@pytest.mark.parametrize("name", drafters(*ONE_OF_EACH_KIND))
def test_each_kind_of_drafter_gains_acceptance_and_costs_no_more(pair, name, monkeypatch):
    monkeypatch.setattr(tuning, "RATE", 0.15)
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


@pytest.fixture
def small(pair):
    """A function that makes a tuner, and some examples for it."""
    keywords = pair("dflash2")
    core, tuner = core_and_tuner(keywords)
    return lambda: core_and_tuner(keywords)[1], examples_of(tuner, replies(core, range(2), length=12))


def assert_same(tensors, expected):
    assert tensors.keys() == expected.keys()
    assert all(mx.array_equal(tensors[name], expected[name]) for name in expected)


def test_a_step_that_is_abandoned_or_a_break_in_a_new_process_changes_nothing(small, tmp_path):
    new_tuner, examples = small
    straight, broken, resumed = new_tuner(), new_tuner(), new_tuner()
    pieces = len(list(straight.step(examples, 0)))
    assert pieces > 2 * 2 * 7  # Each of two layers' seven matrices has a piece in each direction.
    complete(straight.step(examples, 0.5))
    for done in (1, pieces // 2, pieces):
        work = broken.step(examples, 0)
        for _ in range(done):
            next(work)
        work.close()
    assert broken.steps == 0
    complete(broken.step(examples, 0))
    mx.save_safetensors(str(tmp_path / "state.safetensors"), broken.state())
    resumed.restore(mx.load(str(tmp_path / "state.safetensors")))
    complete(resumed.step(examples, 0.5))
    assert_same(resumed.state(), straight.state())


def test_states_that_overflowed_spoil_no_weight(small):
    new_tuner, examples = small
    tuner = new_tuner()
    before = tuner.state()
    examples[0].hidden[5] = mx.inf
    complete(tuner.step(examples, 0))
    assert_same(tuner.state(), before)


@pytest.mark.parametrize("name", ["eagle3_specforge", "gemma4_assistant"])
def test_a_long_conversation_is_cut_into_examples_that_had_the_whole_context(pair, name):
    core, tuner = core_and_tuner(pair(name), backend=MLX_BACKEND)
    tokens = np.random.default_rng(0).integers(200, size=31).tolist()
    (whole,) = complete(tuner.study(tokens, 14, rows=31))
    logits = core.target.forward(mx.array(tokens[:-1]), core.target.make_cache()).logits
    assert whole.choices[:, 0].tolist() == logits[13:].argmax(-1).tolist()
    examples = complete(tuner.study(tokens, 14, rows=3, size=study.ExampleSize(context=9, answer=7)))
    assert [(each.start, each.prompt_length, len(each.tokens)) for each in examples] == [
        (5, 9, 16),
        (12, 9, 16),
        (19, 9, 12),
    ]
    assert np.concatenate([each.choices[:, 0] for each in examples]).tolist() == whole.choices[:, 0].tolist()
    for each in examples:
        assert each.tokens.tolist() == tokens[each.start :][: len(each.tokens)]
        assert mx.allclose(each.hidden, whole.hidden[each.start :][: len(each.hidden)], rtol=0.02, atol=0.02)
    assert complete(tuner.study(tokens, len(tokens))) == []


def test_chance_is_no_clear_gain_and_a_real_one_is():
    rng = np.random.default_rng(0)

    def score(chance):
        return HeldOutScore(rng.random((2000, 3)) < chance, np.ones((2000, 3), bool))

    assert sum(score(0.6).clearly_beats(score(0.6)) for _ in range(100)) <= 2
    assert score(0.68).clearly_beats(score(0.6)) and not score(0.6).clearly_beats(score(0.68))
    assert score(0.5).tokens_per_round == pytest.approx(1.875, abs=0.06)


@linux_only
@given(bits=st.sampled_from([4, 8]), group=st.sampled_from([32, 64, 128]), rows=st.integers(1, 40))
def test_our_quantized_product_has_the_gradients_of_mlxs(bits, group, rows):
    words, scales, biases = mx.quantize(mx.random.normal((rows + 7, 256)), group, bits)
    x, direction = mx.random.normal((rows, 256)), mx.random.normal((rows, rows + 7))

    def results(chosen):
        product = lambda x, *affine: chosen.dot_quantized(x, words, *affine, group, bits)  # noqa: E731
        (y,), gradients = mx.vjp(product, [x, scales, biases], [direction])
        return y, *gradients

    for ours, expected in zip(results(ops.ops_for(backends.choose("auto"))), results(ops.StockOps()), strict=True):
        assert mx.linalg.norm(ours - expected) < 0.04 * mx.linalg.norm(expected)


@pytest.mark.parametrize("name", ["dflash2", "llama_tied model"])
def test_the_count_of_a_steps_memory_is_above_its_peak(pair, name):
    _, tuner = core_and_tuner(pair(name), backend=MLX_BACKEND)
    examples = examples_of(tuner, [(list(range(8)), list(range(56)))] * 3)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    complete(tuner.step(examples, 0))
    complete(tuner.score(examples))
    peak = mx.get_peak_memory() - before
    assert peak < memory.step_bytes(tuner.student, 256, 3 * 64, 3 * 64 * tuner.student.passes) < 3 * peak


def test_tuning_the_27bs_dflash2_fits_beside_it_on_a_48_gb_mac():
    settings = json.loads((ROOT / "benchmarks/qwen-27b-dflash2.json").read_text())
    head = BlockHead(block_config.read("dflash2", settings, [], "the shape"))  # Its weights stay lazy.
    head.set_dtype(mx.bfloat16)
    assert 3.8e9 < weight_bytes(head) < 3.9e9  # This is the size of the published file.
    quantize.quantize(head, 4)
    student = BlockStudent(head, SimpleNamespace(backend=Backend()))
    target_bytes = 27.0e9 * 4.5 / 8
    served_copy = weight_bytes(head)
    total = target_bytes + served_copy + memory.needed(student, settings["vocab_size"])
    assert total < 0.75 * 48 * 2**30  # macOS keeps this share resident for the GPU.
    assert sum(x.size for x in difference.nothing(student.tuned_layers()).values()) < 60e6
