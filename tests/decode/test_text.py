"""Streaming text, and comparing tokenizers."""

import io
import json

import pytest
import sentencepiece
from hypothesis import example, given
from hypothesis import strategies as st
from support import tiny
from support.oracles import PROMPT, plain, stock_model

import mlxspec
from mlxspec._chat.prompt import PromptEncoder
from mlxspec._chat.stops import StopStrings
from mlxspec._decode.detokenizer import Detokenizer
from mlxspec._decode.vocabulary import Spelling
from mlxspec._options import Options

CORPUS = ["the quick brown fox jumps over the lazy dog", "a stitch in time saves nine", "all is well that ends well"]


def write_sentencepiece_model(folder, corpus):
    """A checkpoint whose only tokenizer file is tokenizer.model."""
    tiny.write("llama", folder, vocab_size=320)
    (folder / "tokenizer.json").unlink()
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus),
        model_writer=model,
        model_type="bpe",
        vocab_size=310,
        byte_fallback=True,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    return folder


@pytest.fixture(scope="module")
def spm_folder(tmp_path_factory):
    return write_sentencepiece_model(tmp_path_factory.mktemp("spm"), CORPUS)


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def tokenizer(request, checkpoint, spm_folder):
    return stock_model(checkpoint("llama") if request.param == "bytes" else spm_folder)[1]


def streamed(tokenizer, tokens, stops=(), continues=False):
    detokenizer = Detokenizer(Spelling(tokenizer), 320, continues)
    matcher = StopStrings(stops)
    pieces = [matcher.add(detokenizer.add(token)) for token in tokens]
    return [*pieces, matcher.add(detokenizer.flush()) + matcher.flush()]


@given(st.text(" \nthewl,.é😀\ufffd漢", max_size=20))
@example("a😀 \ufffd the\ufffd")
def test_chunks_join_to_the_text(tokenizer, text):
    tokens = tokenizer.encode(text, add_special_tokens=False)
    pieces = streamed(tokenizer, tokens)
    assert "".join(pieces) == tokenizer.decode(tokens)
    assert "".join(pieces).count("\ufffd") == text.count("\ufffd")


@given(st.lists(st.integers(0, 255), max_size=20))
def test_bytes_that_are_not_text_stream_as_they_decode(checkpoint, tokens):
    tokenizer = stock_model(checkpoint("llama"))[1]
    assert "".join(streamed(tokenizer, tokens)) == tokenizer.decode(tokens)


@given(st.text("ab é", max_size=16), st.text("ab é", min_size=1, max_size=3))
def test_no_part_of_a_stop_string_is_shown(tokenizer, text, stop):
    tokens = tokenizer.encode(text, add_special_tokens=False)
    assert "".join(streamed(tokenizer, tokens, [stop])) == tokenizer.decode(tokens).partition(stop)[0]


def test_text_is_not_held_longer_than_needed(checkpoint):
    tokenizer = stock_model(checkpoint("llama"))[1]
    assert streamed(tokenizer, list("aSTx😀".encode()), ["STOP"]) == ["a", "", "", "STx", "", "", "", "😀", ""]


def test_bytes_that_are_never_text_are_streamed_as_they_come(tokenizer):
    (lone,) = [token for token in range(300) if Spelling(tokenizer).token_bytes(token) == b"\x80"]
    assert streamed(tokenizer, [lone] * 300) == ["\ufffd"] * 300 + [""]


@given(st.text(" thewl,é😀", max_size=12))
def test_text_in_the_middle_keeps_its_spaces(tokenizer, text):
    spelling = Spelling(tokenizer)
    tokens = spelling.encode(text)
    assert b"".join(map(spelling.token_bytes, tokens)) == text.encode()
    assert "".join(streamed(tokenizer, tokens, continues=True)) == text


def test_a_raw_prompt_and_its_reply_join_with_their_space(spm_folder):
    tokenizer = stock_model(spm_folder)[1]
    bias = {tokenizer.convert_tokens_to_ids("▁the"): 100}
    engine = mlxspec.load(spm_folder, backend="stock", max_tokens=2, logit_bias=bias)
    assert engine.generate("over").text == " the the"
    assert engine.generate("over", stop=" the").text == ""


def test_a_typed_control_token_adds_no_space(spm_folder):
    tokenizer = stock_model(spm_folder)[1]
    prompts = PromptEncoder(tokenizer, 320, "{{ messages[0].content }}</s>")
    tokens = prompts.encode("the </s> dog</s>", Options(), 100).tokens
    assert tokens.count(tokenizer.eos_token_id) == 1 and tokenizer.decode(tokens) == "the </s> dog</s></s>"


def test_sentencepiece_tokenizers_are_compared_by_content(spm_folder, tmp_path):
    twin = write_sentencepiece_model(tmp_path / "twin", CORPUS)
    result = mlxspec.load(spm_folder, draft_model=twin).generate(
        PROMPT, max_tokens=10, num_draft_tokens=3, extra_eos_token=[]
    )
    assert result.tokens == plain(spm_folder, count=10)[0] and result.accepted

    other = write_sentencepiece_model(tmp_path / "other", [line[::-1] for line in CORPUS])
    ours, theirs = (sentencepiece.SentencePieceProcessor(str(f / "tokenizer.model")) for f in (spm_folder, other))
    index = next(i for i in range(310) if ours.id_to_piece(i) != theirs.id_to_piece(i))
    with pytest.raises(mlxspec.MlxspecError, match=f"token {index} is '{ours.id_to_piece(index)}'"):
        mlxspec.load(spm_folder, draft_model=other)


def test_prompts_are_text_messages_or_ids(checkpoint):
    engine = mlxspec.load(checkpoint("llama"), max_tokens=6)
    ids = [254, *b"system\nBe brief", 255, 10, 254, *b"user\nHi", 255, 10, 254, *b"assistant\n"]
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    results = [engine.generate("Hi", system_prompt="Be brief"), engine.generate(messages), engine.generate(ids)]
    assert {(r.prompt_tokens, tuple(r.tokens)) for r in results} == {
        (len(ids), tuple(plain(checkpoint("llama"), ids, 6)[0]))
    }
    assert engine.generate("Hi", ignore_chat_template=True).prompt_tokens == 2


@pytest.mark.parametrize(
    ("prompt", "words"),
    [([], "empty"), ([1, 256], "token id 256"), ([-1], "token id -1"), (3.5, "must be text"), ("\ud800", "Unicode")],
)
def test_a_bad_prompt_is_refused_before_the_first_chunk(checkpoint, prompt, words):
    with pytest.raises(mlxspec.MlxspecError, match=words):
        mlxspec.load(checkpoint("llama")).stream(prompt)
