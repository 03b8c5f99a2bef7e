"""Seeded properties of packing, of round trips and of whole conversions."""

import random
import re
from collections import OrderedDict

import pytest
import torch
from safetensors.torch import save_file

import qconvert
from qconvert.kernels.quantize import reference
from qconvert.layouts.native import NATIVE
from qconvert.methods.options import MethodOptions
from qconvert.methods.quantize_matrix import quantize_matrix
from qconvert.schemes.grids import levels
from qconvert.schemes.presets import parse_scheme
from qconvert.schemes.scheme import QuantSpec, Scheme
from qconvert.targets import TARGETS
from qconvert.weights.measure import measure
from qconvert.weights.quantized import TORCH_DTYPES
from tests.support.checkpoints import relative_error
from tests.support.weights import SCALAR_PRESETS

NAMES = [*SCALAR_PRESETS, "fp3-e1m1", "fp3-e2m0", "fp4-e3m1", "fp6-e3m2", "fp6-e2m3", "fp7-e5m1", "fp7-e2m5"]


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
    values = torch.randn(3000) * torch.logspace(-8, 0.3, 3000) * grid.max_value
    chosen = reference.value_of(reference.nearest(values, grid), grid).double()
    min_distance = (values.double()[:, None] - torch.tensor(levels(grid), dtype=torch.float64)).abs().amin(dim=1)
    torch.testing.assert_close((values.double() - chosen).abs(), min_distance, rtol=1e-6, atol=0)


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
    qspec = QuantSpec(scheme, shape, rng.choice([0, 0, 4]), rng.random() < 0.5, rng.choice([0, 0, 64]))
    return matrix, qspec, rng.choice(["rtn", "search"]), rng.choice([None, None, seed])


@pytest.mark.parametrize("seed", range(300))
def test_any_matrix_round_trips_within_the_error_bound(seed):
    matrix, qspec, method, noise = random_case(seed)
    parts = NATIVE.write(quantize_matrix(matrix, qspec, method, reference, MethodOptions(noise)), reference)
    planned = {key: (TORCH_DTYPES[spec.dtype], spec.shape) for key, spec in NATIVE.parts("w", qspec).items()}
    assert {key: (part.dtype, part.shape) for key, part in parts.items()} == planned

    weight = NATIVE.read(qspec, parts, reference)
    decoded = weight.decode(reference)
    found = measure(matrix, decoded, weight, None, "nearest" if noise is None else "stochastic", reference)
    assert found.error.relative == pytest.approx(relative_error(decoded, matrix))
    assert found.error.relative <= found.bound
    assert found.outlier_row is None
    assert not decoded[3].any()
    assert weight.decode(reference, matrix.dtype).isfinite().all()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("method", ["rtn", "search"])
def test_a_zero_matrix_round_trips_exactly(name, method):
    qspec = QuantSpec(parse_scheme(name), (9, 70), rank=2, column_scale=True, hadamard=64)
    assert not quantize_matrix(torch.zeros(9, 70), qspec, method, reference).decode(reference).any()


@pytest.mark.parametrize("name", ["nf4", "fp4", "int4", "int8-row", "fp8", "mxfp4"])
@pytest.mark.parametrize("method", ["rtn", "search"])
def test_an_outlier_leaves_other_rows_alone(name, method):
    clean = torch.randn(256, 256) * 0.02
    spiked = clean.clone()
    spiked[0, 5] = 1e4
    qspec = QuantSpec(parse_scheme(name), (256, 256), column_scale=method == "search")
    before, after = (quantize_matrix(m, qspec, method, reference).decode(reference)[1:] for m in (clean, spiked))
    assert relative_error(after, clean[1:]) < 1.02 * relative_error(before, clean[1:])


SUPPORTED = [
    (layout, name)
    for layout in TARGETS
    for name in NAMES
    if layout != "gguf" and not TARGETS[layout].check_scheme(parse_scheme(name))  # GGUF needs a whole model
]
EXPECTED_REFUSALS = (
    "cannot hold|cannot be stored|beyond float|NaN or Inf|Nothing would be quantized|--max-memory is|does not divide"
)


def extreme_matrix(rng, regular):
    rows, columns = rng.choice([16, 32, 160, 288]), rng.choice([128, 256])
    if not regular:
        rows, columns = rng.choice([(rng.randint(1, 150), rng.randint(1, 300)), (rows, rng.choice([32, 96, 576]))])
    dtype = rng.choice([torch.float16, torch.bfloat16, torch.float32, torch.float64])
    info = torch.finfo(torch.float32 if dtype == torch.float64 else dtype)
    size = 0.02 if regular else rng.choice([info.tiny / 64, info.tiny * 64, 1e-9, 1e-6, 1, 1e5, 1e25, info.max / 4])
    matrix = rng.choice(DISTRIBUTIONS)(rows, columns).double() * size
    for _ in range(0 if regular else rng.choice([0, 0, 1, 2])):
        matrix[rng.randrange(rows), rng.randrange(columns)] = rng.choice([info.max, -info.max, 1e4, info.tiny])
    matrix[rows // 2] = 0
    return matrix.clamp(-info.max, info.max).to(dtype)


WEIGHT = "blocks.1.fc.weight"  # for ComfyUI, only the blocks after the first are packed


def check_conversion(layout, name, seed, regular):
    rng = random.Random(f"{layout} {name} {seed}")
    torch.manual_seed(rng.getrandbits(32))
    matrix = extreme_matrix(rng, regular)
    save_file({WEIGHT: matrix}, "m.safetensors")
    options = {"method": rng.choice(["rtn", "search", "search", "awq", "gptq"])}
    if layout == "native":
        options |= {"hadamard": rng.random() < 0.3, "rank": rng.choice([0, 0, 0, 2])}
    if options["method"] in ("awq", "gptq"):
        block = torch.nn.Sequential(OrderedDict(fc=torch.nn.Linear(*matrix.shape[::-1], bias=False)))
        model = torch.nn.Sequential(OrderedDict(blocks=torch.nn.Sequential(torch.nn.Identity(), block)))
        options |= {"model": model, "calibration": [torch.randn(64, matrix.shape[1])]}
    elif not options.get("rank"):
        options["max_memory"] = rng.choice([None, "4MB" if regular else "1MB"])
    try:
        report = qconvert.quantize("m.safetensors", "out", layout=layout, scheme=name, overwrite=True, **options)
    except qconvert.QConvertError as error:
        assert not regular and re.search(EXPECTED_REFUSALS, str(error))
        return
    decoded = qconvert.load_state_dict(report.path)[WEIGHT]
    assert (decoded.shape, decoded.dtype) == (matrix.shape, matrix.dtype)
    assert decoded.isfinite().all() and not decoded[len(matrix) // 2].any()
    if matrix.any():
        exact = qconvert.load_state_dict(report.path, dtype=torch.float32)[WEIGHT]
        assert report.error.relative == pytest.approx(relative_error(exact, matrix), rel=1e-3, abs=1e-6)
    warned = any("too coarse" in note for note in report.notes)
    assert qconvert.verify(report.path, "m.safetensors").ok != warned


@pytest.mark.parametrize(("layout", "name"), SUPPORTED)
def test_a_conversion_is_correct_or_clearly_refused(layout, name):
    """An ordinary matrix must convert. One of any shape, with extreme values for its dtype, may be refused."""
    for seed in range(3):
        check_conversion(layout, name, seed, regular=seed == 0)
