"""`mlxspec train --draft-model`, and how what `train` writes is stored and found again."""

import json
import re
import shutil

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tiny
from support.oracles import reference
from support.tiny import language
from support.tuning import core_and_tuner, write_pair

import mlxspec
from mlxspec._api import load_core
from mlxspec._drafters import packing, trained
from mlxspec._drafters.heads.head import parameters
from mlxspec._resolve import catalogue
from mlxspec._tools.train import answers, collect, fit, tuner, tuning


def training_record(folder):
    return json.loads((folder / "config.json").read_text())["training"]


def test_another_models_head_is_tuned_to_this_one_and_gains_on_new_text(cli, speaker, ticking, tmp_path, monkeypatch):
    tensors = {name: x.astype(np.float32) for name, x in reference("trained").items()}
    fc = tensors["mtp.fc.weight"]
    tensors["mtp.fc.weight"] = fc + np.random.default_rng(0).normal(0, 3 * fc.std(), fc.shape).astype(np.float32)
    tensors[next(name for name in tensors if name.endswith("model.norm.weight"))] += 0.5
    head = tiny.write("qwen3_5", tmp_path / "original", edit=lambda _: tensors, **language.SIZES)
    text = bytes(language.text(*b"ab", 40)).decode()
    generate = ["generate", "--model", speaker[2], "--num-draft-tokens", 1, "-p", text[:9], "-m", 31, "--json"]
    cli(*generate, "--method", "mtp", "-md", head).refused("another model")
    monkeypatch.setattr(tuner, "RATE", 0.1)
    monkeypatch.setattr("mlxspec._tools.train.train.ANSWERING", 0.15)
    monkeypatch.setattr(fit, "REPORTS", 1)
    monkeypatch.setattr(collect, "BATCH", 16)
    monkeypatch.setattr(collect, "ANSWER_TOKENS", 12)
    outcome = cli(*speaker, "-md", head, "--minutes", 1)
    assert outcome.status == 0 and "drafts with it from now on" in outcome.err and "warning" not in outcome.err

    training = training_record(tmp_path / "head")
    assert training["held_out_acceptance"][0] > training["start"]["held_out_acceptance"][0] + 0.15
    found, named, untuned = (cli(*generate, *flags).json() for flags in ([], ["-md", tmp_path / "head"], ["--untuned"]))
    assert found["text"] == untuned["text"] == text[9:] and found["method"] == "mtp"
    assert found["accepted"] == named["accepted"] > untuned["accepted"] + 2


@pytest.fixture
def command(checkpoint, tmp_path, ticking, monkeypatch):
    """Gives the shortest of runs on a pair, and the pair."""
    monkeypatch.setattr(collect, "BATCH", 2)
    monkeypatch.setattr(collect, "ANSWER_TOKENS", 5)
    (tmp_path / "prompts.txt").write_text("one\ntwo and three")

    def make(name):
        pair = write_pair(name, checkpoint, tmp_path / name)
        files = ["--prompts", tmp_path / "prompts.txt", "-o", tmp_path / "tuned"]
        return ["train", "--model", pair["model"], "-md", pair["draft_model"], *files, "--minutes", 0.01], pair

    return make


@pytest.mark.parametrize(
    ("name", "method", "flags"),
    [
        ("qwen3_5", "mtp", []),
        ("dspark_deepspec", "dspark", ["--head-bits", 4]),
        ("gemma4_assistant", "assistant", []),
        ("llama_tied model", "draft-model", []),
        ("qwen3_5 model", "draft-model", ["--method", "draft-model"]),
    ],
)
def test_the_output_is_a_draft_model_and_can_be_tuned_further(cli, command, tmp_path, name, method, flags):
    train, pair = command(name)
    assert cli(*train, *flags).status == 0
    again = cli(*train, "-md", tmp_path / "tuned", "-o", tmp_path / "again")
    assert again.status == 0, again.err
    shutil.rmtree(tmp_path / "tuned")
    result = cli(
        "generate", "--model", pair["model"], "-md", tmp_path / "again", "-m", 4, "--num-draft-tokens", 2, "--json"
    )
    assert result.json()["method"] == method


def test_a_draft_model_with_another_tokenizer_is_tuned_on_the_text(cli, command, tmp_path):
    train, pair = command("llama_tied model")
    other = shutil.copytree(pair["draft_model"], tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    cli(*train, "-md", other).refused("--any-tokenizer")
    assert cli(*train, "-md", other, "--any-tokenizer").status == 0
    _, learner = core_and_tuner(pair | {"draft_model": other}, any_tokenizer=True)
    (example,) = tuning.complete(learner.study(list(b"cab"), 1))
    adapted = learner.student.adapted(example)
    assert bytes(adapted.tokens.tolist()) == b"cba" and bytes(adapted.choices[:, 0].tolist()) == b"ba"


def test_given_prompts_all_come_in_turn_with_some_built_in_ones(cli, command, tmp_path, monkeypatch):
    train, _ = command("medusa_vllm")
    (tmp_path / "prompts.txt").write_text("\n".join(f"job {number}." for number in range(40)))
    asked = []
    answer = answers.answer

    def noted(target, prompts, *rest):
        asked.extend(re.findall(rb"job (\d+)\.", bytes(prompt)) for prompt in prompts)
        return answer(target, prompts, *rest)

    monkeypatch.setattr(answers, "answer", noted)
    monkeypatch.setattr(fit, "REPORTS", 1)
    monkeypatch.setattr("mlxspec._tools.train.train.ANSWERING", 0.9)
    assert cli(*train, "--minutes", 0.4).status == 0
    own = [int(found[0]) for found in asked if found]
    assert own == list(range(len(own))) and len(own) > 8 and 0.1 < 1 - len(own) / len(asked) <= 0.2


def test_a_run_that_only_does_harm_says_so_and_is_not_taken_up(cli, command, tmp_path, monkeypatch):
    train, _ = command("dflash")
    monkeypatch.setattr(tuning.TuningLearner, "acceptance", lambda self: [0.1 if self.steps else 0.5])
    outcome = cli(*train)
    assert outcome.status == 0 and "Learning did not improve the drafter" in outcome.err
    assert training_record(tmp_path / "tuned")["kept_step"] == 0 and trained.notes() == []


def test_a_run_resumes_only_with_the_same_drafter(cli, command, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    train, _ = command("medusa_vllm")
    with monkeypatch.context() as patch:
        patch.setattr(tuner.Tuner, "step", interrupt)
        assert cli(*train).status == 130
    cli(*command("medusa")[0]).refused("another --draft-model")
    resumed = cli(*train)
    assert resumed.status == 0 and "Answering" not in resumed.err


def test_what_cannot_be_tuned_is_refused_before_any_work(cli, command, checkpoint, tmp_path, monkeypatch):
    train, _ = command("dflash")
    cli(*train, "--method", "mtp").refused("--method mtp does not fit")
    cli(*train, "--model", checkpoint("qwen3")).refused("num_target_layers")
    monkeypatch.setattr("mlxspec._tools.train.memory.BYTES_AT_ONCE", 10**15)
    cli(*train).refused("of memory", "a smaller drafter")
    assert not (tmp_path / "tuned.training").exists()


@pytest.fixture
def stored(checkpoint, tmp_path):
    """A pair with a base that may be changed, the folder of a difference for it, and the tuned drafter's weights."""
    base = shutil.copytree(checkpoint("llama_tied", bits=4), tmp_path / "base")
    pair = {"model": checkpoint("qwen3"), "draft_model": base, "backend": "stock"}
    core, learner = core_and_tuner(pair)
    learned = {name: 0.05 * mx.random.normal(x.shape) for name, x in learner.difference().items()}
    learner.go_on_from(learned | {"model.embed_tokens.weight": learner.base.model.embed_tokens.weight ^ 16})
    learner.write(tmp_path / "tuned", str(base), core.source, {})
    return pair, tmp_path / "tuned", parameters(learner.drafter().network)


def drafts_with(weights, **keywords):
    found = parameters(load_core(**keywords).methods[0].network)
    return all(mx.array_equal(found[name], weights[name]) for name in weights)


def test_a_difference_is_small_and_is_found_for_its_own_pair_only(stored, checkpoint, notices):
    pair, folder, weights = stored
    assert (folder / "model.safetensors").stat().st_size < (
        pair["draft_model"] / "model.safetensors"
    ).stat().st_size / 2
    assert drafts_with(weights, **pair | {"draft_model": folder}) and not drafts_with(weights, **pair)
    trained.remember("draft-model", folder, pair["model"], pair["draft_model"])
    assert drafts_with(weights, **pair) and f"tuned for this model by {folder}" in notices.text
    assert drafts_with(weights, **pair | {"draft_model": None})
    assert not drafts_with(weights, **pair, untuned=True)
    assert not drafts_with(weights, **pair | {"model": checkpoint("qwen3", seed=1)})
    notices.clear()
    load_core(**pair | {"draft_model": checkpoint("llama_tied", bits=4, seed=1)})
    assert "tuned for this model" not in notices.text
    shutil.rmtree(folder)
    assert load_core(pair["model"]).methods[0].is_lookup


def test_a_difference_is_refused_on_the_wrong_target_or_base_with_the_remedy(cli, stored, checkpoint):
    pair, folder, _ = stored
    generate = ["generate", "--model", pair["model"], "-md", folder, "-m", 2]
    cli(*generate, "--model", checkpoint("qwen3", seed=1)).refused(
        "is another model", f"--draft-model {pair['draft_model']}"
    )
    for other, words in [
        (checkpoint("llama_tied", bits=4, seed=1), "its weights differ"),
        (checkpoint("llama_tied", bits=8), "it has 8 bits, and had 4 bits"),
        (checkpoint("gpt2"), "its shapes differ"),
    ]:
        shutil.rmtree(pair["draft_model"])
        cli(*generate).refused("is not there", "`base`")
        shutil.copytree(other, pair["draft_model"])
        cli(*generate).refused(words, "`mlxspec train`")


def test_a_damaged_or_newer_difference_is_named_and_the_model_still_runs(cli, stored):
    pair, folder, _ = stored
    trained.remember("draft-model", folder, pair["model"], pair["draft_model"])
    generate = ["generate", "--model", pair["model"], "-m", 2]
    config = json.loads((folder / "config.json").read_text())
    for change, words in [
        ({"version": 2}, "newer mlxspec"),
        ({"base": 3}, "base is"),
        ({"base": str(folder)}, "original"),
    ]:
        (folder / "config.json").write_text(json.dumps(config | change))
        cli(*generate, "-md", folder).refused(words)
    (folder / "config.json").write_text(json.dumps(config))
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    cli(*generate, "-md", folder).refused("incomplete")
    outcome = cli(*generate)
    assert outcome.status == 0 and "Going on without" in outcome.err


@given(values=st.integers(1, 600), size=st.integers(1, 2000), dtype=st.sampled_from([mx.uint32, mx.float16]))
def test_packing_loses_nothing(values, size, dtype):
    origin = mx.random.randint(0, 1000, (2, size)).astype(dtype)
    changed = origin + mx.random.randint(0, values, origin.shape).astype(dtype) - 1
    found = packing.unpacked(packing.packed({"a.b": changed}, {"a.b": origin}), {"a.b": origin})
    assert found.keys() == {"a.b"} and found["a.b"].dtype == dtype and mx.array_equal(found["a.b"], changed)


def test_a_new_head_is_judged_found_and_listed(cli, checkpoint, command, tmp_path):
    model = checkpoint("qwen3")
    train = [
        "train",
        "--model",
        model,
        "--prompts",
        tmp_path / "prompts.txt",
        "-o",
        tmp_path / "new",
        "--minutes",
        0.01,
    ]
    outcome = cli(*train)
    assert outcome.status == 0 and "gains little" in outcome.err and "drafts with it from now on" in outcome.err
    assert mlxspec.load(model).generate("a", max_tokens=3, num_draft_tokens=1).method == "mtp"
    (row,) = cli("list", "--json").json()["trained"]
    assert (row["path"], row["target"], row["tuned"]) == (str(tmp_path / "new"), str(model), False)
    assert "new mtp" in cli("list").out
    cli(*train).refused("already exists", f"--draft-model {tmp_path / 'new'}")


def test_the_shipped_differences_are_small_and_are_those_that_the_catalogue_names():
    listed = {
        (entry["id"], f"{catalogue.short_name(catalogue.by_name(drafter['id']))}-{drafter['tuned_bits']}bit")
        for entry in catalogue.entries()
        for drafter in entry["drafters"]
        if "tuned_bits" in drafter
    }
    shipped = trained.shipped_differences()
    assert listed and listed == {(each.description.target, each.description.base) for each in shipped}
    assert all((each.folder / "model.safetensors").stat().st_size < 15e6 for each in shipped)
