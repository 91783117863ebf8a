"""Drafting across tokenizers, and trimmed output matrices."""

import json
import shutil

import numpy as np
import pytest
from support import tiny
from support.oracles import PROMPT, SETTINGS, drafts_along, reference
from support.tiny import language

import mlxspec
from mlxspec._decode.draft import Budget
from mlxspec._drafters import cross_tokenizer


@pytest.mark.parametrize(("backend", "dtype"), SETTINGS)
def test_a_draft_model_with_another_tokenizer_drafts_through_text(cli, tmp_path, backend, dtype):
    """The drafter is the target with its token ids shuffled, so as text it is always right."""
    trained = {name: x.astype(np.float32) for name, x in reference("trained").items()}
    order = np.r_[np.random.default_rng(0).permutation(248), 248:256]
    shuffled = {
        name: x[order] if name.endswith(("embed_tokens.weight", "lm_head.weight")) else x for name, x in trained.items()
    }
    target = tiny.write("qwen3_5", tmp_path / "target", dtype=dtype, edit=lambda _: trained, **language.SIZES)
    drafter = tiny.write("qwen3_5", tmp_path / "drafter", dtype=dtype, edit=lambda _: shuffled, **language.SIZES)
    tokenizer = json.loads((drafter / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    tokenizer["model"]["vocab"] = {symbol: order.tolist().index(index) for symbol, index in vocabulary.items()}
    (drafter / "tokenizer.json").write_text(json.dumps(tokenizer))

    text = bytes(language.text(*b"ab", 200)).decode()
    command = ["generate", "--model", target, "-md", drafter, "-p", text[:120], "--ignore-chat-template", "-m", 40]
    cli(*command).refused("another tokenizer", "--any-tokenizer")
    result = cli(*command, "--any-tokenizer", "--num-draft-tokens", 3, "--backend", backend, "--json").json()
    assert result["text"] == text[120:160] and result["accepted"] == result["drafted"] > 25


def test_drafting_through_text_survives_bytes_that_are_not_utf8(checkpoint, tmp_path):
    drafter = shutil.copytree(checkpoint("llama_sliding"), tmp_path / "drafter")
    tokenizer = json.loads((drafter / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"a": 98, "b": 97}
    (drafter / "tokenizer.json").write_text(json.dumps(tokenizer))
    engine = mlxspec.load(checkpoint("llama"), draft_model=drafter, any_tokenizer=True, max_tokens=80, temp=1.0, seed=2)
    assert engine.generate([200]).tokens == engine.generate([200], method="none").tokens


@pytest.mark.parametrize(("backend", "dtype"), SETTINGS)
@pytest.mark.parametrize("name", ["qwen3_5", "llama"])
@pytest.mark.matrix
def test_a_trimmed_output_scores_frequent_special_and_seen_tokens(checkpoint, name, backend, dtype):
    folder = checkpoint(name, dtype=dtype)
    options = {"draft_model": folder if name == "llama" else None, "backend": backend}
    whole = mlxspec.load(folder, **options)
    tokens = PROMPT[:6] + whole.generate(PROMPT[:6], max_tokens=6, method="none").tokens
    full, _ = drafts_along(whole, tokens, pattern=(0,))
    trimmed, result = drafts_along(mlxspec.load(folder, draft_vocab=64, **options), tokens, pattern=(0,))
    assert result.tokens == tokens[6:]
    for position, logits in trimmed.items():
        scored = sorted({*range(64), *range(248, 256), *tokens[: position + 1]})
        assert np.flatnonzero(np.isfinite(logits[0])).tolist() == scored
        assert np.abs(logits[0, scored] - full[position][0, scored]).mean() < 0.35  # 4-bit rounding; logits spread 2.5


def test_draft_vocab_is_refused_where_it_does_nothing(checkpoint, cli):
    cli("generate", "--model", checkpoint("llama"), "--draft-vocab", 64).refused("--draft-vocab")
    pair = ["--model", checkpoint("gemma4"), "-md", checkpoint("gemma4_assistant")]
    cli("generate", *pair, "--draft-vocab", 64).refused("of its own")


def test_a_drafter_with_another_tokenizer_stops_when_the_controller_says(checkpoint):
    engine = mlxspec.load(checkpoint("llama"), draft_model=checkpoint("llama"))
    method, asked = cross_tokenizer.method(engine._core.methods[0], engine._core.tokenizer, engine._core.tokenizer), []
    budget = Budget(8, stop_rule=lambda confidences: (asked.append(confidences), (True, False))[1])
    assert method.start(list(PROMPT), None).propose(budget, None).num_draft_tokens <= len(asked) == 1
