"""`mlxspec check` on the machine and on the target alone. The faults of drafters are in test_check.py."""

import json
import re

import mlx.core as mx
import numpy as np
import pytest
from support import tiny
from support.oracles import MLX_BACKEND, PROMPT, plain
from support.tiny import architectures

from mlxspec._api import load_core
from mlxspec._backends.metal import MetalBackend
from mlxspec._model.kv import WindowCache
from mlxspec._model.model import Model
from mlxspec._model.recurrent import RecurrentCache
from mlxspec._model.wiring import Output
from mlxspec._tools.check import machine, rounding, row_costs, tiny_models
from mlxspec._tools.check.findings import same_output
from mlxspec._tools.check.target import same_as_mlx_lm

needs_metal = pytest.mark.skipif(not mx.metal.is_available(), reason="needs a Mac or --metal-stand-in")


@pytest.fixture
def check(cli):
    """Runs the command, and returns its findings by name."""

    def run(*arguments):
        outcome = cli("check", *arguments, "--json")
        findings = {finding["name"]: finding for finding in json.loads(outcome.out)["findings"]}
        assert outcome.status == any(finding["status"] == "FAILED" for finding in findings.values())
        return findings

    return run


@pytest.fixture
def own_probes(tmp_path, monkeypatch):
    """A verdict on a planted fault must not reach other tests."""
    monkeypatch.setattr("mlxspec._model.verdicts.folder", lambda: tmp_path)


def failures(findings):
    return {name: finding["detail"] for name, finding in findings.items() if finding["status"] == "FAILED"}


def test_this_machine_is_healthy(check, backend, request, monkeypatch):
    if request.config.getoption("--metal-stand-in"):  # Its kernels are slow.
        monkeypatch.setattr(machine, "DTYPES", {"bfloat16": mx.bfloat16})
    findings = check("--backend", backend)
    assert not failures(findings)
    assert sum("float" in name for name in findings) == 3 * len(machine.DTYPES)
    assert all(part in findings["hybrid, bfloat16"]["detail"] for part in ("probe", "trees", "shared passes"))
    assert ("row costs" in findings) == ("attention" in findings) == mx.metal.is_available()


def test_the_machine_check_finds_broken_rollback(check, monkeypatch, own_probes):
    def keep_the_rejected_rows(cache, length):
        cache.offset = length

    monkeypatch.setattr(machine, "DTYPES", {"float32": mx.float32})
    monkeypatch.setattr(machine, "REPLY_LENGTH", 8)
    monkeypatch.setattr(RecurrentCache, "_undo", keep_the_rejected_rows)
    monkeypatch.setattr(WindowCache, "rewind", lambda cache, length: 1 / 0)
    failed = failures(check("--backend", MLX_BACKEND))
    assert list(failed) == ["sliding-window, float32", "hybrid, float32"]
    assert "ZeroDivisionError" in failed["sliding-window, float32"]
    assert "a verify pass with a rollback" in failed["hybrid, float32"]


@needs_metal
def test_the_machine_check_finds_attention_that_is_cut_wrongly(check, monkeypatch):
    def with_every_key(backend, queries, keys, values, scale, mask, sinks):
        pieces = mx.split(queries, [8], axis=2) if queries.shape[2] > 8 else [queries]
        attend = mx.fast.scaled_dot_product_attention
        return mx.concatenate([attend(piece, keys, values, scale=scale, mask=mask) for piece in pieces], axis=2)

    monkeypatch.setattr(tiny_models, "CONFIGS", {})
    monkeypatch.setattr(MetalBackend, "_attend", with_every_key)
    assert failures(check()) == {"attention": "It is wrong for blocks of 9, 16 rows."}


@needs_metal
def test_row_costs_are_the_times_of_passes_with_those_rows(check, checkpoint, monkeypatch):
    """The clock moves by 2 ms and by a further 1 ms for each row, whenever a matmul is given those rows."""
    now = [0.0]
    quantized_matmul = mx.quantized_matmul

    def timed(x, *arguments, **options):
        now[0] += (2 + x.shape[-2]) / 1000
        return quantized_matmul(x, *arguments, **options)

    monkeypatch.setattr(mx, "quantized_matmul", timed)
    monkeypatch.setattr(row_costs, "clock", lambda: now[0])
    monkeypatch.setattr(MetalBackend, "stacks_projections", False)  # Every pass then has the same matmuls.
    monkeypatch.setattr(tiny_models, "CONFIGS", {})
    expected = "1 to 16 rows cost " + " ".join(f"{(2 + rows) / 3:.2f}" for rows in range(1, 17))

    findings = check()
    assert expected in findings["row costs"]["detail"]
    assert len(re.findall(r"\d+\.\d\d", findings["projected row costs"]["detail"])) == 2 * 16
    findings = check("--model", checkpoint("qwen3_5", bits=4), "--method", "ngram", "-p", "six ten", "-m", 8)
    assert expected in findings["row costs"]["detail"]


def test_capabilities_are_shown_with_their_reasons(check, tmp_path):
    findings = check("--model", architectures.write("mamba", tmp_path), "-p", "six", "-m", 8, "--backend", MLX_BACKEND)
    assert not failures(findings)
    assert re.match(r"It has rollback.*No trees: its state cannot follow", findings["capabilities"]["detail"])


@pytest.mark.parametrize("form", [{}, {"bits": 4, "dtype": "bfloat16"}], ids=["float32", "4 bits"])
def test_a_fault_that_plain_decoding_shares_is_found_by_mlx_lm(check, checkpoint, monkeypatch, form):
    """It starts in a context longer than the probe's, and drafting changes nothing about it."""
    arguments = ["--model", checkpoint("llama", **form), "-p", "six ten, six", "-m", 16, "--backend", MLX_BACKEND]
    assert "picks the same 16 tokens" in check(*arguments)["mlx-lm"]["detail"]
    forward = Model.forward

    def biased(model, *arguments):
        output = forward(model, *arguments)
        return Output(output.logits + 4 * (mx.arange(output.logits.shape[-1]) % 7 == 0), output.hidden)

    monkeypatch.setattr(Model, "forward", biased)
    monkeypatch.setattr(row_costs, "ROWS", range(1, 2))
    findings = check(*arguments)
    assert list(failures(findings)) == ["mlx-lm"]
    assert findings["output"]["status"] == "ok"


def test_a_divergence_is_a_tie_or_a_bug_by_its_margin(checkpoint, tmp_path):
    def finding(folder):
        return same_output("output", load_core(folder, backend=MLX_BACKEND), runs)

    def tie(tensors):
        tensors["lm_head.weight"][rival] = tensors["lm_head.weight"][tokens[3]]
        return tensors

    tokens, logprobs = plain(checkpoint("llama"), count=5)
    rival = int(np.argsort(logprobs[3])[-2])
    runs = [(PROMPT, tokens, [*tokens[:3], rival])]
    margin = logprobs[3][tokens[3]] - logprobs[3][rival]
    bug = finding(checkpoint("llama"))
    assert bug.status == "FAILED" and f"position 3, at a logit margin of {margin:.3g}" in bug.detail
    rounding = finding(tiny.write("llama", tmp_path, edit=tie))
    assert rounding.status == "ok" and "position 3" in rounding.detail and "rounding tie" in rounding.detail


@pytest.mark.parametrize(("margin", "status"), [(1.5, "warning"), (5, "FAILED")])
def test_experts_in_16_bits_are_given_the_benefit_of_the_doubt(checkpoint, margin, status):
    folder = checkpoint("qwen3_5_moe", bits=4, dtype="bfloat16")
    tokens, logprobs = plain(folder, count=1)
    rival = int(np.abs(logprobs[0].max() - margin - logprobs[0]).argmin())
    core = load_core(folder, backend=MLX_BACKEND, method="none")
    assert same_output("output", core, [(PROMPT, tokens, [rival])]).status == status


def test_margins_follow_the_noise_of_the_weights_as_they_were_stored(checkpoint, backend):
    """A back end may widen every weight to float32, and still round as much as a 16-bit model does."""

    def margin(**form):
        core = load_core(checkpoint("llama", **form), backend=backend, method="none")
        return np.median([score.margin for score in rounding.scores(core, PROMPT, PROMPT)])

    assert margin(bits=4, dtype="bfloat16") > 4 * margin()


@pytest.mark.parametrize(
    ("gaps", "status"),
    [([0.9] * 4, "ok"), ([2, 0, 0, 0], "warning"), ([2, 2, 0, 0], "FAILED"), ([4, 0], "FAILED"), ([np.nan], "FAILED")],
)
def test_one_token_a_little_past_its_margin_is_no_bug(checkpoint, monkeypatch, gaps, status):
    core = load_core(checkpoint("llama"), backend=MLX_BACKEND, method="none")
    monkeypatch.setattr(rounding, "scores", lambda *_: [rounding.Score(gap, 1, 3) for gap in gaps])
    assert same_as_mlx_lm(core, [(PROMPT, PROMPT)]).status == status
