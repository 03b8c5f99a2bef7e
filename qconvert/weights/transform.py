"""The input transform of a layer."""

from torch import Tensor

from qconvert.kernels.hadamard import rotate


def transformed(matrix: Tensor, column_scale: Tensor | None, hadamard: int) -> Tensor:
    """The matrix as it is rounded."""
    if column_scale is not None:
        matrix = matrix / column_scale.float()
    return rotate(matrix.float(), hadamard) if hadamard else matrix
