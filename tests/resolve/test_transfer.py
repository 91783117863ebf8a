"""Downloads end with the published bytes or with nothing, whatever a stand-in for the Hub does to its replies."""

import random

import pytest
from huggingface_hub import constants
from support.hub_stand_in import Handler, running, serving

from mlxspec import MlxspecError
from mlxspec._resolve import transfer
from mlxspec._resolve.hub import listing

WEIGHTS = "model.safetensors"
FILES = {WEIGHTS: random.Random(0).randbytes(5000), "config.json": b'{"size": 1}', "empty.txt": b""}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path) as server:
        folder = server.repos["maker/model"] = tmp_path / "published"
        folder.mkdir()
        for name, data in FILES.items():
            (folder / name).write_bytes(data)
        yield server


def downloaded():
    source = listing("maker/model")
    source.download(["config.json", "empty.txt"])
    return {path.name: path.read_bytes() for path in source.download_weights([WEIGHTS]).iterdir()}


@pytest.mark.parametrize("file", [WEIGHTS, "config.json"])
@pytest.mark.parametrize(
    "faults",
    [
        ["damaged"],
        ["cut", "damaged", "damaged"],
        ["empty"] * 5 + ["cut"] + ["empty"] * 5,
        ["cut", "early"],
        ["cut", "late"],
        [429, "empty", 503],
    ],
    ids=lambda faults: " ".join(map(str, faults)),
)
def test_faulty_replies_end_in_the_published_bytes(hub, file, faults):
    hub.faulty_files, hub.faults = file, list(faults)
    assert downloaded() == FILES
    assert hub.faults == []


@pytest.mark.parametrize("file", [WEIGHTS, "config.json"])
def test_a_file_that_always_arrives_damaged_is_not_kept(hub, tmp_path, file):
    hub.faulty_files, hub.faults = file, ["damaged"] * 3
    with pytest.raises(MlxspecError, match=f"{file} arrived damaged 3 times"):
        downloaded()
    assert {path.read_bytes() for path in tmp_path.glob("hub-cache/*/blobs/*")} <= set(FILES.values()) - {FILES[file]}
    assert downloaded() == FILES


def test_a_server_that_never_sends_a_byte_is_given_up(hub):
    hub.faults = ["empty"] * 9
    with pytest.raises(MlxspecError, match="run the command again"):
        downloaded()
    assert len(hub.faults) == 3


def test_a_server_that_ignores_ranges_may_hang_up_again_and_again(hub):
    hub.ranges, hub.faults = False, ["cut"] * 4
    assert downloaded() == FILES


@pytest.mark.parametrize("fault", ["early", "late"])
def test_a_range_which_no_hash_covers_is_placed_by_its_content_range(hub, fault):
    hub.faults = [fault]
    chunks = transfer.read(listing("maker/model").url(WEIGHTS), 100, 200, len(FILES[WEIGHTS]))
    assert b"".join(chunks) == FILES[WEIGHTS][100:200]


def test_a_file_too_large_for_one_reply_comes_in_several(hub, monkeypatch):
    monkeypatch.setattr(constants, "MAX_HTTP_DOWNLOAD_SIZE", 2000)
    assert downloaded() == FILES
    assert [name for _, name in hub.downloads].count(WEIGHTS) == 3


def test_a_mirrors_own_etags_do_not_count_as_damage(hub, monkeypatch):
    def reversing(handler, name, value):
        send_header(handler, name, value[::-1] if name == "ETag" else value)

    send_header = Handler.send_header
    monkeypatch.setattr(Handler, "send_header", reversing)
    assert downloaded() == FILES


@pytest.mark.parametrize(("is_the_hub", "seen"), [(True, "Bearer made-up"), (False, None)])
def test_the_token_follows_a_redirect_only_to_the_hub(hub, monkeypatch, is_the_hub, seen):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    with running() as other:
        other.repos, hub.sends_on_to = hub.repos, other.address
        monkeypatch.setattr(transfer, "HUBS", (f"{other.address}/",) if is_the_hub else ())
        assert downloaded() == FILES
        assert other.tokens == {seen}
