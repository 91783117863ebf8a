"""Real weights, from the Hub or from --models."""

import json

import mlx.core as mx
import numpy as np
import pytest
from support import ROOT
from support.oracles import linux_only, peak_gb, stock_model

import mlxspec
from mlxspec._engine.memory import TOKENIZER_BYTES

pytestmark = pytest.mark.real
SMOL = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
GPT2 = "openai-community/gpt2"
PROMPTS = [json.loads(line)["prompt"] for line in (ROOT / "benchmarks/workloads.jsonl").read_text().splitlines()]


def llama_in_numpy(folder, tokens):
    """Logits from the dequantized weights, in float32."""
    config = json.loads((folder / "config.json").read_text())
    stored = {name: x for path in folder.glob("model*.safetensors") for name, x in mx.load(str(path)).items()}

    def weight(name):
        parts = [
            stored[f"{name}.{part}"].astype(mx.float32) for part in ("scales", "biases") if f"{name}.{part}" in stored
        ]
        x = stored[f"{name}.weight"]
        return np.array(mx.dequantize(x, *parts) if parts else x.astype(mx.float32))

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weight(name)

    def heads(x, name, turned):
        x = (x @ weight(name).T).reshape(len(x), -1, 64).swapaxes(0, 1)
        z = (x[..., :32] + 1j * x[..., 32:]) * turns
        x = np.concatenate([z.real, z.imag], -1).astype(np.float32) if turned else x
        return x.repeat(config["num_attention_heads"] // len(x), 0)

    turns = np.exp(1j * np.outer(np.arange(len(tokens)), config["rope_theta"] ** (-np.arange(32) / 32)))
    table = weight("model.embed_tokens")
    x = table[tokens]
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (heads(h, f"{layer}.self_attn.{part}_proj", part != "v") for part in "qkv")
        scores = np.where(np.tri(len(x), dtype=bool), q @ k.swapaxes(1, 2) / 8, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = (shares / shares.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(len(x), -1)
        x = x + mixed @ weight(f"{layer}.self_attn.o_proj").T
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (h @ weight(f"{layer}.mlp.{part}_proj").T for part in ("gate", "up"))
        x = x + (gate * (1 + np.tanh(gate / 2)) / 2 * up) @ weight(f"{layer}.mlp.down_proj").T
    return norm(x, "model.norm") @ table.T


@linux_only
@pytest.mark.parametrize("size", ["135M", pytest.param("1.7B", marks=pytest.mark.large)])
def test_our_kernels_move_perplexity_by_under_one_percent(converted, size):
    folder = converted(SMOL[size])
    engine = mlxspec.load(folder, method="none")
    tokens = engine._core.tokenizer.encode("\n\n".join(PROMPTS))[:768]

    def perplexity(logits):
        logits = np.array(logits[:-1])
        logits -= logits.max(-1, keepdims=True)
        return np.exp(np.mean(np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(logits)), tokens[1:]]))

    ours = perplexity(engine._core.target.forward(mx.array(tokens), engine._core.target.make_cache()).logits)
    expected = perplexity(llama_in_numpy(folder, tokens))
    print(f"perplexity {ours:.3f}, against {expected:.3f} in float32")
    assert expected < 30 and ours == pytest.approx(expected, rel=0.01)


@linux_only
@pytest.mark.parametrize("options", [{}, pytest.param({"temp": 0.8, "seed": 1}, marks=pytest.mark.slow)])
def test_smollm2_writes_the_same_whatever_drafts(published, converted, options):
    engine = mlxspec.load(
        published(SMOL["360M"]), draft_model=converted(SMOL["135M"]), max_tokens=40, num_draft_tokens=3, **options
    )
    plain, *others = (engine.generate(PROMPTS[6], method=method) for method in ("none", "ngram", "draft-model"))
    assert len(plain.tokens) == 40
    assert [result.tokens for result in others] == [plain.tokens] * 2
    assert sum(result.accepted for result in others) > 20


def test_gpt2_follows_mlx_lm_and_is_no_drafter_for_smollm2(published, converted):
    from mlx_lm import generate

    gpt2, prompt = published(GPT2), "One, two, three,"
    result = mlxspec.load(gpt2).generate(prompt, max_tokens=6)
    assert result.text.lstrip() == generate(*stock_model(gpt2), prompt, max_tokens=6)
    with pytest.raises(mlxspec.MlxspecError, match=r"token 0 is '<.endoftext.>' for .* '!' .*--any-tokenizer"):
        mlxspec.load(converted(SMOL["135M"]), draft_model=gpt2)


@linux_only
@pytest.mark.parametrize("options", [{}, {"temp": 0.8, "seed": 1}])
@pytest.mark.slow
def test_gpt2_drafts_for_smollm2_when_asked(published, converted, options):
    engine = mlxspec.load(converted(SMOL["135M"]), draft_model=published(GPT2), any_tokenizer=True, max_tokens=64)
    result = engine.generate(PROMPTS[1], num_draft_tokens=3, **options)
    assert result.tokens == engine.generate(PROMPTS[1], method="none", **options).tokens
    assert result.method == "draft-model" and result.accepted > 10


@linux_only
def test_the_shipped_difference_is_found_and_is_accepted_more(converted, notices):
    pair = {"model": converted(SMOL["1.7B"]), "draft_model": converted(SMOL["135M"]), "max_tokens": 48}
    results = {}
    for untuned in (True, False):
        engine = mlxspec.load(**pair, untuned=untuned, num_draft_tokens=3)
        assert ("SmolLM2-135M-Instruct-tuned" in notices.text) != untuned
        results[untuned] = [engine.generate(prompt) for prompt in PROMPTS[:10:2]]
    assert [result.tokens for result in results[False]] == [result.tokens for result in results[True]]
    assert sum(result.rounds for result in results[False]) < sum(result.rounds for result in results[True])


@linux_only
def test_the_shipped_head_is_accepted(converted, notices):
    engine = mlxspec.load(converted(SMOL["360M"]), max_tokens=32)
    assert "drafting with SmolLM2-360M-Instruct-mtp" in notices.text
    results = [engine.generate(prompt, num_draft_tokens=1) for prompt in PROMPTS[:10:2]]
    assert results[0].tokens == engine.generate(PROMPTS[0], method="none").tokens == engine.generate(PROMPTS[0]).tokens
    assert sum(result.accepted for result in results) >= 0.5 * sum(result.drafted for result in results)


@linux_only
@pytest.mark.parametrize("tokens", [512, pytest.param(2048, marks=pytest.mark.slow)])
def test_the_plans_memory_is_within_a_tenth(converted, cli, tokens):
    (row,) = cli("plan", "--model", converted(SMOL["135M"]), "--context", tokens, "--json").json()["quantizations"]
    measured = peak_gb(converted(SMOL["135M"]), tokens)
    print(f"{row['memory_gb']:.3f} GB planned, {measured:.3f} measured")
    tokenizer_gb = 49152 * TOKENIZER_BYTES / 1e9  # MLX does not count it.
    assert row["memory_gb"] - tokenizer_gb == pytest.approx(measured, rel=0.1)


def test_check_calls_a_fresh_conversion_healthy(converted, cli):
    outcome = cli("check", "--model", converted(SMOL["360M"]), "--method", "ngram", "-p", "Name three fruits.")
    assert outcome.status == 0, outcome.out
