"""Writing GGUF: names, options, resuming and memory limits. tests/runtimes runs the files in llama.cpp."""

import json
import shutil
from pathlib import Path

import gguf
import pytest
import torch
from typer.testing import CliRunner

import qconvert
from qconvert.containers.gguf import read_gguf
from qconvert.convert import converter
from qconvert.readers.source import open_source
from qconvert_cli.main import app
from tests.calibration.test_imatrix import write_dat, write_gguf
from tests.support.checkpoints import contents, flip_byte, gguf_source, llama_tensors, relative_error

Q, UP, DOWN = (f"model.layers.0.{name}_proj.weight" for name in ("self_attn.q", "mlp.up", "mlp.down"))
QUICK = {"scheme": "Q4_0", "method": "rtn", "embeddings": "Q8_0"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return gguf_source(tmp_path_factory.mktemp("source") / "tiny")


@pytest.fixture(scope="module")
def tensors(source):
    return llama_tensors(open_source(source).config)


@pytest.fixture(scope="module")
def default(source, tmp_path_factory):
    return qconvert.quantize(source, tmp_path_factory.mktemp("default"), runtime="ollama")


def types_in(file):
    return {name.removesuffix(".weight"): tensor.dtype for name, tensor in read_gguf(file).tensors.items()}


def converted(source, **options):
    return qconvert.quantize(source, "out.gguf", overwrite=True, **options)


def test_the_default_is_q4_k_m_with_fallbacks_and_f32_norms(default):
    assert sorted(contents(default.path.parent)) == [
        f"tiny.Q4_K_M.{s}" for s in ("Modelfile", "gguf", "gguf.manifest.json")
    ]
    assert types_in(default.path) == {
        **dict.fromkeys(("token_embd", "blk.0.attn_q", "blk.0.attn_k", "blk.0.attn_output"), "Q4_K"),
        **dict.fromkeys(("blk.0.ffn_gate", "blk.0.ffn_up"), "Q4_K"),
        **dict.fromkeys(("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"), "F32"),
        **{"blk.0.attn_v": "Q6_K", "output": "Q6_K", "blk.0.ffn_down": "Q8_0"},
    }
    assert read_gguf(default.path).metadata["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_K_M
    assert any(note.startswith("1 tensor cannot use Q4_K") for note in default.notes)
    modelfile = default.path.with_suffix(".Modelfile")
    assert default.loading == [
        f"ollama create tiny.q4_k_m -f {modelfile} && ollama run tiny.q4_k_m",
        f"llama-cli -m {default.path}",
    ]
    assert "FROM ./tiny.Q4_K_M.gguf" in modelfile.read_text().splitlines()


def test_another_spelling_and_another_folder_give_the_same_bytes(source, default):
    copy = shutil.copytree(source, "tiny")
    assert converted(copy, scheme=" q4_K").path.read_bytes() == default.path.read_bytes()


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"scheme": "q5_k_s"}, "tiny.Q5_K_S.gguf"),
        ({"scheme": "Bf16", "output": "folder"}, "folder/tiny.BF16.gguf"),
        ({"layout": "gguf", "scheme": "mxfp4"}, "tiny.MXFP4_MOE.gguf"),
        ({"runtime": "llama.cpp"}, "tiny.Q4_K_M.gguf"),
        ({"set": "*.q_proj=q8_0"}, "tiny.Q4_K_M.gguf"),
        ({"output": "x.GGUF"}, "x.GGUF"),
    ],
    ids=str,
)
def test_a_type_a_runtime_or_a_name_selects_gguf(source, options, name):
    report = qconvert.quantize(source, dry_run=True, **options)
    assert (report.layout, report.path) == ("gguf", Path(name)) and not list(Path().iterdir())


def test_a_dry_run_gives_the_real_size_and_a_recipe_that_gives_the_same_bytes(source, default):
    dry = qconvert.quantize(source, runtime="ollama", dry_run=True, write_recipe="recipe.toml")
    assert dry.file_bytes == default.file_bytes == default.path.stat().st_size
    assert dry.notes == default.notes
    assert converted(source, recipe="recipe.toml").path.read_bytes() == default.path.read_bytes()


def test_checksums_cover_weights_norms_and_the_tokenizer(source):
    file = converted(source, **QUICK).path
    assert qconvert.verify(file, source).ok
    stored, intact = read_gguf(file).tensors, file.read_bytes()
    token = intact.index(b"<|im_start|>")
    for position in (stored["blk.0.attn_q.weight"].offset + 20, stored["output_norm.weight"].offset, token + 3):
        file.write_bytes(intact)
        flip_byte(file, position)
        assert {problem.kind for problem in qconvert.verify(file).problems} == {"checksum"}


@pytest.mark.parametrize("type", ["F16", "BF16", "F32"])
def test_floats_are_only_cast_and_reordered(source, tensors, type):
    result = CliRunner().invoke(app, ["quantize", str(source), "-s", type, "-o", "out.gguf"], catch_exceptions=False)
    assert result.exit_code == 0 and "llama-cli -m out.gguf" in result.stdout and "Note" not in result.stdout
    assert {kind for name, kind in types_in(Path("out.gguf")).items() if "norm" not in name} == {type}
    assert qconvert.verify("out.gguf", source).ok
    dtype = torch.float16 if type == "F16" else torch.float32
    for name, values in qconvert.load_state_dict("out.gguf", dtype=torch.float32).items():
        assert torch.equal(values, tensors[name].to(dtype).float()), name


def test_a_value_beyond_f16_is_refused():
    source = gguf_source(Path("large"), {UP: torch.full((96, 256), 1e6, dtype=torch.bfloat16)})
    for scheme in ("F16", "Q4_0"):
        with pytest.raises(qconvert.QConvertError, match=UP) as refusal:
            converted(source, scheme=scheme, method="rtn")
        assert not Path("out.gguf").exists() and "BF16" in str(refusal.value)


def test_set_skip_and_embeddings_take_either_name(source, tensors):
    assignments = ["*.self_attn=q5_1", "blk.0.attn_k=f16", "*.down_proj=Q5_K"]
    report = converted(source, **QUICK | {"embeddings": "keep"}, set=assignments, skip=["*.q_proj", "*.ffn_up.*"])
    found = {name.removeprefix("blk.0."): type for name, type in types_in(report.path).items() if type != "F32"}
    assert found == {
        **dict.fromkeys(("token_embd", "output", "attn_q", "ffn_up"), "BF16"),
        **dict.fromkeys(("attn_v", "attn_output", "ffn_down"), "Q5_1"),
        **{"attn_k": "F16", "ffn_gate": "Q4_0"},
    }
    assert "Q5_K does not fit the width of 1 tensor, so Q5_1 is used." in report.notes
    decoded = qconvert.load_state_dict(report.path)
    assert torch.equal(decoded[Q], tensors[Q]) and torch.equal(decoded[UP], tensors[UP])


@pytest.mark.parametrize(
    ("layout", "scheme", "note"),
    [("compressed-tensors", "fp8", "is already"), ("gptq", "int8-sym:32", "7 tensors repacked")],
)
def test_a_quantized_source_is_repacked_or_quantized_again(source, layout, scheme, note):
    first = qconvert.quantize(source, "first", layout=layout, scheme=scheme, balance=False)
    report = converted(first.path, scheme="Q8_0", method="rtn")
    assert any(note in each for each in report.notes)
    expected = qconvert.load_state_dict(first.path, dtype=torch.float32)
    for name, values in qconvert.load_state_dict(report.path, dtype=torch.float32).items():
        assert relative_error(values, expected[name]) < 0.01, name


def test_a_width_that_no_block_divides_is_stored_as_f16():
    config = {"intermediate_size": 40}
    report = converted(source := gguf_source(Path("odd"), **config), scheme="Q4_0", embeddings="Q8_0")
    assert types_in(report.path)["blk.0.ffn_down"] == "F16" and qconvert.verify(report.path, source).ok


def test_notes_describe_only_what_happens(source):
    assert not qconvert.quantize(source, scheme="Q4_K_M", skip="*.down_proj", dry_run=True).notes
    [note] = qconvert.quantize(source, scheme="MXFP4_MOE", dry_run=True).notes
    assert "no experts" in note and "Q8_0" in note


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hadamard": True}, "does not support --hadamard"),
        ({"rank": 8}, "does not support --rank"),
        ({"activations": "int8"}, "does not support --activations"),
        ({"group_size": 64}, "Drop --group-size"),
        ({"kv_cache": "fp8"}, "--kv-cache"),
        ({"tensor_parallel": 2}, "--tensor-parallel"),
        ({"scheme": "nf4"}, "cannot write 'nf4'.*Q4_K_M"),
        ({"scheme": "IQ2_XXS"}, "cannot write 'IQ2_XXS'"),
        ({"scheme": "Q4_K_M", "layout": "native"}, "Q4_K_M|names a GGUF file"),
        ({"runtime": "vllm"}, "gguf"),
        ({"runtime": "comfyui"}, "not a diffusion model"),
        ({"layout": "gguf", "output": "x.safetensors"}, "cannot be named"),
        ({"set": "*.q_proj=Q4_K_M"}, "the type of a tensor"),
        ({"embeddings": "int8-row"}, "the type of a tensor"),
        ({"set": "*norm=Q8_0"}, "need in F32"),
        ({"skip": "*.nothing"}, "matches no tensor"),
        ({"scheme": "F16", "method": "gptq"}, "F16 quantizes nothing"),
        ({"imatrix": "absent"}, "does not exist"),
        ({"imatrix": "absent", "method": "gptq"}, "takes the place of calibration"),
        ({"imatrix": "absent", "output": "out"}, "is for GGUF output"),
        ({"max_memory": "10kB"}, "Raise it"),
    ],
    ids=str,
)
def test_what_gguf_cannot_hold_is_refused_before_any_work(source, options, message):
    with pytest.raises(qconvert.QConvertError, match=message):
        qconvert.quantize(source, **{"output": "out.gguf"} | options)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("options", [{"layout": "native"}, {"layout": "bnb"}, {"runtime": "vllm"}], ids=str)
def test_other_layouts_refuse_ggufs_types(source, options):
    with pytest.raises(qconvert.QConvertError, match=r"(?i)gguf"):
        qconvert.quantize(source, "out", scheme="Q4_K_M", **options)


def test_another_architecture_is_refused_by_name():
    gguf_source(Path("other"), model_type="falcon")
    result = CliRunner().invoke(app, ["quantize", "other", "--runtime", "ollama"])
    assert result.exit_code == 2 and "architecture falcon is not supported" in " ".join(result.output.split())
    assert list(Path().iterdir()) == [Path("other")]


@pytest.mark.parametrize("name", ["out.gguf", "out.gguf.manifest.json", "out.Modelfile"])
def test_a_users_file_is_never_replaced(source, name):
    Path(name).write_text("FROM mine")
    with pytest.raises(qconvert.QConvertError, match=f"{name} exists"):
        converted(source, runtime="ollama", **QUICK)
    assert contents(Path()) == {name: b"FROM mine"}


def test_an_earlier_output_is_replaced_only_on_request(source, default):
    shutil.copytree(default.path.parent, "out")
    output = Path("out", default.path.name)
    with pytest.raises(qconvert.QConvertError, match=r"\.gguf exists.*--overwrite"):
        qconvert.quantize(source, output, runtime="ollama", **QUICK)
    assert contents(Path("out")) == contents(default.path.parent)
    qconvert.quantize(source, output, runtime="ollama", overwrite=True, **QUICK)
    assert types_in(output)["blk.0.attn_q"] == "Q4_0"


def interrupt(source, **options):
    def progress(done, total):
        if done > 0.75 * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt, match="--resume"):
        qconvert.quantize(source, "out", progress=progress, **options)
    assert not list(Path("out").glob("[!.]*"))


def test_a_resumed_run_gives_the_same_files(source, default, monkeypatch):
    interrupt(source, runtime="ollama")
    real, calls = converter.quantize_matrix, []
    monkeypatch.setattr(converter, "quantize_matrix", lambda *arguments: calls.append(1) or real(*arguments))
    qconvert.quantize(source, "out", runtime="ollama", resume=True)
    assert contents(Path("out")) == contents(default.path.parent) and len(calls) < len(default.quantized)


def test_a_run_is_not_resumed_after_its_chat_template_changed(source):
    interrupt(source := Path(shutil.copytree(source, "tiny")), **QUICK)
    (source / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(qconvert.QConvertError, match="the source"):
        qconvert.quantize(source, "out", resume=True, **QUICK)


def test_a_memory_limit_does_not_change_the_bytes(source, monkeypatch):
    whole = converted(source, balance=False).path.read_bytes()
    real, chunked = converter.quantize_chunks, []
    monkeypatch.setattr(
        converter, "quantize_chunks", lambda c, *rest: chunked.append(c.job.entry.name) or real(c, *rest)
    )
    assert converted(source, balance=False, max_memory="2MB").path.read_bytes() == whole
    assert {Q, "lm_head.weight"} <= set(chunked)


IMPORTANCE = torch.exp(2 * torch.randn(256, generator=torch.Generator().manual_seed(0)))
SMALL = {"scheme": "Q4_0", "embeddings": "keep"}


@pytest.mark.parametrize("balance", [False, True])
def test_an_importance_matrix_lowers_the_error_that_it_weights(source, tensors, balance):
    def weighted_error(report):
        decoded = qconvert.load_state_dict(report.path, dtype=torch.float32)[Q]
        return relative_error(decoded * IMPORTANCE.sqrt(), tensors[Q] * IMPORTANCE.sqrt())

    plain = weighted_error(converted(source, balance=balance, **SMALL))
    arrays = {"blk.0.attn_q.weight.in_sum2": [IMPORTANCE.tolist()], "blk.0.attn_q.weight.counts": [[1]]}
    report = converted(source, balance=balance, imatrix=write_gguf(Path("imatrix.gguf"), arrays), **SMALL)
    assert weighted_error(report) < 0.9 * plain and qconvert.verify(report.path, source).ok
    [note] = (note for note in report.notes if "has no entry for" in note)
    assert "blk.0." in note and "attn_q" not in note
    assert "imatrix" in json.loads(Path("out.gguf.manifest.json").read_text())


@pytest.mark.parametrize(
    ("name", "width", "options", "message"),
    [
        (b"blk.0.attn_q.weight", 128, {}, r"128 values for blk\.0\.attn_q\.weight"),
        (b"blk.7.attn_q.weight", 256, {}, "No tensor would use"),
        (b"blk.0.attn_q.weight", 256, {"method": "rtn"}, "goes with --method search"),
    ],
)
def test_an_importance_matrix_that_does_not_apply_is_refused(source, name, width, options, message):
    with pytest.raises(qconvert.QConvertError, match=message):
        converted(source, imatrix=write_dat(Path("imatrix.dat"), (name, 1, [1] * width)), **options)


def test_an_importance_matrix_is_not_replaced_by_the_output(source):
    file = write_dat(Path("out.gguf"), (b"blk.0.attn_q.weight", 1, [1] * 256))
    with pytest.raises(qconvert.QConvertError, match="exists"):
        converted(source, imatrix=file)
