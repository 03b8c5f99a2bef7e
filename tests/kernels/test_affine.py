"""The Triton kernels for offsets and super-blocks against the torch reference."""

import pytest
import torch

from qconvert.kernels.quantize import reference
from qconvert.methods.rounding import round_to_nearest, round_with_search
from qconvert.schemes.gguf import GGUF_TYPES
from qconvert.schemes.grids import IntGrid
from qconvert.schemes.scheme import Scheme
from tests.kernels.test_quantize import edge_case_matrix

SCHEMES = GGUF_TYPES | {"ragged": Scheme(IntGrid(8, signed=False), (1, 48), "BF16", offset="BF16")}
# The interpreter is slow, so without a GPU only one scheme runs for each path through the kernels.
NAMES = list(SCHEMES) if torch.cuda.is_available() else ["Q2_K", "IQ4_XS", "ragged"]


def matrix_with_edge_cases(dtype, device):
    matrix = edge_case_matrix(131 if device.type == "cuda" else 7, 256, dtype, device)
    matrix[4], matrix[5] = -0.25, matrix[5].abs() + 1
    return matrix


@pytest.mark.parametrize("name", NAMES)
def test_rtn_matches_the_reference(name, triton_kernels, device):
    matrix = matrix_with_edge_cases(torch.float16, device)
    ours = round_to_nearest(matrix, SCHEMES[name], triton_kernels).decode(triton_kernels)
    assert torch.equal(ours.cpu(), round_to_nearest(matrix.cpu(), SCHEMES[name], reference).decode(reference))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("weighted", [False, True])
def test_search_is_as_accurate_as_the_reference(name, weighted, triton_kernels, device):
    matrix = matrix_with_edge_cases(torch.float32 if weighted else torch.bfloat16, device)
    importance = torch.rand(matrix.shape, device=device) ** 3 + 0.01 if weighted else None
    ours, expected = (
        round_with_search(matrix, SCHEMES[name], kernels, importance=importance).decode(reference)
        for kernels in (triton_kernels, reference)
    )
    # The summation order differs, so a near tie may select a different candidate.
    size = matrix.float().norm(dim=1, keepdim=True) + 1e-30
    errors = [((decoded - matrix) / size).norm().item() for decoded in (ours, expected)]
    assert errors[0] == pytest.approx(errors[1], rel=0.02)
    assert ((ours - expected).abs() <= 1e-5 * size).float().mean() > 0.85


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q4_1"])
def test_chunks_of_rows_give_the_same_result(name, triton_kernels, device):
    matrix = torch.randn(300, 1024, device=device)

    def decoded(rows):
        return round_with_search(rows, SCHEMES[name], triton_kernels, importance=rows.abs() + 1).decode(triton_kernels)

    assert torch.equal(torch.cat([decoded(chunk) for chunk in matrix.split([1, 43, 256])]), decoded(matrix))
