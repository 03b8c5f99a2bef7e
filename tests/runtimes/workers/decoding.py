"""Decodes the quantized parameters that a runtime holds after `load_weights`, as its kernels will read them.

Nothing here comes from qconvert. The shapes may have a leading dimension of experts.
"""

import torch

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
_FP8_BLOCK = 128


def decode(parts, shape, widths, stacked):
    """The float32 weight, of `shape` [..., out, in], from its parameters by their names without `w13_` or `w2_`.

    `widths` are the rows of each fused layer, and `stacked` says whether these are experts.
    """
    if "qweight" in parts:
        if parts["qweight"].dtype == torch.uint8:
            return _repacked_experts(parts)
        return _awq(parts) if parts["qweight"].shape[-2] == shape[-1] else _gptq(parts, shape)
    codes, scale = parts.get("weight_packed", parts.get("weight")), parts["weight_scale"]
    if codes.dtype == torch.int32:
        return _integers(parts, shape)
    if codes.dtype == torch.uint8:
        values = _E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]
        if scale.dtype == torch.uint8:
            return values * _spread(torch.exp2(scale.float() - 127), values)
        return values * _spread(scale.float(), values) / _global_scale(parts["weight_global_scale"], stacked)
    values, scale = codes.float(), scale.float()
    if scale.dim() < values.dim():  # one scale for each fused layer
        scale = scale.reshape(*values.shape[:-2], -1)
        return values * scale.repeat_interleave(torch.tensor(widths), -1)[..., None]
    if scale.shape[-2] != values.shape[-2]:
        scale = scale.repeat_interleave(_FP8_BLOCK, -2)[..., : values.shape[-2], :]
    return values * _spread(scale, values)


def _global_scale(scales, stacked):
    """Of a fused layer's NVFP4 scales, the runtimes keep the largest. Of an expert's, they keep the gate's."""
    return scales.reshape(len(scales), -1)[:, 0, None, None] if stacked else scales.max()


def _spread(groups, values):
    return groups.repeat_interleave(values.shape[-1] // groups.shape[-1], -1)


def _unpack(words, bits):
    """The codes along the last dimension, which is a little-endian stream of bits."""
    if 32 % bits == 0:
        return (words[..., None] >> torch.arange(0, 32, bits, dtype=torch.int32)).flatten(-2) & (2**bits - 1)
    stream = _unpack(words, 1)
    return (stream.unflatten(-1, (-1, bits)) << torch.arange(bits)).sum(-1)


def _integers(parts, shape):
    words, scale = parts["weight_packed"], parts["weight_scale"].float()
    zero = parts.get("weight_zero_point")
    if words.shape[-2] != shape[-2]:  # SGLang transposes experts
        words, scale, zero = words.mT, scale.mT, None if zero is None else zero.mT
    bits = 32 * words.shape[-1] // shape[-1]
    codes = _unpack(words, bits)
    zero = 2 ** (bits - 1) if zero is None else _spread(_unpack(zero.mT, bits).mT, codes)
    return (codes - zero) * _spread(scale, codes)


def _awq(parts):
    codes, zero = (
        _unpack(parts[name], 4).unflatten(-1, (-1, 8))[..., _AWQ_ORDER].flatten(-2).mT for name in ("qweight", "qzeros")
    )
    return (codes - _spread(zero, codes)) * _spread(parts["scales"].float().mT, codes)


def _repacked_experts(parts):
    """Where Marlin does not fit, awq experts are repacked into bytes: codes along the inputs, zeros along outputs."""
    codes, zero = (
        torch.stack([x & 15, x >> 4], -1).flatten(-2).float() for x in (parts["qweight"], parts["qzeros"].mT)
    )
    return (codes - _spread(zero.mT, codes)) * _spread(parts["scales"].float(), codes)


def _gptq(parts, shape):
    """Marlin takes symmetric GPTQ only, and never reads `qzeros`."""
    bits = 32 * parts["qweight"].shape[-2] // shape[-1]
    codes = _unpack(parts["qweight"].mT, bits)
    return (codes - 2 ** (bits - 1)) * _spread(parts["scales"].float().mT, codes)
