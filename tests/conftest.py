import os

import pytest
import torch

from tests.support.optional import require

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

from safetensors.torch import save_file

from tests.support.checkpoints import llama_config, llama_tensors, write_folder


@pytest.fixture
def device():
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def triton_kernels():
    """Native on a GPU, and under Triton's interpreter without one."""
    require("triton")
    from qconvert.kernels.quantize import triton_ops

    return triton_ops


@pytest.fixture(autouse=True)
def _seeded_and_in_an_empty_folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tensors():
    return llama_tensors(llama_config())


@pytest.fixture
def source_file(tmp_path, tensors):
    (tmp_path / "source").mkdir()
    save_file(tensors, file := tmp_path / "source" / "model.safetensors", {"format": "pt", "note": "café"})
    return file


@pytest.fixture
def source_folder(tmp_path, tensors):
    folder = write_folder(tmp_path / "tiny-llama", tensors, llama_config(), shards=3)
    (folder / "tokenizer.json").write_text('{"model": {}}')
    return folder
