"""The Numba quantization kernels against the torch reference."""

import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from qconvert.kernels.quantize import kernels_for, numba_ops, reference
from qconvert.kernels.quantize.blocks import to_blocks
from qconvert.methods.rounding import round_to_nearest, round_with_search
from qconvert.schemes.gguf import GGUF_TYPES
from qconvert.schemes.grids import levels
from qconvert.schemes.presets import parse_scheme
from tests.support.checkpoints import relative_error
from tests.support.optional import require

require("numba")

from qconvert.kernels import numba_launch  # noqa: E402
from qconvert.kernels.quantize import numba_kernels  # noqa: E402

SCHEMES = [
    "nf4", "fp4", "int4:96", "int8-row", "int8-global", "int2", "int3-sym", "int5:row", "int7:5x48", "dynamic8", "fp8",
    "fp8-block", "mxfp4", "mxfp8", "nvfp4", "fp6-e3m2", "fp5-e2m3", *GGUF_TYPES,
]  # fmt: skip
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture(autouse=True)
def _loops_for_every_size(monkeypatch):
    monkeypatch.setattr(numba_ops, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(numba_ops, "MIN_WIDTH", 0)


@pytest.fixture
def set_threads(monkeypatch):
    monkeypatch.setattr(numba_launch, "_MIN_TASK_WEIGHTS", 1)
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def scheme_of(name):
    return GGUF_TYPES.get(name) or parse_scheme(name)


def edge_case_matrix(rows, columns, dtype):
    weight = torch.randn(rows, columns) * torch.logspace(-6, 1, rows)[:, None]
    weight[1], weight[2, :70], weight[3], weight[4, 5] = 0, 0, weight[3].abs(), -0.0
    return weight.to(dtype)


def stored_bytes(weight):
    if isinstance(weight, torch.Tensor):
        return weight.view(torch.uint8)
    parts = (weight.codes, weight.scale, weight.zero, weight.offset)
    return torch.cat([stored_bytes(part).flatten() for part in parts if part is not None])


def test_the_cpu_uses_numba_only_if_it_is_installed(monkeypatch):
    assert kernels_for(torch.device("cpu")) is numba_ops
    monkeypatch.setitem(sys.modules, "numba", None)
    assert kernels_for(torch.device("cpu")) is reference


@pytest.mark.parametrize("name", SCHEMES)
def test_rtn_and_dequantize_match_the_reference_exactly(name):
    weight = edge_case_matrix(13, 256, DTYPES[SCHEMES.index(name) % 3])
    ours, expected = (round_to_nearest(weight, scheme_of(name), kernels) for kernels in (numba_ops, reference))
    assert torch.equal(stored_bytes(ours), stored_bytes(expected))
    for dtype in DTYPES:
        assert torch.equal(stored_bytes(ours.decode(numba_ops, dtype)), stored_bytes(ours.decode(reference, dtype)))


@pytest.mark.parametrize("name", ["nf4", "fp4", "dynamic8", "fp8", "fp8-e5m2", "fp3-e2m0", "int4-sym"])
def test_rounding_is_exact_on_both_sides_of_every_threshold(name):
    scheme = parse_scheme(f"{name}:tensor")
    points = torch.tensor(levels(scheme.grid))
    mids = (points[1:] + points[:-1]) / 2
    values = torch.cat([mids, mids.nextafter(mids + 1e9), mids.nextafter(mids - 1e9), points, points * 3])
    arguments = values.repeat(1, 16), scheme, torch.ones(1, 1), None
    assert torch.equal(numba_ops.encode(*arguments), reference.encode(*arguments))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_decoding_saturates_and_keeps_nan(dtype):
    codes = torch.arange(256, dtype=torch.uint8).repeat(3, 1)
    arguments = codes, 256, parse_scheme("fp8"), torch.tensor([[3e38], [torch.nan], [1e-42]]), None, dtype
    ours, expected = (kernels.dequantize(*arguments) for kernels in (numba_ops, reference))
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_read_exactly(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, 16)
    errors = numba_ops.row_error_stats(values, values.float())[:, 3]
    assert torch.equal(errors == 0, values.isfinite().all(dim=1)) and errors[errors != 0].isnan().all()


@pytest.mark.parametrize("name", SCHEMES)
def test_scale_search_is_as_accurate_as_the_reference(name):
    weight = torch.randn(9, 512).to(DTYPES[SCHEMES.index(name) % 3])
    weight[1], weight[2] = 0, weight[2] * 1e-4
    importance = torch.rand(weight.shape) + 0.1 if SCHEMES.index(name) % 2 else torch.ones(())
    given = importance if importance.dim() else None
    ours, expected = (
        round_with_search(weight, scheme_of(name), kernels, importance=given).decode(reference)
        for kernels in (numba_ops, reference)
    )
    errors = [relative_error(each * importance.sqrt(), weight * importance.sqrt()) for each in (ours, expected)]
    assert errors[0] == pytest.approx(errors[1], rel=5e-3)
    assert torch.isclose(ours, expected, rtol=1e-3, atol=0).float().mean() > 0.7


def test_a_long_block_is_summed_accurately():
    weight, scheme = torch.randn(256, 1024), parse_scheme("int8-global")
    ours, expected = (round_with_search(weight, scheme, kernels).scale for kernels in (numba_ops, reference))
    torch.testing.assert_close(ours, expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", ["nf4", "int3", "Q4_K", "Q6_K"])
def test_threads_and_chunks_do_not_change_the_bytes(name, set_threads):
    weight = edge_case_matrix(131, 256, torch.bfloat16)

    def converted(matrix):
        decoded = round_with_search(matrix, scheme_of(name), numba_ops).decode(numba_ops)
        return torch.cat([decoded, numba_ops.row_error_stats(matrix, decoded)], dim=1)

    set_threads(1)
    expected, energies = converted(weight), numba_ops.column_energies(weight, torch.ones(1, 256), 16.0)
    set_threads(3)
    assert torch.equal(converted(weight), expected)
    assert torch.equal(numba_ops.column_energies(weight, torch.ones(1, 256), 16.0), energies)
    with ThreadPoolExecutor(3) as callers:
        assert torch.equal(torch.cat(list(callers.map(converted, weight.split([1, 69, 61])))), expected)


@pytest.mark.parametrize("bits", range(2, 9))
def test_packing(bits, set_threads):
    set_threads(3)
    codes = torch.randint(2**bits, (19, 48), dtype=torch.uint8)
    packed = numba_ops.pack(codes, bits)
    assert torch.equal(packed, reference.pack(codes, bits))
    assert torch.equal(numba_ops.unpack(packed, 48, bits), codes)


@pytest.mark.parametrize("block", ["64", "row", "tensor", "5x7"])
def test_ranges(block):
    blocks = to_blocks(edge_case_matrix(13, 1104, torch.bfloat16), parse_scheme(f"int4:{block}"))
    assert all(map(torch.equal, numba_ops.ranges(blocks), reference.ranges(blocks)))


@pytest.mark.parametrize("size", [1e-25, 1.0, 1e25])
def test_row_and_column_statistics(size):
    weight = edge_case_matrix(2 * 71, 208, torch.bfloat16) * size
    decoded, factors = weight.float() * 1.01 + size * 1e-5, torch.rand(2, 208) + 0.1
    ours, expected = (kernels.row_error_stats(weight, decoded) for kernels in (numba_ops, reference))
    torch.testing.assert_close(ours, expected, rtol=1e-12, atol=0)
    ours, expected = (kernels.column_energies(weight, factors, 4.0) for kernels in (numba_ops, reference))
    torch.testing.assert_close(ours, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", ["nf4", "int4", "int3-sym"])
def test_gptq_block(name):
    scheme, original = parse_scheme(name), torch.randn(128, 48)
    scale = (torch.rand(128, 48) + 2) / scheme.grid.max_value
    offset = torch.full_like(scale, 7.0) if scheme.zero else None
    arguments = original, original + 0.01, (torch.randn(128, 128) / 20).triu(), scale, offset, scheme.grid
    (codes, errors), (expected_codes, expected_errors) = (k.gptq_block(*arguments) for k in (numba_ops, reference))
    assert torch.equal(codes, expected_codes) and torch.equal(errors, expected_errors)


def test_a_tensor_of_the_wrong_size_or_type_never_reaches_a_loop():
    with pytest.raises(ValueError, match="expected 64 elements"):
        numba_ops.row_error_stats(torch.ones(2, 32), torch.ones(2, 16))
    with pytest.raises(TypeError, match="argument 0 of pack"):
        numba_ops.pack(torch.ones(2, 32, dtype=torch.int64), 4)


def test_a_loop_compiles_to_vector_instructions_even_if_no_cache_is_writable(monkeypatch):
    def refuse(_):
        raise PermissionError

    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", refuse)
    loop, low, high = numba_launch.Loop(numba_kernels.ranges._function), torch.empty(1), torch.empty(1)
    loop(1, 16, torch.arange(-3.0, 13), 23, 16, low, high)
    assert (low, high) == (-3, 12)
    assert platform.machine() != "x86_64" or "maxps" in loop._compiled._library.get_asm_str()


def test_narrow_matrices_and_loading_do_not_import_numba():
    script = """if True:
        import sys, torch
        from qconvert.kernels.quantize import numba_ops
        from qconvert.methods.rounding import round_with_search
        from qconvert.schemes.gguf import GGUF_TYPES
        for scheme in GGUF_TYPES.values():
            weight = torch.randn(8, 256)
            numba_ops.row_error_stats(weight, round_with_search(weight, scheme, numba_ops).decode(numba_ops))
        numba_ops.unpack(numba_ops.pack(torch.zeros(512, 512, dtype=torch.uint8), 4), 512, 4)
        assert "numba" not in sys.modules
    """
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    )
