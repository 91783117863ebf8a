"""The prompt cache, when prompts have images."""

import pytest
from support.batching import Batch
from support.seeing import needs_the_extra, slow, user
from support.tiny import seeing

import mlxspec
from mlxspec._engine.conversation import Conversation
from mlxspec._engine.prompt_cache.folder import CacheFolder

pytestmark = needs_the_extra
NAMES = ["qwen3_5", "smolvlm", *slow("gemma4_dense")]
TEXT = "Here is a long report, which need not be read twice. " * 6
PROJECTION = "model.connector.modality_projection.proj.weight"
ANSWER = {"role": "assistant", "content": "Squares."}


def figures(result):
    return [*result.tokens, *(each.logprob for each in result.logprobs)]


def fresh(engine, messages):
    engine.clear_cache()
    result = engine.generate(messages)
    assert result.cached_tokens == 0
    return pytest.approx(figures(result), abs=1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_another_image_of_the_same_size_shares_only_the_text_before_it(seer, name):
    engine = mlxspec.load(seer(name), max_tokens=4, logprobs=0)
    one, other = ([user(TEXT, seeing.picture(seed), "What is it?")] for seed in (1, 2))
    first = engine.generate(one)
    second = engine.generate(other)
    assert len(TEXT) <= second.cached_tokens <= engine._core.encode(other, engine._core.defaults).images.spans[0].start
    assert figures(second) == fresh(engine, other) != figures(first)


@pytest.mark.parametrize("name", NAMES)
def test_a_new_image_keeps_the_conversation_before_it(seer, encodings, name):
    engine = mlxspec.load(seer(name), max_tokens=4, logprobs=0)
    asked = [user(seeing.picture(1), TEXT)]
    first = engine.generate(asked)
    later = [*asked, ANSWER, user(seeing.picture(2), "And this?")]
    second = engine.generate(later)
    assert second.cached_tokens >= first.prompt_tokens - 4 and len(encodings) == 2
    assert figures(second) == fresh(engine, later)


@pytest.mark.parametrize("name", NAMES)
def test_the_terminal_chat_encodes_an_image_once(seer, encodings, name):
    engine = mlxspec.load(seer(name), max_tokens=4, logprobs=0)
    conversation = Conversation(engine._core)
    asked = [user(seeing.picture(1), "What is it?")]
    for messages in (asked, [*asked, ANSWER, user("Sure?")]):
        *_, last = conversation.stream(messages, goes_on=True)
    assert len(encodings) == 1 and figures(last.result) == fresh(engine, messages)


def test_the_disk_knows_an_image_again_but_not_with_another_tower(seer, encodings, tmp_path):
    def retrained(tensors):
        return tensors | {PROJECTION: -tensors[PROJECTION]}

    def ask(folder, seed):
        batch = Batch(mlxspec.load(folder)._core, folder=CacheFolder(tmp_path / "cache", 10**9))
        request = batch.ask([user(TEXT, seeing.picture(seed), "What is it?")])
        batch.scheduler.close()
        return request.cached_tokens, request.prompt.images.spans[0], request.reply.tokens

    _, span, tokens = ask(seer("smolvlm"), 1)
    cached, _, again = ask(seer("smolvlm"), 1)
    assert cached > span.end and again == tokens and len(encodings) == 1
    assert len(TEXT) <= ask(seer("smolvlm"), 2)[0] <= span.start
    assert len(TEXT) <= ask(seeing.write("smolvlm", tmp_path / "other", edit=retrained), 1)[0] <= span.start


def test_a_request_that_had_to_wait_for_memory_goes_on_after_its_image(seer):
    engine = mlxspec.load(seer("qwen3_5"), method="none")
    expected = Batch(engine._core).ask(seeing.conversation(), 12).reply.tokens
    batch = Batch(engine._core, conversations=0)
    request = batch.send(seeing.conversation(), 12)
    while len(request.reply.tokens) < 4:
        batch.scheduler.step()
    batch.scheduler.settle()
    batch.scheduler._preempt(request)
    assert batch.finish(request).reply.tokens == expected


def test_the_tower_claims_its_memory_at_the_first_image(seer):
    folder = seer("qwen3_5")
    batch = Batch(mlxspec.load(folder)._core)
    batch.ask("Only text.")
    before = sum(batch.memory.claims.values())
    batch.ask([user(seeing.picture(1))])
    assert sum(batch.memory.claims.values()) - before > seeing.tower_bytes("qwen3_5")
    batch.scheduler.close()
    assert sum(batch.memory.claims.values()) == before
