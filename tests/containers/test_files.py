import json
import math
import random

import pytest

from qconvert.containers import files
from qconvert.containers.files import joining_small_writes, json_bytes


def test_adjacent_small_writes_are_joined():
    writes, reused, large = [], bytearray(2), bytes(2**20)
    with joining_small_writes(lambda position, data: writes.append((position, bytes(data)))) as sink:
        for position, data in ((2, b"cd"), (10, b"xy"), (0, b"ab"), (4, b"ef")):
            reused[:] = data
            sink(position, memoryview(reused))
        sink(4, memoryview(b""))
        sink(12, memoryview(large))
    assert writes == [(12, large), (0, b"abcdef"), (10, b"xy")]


def test_only_so_many_bytes_are_held_back(monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", 100)
    data, written = random.randbytes(1000), {}
    with joining_small_writes(lambda position, piece: written.update(enumerate(piece, position))) as sink:
        for count, position in enumerate(random.sample(range(0, 1000, 10), 100), 1):
            sink(position, memoryview(data)[position : position + 10])
            assert 10 * count - len(written) <= 100
    assert written == dict(enumerate(data))


@pytest.mark.parametrize(
    "value", [[], {}, [[1e-5, 1e22], {"a": None}], 2**70, "é\x7f\n", "\udc80", math.nan, -math.inf]
)
def test_json_is_indented_as_by_the_standard_library(value):
    assert json_bytes({"key": value}).decode() == json.dumps({"key": value}, indent=2) + "\n"
