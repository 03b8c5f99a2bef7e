"""Matches a source model's config and tensors to a GGUF architecture."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from qconvert.checkpoint.placement import Placement
from qconvert.errors import QConvertError
from qconvert.fields import Json
from qconvert.models.architectures import OBSOLETE_BUFFERS
from qconvert.models.gguf.architectures import BY_MODEL_TYPE, WITH_MROPE, WRAPPERS
from qconvert.models.gguf.architectures.base import HEAD, GgufArchitecture
from qconvert.models.gguf.diffusion import describe_diffusion
from qconvert.models.gguf.model import GgufModel, Shape
from qconvert.models.gguf.pooling import pooling_type
from qconvert.models.gguf.settings import Settings, Unsupported
from qconvert.models.roles import ModelInfo

_PREFIXES = re.compile(r"^((model|language_model|transformer|bert)\.)+")
_SYNONYMS = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_SYNONYMS |= {"gamma": "weight", "beta": "bias"}

_VISION, _PREDICTION = "vision tower", "multi-token prediction"
_LEFT_OUT = {
    _VISION: re.compile(r"^(visual|vision_tower|vision_model|multi_modal_projector|image_newline)\b"),
    _PREDICTION: re.compile(r"^mtp\."),
    "buffer that llama.cpp computes": OBSOLETE_BUFFERS,
    "pretraining head": re.compile(r"^(pooler|cls)\."),
    "scale of a quantized KV cache": re.compile(r"\.(k|v|kv)_scale$"),
}


def describe(model: ModelInfo, folder: Path | None) -> GgufModel:
    """The model's GGUF keys, and a place for each tensor. `folder` may hold sentence-transformers' files."""
    if str(model.config.get("model_type")) not in (*BY_MODEL_TYPE, *WRAPPERS) and (found := describe_diffusion(model)):
        return found
    try:
        return _describe(model, folder)
    except Unsupported as error:
        raise QConvertError(f"This model cannot be written as GGUF: {error}. Choose another --layout.") from None


def plain_name(name: str) -> str:
    """A tensor's name without the prefixes and spellings in which checkpoints of one model differ."""
    return ".".join(_SYNONYMS.get(part, part) for part in _PREFIXES.sub("", name).split("."))


def _describe(model: ModelInfo, folder: Path | None) -> GgufModel:
    row, config = _text_model(model.config)
    sources: dict[str, str] = {}
    for name in model.tensors:
        if (other := sources.setdefault(plain_name(name), name)) != name:
            raise Unsupported(f"{other} and {name} are two names for one tensor")
    shapes = {plain: model.tensors[name].shape for plain, name in sources.items()}
    if len(embedding := shapes.get(plain_name(row.embedding), ())) != 2:
        raise Unsupported(f"it has no matrix {row.embedding}")
    architecture = row(config | {"vocab_size": embedding[0]}, shapes)
    keys = architecture.metadata()
    if (pooling := pooling_type(folder, architecture.config)) is not None:
        keys["pooling_type"] = pooling
    elif row.head == "none":
        architecture.notes.append("The model names no pooling, so give llama.cpp one, such as --pooling mean.")

    dropped = {}
    if _drops_head(row, model.config, shapes, generates=pooling is None):
        dropped[HEAD] = "copy of the tied embedding"
    placements = _place(architecture, {name: shape for name, shape in shapes.items() if name not in dropped}, sources)
    for name in shapes:
        if name not in placements and name not in dropped:
            dropped[name] = _reason_to_drop(name, sources[name], architecture)
    if _VISION in dropped.values():
        architecture.notes.append("Only the text model is written, so the file takes no images.")
    if _PREDICTION in dropped.values():
        architecture.notes.append("The layers for multi-token prediction are left out.")
    metadata = {f"{row.name}.{key}": value for key, value in keys.items()}
    return GgufModel(
        row.name,
        {"general.architecture": row.name} | metadata,
        {sources[name]: placement for name, placement in placements.items()},
        {sources[name]: reason for name, reason in dropped.items()},
        architecture.constants,
        tuple(architecture.notes),
    )


def _text_model(config: Json) -> tuple[type[GgufArchitecture], Json]:
    if "model_type" not in config:
        raise Unsupported(
            "it has no config.json with a model_type, and is not a diffusion model that ComfyUI-GGUF loads"
        )
    model_type = described = str(config["model_type"])
    if model_type in WRAPPERS:
        if text := Settings(config).section("text_config"):  # Qwen2-VL's first configs have none.
            config = text | {"vision_config": config.get("vision_config")}
        named = text.get("model_type", model_type)
        model_type = WRAPPERS[model_type] if named == model_type else str(named)
        described = f"{model_type}, in {described},"
    if model_type not in BY_MODEL_TYPE:
        known = sorted({*WRAPPERS, *(name for name in BY_MODEL_TYPE if not name.endswith("_text"))})
        raise Unsupported(f"the architecture {described} is not supported. These are: {', '.join(known)}")
    row = BY_MODEL_TYPE[model_type]
    return WITH_MROPE.get(model_type, row) if "mrope_section" in config else row, config


def _drops_head(row: type[GgufArchitecture], config: Json, names: Collection[str], generates: bool) -> bool:
    """Whether the source's head is a copy of the embedding. Raises if llama.cpp would then use the wrong matrix."""
    scopes = (config, Settings(config).section("text_config"))
    stated = [scope["tie_word_embeddings"] for scope in scopes if scope.get("tie_word_embeddings") is not None]
    # The two scopes of a vision-language model may disagree. Then the tensors decide.
    tied = all(stated) if stated else row.defaults.get("tie_word_embeddings", False)
    may_be_tied = tied or any(stated) or (not stated and config["model_type"] == "mistral3")
    if HEAD in names and row.head == "tied" and not tied:
        raise Unsupported(f"it has its own {HEAD}, and llama.cpp always uses the embedding for {row.name}")
    if HEAD not in names and row.head == "required":
        raise Unsupported(f"it has no {HEAD}, and llama.cpp cannot use the embedding for {row.name}")
    if HEAD not in names and row.head != "none" and generates and not may_be_tied:
        raise Unsupported(f"it has no {HEAD}, although its config does not tie that to the embedding")
    return HEAD in names and bool(tied) and row.head != "required"


def _place(
    architecture: GgufArchitecture, shapes: Mapping[str, Shape], sources: Mapping[str, str]
) -> dict[str, Placement]:
    placements = {}
    for tensor in architecture.tensors():
        name = plain_name(tensor.name)
        if name not in shapes:
            if not tensor.optional:
                raise Unsupported(f"it lacks the tensor {tensor.name}")
        elif shapes[name] != tensor.shape:
            raise Unsupported(f"{sources[name]} is {list(shapes[name])}, but its config implies {list(tensor.shape)}")
        else:
            placements[name] = tensor.placement
    return placements


def _reason_to_drop(name: str, source: str, architecture: GgufArchitecture) -> str:
    for reason, pattern in _LEFT_OUT.items():
        if pattern.search(name):
            return reason
    layer = re.match(r"layers\.(\d{1,6})\.", name)
    if layer and architecture.name == "deepseek2" and int(layer[1]) >= architecture.layers:
        return _PREDICTION
    raise Unsupported(f"llama.cpp's {architecture.name} has no place for the tensor {source}")
