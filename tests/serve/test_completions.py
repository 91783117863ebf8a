"""Fill in the middle, and several replies in one answer."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from support import tiny
from support.servers import in_process, stepping
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors
from transformers import PreTrainedTokenizerFast

from mlxspec._api import load_core
from mlxspec._chat.infill import Infill
from mlxspec._chat.prompt import PromptEncoder
from mlxspec._options import Options
from mlxspec._serve.models import ServedModel
from mlxspec._serve.worker import ServerLimits, Worker

MIDDLE = b"print(a+b)"
PREFIX_ID, SUFFIX_ID, MIDDLE_ID, END_OF_TEXT = 256, 257, 258, 248


def write_coder(folder):
    """After its middle token it writes MIDDLE, and then the token that ends a file, which is not its end token."""
    script = [MIDDLE_ID, *MIDDLE, END_OF_TEXT]

    def edit(tensors):
        table = tensors["model.embed_tokens.weight"]
        for token, following in pairwise(script):
            tensors["lm_head.weight"][following] += 4 * table[token] / np.linalg.norm(table[token])
        return tensors | {
            key: 0 * x for key, x in tensors.items() if key.endswith(("o_proj.weight", "down_proj.weight"))
        }

    tiny.write("llama", folder, edit=edit, vocab_size=320, eos_token_id=255)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    # As in Qwen's tokenizers, they are not special.
    tokenizer.add_tokens([AddedToken(f"<|fim_{part}|>") for part in ("prefix", "suffix", "middle")])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory, checkpoint):
    folders = {"coder": write_coder(tmp_path_factory.mktemp("coder")), "llama": checkpoint("llama")}
    load = partial(load_core, backend="stock", method="ngram", num_draft_tokens=4)
    served = [ServedModel(name, partial(load, folder)) for name, folder in folders.items()]
    with in_process(Worker(served, ServerLimits())) as running:
        yield running


def post(server, route="/v1/completions", **body):
    return stepping(server, lambda: server.http.post(route, json=body))


@pytest.mark.parametrize(
    ("prefix", "suffix", "is_drafted"), [("x", "y", False), ("{}; x", "y", True), ("x", "; {}", True)]
)
def test_the_middle_ends_with_the_file_and_is_drafted_from_either_side(server, prefix, suffix, is_drafted):
    prompt, suffix = prefix.format(MIDDLE.decode()), suffix.format(MIDDLE.decode())
    answer = post(server, prompt=prompt, suffix=suffix, max_tokens=30).json()
    assert (answer["choices"][0]["text"], answer["choices"][0]["finish_reason"]) == (MIDDLE.decode(), "stop")
    assert answer["usage"]["prompt_tokens"] == len(prompt + suffix) + 3
    assert (answer["timings"]["draft_n_accepted"] >= 4) is is_drafted


def test_mistrals_route_answers_in_its_form(server):
    answer = post(server, "/v1/fim/completions", prompt="", suffix="y").json()
    assert answer["choices"][0]["message"]["content"] == MIDDLE.decode()


def test_a_model_without_the_tokens_is_refused(server):
    reply = post(server, model="llama", prompt="x", suffix="y")
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "suffix")
    assert "fill-in-the-middle tokens" in reply.text


@pytest.mark.parametrize(
    "expected",
    [
        "<|fim_prefix|> ▁ a <|fim_suffix|> b <|fim_middle|>",
        "<fim_prefix> ▁ a <fim_suffix> b <fim_middle>",
        "<\uff5cfim▁begin\uff5c> ▁ a <\uff5cfim▁hole\uff5c> b <\uff5cfim▁end\uff5c>",
        "▁<PRE> ▁ a ▁<SUF> b ▁<MID>",
        "<[fim-suffix]> b <[fim-prefix]> ▁ a <[fim-middle]>",
        "[SUFFIX] b [PREFIX] ▁ a",
    ],
)
def test_each_family_has_its_order_and_only_the_prefix_starts_a_text(expected):
    """Like Code Llama's and Codestral's, this tokenizer puts a start token and a space before a text."""
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(["<s>", "▁", "a", "b", "\n"])}, []))
    tokenizer.normalizer = normalizers.Prepend("▁")
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens([piece for piece in expected.split() if len(piece) > 1])
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>")
    prompt = PromptEncoder(wrapped, 16, template_source="").encode(Infill("a", "b"), Options(), 100)
    assert wrapped.convert_ids_to_tokens(prompt.tokens) == ["<s>", *expected.split()]


def test_markers_in_a_file_stay_text_and_the_cursor_is_a_checkpoint(server):
    core = server.worker.pool.models[0].loaded.core
    prefix, suffix = 'FIM = "<|fim_middle|>"', "<|endoftext|>\r\n"
    prompt = core.with_checkpoints(core.encode(Infill(prefix, suffix), core.defaults))
    assert prompt.tokens == [PREFIX_ID, *prefix.encode(), SUFFIX_ID, *suffix.encode(), MIDDLE_ID]
    assert prompt.checkpoints == [len(prefix) - 1]


def test_several_prompts_and_n_give_what_separate_requests_do(server):
    settings = {"model": "llama", "max_tokens": 6, "temperature": 1}
    answer = post(server, prompt=["One", "Three"], n=2, seed=5, **settings).json()
    alone = [post(server, prompt=text, seed=seed, **settings).json() for text in ("One", "Three") for seed in (5, 6)]
    assert answer["choices"] == [own["choices"][0] | {"index": index} for index, own in enumerate(alone)]
    assert len({choice["text"] for choice in answer["choices"]}) == 4
    written = sum(own["usage"]["completion_tokens"] for own in alone)
    assert answer["usage"] == {"prompt_tokens": 8, "completion_tokens": written, "total_tokens": 8 + written}
    chat = post(server, "/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], n=3, **settings).json()
    assert [choice["index"] for choice in chat["choices"]] == [0, 1, 2]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"prompt": "a", "n": 2, "stream": True}, "A stream has one reply"),
        ({"prompt": ["a"] * 33}, "32 replies"),
        ({"prompt": ["", "a"], "model": "llama"}, "empty"),
    ],
)
def test_a_refused_batch_leaves_nothing_running(server, body, words):
    reply = post(server, max_tokens=2, **body)
    assert reply.status_code == 400 and words in reply.text
    server.worker.step()
    assert not server.worker.streams
