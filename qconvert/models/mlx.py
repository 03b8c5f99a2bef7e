"""How mlx-lm names and arranges each family's tensors, and the way back to transformers' names.

mlx-lm rearranges a transformers checkpoint as it loads it, but for most families only an unquantized one. qconvert
therefore stores tensors as mlx-lm's modules hold them, which is also what `mlx_lm.convert` does.
"""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from qconvert.checkpoint.entry import TRANSPOSED
from qconvert.checkpoint.placement import Piece, Placement, renamed
from qconvert.containers.safetensors import TensorSpec
from qconvert.errors import QConvertError
from qconvert.fields import Json
from qconvert.models.architectures import CONV1D_MODULES, OBSOLETE_BUFFERS
from qconvert.models.roles import ModelInfo, view_for

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Experts:
    """mlx-lm holds each projection of a layer's experts as one tensor [experts, out, in]."""

    module: str = "switch_mlp"
    """What takes the place of `experts` in the names."""
    published: str = "separate"
    """The form in the family's own checkpoints: "separate", "fused" ([experts, out, in]) or "transposed"."""
    projections: Mapping[str, str] = field(default_factory=dict)
    """mlx-lm's name for each projection that it renames."""


@dataclass(frozen=True)
class Family:
    prefixes: tuple[tuple[str, str], ...] = ()
    """Pairs of a prefix in transformers and its replacement in mlx-lm. In each direction, the first match applies."""
    experts: Experts | None = None
    shifted_norms: bool = False
    """Whether mlx-lm stores 1 + weight for the norms that multiply by that."""
    tied_by_default: bool = False
    """Whether the head is the embedding if the config does not say."""
    plain_router: bool = False
    """Whether the router's weight is a bare array, which mlx-lm cannot quantize."""
    splits_kv_b_proj: bool = False
    """Whether mlx-lm splits kv_b_proj by heads, into a transposed `embed_q` and an `unembed_out`."""


_TEXT_MODEL = "language_model.model."
_UNCHANGED = ("language_model.", "language_model.")
_NESTED = (("model.language_model.", _TEXT_MODEL), _UNCHANGED, ("", "language_model."))
_QWEN_NESTED = (_NESTED[0], ("lm_head.", "language_model.lm_head."), *_NESTED[1:])
_LLAVA = (_UNCHANGED, *_NESTED)
_GEMMA4_EXPERTS = Experts("experts.switch_glu", "fused")

FAMILIES = {
    **dict.fromkeys(
        ["llama", "mistral", "ministral3", "qwen2", "qwen3", "phi", "phi3", "ernie4_5", "glm4", "granite",
         "helium", "nemotron", "olmo2", "olmo3", "seed_oss", "smollm3", "stablelm", "starcoder2"],
        Family(),
    ),
    **dict.fromkeys(["gemma", "gemma2", "gemma3_text", "cohere", "cohere2"], Family(tied_by_default=True)),
    "gpt2": Family((("transformer.", "model."), ("", "model.")), tied_by_default=True),
    "gemma3": Family(_LLAVA, tied_by_default=True),
    "gemma4": Family(_QWEN_NESTED, _GEMMA4_EXPERTS, tied_by_default=True),
    "gemma4_text": Family(experts=_GEMMA4_EXPERTS, tied_by_default=True),
    "mistral3": Family(_LLAVA),
    "mixtral": Family(experts=Experts(projections={"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"})),
    **dict.fromkeys(["qwen2_moe", "qwen3_moe"], Family(experts=Experts())),
    "qwen3_next": Family(experts=Experts(), shifted_norms=True),
    "qwen3_5": Family(_QWEN_NESTED, shifted_norms=True),
    "qwen3_5_moe": Family(_QWEN_NESTED, Experts(published="fused"), shifted_norms=True),
    "qwen3_vl": Family(_QWEN_NESTED),
    "qwen3_vl_moe": Family(_QWEN_NESTED, Experts(published="transposed")),
    "llama4": Family(experts=Experts("experts", "transposed")),
    "gpt_oss": Family(experts=Experts("experts", "transposed")),
    **dict.fromkeys(["deepseek_v2", "glm4_moe"], Family(experts=Experts(), plain_router=True)),
    "deepseek_v3": Family(experts=Experts(), plain_router=True, splits_kv_b_proj=True),
    "nemotron_h": Family(experts=Experts(projections={"up_proj": "fc1", "down_proj": "fc2"}), plain_router=True),
}  # fmt: skip
"""By `model_type` in config.json."""

_OTHER_MODALITIES = re.compile(
    r"(model\.)?(visual|vision_(tower|model|embedder)|multi_modal_projector|audio_tower|embed_(vision|audio))\."
)
_SHIFTED_NORMS = re.compile(r"(input_layernorm|post_attention_layernorm|model\.norm|\.[qk]_norm)\.weight$")
_CONV1D_WEIGHT = re.compile(rf"\.({CONV1D_MODULES})\.weight$")
_SEPARATE_EXPERT = re.compile(r"(.+)\.experts\.(\d+)\.(\w+)\.weight")
_FUSED_EXPERTS = re.compile(r"(.+)\.experts\.(gate_up|down)_proj(_bias)?")


def family_of(config: Json) -> Family | None:
    return FAMILIES.get(str(config.get("model_type")))


def reason_to_drop(name: str, model: ModelInfo) -> str | None:
    """Why mlx-lm's model has no place for a tensor, if so."""
    if not (family := family_of(model.config)):
        return None
    if _OTHER_MODALITIES.match(name):
        return "mlx-lm runs only the text model"
    if OBSOLETE_BUFFERS.search(name):
        return "a buffer that mlx-lm computes"
    tied = model.setting("tie_word_embeddings")
    if name.endswith("lm_head.weight") and (family.tied_by_default if tied is None else tied):
        return "tied to the embedding"
    layers, shared = model.setting("num_hidden_layers"), model.setting("num_kv_shared_layers")
    match = re.search(r"\.layers\.(\d+)\.(self_attn\.[kv]_)?", name)
    if match and isinstance(layers, int):
        if int(match[1]) >= layers:
            return "mlx-lm does not use multi-token prediction"
        if match[2] and isinstance(shared, int) and int(match[1]) >= layers - shared:
            return "its layer reuses the keys and values of an earlier one"
    return "mlx-lm does not use multi-token prediction" if re.search(r"(^|\.)mtp\.", name) else None


def is_arranged(model: ModelInfo) -> bool:
    """Whether mlx-lm has already rearranged these tensors, so that doing it again would change the model."""
    return bool(family_of(model.config)) and any(
        re.search(r"\.(switch_mlp|switch_glu|embed_q|experts\.gate_proj)\.|^model\.wte\.", name)
        or (name.endswith(".conv1d.weight") and tensor.shape[1:2] != (1,))
        for name, tensor in model.tensors.items()
    )


def placements(model: ModelInfo) -> dict[str, Placement]:
    """The placement of each tensor that mlx-lm uses, and does not store as it is."""
    if not (family := family_of(model.config)):
        return {}
    tensors = [tensor for name, tensor in model.tensors.items() if tensor.size and not reason_to_drop(name, model)]
    separate = (_SEPARATE_EXPERT.fullmatch(_mlx_name(tensor.name, family)) for tensor in tensors)
    stack_sizes = Counter((match[1], match[3]) for match in separate if match)
    found = {tensor.name: _placement(tensor, family, model, stack_sizes) for tensor in tensors}
    return {name: place for name, place in found.items() if place != renamed(name, model.tensors[name].shape)}


def _mlx_name(name: str, family: Family) -> str:
    return next((new + name.removeprefix(old) for old, new in family.prefixes if name.startswith(old)), name)


def _source_name(name: str, family: Family) -> str:
    return next((old + name.removeprefix(new) for old, new in family.prefixes if name.startswith(new)), name)


def _placement(
    tensor: TensorSpec, family: Family, model: ModelInfo, stack_sizes: Mapping[tuple[str, str], int]
) -> Placement:
    name, shape, experts = _mlx_name(tensor.name, family), tensor.shape, family.experts
    if experts and len(shape) == 2 and (match := _SEPARATE_EXPERT.fullmatch(name)):
        layer, number, projection = match.groups()
        stack = f"{layer}.{experts.module}.{experts.projections.get(projection, projection)}.weight"
        if int(number) >= (count := stack_sizes[layer, projection]):
            raise QConvertError(f"The model has {tensor.name}, but not all experts before it. Give its whole folder.")
        return Placement((Piece(stack, (count, *shape), shape[:1], start=int(number) * shape[0]),), shape[1])
    if experts and (match := _FUSED_EXPERTS.fullmatch(name)) and len(shape) == (2 if match[3] else 3):
        return _fused_placement(tensor, f"{match[1]}.{experts.module}", match[2].split("_"), model)
    if view_for(tensor, model) == TRANSPOSED and len(shape) == 2:
        return replace(renamed(name, shape[::-1]), transposed=True)
    if name.endswith(".conv1d.weight") and len(shape) == 3 and shape[1] == 1:  # MLX puts the input channel last
        return renamed(name, (shape[0], shape[2], 1))
    if family.shifted_norms and _SHIFTED_NORMS.search(name):
        return replace(renamed(name, shape), values="plus-one")
    return renamed(name, shape)


def _fused_placement(tensor: TensorSpec, module: str, projections: list[str], model: ModelInfo) -> Placement:
    """Splits the weights or biases of fused experts into one stack for each projection."""
    is_bias = len(tensor.shape) == 2
    transposed = not is_bias and view_for(tensor, model) == TRANSPOSED
    experts, rows, *inputs = (tensor.shape[0], *tensor.shape[:0:-1]) if transposed else tensor.shape
    outputs = rows // len(projections)
    stride, spacing = (len(projections), 1) if model.architecture.interleaved_experts else (1, outputs)
    pieces = (
        Piece(
            f"{module}.{projection}_proj.{'bias' if is_bias else 'weight'}",
            (experts, outputs, *inputs),
            (experts, outputs),
            (rows, stride),
            first=index * spacing,
        )
        for index, projection in enumerate(projections)
    )
    return Placement(tuple(pieces), inputs[0] if inputs else 1, transposed)


def restore(stored: Mapping[str, Shape], config: Json) -> dict[str, tuple[Shape, Placement]]:
    """The shape and placement of each tensor of the original model, by its name there.

    `stored` has the dequantized shape of each tensor in an MLX checkpoint. Raises ValueError if they do not fit.
    """
    if not (family := family_of(config)):
        return {name: (shape, renamed(name, shape)) for name, shape in stored.items()}
    stored = {name: shape for name, shape in stored.items() if not _OTHER_MODALITIES.match(name)}
    shapes = {_source_name(name, family): shape for name, shape in _unstacked(stored, family).items()}
    for name, shape in shapes.items():
        if config["model_type"] == "gpt2" and _CONV1D_WEIGHT.search(name):
            shapes[name] = shape[::-1]
        elif name.endswith(".conv1d.weight") and len(shape) == 3:
            shapes[name] = shape[0], shape[2], shape[1]
    found = placements(ModelInfo({name: TensorSpec(name, "F32", shape) for name, shape in shapes.items()}, config))
    restored = {}
    for name, shape in shapes.items():
        placement = found.get(name)
        if placement is None or (_SEPARATE_EXPERT.fullmatch(name) and name in stored):  # as older releases left them
            placement = renamed(_mlx_name(name, family), shape)
        restored[name] = shape, placement
    if family.splits_kv_b_proj:
        _join_kv_b_proj(restored)
    pieces = {(piece.name, piece.shape) for _, placement in restored.values() for piece in placement.pieces}
    if misfits := sorted(pieces ^ stored.items()):
        raise ValueError(f"{misfits[0][0]} is missing, or is not as mlx-lm stores it for {config['model_type']}")
    return restored


def _unstacked(stored: Mapping[str, Shape], family: Family) -> dict[str, Shape]:
    """The shapes with the experts in the form that the family's own checkpoints have."""
    if not (experts := family.experts):
        return dict(stored)
    stack = re.compile(rf"(.+)\.{re.escape(experts.module)}\.(\w+)\.(weight|bias)")
    source_projections = {new: old for old, new in experts.projections.items()}
    shapes = {}
    for name, shape in stored.items():
        if not (match := stack.fullmatch(name)) or len(shape) != (3 if match[3] == "weight" else 2):
            shapes[name] = shape
            continue
        parent, projection = f"{match[1]}.experts", source_projections.get(match[2], match[2])
        if experts.published == "separate":
            shapes |= {f"{parent}.{number}.{projection}.{match[3]}": shape[1:] for number in range(shape[0])}
            continue
        if projection != "down_proj":
            projection, shape = "gate_up_proj", (shape[0], 2 * shape[1], *shape[2:])
        if experts.published == "transposed":
            shape = shape[0], *shape[:0:-1]
        shapes[f"{parent}.{projection}{'_bias' * (match[3] == 'bias')}"] = shape
    return shapes


def _join_kv_b_proj(restored: dict[str, tuple[Shape, Placement]]) -> None:
    """For each head, kv_b_proj has the rows of its keys and then those of its values."""
    for name in [name for name in restored if name.endswith(".embed_q.weight")]:
        values_name = name.replace("embed_q", "unembed_out")
        keys_shape, values_shape = restored.pop(name)[0], restored.pop(values_name, [()])[0]
        if len(keys_shape) != 3 or len(values_shape) != 3:
            raise ValueError(f"{name} and {values_name} are not both stacks of matrices")
        (heads, rank, keys), values = keys_shape, values_shape[1]
        strides = keys + values, 1
        pieces = (
            Piece(name, keys_shape, (heads, keys), strides, transposed=True),
            Piece(values_name, (heads, values, rank), (heads, values), strides, first=keys),
        )
        restored[name.replace("embed_q", "kv_b_proj")] = (heads * (keys + values), rank), Placement(pieces, rank)
