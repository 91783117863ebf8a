"""Thinking, stop strings, tool choice and sampling defaults, from a request to the reply of a scripted model."""

import json
from itertools import pairwise

import numpy as np
import pytest
from support import tiny
from support.dialects import Parsed, model
from support.oracles import script

import mlxspec
from mlxspec._chat.events import End
from mlxspec._serve import server
from mlxspec._serve.models import ServedModel
from mlxspec._serve.openai_chat import ChatBody, CompletionBody
from mlxspec._serve.served_reply import open_reply
from mlxspec._serve.worker import ServerLimits, Worker

CALL = "\n<function=run>\n<parameter=text>\nls\n</parameter>\n</function>\n"
# After a line break the model reasons for ever. If that is closed, it answers and calls a tool.
SCRIPTS = [
    ["\n", "Hmm", "; well", "Hmm"],
    ["</think>", "\n\nSeven", "; more.", "<tool_call>", CALL, "</tool_call>", "<|im_end|>"],
]
QUESTION = [{"role": "user", "content": "Pick one."}]
TOOL = {"type": "function", "function": {"name": "run", "parameters": {"properties": {"text": {"type": "string"}}}}}
RECOMMENDED = {"do_sample": True, "temperature": 50.0, "top_k": 20, "repetition_penalty": 1.0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its next token depends on the last alone."""
    chat = model("qwen3_8")
    backend = chat.backend([word for words in SCRIPTS for word in words if word not in ("\n", *chat.markers)])

    def edit(tensors):
        for words in SCRIPTS:
            for token, following in pairwise(backend.encode(word).ids[0] for word in words):
                row = tensors["model.embed_tokens.weight"][token]
                tensors["lm_head.weight"][following] += 4 * row / np.linalg.norm(row)
        silent = {name: 0 * x for name, x in tensors.items() if name.endswith(("o_proj.weight", "down_proj.weight"))}
        return tensors | silent

    end = chat.ends[0]
    folder = tiny.write("llama", tmp_path_factory.mktemp("thinker"), vocab_size=320, eos_token_id=end, edit=edit)
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": chat.source}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text(json.dumps(RECOMMENDED))
    return folder


@pytest.fixture(scope="module")
def engine(folder):
    return mlxspec.load(folder, backend="stock", method="none", max_tokens=20)


def opened(engine, kind=ChatBody, **fields):
    body = fields if kind is CompletionBody else {"messages": QUESTION} | fields
    return open_reply(engine._core, kind.parse(json.dumps(body).encode())[1])


def served(engine, **fields):
    stream = opened(engine, **fields)
    events = []
    stream.deliver = events.append
    served_model = ServedModel("tiny", lambda: engine._core)
    worker = Worker([served_model], ServerLimits())
    worker.acquire(served_model)
    worker.submit(stream, served_model)
    while not (events and isinstance(events[-1], End | Exception)):
        worker.step()
    return Parsed(events[:-1]), events[-1]


def prompt_of(engine, **fields):
    return engine._core.tokenizer.decode(opened(engine, **fields).request.prompt.tokens)


@pytest.mark.parametrize("budget", [1, 4, 5, 7])
def test_a_budget_gives_one_reply_with_drafting_and_without(folder, engine, budget):
    plain = engine.generate(QUESTION, thinking_budget=budget, max_tokens=40)
    reasoning = "".join((["Hmm", "; well"] * 4)[:budget])
    assert plain.text == f"{reasoning}\n</think>\n\nSeven; more.<tool_call>{CALL}</tool_call>"

    prompt = engine._core.encode(QUESTION, engine._core.defaults).tokens
    endless = engine.generate(QUESTION).tokens
    assert len(endless) == 20
    for truth in (endless, plain.tokens):  # The first drafter runs past the budget, and the second knows of it.
        drafting = script(mlxspec.load(folder, backend="stock"), prompt + truth)
        drafted = drafting.generate(QUESTION, thinking_budget=budget, max_tokens=40)
        assert drafted.tokens == plain.tokens and (drafted.accepted > 0 or budget == 1)


def test_the_flags_reach_the_terminal(cli, folder):
    command = ["generate", "--model", folder, "--backend", "stock", "--prompt", "Pick one.", "-m", 20, "--json"]
    reply = cli(*command, "--thinking", "on", "--thinking-budget", 2, "--stop", ";").json()
    assert (reply["text"], reply["finish_reason"]) == ("Hmm; well\n</think>\n\nSeven", "stop")
    assert cli(*command, "--thinking", "off").json()["prompt_tokens"] == reply["prompt_tokens"] + 4


def test_a_served_reply_has_its_budget_and_stops_only_in_its_answer(engine):
    reply, end = served(engine, thinking_budget=4, stop=";")
    assert reply.parts == ("Hmm; wellHmm; well", "Seven", [])
    assert (end.reason, end.stop, end.thought, end.written, end.context_full) == ("stop", ";", 6, 8, False)


def test_a_reply_that_fills_the_context_says_so(folder, engine):
    small = mlxspec.load(folder, backend="stock", max_context=len(opened(engine).request.prompt) + 3)
    assert [served(small, max_tokens=limit)[1].context_full for limit in (2, 9)] == [False, True]


def test_the_log_says_why_a_short_reply_has_no_answer(engine, notices):
    assert served(engine, max_tokens=8, thinking_budget=2)[1].reason == "length" and "no answer" not in notices.text
    reply, _ = served(engine, max_tokens=8)
    assert reply.parts[1] == "" and "reasoning took all of its 8 tokens" in notices.text


def test_tool_choice_none_keeps_the_prompt_and_forbids_the_call(engine):
    assert prompt_of(engine, tools=[TOOL], tool_choice="none") == prompt_of(engine, tools=[TOOL])
    reply, end = served(engine, tools=[TOOL], thinking_budget=1)
    assert (reply.calls, end.reason) == ([("run", {"text": "ls"})], "tool_calls")
    reply, end = served(engine, tools=[TOOL], thinking_budget=1, tool_choice="none", max_tokens=6)
    assert reply.content.startswith("Seven; more.") and "<tool_call>" not in reply.content and not reply.calls


def test_the_more_exact_switch_for_thinking_wins(folder, engine):
    def thinks(engine, **fields):
        return prompt_of(engine, **fields).endswith("<think>\n")

    assert thinks(engine, reasoning_effort="low") and "Effort: low" in prompt_of(engine, reasoning_effort="low")
    assert not thinks(engine, reasoning_effort="none")
    assert not thinks(engine, reasoning_effort="low", chat_template_kwargs={"enable_thinking": False})
    assert thinks(engine, reasoning_effort="none", chat_template_kwargs={"enable_thinking": True})
    for settings in ({"thinking": "off"}, {"chat_template_config": {"enable_thinking": False}}):
        quiet = mlxspec.load(folder, backend="stock", **settings)
        assert not thinks(quiet) and thinks(quiet, enable_thinking=True)


def test_a_raw_prompt_keeps_its_control_tokens(engine):
    assert opened(engine, CompletionBody, prompt="<|im_end|>").request.prompt.tokens == model("qwen3_8").ends


def test_thinking_that_cannot_apply_is_named(engine, notices):
    engine.generate("Hi", ignore_chat_template=True, thinking=True, max_tokens=1)
    assert "Thinking and its budget have no effect" in notices.text


def test_the_models_sampling_fills_only_what_nobody_set(folder, engine):
    def sampling(engine, **changes):
        core = engine._core
        options = core.defaults.updated(changes)
        options = core.request(core.encode("Hi", options), options).options
        return options.temp, options.top_k, options.top_p

    assert sampling(engine) == (0, 0, 1)
    assert sampling(engine, sampling="model") == (50, 20, 1)
    assert sampling(engine, sampling="model", temp=0, top_p=0.5) == (0, 20, 0.5)
    assert sampling(mlxspec.load(folder, backend="stock", sampling="model", top_k=0), temp=1) == (1, 0, 1)


def test_a_typed_flag_wins_over_the_models_sampling(cli, folder):
    def tokens(*flags):
        command = ["generate", "--model", folder, "--backend", "stock", "-m", 8, "--seed", 1, "--json"]
        return cli(*command, *flags).json()["tokens"]

    assert tokens("--sampling", "model") == tokens("--temp", 50, "--top-k", 20) != tokens()
    assert tokens("--sampling", "model", "--temp", 0) == tokens()


@pytest.mark.parametrize(
    ("flags", "temp", "said"),
    [([], 50, "--temp 50.0 --top-k 20."), (["--temp", 0.5], 0.5, "--top-k 20."), (["--sampling", "greedy"], 0, None)],
    ids=str,
)
def test_serve_samples_as_the_model_recommends_and_says_so(folder, cli, monkeypatch, flags, temp, said):
    cores = []
    monkeypatch.setattr(server, "serve", lambda models, *_: cores.append(models[0].load()))
    outcome = cli("serve", "--model", folder, "--backend", "stock", "--port", 0, *flags)
    assert opened(mlxspec.Engine(*cores)).request.options.temp == temp
    assert (f"the model's own: {said or ''}" in outcome.err) == bool(said)


def test_a_missing_or_broken_recommendation_is_named(tmp_path, notices):
    folder = tiny.write("llama", tmp_path)
    mlxspec.load(folder, backend="stock").generate("Hi", sampling="model", max_tokens=1)
    assert "so it is greedy" in notices.text
    (folder / "generation_config.json").write_text('{"temperature": "hot"}')
    with pytest.raises(mlxspec.MlxspecError, match=r"generation_config\.json, temperature should"):
        mlxspec.load(folder, backend="stock").generate("Hi", sampling="model", max_tokens=1)


@pytest.mark.parametrize(
    ("fields", "repeats"),
    [
        ({}, True),
        ({"repetition_context_size": 200}, False),
        ({"repetition_context_size": 0}, False),
        ({"repeat_last_n": -1}, False),
        ({"repeat_last_n": 0}, True),
    ],
    ids=str,
)
def test_a_request_may_widen_the_repetition_penalty_to_reach_a_long_loop(engine, fields, repeats):
    messages = [{"role": "user", "content": "Hmm" + "." * 30}]
    reply, _ = served(engine, messages=messages, repeat_penalty=1000, max_tokens=1, **fields)
    assert (reply.reasoning == "Hmm") == repeats


def test_the_flag_widens_the_repetition_penalty(cli, folder):
    command = ["generate", "--model", folder, "--backend", "stock", "-p", "Hmm" + "." * 30, "-m", 1, "--json"]
    command += ["--repetition-penalty", 1000]
    assert cli(*command).json()["text"] == "Hmm" != cli(*command, "--repetition-context-size", -1).json()["text"]


def test_a_seed_of_minus_one_is_random(engine):
    assert len({served(engine, temperature=50, seed=-1)[0].reasoning for _ in range(3)}) > 1
