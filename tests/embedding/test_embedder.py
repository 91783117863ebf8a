"""Embedding models against sentence-transformers' results, and their files."""

import json
from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from support.hub_stand_in import serving
from support.oracles import reference
from support.tiny import embedders

from mlxspec import _backends as backends
from mlxspec._embedding.embedder import Embedder
from mlxspec._errors import MlxspecError
from mlxspec._resolve.embedding_model import resolve_embedder

pytest.importorskip("mlx_vlm")


def embeddings(name, backend="stock", texts=embedders.TEXTS):
    stored = resolve_embedder(str(name))
    embedder = Embedder(stored, backends.choose(backend))
    embedder.load()
    return np.concatenate([[*embedder.embed(stored.tokens(text, "")[None], stored.width)][-1] for text in texts])


def cosines(ours, theirs):
    return (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)


@pytest.mark.parametrize("name", embedders.EMBEDDERS)
def test_each_layout_pools_and_normalizes_as_sentence_transformers_does(name, backend, tmp_path):
    ours = embeddings(embedders.write(name, tmp_path), backend)
    np.testing.assert_allclose(ours, reference("embeddings")[name], atol=2e-5)


@pytest.mark.real
@pytest.mark.parametrize("repo", embedders.PUBLISHED)
def test_published_models_match_sentence_transformers(repo, published):
    ours = embeddings(published(repo), "auto", [*embedders.TEXTS, embedders.LONG_TEXT])
    assert cosines(ours, reference("embeddings")[repo.partition("/")[2]]).min() > 0.99999


def test_a_quantized_conversion_embeds_nearly_the_same(tmp_path, backend):
    folder = embedders.write("qwen3", tmp_path)
    tensors = {}
    for name, x in mx.load(str(folder / "model.safetensors")).items():
        parts = mx.quantize(x.astype(mx.float16), bits=8) if x.ndim == 2 else [x.astype(mx.float16)]
        stem = "model." + name.removesuffix("weight")
        tensors |= {stem + kind: part for kind, part in zip(("weight", "scales", "biases"), parts, strict=False)}
    mx.eval(tensors)
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    assert cosines(embeddings(folder, backend), reference("embeddings")["qwen3"]).min() > 0.999


@pytest.mark.parametrize(("name", "limit"), [("bert", 90), ("xlm_roberta", 94), ("modernbert_v5", 96)])
def test_a_text_is_read_whole_or_refused(tmp_path, name, limit):
    folder = embedders.write(name, tmp_path)
    fits = "a" * (limit - 3)  # The tokenizer adds two tokens.
    first, second = embeddings(folder, texts=[fits + "b", fits + "c"])
    assert not np.allclose(first, second, atol=1e-6)
    with pytest.raises(MlxspecError, match=f"has {limit + 1} tokens, and .* reads at most {limit} tokens. Split"):
        embeddings(folder, texts=[fits + "bc"])


def change(file, edit, folder):
    (folder / file).write_text(json.dumps(edit(json.loads((folder / file).read_text()))))


def setting(file, **values):
    return partial(change, file, lambda old: old | values)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: (folder / "1_Pooling/config.json").unlink(), "has no 1_Pooling/config.json"),
        (lambda folder: (folder / "modules.json").unlink(), "has no modules.json"),
        (lambda folder: (folder / "modules.json").write_text("[{"), "settings of .* are damaged"),
        (partial(change, "modules.json", lambda old: [*old, {"type": "models.Dense"}]), "Pooling, Dense, and only"),
        (setting("1_Pooling/config.json", pooling_mode="weightedmean"), "'weightedmean' is not supported"),
        (setting("config.json", model_type="nomic_bert"), "model_type 'nomic_bert'"),
        (setting("config.json", position_embedding_type="alibi"), "sets position_embedding_type"),
        (setting("config.json", num_hidden_layers=5), "Cannot embed with .*Missing"),
    ],
)
def test_a_model_that_cannot_be_followed_is_refused(tmp_path, damage, words):
    folder = embedders.write("bert", tmp_path)
    damage(folder)
    with pytest.raises(MlxspecError, match=words):
        embeddings(folder)


def test_a_name_is_downloaded_once_and_completed_if_its_pooling_is_missing(tmp_path, monkeypatch):
    with serving(monkeypatch, tmp_path) as hub:
        hub.repos["sentence-transformers/all-MiniLM-L6-v2"] = embedders.write("bert", tmp_path / "source")
        np.testing.assert_allclose(embeddings("all-minilm:l6-v2"), reference("embeddings")["bert"], atol=2e-5)
        requests = hub.requests
        folder = resolve_embedder("sentence-transformers/all-MiniLM-L6-v2").folder
        assert hub.requests == requests
        (folder / "1_Pooling/config.json").unlink()
        assert resolve_embedder("all-MiniLM-L6-v2").pooling["pooling_mode_max_tokens"]


def test_no_weights_are_downloaded_for_a_model_that_cannot_embed(tmp_path, monkeypatch, checkpoint, cli):
    with serving(monkeypatch, tmp_path) as hub:
        hub.repos["maker/chat"] = checkpoint("llama")
        flags = ["--model", checkpoint("llama"), "--port", 0, "--backend", "stock"]
        cli("serve", *flags, "--embedding-model", "maker/chat").refused("'llama'", "all-minilm-l6-v2")
        assert not hub.sent


@pytest.mark.parametrize("name", ["qwen3-embedding:0.6b", "Qwen/Qwen3-Embedding-0.6B"])
def test_it_is_pulled_listed_and_removed_and_never_taken_for_a_chat_model(tmp_path, monkeypatch, cli, name):
    repo = "Qwen/Qwen3-Embedding-0.6B"
    with serving(monkeypatch, tmp_path) as hub:
        hub.repos[repo] = embedders.write("qwen3", tmp_path / "source")
        monkeypatch.setattr("sys.stdin", None)
        cli("pull", name).refused("--yes")
        assert not hub.sent and "--embedding-model" in cli("pull", name, "--yes").err
        listed = cli("list", "--json").json()
        assert (listed["models"], [row["name"] for row in listed["embedding_models"]]) == ([], [repo])
        assert listed["total_bytes"] > hub.sent[repo] > 0 and "Embedding models" in cli("list").out
        assert cli("rm", name, "--yes").status == 0 and not cli("list", "--json").json()["embedding_models"]
