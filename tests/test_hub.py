"""Hub ids, against a stand-in for the Hub's client."""

import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import errors

import qconvert


def test_only_the_needed_files_are_downloaded(source_folder, monkeypatch):
    needed = {file.name for file in source_folder.iterdir()}
    others = ["pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "original/consolidated.00.pth"]
    info = SimpleNamespace(sha="abc", siblings=[SimpleNamespace(rfilename=name) for name in [*needed, *others]])
    asked = {}

    def download(repo, name, revision):
        asked[name] = repo, revision
        return source_folder / name

    monkeypatch.setattr(huggingface_hub, "model_info", lambda repo, revision: info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    qconvert.quantize("owner/name@v2", dry_run=True)
    assert asked.keys() == needed
    assert set(asked.values()) == {("owner/name", "v2"), ("owner/name", "abc")}


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (errors.RepositoryNotFoundError, "no model on the Hub"),
        (errors.GatedRepoError, "is gated"),
        (errors.RevisionNotFoundError, "no revision"),
        (ConnectionError, "the Hub did not give it"),
    ],
)
def test_a_failure_gets_a_plain_message(kind, message, monkeypatch):
    def fail(*_, **__):
        raise kind.__new__(kind)

    monkeypatch.setattr(huggingface_hub, "model_info", fail)
    with pytest.raises(qconvert.QConvertError, match=message):
        qconvert.quantize("owner/name")


def test_without_a_network_the_cache_serves(source_folder, tmp_path, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError

    cached = tmp_path / "cache/models--owner--name"
    shutil.copytree(source_folder, cached / "snapshots/abc")
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("abc")
    (tmp_path / "owner").mkdir()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "model_info", offline)
    assert qconvert.quantize("owner/name").path.name == "name.nf4"
