import contextlib
import os
import pickle
import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from qconvert.containers.files import read_bytes
from qconvert.containers.gguf import GgufSpec, build_gguf_header, is_gguf, read_gguf, typed
from qconvert.errors import QConvertError

SPECS = [GgufSpec("aaaa", "Q4_K", (3, 256)), GgufSpec("bbbb", "F32", (5,)), GgufSpec("cccc", "IQ2_XXS", (2, 1, 256))]
METADATA = {"general.architecture": "llama", "key1": 7, "key2": ["x", "yz"], "key3": [0.5, 1.0], "key4": True}


def write(file, specs=SPECS, metadata=METADATA):
    header, tensors, size = build_gguf_header(file, specs, metadata)
    file.write_bytes(header + random.Random(0).randbytes(size - len(header)))
    return tensors


def write_shards(folder):
    files = [folder / f"m-{index + 1:05}-of-00003.gguf" for index in range(3)]
    for index, (file, spec) in enumerate(zip(files, SPECS, strict=True)):
        split = {"split.no": typed(index, "u16"), "split.count": typed(3, "u16"), "split.tensors.count": 3}
        write(file, [spec], split | ({} if index else METADATA))
    return files


@pytest.fixture
def file(tmp_path):
    return tmp_path / "m.gguf"


@pytest.mark.parametrize("alignment", [{}, {"general.alignment": 256}])
def test_the_gguf_package_reads_the_same_tensors(file, alignment):
    specs = [*SPECS, GgufSpec("long." * 25, "BF16", (2, 3, 1, 2, 2))]
    tensors = write(file, specs, METADATA | alignment)
    theirs = gguf.GGUFReader(file).tensors
    assert [GgufSpec(t.name, t.tensor_type.name, tuple(t.shape[::-1])) for t in theirs] == specs
    assert [t.data.tobytes() for t in theirs] == [read_bytes(tensor) for tensor in tensors.values()]
    assert read_gguf(file).tensors == tensors
    assert file.stat().st_size % alignment.get("general.alignment", 32) == 0


def test_python_values_get_their_documented_types(file):
    cases = [
        (1, "UINT32"), (2**32, "UINT64"), (-1, "INT32"), (-(2**40), "INT64"), (0.5, "FLOAT32"), (False, "BOOL"),
        ("é", "STRING"), ("", "STRING"), ([1, 2], "INT32"), ([0, 0.5], "FLOAT32"), (["a", ""], "STRING"),
        ([True], "BOOL"), (typed(3, "u16"), "UINT16"), (typed([3], "u32"), "UINT32"), (typed(0.1, "f64"), "FLOAT64"),
    ]  # fmt: skip
    metadata = {f"key{index}": value for index, (value, _) in enumerate(cases)}
    write(file, [], metadata)
    fields = gguf.GGUFReader(file).fields
    assert [(fields[key].contents(), fields[key].types[-1].name) for key in metadata] == cases
    assert read_gguf(file).metadata == metadata


def test_a_header_from_the_gguf_package_is_written_back_byte_for_byte(file):
    writer = gguf.GGUFWriter(file, "llama")
    for type in gguf.GGUFValueType:
        if type.name != "ARRAY":
            value = b"\xff\xe2\x96 not UTF-8" if type.name == "STRING" else 1
            writer.add_key_value(type.name, value, type)
            writer.add_key_value(f"{type.name}.array", [value] * 2, gguf.GGUFValueType.ARRAY, type)
    writer.add_tensor("weight", np.ones((3, 5), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    read = pickle.loads(pickle.dumps(read_gguf(file)))
    header, tensors, size = build_gguf_header(file, read.tensors.values(), read.metadata)
    assert (header, tensors, size) == (file.read_bytes()[:-32], read.tensors, file.stat().st_size)


def test_an_empty_array_keeps_its_type(file):
    write(file, [], {"empty": typed([], "f32")})
    assert struct.pack("<IIQ", 9, 6, 0) in build_gguf_header(file, [], read_gguf(file).metadata)[0]


@pytest.mark.parametrize("value", [None, {}, [1, "a"], [[1]], 2**64, 1e60, "\ud800", typed(256, "u8")], ids=ascii)
def test_a_value_that_gguf_cannot_store_is_refused_by_its_key(file, value):
    with pytest.raises(QConvertError, match="the value of my_key cannot be stored"):
        build_gguf_header(file, [], {"my_key": value})


def test_rows_must_be_whole_blocks(file):
    with pytest.raises(QConvertError, match="not a multiple of 256"):
        build_gguf_header(file, [GgufSpec("a", "Q4_K", (2, 128))], {})


def test_gguf_is_recognized_by_content_or_by_name(tmp_path):
    write(tmp_path / "blob")
    (tmp_path / "failed.gguf").write_text("<html>")
    (tmp_path / "other").write_text("text")
    found = [is_gguf(tmp_path / name) for name in ("blob", "failed.gguf", "other", "absent.gguf", ".")]
    assert found == [True, True, False, False, False]


def test_any_shard_opens_the_whole_model(tmp_path):
    files = write_shards(tmp_path)
    for file in files:
        read = read_gguf(file)
        assert read.metadata == METADATA
        assert [tensor.file for tensor in read.tensors.values()] == list(read.stamps) == files


def test_missing_renamed_and_foreign_shards_are_refused(tmp_path):
    first, second, third = write_shards(tmp_path)
    renamed = third.rename(tmp_path / "renamed.gguf")
    with pytest.raises(QConvertError, match=f"{third.name} is missing"):
        read_gguf(first)
    with pytest.raises(QConvertError, match="is one of 3 shards"):
        read_gguf(renamed)
    third.write_bytes(second.read_bytes())
    with pytest.raises(QConvertError, match="is not part 3 of 3"):
        read_gguf(first)
    for specs, message in (SPECS[:1], "repeats aaaa"), ([], "the number of tensors"):
        write(third, specs, {"split.no": 2, "split.count": 3})
        with pytest.raises(QConvertError, match=message):
            read_gguf(first)


def u32(value):
    return struct.pack("<I", value)


def u64(value):
    return struct.pack("<Q", value)


@pytest.mark.parametrize(
    ("anchor", "distance", "patch", "message"),
    [
        (b"GGUF", 0, b"<htm", "an HTML page"),
        (b"GGUF", 0, b"ggjt", "not a GGUF file"),
        (b"GGUF", 4, u32(1), "version 1"),
        (b"GGUF", 4, u32(3)[::-1], "big-endian"),
        (b"GGUF", 8, u64(2**63), "tensors or keys, which is the limit"),
        (b"GGUF", 16, u64(2**63), "tensors or keys, which is the limit"),
        (b"GGUF", 24, u64(2**63), "a name has more than"),
        (b"key1", 0, b"key2", "key2 occurs twice"),
        (b"key1", 0, b"\x1b[2J", "not printable"),
        (b"key1", 4, u32(13), "unknown value type 13"),
        (b"key2", 8, u32(9), "array of arrays"),
        (b"key2", 12, u64(2**40), "values, which is the limit"),
        (b"key2", 12, u64(10**6), "cut off inside its header"),
        (b"key2", 20, u64(2**40), "bytes, which is the limit"),
        (b"bbbb", 0, b"aaaa", "aaaa occurs twice"),
        (b"bbbb", 4, u32(2**31), "dimensions, which is the limit"),
        (b"bbbb", 8, u64(2**62), "impossible shape"),
        (b"bbbb", 16, u32(4), "unknown type 4"),
        (b"bbbb", 20, u64(32), "bbbb overlaps aaaa"),
        (b"bbbb", 20, u64(449), "not aligned"),
        (b"bbbb", 20, u64(2**50), "is cut off: it has"),
        (b"aaaa", 8, u64(100), "not a multiple of 256"),
    ],
)
def test_a_damaged_header_is_refused(file, anchor, distance, patch, message):
    write(file)
    with file.open("r+b") as stream:
        stream.seek(stream.read().index(anchor) + distance)
        stream.write(patch)
    with pytest.raises(QConvertError, match=message):
        read_gguf(file)


def test_a_file_that_is_cut_off_anywhere_is_refused(file):
    last = write(file)["cccc"]
    for size in [last.offset + last.nbytes - 1, *range(400, -1, -1)]:
        os.truncate(file, size)
        with pytest.raises(QConvertError, match=r"cut off|empty|not a GGUF file"):
            read_gguf(file)


def fuzz(file, seed, rounds):
    """Each mutated file must be refused, or have tensors that lie inside it and a header that can be written back."""
    rng, extremes = random.Random(seed), [0, 1, 2, 8, 9, 255, 2**16, 4 * 10**6, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
    metadata = METADATA | {"general.alignment": 32, "split.count": typed(0, "u16")}
    start = write(file, metadata=metadata)["aaaa"].offset
    original, accepted = file.read_bytes(), 0
    for _ in range(rounds):
        data = bytearray(original)
        for _ in range(rng.randint(1, 3)):
            patch = rng.choice([rng.randbytes(1), u64(rng.choice(extremes)), u32(rng.randrange(45))])
            position = rng.randrange(start)
            data[position : position + (len(patch) if rng.random() < 0.9 else rng.randrange(9))] = patch
        file.write_bytes(data)
        read = None
        with contextlib.suppress(QConvertError):
            read = read_gguf(file)
        if read:
            accepted += 1
            assert all(len(read_bytes(tensor)) == tensor.nbytes for tensor in read.tensors.values())
            build_gguf_header(file, read.tensors.values(), read.metadata)
    return accepted


def test_mutated_headers_neither_crash_nor_allocate_much(file):
    fuzz(file, seed=0, rounds=50)  # allocates the buffer for reading tensors
    tracemalloc.start()
    try:
        assert 0 < fuzz(file, seed=1, rounds=400) < 400
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
