"""`mlxspec plan`."""

import json
import re
import shlex
import tomllib
from functools import cache

import mlx.core as mx
import mlx_lm
import pytest
from support import macs, tiny
from support.hub_stand_in import hide_models
from support.oracles import linux_only, peak_gb

from mlxspec import _machine
from mlxspec._engine.memory import TOKENIZER_BYTES
from mlxspec._options import Options
from mlxspec._resolve import catalogue, hub
from mlxspec._resolve.fit import chips
from mlxspec._tools.plan.plan import plan

MAC = ["--chip", "M2 Max", "--memory", 96]
QWEN = "mlx-community/Qwen3.8-27B-4bit"
HEADLINE_MODELS = sorted(tomllib.loads((catalogue.FOLDER / "shapes.toml").read_text()).keys() - {"version"})


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """Nothing is downloaded, and no drafter is found in the user's cache."""
    monkeypatch.setattr(hub, "download", lambda *_, **__: pytest.fail("it asked the Hub"))
    hide_models(monkeypatch, tmp_path)


@cache
def planned(model=QWEN, chip="M2 Max", cores=None, memory=96, context=2048):
    return plan(model, chips.machine(chip, memory, "auto", cores), context, Options())


def by_bits(report):
    return {row["bits"]: row for row in report["quantizations"]}


def first_of(report, method):
    return next(drafter for drafter in report["drafters"] if drafter["method"] == method)


def test_the_27b_has_the_published_conversions_sizes(cli, monkeypatch):
    monkeypatch.setattr(chips, "SAFE_IN_FLOAT16", macs.SAFE_IN_FLOAT16)
    report = cli("plan", "--model", "Qwen/Qwen3.6-27B", *MAC, "--json").json()
    published = {4: 16.08, 6: 22.80, 8: 29.53}  # These are mlx-community's, with the vision tower.
    for bits, size in published.items():
        assert by_bits(report)[bits]["download_gb"] == pytest.approx(size, rel=0.02)
    assert report["recommended_bits"] == 4
    assert report["drafters"][0]["method"] == "mtp"
    assert report["commands"][-1] == "mlxspec chat --model mlx-community/Qwen3.6-27B-4bit"
    assert not any("convert" in command for command in report["commands"])
    assert "--dtype float16" in cli("plan", "qwen3.8-27b-3bit", *MAC, "--json").json()["commands"][0]


@pytest.mark.parametrize(("memory", "logged"), [(16, 12_713_115_648), (24, 19_069_665_280), (32, 26_800_603_136)])
def test_a_named_mac_has_the_limit_that_macos_26_reports(memory, logged):
    assert chips.machine("M4", memory, "auto").usable == pytest.approx(logged, rel=1e-5)


@pytest.mark.parametrize(
    ("model", "token_bytes"),
    [
        ("mlx-community/Qwen3.6-27B-4bit", (16 + 1) * 2 * 4 * 256 * 2),  # 16 of 64 layers, and the MTP head.
        (QWEN, 16 * 2 * 4 * 256 * 2),  # DFlash 2 keeps only its window.
        ("mlx-community/gemma-4-31B-it-4bit", 10 * 2 * 4 * 512 * 2),  # 10 of 60 layers.
    ],
)
def test_only_full_attention_layers_grow_with_the_context(model, token_bytes):
    short, long = (by_bits(planned(model, context=tokens))[4]["cache_gb"] for tokens in (16_384, 32_768))
    # A buffer has room for an eighth more than it holds.
    assert (long - short) * 1e9 == pytest.approx(16_384 * 9 / 8 * token_bytes)


def test_attention_scores_are_counted_where_mlx_writes_them_out():
    def growth(model):
        short, long = (by_bits(planned(model, context=tokens))[4]["working_gb"] for tokens in (2048, 4096))
        return (long - short) * 1e9

    assert growth(QWEN) == pytest.approx(24 * 2048 * 2048 * 2)  # It has 24 heads of 256.
    assert growth("mlx-community/Qwen3-8B-4bit") == 0  # Attention is fused for heads of 128.
    # Chunks shrink in a long context, so that the scores stop at 1 GB.
    capped = by_bits(planned(context=65_536))[4]["working_gb"] - by_bits(planned())[4]["working_gb"]
    assert capped * 1e9 == pytest.approx(1e9 - 24 * 2048 * 2048 * 2)


def test_a_16_bit_block_head_is_counted_at_4_bits():
    # DFlash 2 has 1,924,404,480 weights, of which two codebooks of 248,320 by 256 stay in 16 bits.
    codebooks = 2 * 248_320 * 256
    expected = (1_924_404_480 - codebooks) * 4.5 / 8 + codebooks * 2
    assert first_of(planned(), "dflash2")["loaded_gb"] == pytest.approx(expected / 1e9, rel=0.01)


@pytest.mark.parametrize("chip", ["M1 Max", "M2 Ultra", "M3", "M4 Pro", "M5 Max"])
def test_a_pass_of_several_rows_costs_more_than_one_step_and_less_than_a_step_for_each(chip):
    costs = planned(chip=chip)["projected_row_costs"]
    assert all(1 < low <= high < rows for rows, (low, high) in enumerate(costs, 1) if rows >= 4)


def test_an_m2_verifies_3_to_8_rows_for_about_one_price():
    costs = dict(enumerate((high for _, high in planned(cores=38)["projected_row_costs"]), 1))
    assert costs[1] == pytest.approx(1)
    assert costs[3] < costs[8] < 1.1 * costs[3] < costs[2]
    assert costs[9] > 1.7 * costs[8]


def test_an_m5_verifies_up_to_16_rows_for_about_one_price():
    costs = dict(enumerate((high for _, high in planned(chip="M5 Max", cores=40)["projected_row_costs"]), 1))
    assert costs[9] < 1.05 * costs[8] and costs[16] < 1.2 * costs[8]
    assert 1.2 < costs[16] < 54 / 33 * 1.15  # Another engine's 16 rows take 54 ms there, and MLX's one row 33.


@pytest.mark.parametrize(
    ("chip", "cores", "bandwidth"), [("M2 Max", 38, 400e9), ("M4", 10, 120e9), ("M5 Max", 40, 614e9)]
)
def test_no_projection_beats_the_memorys_bandwidth(chip, cores, bandwidth):
    # Qwen3-8B has 8.19 billion weights, by its model card. A step reads all but the embedding, at 4.5 bits each.
    step_bytes = (8.19e9 - 151_936 * 4096) * 4.5 / 8
    cached_token_bytes = 36 * 2 * 8 * 128 * 2
    seconds = {}
    for context in (1, 32_768):
        low, high = by_bits(planned("mlx-community/Qwen3-8B-4bit", chip, cores, 96, context))[4]["projected_plain_tps"]
        assert low < high < bandwidth / (step_bytes + context * cached_token_bytes)
        seconds[context] = 1 / high
    assert seconds[32_768] - seconds[1] > 32_767 * cached_token_bytes / bandwidth


@pytest.mark.parametrize("name", HEADLINE_MODELS)
def test_a_headline_model_is_planned_offline_and_its_figures_agree(name):
    report = planned(name if name.endswith("bit") else f"{name}-4bit", "m4pro", memory=48, context=None)
    [row] = report["quantizations"]
    contexts = list(row["longest_context"].values())
    assert row["fits"] and report["context"] <= contexts[0] and contexts == sorted(contexts)
    assert row["memory_gb"] == pytest.approx(
        sum(row[f"{part}_gb"] for part in ("weights", "drafter", "cache", "working"))
    )

    preferred, *others, _ = report["drafters"]
    speeds = preferred["projected_tps"]
    assert row["drafter_gb"] == preferred["loaded_gb"]
    assert row["projected_drafting_tps"] == [speeds["prose"][0], speeds["code"][1]]
    assert row["projected_plain_tps"][0] < row["projected_plain_tps"][1] < speeds["code"][1]
    for other in others:
        assert sum(map(sum, other["projected_tps"].values())) < 1.1 * sum(map(sum, speeds.values())), other["id"]
    if "-A" in name:  # A step reads only some of the experts.
        assert row["projected_plain_tps"][0] > 2 * 273 / row["weights_gb"]


def test_the_longest_context_is_the_last_that_fits():
    model = "mlx-community/Qwen3.6-27B-4bit"
    longest = by_bits(planned(model, memory=32))[4]["longest_context"]["unquantized"]
    reports = [planned(model, memory=32, context=tokens) for tokens in (longest, longest + 1)]
    assert by_bits(reports[0])[4]["memory_gb"] <= reports[0]["machine"]["room_gb"]
    assert [first_of(report, "mtp")["fits"] for report in reports] == [True, False]


def test_a_drafter_that_does_not_fit_gives_way_to_one_that_does(cli):
    assert planned()["commands"] == [f"mlxspec chat --model {QWEN} --draft-model z-lab/Qwen3.8-27B-DFlash2"]
    out = cli("plan", "--model", QWEN, "--chip", "M4", "--memory", 21.5, "--context", 2048).out
    assert re.search(r"^mtp .*\ndflash2 .*too much", out, re.MULTILINE)
    assert out.endswith(f"mlxspec add-head --model {QWEN}\nmlxspec chat --model {QWEN}\n")


def test_what_does_not_fit_is_said(cli):
    out = cli("plan", "--model", "mlx-community/Qwen3.6-27B-8bit", "--chip", "M3", "--memory", 24).out
    assert "too much" in out and "Nothing fits" in out and "wired_limit_mb" in out
    assert "mlxspec chat" not in out


def test_the_figures_on_the_page_agree_and_the_columns_are_named(cli, checkpoint, monkeypatch):
    out = cli("plan", "--model", "qwen3.6-27b", "--chip", "M4", "--memory", 24).out
    room = float(re.search(r"M4 with 25.8 GB \(24 GiB\), of which a model can have ([\d.]+) GB", out)[1])
    rows = re.findall(r"^\d+ +[\d.]+ GB +([\d.]+) GB( \(too much\))?", out, re.MULTILINE)
    assert len(rows) == 5 and all((float(size) > room) == bool(too_much) for size, too_much in rows)
    assert re.search("--kv-bits 8 +--kv-bits 4 +without drafting +with drafting", out)
    assert "\nmlxspec run qwen3.6-27b\n" in out

    monkeypatch.setattr(_machine, "memory", lambda: 24 * 2**30)
    assert "25.8 GB (24 GiB)" in cli("plan", "--model", "smollm2-360m").out
    assert "24 GiB" in _machine.in_words(_machine.describe())


def test_with_no_model_it_says_what_is_worth_running(cli):
    report = cli("plan", *MAC, "--json").json()
    assert report["run"] == "mlxspec run qwen3.8-27b"
    rows = {row["name"]: row for row in report["models"]}
    assert by_bits(planned("qwen3.8-27b", context=None))[4].items() <= rows["qwen3.8-27b"].items()
    published = {"qwen3.5-9b": 5.98, "qwen3.5-4b": 3.06, "qwen3-8b": 4.62, "qwen3.6-35b-a3b": 20.43}
    assert {name: rows[name]["download_gb"] for name in published} == pytest.approx(published, rel=0.03)


@pytest.mark.parametrize("bits", [5, 8, 16])
def test_a_width_in_a_short_name_is_the_one_planned(bits):
    report = planned(f"qwen3-8b-{bits}bit")
    assert list(by_bits(report)) == [bits] and report["run"] == f"mlxspec run qwen3-8b-{bits}bit"


def test_a_small_mac_is_offered_a_small_model(cli, monkeypatch):
    monkeypatch.setattr(catalogue, "suggested", lambda: ["qwen3.8-27b", "qwen3.5-4b", "smollm2-360m"])
    out = cli("plan", "--chip", "M1", "--memory", 8).out
    assert re.search(r"^qwen3.5-4b +mtp ", out, re.MULTILINE) and "without a drafter: qwen3.8-27b (" in out
    assert out.endswith("mlxspec run qwen3.5-4b\n")


def test_a_model_with_no_drafter_is_told_of_train(cli, checkpoint):
    assert f"mlxspec train --model {checkpoint('llama')}" in cli("plan", "--model", checkpoint("llama")).out
    assert not any("train" in note for note in planned()["notes"])


def test_a_mixed_conversion_is_planned_at_its_real_size(cli, checkpoint, tmp_path):
    def widths(path, layer):
        return False if "lm_head" in path else {"bits": 8 if "mlp" in path else 4, "group_size": 32}

    folder = tmp_path / "mixed"
    mlx_lm.convert(str(checkpoint("llama")), str(folder), quantize=True, quant_predicate=widths)
    [row] = cli("plan", "--model", folder, "--json").json()["quantizations"]
    assert round(row["weights_gb"] * 1e9) == sum(x.nbytes for x in mx.load(str(folder / "model.safetensors")).values())


def test_the_commands_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write("qwen3_5", tmp_path / "my model")
    report = cli("plan", "--model", "my model", "--json").json()
    assert [drafter["method"] for drafter in report["drafters"]] == ["mtp", "ngram"]
    convert, chat = (shlex.split(command)[1:] for command in report["commands"])
    assert cli(*convert).status == 0
    assert cli("generate", *chat[1:], "-m", 4, "--json").json()["method"].startswith("mtp")


@linux_only
@pytest.mark.parametrize("tokens", [512, pytest.param(4096, marks=pytest.mark.slow)])
def test_a_tiny_hybrids_memory_is_within_a_tenth(cli, checkpoint, tokens):
    model = checkpoint("qwen3_5", bits=4, hidden_size=256, intermediate_size=512, vocab_size=4096)
    [row] = cli("plan", "--model", model, "--context", tokens, "--json").json()["quantizations"]
    tokenizer_gb = 4096 * TOKENIZER_BYTES / 1e9  # MLX does not count it.
    assert row["memory_gb"] - tokenizer_gb == pytest.approx(peak_gb(model, tokens), rel=0.1)


def test_bad_input_is_refused(cli, tmp_path, checkpoint):
    command = ["plan", "--model", "Qwen/Qwen3-8B"]
    cli(*command, "--chip", "M9", "--memory", 8).refused("M2 Max")
    cli(*command, "--chip", "M2").refused("--memory")
    cli(*command, *MAC, "--gpu-cores", 40).refused("--gpu-cores", "30 or 38")
    cli(*command, "--memory", "nan").refused("--memory")
    cli(*command, "--context", 10**7).refused("--context")
    cli("plan", "--model", checkpoint("gemma4_assistant")).refused("draft head")
    changes = [{"hidden_size": "wide"}, {"num_hidden_layers": 10**9}, {"quantization": 4}]
    changes.append({"quantization": {"bits": 4, "group_size": 0}})
    for change in changes:
        (tmp_path / "config.json").write_text(json.dumps(tiny.config("llama") | change))
        cli("plan", "--model", tmp_path).refused("broken")
