"""MLX's layout, for mlx-lm."""

import re
from collections import Counter
from dataclasses import replace
from typing import ClassVar

from qconvert.checkpoint.container import Container
from qconvert.checkpoint.entry import ROWS_FIRST, ManifestEntry
from qconvert.checkpoint.source import Checkpoint
from qconvert.errors import QConvertError
from qconvert.fields import Json
from qconvert.formatting import plural
from qconvert.layouts.mlx import MlxCodec
from qconvert.models.mlx import is_arranged, placements, reason_to_drop
from qconvert.models.mlx_config import config_for_mlx
from qconvert.models.module_names import module_of
from qconvert.models.roles import ModelInfo
from qconvert.schemes.mlx import AFFINE_BITS, AFFINE_GROUP_SIZES, mlx_mode
from qconvert.schemes.scheme import Scheme, Shape2
from qconvert.targets.base import Arrangement, Entries, Refusal, Target, keep

_BLOCKS = ("", *(f":{size}" for size in AFFINE_GROUP_SIZES))


class MlxTarget(Target):
    name = "mlx"
    codec = MlxCodec()
    default_scheme = "affine4"
    aliases: ClassVar = {f"int{bits}{block}": f"affine{bits}{block}" for bits in AFFINE_BITS for block in _BLOCKS}
    group_sizes = AFFINE_GROUP_SIZES
    budget_schemes = tuple(f"affine{bits}:{size}" for bits in AFFINE_BITS for size in AFFINE_GROUP_SIZES)
    quantizes_embeddings = True
    stores_global_scale = False

    def arrange(self, model: ModelInfo, source: Checkpoint) -> Arrangement:
        if is_arranged(model):
            raise QConvertError(
                f"mlx-lm has already rearranged the tensors of {source.path}. Convert the original model."
            )
        if name := next((name for name in source.shard_names() if not re.match(r"model[^/]*$", name)), None):
            raise QConvertError(f"mlx-lm reads only model*.safetensors, and would not find {name}. Rename it.")
        dropped = {name: reason for name in model.tensors if (reason := reason_to_drop(name, model))}
        notes = [f"Left out {plural(count, 'tensor')}: {why}." for why, count in Counter(dropped.values()).items()]
        return Arrangement(placements(model), dropped, notes, Container({"format": "mlx"}), config_for_mlx(model))

    def check_scheme(self, scheme: Scheme) -> Refusal | None:
        if mlx_mode(scheme):
            return None
        return Refusal("it supports int2 to int6 and int8 in groups of 32, 64 or 128, mxfp4, mxfp8 and nvfp4")

    def check_tensor(self, entry: ManifestEntry, scheme: Scheme) -> Refusal | None:
        stacked = entry.placement and entry.role == "expert"
        matrix = len(entry.source.shape) == 2 and (entry.placement or entry.view == ROWS_FIRST)
        if not stacked and not (matrix and entry.name.endswith(".weight")):
            return keep("MLX quantizes only linear layers, embeddings and stacks of experts")
        multiple = self.shape_multiples(scheme)[1]
        return keep(f"mlx needs inputs in multiples of {multiple}") if entry.layer_shape[1] % multiple else None

    def shape_multiples(self, scheme: Scheme) -> Shape2:
        return 1, min(self.group_sizes) if scheme.offset else scheme.block[1]

    def limits_group_size(self, scheme: Scheme) -> bool:
        return bool(scheme.offset)

    def with_load_dtype_scales(self, scheme: Scheme, dtype: str) -> Scheme:
        """MLX computes in the dtype of the scales, if that is wider than the dtype of the inputs."""
        dtype = dtype if dtype in ("F16", "BF16") else "F32"
        return replace(scheme, scale=dtype, offset=dtype) if scheme.offset else scheme

    def config(self, entries: Entries) -> Json:
        """The settings of the most common scheme, and an entry for each module that has another."""
        schemes = {
            module_of(name): entry.qspec.scheme
            for entry in entries
            if entry.qspec
            for name in ([piece.name for piece in entry.placement.pieces] if entry.placement else [entry.name])
        }
        [(usual, _)] = Counter(schemes.values()).most_common(1)
        return _settings(usual) | {module: _settings(scheme) for module, scheme in schemes.items() if scheme != usual}

    def config_entries(self, entries: Entries) -> Json:
        return dict.fromkeys(("quantization", "quantization_config"), self.config(entries))


def _settings(scheme: Scheme) -> Json:
    return {"group_size": scheme.block[1], "bits": scheme.grid.bits, "mode": mlx_mode(scheme)}
