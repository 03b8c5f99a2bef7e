"""Recovers transformers' config and tensors from the header of any GGUF file."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from qconvert.checkpoint.placement import Piece
from qconvert.errors import QConvertError
from qconvert.fields import Json
from qconvert.models.gguf import rope
from qconvert.models.gguf.architectures import GGUF_ARCHITECTURES
from qconvert.models.gguf.architectures.base import GgufArchitecture
from qconvert.models.gguf.diffusion import is_diffusion, restore_diffusion
from qconvert.models.gguf.model import RestoredModel, Shape
from qconvert.models.gguf.pooling import POOLING_TYPES
from qconvert.models.gguf.settings import Settings, Unsupported, shortest_decimal

_FUSIONS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
"""Tensors in which llama.cpp's convert script may join the rows of others."""

_REDUNDANT_KEYS = ("rope.scaling.finetuned", "attention.recurrent_layers")
_DEFAULTS = {f"rope.scaling.yarn_{key}": value for key, value in rope.BETAS.items()}


def restore(
    metadata: Mapping[str, Any], shapes: Mapping[str, Shape], constants: Mapping[str, Sequence[float]]
) -> RestoredModel:
    """The inverse of `describe`. `constants` has the values of the `rope_*` tensors.

    The placements cover every other tensor, except those of layers for multi-token prediction.
    """
    is_known = any(row.name == metadata.get("general.architecture") for row in GGUF_ARCHITECTURES)
    if not is_known and is_diffusion(dict(metadata), shapes):
        return restore_diffusion(dict(metadata), shapes)
    try:
        return _restore(
            metadata, {name: shape for name, shape in shapes.items() if name not in rope.CONSTANTS}, constants
        )
    except Unsupported as error:
        raise QConvertError(f"This GGUF file cannot be read as a transformers model: {error}.") from None


def _restore(
    metadata: Mapping[str, Any], shapes: dict[str, Shape], constants: Mapping[str, Sequence[float]]
) -> RestoredModel:
    name = str(metadata.get("general.architecture"))
    keys = {key.removeprefix(f"{name}."): value for key, value in metadata.items() if key.startswith(f"{name}.")}
    keys = {key: shortest_decimal(value) if isinstance(value, float) else value for key, value in keys.items()}
    file = Settings(keys | {key: list(values) for key, values in constants.items()})
    row = next((row for row in GGUF_ARCHITECTURES if row.recognizes(name, file)), None)
    if row is None:
        known = sorted({row.name for row in GGUF_ARCHITECTURES})
        if name in known:
            raise file.unsupported("expert_gating_func", "only softmax and sigmoid are supported")
        raise Unsupported(f"the architecture {reprlib.repr(name)} is not supported. These are: {', '.join(known)}")

    notes = []
    if extra := file.count("nextn_predict_layers", 0, least=0):
        layers = file.count("block_count", least=extra + 1) - extra
        file.values = {**file.values, "block_count": layers}
        shapes = {name: shape for name, shape in shapes.items() if _layer_of(name) < layers}
        notes.append("The layers for multi-token prediction are left out.")
    config = _recover_config(row, file, shapes, metadata)
    architecture = row(config, shapes)
    reflected = {*architecture.metadata(), *file.used, *_REDUNDANT_KEYS}
    if ignored := [key for key, value in keys.items() if key not in reflected and value != _DEFAULTS.get(key)]:
        notes.append(f"The config does not reflect these keys of the file: {reprlib.repr(ignored)}.")

    restored = RestoredModel(config, {}, {}, tuple(notes))
    unused = dict(shapes)
    parts = _FusedParts(architecture, shapes)
    for tensor in architecture.tensors():
        pieces = tuple(parts.locate(piece) for piece in tensor.placement.pieces)
        if tensor.optional and pieces[0].name not in shapes:
            continue
        for piece in pieces:
            _check_piece(piece, shapes)
            unused.pop(piece.name, None)
        restored.shapes[tensor.name] = tensor.shape
        restored.placements[tensor.name] = replace(tensor.placement, pieces=pieces)
    if unused:
        raise Unsupported(f"{row.model_class} has no place for the tensor {reprlib.repr(next(iter(unused)))}")
    return restored


def _recover_config(
    row: type[GgufArchitecture], file: Settings, shapes: Mapping[str, Shape], metadata: Mapping[str, Any]
) -> Json:
    if len(embedding := shapes.get("token_embd.weight", ())) != 2:
        raise Unsupported("it has no matrix token_embd.weight")
    config: Json = {"architectures": [row.model_class], "model_type": row.restored_as or row.model_types[0]}
    config |= {"vocab_size": embedding[0]} | row.recover(file, shapes)
    if row.head != "none":
        config["tie_word_embeddings"] = "output.weight" not in shapes
    for mode, number in POOLING_TYPES.items():
        if file.get("pooling_type") == number:
            config["pooling_mode"] = mode

    def token_ids(*kinds: str) -> list[int]:
        ids = (metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in kinds)
        return list(dict.fromkeys(token for token in ids if isinstance(token, int) and 0 <= token < embedding[0]))

    for setting, kinds in {"bos": ("bos",), "eos": ("eos", "eot", "eom"), "pad": ("padding",)}.items():
        ids = token_ids(*kinds)
        config[f"{setting}_token_id"] = ids if len(ids) > 1 else next(iter(ids), None)
    return config


class _FusedParts:
    """Finds the pieces of tensors that the file has joined."""

    def __init__(self, architecture: GgufArchitecture, shapes: Mapping[str, Shape]) -> None:
        self._parts: dict[str, tuple[str, Shape, int]] = {}
        """For each part, the joined tensor, its shape, and the number of rows before the part in each matrix."""
        found = [match for name in shapes if (match := re.fullmatch(r"(blk\.\d+)\.(\w+)\.(weight|bias)", name))]
        if not (joined := [match for match in found if match[2] in _FUSIONS]):
            return
        expected = {piece.name: piece.shape for t in architecture.tensors() for piece in t.placement.pieces}
        for match in joined:
            names = [f"{match[1]}.{part}.{match[3]}" for part in _FUSIONS[match[2]]]
            if all(name in expected and name not in shapes for name in names):
                first = expected[names[0]]
                axis = max(len(first) - 2, 0)
                rows = [expected[name][axis] for name in names]
                shape = (*first[:axis], sum(rows), *first[axis + 1 :])
                self._parts |= {name: (match[0], shape, sum(rows[:index])) for index, name in enumerate(names)}

    def locate(self, piece: Piece) -> Piece:
        if piece.name not in self._parts:
            return piece
        name, shape, offset = self._parts[piece.name]
        axis = max(len(shape) - 2, 0)
        matrix, row = divmod(piece.start, piece.shape[axis])
        if row + piece.rows > piece.shape[axis]:
            raise Unsupported(f"the rows of {name} cannot be separated")
        return replace(piece, name=name, shape=shape, start=matrix * shape[axis] + offset + row)


def _check_piece(piece: Piece, shapes: Mapping[str, Shape]) -> None:
    if piece.name not in shapes:
        raise Unsupported(f"it lacks the tensor {piece.name}")
    found = tuple(shapes[piece.name])
    if (1,) * (len(piece.shape) - len(found)) + found != piece.shape:  # llama-quantize omits leading axes of size 1
        raise Unsupported(f"{piece.name} is {list(found)}, but its keys imply {list(piece.shape)}")


def _layer_of(name: str) -> int:
    match = re.match(r"blk\.(\d{1,6})\.", name)
    return int(match[1]) if match else -1
