"""The golden files, checked against formats/SPEC.md by a decoder that shares no code with the package."""

import json
import math
import shutil
from pathlib import Path

import gguf
import jsonschema
import numpy as np
import pytest

from tests.support.numpy_decoder import checksum, decode, metadata_checksum, read_weights

FORMATS = Path(__file__).parents[2] / "formats"
CASES = sorted(path for path in FORMATS.glob("v*/*") if path.is_dir())
SCHEMA = json.loads((FORMATS / "manifest.schema.json").read_text(encoding="utf-8"))
VALIDATOR = jsonschema.Draft202012Validator(SCHEMA)


def case_id(case):
    return f"{case.parent.name}-{case.name}"


@pytest.fixture(params=CASES, ids=case_id)
def case(request):
    return request.param


TO_DAMAGE = [case for case in CASES if case.parent.name not in ("v3", "v4") or case.name == "mlx"]
"""One case covers the safetensors files of versions 3 and 4, because these tests decode each case many times."""
DAMAGED = pytest.mark.parametrize("case", TO_DAMAGE, ids=case_id, indirect=True)


@pytest.fixture
def manifest(case):
    [file] = [*case.glob("converted/qconvert.json"), *case.glob("*.manifest.json")]
    return json.loads(file.read_text(encoding="utf-8"))


@pytest.fixture
def copy(case, tmp_path):
    """A converted checkpoint that a test may damage."""
    return checkpoint(shutil.copytree(case, tmp_path / "case"), "converted")


def checkpoint(case, name):
    return next(path for path in case.glob(f"{name}*") if path.suffix != ".json")


def weights_files(path):
    return sorted(path.glob("*.safetensors")) if path.is_dir() else [path]


def read_tensors(path):
    return {name: tensor for file in weights_files(path) for name, tensor in read_weights(file)[0].items()}


def read_header(file):
    """The header, and the position at which the tensors' bytes start."""
    content = file.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:start]), start


def quantized(description):
    return next(record for record in description["tensors"].values() if record["scheme"] is not None)


def scheme(description):
    return description["schemes"][quantized(description)["scheme"]]


def as_matrix(tensor, view):
    tensor = tensor.astype(np.float64)
    if view == "transposed":
        tensor = tensor.swapaxes(-1, -2)
    return tensor.reshape(len(tensor), -1) if view == "rows-first" else tensor.reshape(-1, tensor.shape[-1])


def ratio(error_norm, source):
    return error_norm / source if source else float(error_norm > 0)


def assert_refused_with_flip(path, file, position, match=None):
    content = file.read_bytes()
    file.write_bytes(content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :])
    with pytest.raises(ValueError, match=match):
        decode(path)
    file.write_bytes(content)


def test_there_are_golden_files():
    assert CASES


def test_decoder_gives_the_golden_tensors(case, manifest):
    decoded = decode(checkpoint(case, "converted"))
    golden = read_tensors(case / "decoded.safetensors")
    assert decoded.keys() == golden.keys() == manifest["tensors"].keys()
    for name, record in manifest["tensors"].items():
        actual, expected = decoded[name], golden[name].array()
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
        if record.get("rank") or record.get("hadamard") or record.get("placement", {}).get("values") == "negative-exp":
            # A matmul may sum in any order, and a logarithm may differ in its last bit.
            tolerance = 4 * np.finfo(np.float32).eps * np.abs(expected).max()
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=name)


def test_each_case_has_the_version_of_its_folder(case, manifest):
    assert f"v{manifest['format_version']}" == case.parent.name


def test_version_3_cases_use_every_key_of_a_placement():
    manifests = [json.loads(file.read_text()) for file in FORMATS.glob("v3/*/*.manifest.json")]
    manifests += [json.loads(file.read_text()) for file in FORMATS.glob("v3/*/converted/qconvert.json")]
    placements = [r["placement"] for m in manifests for r in m["tensors"].values() if "placement" in r]
    pieces = [piece for placement in placements for piece in placement["pieces"]]
    for kind, found in (("placement", placements), ("piece", pieces)):
        assert set().union(*found) == SCHEMA["$defs"][kind]["properties"].keys()


def test_manifest_fits_the_schema(manifest):
    VALIDATOR.check_schema(SCHEMA)
    VALIDATOR.validate(manifest)


# Edits that are invalid in both a manifest and a header, each with the decoder's error message.
INVALID_HEADERS = {
    "higher version": (lambda d: d.update(format_version=5), "format version"),
    "unknown layout": (lambda d: d.update(layout="other"), "unknown layout"),
    "short id": (lambda d: d.update(id="abc"), "conversion id"),
    "absolute shard": (lambda d: d.update(shards=["/model.safetensors"]), "shards"),
    "shard outside the folder": (lambda d: d.update(shards=["../model.safetensors"]), "shards"),
    "unknown record key": (lambda d: quantized(d).update(extra=1), "unknown keys"),
    "unknown scheme key": (lambda d: scheme(d).update(extra=1), "unknown keys"),
    "unknown grid key": (lambda d: scheme(d)["grid"].update(extra=1), "unknown keys"),
    "unknown view": (lambda d: quantized(d).update(view="other"), "unknown view"),
    "no parts": (lambda d: quantized(d).update(parts={}), "part of one record"),
}
INVALID_MANIFESTS = {
    **{name: edit for name, (edit, _) in INVALID_HEADERS.items()},
    "folds": lambda m: m.update(folds={}),
    "no error": lambda m: quantized(m).pop("error"),
    "negative norm": lambda m: quantized(m)["error"].update(error_norm=-1),
    "empty block": lambda m: scheme(m).update(block=[1, 0]),
}


@DAMAGED
@pytest.mark.parametrize("fault", INVALID_MANIFESTS)
def test_invalid_manifest_fails_the_schema(manifest, fault):
    INVALID_MANIFESTS[fault](manifest)
    assert not VALIDATOR.is_valid(manifest)


def test_manifest_repeats_the_headers(case, manifest):
    records, schemes = {}, {}
    for file in weights_files(checkpoint(case, "converted")):
        description = json.loads(read_weights(file)[1]["qconvert"])
        for key in ("format_version", "layout", "id", "shards"):
            assert description[key] == manifest[key]
        records |= description["tensors"]
        schemes |= description["schemes"]
    for record in manifest["tensors"].values():
        for key in ("error", "output_error", "fallback"):
            record.pop(key, None)
    assert (records, schemes) == (manifest["tensors"], manifest["schemes"])


def test_manifest_describes_the_source(case, manifest):
    source = read_tensors(checkpoint(case, "source"))
    for name in manifest.get("dropped", []):
        del source[name]
    assert {name: (t.dtype, list(t.shape), checksum(t.data)) for name, t in source.items()} == {
        name: (r["dtype"], r["shape"], r["source_checksum"]) for name, r in manifest["tensors"].items()
    }


def test_manifest_describes_the_side_files(case, manifest):
    folder = case / "converted"
    files = {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}
    others = files - {"qconvert.json", manifest.get("adapter"), *manifest["shards"]}
    assert manifest["side_files"] == {name: checksum((folder / name).read_bytes()) for name in others}


def test_manifest_error_metrics(case, manifest):
    source = read_tensors(checkpoint(case, "source"))
    decoded = decode(checkpoint(case, "converted"))
    for name, record in manifest["tensors"].items():
        if record["scheme"] is None:
            continue
        a, b = (as_matrix(tensor, record["view"]) for tensor in (source[name].array(), decoded[name]))
        source_norm, decoded_norm, error_norm = (np.linalg.norm(matrix) for matrix in (a, b, a - b))
        rows = list(map(ratio, np.linalg.norm(a - b, axis=1), np.linalg.norm(a, axis=1)))
        expected = {
            "source_norm": source_norm,
            "decoded_norm": decoded_norm,
            "error_norm": error_norm,
            "relative": ratio(error_norm, source_norm),
            "snr_db": -20 * math.log10(ratio(error_norm, source_norm)) if error_norm else None,
            "cosine": (a * b).sum() / (source_norm * decoded_norm)
            if source_norm and decoded_norm
            else float(not error_norm),
            "largest": np.abs(a - b).max(),
            "worst_row_relative": max(rows),
        }
        error = record["error"]
        # Rows may tie, so any of the worst will do.
        assert rows[error.pop("worst_row")] == pytest.approx(max(rows), rel=1e-5), name
        assert error == {key: value and pytest.approx(value, rel=1e-5) for key, value in expected.items()}, name


@DAMAGED
def test_flipped_byte_in_any_part_is_refused(copy):
    for file in weights_files(copy):
        header, start = read_header(file)
        del header["__metadata__"]
        for entry in header.values():
            begin, end = entry["data_offsets"]
            if begin < end:
                assert_refused_with_flip(copy, file, start + (begin + end) // 2, "wrong checksum of")
    decode(copy)


def test_flipped_byte_in_the_description_is_refused(copy):
    for file in weights_files(copy):
        # Decoding ignores this key, so only the checksum can notice.
        position = file.read_bytes().index(b"source_checksum")
        assert_refused_with_flip(copy, file, position, "wrong metadata checksum")


@DAMAGED
def test_flipped_byte_across_the_header_is_refused(copy):
    for file in weights_files(copy):
        _, start = read_header(file)
        for position in range(0, start, start // 50):
            assert_refused_with_flip(copy, file, position)


@pytest.mark.parametrize("case", [FORMATS / "v3" / "gguf-llama"], ids=case_id, indirect=True)
def test_flipped_byte_in_a_gguf_tensor_or_setting_is_refused(copy):
    positions = [tensor.data_offset for tensor in gguf.GGUFReader(copy).tensors]
    for position in (*positions, copy.read_bytes().index(b"<think>")):
        assert_refused_with_flip(copy, copy, position, "wrong checksum of")


@DAMAGED
@pytest.mark.parametrize("fault", INVALID_HEADERS)
def test_invalid_description_with_a_valid_checksum_is_refused(copy, fault):
    edit, message = INVALID_HEADERS[fault]
    file = weights_files(copy)[0]
    header, start = read_header(file)
    metadata = header["__metadata__"]
    description = json.loads(metadata["qconvert"])
    edit(description)
    metadata["qconvert"] = json.dumps(description)
    metadata["qconvert.checksum"] = metadata_checksum(metadata)
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + file.read_bytes()[start:])
    with pytest.raises(ValueError, match=message):
        decode(copy)
