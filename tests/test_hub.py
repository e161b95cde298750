import errno
import hashlib
import json
import os
from unittest import mock

import pytest
from huggingface_hub import errors

from ddtree import DDTreeError, hub


def refusal(kind, status):
    return kind("refused\nwith details", response=mock.MagicMock(status_code=status))


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (refusal(errors.GatedRepoError, 403), "it is gated"),
        (refusal(errors.RepositoryNotFoundError, 404), "no such repository"),
        (refusal(errors.HfHubHTTPError, 503), "HTTP status 503"),
        (refusal(errors.HfHubHTTPError, 403), "hf auth login`, or check the proxy"),
        (errors.LocalEntryNotFoundError("no snapshot"), "hub can't be reached"),
        (OSError(errno.ENOSPC, "full"), "the disk is full"),
    ],
)
def test_a_failed_download_names_its_cause(error, message):
    failing = mock.patch("huggingface_hub.snapshot_download", side_effect=error)
    with failing, pytest.raises(DDTreeError, match=f"^some/model .*{message}.*give its folder"):
        hub.locate("some/model")


def test_a_hub_checkpoints_revision_is_its_commit(tmp_path):
    with mock.patch("huggingface_hub.snapshot_download", return_value=tmp_path / "snapshots/abc") as fetch:
        assert hub.revision("some/model") == "abc"
    assert fetch.call_args.kwargs["allow_patterns"] == ["*.json"]


def test_a_folders_revision_follows_the_content_of_small_files_and_the_date_of_large(tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "HASHED_BYTES", 4)
    small, large = tmp_path / "config.json", tmp_path / "model.safetensors"
    small.write_text("{}")
    large.write_text("12345")
    first = hub.revision(tmp_path)
    os.utime(small, (1, 1))
    assert hub.revision(tmp_path) == first
    small.write_text('{"a": 1}')
    second = hub.revision(tmp_path)
    os.utime(large, (2e9, 2e9))
    assert len({first, second, hub.revision(tmp_path)}) == 3


def test_large_files_with_a_reproducible_images_date_count_by_samples_of_their_content(tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "HASHED_BYTES", 4)
    file, found = tmp_path / "model.safetensors", []
    for content in ("12345", "12346", "12345"):
        file.write_text(content)
        os.utime(file, (1, 1))
        found.append(hub.fingerprint(file))
    assert found[0] == found[2] != found[1]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The hub's cache, offline, with two commits of some/model. The branch main is at the second."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--some--model"
    for folder in ("blobs", "refs"):
        (repository / folder).mkdir(parents=True)
    for branch, commit in {"v1": "1" * 40, "main": "2" * 40}.items():
        content = json.dumps({"branch": branch}).encode()
        blob = repository / "blobs" / hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
        blob.write_bytes(content)
        (repository / "snapshots" / commit).mkdir(parents=True)
        (repository / "snapshots" / commit / "config.json").symlink_to(blob)
        (repository / "refs" / branch).write_text(commit)
    return repository


@pytest.mark.parametrize(
    ("wanted", "branch", "digit"), [(None, "main", "2"), ("v1", "v1", "1"), ("1" * 40, "v1", "1")]
)
def test_a_revision_chooses_among_cached_commits(cache, wanted, branch, digit):
    name = hub.pinned("some/model", wanted)
    assert hub.read_json(hub.locate(name) / "config.json") == {"branch": branch}
    assert hub.revision(name) == hub.revision(hub.locate(name)) == digit * 40


def test_a_folder_has_no_revisions_but_may_have_an_at_sign_in_its_name(tmp_path):
    (folder := tmp_path / "me@home").mkdir()
    assert hub.locate(folder) == folder
    with pytest.raises(DDTreeError, match="me@home is a folder, and only a hub checkpoint has revisions"):
        hub.locate(hub.pinned(folder, "v1"))


def test_an_edit_inside_the_hubs_cache_is_noticed(cache):
    before = hub.revision("some/model"), hub.identity("some/model")
    assert before[1] == {"config.json": (hub.locate("some/model") / "config.json").resolve().name}
    (hub.locate("some/model") / "config.json").write_text('{"rope_theta": 5}')
    assert hub.revision("some/model") != before[0] and hub.identity("some/model") != before[1]


@pytest.mark.parametrize(
    ("place", "weights", "files"),
    [
        ("snapshots/latest", "model.safetensors", {}),
        ("blobs", "model.safetensors", {}),
        ("a", "part-1.safetensors", {hub.WEIGHTS_INDEX: {"weight_map": {"w": "part-1.safetensors"}}}),
        ("a", "parts/1.safetensors", {hub.WEIGHTS_INDEX: {"weight_map": {"w": "parts/1.safetensors"}}}),
        ("a", "tuned.safetensors", {"config.json": {"transformers_weights": "tuned.safetensors"}}),
    ],
)
def test_changed_weights_are_noticed_wherever_they_lie(tmp_path, place, weights, files):
    folder, found = tmp_path / place, []
    (folder / weights).parent.mkdir(parents=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    for content in ("old", "new"):
        (folder / weights).write_text(content)
        found.append((hub.revision(folder), hub.identity(folder)))
    assert all(old != new for old, new in zip(*found, strict=True))
    with pytest.raises(DDTreeError, match=f"{weights} is truncated"):
        hub.check_weights(folder)


def test_an_index_that_turns_to_other_shards_is_noticed(tmp_path):
    found = []
    for name in ("model-a.safetensors", "model-b.safetensors"):
        (tmp_path / name).write_text(name)
    for name in ("model-a.safetensors", "model-b.safetensors"):
        (tmp_path / hub.WEIGHTS_INDEX).write_text(json.dumps({"weight_map": {"w": name}}))
        found.append(hub.identity(tmp_path))
    assert found[0] != found[1]
