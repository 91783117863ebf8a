"""No field that would change the answer is ignored."""

import inspect
import json

import pytest
from anthropic.resources import Messages
from anthropic.resources.beta import Messages as BetaMessages
from openai.resources import Completions
from openai.resources.chat import Completions as ChatCompletions
from openai.resources.responses import Responses

from mlxspec._serve.anthropic import MessagesBody
from mlxspec._serve.chat_request import Refusal
from mlxspec._serve.openai_chat import ChatBody, CompletionBody
from mlxspec._serve.openai_responses import ResponsesBody

NOT_IN_THE_BODY = {"self", "extra_headers", "extra_query", "extra_body", "timeout"}
NOT_IN_THE_BODY |= {"betas", "user_profile_id", "workspace_id"}


def ask(kind, **fields):
    prompt = "Go." if kind is CompletionBody else [{"role": "user", "content": "Go."}]
    return kind.parse(json.dumps({kind.PROMPT_FIELD: prompt} | fields).encode())[1]


@pytest.mark.parametrize(
    ("resource", "kind"),
    [
        (ChatCompletions, ChatBody),
        (Completions, CompletionBody),
        (Responses, ResponsesBody),
        (Messages, MessagesBody),
        (BetaMessages, MessagesBody),
    ],
)
def test_every_parameter_of_the_sdks_is_known(resource, kind):
    for name in inspect.signature(resource.create).parameters.keys() - NOT_IN_THE_BODY:
        try:
            assert ask(kind, **{name: {"odd": 1}}).notices == [], name
        except Refusal as refusal:
            assert refusal.field.startswith(name)


@pytest.mark.parametrize(
    ("kind", "field", "on", "off"),
    [
        (MessagesBody, "thread", {"type": "continue", "previous_message_id": "msg_1"}, None),
        (MessagesBody, "mcp_servers", [{"type": "url", "name": "docs"}], []),
        (MessagesBody, "compaction", {"type": "summarize"}, None),
        (MessagesBody, "resumption", {"type": "enabled"}, {"type": "disabled"}),
        (MessagesBody, "output_config", {"task_budget": {"total": 9}}, {"effort": "low"}),
        (ChatBody, "web_search_options", {}, None),
        (ChatBody, "verbosity", "low", "medium"),
        (ChatBody, "dynatemp_range", 0.5, 0.0),
        (ChatBody, "lora", [{"id": 0, "scale": 1}], []),
        (ChatBody, "documents", [{"text": "Notes."}], []),
        (ChatBody, "system", "Be brief.", ""),
        (ChatBody, "add_special_tokens", True, False),
        (CompletionBody, "add_special_tokens", False, True),
        (CompletionBody, "truncate_prompt_tokens", 10, None),
        (ResponsesBody, "response_format", {"type": "json_object"}, {"type": "text"}),
        (ResponsesBody, "reasoning", {"mode": "pro"}, {"mode": "standard"}),
    ],
)
def test_a_field_that_we_lack_is_refused_by_name_unless_it_is_off(kind, field, on, off):
    with pytest.raises(Refusal, match=field) as caught:
        ask(kind, **{field: on})
    assert caught.value.status == 400 and caught.value.field.startswith(field)
    assert ask(kind, **{field: off}).notices == []


@pytest.mark.parametrize("kind", [ChatBody, CompletionBody, MessagesBody, ResponsesBody])
def test_every_route_takes_a_salt(kind):
    assert ask(kind, cache_salt="mine").options == {"cache_salt": "mine"}
