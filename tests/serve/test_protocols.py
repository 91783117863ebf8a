"""The protocols without a model: from a body to a request, and from scripted events to what the SDKs read."""

import asyncio
import json

import anthropic
import httpx2
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from mlxspec._chat import images
from mlxspec._chat.events import CallDelta, CallDropped, CallEnd, CallStart, End, Reasoning, Text
from mlxspec._checkpoint.language_model import LanguageModel
from mlxspec._serve import attachments, streaming
from mlxspec._serve.anthropic import MessagesBody, MessagesWriter
from mlxspec._serve.chat_request import Refusal
from mlxspec._serve.openai_chat import ChatBody, ChatWriter, CompletionBody
from mlxspec._serve.openai_responses import ResponsesBody
from mlxspec._serve.responses_writer import ResponsesWriter
from mlxspec._serve.served_reply import characters
from mlxspec._vision.sight import Sight

ASK = {"role": "user", "content": "Go."}
REMINDER = "<system-reminder>\nBe careful.\n</system-reminder>\n"
PLACEHOLDER = "[image omitted: this model cannot read it]"
PATH = {"type": "object", "properties": {"path": {"type": "string"}}}
READ = {"name": "read", "description": "Reads a file.", "parameters": PATH}
PATCH = {"name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}}
CODEX_TOOLS = [
    {"type": "namespace", "name": "functions", "tools": [{"type": "function", **READ}, {"type": "custom", **PATCH}]},
    {"type": "namespace", "name": "team", "description": "Other agents.", "tools": [{"type": "function", **READ}]},
]
BODIES = {
    ChatBody: {"messages": [ASK], "tools": [{"type": "function", "function": READ}]},
    MessagesBody: {"messages": [ASK], "tools": [{"name": "read", "input_schema": PATH}]},
    ResponsesBody: {"input": [ASK], "tools": [{"type": "function", **READ}]},
}
WRITERS = {ChatBody: ChatWriter, MessagesBody: MessagesWriter, ResponsesBody: ResponsesWriter}
every_protocol = pytest.mark.parametrize("kind", BODIES, ids=["chat", "messages", "responses"])


def parse(kind, **fields):
    return kind.parse(json.dumps(BODIES.get(kind, {}) | fields).encode())


def ask(kind, **fields):
    return parse(kind, **fields)[1]


def texts(request):
    return [(message["role"], message["content"]) for message in request.prompt]


def for_a_text_model(request):
    """The roles and texts that it gets, and the name of a recent part that it does not."""
    sight = Sight(LanguageModel("tiny", None, {"model_type": "llama"}, None, None), None)
    prompt, unread = attachments.read(request, sight)
    return [(message["role"], message["content"]) for message in images.marked(prompt)[0]], unread and unread.name


def tool_loop(kind, result="OUT", arguments='{"path": "a"}', after=()):
    """A question, a reasoned call and its result, then the messages `after`."""
    if kind is ChatBody:
        call = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": arguments}}
        turn = [{"role": "assistant", "reasoning_content": "WHY", "tool_calls": [call]}]
        turn += [{"role": "tool", "tool_call_id": "c1", "content": result}]
    elif kind is MessagesBody:
        call = {"type": "tool_use", "id": "c1", "name": "read", "input": arguments}
        turn = [{"role": "assistant", "content": [{"type": "thinking", "thinking": "WHY"}, call]}]
        turn += [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": result}]}]
    else:
        turn = [{"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "WHY"}]}]
        turn += [{"type": "function_call", "call_id": "c1", "name": "read", "arguments": arguments}]
        turn += [{"type": "function_call_output", "call_id": "c1", "output": result}]
    return {kind.PROMPT_FIELD: [ASK, *turn, *after]}


@every_protocol
def test_a_tool_loop_gives_the_same_messages_in_every_protocol(kind):
    call = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": {"path": "a"}}}
    assert ask(kind, **tool_loop(kind)).prompt == [
        ASK,
        {"role": "assistant", "content": "", "reasoning_content": "WHY", "tool_calls": [call]},
        {"role": "tool", "content": "OUT", "tool_call_id": "c1"},
    ]


@every_protocol
@pytest.mark.parametrize("arguments", ['{"path": "a', "", "[1]", '{"path": NaN}', "[" * 5000, None, 7], ids=range(7))
def test_a_broken_earlier_call_has_no_arguments(kind, arguments):
    (call,) = ask(kind, **tool_loop(kind, arguments=arguments)).prompt[1]["tool_calls"]
    assert call["function"] == {"name": "read", "arguments": {}}


@every_protocol
def test_half_a_character_does_not_end_a_conversation(kind):
    request = ask(kind, **tool_loop(kind, result="cut \ud83d", arguments='{"path": "\\ud83d"}'))
    assert request.prompt[1]["tool_calls"][0]["function"]["arguments"] == {"path": "\ufffd"}
    assert request.prompt[2]["content"] == "cut \ufffd"


@every_protocol
def test_a_reminder_or_system_message_in_a_tool_loop_is_no_new_question(kind):
    after = [{"role": "user", "content": REMINDER * 2}, {"role": "system", "content": "Plan mode is on."}]
    request = ask(kind, **tool_loop(kind, after=after))
    assert texts(request)[2:] == [("tool", f"OUT\n\n{REMINDER * 2}\n\nPlan mode is on.")]

    for question in (REMINDER + "Stop.", "Stop." + REMINDER):
        request = ask(kind, **tool_loop(kind, after=[{"role": "user", "content": question}]))
        assert texts(request)[2:] == [("tool", "OUT"), ("user", question)]


def test_a_reminder_beside_a_result_joins_it():
    fields = tool_loop(MessagesBody)
    fields["messages"][-1]["content"].append({"type": "text", "text": REMINDER})
    assert texts(ask(MessagesBody, **fields))[2:] == [("tool", f"OUT\n\n{REMINDER}")]


@every_protocol
@pytest.mark.parametrize(
    ("part", "text"),
    [
        ({"type": "image", "source": {"type": "base64", "data": "AAAA"}}, PLACEHOLDER),
        ({"type": "input_image", "image_url": "data:,"}, PLACEHOLDER),
        ({"type": "document", "source": {"type": "text", "data": "Notes."}}, "Notes."),
        ({"type": "document", "source": {"data": "AAAA"}}, PLACEHOLDER.replace("image", "document")),
        ({"type": "refusal", "refusal": "No."}, "No."),
        ({"type": "hologram"}, PLACEHOLDER.replace("image", "hologram")),
    ],
)
def test_what_a_model_cannot_read_in_a_result_becomes_text(kind, part, text):
    request = ask(kind, **tool_loop(kind, result=[{"type": "text", "text": "See:"}, part]))
    shown, unread = for_a_text_model(request)
    assert shown[2] == ("tool", f"See:\n{text}")
    assert (unread is not None) == ("omitted" in text)


@every_protocol
def test_a_picture_since_the_last_reply_is_refused_or_else_noted(kind):
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:," + "A" * 100_000}}]}
    reply = {
        "role": "assistant",
        "content": "[This reply was written without the image. tiny cannot see images.]\n\nHm.",
    }
    for messages in ([picture], [picture, ASK], [ASK, picture], [ASK, reply, picture, ASK], [picture, reply]):
        with pytest.raises(Refusal, match="tiny cannot see images") as caught:
            for_a_text_model(ask(kind, **{kind.PROMPT_FIELD: messages}, tools=[]))
        assert caught.value.field == kind.PROMPT_FIELD
        pasted = ask(kind, **{kind.PROMPT_FIELD: messages})
        shown, unread = for_a_text_model(pasted)
        assert unread == "image" and ("user", PLACEHOLDER) in shown and characters(pasted) < 1000
    later = ask(kind, **{kind.PROMPT_FIELD: [picture, reply, ASK]}, tools=[])
    assert for_a_text_model(later) == ([("user", PLACEHOLDER), ("assistant", "Hm."), ("user", "Go.")], None)
    assert for_a_text_model(ask(kind, **tool_loop(kind, result=picture["content"])))[1] == "image"


def test_the_billing_line_is_dropped():
    line = "x-anthropic-billing-header: cc_version=2.1.200.a3f; cch=1;"
    blocks = [{"type": "text", "text": line}, {"type": "text", "text": "Rules."}]
    for request in (
        ask(MessagesBody, system=blocks),
        ask(MessagesBody, system=f"{line}\nRules."),
        ask(ChatBody, messages=[{"role": "system", "content": blocks}, ASK]),
    ):
        assert texts(request) == [("system", "Rules."), ("user", "Go.")]


def test_only_text_is_continued():
    def after(content):
        request = ask(MessagesBody, messages=[ASK, {"role": "assistant", "content": content}])
        return request.continues, len(request.prompt)

    assert after("It is") == (True, 2)
    assert after("") == after([]) == (False, 1)
    assert after([{"type": "tool_use", "id": "c1", "name": "read", "input": {}}]) == (False, 2)


@every_protocol
def test_an_unknown_field_draws_a_notice_and_hints_draw_none(kind):
    hints = {"prompt_cache_options": {}, "context_management": [], "diagnostics": {}, "cache_prompt": True}
    idle = {"suffix": "", "n": 1, "mirostat": 0, "num_draft_tokens": 3}
    request = ask(kind, safeguards=[{"type": "new"}], usage={"include": True}, **hints, **idle)
    assert request.options == {}
    assert request.notices == ["The field 'safeguards' is not known here, and is ignored."]


@every_protocol
@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"max_tokens": -1, "stop": [], "temperature": None}, {}),
        ({"n_predict": 5.0, "repeat_penalty": "1.5"}, {"max_tokens": 5, "repetition_penalty": 1.5}),
        ({"max_completion_tokens": 2, "max_tokens": 9}, {"max_tokens": 2}),
        ({"repetition_penalty": 0, "top_k": -1}, {"repetition_penalty": 1.0, "top_k": 0}),
        ({"top_p": 0, "seed": -2}, {"top_p": 0, "top_k": 1, "seed": 2**64 - 2}),
        ({"logit_bias": [[7, -2]], "stop": "x"}, {"logit_bias": {7: -2}, "stop": ("x",)}),
        ({"xtc_probability": 1, "xtc_threshold": 0}, {"xtc_probability": 1, "xtc_threshold": 0}),
        ({"guided_json": PATH}, {"json_schema": PATH}),
        ({"enable_thinking": False, "reasoning_effort": "low"}, {"thinking": False}),
        ({"think": True, "reasoning_budget": 8}, {"thinking": True, "thinking_budget": 8}),
        ({"reasoning": {"effort": "none"}}, {"thinking": False}),
        ({"reasoning": {"enabled": True, "max_tokens": 8}}, {"thinking": True, "thinking_budget": 8}),
        ({"thinking": {"type": "enabled", "budget_tokens": 8}}, {"thinking": True, "thinking_budget": 8}),
        ({"thinking": {"type": "between_tools"}, "verbosity": "medium", "truncation": "auto"}, {}),
    ],
    ids=str,
)
def test_other_servers_spellings_are_taken(kind, fields, options):
    assert ask(kind, **fields).options == options


@pytest.mark.parametrize(
    ("kind", "fields", "field", "words"),
    [
        (ChatBody, {"temperature": -1}, "temperature", "greater than or equal to 0"),
        (ChatBody, {"stop": [""]}, "stop", "at least 1 character"),
        (ChatBody, {"max_completion_tokens": 0}, "max_completion_tokens", "greater than or equal to 1"),
        (ChatBody, {"top_logprobs": 21}, "top_logprobs", "20"),
        (ChatBody, {"logit_bias": {"a": 1}}, "logit_bias", "integer"),
        (ChatBody, {"stream_options": 1}, "stream_options", "JSON object"),
        (ResponsesBody, {"n": 2}, "n", "several requests"),
        (ChatBody, {"messages": [ASK, {"role": "bot"}]}, "messages.1.role", "'assistant'"),
        (ChatBody, {"tool_choice": {"function": {}}}, "tool_choice.function.name", "required"),
        (ChatBody, {"tool_choice": {"function": {"name": "write"}}}, "tool_choice", "not in tools"),
        (CompletionBody, {}, "prompt", "required"),
        (ChatBody, {"suffix": "b"}, "suffix", "Only /v1/completions"),
        (CompletionBody, {"prompt": [1], "suffix": "b"}, "prompt", "has to be text"),
        (MessagesBody, {"stop_sequences": [7]}, "stop_sequences", "string"),
        (MessagesBody, {"thinking": {"budget_tokens": -5}}, "thinking.budget_tokens", "greater"),
        (ResponsesBody, {"max_output_tokens": "many"}, "max_output_tokens", "integer"),
        (ResponsesBody, {"input": [{"role": "bot"}]}, "input.0.role", "'assistant'"),
        (ResponsesBody, {"text": {"format": {"type": "json_schema"}}}, "text.format", "no schema"),
    ],
)
def test_a_refusal_names_the_field_that_the_client_typed(kind, fields, field, words):
    with pytest.raises(Refusal, match=words) as caught:
        ask(kind, **fields)
    assert (caught.value.status, caught.value.field) == (400, field)
    assert "--" not in str(caught.value)


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.sampled_from(["", "x", "text", "custom"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "text", "name", "content", "tools", "source"]), inner, max_size=3)
    ),
    max_leaves=4,
)


@every_protocol
@given(data=st.data())
def test_any_damage_to_a_body_is_taken_or_refused(kind, data):
    fields = json.loads(json.dumps(BODIES[kind] | tool_loop(kind, result=[{"type": "text", "text": "OUT"}])))
    holder = fields
    while True:
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not holder[key] or not isinstance(holder[key], dict | list) or data.draw(st.integers(0, 3)) == 3:
            break
        holder = holder[key]
    holder[key] = data.draw(JSON)
    try:
        request = ask(kind, **fields)
    except Refusal as refusal:
        assert refusal.status == 400 and refusal.field
    else:
        assert all(isinstance(message["content"], str) for message in request.prompt)


def test_allowed_tools_narrow_the_choice_and_keep_the_list():
    tools = [{"type": "function", "function": {"name": name}} for name in ("a", "b")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    chat = ask(ChatBody, tools=tools, tool_choice=choice)
    assert (chat.tool_choice, chat.allowed_tools, len(chat.tools)) == ("required", ["b"], 2)

    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "namespace", "name": "team"}]}
    responses = ask(ResponsesBody, tools=CODEX_TOOLS, tool_choice=choice)
    assert (responses.tool_choice, responses.allowed_tools, len(responses.tools)) == ("auto", ["team__read"], 3)


def test_namespaces_and_custom_tools_become_functions_and_hosted_tools_are_left_out():
    declared = {"type": "additional_tools", "role": "developer", "tools": CODEX_TOOLS}
    request = ask(ResponsesBody, input=[declared, ASK], tools=[{"type": "web_search"}])
    read, patch, other = request.tools
    assert [read.name, patch.name, other.name] == ["read", "patch", "team__read"]
    assert other.description == "Other agents.\n\nReads a file."
    assert patch.parameters["required"] == ["input"]
    assert "start: /.+/" in patch.parameters["properties"]["input"]["description"]
    assert request.prompt == [ASK]
    assert request.notices == ["Built-in tools of type 'web_search' are left out of prompts."]


def test_a_deferred_tool_is_defined_where_it_is_found():
    tools = [{"name": "search"}, {"name": "read", "input_schema": PATH, "defer_loading": True}]
    found = tool_loop(MessagesBody, result=[{"type": "tool_reference", "tool_name": "read"}])
    messages = ask(MessagesBody, tools=tools, **found)

    search = {"type": "tool_search_call", "call_id": "c1", "arguments": {"query": "read"}}
    found = {"type": "tool_search_output", "call_id": "c1", "tools": [{"type": "function", **READ}]}
    responses = ask(ResponsesBody, tools=[{"type": "tool_search", "execution": "client"}], input=[ASK, search, found])

    for request in (messages, responses):
        assert [tool.deferred for tool in request.tools] == [False, True]
        definition = json.loads(request.prompt[2]["content"].partition(": ")[2])
        assert (definition["name"], definition["parameters"]) == ("read", PATH)


def test_a_deferred_tool_that_nothing_could_load_is_shown():
    hosted = [{"type": "tool_search_tool_regex_20251119", "name": "search"}, {"name": "read", "defer_loading": True}]
    alone = [{"type": "function", "defer_loading": True, **READ}]
    for request in (ask(MessagesBody, tools=hosted), ask(ResponsesBody, tools=alone)):
        assert [(tool.name, tool.deferred) for tool in request.tools] == [("read", False)]


def end(reason, **more):
    return End(reason, None, prompt=9, cached=4, written=5, thought=1, drafted=2, accepted=1, **more)


def call(name, arguments, step=3):
    text = json.dumps(arguments)
    deltas = [CallDelta(text[start : start + step]) for start in range(0, len(text), step)]
    return [CallStart("c1", name), *deltas, CallEnd("c1", name, text)]


def sent(kind, events, **fields):
    """The bytes of a streamed reply. A number among `events` is a silence until that many more writes are made."""
    body, request = parse(kind, stream=True, **fields)
    writer = WRITERS[kind](body, request, "model", spelling=None, prompt_tokens=9)

    async def collect():
        queue = asyncio.Queue()
        stream = streaming.streamed_reply(writer, queue)
        data = b""
        for event in events:
            if isinstance(event, int):
                for _ in range(event):
                    data += await anext(stream)
            else:
                queue.put_nowait(event)
        return data + b"".join([rest async for rest in stream])

    return asyncio.run(collect())


def messages_in(data):
    return [json.loads(line[6:]) for line in data.decode().splitlines() if line.startswith("data: {")]


class Sdks:
    """The official clients, reading a stream that is given to them."""

    def __init__(self):
        self.data = b""
        http = httpx2.Client(transport=httpx2.MockTransport(lambda _: httpx2.Response(200, content=self.data)))
        self.gpt = openai.OpenAI(api_key="none", base_url="http://mock.invalid", http_client=http)
        self.claude = anthropic.Anthropic(api_key="none", base_url="http://mock.invalid", http_client=http)
        self.types = {
            ChatBody: TypeAdapter(openai.types.chat.ChatCompletionChunk),
            MessagesBody: TypeAdapter(anthropic.types.RawMessageStreamEvent),
            ResponsesBody: TypeAdapter(ResponseStreamEvent),
        }

    def read(self, kind, data):
        """The whole reply, after checking each message against the SDK's types."""
        self.data = data
        for message in messages_in(data):
            if message.get("type") != "ping":
                self.types[kind].validate_python(message)
        if kind is ChatBody:
            with self.gpt.chat.completions.stream(model="x", messages=[]) as stream:
                return stream.get_final_completion()
        if kind is MessagesBody:
            with self.claude.messages.stream(model="x", messages=[], max_tokens=1) as stream:
                return stream.get_final_message()
        with self.gpt.responses.stream(model="x", input="") as stream:
            return stream.get_final_response()

    def history(self, kind, data):
        """The reply as a client sends it back."""
        reply = self.read(kind, data)
        if kind is ChatBody:
            return [reply.choices[0].message.to_dict()]
        if kind is MessagesBody:
            return [{"role": "assistant", "content": [block.to_dict() for block in reply.content]}]
        return [item.to_dict(warnings=False) for item in reply.output]


@pytest.fixture(scope="module")
def sdks():
    return Sdks()


@every_protocol
@given(reasoning=st.text(min_size=1), text=st.text(min_size=1), path=st.text(), step=st.integers(1, 40))
def test_a_streamed_reply_comes_back_as_the_same_turn(sdks, kind, reasoning, text, path, step):
    events = [Reasoning(reasoning), Text(text), *call("read", {"path": path}, step), end("tool_calls")]
    turn = sdks.history(kind, sent(kind, events))
    function = {"name": "read", "arguments": {"path": path}}
    assert ask(kind, **{kind.PROMPT_FIELD: [ASK, *turn]}).prompt[1] == {
        "role": "assistant",
        "content": text,
        "reasoning_content": reasoning,
        "tool_calls": [{"id": "c1", "type": "function", "function": function}],
    }


@given(text=st.text(min_size=3), step=st.integers(1, 9))
def test_calls_come_back_in_the_form_that_their_tool_was_declared_in(text, step):
    events = [*call("patch", {"input": text}, step), *call("team__read", {"path": "a"}), end("tool_calls")]
    messages = messages_in(sent(ResponsesBody, events, tools=CODEX_TOOLS))
    custom, function = items = [message["item"] for message in messages if message["type"].endswith("item.done")]
    assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "patch", text)
    assert (function["type"], function["namespace"], function["name"]) == ("function_call", "team", "read")
    deltas = [message["delta"] for message in messages if message["type"].endswith("call_input.delta")]
    assert "".join(deltas) == text

    earlier = ask(ResponsesBody, tools=CODEX_TOOLS, input=[ASK, *items]).prompt[1]["tool_calls"]
    assert [each["function"] for each in earlier] == [
        {"name": "patch", "arguments": {"input": text}},
        {"name": "team__read", "arguments": {"path": "a"}},
    ]


def test_a_search_for_tools_comes_back_as_one(sdks):
    tools = [{"type": "tool_search", "execution": "client"}]
    data = sent(ResponsesBody, [*call("tool_search", {"query": "read"}), end("tool_calls")], tools=tools)
    (item,) = sdks.read(ResponsesBody, data).output
    assert (item.type, item.execution, item.arguments) == ("tool_search_call", "client", {"query": "read"})


def test_chat_sends_a_custom_call_only_when_it_is_whole():
    events = call("patch", {"input": "+ line"})
    data = sent(ChatBody, [*events[:-2], CallDropped(), *events, end("tool_calls")], tools=[{"custom": PATCH}])
    calls = [each for message in messages_in(data) for each in message["choices"][0]["delta"].get("tool_calls", [])]
    assert calls == [{"index": 0, "id": "c1", "type": "custom", "custom": {"name": "patch", "input": "+ line"}}]


@every_protocol
def test_arguments_are_sent_as_they_are_written(kind):
    data = sent(kind, [CallStart("c1", "read"), CallDelta('{"path": "ear'), CallDelta("ly"), Refusal(500, "Broke.")])
    assert b'\\"ear"' in data and b'"ly"' in data and b"Broke." in data


@pytest.mark.parametrize("deltas", [[], [CallDelta('{"path": "a"')]])
@pytest.mark.parametrize("reason", ["length", "stop"])
def test_no_client_is_told_that_an_unfinished_call_is_whole(deltas, reason):
    events = [CallStart("c1", "read"), *deltas, CallDropped(), end(reason)]

    choices = [message["choices"][0] for message in messages_in(sent(ChatBody, events))]
    calls = [each for choice in choices for each in choice["delta"].get("tool_calls", [])]
    arguments = "".join(each["function"]["arguments"] for each in calls)
    assert arguments.startswith("{") and not arguments.endswith("}")
    assert choices[-1]["finish_reason"] == reason

    messages = messages_in(sent(MessagesBody, events))
    assert "content_block_stop" not in [message["type"] for message in messages]
    assert messages[-2]["delta"]["stop_reason"] == "max_tokens"

    responses = messages_in(sent(ResponsesBody, events))
    assert not [message for message in responses if message["type"].endswith(".done")]
    assert responses[-1]["response"]["output"] == []


@every_protocol
def test_a_silent_reply_sends_real_events_that_change_nothing(sdks, monkeypatch, kind):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.001)
    start, *rest = call("read", {"path": "a"})
    events = [12, Reasoning("Hm."), 3, Text("So."), 3, start, 3, *rest, end("tool_calls")]
    data = sent(kind, events)
    assert not [line for line in data.splitlines() if line.startswith(b":")]
    before_reply = messages_in(data.partition(b"Hm.")[0].rpartition(b"\n\n")[0])
    assert len([message for message in before_reply if message.get("type") != "ping"]) >= 6

    (_, turn) = ask(kind, **{kind.PROMPT_FIELD: [ASK, *sdks.history(kind, data)]}).prompt
    assert (turn["reasoning_content"], turn["content"]) == ("Hm.", "So.")
    assert [each["function"]["arguments"] for each in turn["tool_calls"]] == [{"path": "a"}]


def test_hidden_reasoning_does_not_make_a_stream_silent(monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.02)
    body, request = parse(MessagesBody, thinking={"type": "adaptive", "display": "omitted"})

    async def writes_while_thinking():
        queue = asyncio.Queue()
        stream = streaming.streamed_reply(MessagesWriter(body, request, "model", None), queue)
        for _ in range(3):
            write = asyncio.ensure_future(anext(stream))
            for _ in range(2000):
                queue.put_nowait(Reasoning("x"))
                if (await asyncio.wait([write], timeout=0.001))[0]:
                    break
            assert write.done()
        return write.result()

    assert b"thinking_delta" in asyncio.run(writes_while_thinking())


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_thinking_is_signed_and_comes_back_even_if_it_was_not_shown(sdks, display):
    thinking = {"type": "adaptive", "display": display}
    data = sent(MessagesBody, [Reasoning("Süß."), Text("So."), end("stop")], thinking=thinking)
    (turn,) = sdks.history(MessagesBody, data)
    assert turn["content"][0]["thinking"] == ("" if display == "omitted" else "Süß.")
    assert turn["content"][0]["signature"] and b"signature_delta" in data
    assert ask(MessagesBody, messages=[ASK, turn, ASK]).prompt[1]["reasoning_content"] == "Süß."


def test_messages_tells_a_full_context_from_a_limit_on_length(sdks):
    for full, reason in [(True, "model_context_window_exceeded"), (False, "max_tokens")]:
        data = sent(MessagesBody, [Text("So"), end("length", context_full=full)])
        assert sdks.read(MessagesBody, data).stop_reason == reason
