"""DFlash 2 and DSpark, in each layout that they are published in."""

import json
import math
import shutil

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tiny
from support.hub_stand_in import serving
from support.oracles import (
    MARGIN,
    PROMPT,
    assert_drafts_match,
    assert_follows,
    chi_squared_fits,
    dense,
    drafts_along,
    plain,
    reference,
    stock_model,
)
from support.tiny import block_heads, language

import mlxspec
from mlxspec._api import load_core
from mlxspec._backends.selection import top_k
from mlxspec._decode.accept import rejection_sample
from mlxspec._decode.candidates import Candidates
from mlxspec._decode.draft import Budget
from mlxspec._decode.lattice import Lattice, draft_from
from mlxspec._decode.sampling import Sampler
from mlxspec._drafters.block import config as block_config
from mlxspec._drafters.heads.head import parameters
from mlxspec._errors import WrongTargetError
from mlxspec._model import kv
from mlxspec._options import Options
from mlxspec._resolve import catalogue
from mlxspec._tools.bench import cases

DSPARKS = [name for name in block_heads.NAMES if name.startswith("dspark")]
# Between them these have both corrections, a reduced vocabulary, both anchor rows and both kinds of target.
SOME = ["dflash2", "dspark_speculators", "dspark_gemma"]


@pytest.fixture
def pair(checkpoint, tmp_path):
    """Returns `load`'s keywords for a head and its target."""

    def make(name, target_dtype="float32", **options):
        target = checkpoint(block_heads.target(name), **({} if target_dtype == "float32" else {"dtype": target_dtype}))
        return {"model": target, "draft_model": block_heads.write(name, tmp_path / name, **options), "backend": "stock"}

    return make


def prefilled(core, tokens):
    """A sequence that is ready to draft after these tokens, and its head's drafter."""
    sequence = core.sequences(core.defaults)()
    sequence.prefill(tokens, 4)
    return sequence, sequence.drafters.wake(core.methods[0].name)


def greedy(tokens):
    return Sampler(Options(), block_heads.VOCAB, tokens)


@pytest.mark.parametrize("name", block_heads.NAMES)
def test_draft_scores_match_the_reference_after_accepts_and_rejects_and_past_the_window(pair, name, monkeypatch):
    monkeypatch.setattr(kv.WindowCache, "step", 2)  # Old rows really leave the cache.
    engine = mlxspec.load(**pair(name), prefill_step_size=2)
    assert engine._core.methods[0].name == block_heads.method(name)
    assert_drafts_match(engine, reference(f"head_{name}"))


@pytest.mark.parametrize("name", [*SOME, "dspark_nvidia", "dspark_qwen3_5", "dspark_rnn"])
def test_draft_scores_match_the_reference_on_this_machines_own_back_end(pair, name):
    assert_drafts_match(mlxspec.load(**pair(name) | {"backend": "auto"}), reference(f"head_{name}"))


@pytest.mark.parametrize("name", DSPARKS)
def test_the_stop_rule_is_shown_dsparks_own_confidences(pair, name):
    stored = reference(f"head_{name}")
    tokens = stored["tokens"][:16].tolist()
    _, drafter = prefilled(load_core(**pair(name)), tokens)
    draft = drafter.propose(Budget(3, stop_rule=lambda seen: (len(seen) < 3, True)), greedy(tokens))
    np.testing.assert_allclose(draft.confidences, stored["confidences"][15 - 6], atol=1e-3)
    assert draft.tokens[1:].tolist() == stored["draft_logits"][15 - 6, :2].argmax(axis=-1).tolist()


@pytest.mark.parametrize("name", [*SOME, "dspark_gated"])
def test_a_trees_table_holds_the_scores_that_a_chain_would_get(pair, name):
    _, drafter = prefilled(load_core(**pair(name)), PROMPT)
    anchor = mx.array(PROMPT[-1:])
    (lattice,) = drafter.lattices([drafter], [3])
    candidates, table = lattice.table(anchor, 4)
    for row in range(3):
        for index, previous in enumerate(candidates[row - 1] if row else anchor):
            scores = dense(lattice.after(row, previous[None]), block_heads.VOCAB)[0]
            np.testing.assert_allclose(table[row, index], scores[candidates[row]], atol=1e-4)


class Bigrams(Lattice):
    """Its logits are a table [rows, previous token, token], and so are its confidences."""

    def __init__(self, logits, confidences=None):
        super().__init__(Candidates(mx.array(logits[:, 0])))
        self.logits = mx.array(logits)
        self.known = confidences

    def after(self, row, previous):
        return Candidates(self.logits[row][previous])

    def table(self, anchor, width):
        rows, size, _ = self.logits.shape
        return mx.broadcast_to(mx.arange(size), (rows, size)), self.logits

    def confidences(self, previous):
        return mx.array(self.known)[previous]


@given(st.integers(0, 10**6), st.integers(1, 12))
def test_a_tree_is_the_likeliest_paths(seed, nodes):
    logits = 2 * np.random.default_rng(seed).standard_normal((3, 3, 3)).astype(np.float32)
    chances = np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True)
    paths = {(0,): 1.0}
    for row in range(3):
        for path in [path for path in paths if len(path) == row + 1]:
            paths |= {(*path, token): paths[path] * chances[row, path[-1], token] for token in range(3)}

    draft = draft_from(Bigrams(logits), [0], Budget(3, nodes), Sampler(Options(), 3, [0]))
    tokens = draft.tokens.tolist()
    rows = [draft.tree.path(row) if draft.tree else range(row + 1) for row in range(len(tokens))]
    drafted = {tuple(tokens[row] for row in path) for path in rows}
    assert drafted == set(sorted(paths, key=paths.get, reverse=True)[: nodes + 1])


@given(st.integers(0, 10**6), st.sampled_from([5, 2048, 2049, 9001]), st.sampled_from([1, 16]), st.booleans())
def test_top_k_finds_the_greatest_values(seed, size, count, sparse):
    random = np.random.default_rng(seed)
    logits = random.standard_normal((2, size)).astype(np.float32).round(2)
    logits[:, -2:] += 3  # The last block is the one that is padded.
    if sparse:
        logits[:, 3:-20] = -math.inf
    columns = np.array(top_k(mx.array(logits), count))
    assert all(len(set(row)) == min(count, size) for row in columns.tolist())
    np.testing.assert_array_equal(np.sort(np.take_along_axis(logits, columns, -1)), np.sort(logits)[:, -count:])


def test_a_confidence_that_depends_on_the_token_before_does_not_bias_sampling():
    """Drafting token 0 makes the next row confident, so a rule that looked ahead would favour token 0."""
    target = np.array([0.2, 0.5, 0.3])
    lattice = Bigrams(np.log(np.tile([0.6, 0.1, 0.3], (2, 3, 1))).astype(np.float32), [0.9, 0.1, 0.9])
    sampler = Sampler(Options(temp=1.0), 3, [2])
    budget = Budget(2, stop_rule=lambda seen: (min(seen) > 0.5, True))
    counts = np.zeros(3)
    lengths = set()
    for _ in range(600):
        draft = draft_from(lattice, [2], budget, sampler)
        logits = mx.broadcast_to(mx.array(np.log(target)), (draft.tokens.size, 3))
        counts[int(rejection_sample(draft, logits, sampler, 0)[0])] += 1
        lengths.add(draft.num_draft_tokens)
    assert lengths == {1, 2}
    assert chi_squared_fits(counts, target)


@pytest.mark.parametrize("name", SOME)
def test_greedy_and_seeded_replies_are_plain_decodings(pair, name):
    settings = pair(name)
    engine = mlxspec.load(**settings, max_tokens=8)
    sampling = {"temp": 0.8, "top_k": 20, "top_p": 0.95, "seed": 3}
    expected = plain(settings["model"], count=8)[0]
    seeded = engine.generate(PROMPT, method="none", **sampling).tokens
    assert seeded != expected
    for size in ({}, {"num_draft_tokens": 20}, {"tree_nodes": 6}):
        result = engine.generate(PROMPT, **size)
        assert result.tokens == expected
        assert result.drafted > 0
        assert engine.generate(PROMPT, **size, **sampling).tokens == seeded


@pytest.fixture(scope="module")
def speaker_model(tmp_path_factory):
    trained = {name: x.astype(np.float32) for name, x in reference("trained").items() if not name.startswith("mtp.")}
    return tiny.write("qwen3_5", tmp_path_factory.mktemp("speaker"), edit=lambda _: trained, **language.SIZES)


def with_strong_bigrams(weights):
    """Verifying against scores that lack the previous token's term shows only where that term is large."""
    random = np.random.default_rng(0)
    weights = {name: x.astype(np.float32) for name, x in weights.items()}
    for name in ("markov_head.markov_w1.weight", "markov_head.markov_w2.weight"):
        weights[name][language.LETTERS] = 4 * random.standard_normal((len(language.LETTERS), 8))
    return weights


def as_dflash2(folder):
    """Turn the trained DSpark head into a DFlash 2 head with identity convolutions and the same bigram term."""
    tensors = mx.load(str(folder / "model.safetensors"))
    mx.eval(tensors)
    renamed = {"markov_w1": "predecessor_codebook", "markov_w2": "successor_codebook"}
    tensors |= {f"candidate_selector.{new}": tensors[f"markov_head.{old}.weight"] for old, new in renamed.items()}
    tensors["candidate_selector.hidden_projection.weight"] = 0.5 * mx.random.normal((8, 64))
    for name in ("attention_conv", "mlp_conv"):
        tensors[f"layers.0.{name}.base_kernel"] = mx.ones((2, 1, 64))
        tensors[f"layers.0.{name}.kernel_projection.weight"] = mx.zeros((8, 64))
    kept = {name: x for name, x in tensors.items() if not name.startswith(("markov_head", "confidence_head"))}
    mx.save_safetensors(str(folder / "model.safetensors"), kept)
    sizes = {"conv_kernel_size": 1, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 8}
    (folder / "config.json").write_text(json.dumps(block_heads.TRAINED_DSPARK | sizes))


@pytest.mark.parametrize("method", ["dspark", "dflash2"])
def test_unseeded_sampling_has_the_targets_distribution(speaker_model, tmp_path, method):
    """Triples of successive tokens are counted against stock mlx-lm's probabilities, given each reply so far."""
    head = block_heads.write_trained(tmp_path, with_strong_bigrams(reference("trained_dspark")))
    if method == "dflash2":
        as_dflash2(head)
    letters = language.LETTERS[:4]
    sampling = {"temp": 15.0, "top_k": 3, "logit_bias": dict.fromkeys(letters, 1000.0)}
    engine = mlxspec.load(speaker_model, draft_model=head, max_tokens=33, num_draft_tokens=3, **sampling)
    prompt = list(b"abcd")
    results = engine.generate_many([prompt] * 20)
    assert results[0].method == method
    assert 0.05 < sum(result.accepted for result in results) / sum(result.drafted for result in results) < 0.8

    texts = np.array([prompt + result.tokens for result in results])
    logits = np.array(stock_model(speaker_model)[0](mx.array(texts[:, :-1])))[:, len(prompt) - 1 :, letters]
    weights = np.exp(logits / sampling["temp"]) * (logits > logits.min(axis=-1, keepdims=True))
    probabilities = weights / weights.sum(axis=-1, keepdims=True)
    texts -= letters[0]
    before = texts[:, len(prompt) - 2 : -2], texts[:, len(prompt) - 1 : -1]
    counts = np.zeros((4, 4, 4))
    expected = np.zeros((4, 4, 4))
    np.add.at(counts, (*before, texts[:, len(prompt) :]), 1)
    np.add.at(expected, before, probabilities)
    assert chi_squared_fits(counts.ravel(), expected.ravel() / expected.sum())


def test_a_trained_head_is_accepted_at_4_bits_too(speaker_model, tmp_path):
    head = block_heads.write_trained(tmp_path, reference("trained_dspark"))
    text = language.text(*b"hc", 22)
    for bits in (None, 4):
        engine = mlxspec.load(speaker_model, draft_model=head, head_bits=bits, max_tokens=16)
        result = engine.generate(text[:6], num_draft_tokens=4)
        assert result.tokens == text[6:]
        assert result.accepted > 0.5 * result.drafted


def quantized_widths(core):
    return {path: layer.bits for path, layer in core.methods[0].network.named_modules() if "scales" in layer}


def test_a_16_bit_head_is_quantized_on_load_and_the_text_stays(pair, notices):
    settings = pair("dflash2", dtype="bfloat16")
    engine = mlxspec.load(**settings, max_tokens=8, num_draft_tokens=3)
    widths = quantized_widths(engine._core)
    assert set(widths.values()) == {4}
    assert "fc" in widths and "candidate_selector.successor_codebook" not in widths
    assert engine.generate(PROMPT).tokens == plain(settings["model"], count=8)[0]
    assert (
        engine.generate(PROMPT, temp=1.0, seed=1).tokens
        == engine.generate(PROMPT, temp=1.0, seed=1, method="none").tokens
    )
    assert set(quantized_widths(load_core(**settings, head_bits=8)).values()) == {8}
    whole = load_core(**settings, head_bits=16)
    assert not quantized_widths(whole)
    assert engine._core.methods[0].relative_cost < whole.methods[0].relative_cost
    assert notices.text.count("--head-bits 16 keeps it") == 1


def test_a_converted_head_keeps_the_width_that_it_was_given(pair, cli, tmp_path, notices):
    settings = pair("dflash2", dtype="bfloat16")
    for folder, flags in (("whole", []), ("small", ["-q", "--q-bits", 8])):
        assert cli("convert", "--hf-path", settings["draft_model"], "--mlx-path", tmp_path / folder, *flags).status == 0
    assert not quantized_widths(load_core(**settings | {"draft_model": tmp_path / "whole"}))
    engine = mlxspec.load(**settings | {"draft_model": tmp_path / "small"}, head_bits=8)
    stored = reference("head_dflash2")
    scores = drafts_along(engine, stored["tokens"][:10].tolist())[0][6][0]
    assert scores.argmax() == stored["draft_logits"][0, 0].argmax()
    assert scores.max() == pytest.approx(stored["draft_logits"][0, 0].max(), abs=0.5)
    command = ["generate", "--model", settings["model"], "--head-bits", 4, "-m", 1]
    cli(*command, "-md", tmp_path / "small").refused("--head-bits", "8 bits already")
    assert "none is in use" in cli(*command, "--method", "ngram").err


def test_a_head_whose_states_overflow_float16_drafts_for_a_float16_target(pair):
    """The published DFlash 2 head for Qwen3.8-27B is reported to have such states."""

    def enlarged(tensors):
        return tensors | {name: 1e5 * x for name, x in tensors.items() if name.endswith("1.mlp.down_proj.weight")}

    scores = {}
    for dtype in ("float32", "float16"):
        settings = pair("dflash2", dtype, edit=enlarged)
        engine = mlxspec.load(**settings)
        _, drafter = prefilled(engine._core, PROMPT)
        scores[dtype] = np.array(drafter.propose(Budget(1), greedy(PROMPT)).scores.logits)[0]
    assert scores["float16"].argmax() == scores["float32"].argmax()
    assert scores["float16"].max() == pytest.approx(scores["float32"].max(), abs=0.5)
    tokens = engine.generate(PROMPT, max_tokens=8, num_draft_tokens=3).tokens
    assert_follows(tokens, plain(settings["model"], count=8), MARGIN["float16"])


def test_a_sliding_head_keeps_only_its_window(pair, monkeypatch):
    monkeypatch.setattr(kv.WindowCache, "step", 4)
    core = load_core(**pair("dflash2"))
    short, long = (prefilled(core, (PROMPT * 5)[:length])[1].nbytes for length in (29, 101))
    assert short == long


@pytest.mark.parametrize(
    ("keys", "causal"),
    [
        ({}, [True, False]),
        ({"is_causal": False, "dflash_config": {"causal": True}}, [False, False]),
        ({"dflash_config": {"causal": True}, "dflash_query_causal": False}, [True, True]),
        ({"dflash_query_causal": False, "dflash_config": {"draft_block_causal": True}}, [False, False]),
        ({"dflash_config": {"draft_block_causal": True}, "sliding_window_non_causal": True}, [True, True]),
        ({"sliding_window_non_causal": True}, [False, False]),
    ],
)
def test_the_first_causality_key_decides(keys, causal):
    config = block_heads.config("dflash2_gemma")  # It has a sliding layer and a full one.
    config |= keys | {"dflash_config": config["dflash_config"] | keys.get("dflash_config", {})}
    read = block_config.read("dflash2", config, [], "here")
    assert [read.block_is_causal(index) for index in range(2)] == causal


@pytest.mark.parametrize("name", ["dflash2", "dspark_deepspec"])
def test_a_head_is_recognised_by_its_tensors_however_they_are_spelled(pair, name):
    def respelled(tensors):
        return {f"model.{key}" + (".weight" if key.endswith("codebook") else ""): x for key, x in tensors.items()}

    expected = load_core(**pair(name)).methods[0]
    mislabelled = pair(name, edit=respelled, settings=lambda config: config | {"architectures": ["Qwen3ForCausalLM"]})
    found = load_core(**mislabelled).methods[0]
    assert found.name == expected.name
    for key, array in parameters(expected.network).items():
        assert mx.array_equal(parameters(found.network)[key], array), key


def without(key):
    return lambda found: {name: value for name, value in found.items() if name != key}


def adding(**more):
    return lambda found: found | more


def nested(change):
    return lambda config: config | {"dflash_config": change(config["dflash_config"])}


ZEROS = np.zeros((4, 4), np.float32)


@pytest.mark.parametrize(
    ("name", "fault", "words"),
    [
        ("dflash2", {"edit": without("candidate_selector.successor_codebook")}, ["successor_codebook is missing"]),
        ("dflash2", {"edit": adding(**{"layers.1.mlp_conv.base_kernel": ZEROS})}, ["mlp_conv.base_kernel has shape"]),
        ("dflash2", {"edit": adding(**{"layers.0.extra.weight": ZEROS})}, ["layers.0.extra.weight has no place"]),
        ("dflash2", {"settings": nested(without("selector_top_k"))}, ["selector_top_k is missing"]),
        ("dflash2", {"settings": nested(without("mask_token_id"))}, ["mask_token_id is missing"]),
        ("dflash2", {"settings": nested(adding(block_size="eight"))}, ["block_size is 'eight'"]),
        ("dflash2", {"settings": nested(adding(conv_group_size=7))}, ["conv_group_size"]),
        ("dflash2", {"settings": nested(adding(selector_softcap_mode="after"))}, ["selector_softcap_mode is unknown"]),
        ("dflash2", {"settings": without("sliding_window")}, ["sliding_window is missing"]),
        ("dflash2", {"settings": adding(dflash_config=[1])}, ["dflash_config"]),
        ("dflash2", {"settings": adding(rope_parameters={"rope_type": "odd"})}, ["rope_parameters"]),
        ("dspark_deepspec", {"edit": without("markov_head.markov_w2.weight")}, ["markov_w2.weight is missing"]),
        ("dspark_deepspec", {"edit": without("confidence_head.proj.bias")}, ["confidence_head.proj.bias is missing"]),
        ("dspark_deepspec", {"settings": without("target_layer_ids")}, ["target_layer_ids is missing"]),
        ("dspark_deepspec", {"settings": adding(markov_head_type="lstm")}, ["markov_head_type is 'lstm'"]),
        ("dspark_deepspec", {"settings": adding(log_snr_conditioning=True)}, ["log_snr_conditioning"]),
        ("dspark_speculators", {"edit": without("d2t")}, ["d2t is missing"]),
        ("dflash2", {"edit": adding(**{"selected_prefix_bridge.codebook": ZEROS})}, ["DSpine"]),
        ("dflash2", {"settings": nested(adding(projector_type="domino"))}, ["Domino"]),
        ("dspark_gated", {"settings": adding(speculators_model_type="xpress")}, ["XPress"]),
    ],
)
def test_a_bad_head_is_refused_by_name(pair, name, fault, words):
    with pytest.raises(mlxspec.MlxspecError) as refusal:
        mlxspec.load(**pair(name, **fault))
    assert all(word in str(refusal.value) for word in words), refusal.value


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"num_target_layers": 36}, "num_target_layers 36"),
        ({"hidden_size": 128}, "hidden_size 128"),
        ({"vocab_size": 512}, "vocab_size 512"),
        ({"target_layer_ids": [0, 9]}, "target_layer_ids"),
    ],
)
def test_a_head_for_another_target_is_refused(pair, change, words):
    with pytest.raises(WrongTargetError, match=words):
        mlxspec.load(**pair("dspark_deepspec", settings=adding(**change)))


def test_a_key_that_is_not_the_heads_own_draws_a_warning(pair, notices):
    load_core(**pair("dspark_deepspec"))
    assert "ignores" not in notices.text
    load_core(**pair("dspark_deepspec", settings=adding(trained_on="tea")))
    assert "ignores: trained_on" in notices.text


def test_a_method_must_be_the_heads_kind(pair, cli):
    settings = pair("dflash2")
    command = ["generate", "--model", settings["model"], "-md", settings["draft_model"], "-m", 4, "--json"]
    assert cli(*command, "--method", "dflash2", "--num-draft-tokens", 2).json()["method"] == "dflash2"
    cli(*command, "--method", "dspark").refused("of kind dflash2")
    cli("generate", "--model", settings["draft_model"]).refused("is a draft head")


def test_a_faster_drafter_than_the_models_own_head_is_named(checkpoint, tmp_path, notices):
    mlxspec.load(shutil.copytree(checkpoint("qwen3_5"), tmp_path / "Qwen3.8-27B-4bit"), backend="stock")
    assert "--draft-model z-lab/Qwen3.8-27B-DFlash2" in notices.text


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path) as server:
        yield server


def test_only_the_files_that_a_head_needs_are_downloaded(pair, hub):
    settings = pair("dspark_speculators")
    folder = hub.repos["maker/head"] = settings["draft_model"]
    for name in ("optimizer_state_dict.pt", "optimizer.safetensors", "tokenizer.json", "config.py", "README.md"):
        (folder / name).write_text("{}")
    settings["draft_model"] = "maker/head"
    assert load_core(**settings).methods[0].name == "dspark"
    assert sorted(name for _, name in hub.downloads) == ["config.json", "model.safetensors"]
    hub.status = 503
    assert load_core(**settings).methods[0].name == "dspark"


def test_a_kind_that_cannot_run_is_refused_before_its_download(pair, hub):
    settings = pair("dflash2", settings=adding(architectures=["DSpineDraftModel"]))
    hub.repos["maker/head"] = settings["draft_model"]
    with pytest.raises(mlxspec.MlxspecError, match="DSpine"):
        load_core(**settings | {"draft_model": "maker/head"})
    assert not hub.sent


def test_an_mtp_head_inside_a_model_brings_only_its_shards(checkpoint, hub):
    folder = hub.repos["maker/original"] = checkpoint("qwen3_5", shards=40)
    engine = mlxspec.load(checkpoint("qwen3_5"), draft_model="maker/original", method="mtp", backend="stock")
    assert_drafts_match(engine, reference("qwen3_5"))
    fetched = [name for _, name in hub.downloads if name.endswith(".safetensors")]
    assert len(fetched) <= 17 < len(list(folder.glob("*.safetensors")))  # The head has 15 tensors.


def test_a_bench_case_compares_the_models_own_head_with_block_heads(pair, cli, monkeypatch):
    for name in ("qwen3.8-27b-4bit", "qwen3.8-27b-8bit", "qwen-35b-a3b"):
        case = cases.read(name)
        listed = {drafter["id"]: drafter["method"] for drafter in catalogue.by_name(case["model"])["drafters"]}
        assert [case["method"], *(listed[each] for each in case["other_drafters"])] == ["mtp", "dflash2", "dspark"]
    settings = pair("dflash2")
    case = {"model": str(settings["model"]), "method": "mtp", "other_drafters": [str(settings["draft_model"])]}
    monkeypatch.setattr(cases, "read", lambda _: case)
    prompts = settings["draft_model"] / "prompts.txt"
    prompts.write_text("hi")
    flags = ["--prompts", prompts, "--methods", "mtp:2,dflash2:2", "--repeats", 1, "-m", 3, "--no-mlx-lm", "--json"]
    totals = cli("bench", "--case", "tiny", "--backend", "stock", *flags).json()["totals"]
    assert [row["arm"].partition(":")[0] for row in totals] == ["plain", "mtp", "dflash2"]
