import errno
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
        (errors.LocalEntryNotFoundError("no snapshot"), "hub can't be reached"),
        (OSError(errno.ENOSPC, "full"), "the disk is full"),
    ],
)
def test_a_failed_download_names_its_cause(error, message):
    failing = mock.patch("huggingface_hub.snapshot_download", side_effect=error)
    with failing, pytest.raises(DDTreeError, match=f"^some/model .*{message}"):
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
    small.write_text("[]")
    second = hub.revision(tmp_path)
    os.utime(large, (1, 1))
    assert len({first, second, hub.revision(tmp_path)}) == 3
