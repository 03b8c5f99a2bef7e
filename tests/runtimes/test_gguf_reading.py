"""Reading the files that llama-quantize and llama-gguf-split write."""

import subprocess
from pathlib import Path

import pytest

import qconvert
from qconvert.commands.dequantize import dequantize
from qconvert.commands.inspect import inspect_checkpoint
from tests.runtimes.programs import llama_cpp
from tests.support import gguf_models
from tests.support.checkpoints import relative_error
from tests.support.tokenizers import HARD_TEXT

pytestmark = pytest.mark.xdist_group("gguf-reading")

LAYERS = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
TYPES = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
TYPES += ("IQ4_XS", "IQ4_NL", "Q2_K", "Q3_K", "Q5_1", "Q4_K", "Q6_K")


def run(program, *arguments):
    subprocess.run([llama_cpp(program), *arguments], stdin=subprocess.DEVNULL, capture_output=True, check=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each of the 14 layers in quantized.gguf has another type."""
    folder = tmp_path_factory.mktemp("reading")
    half, text, imatrix = folder / "half.gguf", folder / "text.txt", folder / "imatrix.gguf"
    qconvert.quantize(gguf_models.save("llama3", folder / "source"), half, scheme="F16")
    text.write_text(HARD_TEXT * 2)
    run("llama-imatrix", "-m", half, "-f", text, "-c", "64", "--chunks", "2", "-t", "1", "-o", imatrix)
    names = [f"blk.{block}.{layer}.weight" for block in range(2) for layer in LAYERS]
    types = [word for name, type in zip(names, TYPES, strict=True) for word in ("--tensor-type", f"{name}={type}")]
    run("llama-quantize", "--imatrix", imatrix, *types, half, folder / "quantized.gguf", "Q8_0", "1")
    return folder


def test_every_type_verifies_and_loses_more_with_fewer_bits(folder):
    report = qconvert.verify(folder / "quantized.gguf", folder / "source", text=folder / "text.txt")
    assert report.problems == [] and report.divergence.kl > 0
    errors = {tensor.scheme: tensor.error.relative for tensor in report.tensors if tensor.scheme}
    assert errors.keys() == {*TYPES, "Q8_0"}
    ordered = [errors[type] for type in ("Q8_0", "Q6_K", "IQ4_XS", "IQ3_S", "IQ2_XS", "IQ1_S")]
    assert ordered == sorted(ordered)


def test_a_split_file_is_read_from_any_of_its_parts(folder):
    run("llama-gguf-split", "--split-max-tensors", "8", folder / "quantized.gguf", "split")
    first, second, third = sorted(Path().glob("split-*.gguf"))
    whole, split = qconvert.load_state_dict(folder / "quantized.gguf"), qconvert.load_state_dict(second)
    assert whole.keys() == split.keys() and not any(relative_error(split[name], whole[name]) for name in whole)
    assert qconvert.verify(first, folder / "source").ok
    assert len(inspect_checkpoint(third).tensors) == len(dequantize(first, "out").tensors) == len(whole)
    third.unlink()
    with pytest.raises(qconvert.QConvertError, match=third.name):
        qconvert.verify(first)


def test_a_split_copy_of_our_own_file_keeps_its_checksums(folder):
    run("llama-gguf-split", "--split-max-tensors", "8", folder / "half.gguf", "split")
    report = qconvert.verify(min(Path().glob("split-*.gguf")), folder / "source")
    assert report.ok and not any("Another tool" in note for note in report.notes)
