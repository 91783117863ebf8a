"""`mlxspec bench`."""

import json
import math
import random
import shlex
import shutil
from html.parser import HTMLParser

import pytest

from mlxspec import _machine
from mlxspec._api import load_core
from mlxspec._tools.bench import arms, cases, plots, runs, suite, verdict
from mlxspec._tools.bench.summary import summarise
from mlxspec._tools.prompt_sets.entry import Entry

HOSTILE = '<script>alert("x")</script> | [a](b) </pre><img src=x> [bold]\x1b[31m'


@pytest.fixture
def command(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("mlxspec._tools.bench.runs.folder", lambda: tmp_path / "logs")
    lines = [{"prompt": "six ten, six ten", "category": "a"}, {"prompt": HOSTILE, "category": HOSTILE}]
    (tmp_path / "prompts.jsonl").write_text("\r\n\r\n".join(map(json.dumps, lines)), encoding="utf-16")
    model = checkpoint("llama")
    return [
        "bench",
        "--model",
        model,
        "-md",
        model,
        "--prompts",
        tmp_path / "prompts.jsonl",
        "-m",
        9,
        "--repeats",
        2,
        "--backend",
        "stock",
    ]


def test_every_method_and_sweep_is_reported(cli, command, tmp_path):
    sweeps = ["--depths", "3", "--temps", "0,0.8", "--contexts", "0,150", "--repeats", 1]
    report = cli(*command, *sweeps, "--control", "--json").json()
    names = ["plain", "plain again", "auto", "draft-model", "draft-model:3", "ngram", "ngram:3", "suffix", "suffix:3"]
    assert [row["arm"] for row in report["totals"]] == [*names, "mlx-lm"] * 4 and len(report["rows"]) == 80
    assert all(row["identical"] is (None if row["temp"] else True) for row in report["rows"])
    (perfect,) = (r for r in report["rows"][:10] if r["arm"] == "draft-model:3")
    assert (perfect["tokens_per_round"], perfect["acceptance_by_depth"]) == (4, [1, 1, 1])
    assert report["complete"] and report["machine"]["chip"] and not list((tmp_path / "logs").iterdir())


def test_speedups_are_medians_of_pairs_and_their_geometric_mean():
    def run(arm, prompt, repeat, tps, tokens=(1, 2)):
        where = {"prompt": prompt, "repeat": repeat, "context": 0, "temp": 0, "category": "ab"[prompt]}
        return {"arm": arm, "tps": tps, "ttft": 1, "tokens": list(tokens), **where}

    timed = [run("plain", 0, n, tps) for n, tps in enumerate([10, 20, 40])] + [run("plain", 1, 0, 10)]
    timed += [run("x", 0, n, tps) for n, tps in enumerate([30, 40, 20])] + [run("x", 1, 0, 80, (1, 3))]
    rows, totals = summarise(timed, ["plain", "x"], False)
    assert rows[1]["speedup"] == {"median": 2, "least": 0.5, "most": 3}
    assert totals[1]["speedup"] == pytest.approx({"median": 4, "least": 2, "most": 8})
    assert [row["identical"] for row in (rows[1], rows[3], totals[1])] == [True, False, False]


def synthetic_runs(speeds):
    """`speeds` has each arm's speed in each repeat of three prompts. An arm named ngram drafts nothing."""
    timed = []
    for name, by_repeat in speeds.items():
        for index, tps in enumerate(by_repeat):
            where = {"prompt": index % 3, "repeat": index // 3, "context": 0, "temp": 0, "category": "abc"[index % 3]}
            drafts = {} if name == "mlx-lm" else {"levels": [[1, 2]] if name in ("mtp", "auto") else []}
            timed.append({"arm": name, "tps": tps, "ttft": 1, **drafts, **where})
    return timed


def judge(speeds):
    timed = synthetic_runs(speeds)
    ours = [arms.Arm(name, None, {"method": name}) for name in speeds if name in ("mtp", "auto", "ngram")]
    (found,) = verdict.verdicts(timed, summarise(timed, list(speeds), False)[1], ours)
    return found


STEADY = [10, 10, 10, 10.1, 9.9, 10, 9.9, 10, 10.1]


@pytest.mark.parametrize(
    ("speeds", "outcome", "arm", "words"),
    [
        ({"mtp": [15] * 9, "auto": [12] * 9, "mlx-lm": [99] * 9}, "faster", "mtp", "Fastest: mtp, at 1.50x"),
        ({"mtp": [15] * 9, "auto": [14.9] * 9}, "faster", "mtp", "Too close to it to tell: auto."),
        ({"mtp": [9] * 9}, "no gain", "plain", "mtp, gave 0.90x"),
        ({"ngram": [17] * 9}, "no gain", "plain", "No method drafted"),
        ({"mtp": [15] * 3}, "too few runs", None, "--repeats 3"),
        ({"mtp": [6] * 3 + [12] * 3 + [20] * 3}, "too noisy", None, "mtp, gave 1.20x"),
        ({"mtp": [5] * 3}, "too few runs", None, "mtp, gave 0.50x"),
        ({"mtp": [15] * 9, "ngram": [5.7] * 9}, "too noisy", None, "Close other programs"),
        ({"mtp": [15] * 9, "plain again": [17] * 9}, "too noisy", None, "Close other programs"),
        ({}, "too few runs", None, "No verdict"),
    ],
)
def test_the_verdict_says_what_the_runs_can_tell(speeds, outcome, arm, words):
    found = judge({"plain": STEADY} | speeds)
    assert (found["outcome"], found["arm"]) == (outcome, arm) and words in found["text"]


def test_noise_alone_is_rarely_called_a_speedup_and_a_real_one_usually_is():
    rng = random.Random(0)

    def share_called_faster(true_speedup):
        def speeds(median):
            return [median * math.exp(rng.gauss(0, 0.1)) for _ in range(9)]

        outcomes = [judge({"plain": speeds(10), "mtp": speeds(10 * true_speedup)})["outcome"] for _ in range(300)]
        return outcomes.count("faster") / len(outcomes)

    assert share_called_faster(1) <= 0.04
    assert share_called_faster(1.3) > 0.9


def test_a_method_that_drafted_nothing_gets_no_bar():
    rows, totals = summarise(synthetic_runs({"plain": [10] * 3, "ngram": [5.7] * 3}), ["plain", "ngram"], False)
    (plot,) = plots.plots({"rows": rows, "totals": totals})
    assert "drafted nothing" in plot and ">0.57<" not in plot


@pytest.fixture
def steady(monkeypatch):
    """Each round takes the same time: plain decoding writes 8 tokens a second."""
    reply = arms._reply
    monkeypatch.setattr(arms, "_reply", lambda *given: (run := reply(*given)) | {"tps": 64 / run["rounds"]})


def test_the_output_opens_with_the_result_and_a_command_that_runs_that_setting(cli, command, tmp_path, steady):
    flags = ["--methods", "draft-model:3", "--no-mlx-lm", "--chat-template-config", '{"a": "b c"}']
    outcome = cli(*command, *flags, "--report", tmp_path / "report.html")
    chip, *lines, text, advice = outcome.out.splitlines()[:6]
    assert chip.startswith(f"Chip: {_machine.chip()}, ")
    speeds = "Greedy: 8.0 tokens/s plain, 32.0 with draft-model:3"
    assert lines == ["Model: llama, not quantized", "Drafter: llama", speeds]
    assert text.startswith("Fastest: draft-model:3, at 4.00x")
    assert advice.startswith("  mlxspec generate --model llama --draft-model llama ")
    assert outcome.out.index("all categories") < outcome.out.index("by category")
    page = (tmp_path / "report.html").read_text()
    assert page.index(speeds) < page.index("--num-draft-tokens 3") < page.index("<svg")
    own_command = outcome.err.partition("its command is: ")[2].splitlines()[0]
    result = cli(*shlex.split(own_command)[1:], "-m", 9, "--json").json()
    assert (result["method"], result["drafted"], result["rounds"]) == ("draft-model", 6, 2)


def test_runs_that_cannot_tell_recommend_nothing(cli, command, tmp_path, steady):
    command = [*command, "--methods", "draft-model:3", "--no-mlx-lm", "--repeats", 1]
    outcome = cli(*command, "--markdown", "--report", tmp_path / "report.html")
    assert "Too few runs to tell" in outcome.out
    assert "mlxspec generate" not in outcome.out + outcome.err + (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("form", [[], ["--markdown"], ["--json"]])
def test_a_report_has_no_path_and_none_of_the_users_text(cli, command, checkpoint, tmp_path, steady, form):
    source = checkpoint("llama", bits=4)
    folders = ["alice/mine", "alice/one/small", "alice/two/small"]
    model, first, second = (shutil.copytree(source, tmp_path / folder) for folder in folders)
    (model / "README.md").write_text("---\nbase_model: acme/Llama-Tiny\n---\n")
    flags = ["--model", model, "-md", first, "--also-draft-model", second, "--methods", "draft-model:3", "--no-mlx-lm"]
    flags += ["--system-prompt", "Payroll", "--chat-template-config", '{"note": "Payroll"}', "--categories", "a"]
    outcome = cli(*command, *flags, "--repeats", 3, *form, "--report", tmp_path / "report.html")
    for report in (outcome.out, (tmp_path / "report.html").read_text()):
        assert "mine (from acme/Llama-Tiny)" in report and "mlxspec generate --model mine " in report
        assert "mine (from acme/Llama-Tiny), 4 bits" in report or json.loads(report)["model"]["bits"] == 4
        assert not [word for word in ("alice", "pytest", "Payroll", "six ten") if word in report]


def test_each_drafters_arms_name_it_and_lookups_name_none(checkpoint):
    model = checkpoint("llama")
    core = load_core(model, draft_model=model, backend="stock")
    made = arms.ours({"a/small": core, "b/small": core}, ["auto", "ngram"], [])
    assert {arm.name: arm.settings["draft_model"] for arm in made} == {
        "auto (small)": "a/small",
        "ngram": None,
        "auto (b/small)": "b/small",
    }


def test_a_new_setting_changes_a_logs_identity_only_when_it_is_set():
    released = {"model": "m", "seed": None, "max_tokens": 6}
    assert list(runs.hashed_settings({"max_context": None, "temp": 0.0} | released).items()) == list(released.items())
    assert runs.hashed_settings(released | {"max_context": 9}) != released


def test_a_cache_that_cannot_be_written_does_not_stop_a_benchmark(cli, command, tmp_path):
    (tmp_path / "logs").write_text("A file is in the way.")
    outcome = cli(*command, "--methods", "ngram", "--no-mlx-lm", "--repeats", 1, "--json")
    assert outcome.json()["complete"] and outcome.err.count("Cannot write to") == 1


def test_suffix_never_sees_the_answer_in_an_earlier_repeat(cli, command, tmp_path):
    assert cli(*command, "--methods", "suffix:8", "--no-mlx-lm", "--log", tmp_path / "log").status == 0
    logged = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()[1:]]
    assert min(run["rounds"] for run in logged) > 4


def test_prompts_and_replies_stay_text(cli, command, tmp_path):
    outcome = cli(
        *command, "--methods", "auto", "--markdown", "--with-prompts", "--report", tmp_path / "new/report.html"
    )
    tags = set()
    text = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.handle_data = text.append
    parser.feed((tmp_path / "new/report.html").read_text())
    assert "svg" in tags and not tags & {"script", "img", "link", "a"} and HOSTILE in text
    assert r"\<script\>" in outcome.out and "\x1b" not in outcome.out
    assert {line.replace(r"\|", "").count("|") for line in outcome.out.splitlines() if line[:1] == "|"} == {9, 10}
    table = cli(*command, "--methods", "auto").out
    assert "[bold]" in table and "\x1b" not in table


def test_an_interrupted_benchmark_keeps_its_rows_and_goes_on(cli, command, tmp_path, monkeypatch):
    reply = arms._reply
    calls = []

    def counted(*arguments):
        calls.append(1)
        if len(calls) == 7:
            raise KeyboardInterrupt
        return reply(*arguments)

    monkeypatch.setattr(arms, "_reply", counted)
    command = [*command, "--methods", "ngram", "--no-mlx-lm", "--json", "--report", tmp_path / "report.html"]
    first = cli(*command)
    assert first.status == 130 and [row["runs"] for row in json.loads(first.out)["totals"]] == [2, 2]
    assert str(tmp_path / "logs") in first.err and str(tmp_path) not in first.out
    assert "Interrupted" in (tmp_path / "report.html").read_text()
    with next((tmp_path / "logs").iterdir()).open("a") as log:
        log.write('\n{"arm": "pla')
    assert [row["runs"] for row in cli(*command).json()["totals"]] == [4, 4]
    assert len(calls) == 7 + 2 + 4  # Each arm warms up again.


def test_llama_cpp_is_timed_through_its_own_benchmark(cli, command, tmp_path):
    program = tmp_path / "llama-bench"
    program.write_text("""#!/bin/sh\ncase "$*" in *" -d "*) s=5;; *) s=50;; esac; echo '[{"avg_ts": '$s'}]'""")
    program.chmod(0o755)
    flags = ["--methods", "ngram", "--categories", "a", "--llama-cpp", tmp_path, "--gguf", program, "--json"]
    row = cli(*command, *flags).json()["totals"][-1]
    assert (row["arm"], row["tokens_per_second"]["median"], row["identical"]) == ("llama.cpp", 5, None)
    program.write_text("#!/bin/sh\necho cannot load >&2; exit 1")
    cli(*command, *flags).refused("cannot load", "--gguf")


def test_a_case_names_its_models_and_marks_others_figures(cli, command, checkpoint, monkeypatch):
    for path in cases.FOLDER.glob("*.toml"):
        case = cases.read(path.stem)
        assert case.keys() <= {*cases.SETTINGS, "other_drafters", "published"}
        assert all(figure["source"].startswith("https://") for figure in case.get("published", []))
    case = {"model": str(checkpoint("qwen3_5")), "method": "mtp", "published": cases.read("qwen-32b")["published"]}
    monkeypatch.setattr(cases, "read", lambda _: case)
    out = cli("bench", "--case", "tiny", *command[5:], "--categories", "a", "--repeats", 1, "--methods", "mtp:2").out
    assert "Model: qwen3_5" in out and "Drafter: its own MTP head" in out
    assert out.index("Published by others") < out.index("17.74")


def test_padding_reaches_the_length_and_keeps_the_prompt(checkpoint):
    short, long = suite.tasks(load_core(checkpoint("llama")), [Entry("hello")], [0, 300])
    assert len(long.tokens) == 300 and long.tokens[-len(short.tokens) :] == short.tokens


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--depths", "1,x"], "--depths"),
        (["--temps", "-1"], "--temps"),
        (["--contexts", "9000"], "holds 8192"),
        (["--methods", "mtp"], "can use: auto, draft-model"),
        (["--methods", "ngram:x"], "not a setting"),
        (["--categories", "b"], "No prompt has"),
        (["--repeats", "0"], "--repeats"),
        (["--case", "x"], "smollm2"),
        (["--gguf", "x"], "Give both"),
        (["--report", "."], "Cannot write"),
    ],
)
def test_bad_settings_are_refused(cli, command, flags, words):
    cli(*command, *flags).refused(words)


def test_files_that_are_read_are_never_overwritten_and_a_broken_line_is_named(cli, command, tmp_path):
    before = command[6].read_bytes()
    cli(*command, "--report", command[6]).refused("overwrite")
    cli(*command, "--log", command[6]).refused("not the log")
    assert command[6].read_bytes() == before
    command[6].write_text('{"prompt": "a"}\n\n{"prompt": \n')
    cli(*command).refused("Line 3")
