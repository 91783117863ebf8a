"""Images through every chat template that takes them."""

import re
from pathlib import Path

import pytest
from support.conversations import TOOLS, assistant, result
from support.dialects import model
from support.seeing import needs_the_extra, user
from support.tiny import seeing

import mlxspec
from mlxspec._chat import images
from mlxspec._chat.tools import Toolset
from mlxspec._vision.image import Image

pytestmark = needs_the_extra
START = "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
END = "{{ '<|im_end|>\\n' }}{% endfor %}<|im_start|>assistant\n"
PARTS = "{% for part in message.content %}{{ '<image>' if part.type == 'image' and SHOWN else part.text }}{% endfor %}"
CALLS = (
    "{% for call in message.tool_calls %}{% set tool_call = call.function %}"
    "<tool_call>{{ tool_call | tojson }}</tool_call>{% endfor %}"
)
EITHER = "{% if message.content is string %}{{ message.content }}{% else %}" + PARTS + "{% endif %}" + CALLS


def engine_with(seer, body, shown="true"):
    return mlxspec.load(seer("smolvlm", template=START + body.replace("SHOWN", shown) + END), method="none")


def spelled(engine, messages, tools=()):
    """The prompt's text, with each image as the seed that it was drawn from."""
    core = engine._core
    prompt = core.encode(messages, core.defaults, Toolset(tools))
    seeds = {}
    for seed in (1, 2, 3):
        alone = core.encode([user(seeing.picture(seed))], core.defaults)
        seeds[alone.tokens[alone.images.spans[0].start]] = seed
    shown = iter([seeds[prompt.tokens[span.start]] for span in prompt.images.spans])
    return re.sub("<image>", lambda _: f"({next(shown)})", engine.tokenizer.decode(prompt.text_tokens))


def screenshots():
    """The results of two calls come in the other order."""
    results = [result(user(f"shot {n}", seeing.picture(n + 1))["content"], n) for n in (1, 0)]
    return [user("Look."), assistant(calls=[("run", {}), ("run", {})]), *results]


def test_images_in_results_stay_with_their_calls(seer):
    text = spelled(engine_with(seer, EITHER), screenshots(), TOOLS)
    assert re.search(r"tool\nshot 0\(1\).*tool\nshot 1\(2\)", text, re.DOTALL)


def test_images_that_a_template_drops_from_results_follow_them(seer):
    text = spelled(engine_with(seer, EITHER, "message.role == 'user'"), screenshots(), TOOLS)
    assert f"shot 1{images.MOVED}<|im_end|>\n<|im_start|>user\n(1)(2)<|im_end|>" in text


def test_images_of_a_system_prompt_or_a_reply_open_the_next_question(seer):
    system, reply = (
        user("See ", seeing.picture(seed)) | {"role": role} for seed, role in [(1, "system"), (2, "assistant")]
    )
    text = spelled(
        engine_with(seer, EITHER, "message.role == 'user'"), [system, user("A?"), reply, user(seeing.picture(3))]
    )
    assert "user\n(1)A?" in text and "user\n(2)(3)" in text


def test_a_template_that_takes_only_parts_gets_text_as_a_part(seer):
    assert "user\nHello.<|im_end|>" in spelled(engine_with(seer, PARTS), "Hello.")


def test_a_template_that_loses_an_image_is_named(seer):
    with pytest.raises(mlxspec.MlxspecError, match="wrote <image> 0 times for 1 images"):
        engine_with(seer, EITHER, "false").generate("What?", images=[seeing.picture(1)])


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4", "smolvlm"])
def test_a_typed_image_token_stays_text(seer, name):
    core = mlxspec.load(seer(name), method="none")._core
    typed = "".join(core.tokenizer.convert_ids_to_tokens([250, seeing.PLACEHOLDER, 251]))
    prompt = core.encode([user(typed, seeing.picture(1), typed)], core.defaults)
    assert (
        len(prompt.images.spans) == 1
        and bytes(token for token in prompt.tokens if token < 248).count(typed.encode()) == 2
    )


def test_each_publishers_template_gets_every_image(request):
    if not (folder := request.config.getoption("--templates")):
        pytest.skip("needs --templates")
    picture = Image(b"")
    system = user("Rules.", picture) | {"role": "system"}
    shots = [result(user(f"shot {n}", picture)["content"], n) for n in (0, 1)]
    marked, _ = images.marked([system, user(picture, "Look."), assistant(calls=[("run", {})] * 2), *shots])
    paths = sorted(Path(folder).glob("*.jinja"))
    taking = [(path, token) for path in paths for token in ("<|image_pad|>", "<|image|>") if token in path.read_text()]
    assert taking
    for path, placeholder in taking:
        text, order = model(path).prompts.template.render_with_images(marked, TOOLS, {})
        assert text.count(placeholder) == 4 and order == [0, 1, 2, 3] and images.MARK not in text, path.name
        assert all(words in text for words in ("Rules.", "Look.", "shot 0", "shot 1")), path.name
