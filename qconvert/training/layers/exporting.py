"""Exports a model with low-precision training layers as a quantized model, in memory or as a checkpoint."""

import copy
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors.torch import save_file
from torch import nn

from qconvert.checkpoint.destination import Destination
from qconvert.checkpoint.folder import SUFFIX
from qconvert.checkpoint.source import PathLike
from qconvert.commands.quantize import quantize
from qconvert.errors import QConvertError, explained_os_errors
from qconvert.integrations.library import Library, format_names
from qconvert.integrations.load_into import library_of, mark_quantized
from qconvert.kernels.quantize import kernels_for
from qconvert.layouts.native import NATIVE
from qconvert.methods.rounding import round_to_nearest
from qconvert.models.roles import ModelInfo, rule_for, view_for
from qconvert.nn.modules import pack, packed_of, share
from qconvert.nn.operators import on_device
from qconvert.nn.packed import Packed, Piece
from qconvert.planning.recipe import Override, Recipe, TensorSettings
from qconvert.readers.source import open_source
from qconvert.reports.report import QuantizeReport
from qconvert.schemes.scheme import QuantSpec
from qconvert.training.layers.base import Layer
from qconvert.training.layers.peft_base import is_peft_model, without_adapters
from qconvert.training.layers.rounding import scheme_of
from qconvert.training.layers.swapping import parameter_aliases, parent_module, set_class
from qconvert.training.layers.wrappers import without_wrappers

Module = TypeVar("Module", bound=nn.Module)
QuantizedLayers = dict[tuple[str, ...], tuple[Layer, TensorSettings]]
"""Maps all the names of each weight that training quantizes to a layer that holds it and its settings."""


def _quantized_layers(model: nn.Module) -> QuantizedLayers:
    found: QuantizedLayers = {}
    for path, module in model.named_modules():
        if isinstance(module, Layer) and "weight" not in module._parameters:
            raise QConvertError(f"The weight of {path or 'the layer'} has a parametrization. Remove that first.")
    for names in parameter_aliases(model):
        modules = [parent_module(model, name) if name.rpartition(".")[2] == "weight" else None for name in names]
        variants = {
            (m.quantize_settings(), m.view) if isinstance(m, Layer) and m.quantize_settings() else None for m in modules
        }
        if len(variants) > 1:
            raise QConvertError(
                f"{format_names(names)} are tied, but have different quantization settings. Untie them."
            )
        if isinstance(layer := modules[0], Layer) and (settings := layer.quantize_settings()) and layer.weight.numel():
            if layer.weight.is_meta:
                raise QConvertError(f"{names[0]} is on the meta device, and has no values.")
            if not layer.weight.isfinite().all():
                raise QConvertError(f"{names[0]} holds values that are not finite: its training has diverged.")
            found[tuple(names)] = layer, settings
    if not found:
        raise QConvertError(
            f"{type(model).__name__} has no training layer that rounds its weight. "
            "Give the model that use_switchback or use_block_quantized changed."
        )
    return found


def _copy(model: nn.Module, layers: QuantizedLayers) -> Any:
    """Deep-copy all but the weights to be replaced. deepcopy rejects non-leaf tensors (weight_norm), so clone them."""
    held = (value for module in model.modules() for value in vars(module).values())
    memo = {id(t): t.detach().clone() for t in held if isinstance(t, torch.Tensor) and not t.is_leaf}
    return copy.deepcopy(model, memo | {id(layer.weight): layer.weight for layer, _ in layers.values()})


def for_evaluation(model: Module) -> Module:
    """An eval-mode copy with quantized layers, the same as saving and loading the model would give.

    The model itself is unchanged, and can continue training.
    """
    with without_wrappers(model, "for_evaluation") as inner:
        layers = _quantized_layers(inner)
        copied: Module = _copy(inner, layers)
    for module in copied.modules():
        if hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable"):
            del module.forward  # a compiled method is not copied, and would go on running the original
        if isinstance(module, Layer):
            set_class(module, module.float_class)
    for names, (layer, settings) in layers.items():
        matrix = layer.matrix().detach().contiguous()
        kernels, scheme = kernels_for(matrix.device), scheme_of(settings.scheme)
        with on_device(matrix.device):
            weight = round_to_nearest(matrix.float() if matrix.dtype == torch.float64 else matrix, scheme, kernels)
        piece = Piece("weight", QuantSpec(scheme, weight.shape, activations=settings.activations))
        tensors = {f"weight_{key}": part for key, part in NATIVE.write(weight, kernels).items()}
        first, *others = dict.fromkeys(parent_module(copied, name) for name in names)
        pack(first, "weight", Packed(tuple(layer.weight.shape), matrix.dtype, layer.view, (piece,)), tensors)
        for other in others:
            share(other, "weight", first, "weight")
    mark_quantized(copied)
    return copied.eval()


def save_quantized(
    model: nn.Module, output: PathLike, *, tokenizer: Any = None, overwrite: bool = False
) -> QuantizeReport:
    """Write a checkpoint in which each training layer's weight is quantized as it is during training.

    A transformers or diffusers model is saved as a folder, with the `tokenizer` or processor if given. Any other model
    is saved as a single file. A PeftModel is saved as its base's folder, with the adapter in it, unless `output` ends
    in .safetensors. A temporary float checkpoint is written beside `output`, and then quantized.
    """
    with without_wrappers(model, "save_quantized") as inner:
        return _save(inner, output, tokenizer, overwrite)


def _has_folder(model: nn.Module) -> bool:
    return type(library_of(model)) is not Library


def _save(model: Any, output: PathLike, tokenizer: Any, overwrite: bool) -> QuantizeReport:
    has_adapter = is_peft_model(model) and _has_folder(model.get_base_model()) and Path(output).suffix != SUFFIX
    as_base = without_adapters if has_adapter else nullcontext
    with as_base(model) as base:
        layers, is_folder = _quantized_layers(base), _has_folder(base)
    if loaded := [path for path, module in model.named_modules() if packed_of(module)]:
        raise QConvertError(
            f"The model has quantized layers ({format_names(loaded)}). Call qconvert.dequantize_model first."
        )
    if tokenizer is not None and not (is_folder and hasattr(tokenizer, "save_pretrained")):
        raise QConvertError("`tokenizer` must have save_pretrained, and needs a transformers or diffusers model.")
    with explained_os_errors():
        destination = Destination.choose(output, "model", is_folder)
        destination.check([], [], overwrite)
        parent = next(folder for folder in destination.target.parents if folder.is_dir())
        with tempfile.TemporaryDirectory(prefix=".qconvert-", dir=parent) as scratch:
            with as_base(model) as base:
                source = _save_floats(base, Path(scratch, "model"), is_folder)
            if has_adapter:
                model.save_pretrained(str(source), save_embedding_layers=False)
            if tokenizer is not None:
                tokenizer.save_pretrained(source)
            recipe = Path(scratch, "recipe.toml")
            recipe.write_text(_recipe(source, layers).to_toml(), encoding="utf-8")
            device = next(iter(layers.values()))[0].weight.device
            return quantize(
                source, destination.path, recipe=recipe, overwrite=overwrite,
                device=device if device.type == "cuda" else "cpu",
            )  # fmt: skip


def _save_floats(model: Any, path: Path, is_folder: bool) -> Path:
    """Save the float weights under the model's own tensor names, with tied tensors stored once."""
    if is_folder:
        options = {"save_original_format": False} if hasattr(model.config, "to_diff_dict") else {}
        model.save_pretrained(path, **options)
        return path
    repeated = {name for names in parameter_aliases(model) for name in names[1:]}
    state = {name: value for name, value in model.state_dict().items() if name not in repeated}
    if others := [name for name, value in state.items() if not isinstance(value, torch.Tensor) or value.is_meta]:
        raise QConvertError(f"Cannot save {format_names(others)}: a checkpoint holds only tensors with values.")
    # Copied, since safetensors refuses tensors that share their memory.
    tensors = {name: t.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in state.items()}
    save_file(tensors, file := path.with_suffix(".safetensors"), {"format": "pt"})
    return file


def _recipe(source: Path, layers: QuantizedLayers) -> Recipe:
    checkpoint = open_source(source)
    info = ModelInfo(checkpoint.tensors, checkpoint.config)
    groups: dict[TensorSettings, list[str]] = {}
    for names, (layer, settings) in layers.items():
        if not (saved := [name for name in names if name in info.tensors]):
            raise QConvertError(f"The model does not save {names[0]} under that name, so it cannot be quantized.")
        if any(view_for(info.tensors[name], info) != layer.view for name in saved):
            raise QConvertError(f"The name {saved[0]} implies another weight orientation. Rename the layer.")
        groups.setdefault(settings, []).extend(saved)
    chosen = {name for names in groups.values() for name in names}
    skip = [name for name, tensor in info.tensors.items() if name not in chosen and not rule_for(tensor, info).kept]
    overrides = tuple(Override(tuple(names), settings) for settings, names in groups.items())
    return Recipe(TensorSettings(method="rtn"), skip=tuple(skip), overrides=overrides)
