"""`mlxspec train`: new heads, and runs that are interrupted."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten
from support import ROOT
from support.oracles import SETTINGS, linux_only, stock_model
from support.tiny import language

from mlxspec import MlxspecError
from mlxspec import _backends as backends
from mlxspec._api import load_core
from mlxspec._backends.base import Backend
from mlxspec._drafters.heads.layers import TargetShape
from mlxspec._model.model import FINAL
from mlxspec._model.parts import find_trunk
from mlxspec._tools.train import answers, collect, data, fit, ops, students, trainer
from mlxspec._tools.train.prompts import BuiltIn
from mlxspec._tools.train.workspace import Workspace


def interrupt(*_):
    raise KeyboardInterrupt


def training_record(folder):
    return json.loads((folder / "config.json").read_text())["training"]


@pytest.fixture
def brief(ticking, monkeypatch):
    """Short answers and one report, for a test of what a run does and not of what its head learns."""
    monkeypatch.setattr(collect, "BATCH", 2)
    monkeypatch.setattr(collect, "ANSWER_TOKENS", 5)
    monkeypatch.setattr(fit, "REPORTS", 1)


@pytest.mark.parametrize("method", students.NEW_HEADS)
def test_a_trained_head_loads_and_is_accepted(cli, speaker, ticking, tmp_path, monkeypatch, method):
    monkeypatch.setattr(trainer, "RATE", 0.02)
    monkeypatch.setattr(trainer, "SHALLOW_SHARE", 0.2)
    monkeypatch.setattr(fit, "REPORTS", 1)
    monkeypatch.setattr(collect, "BATCH", 16)
    monkeypatch.setattr(collect, "ANSWER_TOKENS", 12)
    monkeypatch.setattr("mlxspec._tools.train.train.ANSWERING", 0.1)
    outcome = cli(*speaker, "--method", method, "--minutes", 0.8)
    assert outcome.status == 0 and re.search(r"held-out acceptance by depth [\d.]+% [\d.]+% [\d.]+%", outcome.err)
    assert not (tmp_path / "head.training").exists()
    assert training_record(tmp_path / "head")["kept_step"] > 0
    accepted = drafted = 0
    for start in (b"ab", b"bd", b"ca", b"df", b"ec", b"fe"):
        text = bytes(language.text(*start, 18)).decode()
        flags = ["-p", text[:4], "-m", 14, "--num-draft-tokens", 3, "--json"]
        reply = cli("generate", "--model", speaker[2], "-md", tmp_path / "head", *flags)
        result = reply.json()
        assert (result["method"], result["text"]) == (method, text[4:])
        assert "warning" not in reply.err
        accepted += result["accepted"]
        drafted += result["drafted"]
    assert accepted / drafted > 0.5  # By chance 5% would be.


def test_every_kind_of_new_head_drafts_well_before_its_first_step(speaker, tmp_path):
    target = load_core(speaker[2], method="none").target
    taps = [1, 2, FINAL]
    for tap in taps:
        target.tap(tap)
    prompts = [list(line) for line in speaker[4].read_bytes().splitlines()]
    examples = answers.answer(target, prompts, taps, set(), 12, seed=0)
    for method, kind in students.NEW_HEADS.items():
        student = kind.new(target, TargetShape(64, 2, 256))
        columns = mx.array([taps.index(tap) for tap in student.taps])
        files = [tmp_path / f"{method}-{part}.safetensors" for part in range(4)]
        for part, file in enumerate(files):
            answers.save(file, [replace(each, hidden=each.hidden[:, columns]) for each in examples[part::4]])
        learner = trainer.Trainer(student, data.Data(files))
        learner.initialize()
        assert learner.acceptance()[0] > 0.8, method  # The language has eight letters.


@pytest.mark.parametrize(("backend", "dtype"), SETTINGS)
@pytest.mark.parametrize("name", ["llama_sliding", "gpt2", "gemma4"])
@pytest.mark.matrix
def test_any_family_can_be_given_a_head(checkpoint, cli, brief, tmp_path, name, backend, dtype):
    model = ["--model", checkpoint(name, dtype=dtype), "--backend", backend]
    (tmp_path / "prompts.txt").write_text("one\ntwo and three")
    trained = cli("train", *model, "-o", tmp_path / "head", "--prompts", tmp_path / "prompts.txt", "--minutes", 0.05)
    assert trained.status == 0
    drafted = cli("generate", *model, "-md", tmp_path / "head", "-m", 4, "--method", "mtp", "--json")
    assert drafted.json()["method"] == "mtp"
    if name != "gpt2":
        cli("generate", "--model", checkpoint(name, seed=1), "-md", tmp_path / "head").refused("another model")


def test_training_resumes_from_the_step_in_which_it_was_interrupted(cli, speaker, brief, tmp_path, monkeypatch):
    copy_loss = trainer.Trainer._copy_loss
    steps = []

    def interrupt_once(self, batch):
        steps.append(self.steps)
        if len(steps) == 4:
            raise KeyboardInterrupt
        return copy_loss(self, batch)

    monkeypatch.setattr(trainer.Trainer, "_copy_loss", interrupt_once)
    monkeypatch.setattr("mlxspec._tools.train.train.ANSWERING", 0.1)
    command = [*speaker, "--minutes", 0.3]
    assert cli(*command).status != 0 and not (tmp_path / "head").exists()
    cli(*command, "--method", "medusa").refused("another --method")
    resumed = cli(*command)
    assert resumed.status == 0 and "Answering" not in resumed.err
    assert steps[:5] == [0, 1, 2, 3, 3]
    cli(*speaker).refused("already exists")


def test_a_killed_run_loses_neither_its_answers_nor_its_saved_steps(cli, speaker, brief, tmp_path, monkeypatch):
    """A kill runs no handler, so it leaves the folder as it is at that moment: here, with half of a new state."""
    save = mx.save_safetensors

    def copy_while_saving(path, tensors, *metadata):
        if path.endswith(fit.STATE) and tensors["steps"] == 3:
            Path(path).write_text("half")
            shutil.copytree(tmp_path / "head.training", tmp_path / "killed.training")
            raise KeyboardInterrupt
        save(path, tensors, *metadata)

    monkeypatch.setattr(fit, "SAVE_SECONDS", 0)
    monkeypatch.setattr("mlxspec._tools.train.train.ANSWERING", 0.1)
    with monkeypatch.context() as patch:
        patch.setattr(mx, "save_safetensors", copy_while_saving)
        answered = re.findall(r"(\d+) tokens", cli(*speaker, "--minutes", 0.5).err)[-1]
    resumed = cli(*speaker, "--minutes", 0.01, "-o", tmp_path / "killed")
    assert resumed.status == 0 and "Answering" not in resumed.err
    record = training_record(tmp_path / "killed")
    assert (record["answer_tokens"], record["steps"]) == (int(answered), 2)


def test_the_weights_that_did_best_are_written_even_after_an_interruption(cli, speaker, brief, tmp_path, monkeypatch):
    weights = {}

    def acceptance(self):
        """Whichever weights the second step gave are the best."""
        fc = self.weights()["fc.weight"]
        weights.setdefault(self.steps, fc)
        if self.steps == 3:
            monkeypatch.setattr(trainer.Trainer, "step", interrupt)
        return [0.9 if 2 in weights and mx.array_equal(fc, weights[2]) else 0.1]

    monkeypatch.setattr(trainer.Trainer, "acceptance", acceptance)
    monkeypatch.setattr(trainer, "RATE", 0.5)
    monkeypatch.setattr(fit, "REPORTS", 100)
    monkeypatch.setattr("mlxspec._tools.train.train.ANSWERING", 0.1)
    assert cli(*speaker, "--minutes", 0.5).status == 130
    resumed = cli(*speaker, "--minutes", 0.01, "--head-bits", 16)
    assert "after step 2 of 3 did best" in resumed.err
    written = mx.load(str(tmp_path / "head/model.safetensors"))["fc.weight"]
    assert [step for step, fc in weights.items() if mx.array_equal(fc.astype(mx.float16), written)] == [2]


def test_an_eagle3_workspace_of_version_1_keeps_the_design_that_its_states_are_for(cli, checkpoint, brief, tmp_path):
    model = checkpoint("qwen3", num_hidden_layers=8)
    workspace = tmp_path / "head.training"
    workspace.mkdir()
    recipe = {"--model": str(model), "--adapter-path": None, "--method": "eagle3", "--prompts": None}
    (workspace / "run.json").write_text(json.dumps({"version": 1, "recipe": recipe, "seconds": {"answering": 9}}))
    for number in range(2):
        hidden = mx.random.normal((16, 4, 64))
        tensors = {"tokens": mx.arange(18), "lengths": mx.array([[3, 9]] * 2), "hidden": hidden}
        mx.save_safetensors(str(workspace / f"answers-{number:06}.safetensors"), tensors)
    assert cli("train", "--model", model, "--method", "eagle3", "-o", tmp_path / "head", "--minutes", 0.01).status == 0
    config = json.loads((tmp_path / "head/config.json").read_text())
    assert config["eagle_aux_hidden_state_layer_ids"] == [2, 4, 6]
    assert config["transformer_layer_config"]["num_key_value_heads"] == 1


def test_a_prompt_that_the_template_refuses_is_skipped_and_counted(cli, speaker, brief, tmp_path):
    template = "{{ raise_exception('No.') if 'bad' in messages[0].content else messages[0].content }}"
    (speaker[2] / "chat_template.jinja").write_text(template)
    prompts = speaker[4].read_text().splitlines()
    speaker[4].write_text("bad\nbad too")
    cli(*speaker, "--backend", "stock").refused("none of the prompts", "Line 1 of")
    speaker[4].write_text("\n".join([*prompts[:3], "bad", *prompts[3:]]))
    outcome = cli(*speaker, "--minutes", 0.05, "--backend", "stock")
    assert outcome.status == 0 and "Skipping a prompt. Line 4 of" in outcome.err
    assert "1 of the prompts were skipped" in outcome.err
    assert not re.search(r"--[a-z]", outcome.err.partition("Wrote")[0])


def test_a_run_that_filled_the_disk_can_be_stopped_and_go_on_with_more_answers_and_other_prompts(
    cli, speaker, brief, tmp_path, monkeypatch
):
    command = [*speaker, "--minutes", 0.2, "--backend", "stock"]
    workspace = tmp_path / "head.training"
    monkeypatch.setattr(trainer.Trainer, "step", interrupt)
    with monkeypatch.context() as full_disk:
        full_disk.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1e9))
        assert "press Ctrl-C before learning ends" in cli(*command).err
    before = {path: path.read_bytes() for path in workspace.glob("answers-*")}
    (workspace / ".1.2.answers-000002.safetensors").write_text("half")
    speaker[4].write_text(speaker[4].read_text().partition("\n")[2])

    assert "The prompts have changed" in cli(*command).err
    assert len(before) == 2 < len(list(workspace.glob("answers-*")))
    assert all(path.read_bytes() == data for path, data in before.items())
    assert not list(workspace.glob(".*.safetensors"))


@pytest.mark.parametrize(
    "theirs",
    [
        {"notes.txt": "mine"},
        {".git/HEAD": "mine", ".env": "mine"},
        {".weights.safetensors": "mine"},
        {"run.json": '{"version": 1, "loss": 0.5}', "state.safetensors": "mine"},
        {"run.json": "not JSON"},
    ],
    ids=lambda theirs: next(iter(theirs)),
)
def test_a_work_folder_that_is_not_ours_is_left_as_it_is(tmp_path, theirs):
    folder = tmp_path / "head.training"
    for name, text in theirs.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    with pytest.raises(MlxspecError, match="not a training run"):
        Workspace(tmp_path / "head", {"--model": "m", "--method": "mtp"})
    assert {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()} == theirs


def test_a_finished_run_deletes_only_its_own_files(cli, speaker, brief, tmp_path, monkeypatch):
    folder = tmp_path / "head.training"
    folder.mkdir()
    (folder / ".DS_Store").touch()
    with monkeypatch.context() as patch:
        patch.setattr(trainer.Trainer, "step", interrupt)
        assert cli(*speaker, "--minutes", 0.1).status == 130
    theirs = {"notes.txt", "best copy.safetensors", ".old.safetensors"}
    for name in theirs:
        (folder / name).touch()
    assert cli(*speaker, "--minutes", 0.1).status == 0
    assert {path.name for path in folder.iterdir()} == theirs


@pytest.mark.parametrize("name", ["llama_sliding", "qwen3_5"])
def test_answers_to_prompts_that_start_alike_have_the_states_of_whole_passes(checkpoint, name):
    target = load_core(checkpoint(name), method="none", backend="stock").target
    target.tap(FINAL)
    start = list(b"a system prompt, and then")
    prompts = [[*start, 1], [*start, 2, 3, 4], [*start, 2, 5]]
    model, _ = stock_model(checkpoint(name))
    for prompt, example in zip(prompts, answers.answer(target, prompts, [FINAL], set(), 3, seed=0), strict=True):
        assert example.tokens[:-3].tolist() == prompt
        expected = find_trunk(model)(mx.array(example.tokens[None, :-1]))[0]
        np.testing.assert_allclose(example.hidden[:, 0].astype(mx.float32), expected, rtol=0.01, atol=0.01)


def test_bad_flags_are_refused(cli, speaker, checkpoint):
    cli(*speaker, "--method", "dspark").refused("mtp, eagle3, medusa, dflash")
    cli(*speaker, "--minutes", 0).refused("--minutes")
    cli(*speaker, "--prompts", "absent.txt").refused("absent.txt")


@linux_only
@pytest.mark.parametrize("method", ["mtp", "dflash"])
def test_our_kernels_gradients_agree_with_mlxs(method):
    embedding = nn.Embedding(256, 128)
    target = SimpleNamespace(embedding=embedding, trunk=None, backend=Backend())
    choices = np.zeros((32, 1))
    texts = (np.arange(41) * step % 256 for step in (3, 5))
    examples = [answers.Example(text, 9, mx.random.normal((40, 3, 128)), choices, choices) for text in texts]
    direction = mx.random.normal((128,))

    def gradients(chosen):
        mx.random.seed(0)
        student = students.NEW_HEADS[method].new(target, TargetShape(128, 4, 256))
        ops.prepare(student.network, chosen, student.attend)

        def loss():
            states, _ = student.states(data.pad(examples), 3, step=0)
            return (mx.stack(states) * direction).sum()

        return dict(tree_flatten(nn.value_and_grad(student.network, loss)()[1]))

    ours = gradients(ops.ops_for(backends.choose("auto")))
    for name, expected in gradients(ops.StockOps()).items():
        assert mx.linalg.norm(ours[name] - expected) < 0.06 * mx.linalg.norm(expected), name


def test_the_built_in_prompts_share_no_phrase_with_the_benchmark():
    def phrases(text):
        words = re.findall(r"[a-z]+", text.lower())
        return {tuple(words[at : at + 6]) for at in range(len(words) - 5)}

    lines = (ROOT / "benchmarks/workloads.jsonl").read_text().splitlines()
    benchmark = set().union(*(phrases(json.loads(line)["prompt"]) for line in lines))
    source = BuiltIn()
    prompts = []
    for number in range(200):
        prompts += source.batch(number, 32)
        source.answered(number, ["Some text. ```py\npass\n```"])
    assert len(set(prompts)) > 3000 and not any(re.search(r"\{\w+\}", prompt) for prompt in prompts)
    assert not any(phrases(prompt) & benchmark for prompt in prompts)
