"""/v1/embeddings beside a chat model. The test's own thread steps the worker."""

from functools import partial
from itertools import count
from types import SimpleNamespace

import numpy as np
import openai
import pytest
from support.oracles import PROMPT, plain, reference
from support.servers import in_process, stepping
from support.tiny import embedders

from mlxspec._api import load_core
from mlxspec._backends import Backend
from mlxspec._embedding.embedder import Embedder
from mlxspec._embedding.stored import StoredEmbedder
from mlxspec._engine.memory import PROCESS_BYTES
from mlxspec._errors import MlxspecError
from mlxspec._serve import embedding_queue
from mlxspec._serve.chat_request import ChatRequest, Refusal
from mlxspec._serve.embedding_queue import EmbeddingJob
from mlxspec._serve.models import ServedModel
from mlxspec._serve.served_reply import open_reply
from mlxspec._serve.worker import ServerLimits, Worker

pytest.importorskip("mlx_vlm")
EXPECTED = reference("embeddings")["xlm_roberta"]


@pytest.fixture(scope="module")
def start(checkpoint, tmp_path_factory):
    folder = embedders.write("xlm_roberta", tmp_path_factory.mktemp("embedder") / "tiny")
    stored = StoredEmbedder(str(folder), folder)

    def worker(embeds=True, **limits):
        model = ServedModel("chat", partial(load_core, checkpoint("llama"), backend="stock", method="none"))
        return Worker([model], ServerLimits(**limits), Embedder(stored, Backend()) if embeds else None)

    return worker


@pytest.fixture(scope="module")
def server(start):
    with in_process(start()) as served:
        yield served


@pytest.fixture
def slow_layers(monkeypatch):
    """A second passes whenever the queue reads its clock."""
    monkeypatch.setattr(embedding_queue, "time", SimpleNamespace(monotonic=partial(next, count())))


def submit(worker, texts):
    stored = worker.embeddings.embedder.stored
    job = EmbeddingJob([stored.tokens(text, "") for text in texts], stored.width)
    worker.embed(job)
    return job.future


def finish(worker, future):
    for _ in range(200):
        if not future.done():
            worker.step()
    return future.result(0)


def begin_reply(worker, tokens):
    (model,) = worker.pool.models
    reply = open_reply(worker.acquire(model).result().core, ChatRequest(PROMPT, {"max_tokens": tokens}))
    worker.submit(reply, model)
    return reply.request.reply


@pytest.mark.parametrize("form", [{}, {"encoding_format": "float"}])
def test_openais_client_gets_each_texts_embedding_in_order(server, form):
    with openai.OpenAI(base_url=f"{server.http.base_url}/v1", api_key="none") as client:
        create = partial(client.embeddings.create, model="text-embedding-3-small", **form)
        answer = stepping(server, partial(create, input=embedders.TEXTS))
        (short,) = stepping(server, partial(create, input=embedders.TEXTS[0], dimensions=8)).data
    np.testing.assert_allclose([row.embedding for row in answer.data], EXPECTED, atol=2e-5)
    assert [row.index for row in answer.data] == [0, 1, 2, 3] and answer.model == "tiny"
    assert answer.usage.total_tokens == sum(len(text.encode()) + 2 for text in embedders.TEXTS)
    np.testing.assert_allclose(short.embedding, EXPECTED[0, :8] / np.linalg.norm(EXPECTED[0, :8]), atol=1e-4)


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        ({"input": [[13, 48], [7]]}, "input", "check_embedding_ctx_length=False"),
        ({"input": [13, 48]}, "input", "token ids"),
        ({"input": ["a", "b" * 93]}, "input", "input[1] has 95 tokens"),
        ({"input": " " * 10**6}, "input", "1,000,000 characters"),
        ({"input": ["a"] * 2049}, "input", "2,048 texts"),
        ({"input": ["a" * 2001] * 2000}, "input", "4,000,000 characters"),
        ({"input": [[]] * 60_001}, "body", "60,000 objects"),
        ({"input": []}, "input", "a list of texts"),
        ({"input": ["a", None]}, "input", "a list of texts"),
        ({}, "input", "required"),
        ({"input": "a", "dimensions": 65}, "dimensions", "64 dimensions"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format", "base64"),
    ],
)
def test_a_refusal_names_its_field_and_the_remedy(server, body, field, words):
    reply = server.http.post("/v1/embeddings", json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)
    assert words in reply.json()["error"]["message"]


def test_the_model_is_listed_and_a_server_without_one_names_the_flag(server, start):
    entry = server.http.get("/v1/models/tiny").json()
    assert (entry["architecture"]["output_modalities"], entry["context_length"]) == (["embeddings"], 94)
    assert [entry["id"] for entry in server.http.get("/v1/models").json()["data"]] == ["chat", "tiny"]
    with in_process(start(embeds=False)) as other:
        reply = other.http.post("/v1/embeddings", json={"input": "a"})
    assert reply.status_code == 404 and "--embedding-model" in reply.text


def test_a_reply_goes_on_between_layers_and_is_unchanged(start, checkpoint, slow_layers):
    worker = start()
    reply = begin_reply(worker, 30)
    future = submit(worker, embedders.TEXTS[-1:])
    np.testing.assert_allclose(finish(worker, future), EXPECTED[-1:], atol=2e-5)
    assert len(reply.tokens) >= 2 * embedders.LAYERS
    while worker.streams:
        worker.step()
    assert reply.tokens == plain(checkpoint("llama"), count=30)[0]


def test_a_question_overtakes_a_library_and_a_cancelled_job_is_dropped(start, slow_layers):
    worker = start(running=1, waiting=1)
    library = submit(worker, ["a" * length for length in range(50)])
    question = submit(worker, embedders.TEXTS[:1])
    with pytest.raises(Refusal, match="--max-queue"):
        submit(worker, ["a"])
    np.testing.assert_allclose(finish(worker, question), EXPECTED[:1], atol=2e-5)
    worker.step()
    assert library.cancel()
    worker.step()
    assert not worker.embeddings.jobs and worker.embeddings not in worker.memory.claims
    for future in [submit(worker, embedders.TEXTS), submit(worker, embedders.TEXTS)]:
        np.testing.assert_allclose(finish(worker, future), EXPECTED, atol=2e-5)


def test_the_weights_come_out_of_the_chat_models_memory(start):
    def context(**given):
        return start(memory=PROCESS_BYTES + 9e6, **given).pool.models[0].context_length

    assert context() < context(embeds=False)
    with pytest.raises(MlxspecError, match="embedding_model is larger than memory_limit allows"):
        start(memory=PROCESS_BYTES + 1e5)


def test_a_pass_waits_for_the_memory_of_replies_and_is_refused_if_it_can_never_fit(start, monkeypatch):
    worker = start()
    alone = worker.memory.free + worker.memory.pass_bytes
    monkeypatch.setattr(Embedder, "pass_bytes", lambda *_: alone)
    reply = begin_reply(worker, 5)
    finish(worker, submit(worker, ["a"]))
    assert reply.finish_reason == "length"
    alone += 1
    with pytest.raises(MlxspecError, match=r"A text of 3 tokens needs .* --memory-limit"):
        finish(worker, submit(worker, ["a"]))


def test_an_idle_model_is_unloaded_and_comes_back_and_a_shutdown_answers_everyone(start):
    worker = start(idle_seconds=0)
    worker.step()
    assert not worker.embeddings.embedder.is_loaded
    np.testing.assert_allclose(finish(worker, submit(worker, embedders.TEXTS)), EXPECTED, atol=2e-5)
    waiting = submit(worker, ["a"])
    worker.stopping = True
    worker.run()
    assert waiting.exception(0).status == 503
