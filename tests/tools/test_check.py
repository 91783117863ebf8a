"""`mlxspec check`, on a model whose head is known to work, and with each fault planted in it."""

import json
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from support import tiny
from support.oracles import reference
from support.tiny import block_heads, heads, language

from mlxspec._drafters.mtp.norms import MEANS_KEY, means
from mlxspec._tools.check import alignment
from mlxspec._tools.train import students, trainer

PROMPTS = [word for start in (b"ab", b"hc") for word in ("-p", bytes(language.text(*start, 6)).decode())]
NORM = "model.language_model.norm.weight"


@pytest.fixture
def checked(cli):
    def run(*arguments, tokens=24):
        outcome = cli("check", *arguments, "-m", tokens, "--json")
        assert outcome.out, outcome.err
        report = json.loads(outcome.out)
        failed = {found["name"]: found["detail"] for found in report["findings"] if found["status"] == "FAILED"}
        assert outcome.status == bool(failed) == (not report["healthy"])
        return failed, report

    return run


def written(folder, change=lambda tensors: {}):
    trained = {name: x.astype(np.float32) for name, x in reference("trained").items()}
    tiny.write("qwen3_5", folder, edit=lambda _: trained | change(trained), **language.SIZES)
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    return folder


def test_a_healthy_pairing_passes_every_finding(checked, cli, tmp_path):
    failed, report = checked("--model", written(tmp_path), *PROMPTS)
    found = {finding["name"]: finding["detail"] for finding in report["findings"]}
    found.pop("row costs", None)  # Only a Mac has it.
    names = ["capabilities", "tokenizers", "size ratio", "memory", "output", "mlx-lm", "acceptance", "break-even"]
    assert not failed and list(found) == names
    assert found["acceptance"].startswith("100%") and found["output"].startswith("48 tokens equal")
    assert cli("check", "--model", tmp_path, *PROMPTS, "-m", 8).out.splitlines()[-1].startswith("Healthy.")


def swapped(tensors):
    return {"mtp.fc.weight": np.roll(tensors["mtp.fc.weight"], 64, axis=1)}


def reads_before_the_norm(tensors):
    """The final norm gains random signs, which the output matrix undoes, and the head knows nothing of them."""
    signs, weight = np.random.default_rng(0).choice([-1, 1], 64).astype(np.float32), tensors[NORM] + 1
    return {
        NORM: weight * signs - 1,
        "lm_head.weight": tensors["lm_head.weight"] * signs,
        "mtp.norm.weight": (tensors["mtp.norm.weight"] + 1) * signs - 1,
        "mtp.fc.weight": tensors["mtp.fc.weight"] * np.r_[np.ones(64), weight / weight.mean()].astype(np.float32),
    }


def another_models(_):
    return {name: x for name, x in tiny.tensors("qwen3_5", **language.SIZES).items() if name.startswith("mtp.")}


@pytest.mark.parametrize(
    ("plant", "name"),
    [
        (swapped, "concatenation order"),
        (reads_before_the_norm, "hidden-state tap"),
        (another_models, "wrong base model"),
    ],
)
def test_a_planted_fault_is_named(checked, tmp_path, plant, name):
    failed, _ = checked("--model", written(tmp_path, plant), *PROMPTS, tokens=12)
    assert list(failed) == ["acceptance", name]


def halved(tensors):
    """The same head with norm weights near a half, as real ones have. Those near 1 hardly mind a shift."""
    names = ["mtp.pre_fc_norm_embedding.weight", "mtp.pre_fc_norm_hidden.weight"]
    return {name: (tensors[name] + 1) / 2 - 1 for name in names} | {"mtp.fc.weight": 2 * tensors["mtp.fc.weight"]}


@pytest.mark.parametrize("hidden", [False, True])
def test_a_norm_shift_is_named_even_where_loading_cannot_see_it(checked, cli, tmp_path, hidden):
    assert (
        cli("convert", "--hf-path", written(tmp_path / "source", halved), "--mlx-path", tmp_path / "model").status == 0
    )
    path = str(tmp_path / "model/mtp.safetensors")
    tensors, metadata = mx.load(path, return_metadata=True)
    tensors = {name: x - ("norm" in name) for name, x in tensors.items()}
    if hidden:
        metadata[MEANS_KEY] = json.dumps(means({name.removeprefix("mtp."): x for name, x in tensors.items()}))
    mx.eval(tensors)
    mx.save_safetensors(path, tensors, metadata)
    failed, _ = checked("--model", tmp_path / "model", *PROMPTS)
    assert list(failed) == ["acceptance"] * hidden + ["norm shift"]
    assert ("adding 1 to every" if hidden else "never shifted") in failed["norm shift"]


@pytest.mark.slow
def test_a_head_trained_one_position_off_is_named(checked, cli, speaker, ticking, tmp_path, monkeypatch):
    states = students.MTPStudent.states

    def late(self, batch, depth, step):
        hidden = mx.concatenate([batch.hidden[:, :1], batch.hidden[:, :-1]], axis=1)
        return states(self, replace(batch, hidden=hidden), depth, step)

    monkeypatch.setattr(students.MTPStudent, "states", late)
    monkeypatch.setattr(trainer, "RATE", 0.02)
    monkeypatch.setattr(trainer, "SHALLOW_SHARE", 2)
    monkeypatch.setattr("mlxspec._tools.train.train.ANSWERING", 0.1)
    assert cli(*speaker, "--minutes", 4).status == 0
    failed, _ = checked("--model", speaker[2], "-md", tmp_path / "head", *PROMPTS)
    assert list(failed) == ["acceptance", "position offset"] and "states one position late" in failed["position offset"]

    failed, _ = checked("--model", tiny.write("llama", tmp_path / "other"), "-md", tmp_path / "head")
    assert list(failed) == ["wrong base model"]


def test_a_head_from_a_short_training_is_called_that(checked, cli, speaker, ticking, tmp_path, monkeypatch):
    """This language is learned at once, so the head is then made to forget it."""
    monkeypatch.setattr("mlxspec._tools.train.train.fit", lambda *_: 0)
    assert cli(*speaker, "--minutes", 0.5).status == 0
    path = str(tmp_path / "head/model.safetensors")
    tensors, metadata = mx.load(path, return_metadata=True)
    mx.eval(tensors)
    mx.save_safetensors(path, {name: x * ("fc." not in name) for name, x in tensors.items()}, metadata)
    failed, _ = checked("--model", speaker[2], "-md", tmp_path / "head", *PROMPTS, tokens=12)
    assert list(failed) == ["acceptance", "short training"] and "more --minutes" in failed["short training"]


def with_a_loud_last_layer(tensors):
    """As trained, the last layer hardly changes its input. Now it fills a channel that the final norm drops."""
    name = "model.language_model.layers.1.mlp.down_proj.weight"
    projection = tensors[name].copy()
    projection[0] *= 1000
    return {name: projection, NORM: np.r_[-1, tensors[NORM][1:]].astype(np.float32)}


@pytest.mark.parametrize(
    ("change", "name", "remedy"),
    [
        ({}, None, None),
        ({"sample_from_anchor": False}, "anchor row", "Set sample_from_anchor to true"),
        ({"target_layer_ids": [1]}, "hidden-state tap", "Take 1 from each of target_layer_ids"),
        ({"aux_hidden_state_layer_ids": [0]}, "hidden-state tap", "Add 1 to each of aux_hidden_state_layer_ids"),
    ],
)
def test_a_block_heads_silent_faults_are_named(checked, tmp_path, change, name, remedy):
    head = block_heads.write_trained(tmp_path / "head", reference("trained_dspark"), **change)
    failed, report = checked("--model", written(tmp_path / "model", with_a_loud_last_layer), "-md", head, *PROMPTS)
    if name:
        assert failed.keys() - {"acceptance"} == {name}
        assert remedy in failed[name]
    else:
        assert not failed
        assert {finding["name"]: finding["status"] for finding in report["findings"]}["alignment"] == "ok"


def test_a_small_gain_from_another_convention_is_a_fault_and_noise_is_not():
    random = np.random.default_rng(0)
    own = 1.0 + random.integers(4, size=500)
    noise = random.choice([-1, 0, 1], size=(50, 500), p=[0.1, 0.8, 0.1])
    assert not any(alignment.is_better(own + each, own) for each in noise)
    assert alignment.is_better(own + random.choice([-1, 0, 1], size=500, p=[0.05, 0.75, 0.2]), own)


def test_every_kind_of_head_survives_the_trials(checked, checkpoint, tmp_path):
    pairs = [(checkpoint("gemma4"), checkpoint("gemma4_assistant"))]
    target = checkpoint("qwen3", **heads.TARGET)
    pairs += [(target, heads.write(name, tmp_path / name)) for name in ("eagle3_speculators", "dflash", "medusa")]
    for model, head in pairs:
        assert list(checked("--model", model, "-md", head, "-p", "hello", tokens=8)[0]) == [
            "acceptance",
            "wrong base model",
        ]


def test_another_tokenizer_is_a_finding_and_a_missing_target_an_error(checked, cli, checkpoint, tmp_path):
    drafter = tiny.write("llama", tmp_path / "drafter")
    tokenizer = json.loads((drafter / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"a": 98, "b": 97}
    (drafter / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert list(checked("--model", checkpoint("llama"), "-md", drafter)[0]) == ["tokenizers"]
    cli("check", "--model", tmp_path / "none").refused("no folder")
    cli("check", "-md", drafter).refused("--model")
