"""`mlxspec train --draft-model`: a run that starts from an existing head."""

import json

import mlx.core as mx
import numpy as np
import pytest
from support import tiny
from support.oracles import MLX_BACKEND, PROMPT, draft_logits, intercept, linux_only, reference
from support.tiny import block_heads, heads, language

import mlxspec
from mlxspec._checkpoint import language_model
from mlxspec._config import LoadConfig
from mlxspec._engine.opening import open_core
from mlxspec._engine.resolved import Resolved
from mlxspec._model import parts
from mlxspec._tools.train import collect, data, fit, ops, start, trainer
from mlxspec._tools.train.answers import Example
from mlxspec._tools.train.students import STUDENTS

OWN_HEADS = ["qwen3_5", "qwen3_5_moe", "qwen3_next", "glm4_moe", "mimo"]
PUBLISHED = [name for name, (method, _) in heads.HEADS.items() if method in STUDENTS]


def starts(*usual):
    """Every kind of start. Those that are not named are marked slow."""
    names = [*OWN_HEADS, "quantized_own", *PUBLISHED, "eagle3_sliding"]
    return [name if name in usual else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.fixture
def pair(checkpoint, tmp_path):
    """Gives the folders of a target and of a head for it."""

    def write(name):
        if name in OWN_HEADS:
            return checkpoint(name), checkpoint(name)
        if name == "quantized_own":
            return checkpoint("qwen3_5", bits=8), checkpoint("qwen3_5", bits=8)
        if name == "eagle3_sliding":
            folder = heads.write("eagle3_1_speculators", tmp_path / "start")
            config = heads.config("eagle3_1_speculators")
            config["transformer_layer_config"] |= {"layer_types": ["sliding_attention"], "sliding_window": 5}
            (folder / "config.json").write_text(json.dumps(config))
        else:
            folder = heads.write(name, tmp_path / "start")
        return checkpoint("qwen3", **heads.TARGET), folder

    return write


def first_draft(model, head, backend=MLX_BACKEND):
    """The engine's first draft after PROMPT: the text with its draft tokens, the anchor's place, and the logits."""
    drafts = []

    def note(drafter, propose, budget, sampler):
        draft = propose(budget, sampler)
        drafts.append((list(drafter.tokens), draft_logits(draft, sampler.vocab_size)))
        return draft

    engine = mlxspec.load(model, draft_model=head, method="mtp" if model == head else "auto", backend=backend)
    intercept(engine, note).generate(PROMPT, max_tokens=5, num_draft_tokens=3, temp=0)
    tokens, logits = drafts[0]
    return tokens + logits.argmax(-1).tolist(), len(tokens) - 1, logits


def students_logits(model, head, tokens, anchor, backend):
    source = language_model.open_folder(model, str(model), False)
    loaded = start.Start(*start.find(str(head), None, LoadConfig()), source)
    target = open_core(Resolved(LoadConfig(backend=backend).without_drafter(), source.name, source)).target
    student = STUDENTS[loaded.kind.name](loaded.network, target)
    ops.prepare(student.network, ops.ops_for(target.backend), student.attend)
    for tap in student.taps:
        target.tap(tap)
    states = target.forward(mx.array(tokens[:anchor]), target.make_cache()).hidden
    hidden = mx.stack([states[tap][0] for tap in student.taps], axis=1)
    # A draft must not see the target's later states, so those are noise. Nor may it see another example.
    hidden = mx.concatenate([hidden, mx.random.normal((len(tokens) - 1 - anchor, *hidden.shape[1:]))])
    other = Example(np.array(tokens[::-1]), anchor - 2, hidden[::-1])
    batch = data.pad([other, Example(np.array(tokens), anchor, hidden)])
    drafted, positions = student.states(batch, 3, step=0)
    logits = np.full((3, target.vocab_size), -np.inf)
    for depth, state in enumerate(drafted):
        matrix, ids = student.own_output(depth) or (parts.output_layer(target.network), None)
        ids = np.arange(target.vocab_size) if ids is None else np.array(ids)
        logits[depth, ids] = parts.rows(matrix, mx.arange(len(ids))) @ state[1, positions.tolist().index(anchor - 1)]
    return logits


@pytest.mark.parametrize(
    "name",
    starts("qwen3_5_moe", "mimo", "eagle3_specforge", "eagle3_sliding", "medusa_vllm", "dflash", "dflash_speculators"),
)
def test_before_any_step_a_student_drafts_what_the_engine_does(pair, name):
    model, head = pair(name)
    tokens, anchor, expected = first_draft(model, head)
    np.testing.assert_allclose(students_logits(model, head, tokens, anchor, MLX_BACKEND), expected, atol=2e-3)


@linux_only
@pytest.mark.parametrize("name", ["qwen3_5", "dflash"])
def test_on_our_kernels_a_student_drafts_nearly_the_same(pair, name):
    model, head = pair(name)
    tokens, anchor, expected = first_draft(model, head)
    found = students_logits(model, head, tokens, anchor, "auto")
    assert np.linalg.norm(found - expected) < 0.15 * np.linalg.norm(expected)


@pytest.fixture
def fit_command(tmp_path, ticking, monkeypatch):
    """Gives the command for the shortest of runs."""
    monkeypatch.setattr(collect, "BATCH", 2)
    monkeypatch.setattr(collect, "ANSWER_TOKENS", 5)
    (tmp_path / "prompts.txt").write_text("one\ntwo and three")
    files = ["--prompts", tmp_path / "prompts.txt", "-o", tmp_path / "head"]
    return lambda model, head: ["train", "--model", model, "-md", head, *files, "--minutes", 0.01]


@pytest.mark.parametrize("name", starts("qwen3_5", "eagle3_original", "medusa", "dflash"))
def test_a_run_that_only_does_harm_says_so_and_writes_its_start(pair, cli, fit_command, tmp_path, monkeypatch, name):
    model, head = pair(name)
    monkeypatch.setattr(trainer, "RATE", 1e4)
    # Even a random head must do best at its start.
    monkeypatch.setattr(trainer.Trainer, "acceptance", lambda self: [0.1 if self.steps else 0.5])
    outcome = cli(*fit_command(model, head), "--head-bits", 16)
    assert outcome.status == 0 and "Learning did not improve the head" in outcome.err
    training = json.loads((tmp_path / "head/config.json").read_text())["training"]
    assert training["kept_step"] == 0 < training["steps"]
    np.testing.assert_allclose(first_draft(model, tmp_path / "head")[2], first_draft(model, head)[2], atol=0.1)


@pytest.fixture
def own_head(speaker):
    """Gives `speaker`'s model its trained MTP head, after a change to the tensors."""

    def write(change):
        tensors = {name: x.astype(np.float32) for name, x in reference("trained").items()}
        folder = speaker[2].with_name("original")
        return tiny.write("qwen3_5", folder, edit=lambda _: tensors | change(tensors), **language.SIZES)

    return write


def test_another_models_head_is_fitted_to_this_one(cli, speaker, own_head, ticking, tmp_path, monkeypatch):
    def fine_tuned(tensors):
        fc = tensors["mtp.fc.weight"]
        noise = np.random.default_rng(0).normal(0, 4 * fc.std(), fc.shape).astype(np.float32)
        norm = next(name for name in tensors if name.endswith("model.norm.weight"))
        return {"mtp.fc.weight": fc + noise, norm: tensors[norm] + 0.5}

    head = own_head(fine_tuned)
    generate = ["generate", "--model", speaker[2], "--method", "mtp", "--num-draft-tokens", 3, "-m", 14, "--json"]
    cli(*generate, "-md", head).refused("another model")
    monkeypatch.setattr(trainer, "RATE", 0.2)
    monkeypatch.setattr("mlxspec._tools.train.train.ANSWERING", 0.15)
    monkeypatch.setattr(fit, "REPORTS", 1)
    monkeypatch.setattr(collect, "BATCH", 16)
    monkeypatch.setattr(collect, "ANSWER_TOKENS", 12)
    outcome = cli(*speaker, "-md", head, "--minutes", 0.55)
    assert outcome.status == 0 and "made for another model" in outcome.err and "warning" not in outcome.err
    training = json.loads((tmp_path / "head/config.json").read_text())["training"]
    assert training["held_out_acceptance"][0] > training["start"]["held_out_acceptance"][0] + 0.2
    result = cli(*generate, "-md", tmp_path / "head", "-p", bytes(language.text(*b"ab", 4)).decode()).json()
    assert result["accepted"] > 0.3 * result["drafted"]


def test_a_head_that_rounding_makes_worse_than_its_start_is_named(cli, speaker, own_head, ticking, monkeypatch):
    def with_outliers(tensors):
        """The large weights read channels that the norm has zeroed, so only a quantized matrix feels them."""
        fc = tensors["mtp.fc.weight"].copy()
        norm = tensors["mtp.pre_fc_norm_embedding.weight"].copy()
        fc[:, 0] = 100
        norm[0] = -1
        return {"mtp.fc.weight": fc, "mtp.pre_fc_norm_embedding.weight": norm}

    monkeypatch.setattr(collect, "ANSWER_TOKENS", 12)
    outcome = cli(*speaker, "-md", own_head(with_outliers), "--minutes", 0.01, "--head-bits", 2)
    assert outcome.status == 0 and "Once rounded to 2 bits, this head is worse than" in outcome.err


def test_a_run_resumes_only_from_the_same_start(pair, cli, fit_command, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, head = pair("medusa_vllm")
    with monkeypatch.context() as patch:
        patch.setattr(trainer.Trainer, "step", interrupt)
        assert cli(*fit_command(model, head)).status == 130
    other = heads.write("medusa", tmp_path / "other")
    cli(*fit_command(model, other)).refused("another --draft-model")
    resumed = cli(*fit_command(model, head))
    assert resumed.status == 0 and "Answering" not in resumed.err
    # The result is quantized, has the names that the start had, and can be a start in its turn.
    names = {name for name in mx.load(str(tmp_path / "head/model.safetensors")) if name.endswith(("weight", "map"))}
    assert names == set(heads.tensors("medusa_vllm"))
    assert cli(*fit_command(model, tmp_path / "head"), "-o", tmp_path / "again").status == 0


def test_what_cannot_be_trained_is_refused_before_any_work(pair, checkpoint, cli, fit_command, tmp_path, monkeypatch):
    def refused(model, head, *words, flags=()):
        cli(*fit_command(model, head), *flags).refused(*words)
        assert not (tmp_path / "head.training").exists()

    monkeypatch.setattr("mlxspec._tools.train.train.open_core", None)
    model, medusa = pair("medusa")
    refused(model, heads.write("eagle", tmp_path / "eagle"), "cannot be trained", "EAGLE-1")
    refused(model, heads.write("peagle_specforge", tmp_path / "peagle"), "cannot be trained", "mask rows")
    refused(model, block_heads.write("dflash2", tmp_path / "dflash2"), "cannot be trained", "selector")
    refused(model, block_heads.write("dspark_deepspec", tmp_path / "dspark"), "cannot be trained", "Markov")
    refused(checkpoint("deepseek_v3"), checkpoint("deepseek_v3"), "cannot be trained", "latent attention")
    refused(model, model, "a language model with no MTP head")
    refused(model, medusa, "--method mtp does not fit", flags=["--method", "mtp"])
    refused(checkpoint("qwen3"), heads.write("dflash", tmp_path / "dflash"), "num_target_layers")
    monkeypatch.setattr("mlxspec._machine.memory", lambda: sum(file.stat().st_size for file in model.iterdir()))
    refused(model, medusa, "of memory", "a smaller head")
