"""MTP heads and assistants. A broken head is only slow, so their logits are compared with other implementations'."""

import itertools

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from support import tiny
from support.oracles import (
    MARGIN,
    MLX_BACKEND,
    PROMPT,
    SETTINGS,
    assert_drafts_match,
    assert_follows,
    plain,
    reference,
    script,
    sequence_of,
)
from support.tiny import language

import mlxspec
from mlxspec._api import load_core
from mlxspec._checkpoint.language_model import open_folder
from mlxspec._config import LoadConfig
from mlxspec._drafters.assistant import drafter as assistant
from mlxspec._drafters.loading import LocalDrafter, open_drafter
from mlxspec._drafters.mtp import drafter as mtp
from mlxspec._drafters.vocabulary import whole
from mlxspec._engine.conversation import Conversation

PAIRS = {name: (name, None) for name in tiny.MTP} | {name: (target, name) for name, target in tiny.ASSISTANTS.items()}


def load(checkpoint, name, backend="stock", **options):
    target, drafter = (part and checkpoint(part, **options) for part in PAIRS[name])
    return mlxspec.load(target, draft_model=drafter, backend=backend)


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.matrix
def test_draft_logits_match_the_reference_after_accepts_and_rejects(checkpoint, name, backend):
    assert_drafts_match(load(checkpoint, name, backend), reference(name), "_residual" if name == "mimo" else "")


@pytest.mark.parametrize(
    ("name", "suffix"),
    [
        ("deepseek_v3", "_prenorm"),
        ("glm4_moe", "_prenorm"),
        ("mimo", ""),
        ("gemma4_assistant", "_next_position"),
        ("gemma4_dense_assistant", "_next_position"),
    ],
)
def test_where_implementations_disagree_the_other_is_reachable(checkpoint, name, suffix):
    engine = load(checkpoint, name)
    target, drafter = (part and checkpoint(part) for part in PAIRS[name])
    head = open_drafter(LocalDrafter(name, drafter), open_folder(target, name), LoadConfig()).network
    engine._core.target.adopt(head)
    if drafter:
        engine._core.methods[0] = assistant.method(head, engine._core.target, shift=1)
    else:
        engine._core.methods[0] = mtp.method(
            head, engine._core.target, whole(engine._core.target.output_matrix), head.family.other_wiring
        )
    assert_drafts_match(engine, reference(name), suffix)
    with pytest.raises(AssertionError):
        assert_drafts_match(load(checkpoint, name), reference(name), suffix)


@pytest.mark.parametrize(("backend", "dtype"), SETTINGS)
@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.matrix
def test_convert_then_generate_gives_plain_tokens(checkpoint, cli, tmp_path, name, bits, backend, dtype):
    target, drafter = (part and tmp_path / part for part in PAIRS[name])
    for folder in filter(None, (target, drafter)):
        source = checkpoint(folder.name, dtype="bfloat16", shards=3)
        assert (
            cli("convert", "--hf-path", source, "--mlx-path", folder, "--dtype", dtype, *["-q"] * bool(bits)).status
            == 0
        )
    flags = ["-p", bytes(PROMPT).decode(), "--ignore-chat-template", "-m", 16, "--backend", backend, "--json"]
    flags += ["--num-draft-tokens", 3]
    result = cli("generate", "--model", target, *(["-md", drafter] if drafter else []), *flags).json()
    assert result["method"] == ("assistant" if drafter else "mtp") and result["drafted"] > 0

    engine = mlxspec.load(target, draft_model=drafter, backend=backend, max_tokens=16, num_draft_tokens=3)
    experts_in_16_bits = not bits and dtype != "float32" and any("experts" in k for k in tiny.tensors(target.name))
    if backend == MLX_BACKEND and not experts_in_16_bits:  # which mlx-lm cannot run on a CPU
        assert_follows(result["tokens"], plain(target, count=16), MARGIN[dtype])

    # The second start falls inside the first block of drafts.
    for start in (5000, 0, len(PROMPT) + 2):
        setting = {"kv_bits": 8, "quantized_kv_start": start}
        expected = engine.generate(PROMPT, method="none", **setting).tokens
        conversation = Conversation(engine._core, **setting)
        drafted = list(conversation.stream(PROMPT))[-1].result.tokens
        methods = engine._core.methods
        accepted = script(engine, PROMPT + expected, (4, 1)).generate(PROMPT, **setting).tokens
        engine._core.methods = methods
        assert sequence_of(conversation).cache.quantized == (start < 5000)
        for tokens in (drafted, accepted):
            assert_same(engine, tokens, expected, 0 if backend != MLX_BACKEND else MARGIN[dtype])
    if backend == MLX_BACKEND and not drafter:
        assert sequence_of(conversation).drafters.by_name["mtp"].caches[0].keys.dtype == getattr(mx, dtype)


def assert_same(engine, tokens, expected, margin):
    if tokens != expected:
        assert margin, "on our kernels the tokens must be equal"
        logits = engine._core.target.forward(mx.array(PROMPT + expected), engine._core.target.make_cache()).logits
        assert_follows(tokens, (expected, np.array(logits[len(PROMPT) - 1 :].astype(mx.float32))), margin)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4_assistant"])
def test_a_head_takes_its_targets_dtype(checkpoint, tmp_path, name):
    target = checkpoint(PAIRS[name][0], dtype="float16")
    source = checkpoint(name, bits=4, dtype="bfloat16")
    config = LoadConfig().updated(method="auto" if PAIRS[name][1] else "mtp")
    opened = open_drafter(LocalDrafter(name, source), open_folder(target, name), config)
    opened.finish(load_core(target, backend="stock", method="none").target)
    kinds = {array.dtype for _, array in tree_flatten(opened.network.parameters())}
    assert {kind for kind in kinds if mx.issubdtype(kind, mx.floating)} == {mx.float16}


@pytest.mark.parametrize("step", [1, 3])
def test_the_heads_cache_is_filled_during_prefill(checkpoint, step):
    engine = load(checkpoint, "qwen3_5")
    engine._core.defaults = engine._core.defaults.updated({"prefill_step_size": step})
    assert_drafts_match(engine, reference("qwen3_5"))
    conversation = Conversation(engine._core)
    next(conversation.stream(PROMPT))
    assert sequence_of(conversation).drafters.by_name["mtp"].rows == len(PROMPT) - 1


@pytest.mark.parametrize("method", [pytest.param("none", marks=pytest.mark.slow), "mtp"])
def test_the_pending_graph_and_memory_stay_flat(checkpoint, tmp_path, method):
    engine = mlxspec.load(checkpoint("qwen3_5"), method=method, num_draft_tokens=1)
    conversation = Conversation(engine._core, max_tokens=5001 if method == "none" else 1001)
    stream, samples = conversation.stream(PROMPT), []
    conversation.request.reply.end_tokens.clear()
    for _ in range(4):
        assert len(list(itertools.islice(stream, conversation.options.max_tokens // 4))) >= 250
        sequence = sequence_of(conversation)
        caches = sequence.cache.arrays()
        for drafter in sequence.drafters.by_name.values():
            caches += [drafter.caches[0].keys, drafter.caches[0].values]
        mx.export_to_dot(str(tmp_path / "pending.dot"), *caches)
        mx.synchronize()
        samples.append(
            ((tmp_path / "pending.dot").read_text().count("->"), mx.get_active_memory() - sum(x.nbytes for x in caches))
        )
    edges, memory = zip(*samples, strict=True)
    assert max(edges) < 400
    assert max(memory) - min(memory) < 500_000


@pytest.mark.parametrize(("backend", "dtype"), SETTINGS)
@pytest.mark.parametrize("quantize", [[], ["-q"]])
@pytest.mark.matrix
def test_a_head_trained_on_a_synthetic_language_is_accepted(cli, tmp_path, quantize, backend, dtype):
    trained = {name: x.astype(np.float32) for name, x in reference("trained").items()}
    source = tiny.write("qwen3_5", tmp_path / "source", dtype=dtype, edit=lambda _: trained, **language.SIZES)
    assert cli("convert", "--hf-path", source, "--mlx-path", tmp_path / "out", *quantize).status == 0
    for start in (b"ab", b"hc"):
        text = bytes(language.text(*start, 32)).decode()
        flags = ["-p", text[:4], "--ignore-chat-template", "-m", 28, "--backend", backend, "--json"]
        flags += ["--num-draft-tokens", 3]
        result = cli("generate", "--model", tmp_path / "out", *flags).json()
        assert (result["text"], result["method"]) == (text[4:], "mtp")
        assert result["accepted"] >= 0.9 * result["drafted"] > 15
