"""Each way in which `verify` fails."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import save_file

import qconvert
from qconvert.containers.safetensors import read_header
from tests.support.checkpoints import (
    flip_byte,
    flip_in_tensor,
    forge,
    llama_config,
    llama_tensors,
    relative_error,
    resave,
)

WEIGHT, NORM = "model.layers.1.mlp.up_proj.weight", "model.norm.weight"


@pytest.fixture
def output(source_file):
    return qconvert.quantize(source_file).path


def found(report):
    assert report.ok == (not report.problems)
    return {(problem.kind, problem.tensor) for problem in report.problems}


def edit_manifest(file, change):
    manifest = json.loads(file.read_text())
    change(manifest)
    file.write_text(json.dumps(manifest))


def test_the_metrics_match_the_decoded_tensors(output, source_file, tensors):
    report = qconvert.verify(output, source_file)
    decoded = qconvert.load_state_dict(output, dtype=torch.float32)
    a, b = tensors[WEIGHT].double(), decoded[WEIGHT].double()
    error = next(tensor.error for tensor in report.tensors if tensor.name == WEIGHT)
    rows = (a - b).norm(dim=1) / a.norm(dim=1)
    assert error.relative == pytest.approx(relative_error(b, a))
    assert error.snr_db == pytest.approx(10 * (a.square().sum() / (a - b).square().sum()).log10().item())
    assert error.cosine == pytest.approx(torch.cosine_similarity(a.flatten(), b.flatten(), dim=0).item())
    assert error.largest == pytest.approx((a - b).abs().max().item())
    assert (error.worst_row, error.worst_row_relative) == (rows.argmax(), pytest.approx(rows.max().item()))
    joined = [torch.cat([side[t.name].flatten() for t in report.quantized]) for side in (decoded, tensors)]
    assert report.error.relative == pytest.approx(relative_error(*joined))
    assert report.ok and report.compared


def test_without_the_original_it_checks_integrity_and_says_so(output):
    report = qconvert.verify(output)
    assert report.ok and not report.compared and report.error is None
    assert "Only integrity" in report.notes[0]


@pytest.mark.parametrize("with_manifest", [True, False])
@pytest.mark.parametrize(("part", "owner"), [(WEIGHT, WEIGHT), (f"{WEIGHT}_scale", WEIGHT), (NORM, NORM)])
def test_a_flipped_byte(part, owner, with_manifest, output, source_file):
    if not with_manifest:
        output.with_suffix(".manifest.json").unlink()
        assert qconvert.verify(output, source_file).ok
    flip_in_tensor(output, part)
    assert found(qconvert.verify(output)) == {("checksum", owner)}
    assert ("checksum", owner) in found(qconvert.verify(output, source_file))
    with pytest.raises(qconvert.IntegrityError, match=part):
        qconvert.load_state_dict(output)


def test_a_flipped_byte_anywhere_in_the_header(output):
    intact, length = output.read_bytes(), min(tensor.offset for tensor in read_header(output).tensors.values())
    for position in [*range(12), *random.Random(0).sample(range(length), 200)]:
        output.write_bytes(intact)
        flip_byte(output, position)
        assert not qconvert.verify(output).ok, position


def test_a_cut_off_file(output):
    output.write_bytes(output.read_bytes()[:-10])
    assert "cut off" in qconvert.verify(output).problems[0].message


def test_a_dropped_tensor(output, source_file):
    resave(output, lambda tensors: tensors.pop(f"{WEIGHT}_scale"))
    assert found(qconvert.verify(output, source_file)) == {("missing", WEIGHT)}
    with pytest.raises(qconvert.IntegrityError, match="missing"):
        qconvert.load_state_dict(output)


def test_an_extra_tensor(output):
    resave(output, lambda tensors: tensors.update(unexpected=torch.ones(2)))
    assert found(qconvert.verify(output)) == {("extra", "unexpected")}


def test_a_tensor_of_another_shape(output):
    resave(output, lambda tensors: tensors.update({NORM: tensors[NORM].view(8, 8)}))
    assert found(qconvert.verify(output)) == {("damaged", NORM)}


def test_an_original_with_other_tensors(output, source_file):
    resave(source_file, lambda tensors: tensors.update({"mtp.weight": tensors.pop(NORM)}))
    assert found(qconvert.verify(output, source_file)) == {("extra", NORM), ("missing", "mtp.weight")}


def test_the_wrong_original(output):
    save_file(llama_tensors(llama_config(), seed=1), "other.safetensors")
    assert {("original", WEIGHT), ("error", WEIGHT), ("kept", NORM)} <= found(
        qconvert.verify(output, "other.safetensors")
    )
    save_file(llama_tensors(llama_config(inner=128)), "narrow.safetensors")
    assert ("original", WEIGHT) in found(qconvert.verify(output, "narrow.safetensors"))


def test_an_original_that_differs_by_less_than_quantization_does(output, source_file):
    resave(source_file, lambda tensors: tensors[WEIGHT][0, 0].mul_(1.02))
    assert found(qconvert.verify(output, source_file)) == {("original", WEIGHT)}


def test_a_kept_tensor_that_differs_under_a_right_checksum(output, source_file):
    forge(output, lambda tensors: tensors[NORM][0].mul_(1.02))
    assert qconvert.verify(output).ok
    assert found(qconvert.verify(output, source_file)) == {("kept", NORM)}


@pytest.mark.parametrize(
    ("scheme", "part", "factor"),
    [("nf4", "scale_scale", 1.3), ("int4", "scale", 0.8), ("int8-row", "scale", 1.02), ("fp8", "scale", torch.nan)],
)
def test_wrong_values_under_right_checksums_whatever_the_manifest_claims(scheme, part, factor, source_file):
    output = qconvert.quantize(source_file, scheme=scheme).path
    forge(output, lambda tensors: tensors[f"{WEIGHT}_{part}"].mul_(factor))
    generous = {"relative": 9.0, "error_norm": 1e9}
    edit_manifest(output.with_suffix(".manifest.json"), lambda m: m["tensors"][WEIGHT]["error"].update(generous))
    report = qconvert.verify(output, source_file, report="page.html")
    assert found(report) == {("error", WEIGHT)}
    json.dumps(report.to_dict(), allow_nan=False)


def test_max_error_replaces_the_limit(output, source_file):
    worst = qconvert.verify(output, source_file).worst(1)[0]
    assert qconvert.verify(output, source_file, max_error=worst.error.relative * 1.0001).ok
    assert found(qconvert.verify(output, source_file, max_error=worst.error.relative * 0.9999)) == {
        ("error", worst.name)
    }


def test_a_scheme_that_is_too_coarse_warns_and_fails_verification():
    weight = torch.randn(512, 512)
    weight[0, 0] = 1000
    save_file({"a.weight": weight}, "m.safetensors")
    report = qconvert.quantize("m.safetensors", scheme="int8-global")
    assert "too coarse" in report.notes[0]
    assert found(qconvert.verify(report.path, "m.safetensors")) == {("error", "a.weight")}


@pytest.mark.parametrize("with_manifest", [True, False])
@pytest.mark.parametrize("shard", ["model-00001-of-00003.safetensors", "model-00003-of-00003.safetensors"])
def test_a_missing_shard_and_one_from_another_run(shard, with_manifest, source_folder):
    output, other = (qconvert.quantize(source_folder, name, method=name).path for name in ("search", "rtn"))
    if not with_manifest:
        (output / "qconvert.json").unlink()
        assert qconvert.verify(output, source_folder).ok
    (output / shard).unlink()
    assert [shard in problem.message for problem in qconvert.verify(output).problems] == [True]
    with pytest.raises(qconvert.IntegrityError, match=shard):
        qconvert.load_state_dict(output)
    shutil.copy(other / shard, output)
    assert "does not belong" in qconvert.verify(output).problems[0].message


def test_the_path_of_one_shard_opens_the_whole_folder(source_folder, tensors):
    shard = qconvert.quantize(source_folder).path / "model-00002-of-00003.safetensors"
    assert qconvert.load_state_dict(shard).keys() == tensors.keys()


def test_a_changed_side_file_fails_but_does_not_stop_loading(source_folder):
    output = qconvert.quantize(source_folder).path
    (output / "tokenizer.json").write_text("{}")
    assert found(qconvert.verify(output)) == {("checksum", None)}
    assert WEIGHT in qconvert.load_state_dict(output)


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda manifest: manifest["tensors"].pop(NORM), "extra"),
        (lambda manifest: manifest["tensors"].update(absent={}), "missing"),
        (lambda manifest: manifest["tensors"][WEIGHT].update(source_checksum="0" * 16), "damaged"),
        (lambda manifest: manifest["schemes"]["nf4"].update(block=[1, 32]), "damaged"),
        (lambda manifest: manifest.update(id="0" * 16), "damaged"),
        (lambda manifest: manifest.update(tensors=[]), "damaged"),
    ],
)
def test_a_manifest_that_disagrees(change, kind, output):
    edit_manifest(output.with_suffix(".manifest.json"), change)
    assert [problem.kind for problem in qconvert.verify(output).problems] == [kind]


def test_a_renamed_file_still_verifies(output, source_file):
    output.with_suffix(".manifest.json").rename("small.manifest.json")
    assert qconvert.verify(output.rename("small.safetensors"), source_file).notes == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "Upgrade qconvert"),
        ({"shards": ["../x"]}, "outside"),
        ({"side_files": {"/x": ""}}, "outside"),
    ],
)
def test_a_manifest_that_is_refused(change, message, source_folder):
    output = qconvert.quantize(source_folder).path
    edit_manifest(output / "qconvert.json", lambda manifest: manifest.update(change))
    for function in (qconvert.verify, qconvert.load_state_dict):
        with pytest.raises(qconvert.QConvertError, match=message):
            function(output)


def test_wrong_usage(output, source_file):
    for arguments, options, message in [
        ((source_file, output), {}, "not quantized by qconvert"),
        ((output, output), {}, "itself quantized"),
        ((output,), {"max_error": 0.1}, "needs the original"),
        ((output, source_file), {"max_error": float("nan")}, "0 or more"),
        ((output, source_file), {"max_kl": 0.1}, "needs --text"),
        ((output, source_file), {"report": source_file}, "ends in .html"),
    ]:
        with pytest.raises(qconvert.QConvertError, match=message):
            qconvert.verify(*arguments, **options)


def test_one_wiped_row_under_right_checksums(output, source_file):
    forge(output, lambda tensors: tensors[f"{WEIGHT}_scale_scale"][5].zero_())
    report = qconvert.verify(output, source_file)
    assert report.worst(1)[0].error.relative < report.worst(1)[0].limit
    assert [problem.message.split(" of ")[0] for problem in report.problems] == ["Row 5"]


def test_a_stray_weights_file_that_a_loader_might_prefer(source_folder, source_file):
    output = qconvert.quantize(source_folder).path
    shutil.copy(source_file, output / "adapter_model.safetensors")
    assert qconvert.verify(output).ok
    shutil.copy(source_file, output / "model.safetensors")
    assert found(qconvert.verify(output)) == {("extra", None)}
