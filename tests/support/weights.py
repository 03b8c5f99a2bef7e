"""Random quantized weights in the form that the matmul kernels take."""

from dataclasses import replace

import torch

from qconvert.kernels.matmul.parts import Parts
from qconvert.kernels.quantize import kernels_for, reference
from qconvert.layouts.native import NATIVE
from qconvert.methods.rounding import round_to_nearest
from qconvert.schemes.presets import PRESETS, parse_scheme
from qconvert.schemes.scheme import QuantSpec
from qconvert.weights.quantized import QuantizedWeight
from qconvert.weights.transform import InputTransform

SCALAR_PRESETS = [name for name, scheme in PRESETS.items() if not scheme.is_trellis]


def quantized(scheme, shape, device, **options):
    """A QuantSpec, its parts, and their dequantized float64 matrix. Magnitudes vary between rows and columns."""
    qspec, kernels = QuantSpec(parse_scheme(scheme), shape, **options), kernels_for(torch.device(device))
    rows, columns = shape

    def random(*size):
        return torch.randn(*size, device=device)

    matrix = random(rows, columns) * 0.02 * (random(rows, 1) / 2).exp() * (random(columns) / 2).exp()
    transform = InputTransform((random(columns) / 2).exp().bfloat16() if qspec.column_scale else None, qspec.hadamard)
    weight = replace(round_to_nearest(matrix, qspec.scheme, kernels), transform=transform)
    if rank := qspec.rank:
        weight = replace(weight, up=(random(rows, rank) / 8).bfloat16(), down=(random(rank, columns) / 8).bfloat16())
    return qspec, Parts(**NATIVE.write(weight, kernels)), weight.decode(kernels).double()


def random_trellis(bits, shape, device, column_scale=False, hadamard=0, rank=0):
    """Like `quantized`, without the slow search: any bytes are valid trellis codes."""
    scheme, (rows, columns) = parse_scheme(f"trellis{bits}"), shape

    def random(*size):
        return torch.randn(*size, device=device)

    codes = torch.randint(256, scheme.codes_shape(shape), dtype=torch.uint8, device=device)
    scale, inputs = ((random(*size) / 2).exp().bfloat16() for size in ((rows, 1), (columns,)))
    up, down = ((random(*size) / 8).bfloat16() if rank else None for size in ((rows, rank), (rank, columns)))
    transform = InputTransform(inputs if column_scale else None, hadamard)
    weight = QuantizedWeight(scheme, shape, codes, scale / 4096, None, transform, up, down)
    parts = Parts(codes.view(-1), weight.scale, None, None, transform.column_scale, up, down)
    return QuantSpec(scheme, shape, rank, column_scale, hadamard), parts, weight.decode(reference).double()


def stacked(all_parts):
    return Parts(*(None if same[0] is None else torch.stack(same) for same in zip(*all_parts, strict=True)))
