"""Applying the tensors of a LoRA adapter to those of its base model. Only headers are read."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from qconvert.checkpoint.entry import TRANSPOSED
from qconvert.containers.dtypes import FLOAT_DTYPES
from qconvert.containers.safetensors import TensorLocation
from qconvert.errors import QConvertError
from qconvert.layouts.merged_tensor import BiasShift, LowRank, MergedTensor, TokenRows, Update
from qconvert.models.roles import ModelInfo, is_vocabulary_matrix, view_for
from qconvert.readers.lora.adapter import Adapter
from qconvert.readers.lora.names import ModelNames, ModelTensor

_FACTORS = {
    "lora_A.weight": "down",
    "lora_B.weight": "up",
    "lora_B.bias": "shift",
    "lora_embedding_A": "embedding_down",
    "lora_embedding_B": "up",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
}
_FACTOR = re.compile(rf"(.+)\.({'|'.join(map(re.escape, _FACTORS))})")
_TOKENS = ".token_adapter.trainable_tokens_delta"
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|original_module|modules_to_save)(?=\.|$)")
"""The modules that peft puts between a layer and its parameters."""


class MismatchError(QConvertError):
    """The adapter does not fit the model. The message is the reason alone."""


class Merger:
    """`tensors` starts as the base's, and ends as the fine-tune's. `tie` names an embedding and its tied head."""

    def __init__(self, adapter: Adapter, model: ModelInfo, names: ModelNames, tensors: Mapping[str, TensorLocation],
                 tie: tuple[str, ...]) -> None:  # fmt: skip
        self._adapter, self._model, self._names, self._tie = adapter, model, names, tie
        self.tensors = dict(tensors)

    def merge(self) -> None:
        layers: dict[str, dict[str, TensorLocation]] = defaultdict(dict)
        frozen, trained, tokens = {}, {}, {}
        saved = tuple(self._adapter.config.modules_to_save or ())
        for key, tensor in self._adapter.weights.tensors.items():
            key = key.removeprefix("base_model.model.")
            name = _WRAPPERS.sub("", key)
            if factor := _FACTOR.fullmatch(key):
                layers[factor[1]][_FACTORS[factor[2]]] = tensor
            elif key.endswith(_TOKENS):
                tokens[key.removesuffix(_TOKENS)] = tensor
            elif name.rpartition(".")[0].endswith(saved) and ".original_module." not in key:
                trained[name] = tensor
            else:
                frozen[name] = tensor

        # A frozen copy of a tied matrix, which peft saves when the vocabulary has grown, stands for both of its uses.
        copies = {self._stored_name(name): tensor for name, tensor in frozen.items()}
        if shared := next((copies[name] for name in self._tie if name in copies), None):
            copies = dict.fromkeys(self._tie, shared) | copies
        for name, tensor in (copies | {self._stored_name(name): tensor for name, tensor in trained.items()}).items():
            self._replace(name, tensor)
        for module, rows in tokens.items():
            self._replace_tokens(module, rows, tied=len(tokens) == 1)
        for layer, factors in layers.items():
            self._add_low_rank(layer, factors)

    def _stored_name(self, name: str) -> str:
        found = self._names.find(name)
        if found is None or found.pieces[1:]:
            raise MismatchError(f"the base model has no {name}")
        return found.pieces[0].name if found.pieces else name

    def _replace(self, name: str, new: TensorLocation) -> None:
        old = self.tensors.get(name)
        if old and old.shape != new.shape:
            is_resizable = is_vocabulary_matrix(old, self._model) or re.search("head|classifier|score|^cls", name)
            if not is_resizable or not new.shape or old.shape[1:] != new.shape[1:]:
                raise MismatchError(f"{name} is {list(new.shape)} in the adapter, and {list(old.shape)} in the base")
        like = old or max(self._model.tensors.values(), key=lambda tensor: tensor.size)
        self.tensors[name] = new = replace(new, name=name)
        if new.dtype != like.dtype and {new.dtype, like.dtype} <= {*FLOAT_DTYPES}:
            self.tensors[name] = MergedTensor.of(new, Update(like.dtype))

    def _float_tensor(self, name: str) -> TensorLocation:
        if (tensor := self.tensors[name]).dtype not in FLOAT_DTYPES:
            raise MismatchError(f"{name} is {tensor.dtype}, to which no update can be added")
        return tensor

    def _replace_tokens(self, module: str, rows: TensorLocation, tied: bool) -> None:
        indices, name = self._adapter.config.trainable_token_indices, self._stored_name(f"{module}.weight")
        if isinstance(indices, dict):
            indices = next((found for key, found in indices.items() if module.endswith(key)), None)
        for each in self._tie if tied and name in self._tie else (name,):
            base = self._float_tensor(each)
            in_range = indices and all(0 <= index < base.shape[0] for index in indices)
            if not indices or not in_range or rows.shape != (len(indices), *base.shape[1:]):
                raise MismatchError(f"its trainable_token_indices do not fit {each}, which is {list(base.shape)}")
            self.tensors[each] = MergedTensor.of(base, TokenRows(base.dtype, tuple(indices)), rows=rows)

    def _add_low_rank(self, layer: str, factors: dict[str, TensorLocation]) -> None:
        module, is_embedding = _WRAPPERS.sub("", layer), "embedding_down" in factors
        down, up = factors.get("embedding_down") or factors.get("down"), factors.get("up")
        if not (down and up and down.size and len(down.shape) > 1 and up.shape[1:2] == down.shape[:1]):
            raise MismatchError(f"the lora_A and lora_B of {module} are missing, empty or of different ranks")
        if module in self._names.stacks and not self._names.find(f"{module}.weight"):
            self._add_to_experts(module, layer.count(".base_layer"), down, up)
            return

        base = self._float_tensor(self._stored_name(f"{module}.weight"))
        shape, magnitude = (up.shape[0], math.prod(down.shape[1:])), factors.get("magnitude")
        transposed = is_embedding or (base.shape == shape[::-1] and (base.shape != shape or self._is_conv1d(base)))
        if (*base.shape[:1], math.prod(base.shape[1:])) != (shape[::-1] if transposed else shape):
            raise MismatchError(f"it updates a {shape[0]} x {shape[1]} matrix, but {base.name} is {list(base.shape)}")
        if any(factors[key].size != shape[0] for key in factors.keys() & {"magnitude", "shift"}):
            raise MismatchError(f"the magnitudes or the bias of {module} do not have one value for each output")
        target = f"{module}.weight" if self._targets(f"{module}.weight") else module
        scaling = self._adapter.scaling(target, down.shape[0])
        update = LowRank(base.dtype, scaling, transposed, normalized=magnitude is not None)
        parts = {"magnitude": magnitude} if magnitude else {}
        self.tensors[base.name] = MergedTensor.of(base, update, down=down, up=up, **parts)
        if shift := factors.get("shift"):
            bias = self._float_tensor(self._stored_name(f"{module}.bias"))
            self.tensors[bias.name] = MergedTensor.of(bias, BiasShift(bias.dtype, scaling), shift=shift)

    def _is_conv1d(self, square: TensorLocation) -> bool:
        """peft records one `fan_in_fan_out` for all layers, so it is used only if the model's layers are not known."""
        if self._model.known or self._model.has_conv1d:
            return view_for(square, self._model) == TRANSPOSED
        return bool(self._adapter.config.fan_in_fan_out)

    def _targets(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{end}") for end in self._adapter.config.target_parameters or ())

    def _add_to_experts(self, module: str, depth: int, down: TensorLocation, up: TensorLocation) -> None:
        """peft nests one wrapper for each targeted parameter of a module. The last parameter's is at `depth` 0."""
        shape, targeted = (up.shape[0], down.shape[1]), list(filter(self._targets, self._names.stacks[module]))
        stack = self._names.tensors[name := targeted[-1 - depth]] if depth < len(targeted) else None
        if stack is None or stack.shape[1:] not in (shape, shape[::-1]) or down.shape[0] % stack.shape[0]:
            raise MismatchError(f"no parameter of {module} in target_parameters is {shape[0]} x {shape[1]}")
        if not stack.pieces:
            raise MismatchError(f"the base model has no {name}")
        experts, transposed = stack.shape[0], self._is_transposed(stack, shape)
        rank = down.shape[0] // experts
        scaling = self._adapter.scaling(name, rank)
        for piece in stack.pieces:
            base = self._float_tensor(piece.name)
            own_down = down if piece.expert is None else _rows(down, piece.expert * rank, rank)
            update = LowRank(base.dtype, scaling, transposed, False, experts, piece.expert, piece.first_row)
            self.tensors[base.name] = MergedTensor.of(base, update, down=own_down, up=up)

    def _is_transposed(self, stack: ModelTensor, shape: tuple[int, int]) -> bool:
        """Whether lora_A has the stack's middle axis. Before peft 0.19 it always does, even if that is the outputs."""
        if shape[0] != shape[1]:
            return stack.shape[1:] != shape
        version = tuple(map(int, re.findall(r"\d+", self._adapter.config.peft_version or "")[:2]))
        stored = self.tensors[stack.pieces[0].name]
        return version < (0, 19) or view_for(stored, self._model) == TRANSPOSED


def _rows(matrix: TensorLocation, start: int, count: int) -> TensorLocation:
    offset = matrix.offset + start * (matrix.nbytes // matrix.shape[0])
    return TensorLocation(matrix.name, matrix.dtype, (count, *matrix.shape[1:]), matrix.file, offset)
