"""Images over HTTP, in each protocol's messages and tool results."""

import json
import socket

import pytest
from support.seeing import PROTOCOLS, data_url, encoded, in_base64, needs_the_extra, user
from support.servers import serving
from support.tiny import seeing

import mlxspec

pytestmark = needs_the_extra
every_protocol = pytest.mark.parametrize("protocol", PROTOCOLS.values(), ids=PROTOCOLS)
NOTE = "[This reply was written without the image. The image is damaged"


@pytest.fixture(scope="module")
def server(seer, checkpoint, tmp_path_factory):
    flags = ["--model", checkpoint("llama"), "--sampling", "greedy"]
    with serving(seer("gemma4_dense"), tmp_path_factory.mktemp("server"), *flags) as running:
        yield running


@pytest.fixture(scope="module")
def engine(seer):
    return mlxspec.load(seer("gemma4_dense"), method="none", max_tokens=12)


def post(server, protocol, messages, **fields):
    return server.http.post(protocol.route, json=protocol.body(messages, 12) | {"model": "gemma4_dense"} | fields)


def answer(server, protocol, messages, **fields):
    reply = post(server, protocol, messages, **fields)
    assert reply.status_code == 200, reply.text
    return protocol.answer(reply.json())


@every_protocol
def test_an_image_in_a_message_gives_pythons_reply(server, engine, protocol):
    pictures = [seeing.picture(seed) for seed in (1, 2)]
    found = [answer(server, protocol, [protocol.question(picture, "What is it?")]) for picture in pictures]
    assert found == [engine.generate("What is it?", images=[picture]).answer for picture in pictures]
    assert found[0] != found[1]


@every_protocol
def test_an_image_in_a_tools_result_reaches_the_model(server, engine, protocol):
    def expected(picture):
        call = {"role": "assistant", "tool_calls": [{"id": "c1", "function": {"name": "read", "arguments": {}}}]}
        shot = {"role": "tool", "tool_call_id": "c1", "content": user(picture)["content"]}
        return engine.generate([user("Look."), call, shot]).answer

    pictures = [seeing.picture(seed) for seed in (1, 2)]
    found = [answer(server, protocol, protocol.tool_loop(protocol.image(picture))) for picture in pictures]
    assert found == list(map(expected, pictures)) and found[0] != found[1]


def test_mcps_form_of_an_image_is_taken(server):
    chat = PROTOCOLS["chat"]
    picture = seeing.picture(1)
    parts = [{"type": "image", "data": in_base64(picture), "mimeType": "image/png"}, chat.image(picture)]
    assert len({answer(server, chat, chat.tool_loop(part)) for part in parts}) == 1


def test_a_schema_is_followed_after_an_image(server):
    chat = PROTOCOLS["chat"]
    schema = {"type": "json_schema", "json_schema": {"name": "colour", "schema": {"enum": ["red", "blue"]}}}
    assert json.loads(answer(server, chat, [chat.question(seeing.picture(1), "Which?")], response_format=schema)) in (
        "red",
        "blue",
    )


def test_images_count_as_tokens(server, engine):
    messages = PROTOCOLS["messages"]
    body = messages.body([messages.question(seeing.picture(1), "What?")], 1) | {"model": "gemma4_dense"}
    counted = server.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]
    assert counted == engine.generate("What?", images=[seeing.picture(1)]).prompt_tokens


def test_no_path_or_link_is_opened(server, tmp_path):
    seeing.picture(1).save(path := tmp_path / "a.png")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        for place in (str(path), path.as_uri(), f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"):
            parts = {
                "chat": {"type": "image_url", "image_url": {"url": place}},
                "responses": {"type": "input_image", "image_url": place},
                "messages": {"type": "image", "source": {"type": "url", "url": place}},
            }
            for name, part in parts.items():
                reply = post(server, PROTOCOLS[name], [{"role": "user", "content": [part]}])
                assert reply.status_code == 400 and "never opened" in reply.text
        reply = post(server, PROTOCOLS["chat"], [{"role": "user", "content": [{"type": "image", "image": str(path)}]}])
        assert reply.status_code == 400 and "no inline data" in reply.text
        with pytest.raises(BlockingIOError):
            listener.accept()


@every_protocol
def test_a_damaged_image_is_refused_in_a_question_and_passed_over_later(server, protocol):
    damaged = encoded(seeing.picture(1))[:-200]
    question = protocol.question(damaged, "What is it?")
    refused = post(server, protocol, [question])
    assert refused.status_code == 400 and "The image is damaged" in refused.text
    later = [question, {"role": "assistant", "content": "Sorry."}, protocol.question(seeing.picture(1), "And this?")]
    assert NOTE not in answer(server, protocol, later)
    assert answer(server, protocol, protocol.tool_loop(protocol.image(damaged))).startswith(NOTE)


def test_too_many_images_are_refused(server):
    part = {"type": "image_url", "image_url": {"url": data_url(seeing.picture(1, 4, 4))}}
    reply = post(server, PROTOCOLS["chat"], [{"role": "user", "content": [part] * 201}])
    assert reply.status_code == 400 and "more than 200 images" in reply.text


def test_the_list_of_models_says_which_see_and_a_text_model_refuses(server):
    listed = {
        entry["id"]: entry["architecture"]["input_modalities"] for entry in server.http.get("/v1/models").json()["data"]
    }
    assert listed == {"gemma4_dense": ["text", "image"], "llama": ["text"]}
    chat = PROTOCOLS["chat"]
    reply = post(server, chat, [chat.question(seeing.picture(1), "What?")], model="llama")
    assert reply.status_code == 400 and "cannot see images" in reply.text
