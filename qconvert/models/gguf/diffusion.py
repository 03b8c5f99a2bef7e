"""Diffusion models as ComfyUI-GGUF loads them: under the original checkpoint's names, with no config or tokenizer.

The facts come from reading that project's loader and conversion tools. No test can run it.
"""

import math
import re
from collections.abc import Mapping

from qconvert.checkpoint.placement import renamed
from qconvert.containers.gguf import Metadata
from qconvert.containers.limits import MAX_AXES
from qconvert.containers.safetensors import TensorSpec
from qconvert.errors import QConvertError
from qconvert.models import comfyui
from qconvert.models.gguf.model import GgufModel, RestoredModel, Shape
from qconvert.models.roles import ModelInfo

_BY_FAMILY = {
    "Flux": "flux", "Stable Diffusion": "sd1", "SD3": "sd3", "AuraFlow": "aura", "HiDream": "hidream",
    "Cosmos Predict2": "cosmos", "LTX-Video": "ltxv", "Hunyuan Video": "hyvid", "Wan": "wan",
    "Lumina 2 or Z-Image": "lumina2", "Qwen-Image": "qwen_image",
}  # fmt: skip
"""`general.architecture` by the name of a family in `comfyui.DIFFUSION_MODELS`."""
DIFFUSION_ARCHITECTURES = (*_BY_FAMILY.values(), "sdxl")

_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."
_SDXL_MARKERS = ("label_emb.0.0.weight", "add_embedding.linear_1.weight")
_DIFFUSERS_UNET = re.compile(r"up_blocks\.\d+\.attentions\.0\.transformer_blocks\.0\.attn2\.to_k\.weight")
_DIFFUSERS_TRANSFORMER = re.compile(r"(joint_)?transformer_blocks\.0\.norm1_context\.linear\.weight")
_TRAINING_STATE = re.compile(r"\._extra_state$|(^|\.)accum_")

_MAX_SMALL_TENSOR = 1024
_NEEDS_F32 = re.compile(r"norm\w*\.weight$|\.ff_i\.gate\.|pos_embedder\.")
"""Weights that ComfyUI uses directly, rather than through a layer that dequantizes them."""
_IN_BLOCKS = re.compile(r"(?!input_blocks\.0\.)(\w*(blocks|layers)\.\d+|mid(dle)?_block)\.")
"""This leaves out the embedders, the refiners and the final layers."""


def is_layer_weight(name: str, shape: Shape) -> bool:
    """Whether a tensor may have a type other than F32."""
    is_large = len(shape) > 1 and math.prod(shape) > _MAX_SMALL_TENSOR
    return is_large and name.endswith(".weight") and not _NEEDS_F32.search(name)


def is_block_matrix(name: str, shape: Shape) -> bool:
    """Whether a mix quantizes a tensor."""
    return is_layer_weight(name, shape) and len(shape) == 2 and bool(_IN_BLOCKS.match(name))


def describe_diffusion(model: ModelInfo) -> GgufModel | None:
    """The model's GGUF form, or None if it is not a diffusion model. One that ComfyUI-GGUF cannot load is refused."""
    detected = comfyui.identify(model.tensors)
    if (architecture := _architecture(model, detected)) is None:
        return None
    metadata: Metadata = {"general.architecture": architecture}
    placements, dropped, notes = {}, {}, []
    for name, tensor in model.tensors.items():
        if comfyui.reason_to_keep(name, detected, packed=False):
            dropped[name] = "not part of the diffusion model"
            notes = ["Only the diffusion model is in the file. Load its VAE and text encoders separately."]
        elif _TRAINING_STATE.search(name) or not tensor.size:
            dropped[name] = "not used for inference"
        else:
            stored, shape = name.removeprefix(detected.prefix), tensor.shape or (1,)
            # Convolutions hold most of a UNet's weights. As matrices they can be quantized, and are reshaped on use.
            matrix = (shape[0], math.prod(shape[1:]))
            if architecture in ("sd1", "sdxl") and len(shape) == 4 and is_block_matrix(stored, matrix):
                metadata[_ORIGINAL_SHAPE + stored], shape = list(shape), matrix
            placements[name] = renamed(stored, shape)
    return GgufModel(architecture, metadata, placements, dropped, notes=tuple(notes))


def _architecture(model: ModelInfo, detected: comfyui.DetectedModel) -> str | None:
    names = [name.removeprefix(detected.prefix) for name in model.tensors]
    family = detected.family.name if detected.family else None
    if family is None and any(map(_DIFFUSERS_UNET.fullmatch, names)):  # ComfyUI renames a UNet's tensors itself
        family = "Stable Diffusion"
    if family in _BY_FAMILY:
        is_sdxl = family == "Stable Diffusion" and any(marker in names for marker in _SDXL_MARKERS)
        return "sdxl" if is_sdxl else _BY_FAMILY[family]

    supported = f"It loads {', '.join(_BY_FAMILY)}"
    if family is None and ("_class_name" in model.config or any(map(_DIFFUSERS_TRANSFORMER.fullmatch, names))):
        raise QConvertError(
            f"ComfyUI-GGUF cannot load {model.config.get('_class_name', 'this model')} under diffusers' tensor names. "
            f"{supported} under their original names. Convert the single-file checkpoint that ComfyUI uses, "
            "or use --layout native for diffusers."
        )
    if family or detected.prefix:
        raise QConvertError(
            f"ComfyUI-GGUF is not known to load {family or 'this diffusion model'}. {supported}. Use --layout comfyui."
        )
    return None


def is_diffusion(metadata: Metadata, shapes: Mapping[str, Shape]) -> bool:
    """Whether a GGUF file holds a diffusion model. Some tools, such as stable-diffusion.cpp, name no architecture."""
    if metadata.get("general.architecture") in DIFFUSION_ARCHITECTURES:
        return True
    detected = comfyui.identify({name: TensorSpec(name, "F32", shape) for name, shape in shapes.items()})
    return bool(detected.family or detected.prefix)


def restore_diffusion(metadata: Metadata, shapes: Mapping[str, Shape]) -> RestoredModel:
    """A file's tensors, under the names that it has for them and with the shapes that they had before conversion."""
    originals = {}
    for name, shape in shapes.items():
        original = metadata.get(_ORIGINAL_SHAPE + name, list(shape))
        if not math.prod(shape):
            continue
        if not _is_shape(original) or math.prod(original) != math.prod(shape):
            raise QConvertError(
                f"The file is damaged: {_ORIGINAL_SHAPE}{name} does not fit the stored shape {list(shape)}. "
                "Download or convert it again."
            )
        originals[name] = tuple(original)
    notes = tuple(f"{name} is empty, and is left out." for name in shapes if name not in originals)
    return RestoredModel(None, originals, {name: renamed(name, shapes[name]) for name in originals}, notes)


def _is_shape(value: object) -> bool:
    return isinstance(value, list) and len(value) <= MAX_AXES and all(type(n) is int and n > 0 for n in value)
