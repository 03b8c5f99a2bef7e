"""Seeded properties of packing and of round trips."""

import random

import pytest
import torch

from checkpoints import relative_error
from qconvert.engine.measure import measure
from qconvert.kernels import reference
from qconvert.layouts import LAYOUTS
from qconvert.passes.pipeline import quantize_matrix
from qconvert.schemes.grids import levels
from qconvert.schemes.presets import PRESETS, parse_scheme
from qconvert.schemes.scheme import Form, Scheme
from qconvert.weight import TORCH_DTYPES

NAMES = [*PRESETS, "fp3-e1m1", "fp3-e2m0", "fp4-e3m1", "fp6-e3m2", "fp6-e2m3", "fp7-e5m1", "fp7-e2m5"]


@pytest.mark.parametrize("bits", range(2, 9))
def test_a_packed_row_is_one_little_endian_number(bits):
    for columns in random.Random(bits).sample(range(1, 100), 12):
        codes = torch.randint(2**bits, (3, columns), dtype=torch.uint8)
        packed = reference.pack(codes, bits)
        for row, data in zip(codes.tolist(), packed.tolist(), strict=True):
            number = sum(code << (bits * place) for place, code in enumerate(row))
            assert bytes(data) == number.to_bytes(-(-columns * bits // 8), "little")
        assert torch.equal(reference.unpack(packed, columns, bits), codes)


@pytest.mark.parametrize("name", NAMES)
def test_rounding_finds_the_nearest_number(name):
    grid = parse_scheme(name).grid
    values = torch.randn(3000) * torch.logspace(-8, 0.3, 3000) * grid.top
    chosen = reference.value_of(reference.nearest(values, grid), grid).double()
    least = (values.double()[:, None] - torch.tensor(levels(grid), dtype=torch.float64)).abs().amin(dim=1)
    torch.testing.assert_close((values.double() - chosen).abs(), least, rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", NAMES)
def test_a_scheme_survives_json(name):
    assert Scheme.from_json(parse_scheme(name).to_json()) == parse_scheme(name)


DISTRIBUTIONS = [
    torch.randn,
    lambda *shape: torch.rand(shape) - 0.5,
    lambda *shape: torch.randn(shape) ** 3,
    lambda *shape: torch.randn(shape).sign(),
    lambda *shape: torch.randn(shape) * 0.05 - 1,
    lambda *shape: torch.full(shape, 0.37),
    lambda *shape: torch.randn(shape) * (torch.rand(shape) < 0.05),
    lambda *shape: torch.randn(shape) * torch.randn(shape[1]).exp() * torch.randn(shape[0], 1).exp(),
]


def random_case(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    block = rng.choice(["", "", "", ":row", ":column", ":tensor", ":24", ":5x7"])
    shape = rng.randint(8, 70), rng.randint(16, 300)
    dtype, size = rng.choice(
        [
            (torch.bfloat16, 1e-9),
            (torch.bfloat16, 1e5),
            (torch.float16, 1e-6),
            (torch.float16, 0.02),
            (torch.float32, 1e20),
        ]
    )
    matrix = (rng.choice(DISTRIBUTIONS)(*shape) * size).to(dtype)
    matrix[3] = 0
    scheme = parse_scheme(rng.choice(NAMES) + block)
    form = Form(scheme, shape, rng.choice([0, 0, 4]), rng.random() < 0.5, rng.choice([0, 0, 64]))
    return matrix, form, rng.choice(["rtn", "search"]), rng.choice([None, None, seed])


@pytest.mark.parametrize("seed", range(300))
def test_any_matrix_comes_back_within_the_bound(seed):
    matrix, form, method, noise = random_case(seed)
    native = LAYOUTS["native"]
    parts = native.write(quantize_matrix(matrix, form, method, reference, noise), reference)
    planned = {key: (TORCH_DTYPES[spec.dtype], spec.shape) for key, spec in native.parts("w", form).items()}
    assert {key: (part.dtype, part.shape) for key, part in parts.items()} == planned

    weight = native.read(form, parts, reference)
    decoded = weight.decode(reference)
    found = measure(matrix, decoded, weight, None, "nearest" if noise is None else "stochastic", reference)
    assert found.error.relative == pytest.approx(relative_error(decoded, matrix))
    assert found.error.relative <= found.bound
    assert found.ruined_row is None
    assert not decoded[3].any()
    assert weight.decode(reference, matrix.dtype).isfinite().all()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("method", ["rtn", "search"])
def test_a_zero_matrix_comes_back_exactly(name, method):
    form = Form(parse_scheme(name), (9, 70), rank=2, column_scale=True, hadamard=64)
    assert not quantize_matrix(torch.zeros(9, 70), form, method, reference).decode(reference).any()


@pytest.mark.parametrize("name", ["nf4", "fp4", "int4", "int8-row", "fp8", "mxfp4"])
@pytest.mark.parametrize("method", ["rtn", "search"])
def test_an_outlier_leaves_other_rows_alone(name, method):
    clean = torch.randn(256, 256) * 0.02
    spiked = clean.clone()
    spiked[0, 5] = 1e4
    form = Form(parse_scheme(name), (256, 256), column_scale=method == "search")
    before, after = (quantize_matrix(m, form, method, reference).decode(reference)[1:] for m in (clean, spiked))
    assert relative_error(after, clean[1:]) < 1.02 * relative_error(before, clean[1:])
