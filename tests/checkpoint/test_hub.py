"""Hub ids and URLs, tested with huggingface_hub itself against a server on the loopback address."""

import json
import shutil
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, save_torch_state_dict, snapshot_download
from huggingface_hub.utils import _http

import qconvert
from qconvert.checkpoint.hub import session
from qconvert.checkpoint.hub_cache import origin
from qconvert.checkpoint.source import locate
from qconvert.commands.dequantize import dequantize
from qconvert.commands.inspect import inspect_checkpoint
from tests.support.mock_hub import HANG, REPO, MockHub
from tests.support.optional import require

UNAVAILABLE = 503, {}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """huggingface_hub talks only to this server, and has an empty cache. `waits` are its pauses before retries."""
    with MockHub() as server:
        server.waits = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": server.waits.append}))
        huggingface_hub.close_session()
        yield server
        huggingface_hub.close_session()
        server.stopped.set()
        server.shutdown()


def convert(source=REPO, **options):
    return qconvert.quantize(source, **{"method": "rtn", "overwrite": True} | options)


def hub_notes(report):
    return [note for note in report.notes if "cached copy" in note]


def test_only_the_needed_files_are_downloaded(source_folder, hub):
    others = ["pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "original/consolidated.00.pth"]
    needed = hub.push(source_folder, others, branch="v2")
    report = convert(f"{REPO}@v2")
    assert sorted(hub.downloads) == [(hub.refs["v2"], name) for name in sorted(needed)]
    assert report.path.name == "name.nf4" and not hub_notes(report)


def test_a_model_that_has_only_bin_files(tensors, hub):
    (old := Path("old")).mkdir()
    save_torch_state_dict(tensors, old, safe_serialization=False, max_shard_size="60KB")
    needed = hub.push(old, ["tf_model.h5", "flax_model.msgpack", "optimizer.pt"])
    assert len(convert(dry_run=True).tensors) == len(tensors)
    assert hub.downloaded == needed


def test_each_model_of_a_pipeline_is_downloaded_once(source_folder, hub):
    shutil.copytree(source_folder, "pipeline/text_encoder")
    Path("pipeline/model_index.json").write_text(json.dumps({"text_encoder": ["transformers", "LlamaModel"]}))
    copies = ["model.fp16.safetensors", "model.safetensors.index.fp16.json", "pytorch_model.bin", "model.onnx"]
    others = ["v1-5.safetensors", "v1-5.ckpt", "vae_1_0/diffusion_pytorch_model.safetensors"]
    needed = hub.push("pipeline", [*others, *(f"text_encoder/{name}" for name in copies)])
    locate(REPO)
    assert hub.downloaded == needed


def test_a_converted_model_comes_with_its_manifest(source_folder, hub):
    needed = hub.push(convert(source_folder).path)
    assert qconvert.verify(REPO).ok
    assert hub.downloaded == needed


@pytest.mark.parametrize("suffix", [".safetensors", ".gguf"])
def test_nothing_is_downloaded_if_the_weights_file_is_ambiguous(suffix, hub):
    hub.push(".", [f"a{suffix}", f"b{suffix}"])
    with pytest.raises(qconvert.QConvertError, match=rf"a\{suffix}.*Give its URL"):
        convert()
    assert not hub.downloads


@pytest.mark.parametrize(
    ("source", "where", "answer", "message"),
    [
        ("owner/other", "", None, "not a model on the Hub"),
        ("owner/a--b", "", None, "not a model on the Hub"),
        (f"{REPO}@v9", "", None, "no revision 'v9'"),
        (REPO, "/api/", (403, {"X-Error-Code": "GatedRepo"}), "is gated"),
        (REPO, "/api/", UNAVAILABLE, "not in the Hub cache. The Hub answered with HTTP 503. Try again later"),
        (REPO, "/api/", (429, {}), "HTTP 429. Try again later"),
        (REPO, "/api/", (403, {}), "HTTP 403. Check the name"),
        (REPO, "/api/", (200, {}, b"<html>Log in to use this network"), "The Hub cannot be reached"),
        (REPO, "/resolve/", (403, {"X-Error-Code": "GatedRepo"}), "is gated"),
        (REPO, "/resolve/", UNAVAILABLE, "index.json of owner/name. The Hub answered with HTTP 503"),
        ("https://example.com/owner/name", "", None, "not the URL of a model on the Hub"),
        ("https://huggingface.co/owner", "", None, "not the URL of a model on the Hub"),
        ("https://huggingface.co/datasets/owner/name", "", None, "not the URL of a model on the Hub"),
        (f"https://huggingface.co/{REPO}/blob/main/b.gguf", "", None, "has no folder or weights file 'b.gguf'"),
        (f"https://huggingface.co/{REPO}/tree/main/unet", "", None, "has no folder or weights file 'unet'"),
    ],
)
def test_a_failure_gets_a_plain_message(source, where, answer, message, source_folder, hub):
    hub.push(source_folder)
    hub.fail(*[answer] * 20, where=where)
    with pytest.raises(qconvert.QConvertError, match=message):
        convert(source)


def test_a_full_cache(source_folder, hub, monkeypatch):
    def fail(*_, **__):
        raise OSError(28, "No space left")

    hub.push(source_folder)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    with pytest.raises(qconvert.QConvertError, match=r"index.json of owner/name. .* No space left. Set HF_HOME"):
        convert()


def test_offline_mode(source_folder, hub, monkeypatch):
    hub.push(source_folder)
    locate(REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert not hub_notes(report := convert()) and (report.path / "tokenizer.json").exists()
    with pytest.raises(qconvert.QConvertError, match="HF_HUB_OFFLINE is set"):
        convert(f"{REPO}@v2")
    assert len(hub.listings) == 1


@pytest.mark.parametrize("listing_is_cached", [False, True])
def test_files_that_the_cache_lacks_are_named(listing_is_cached, source_folder, hub, monkeypatch):
    wanted = [name for name in hub.push(source_folder, ["merges.txt", "model.onnx"]) if name != "tokenizer.json"]
    if listing_is_cached:
        snapshot_download(REPO, allow_patterns=wanted)
    else:  # as transformers fetches a model
        for name in wanted:
            huggingface_hub.hf_hub_download(REPO, name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    missing = "merges.txt, tokenizer.json" if listing_is_cached else "tokenizer.json"
    [note] = hub_notes(convert())
    assert note.startswith(f"WARNING: the cached copy of owner/name lacks {missing}, and")
    with pytest.warns(UserWarning, match=f"lacks {missing}"):
        locate(REPO)
    with pytest.raises(qconvert.QConvertError) as failure:
        convert(skip="nothing")
    assert failure.value.__notes__ == [note]


@pytest.mark.parametrize(("fault", "cause"), [(HANG, "cannot be reached (timed out)"), (UNAVAILABLE, "HTTP 503")])
def test_the_cache_is_used_with_a_note(fault, cause, source_folder, hub, monkeypatch):
    hub.push(source_folder)
    locate(REPO)
    hub.fail(fault)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2 if fault == HANG else 60)
    [note] = hub_notes(report := convert())
    assert cause in note and f"owner/name@main was used, which is commit {hub.refs['main']}" in note
    assert (report.path / "tokenizer.json").exists() and not hub.waits


def test_every_command_reports_the_cached_revision(source_folder, hub):
    hub.push(source_folder)
    hub.push(output := convert().path, branch="small")
    locate(small := f"{REPO}@small")
    hub.fault = lambda path: UNAVAILABLE
    for report in (inspect_checkpoint(small), dequantize(small, "plain"), qconvert.verify(output, REPO)):
        assert len(hub_notes(report)) == 1


@pytest.mark.parametrize("where", ["/api/", "/resolve/"])
def test_a_rate_limit_is_waited_for(where, source_folder, hub):
    needed = hub.push(source_folder)
    # huggingface_hub repeats a file's first request at once, and waits after that.
    hub.fail(*[(429, {"Retry-After": 17})] * (1 if where == "/api/" else 2), where=where)
    assert not hub_notes(convert()) and hub.downloaded == needed
    [wait] = hub.waits
    assert 17 <= wait <= 18


def test_a_server_error_is_retried_if_nothing_is_cached(source_folder, hub):
    needed = hub.push(source_folder)
    hub.fail(UNAVAILABLE)
    assert not hub_notes(convert()) and hub.downloaded == needed


def test_a_branch_that_moves_after_every_request(source_folder, hub):
    needed, first = hub.push(source_folder), hub.refs["main"]

    def move(_path):
        if hub.listings:
            hub.push(source_folder, ["config.json", "tokenizer.json"])

    hub.fault = move
    output = convert().path
    assert set(hub.downloads) == {(first, name) for name in needed}
    assert (output / "tokenizer.json").read_bytes() == (source_folder / "tokenizer.json").read_bytes()
    hub.fault = lambda path: UNAVAILABLE
    assert first in hub_notes(convert())[0]


def test_a_command_resolves_a_branch_once(source_folder, hub):
    hub.push(source_folder)
    with session():
        first = locate(REPO)
        hub.push(source_folder)
        assert locate(f"https://huggingface.co/{REPO}") == first
    assert locate(REPO) != first


def test_an_unfinished_update_leaves_the_earlier_copy_in_use(source_folder, hub):
    hub.push(source_folder)
    earlier = locate(REPO)
    hub.push(source_folder)
    hub.fault = lambda path: UNAVAILABLE if "tokenizer" in path else None
    with pytest.raises(qconvert.QConvertError, match=r"Could not download tokenizer\.json"):
        locate(REPO)
    assert locate(REPO, local_files_only=True) == earlier


@pytest.mark.parametrize(
    ("url", "branch", "within"),
    [
        ("https://huggingface.co/owner/name", "main", ""),
        ("huggingface.co/owner/name/?library=transformers#usage", "main", ""),
        ("hf://owner/name@v2", "v2", ""),
        ("https://hf.co/owner/name/tree/refs%2Fpr%2F3", "refs/pr/3", ""),
        ("https://huggingface.co/owner/name/tree/v2/my%20model", "v2", "my model"),
        ("https://huggingface.co/owner/name/blob/v2/small/config.json", "v2", "small"),
    ],
)
def test_the_url_of_a_folder(url, branch, within, source_folder, hub):
    shutil.copytree(source_folder, Path("repo", within))
    needed = hub.push("repo", branch=branch)
    assert len(inspect_checkpoint(url).tensors) == 21 and hub.downloaded == needed
    found = origin(path := locate(url, local_files_only=True))
    assert (found.repo, found.commit, found.snapshot / within) == (REPO, hub.refs[branch], path)
    assert origin(source_folder) is None


@pytest.mark.parametrize(
    "route", ["blob/main/files/model.safetensors", "resolve/main/files/model.safetensors?download=true"]
)
def test_the_url_of_a_file(route, source_file, hub):
    shutil.copytree(source_file.parent, "repo/files")
    Path("repo/files/config.json").write_text("{}")
    needed = hub.push("repo", ["files/other.safetensors", "files/picture.png", "config.json"])
    output = convert(url := f"https://huggingface.co/{REPO}/{route}").path
    assert output.name == "model.nf4.safetensors" and hub.downloaded == needed
    hub.fault = lambda path: UNAVAILABLE
    assert qconvert.verify(output, url).ok


def test_the_url_of_one_shard_of_a_gguf_file_fetches_them_all(hub):
    shards = [f"m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    hub.push(".", [*shards, "m-Q4_0-00001-of-00002.gguf", "m-Q8_0.gguf"])
    assert locate(f"https://huggingface.co/{REPO}/blob/main/{shards[1]}").name == shards[1]
    assert hub.downloaded == set(shards)


def test_from_pretrained_passes_its_download_options_on(source_folder, hub):
    require("transformers")
    convert(source_folder, output="repo/small")
    needed = hub.push("repo", ["model.safetensors", "smaller/model.safetensors"], branch="v2")
    options = {"cache_dir": "elsewhere", "subfolder": "small/", "token": "secret"}
    with pytest.raises(qconvert.QConvertError, match=r"not in the Hub cache\. Drop local_files_only"):
        qconvert.from_pretrained(f"{REPO}@v2", local_files_only=True, **options)
    assert qconvert.from_pretrained(f"{REPO}@v1", revision="v2", **options).config.vocab_size
    assert qconvert.from_pretrained(f"{REPO}@v2", local_files_only=True, **options).config.vocab_size
    assert hub.downloaded == needed and hub.listings == ["v2"] and hub.tokens == {"Bearer secret"}
    assert not Path("cache").exists()
    qconvert.from_pretrained(f"{REPO}@v2", force_download=True, **options)
    assert len(hub.downloads) == 2 * len(needed)
    hub.fault = lambda path: UNAVAILABLE
    with pytest.raises(qconvert.QConvertError, match="Could not download owner/name"):
        qconvert.from_pretrained(f"{REPO}@v2", force_download=True, **options)
