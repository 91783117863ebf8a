"""EAGLE, EAGLE-3, P-EAGLE, Medusa and DFlash, in each layout that they are published in."""

import json
import os
import pickle
import zipfile

import mlx.core as mx
import numpy as np
import pytest
from support import DATA
from support.oracles import (
    MARGIN,
    MLX_BACKEND,
    PROMPT,
    SETTINGS,
    assert_drafts_match,
    assert_follows,
    draft_logits,
    drafts_along,
    plain,
    reference,
    sequence_of,
)
from support.tiny import heads

import mlxspec
from mlxspec._api import load_core
from mlxspec._checkpoint import pickled
from mlxspec._decode.draft import Budget
from mlxspec._decode.sampling import Sampler
from mlxspec._engine.conversation import Conversation

RAW = ["-p", bytes(PROMPT).decode(), "--ignore-chat-template", "-m", 12, "--json"]


@pytest.fixture
def target(checkpoint):
    return checkpoint("qwen3", **heads.TARGET)


@pytest.mark.parametrize("name", heads.HEADS)
@pytest.mark.matrix
def test_draft_logits_match_the_reference(target, tmp_path, name, backend):
    engine = mlxspec.load(target, draft_model=heads.write(name, tmp_path), backend=backend, prefill_step_size=2)
    assert_drafts_match(engine, reference(f"head_{name}"))


# Types and back ends depend on the method, and names and files on the layout.
ONE_OF_EACH_METHOD = ["eagle", "eagle3_1_speculators", "peagle_specforge", "medusa", "dflash"]


@pytest.mark.parametrize("name", [name for name in heads.HEADS if name not in ONE_OF_EACH_METHOD])
def test_each_layout_gives_plain_tokens_through_the_command_line(checkpoint, cli, tmp_path, name):
    assert_plain_tokens(checkpoint, cli, tmp_path, name, MLX_BACKEND, "bfloat16")


@pytest.mark.parametrize(("backend", "dtype"), SETTINGS)
@pytest.mark.parametrize("name", ONE_OF_EACH_METHOD)
@pytest.mark.matrix
def test_each_method_gives_plain_tokens_in_each_type(checkpoint, cli, tmp_path, name, backend, dtype):
    assert_plain_tokens(checkpoint, cli, tmp_path, name, backend, dtype)


def assert_plain_tokens(checkpoint, cli, tmp_path, name, backend, dtype):
    target = checkpoint("qwen3", dtype=dtype, **heads.TARGET)
    head = heads.write(name, tmp_path / "head", dtype="float16" if dtype == "bfloat16" else "bfloat16")
    assert cli("convert", "--hf-path", head, "--mlx-path", tmp_path / "small", "-q").status == 0
    command = ["generate", "--model", target, "--backend", backend, *RAW]
    oracle = plain(target, count=12) if backend == MLX_BACKEND else None
    expected = oracle or cli(*command, "--method", "none").json()["tokens"]
    for flags in (["-md", head, "--num-draft-tokens", 3], ["-md", tmp_path / "small", "--tree-nodes", 5]):
        result = cli(*command, *flags).json()
        assert result["method"] == heads.HEADS[name][0] and result["drafted"] > 0
        if oracle:
            assert_follows(result["tokens"], oracle, MARGIN[dtype])
        else:
            assert result["tokens"] == expected

    conversation = Conversation(load_core(target, draft_model=head, backend=backend), max_tokens=3, num_draft_tokens=1)
    list(conversation.stream(PROMPT))
    (drafter,) = sequence_of(conversation).drafters.by_name.values()
    if name.startswith("dflash") and dtype == "float16":
        dtype = "bfloat16"  # Block heads can overflow float16.
    for cache in getattr(drafter, "caches", []):
        assert cache.keys.dtype == (getattr(mx, dtype) if backend == MLX_BACKEND else mx.float32)


@pytest.mark.parametrize("name", heads.HEADS)
def test_convert_quantizes_a_head_and_keeps_its_drafts(target, cli, tmp_path, name):
    head = heads.write(name, tmp_path / "head")
    assert cli("convert", "--hf-path", head, "--mlx-path", tmp_path / "small", "-q", "--q-bits", 8).status == 0
    assert any(key.endswith(".scales") for key in mx.load(str(tmp_path / "small/model.safetensors")))
    stored = reference(f"head_{name}")
    seen, _ = drafts_along(
        mlxspec.load(target, draft_model=tmp_path / "small", backend="stock"), stored["tokens"].tolist()
    )
    np.testing.assert_allclose(seen[6][0], stored["draft_logits"][0, 0], atol=0.5)


@pytest.mark.parametrize("name", ["eagle3_speculators", "peagle_specforge", "dflash", "medusa"])
def test_a_warm_cache_drafts_as_a_cold_one(target, tmp_path, name):
    engine = mlxspec.load(target, draft_model=heads.write(name, tmp_path), max_tokens=6)
    conversation, branch = Conversation(engine._core), [*PROMPT[:9], 1, 2]
    list(conversation.stream(PROMPT))

    def first_draft(talk):
        next(talk.stream(branch))
        sampler = Sampler(talk.options, 256, sequence_of(talk).tokens)
        return draft_logits(sequence_of(talk).drafters.propose(sequence_of(talk).methods[0], Budget(3), sampler))

    np.testing.assert_allclose(first_draft(conversation), first_draft(Conversation(engine._core)), atol=1e-3)


def without(name):
    return lambda tensors: {key: x for key, x in tensors.items() if key != name}


@pytest.mark.parametrize(
    ("name", "edit", "words"),
    [
        ("eagle", without("layers.0.mlp.up_proj.weight"), ["layers.0.mlp.up_proj.weight", "missing"]),
        ("eagle3_original", without("midlayer.hidden_norm.weight"), ["midlayer.hidden_norm.weight", "missing"]),
        ("eagle3_specforge", without("d2t"), ["d2t", "missing"]),
        ("eagle3_specforge", lambda tensors: tensors | {"d2t": tensors["d2t"] + 200}, ["d2t", "outside"]),
        ("peagle_speculators", without("mask_hidden"), ["mask_hidden", "missing"]),
        ("medusa_vllm", without("lm_heads.1.weight"), ["lm_heads.1.weight", "missing"]),
        ("dflash", without("hidden_norm.weight"), ["hidden_norm.weight", "missing"]),
    ],
)
def test_a_bad_head_is_refused_by_tensor(target, cli, tmp_path, name, edit, words):
    cli("generate", "--model", target, "-md", heads.write(name, tmp_path, edit=edit)).refused(*words)


@pytest.mark.parametrize("name", ["eagle", "eagle3_speculators", "medusa", "dflash"])
def test_a_head_for_another_model_is_refused(checkpoint, cli, tmp_path, name):
    wider = checkpoint("qwen3", hidden_size=128, **heads.TARGET)
    outcome = cli("generate", "--model", wider, "-md", heads.write(name, tmp_path))
    outcome.refused("another model")
    if name in ("eagle3_speculators", "dflash"):
        cli("generate", "--model", checkpoint("qwen3"), "-md", tmp_path).refused("layers", "another model")


def test_a_file_that_pytorch_wrote_is_read():
    tensors = pickled.read_tensors(DATA / "reference" / "torch_zip.pt")
    assert {name: (x.tolist(), x.dtype) for name, x in tensors.items()} == {
        "a": ([[0, 1, 2], [3, 4, 5]], mx.float32),
        "b": ([[0, 3], [1, 4], [2, 5]], mx.float32),
        "c": ([2, 3, 4], mx.bfloat16),
        "d": ([0, 1, 2], mx.int64),
        "e": ([True, False], mx.bool_),
        "f": ([0, 1], mx.float16),
    }


def test_a_pickles_code_never_runs(target, cli, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    file = heads.write("medusa", tmp_path / "head") / "medusa_lm_head.pt"
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("head/data.pkl", pickle.dumps({"0.1.weight": MakesAFolder()}))
    cli("generate", "--model", target, "-md", file.parent).refused("mkdir", "only plain tensors")
    file.write_bytes(pickle.dumps(MakesAFolder()))
    cli("generate", "--model", target, "-md", file.parent).refused("not a zip file", "safetensors")
    assert not (tmp_path / "ran").exists()


def test_a_pickled_tensor_cannot_reach_outside_its_storage(tmp_path):
    with zipfile.ZipFile(tmp_path / "short.pt", "w") as archive:
        archive.writestr("short/data.pkl", heads.pickled_state_dict({"a": mx.zeros((4, 4))}))
        archive.writestr("short/data/0", bytes(60))
    with pytest.raises(mlxspec.MlxspecError, match="outside its storage"):
        pickled.read_tensors(tmp_path / "short.pt")


def test_a_setting_that_the_config_lacks_is_named(target, cli, tmp_path):
    head = heads.write("peagle_specforge", tmp_path)
    (head / "peagle_config.json").write_text(json.dumps({}))
    cli("generate", "--model", target, "-md", head).refused("mask_token_id")
