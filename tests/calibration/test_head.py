"""Calibrating the output head, which may be tied to the embedding."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import qconvert
from qconvert.calibration.forward_threads import Call
from qconvert.convert import calibrated
from qconvert.methods import gptq
from qconvert.planning import head_calibration
from tests.calibration.test_calibration import fallbacks, recipe
from tests.support.text_models import WORDS, source

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TOKENS = torch.randint(5, 25, (4, 32), generator=torch.Generator().manual_seed(2))
ONLY_VOCABULARY = {"scheme": "int4-sym", "embeddings": "int4-sym", "skip": "*.[0-9].*"}


def quantize(folder, output="out", **options):
    defaults = {"method": "gptq", "calibration": [{"input_ids": TOKENS}], "overwrite": True}
    return qconvert.quantize(folder, output, **defaults | ONLY_VOCABULARY | options)


def output_error(model, report, name):
    """Of the head alone, on the original model's final hidden states."""
    with torch.no_grad():
        hidden, original = model.base_model(TOKENS).last_hidden_state, model.lm_head.weight
        error = qconvert.load_state_dict(report.path)[name] - original
        return ((hidden @ error.T).norm() / (hidden @ original.T).norm()).item()


def change_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(head_calibration, "_CHUNK_WEIGHTS", 32 * 64)


@pytest.mark.parametrize(
    ("kind", "config", "name"),
    [
        ("llama", {"tie_word_embeddings": False}, HEAD),
        ("gemma3_text", {"final_logit_softcapping": 2.0}, EMBEDDING),
        ("gpt2", {}, "wte.weight"),
    ],
)
def test_gptq_lowers_the_error_of_the_logits(kind, config, name, small_chunks):
    model, folder = source(kind, **config)
    change_tensors(folder, lambda tensors: {key.removeprefix("transformer."): t for key, t in tensors.items()})
    report, plain = quantize(folder), quantize(folder, "plain", method="search", calibration=None)
    error = output_error(model, report, name)
    assert error < 0.9 * output_error(model, plain, name) and not fallbacks(report)
    assert next(t.output_error for t in report.quantized if t.name == name) == pytest.approx(error, rel=1e-3)
    assert qconvert.verify(report.path, folder).ok


def test_chunks_share_one_factor_and_change_nothing(monkeypatch):
    _, folder = source(tie_word_embeddings=True)
    whole, factored, cholesky = quantize(folder, "whole"), [], gptq.cholesky
    monkeypatch.setattr(head_calibration, "_CHUNK_WEIGHTS", 32 * 64)
    monkeypatch.setattr(gptq, "cholesky", lambda hessian: factored.append(1) or cholesky(hessian))
    chunked = quantize(folder)
    assert len(factored) == 1
    torch.testing.assert_close(*(qconvert.load_state_dict(report.path)[EMBEDDING] for report in (whole, chunked)))


def test_both_copies_of_a_tied_matrix_get_the_same_codes():
    _, folder = source(tie_word_embeddings=True)
    change_tensors(folder, lambda tensors: tensors | {HEAD: tensors[EMBEDDING].clone()})
    report = quantize(folder)
    model = qconvert.from_pretrained(report.path)
    assert not fallbacks(report) and model.lm_head.weight_codes is model.model.embed_tokens.weight_codes


def test_the_blocks_do_not_change_and_no_logits_are_computed(monkeypatch):
    """The unused tensor stays pending to the end, as an expert does that no token reaches."""
    _, folder = source(tie_word_embeddings=True, vocab_size=len(WORDS) + 2, num_hidden_layers=1)
    change_tensors(folder, lambda tensors: tensors | {"mtp.fc.weight": torch.randn(64, 64)})
    text = {"calibration": "text.txt", "recipe": recipe(sampled=0), "calibration_windows": 4, "calibration_length": 32}
    without = qconvert.load_state_dict(quantize(folder, "kept", skip=(), embeddings=None, **text).path)
    widths, call = set(), Call.__call__

    class Widths(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            widths.update(result.shape[-1:] if func is torch.ops.aten.mm.default else ())
            return result

    def watched(self):
        with Widths():
            return call(self)

    monkeypatch.setattr(Call, "__call__", watched)
    with Widths():  # restores torch's global mode flags, which the modes of the paused threads leave set
        report = quantize(folder, skip=(), **text)
    assert widths and len(WORDS) + 2 not in widths and list(fallbacks(report)) == ["mtp.fc.weight"]
    found = qconvert.load_state_dict(report.path)
    assert [name for name in without if not torch.equal(found[name], without[name])] == [EMBEDDING]


@pytest.mark.parametrize("method", ["search", "awq"])
def test_other_methods_weight_their_search(method):
    _, folder = source(tie_word_embeddings=True)
    change_tensors(folder, lambda tensors: tensors | {"model.norm.weight": torch.logspace(-2, 0, 64)})
    report, plain = quantize(folder, method=method), quantize(folder, "plain", method="search", calibration=None)
    model = type(qconvert.from_pretrained(plain.path)).from_pretrained(folder)
    assert output_error(model, report, EMBEDDING) < output_error(model, plain, EMBEDDING) and not fallbacks(report)


def test_an_encoder_decoder_model_calibrates_its_shared_matrix():
    sizes = {"vocab_size": 128, "d_model": 64, "d_ff": 64, "d_kv": 16, "num_layers": 1, "num_heads": 2}
    _, folder = source("t5", auto="AutoModelForSeq2SeqLM", **sizes)
    report = quantize(folder, calibration=[{"input_ids": TOKENS, "decoder_input_ids": TOKENS}])
    assert [t.name for t in report.quantized if t.output_error] == ["shared.weight"] and not fallbacks(report)


def test_a_singular_hessian_falls_back_to_the_search(monkeypatch, small_chunks):
    monkeypatch.setattr(gptq, "cholesky", lambda hessian, factor=gptq.cholesky: factor(-hessian))
    _, folder = source(tie_word_embeddings=True)
    report = quantize(folder)
    assert "only searched" in fallbacks(report)[EMBEDDING] and qconvert.verify(report.path, folder).ok


def test_resuming_gives_the_same_bytes(monkeypatch):
    _, folder = source(tie_word_embeddings=True, num_hidden_layers=1)
    expected = (quantize(folder, "whole", skip=()).path / "model.safetensors").read_bytes()

    def interrupted(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(calibrated, "convert_head", interrupted)
        quantize(folder, skip=(), resume=True)
    monkeypatch.setattr(calibrated._Calibrator, "_convert_whole", interrupted)
    assert (quantize(folder, skip=(), resume=True).path / "model.safetensors").read_bytes() == expected
