"""`verify`, `inspect` and `dequantize` on GGUF files, and GGUF as a source. tests/runtimes reads llama.cpp's own."""

import functools
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer

import qconvert
from qconvert.commands.dequantize import dequantize
from qconvert.commands.inspect import inspect_checkpoint
from qconvert.containers.gguf import read_gguf
from qconvert.errors import IntegrityError, QConvertError
from qconvert.models.gguf.tokenizer import read_tokenizer
from qconvert.models.gguf.tokenizer_restore import tokenizer_files
from tests.support import gguf_models
from tests.support.checkpoints import flip_byte, relative_error
from tests.support.gguf_files import rewrite
from tests.support.tokenizers import HARD_TEXT, KINDS, VOCAB_SIZE, save_tokenizer

pytestmark = pytest.mark.xdist_group("gguf-reading")


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    @functools.cache
    def source(name):
        return gguf_models.save(name, tmp_path_factory.mktemp(name))

    @functools.cache
    def convert(name, scheme="Q8_0", **options):
        output = tmp_path_factory.mktemp("gguf") / "model.gguf"
        return source(name), qconvert.quantize(source(name), output, scheme=scheme, **options).path

    return convert


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(HARD_TEXT[:300])
    return tmp_path / "text.txt"


def kinds(report):
    return {problem.kind for problem in report.problems}


@pytest.mark.parametrize("name", ["llama3", "mixtral-fused", "gemma3-text", "qwen3_5-text", "bert-cls"])
def test_a_file_verifies_with_and_without_its_manifest(name, converted, tmp_path):
    source, file = converted(name)
    own, other = qconvert.verify(file, source), qconvert.verify(rewrite(file, tmp_path / "other.gguf"), source)
    assert (own.problems, other.problems) == ([], [])
    assert not [note for note in (*own.notes, *other.notes) if "WARNING" in note]
    errors = [{t.name: t.error.relative for t in report.tensors if t.error} for report in (own, other)]
    assert errors[0] and errors[1] == pytest.approx(errors[0], rel=0.5)


def test_both_models_run_on_a_text(converted, text, tmp_path):
    source, file = converted("llama3")
    own = qconvert.verify(file, source, text=text).divergence.kl
    assert 0 < own < 0.01
    other = qconvert.verify(rewrite(file, tmp_path / "other.gguf"), source, text=text)
    assert other.divergence.kl == pytest.approx(own, rel=0.1)
    assert qconvert.verify(file, source, text=text, max_kl=own / 2).problems[0].kind == "kl"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"llama.rope.freq_base": None}, "rope_theta is 10000.0 in the GGUF file, but 500000.0"),
        ({"llama.attention.layer_norm_rms_epsilon": 0.1}, "rms_norm_eps is 0.1"),
        ({"tokenizer.ggml.pre": "qwen2"}, "tokenizer.ggml.pre is 'qwen2'"),
        ({"tokenizer.ggml.merges": ["a b"]}, "merges differ"),
        ({"tokenizer.ggml.tokens": ["a"] * VOCAB_SIZE}, "Token "),
    ],
)
def test_settings_that_change_the_output_fail(keys, message, converted, tmp_path):
    source, file = converted("llama3")
    report = qconvert.verify(rewrite(file, tmp_path / "other.gguf", keys), source)
    assert kinds(report) == {"config"} and any(message in problem.message for problem in report.problems)


def test_other_settings_give_warnings(converted, tmp_path):
    source, file = converted("llama3")
    keys = {"llama.context_length": 512, "tokenizer.chat_template": "x", "tokenizer.ggml.pre": "llama3"}
    report = qconvert.verify(rewrite(file, tmp_path / "other.gguf", keys), source)
    assert report.ok
    first, second = (note for note in report.notes if "WARNING" in note)
    assert "max_position_embeddings is 512" in first and "chat template" in second


def test_wrong_tensors_fail(converted, tmp_path):
    source, file = converted("llama3", "F16")

    def problems(tensor, change):
        def changed(name, values):
            return change(values) if name == tensor else values

        return qconvert.verify(rewrite(file, tmp_path / "other.gguf", tensors=changed), source).problems

    [unordered] = problems("blk.1.attn_q.weight", lambda values: values[::-1].copy())
    assert unordered.tensor == "model.layers.1.self_attn.q_proj.weight"
    assert [problem.tensor for problem in problems("output.weight", lambda _: None)] == ["lm_head.weight"]
    assert "needs it in F32" in problems("output_norm.weight", lambda values: values.astype("f2"))[0].message


def test_an_embedding_may_lose_its_padding(converted, text, tmp_path):
    source, file = converted("gemma3-text", "F16")
    trimmed = rewrite(file, tmp_path / "other.gguf", tensors=lambda name, t: t[:-8] if "token_embd" in name else t)
    report = qconvert.verify(trimmed, source, text=text)
    assert report.ok and report.divergence.kl < 1e-5


def test_damage_is_found_by_every_reader(converted, tmp_path):
    (copy := tmp_path / "copy.gguf").write_bytes(converted("llama3", "F16")[1].read_bytes())
    flip_byte(copy, read_gguf(copy).tensors["blk.0.ffn_up.weight"].offset)
    assert kinds(qconvert.verify(copy)) == {"checksum"}
    for read in (qconvert.load_state_dict, lambda file: qconvert.quantize(file, "out.gguf")):
        with pytest.raises(IntegrityError, match="checksum"):
            read(copy)
    with pytest.raises(IntegrityError, match="checksum"):
        dequantize(copy, "out")


def test_the_runtime_must_load_the_file(converted):
    file = converted("llama3")[1]
    assert qconvert.verify(file, runtime="ollama").ok
    assert (
        kinds(qconvert.verify(file, runtime="comfyui")) == kinds(qconvert.verify(file, runtime="vllm")) == {"runtime"}
    )


def test_an_unknown_architecture_is_listed_but_not_decoded(converted, tmp_path):
    other = rewrite(converted("llama3")[1], tmp_path / "other.gguf", {"general.architecture": "rwkv7"})
    report = inspect_checkpoint(other)
    schemes = {tensor.name: tensor.scheme for tensor in report.tensors}
    assert (schemes["blk.0.attn_q.weight"], schemes["output_norm.weight"]) == ("Q8_0", None)
    assert "rwkv7" in report.notes[0]
    with pytest.raises(QConvertError, match="rwkv7"):
        qconvert.verify(other)


@pytest.mark.parametrize(
    ("name", "own"), [("llama3", True), ("llama3", False), ("mixtral-fused", True), ("llava", True)]
)
def test_dequantize_writes_a_folder_that_transformers_loads(name, own, converted, tmp_path):
    source, file = converted(name)
    dequantize(file if own else rewrite(file, tmp_path / "other.gguf"), "out", dtype="float32")
    model, info = transformers.AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(info.values())
    ids = transformers.AutoTokenizer.from_pretrained("out")(HARD_TEXT[:100]).input_ids
    assert ids == Tokenizer.from_file(str(source / "tokenizer.json")).encode(HARD_TEXT[:100]).ids
    tokens = torch.tensor([ids[:8]])
    assert relative_error(model(tokens).logits, gguf_models.build(name)(tokens).logits) < 0.05
    if own and name == "llama3":  # folded scales are undone
        decoded, original = load_file("out/model.safetensors"), load_file(source / "model.safetensors")
        assert max(relative_error(decoded[key], tensor) for key, tensor in original.items()) < 0.02


@pytest.mark.parametrize("kind", KINDS)
def test_a_rebuilt_tokenizer_gives_the_same_ids(kind, tmp_path):
    original = save_tokenizer(tmp_path, kind)
    keys = read_tokenizer(tmp_path, {}, "bert" if kind == "wordpiece" else "llama", VOCAB_SIZE).metadata
    rebuilt = Tokenizer.from_str(json.dumps(tokenizer_files(keys)["tokenizer.json"]))
    ids = original.encode(HARD_TEXT).ids
    assert rebuilt.encode(HARD_TEXT).ids == ids
    assert kind == "wordpiece" or rebuilt.decode(ids) == HARD_TEXT


def test_an_unknown_tokenizer_is_left_out_with_a_warning(converted, tmp_path):
    other = rewrite(converted("llama3")[1], tmp_path / "other.gguf", {"tokenizer.ggml.pre": "viking"})
    assert "'viking'" in dequantize(other, "out").notes[0]
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("scheme", ["F16", "BF16"])
def test_a_16_bit_file_converts_like_its_original(scheme, converted):
    half = converted("llama3", scheme)[1]
    qconvert.quantize(half, "again.gguf", scheme="Q8_0")
    direct, again = qconvert.load_state_dict(converted("llama3")[1]), qconvert.load_state_dict("again.gguf")
    assert max(relative_error(again[key], tensor) for key, tensor in direct.items()) < 0.01
    assert qconvert.verify("again.gguf", half).ok


def test_a_gguf_source_is_calibrated_with_its_own_tokenizer(converted, text):
    half = converted("llama3", "F16")[1]
    text.write_text(HARD_TEXT)
    qconvert.quantize(half, "plain.gguf", scheme="Q4_0")
    qconvert.quantize(
        half, "gptq.gguf", scheme="Q4_0", method="gptq", calibration=text, calibration_windows=8, calibration_length=32
    )
    plain, gptq = (qconvert.verify(file, half, text=text).divergence.kl for file in ("plain.gguf", "gptq.gguf"))
    assert gptq < plain
