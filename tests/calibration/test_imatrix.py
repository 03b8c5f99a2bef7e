import struct

import numpy as np
import pytest

from qconvert.calibration.imatrix import read_imatrix
from qconvert.containers.gguf import GgufSpec, build_gguf_header
from qconvert.errors import QConvertError


def write_gguf(file, arrays, dtype="F32"):
    arrays = {name: np.array(array, "<f4") for name, array in arrays.items()}
    specs = [GgufSpec(name, dtype, array.shape) for name, array in arrays.items()]
    header, _, _ = build_gguf_header(file, specs, {"general.type": "imatrix"})
    file.write_bytes(header + b"".join(array.tobytes().ljust(32, b"\0") for array in arrays.values()))
    return file


def write_dat(file, *entries):
    packed = [struct.pack(f"<i{len(n)}sii{len(v)}f", len(n), n, calls, len(v), *v) for n, calls, v in entries]
    file.write_bytes(struct.pack("<i", len(entries)) + b"".join(packed))
    return file


@pytest.fixture
def file(tmp_path):
    return tmp_path / "imatrix.dat"  # llama-imatrix writes either format under any name


def test_sums_become_means_and_an_unused_expert_gets_ones(file):
    imatrix = read_imatrix(write_gguf(file, {"w.in_sum2": [[2, 0], [0, 0], [12, 4]], "w.counts": [[2], [0], [4]]}))
    assert imatrix.values["w"].dtype == np.float32
    assert imatrix.values["w"].tolist() == imatrix.for_weight("w", (3, 7, 2)).tolist() == [[1, 0], [1, 1], [3, 1]]
    assert imatrix.for_weight("absent", (7, 2)) is None


def test_the_experts_of_a_dat_file_are_split_by_the_weights_shape(file):
    imatrix = read_imatrix(write_dat(file, (b"w", 2, [2, 4, 6, 8]), (b"means", 0, [5])))
    assert imatrix.for_weight("w", (2, 7, 2)).tolist() == [[1, 2], [3, 4]]
    assert imatrix.for_weight("means", (7, 1)).tolist() == [[5]]
    with pytest.raises(QConvertError, match="4 values for w, whose shape is"):
        imatrix.for_weight("w", (7, 2))


def test_the_checksum_follows_the_content(file):
    checksums = [read_imatrix(write_dat(file, (b"w", 1, [value]))).checksum for value in (1, 2, 1)]
    assert checksums[0] == checksums[2] != checksums[1]


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -1])
def test_a_bad_value_is_refused_by_name(file, bad):
    writers = (
        lambda: write_dat(file, (b"w", 1, [1, bad])),
        lambda: write_gguf(file, {"w.in_sum2": [[1, bad]], "w.counts": [[1]]}),
        lambda: write_gguf(file, {"w.in_sum2": [[1, 1]], "w.counts": [[bad]]}),
    )
    for write in writers:
        with pytest.raises(QConvertError, match="NaN value for w"):
            read_imatrix(write())


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: None, "does not exist"),
        (lambda file: file.write_text("<html></html>"), "HTML page"),
        (lambda file: file.write_text("Some calibration text."), "not an importance matrix"),
        (lambda file: write_gguf(file, {"token_embd.weight": [[1]]}), "not an importance matrix"),
        (lambda file: write_gguf(file, {"w.in_sum2": [[1]]}), "counts for w do not match"),
        (lambda file: write_gguf(file, {"w.in_sum2": [1, 1, 1], "w.counts": [1, 1]}), "counts for w do not match"),
        (lambda file: write_gguf(file, {"w.in_sum2": [1], "w.counts": [1]}, "I32"), "must be F32"),
        (lambda file: write_dat(file, (b"w", 1, [1]), (b"w", 1, [1])), "two entries for w"),
        (lambda file: file.write_bytes(struct.pack("<iicii", 1, 1, b"w", 1, 2**31 - 1)), "cut off"),
    ],
)
def test_other_files_are_refused(file, write, message):
    write(file)
    with pytest.raises(QConvertError, match=message):
        read_imatrix(file)


def test_a_dat_file_that_is_cut_off_anywhere_is_refused(file):
    data = write_dat(file, (b"w", 1, [1, 2]), (b"v", 1, [3])).read_bytes()
    for size in range(len(data)):
        file.write_bytes(data[:size])
        with pytest.raises(QConvertError):
            read_imatrix(file)
