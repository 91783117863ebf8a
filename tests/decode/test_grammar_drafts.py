"""Drafts under a schema. The tiny models' tokens are bytes, so a path is legal if it starts one of the answers."""

import json

import mlx.core as mx
import numpy as np
import pytest
from support.oracles import PROMPT
from support.tiny import block_heads

import mlxspec
from mlxspec._decode.accept import rejection_sample
from mlxspec._decode.candidates import Candidates
from mlxspec._decode.draft import Draft
from mlxspec._decode.loop import Decoder
from mlxspec._decode.sampling import Sampler
from mlxspec._drafters import cross_tokenizer
from mlxspec._options import Options

CITIES = ["Oslo", "Rome", "Riga"]
SCHEMA = {
    "type": "object",
    "properties": {"departure": {"enum": CITIES}, "destination": {"enum": CITIES}},
    "required": ["departure", "destination"],
}
ANSWERS = [json.dumps({"departure": a, "destination": b}).encode() for a in CITIES for b in CITIES]
MISLEADING = [*PROMPT, *b'{"departure": "Paris", "delay": "Rennes"}']
DRAFTING = {
    "auto": ("llama", None, {}),
    "lookup": ("llama", None, {"method": "ngram", "num_draft_tokens": 7}),
    "head and lookup": ("qwen3_5", None, {}),
    "head": ("qwen3_5", None, {"num_draft_tokens": 3}),
    "head's tree": ("qwen3_5", None, {"num_draft_tokens": 3, "tree_nodes": 6}),
    "trimmed draft model": ("llama", "llama_tied", {"num_draft_tokens": 3, "draft_vocab": 64}),
    "other tokenizer": ("llama", "llama_tied", {"num_draft_tokens": 3}),
    "block": ("qwen3_5", "dflash2", {"num_draft_tokens": 3}),
    "block's tree": ("qwen3_5", "dflash2", {"num_draft_tokens": 3, "tree_nodes": 6}),
}
SLOW = ("head", "head's tree", "head and lookup")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] if name in SLOW else []) for name in DRAFTING]
)
def test_every_row_is_legal_and_forced_text_is_drafted(checkpoint, tmp_path, monkeypatch, name):
    target, drafter, settings = DRAFTING[name]
    if drafter:
        drafter = block_heads.write(drafter, tmp_path) if drafter == "dflash2" else checkpoint(drafter)
    engine = mlxspec.load(checkpoint(target), draft_model=drafter, json_schema=SCHEMA, **settings)
    core = engine._core
    if name == "other tokenizer":
        core.methods[0] = cross_tokenizer.method(core.methods[0], core.tokenizer, core.tokenizer)
    verify = Decoder.verify

    def checked(decoder, requests, plans, drafts):
        (request,) = requests
        (draft,) = drafts
        tokens = draft.tokens.tolist()
        for row in range(1, len(tokens)):
            path = draft.tree.path(row) if draft.tree else range(row + 1)
            text = bytes(request.reply.tokens + [tokens[place] for place in path[1:]]).removesuffix(b"\xff")
            assert any(answer.startswith(text) for answer in ANSWERS), text
        return verify(decoder, requests, plans, drafts)

    monkeypatch.setattr(Decoder, "verify", checked)
    for sampling in ({}, {"temp": 1.0, "top_k": 20, "seed": 3}, {"temp": 1.0, "top_k": 20}):
        core.forget_replies()
        result = engine.generate(MISLEADING, **sampling)
        assert result.text.encode() in ANSWERS
        # The controller times plain steps first, and chooses by this machine's clock.
        assert result.rounds <= (15 if settings else 40) and result.accepted > 0
        if "seed" in sampling or not sampling:
            assert result.tokens == engine.generate(MISLEADING, method="none", tree_nodes=0, **sampling).tokens


def test_a_sampled_chain_with_looked_up_tokens_after_it_has_the_targets_distribution():
    p = np.array([[0.5, 0.3, 0.2], [0.1, 0.6, 0.3], [0.3, 0.3, 0.4]])
    q = np.array([0.2, 0.2, 0.6])
    rng = np.random.default_rng(0)
    sampler = Sampler(Options(temp=1.0), 3, [0])
    sampler._seed = 0
    counts = np.zeros((3, 3))
    for first in rng.choice(3, 600, p=q).tolist():
        tokens = [first, (first + 1) % 3]
        draft = Draft(mx.array([0, *tokens]), Candidates(mx.array(np.log(q))[None]))
        for row, token in enumerate(rejection_sample(draft, mx.array(np.log(p)), sampler, 0).tolist()):
            counts[row, token] += 1
            if tokens[row : row + 1] != [token]:
                break
    expected = p * counts.sum(axis=1, keepdims=True)
    assert ((counts - expected) ** 2 / expected).sum() < 22.5  # Chi-squared's 99.9th percentile at 6 degrees.
