"""Hub ids, tested against a mock of huggingface_hub."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import errors, save_torch_state_dict

import qconvert
from qconvert.checkpoint.source import locate
from tests.support.optional import require


@pytest.fixture
def mock_hub(monkeypatch):
    """Mock a repository that has a folder's files, and also lists `others`. Returns the requests and the files."""

    def start(folder, others=()):
        names = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
        info = SimpleNamespace(sha="abc", siblings=[SimpleNamespace(rfilename=name) for name in [*names, *others]])
        requested = {}

        def download(repo, name, revision, **options):
            start.download_options = options
            requested.setdefault(name, (repo, revision))
            return folder / name

        def model_info(repo, revision, token):
            start.listed_with = revision, token
            return info

        monkeypatch.setattr(huggingface_hub, "model_info", model_info)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        return requested, set(names)

    return start


def test_only_the_needed_files_are_downloaded(source_folder, mock_hub):
    others = ["pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "original/consolidated.00.pth"]
    requested, needed = mock_hub(source_folder, others)
    qconvert.quantize("owner/name@v2", dry_run=True)
    assert requested.keys() == needed
    assert set(requested.values()) == {("owner/name", "v2"), ("owner/name", "abc")}


def test_a_model_that_has_only_bin_files(tensors, mock_hub):
    (old := Path("old")).mkdir()
    save_torch_state_dict(tensors, old, safe_serialization=False, max_shard_size="60KB")
    requested, needed = mock_hub(old, ["tf_model.h5", "flax_model.msgpack", "optimizer.pt"])
    assert len(qconvert.quantize("owner/name", dry_run=True).tensors) == len(tensors)
    assert requested.keys() == needed


def test_each_model_of_a_pipeline_is_downloaded_once(source_folder, mock_hub):
    shutil.copytree(source_folder, "pipeline/text_encoder")
    Path("pipeline/model_index.json").write_text(json.dumps({"text_encoder": ["transformers", "LlamaModel"]}))
    copies = ["model.fp16.safetensors", "model.safetensors.index.fp16.json", "pytorch_model.bin", "model.onnx"]
    others = ["v1-5.safetensors", "v1-5.ckpt", "vae_1_0/diffusion_pytorch_model.safetensors"]
    requested, needed = mock_hub(Path("pipeline"), [*others, *(f"text_encoder/{name}" for name in copies)])
    locate("owner/name")
    assert requested.keys() == needed


def test_a_converted_model_comes_with_its_manifest(source_folder, mock_hub):
    requested, needed = mock_hub(qconvert.quantize(source_folder, method="rtn").path)
    assert qconvert.verify("owner/name").ok
    assert requested.keys() == needed


def test_nothing_is_downloaded_if_the_weights_file_is_ambiguous(mock_hub):
    requested, _ = mock_hub(Path(), ["a.safetensors", "b.safetensors"])
    with pytest.raises(qconvert.QConvertError, match=r"a\.safetensors, b\.safetensors.*hf download"):
        qconvert.quantize("owner/name")
    assert not requested


def failure(kind, status=None):
    error = kind.__new__(kind)
    error.response = SimpleNamespace(status_code=status)
    return error


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("model_info", failure(errors.RepositoryNotFoundError), "not a model on the Hub"),
        ("model_info", failure(errors.GatedRepoError), "is gated"),
        ("model_info", failure(errors.RevisionNotFoundError), "no revision"),
        ("model_info", failure(errors.HfHubHTTPError, 503), "HTTP 503. Try again later"),
        ("model_info", failure(errors.HfHubHTTPError, 403), "HTTP 403. Check the name"),
        ("model_info", ConnectionError(), "not in the Hub cache. The Hub cannot be reached"),
        ("hf_hub_download", failure(errors.GatedRepoError), "is gated"),
        ("hf_hub_download", OSError(28, "No space left"), "index.json of owner/name. .* No space left. Set HF_HOME"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failure_gets_a_plain_message(call, error, message, source_folder, mock_hub, monkeypatch):
    def fail(*_, **__):
        raise error

    mock_hub(source_folder)
    monkeypatch.setattr(huggingface_hub, call, fail)
    with pytest.raises(qconvert.QConvertError, match=message):
        qconvert.quantize("owner/name")


def test_offline_mode_is_named(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(qconvert.QConvertError, match="HF_HUB_OFFLINE is set"):
        qconvert.quantize("owner/name")


def test_the_cache_is_used_without_a_network(source_folder, tmp_path, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError

    cached = tmp_path / "cache/models--owner--name"
    shutil.copytree(source_folder, cached / "blobs")
    (cached / "snapshots/abc").mkdir(parents=True)
    for file in source_folder.iterdir():
        (cached / "snapshots/abc" / file.name).symlink_to(f"../../blobs/{file.name}")
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("abc")
    (tmp_path / "owner").mkdir()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "model_info", offline)
    assert qconvert.quantize("owner/name").path.name == "name.nf4"


@pytest.mark.parametrize("subfolder", ["small", "small/"])
def test_from_pretrained_passes_its_download_options_on(subfolder, source_folder, mock_hub):
    require("transformers")
    qconvert.quantize(source_folder, "repo/small", method="rtn")
    requested, needed = mock_hub(Path("repo"), ["model.safetensors", "smaller/model.safetensors"])
    options = {"token": "secret", "cache_dir": "elsewhere", "force_download": True}
    assert qconvert.from_pretrained("owner/name@v1", revision="v2", subfolder=subfolder, **options).config.vocab_size
    assert requested.keys() == needed
    assert set(requested.values()) == {("owner/name", "v2"), ("owner/name", "abc")}
    assert mock_hub.listed_with == ("v2", "secret") and mock_hub.download_options == options


def test_from_pretrained_with_a_cache_of_its_own(source_folder, monkeypatch):
    def offline(*_, **__):
        calls.append(1)
        raise ConnectionError

    require("transformers")
    calls, cached = [], Path("cache/models--owner--name")
    qconvert.quantize(source_folder, cached / "snapshots/abc/small", method="rtn")
    (cached / "refs").mkdir()
    (cached / "refs/v2").write_text("abc")
    monkeypatch.setattr(huggingface_hub, "model_info", offline)
    options = {"cache_dir": "cache", "subfolder": "small"}
    assert qconvert.from_pretrained("owner/name@v2", local_files_only=True, **options).config.vocab_size
    with pytest.raises(qconvert.QConvertError, match=r"not in the Hub cache\. Drop local_files_only"):
        qconvert.from_pretrained("owner/name@v3", local_files_only=True, **options)
    assert not calls
    with pytest.raises(qconvert.QConvertError, match="cannot be reached"):
        qconvert.from_pretrained("owner/name@v2", force_download=True, **options)
