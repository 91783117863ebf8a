"""Where a tower comes from: our conversions, mlx-vlm's, and the original of one that lacks it."""

import json
import shutil

import mlx.core as mx
import mlx_lm
import pytest
from support.hub_stand_in import serving
from support.oracles import reference
from support.seeing import needs_the_extra, slow
from support.tiny import seeing

import mlxspec

pytestmark = needs_the_extra
ORIGINAL = "Qwen/Qwen3.6-27B"
CONVERSION = "mlx-community/Qwen3.6-27B-4bit"


def assert_sees(model, name):
    found = mlxspec.load(model, method="none").generate(seeing.conversation(), max_tokens=16)
    assert found.tokens == reference(f"seeing_{name}")["reply"].tolist()


@pytest.mark.parametrize("name", ["qwen3_5", "smolvlm", *slow("gemma4", "gemma4_unified")])
def test_convert_keeps_the_tower_and_so_does_converting_that(cli, seer, tmp_path, name):
    first = cli("convert", "--hf-path", seer(name), "--mlx-path", tmp_path / "once")
    assert first.status == 0 and "its vision tower" in first.err and "Left out" not in first.err
    assert_sees(tmp_path / "once", name)
    second = cli("convert", "--hf-path", tmp_path / "once", "--mlx-path", tmp_path / "twice", "-q")
    assert second.status == 0 and "vision.safetensors" not in second.err
    stored = mx.load(str(tmp_path / "twice" / "vision.safetensors"))
    assert all(mx.array_equal(stored[key], mx.array(x)) for key, x in seeing.tower_tensors(name).items())
    assert mlxspec.load(tmp_path / "twice").generate(seeing.conversation(), max_tokens=1).prompt_tokens > 100


def converted_by_mlx_vlm(source, folder, quantized=lambda path, layer: False):
    """Its own loader gives the tensors the names and layouts of the community's conversions."""
    import mlx.nn as nn
    from mlx.utils import tree_flatten
    from mlx_vlm.utils import load_model

    network = load_model(source)
    nn.quantize(network, 32, 8, class_predicate=quantized)
    shutil.copytree(source, folder)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(network.parameters())), {"format": "mlx"})
    return folder


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4_dense", "smolvlm"])
def test_the_tower_in_a_community_conversion_is_used(seer, tmp_path, name):
    assert_sees(converted_by_mlx_vlm(seer(name), tmp_path / "model"), name)


def test_a_quantized_projection_is_read(seer, tmp_path):
    folder = converted_by_mlx_vlm(seer("smolvlm"), tmp_path / "model", lambda path, _: path.endswith("projection.proj"))
    cores = [mlxspec.load(each, method="none")._core for each in (folder, seer("smolvlm"))]
    quantized, exact = (core.encode(seeing.conversation(), core.defaults).images.spans[0].encode() for core in cores)
    assert 0 < mx.abs(quantized - exact).max() < 0.05


def test_a_heads_tensors_beside_the_tower_stop_neither(seer):
    """The original has its MTP head in the same file."""
    result = mlxspec.load(seer("qwen3_5"), num_draft_tokens=2).generate(seeing.conversation(), max_tokens=16)
    assert result.method == "mtp" and result.tokens == reference("seeing_qwen3_5")["reply"].tolist()


def test_an_incomplete_tower_is_named_and_text_goes_on(tmp_path):
    folder = seeing.write(
        "qwen3_5", tmp_path, edit=lambda found: {k: x for k, x in found.items() if "merger.norm" not in k}
    )
    engine = mlxspec.load(folder, max_tokens=2)
    with pytest.raises(mlxspec.MlxspecError, match=r"vision tower .* is incomplete.*merger\.norm"):
        engine.generate(seeing.conversation())
    assert engine.generate("Hello").tokens


@pytest.fixture(scope="module")
def blind(seer, tmp_path_factory):
    """mlx-lm's own conversion, which has no tower and no vision_config."""
    folder = tmp_path_factory.mktemp("published") / "blind"
    mlx_lm.convert(str(seer("qwen3_5")), str(folder))
    (folder / "README.md").write_text(f"---\nbase_model: {ORIGINAL}\n---\n")
    return folder


@pytest.fixture
def hub(monkeypatch, tmp_path, seer, blind):
    with serving(monkeypatch, tmp_path) as server:
        server.repos |= {ORIGINAL: seer("qwen3_5", shards=2), CONVERSION: blind}
        yield server


def test_only_the_tower_is_fetched_at_the_first_image_and_only_once(hub):
    engine = mlxspec.load(CONVERSION, method="none")
    engine.generate("Hello", max_tokens=1)
    assert hub.sent[ORIGINAL] == 0
    assert_sees(CONVERSION, "qwen3_5")
    assert 0 < hub.sent[ORIGINAL] - seeing.tower_bytes("qwen3_5") < 20_000
    requests = hub.requests
    assert engine.generate(seeing.conversation(), max_tokens=1).tokens and hub.requests == requests


def test_a_folder_asks_the_hub_for_nothing_until_run_does(hub, blind, cli, tmp_path):
    with pytest.raises(mlxspec.MlxspecError, match=r"`mlxspec run .* --image PICTURE` fetches"):
        assert_sees(blind, "qwen3_5")
    assert hub.requests == 0
    seeing.picture(1).save(tmp_path / "a.png")
    assert cli("run", blind, "What?", "--image", tmp_path / "a.png", "--method", "none", "-m", 1).status == 0
    assert_sees(blind, "qwen3_5")


def test_a_conversion_of_ours_comes_from_the_hub_with_its_tower(hub, cli, seer, tmp_path):
    cli("convert", "--hf-path", seer("smolvlm"), "--mlx-path", tmp_path / "ours")
    hub.repos["someone/ours"] = tmp_path / "ours"
    assert_sees("someone/ours", "smolvlm")


def test_a_conversion_of_unknown_origin_says_how_to_keep_the_tower(blind, tmp_path):
    folder = shutil.copytree(blind, tmp_path / "model", ignore=shutil.ignore_patterns("README.md"))
    with pytest.raises(mlxspec.MlxspecError, match=r"no vision tower\. Convert its original"):
        assert_sees(folder, "qwen3_5")


def test_list_says_which_models_see(hub, cli, checkpoint):
    hub.repos["someone/text"] = checkpoint("llama")
    for name in (CONVERSION, "someone/text"):
        mlxspec.load(name, method="none")
    assert {row["name"]: row["can_see"] for row in cli("list", "--json").json()["models"]} == {
        CONVERSION: True,
        "someone/text": False,
    }
    assert "Images" in cli("list").out


def test_plan_counts_the_tower(cli, seer, checkpoint):
    def first_row(folder):
        return json.loads(cli("plan", "--model", folder, "--json").out)["quantizations"][0]

    row = first_row(seer("qwen3_5"))
    assert row["tower_gb"] == seeing.tower_bytes("qwen3_5") / 1e9
    assert row["memory_with_images_gb"] > row["memory_gb"] + row["tower_gb"]
    assert first_row(checkpoint("llama"))["memory_with_images_gb"] is None
    assert 0.8 < first_row("qwen3.6-27b")["tower_gb"] < 1 and "With images" in cli("plan", "--model", "qwen3.6-27b").out
