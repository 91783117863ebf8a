"""Folders that transformers or mlx-lm reads are read here too, wherever they keep their settings."""

import json
import shutil
import sys

import mlx.core as mx
import numpy as np
import pytest
from support import tiny
from support.oracles import PROMPT, plain

import mlxspec
from mlxspec._checkpoint import language_model, layout
from mlxspec._model.config import context_length

INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama", shards=2), tmp_path / "model")


def edit_json(path, **changes):
    """Sets keys in a JSON file, and removes those whose value is None."""
    settings = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in settings.items() if value is not None}))


def opened(folder):
    return language_model.open_folder(folder, str(folder))


def assert_replies_as(folder, original):
    engine = mlxspec.load(folder, backend="stock")
    assert engine.generate(PROMPT, max_tokens=4).tokens == plain(original, count=4)[0]


def test_a_folder_may_have_brackets_in_its_name(folder, checkpoint):
    assert_replies_as(folder.rename(folder.with_name("x [v1] *")), checkpoint("llama", shards=2))


def test_shards_may_have_any_name_that_the_index_gives(folder, checkpoint):
    for shard in folder.glob("model-*"):
        shard.rename(folder / f"pytorch_{shard.name}")
    (folder / INDEX).write_text((folder / INDEX).read_text().replace('"model-', '"pytorch_model-'))
    assert_replies_as(folder, checkpoint("llama", shards=2))


def test_a_variant_beside_the_weights_is_not_mixed_in(folder, checkpoint):
    mx.save_safetensors(str(folder / "model.fp16.safetensors"), {"model.other.weight": mx.zeros(2)})
    assert_replies_as(folder, checkpoint("llama", shards=2))


def test_qwens_shard_names_are_not_taken_for_variants():
    names = ["model.safetensors-00001-of-00002.safetensors", "model_extra.safetensors"]
    assert layout.weight_files([*names, "._model.safetensors", "model-00001-of-00002.bf16.safetensors"], {}) == names


def test_a_missing_file_that_held_only_the_head_is_not_missed(folder, checkpoint):
    weight_map = json.loads((folder / INDEX).read_text())["weight_map"]
    edit_json(folder / INDEX, weight_map=weight_map | {"mtp.fc.weight": "model-mtp.safetensors"})
    assert_replies_as(folder, checkpoint("llama", shards=2))


@pytest.mark.parametrize("tensor", ["mtp.fc.weight", "medusa_head.0.1.weight", "model.layers.{}.eh_proj.weight"])
def test_a_head_that_neither_mlx_lm_nor_mlxspec_knows_is_passed_over_and_convert_says_so(
    checkpoint, cli, tmp_path, tensor
):
    tensor = tensor.format(tiny.config("llama")["num_hidden_layers"])
    folder = tiny.write("llama", tmp_path / "in", edit=lambda tensors: tensors | {tensor: np.zeros((500, 500))})
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    assert_replies_as(folder, checkpoint("llama"))
    outcome = cli("convert", "--hf-path", folder, "--mlx-path", tmp_path / "out")
    assert f"{tensor.removeprefix('model.').split('.')[0]}" in outcome.err and "(1.0 MB)" in outcome.err


def test_any_other_extra_tensor_is_still_an_error(cli, tmp_path):
    folder = tiny.write("llama", tmp_path / "in", edit=lambda tensors: tensors | {"model.gate.weight": np.zeros(2)})
    cli("generate", "--model", folder).refused("model.gate.weight")


def test_unreadable_weights_are_named_by_their_format(folder, cli):
    shard = folder / "model-00001-of-00002.safetensors"
    tensors = mx.load(str(shard))
    mx.eval(tensors)
    mx.save_safetensors(str(shard), tensors | {"model.layers.0.mlp.up_proj.g_idx": mx.zeros(2, mx.int32)})
    edit_json(folder / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    cli("generate", "--model", folder).refused("quantized with gptq", "convert -q --hf-path")

    for path in [*folder.glob("model*")]:
        path.unlink()
    (folder / "pytorch_model.bin").touch()
    cli("generate", "--model", folder).refused("pytorch_model.bin", "does not read")


TEMPLATE = "{{ messages[0].content }} <tool_call> {# tool_call.name #}"


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("chat_template.jinja", TEMPLATE),
        ("chat_template.json", json.dumps({"chat_template": TEMPLATE})),
        ("processor_config.json", json.dumps({"chat_template": TEMPLATE})),
    ],
)
def test_the_template_is_found_and_survives_conversion(folder, cli, tmp_path, file, text):
    (folder / file).write_text(text)
    if file.endswith(".json"):
        assert opened(folder).tokenizer.chat_template == tiny.checkpoint.CHAT_TEMPLATE
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    assert cli("convert", "--hf-path", folder, "--mlx-path", tmp_path / "out").status == 0
    for tokenizer in (opened(folder).tokenizer, opened(tmp_path / "out").tokenizer):
        assert tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "Hi <tool_call> "
        assert tokenizer.has_tool_calling


def test_spaces_before_punctuation_are_kept_whatever_the_tokenizer_asks(folder):
    # Without the second setting, transformers would only warn, and only once in a process.
    insistent = {"clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True}
    edit_json(folder / "tokenizer_config.json", clean_up_tokenization_spaces=True, **insistent)
    tokenizer = opened(folder).tokenizer
    assert tokenizer.decode(tokenizer.encode("cd . ; f(a , b)")) == "cd . ; f(a , b)"


@pytest.mark.parametrize(
    ("config", "generation", "expected"),
    [
        ({"eos_token_id": 7}, None, {7}),
        ({"eos_token_id": None, "text_config": {"eos_token_id": [7, 8]}}, None, {7, 8}),
        ({"eos_token_id": 7}, '{"eos_token_id": [8, 9]}', {8, 9}),
        ({"eos_token_id": 7}, '{"eos_token_id": 0}', {0}),
        ({"eos_token_id": 7}, '\ufeff{"eos_token_id": 8}', {8}),
        ({"eos_token_id": 7}, '{"eos_token_id": null}', {7}),
    ],
)
def test_end_tokens_are_found(folder, config, generation, expected):
    edit_json(folder / "config.json", **config)
    if generation:
        (folder / "generation_config.json").write_text(generation)
    assert opened(folder).tokenizer.eos_token_ids == expected | {255}


def test_a_damaged_generation_config_is_named_and_does_not_block_the_model(folder, notices):
    (folder / "generation_config.json").write_text('{"eos_token_id": [8,')
    assert 8 not in opened(folder).tokenizer.eos_token_ids
    assert "generation_config.json" in notices.text


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"n_ctx": 1024}, 1024),
        ({"max_position_embeddings": 4096.0}, 4096),
        ({"llm_config": {"max_position_embeddings": 4096}}, 4096),
        ({"max_position_embeddings": 8192, "model_max_length": 131072}, 131072),
        ({"max_position_embeddings": 8192, "model_max_length": 10**30}, 8192),
        ({"max_position_embeddings": 4096, "rope_scaling": {"type": "dynamic", "factor": 2.0}}, 8192),
        ({"max_position_embeddings": 4096, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}, 32768),
        ({"model_type": "gemma3_text", "n_positions": 64, "rope_scaling": {"type": "linear", "factor": 8.0}}, 64),
        ({"max_position_embeddings": 4096, "rope_scaling": {"type": "yarn", "factor": None}}, 4096),
        ({"n_positions": 10, "rope_parameters": {"full_attention": {"rope_type": "yarn", "factor": 4}}}, 40),
        ({"max_position_embeddings": -1}, sys.maxsize),
    ],
)
def test_the_context_length_is_found(config, expected):
    assert context_length(config) == expected
