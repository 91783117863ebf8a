"""Decoding after images in tiny models, against transformers' processors and models."""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from support.batching import Batch
from support.oracles import END, MLX_BACKEND, reference, script
from support.seeing import needs_the_extra, slow, user
from support.tiny import block_heads, heads, seeing

import mlxspec
from mlxspec._decode.draft import Draft, Drafter, DrafterSpec
from mlxspec._model.images import FIRST_IMAGE_ID
from mlxspec._model.tree import Tree

pytestmark = needs_the_extra
SETTINGS = {"max_tokens": 16, "logprobs": 5}
ONE_OF_EACH = ["qwen3_5", "gemma4_dense", "smolvlm"]


def assert_matches(tokens, logprobs, name):
    stored = reference(f"seeing_{name}")
    assert tokens == stored["reply"].tolist()
    logits = stored["logits"].astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))
    for found, row in zip(logprobs, expected, strict=True):
        likeliest, values = zip(*found.top_logprobs, strict=True)
        np.testing.assert_allclose(values, row[list(likeliest)], atol=2e-3)


def assert_replies_as_transformers(engine, name, **options):
    result = engine.generate(seeing.conversation(), **SETTINGS | options)
    assert_matches(result.tokens, result.logprobs, name)
    return result


def encoded(engine, messages=None):
    return engine._core.encode(messages or seeing.conversation(), engine._core.defaults)


@pytest.mark.matrix
@pytest.mark.parametrize("name", seeing.MODELS)
def test_two_images_give_the_tokens_and_logits_of_transformers(seer, name, backend):
    engine = mlxspec.load(seer(name), method="none", backend=backend)
    ours = [token if token < FIRST_IMAGE_ID else seeing.PLACEHOLDER for token in encoded(engine).tokens]
    assert ours == reference(f"seeing_{name}")["prompt"].tolist()
    assert_replies_as_transformers(engine, name)


@pytest.mark.parametrize("name", [*ONE_OF_EACH[:2], *slow("smolvlm", "gemma4")])
def test_a_chunk_may_end_anywhere_near_an_image(seer, name):
    engine = mlxspec.load(seer(name), method="none")
    first = encoded(engine).images.spans[0]
    for step in (first.start - 1, first.start, first.start + 1, first.end - 1, first.end):
        engine.clear_cache()
        assert assert_replies_as_transformers(engine, name, prefill_step_size=step).cached_tokens == 0


@pytest.mark.matrix
@pytest.mark.parametrize("method", ["none", "auto"])
@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4_moe", "gemma4", "gemma4_unified"])
def test_an_image_after_a_cached_one_gives_the_same_logits_and_only_it_is_encoded(seer, encodings, name, method):
    engine = mlxspec.load(seer(name), method=method)
    engine.generate(seeing.conversation()[:1], max_tokens=3)
    result = assert_replies_as_transformers(engine, name)
    assert result.cached_tokens >= encoded(engine).images.spans[0].end
    assert len(encodings) == len(set(encodings)) == 2


@pytest.mark.parametrize("name", ONE_OF_EACH[:2])
def test_a_tower_in_16_bits_computes_in_16_bits(seer, name):
    engines = [
        mlxspec.load(seer(name, **kind), backend=MLX_BACKEND, method="none") for kind in ({}, {"dtype": "bfloat16"})
    ]
    exact, rounded = (encoded(engine).images.spans[1].encode() for engine in engines)
    assert rounded.dtype == mx.bfloat16 and mx.abs(rounded - exact).max() < 0.05 * mx.abs(exact).max()


class Forking(Drafter):
    """Its tree has the true tokens, each after a wrong sibling, so a node's place is never its depth."""

    def __init__(self, truth, tokens, cache):
        super().__init__(tokens, cache)
        self.truth = truth

    def propose(self, budget, sampler):
        tokens, parents = [self.tokens[-1]], [-1]
        for token in (self.truth[len(self.tokens) :] + [END] * 3)[: budget.depth]:
            parents += [len(tokens) - 1] * 2
            tokens += [(token + 1) % 248, token]
        return Draft(mx.array(tokens), tree=Tree(parents))


@pytest.mark.matrix
@pytest.mark.parametrize("shape", ["chain", "tree"])
def test_drafts_are_verified_at_the_right_positions(seer, shape, backend):
    name = "qwen3_5_moe"
    engine = mlxspec.load(seer(name), backend=backend, num_draft_tokens=3)
    truth = encoded(engine).tokens + reference(f"seeing_{name}")["reply"].tolist()
    if shape == "chain":
        script(engine, truth, pattern=(3, 1, 0, 2))
    else:
        engine._core.methods.insert(0, DrafterSpec("forking", 3, partial(Forking, truth)))
    assert assert_replies_as_transformers(engine, name).accepted >= 6


@pytest.mark.matrix
@pytest.mark.parametrize("drafting", [{"num_draft_tokens": 2, "tree_nodes": 4}, {"method": "none"}], ids=str)
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_requests_with_images_of_their_own_and_with_none_share_passes(seer, monkeypatch, name, drafting):
    engine = mlxspec.load(seer(name), **{"method": "suffix" if name != "qwen3_5" else "mtp"} | drafting)
    prompts = [[user(seeing.picture(3, 24, 90), "Say.")], "Only text.", seeing.conversation()]
    alone = [engine.generate(prompt, max_tokens=16, logit_bias={END: -100}).tokens for prompt in prompts[:2]]

    target, sizes = engine._core.target, []
    shared_pass = target.shared_pass
    monkeypatch.setattr(target, "shared_pass", lambda blocks: sizes.append(len(blocks)) or shared_pass(blocks))
    batch = Batch(engine._core)
    requests = [batch.send(prompt, **SETTINGS) for prompt in prompts]
    batch.finish(*requests)
    assert max(sizes) == 3
    assert [request.reply.tokens for request in requests[:2]] == alone
    assert_matches(requests[2].reply.tokens, requests[2].reply.logprobs, name)


DRAFTERS = {
    "mtp": ("qwen3_5", lambda checkpoint, folder: None),
    "assistant": ("gemma4", lambda checkpoint, folder: checkpoint("gemma4_assistant")),
    "dflash2": ("gemma4_dense", lambda checkpoint, folder: block_heads.write("dflash2_gemma", folder)),
    "dspark": ("qwen3_5", lambda checkpoint, folder: block_heads.write("dspark_qwen3_5", folder)),
    "eagle": ("smolvlm", lambda checkpoint, folder: heads.write("eagle", folder)),
    "medusa": ("smolvlm", lambda checkpoint, folder: heads.write("medusa", folder)),
    "draft-model": ("qwen3_5", lambda checkpoint, folder: seeing.write("qwen3_5_moe", folder)),
}


@pytest.mark.parametrize("method", DRAFTERS)
def test_every_drafter_drafts_after_images_and_they_still_reach_the_model(seer, checkpoint, tmp_path, method):
    name, drafter = DRAFTERS[method]
    engine = mlxspec.load(seer(name), draft_model=drafter(checkpoint, tmp_path), prefill_step_size=24)
    for budget in ({"num_draft_tokens": 3}, {"num_draft_tokens": 2, "tree_nodes": 4}):
        result = assert_replies_as_transformers(engine, name, **budget)
        assert result.method == method and result.drafted >= 10


def test_a_draft_model_with_another_tokenizer_drafts_after_images(seer, checkpoint):
    engine = mlxspec.load(seer("qwen3_5"), draft_model=checkpoint("llama"), any_tokenizer=True, num_draft_tokens=3)
    assert assert_replies_as_transformers(engine, "qwen3_5").drafted


def with_a_copy_for_a_head(tensors):
    """The target is one attention layer with no use for positions. The head runs that layer on the embeddings."""
    model = "model.language_model"
    table = tensors[f"{model}.embed_tokens.weight"]
    table /= np.sqrt((table**2).mean(axis=1, keepdims=True))
    for name in ("linear_attn.out_proj", "mlp.down_proj"):
        tensors[f"{model}.layers.0.{name}.weight"] *= 0
    tensors[f"{model}.layers.1.self_attn.q_norm.weight"][:16] = -1  # These are the channels that are turned.
    layer = {key.replace(f"{model}.layers.1", "mtp.layers.0"): x for key, x in tensors.items() if "layers.1." in key}
    head = {"fc": np.eye(64, 128), "pre_fc_norm_embedding": np.zeros(64), "norm": tensors[f"{model}.norm.weight"]}
    return tensors | layer | {f"mtp.{name}.weight": x.astype(np.float32) for name, x in head.items()}


def test_a_head_that_is_right_by_construction_stays_accepted_after_an_image(tmp_path):
    """It attends to the image as the target does, so it is right only if it gets the image's embeddings."""
    folder = seeing.write("qwen3_5", tmp_path, edit=with_a_copy_for_a_head, num_hidden_layers=2)
    engine = mlxspec.load(folder, num_draft_tokens=3, max_tokens=60, prefill_step_size=50, logit_bias={END: -100})
    question = user(seeing.picture(1, 120, 120), "What is it?")
    for messages in ([question], [question, {"role": "assistant", "content": "Squares."}, user("Sure?")]):
        result = engine.generate(messages)
        assert result.method == "mtp" and result.accepted >= 0.9 * result.drafted
    assert result.cached_tokens > 225


def test_a_draft_model_reads_the_text_alone_and_keeps_its_cache_across_an_image(seer):
    """Its drafts after images are those that it makes after the same text with none."""
    engine = mlxspec.load(seer("smolvlm"), draft_model=seer("smolvlm", seed=1), num_draft_tokens=3)
    batch = Batch(engine._core)
    batch.ask(seeing.conversation(), max_tokens=8)
    request = batch.send([*seeing.conversation(), {"role": "assistant", "content": "No."}, user("Why?")], 8)
    while not request.reply.tokens:
        batch.scheduler.step()
    drafter = request.sequence.drafters.by_name["draft-model"]
    text = [token for token in request.sequence.tokens if token < FIRST_IMAGE_ID]
    kept = drafter.cache.length
    assert kept >= request.cached_tokens - 2 * 16 > 60

    alone = drafter.model.make_cache()
    drafter.model.forward(mx.array(text[:kept]), alone)
    for ours, theirs in zip(drafter.cache.visible(1), alone.visible(1), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3)


@pytest.mark.parametrize("method", ["ngram", "suffix"])
def test_lookup_stops_before_an_image(seer, method):
    engine = mlxspec.load(seer("qwen3_5"), method=method)
    tokens = encoded(engine, [user("one two ", seeing.picture(1), "one t")]).tokens
    sequence = engine._core.sequences(engine._core.defaults)()
    sequence.tokens[:] = tokens[: bytes(token % 256 for token in tokens).rindex(b"one t") + 5]
    found = sequence.drafters.by_name[method].look_up(8)
    assert found.tokens == [*b"wo ", seeing.QWEN_IDS["vision_start_token_id"]]


def test_penalties_take_no_notice_of_an_images_rows(seer):
    engine = mlxspec.load(seer("qwen3_5"), method="none", max_tokens=1, logprobs=0)
    prompt = [user(seeing.picture(1))]
    # Only tokens that the prompt's text lacks are allowed, so a penalty can fall on none of them.
    allowed = dict.fromkeys([0, *range(128, 248)], 100) | {0: 150}
    penalised = engine.generate(prompt, logit_bias=allowed, repetition_penalty=50, repetition_context_size=64)
    assert penalised.tokens == [0]


def test_a_whole_image_may_lie_across_the_start_of_kv_quantization(seer):
    """A request is cancelled just after that image, and the next goes on from there."""
    batch = Batch(mlxspec.load(seer("gemma4_dense"), method="none", kv_bits=8, quantized_kv_start=40)._core)
    cancelled = batch.send(seeing.conversation())
    while cancelled.prefilled < 40:
        batch.scheduler.step()
    batch.scheduler.abort(cancelled)
    again = batch.ask(seeing.conversation(), 6)
    assert again.cached_tokens == again.prompt.images.spans[0].end
    assert again.reply.tokens == reference("seeing_gemma4_dense")["reply"][:6].tolist()
