"""Infers each tensor's role, and whether it is quantized by default, from names, shapes and config.json."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from qconvert.checkpoint.entry import COLUMNS_LAST, ROWS_FIRST, TRANSPOSED
from qconvert.containers.dtypes import FLOAT_DTYPES
from qconvert.containers.safetensors import TensorSpec
from qconvert.fields import Json
from qconvert.models.architectures import ARCHITECTURES, CONV1D_MODULES, architecture_of

_SMALL_CONVOLUTION, _SMALL_FRACTION = 2**17, 0.03
EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


class ModelInfo:
    """Facts about the whole checkpoint that a rule may need."""

    def __init__(self, tensors: Mapping[str, TensorSpec], config: Json | None) -> None:
        self.tensors = tensors
        self.config = config or {}
        self.architecture = architecture_of({"model_type": self.setting("model_type")})
        self.rules: dict[object, Rule] = {}
        """The cache of `rule_for`."""

    @property
    def known(self) -> bool:
        """Whether the architecture table has a row for this model, and for the text model in a generic wrapper."""
        text_config = self.config.get("text_config")
        if self.architecture.wraps_text_model and isinstance(text_config, dict):
            return str(text_config.get("model_type")) in ARCHITECTURES
        return str(self.setting("model_type")) in ARCHITECTURES

    def setting(self, *keys: str) -> object:
        """The value of the first of `keys` that is set in the config, or else in its `text_config`.

        A whole number is an int, even if it is written as 64.0 or "64".
        """
        text = self.config.get("text_config")
        scopes = [self.config, text if isinstance(text, dict) else {}]
        value = next((scope[key] for scope in scopes for key in keys if scope.get(key) is not None), None)
        whole = re.fullmatch(r"([0-9]{1,15})(\.0*)?", str(value).strip()) if isinstance(value, float | str) else None
        return int(whole[1]) if whole else value

    @cached_property
    def has_conv1d(self) -> bool:
        """GPT-2's Conv1D shares module names with other models' Linear, but its weights are [in, out]."""
        expanding = [t.shape for name, t in self.tensors.items() if name.endswith("c_fc.weight") and len(t.shape) == 2]
        expanding += [
            t.shape for name, t in self.tensors.items() if name.endswith("c_attn.weight") and len(t.shape) == 2
        ]
        if known := [rows < columns for rows, columns in expanding if rows != columns]:
            return known[0]
        return self.architecture.conv1d

    @cached_property
    def generates_text(self) -> bool:
        return any(re.search(r"(^|\.)(lm_head|embed_tokens|tok_embeddings|wte)\.", name) for name in self.tensors)

    @cached_property
    def has_experts(self) -> bool:
        return any("experts." in name for name in self.tensors)

    @cached_property
    def expert_stacks(self) -> dict[str, list[TensorSpec]]:
        """The fused experts of each layer."""
        stacks = defaultdict(list)
        for tensor in self.tensors.values():
            if _FUSED_EXPERTS(tensor, self) and "bias" not in tensor.name:
                stacks[_parent_module(tensor.name)].append(tensor)
        return stacks

    @cached_property
    def max_kept_convolution(self) -> int:
        """The size up to which convolutions are kept, chosen so that they total a small fraction of the model.

        These early, narrow layers cause most of a vision model's error, and hold almost none of its bytes.
        """
        sizes = Counter(t.size for t in self.tensors.values() if len(t.shape) == 4 and t.size <= _SMALL_CONVOLUTION)
        budget, largest = _SMALL_FRACTION * sum(tensor.size for tensor in self.tensors.values()), 0
        for size, count in sorted(sizes.items()):
            if (budget := budget - size * count) < 0:
                break
            largest = size
        return largest

    @cached_property
    def has_denoiser(self) -> bool:
        """Whether this is a single-file diffusion checkpoint, which may also contain a VAE and text encoders."""
        return any(re.match(r"(model\.)?diffusion_model\.|(unet|transformer)\.", name) for name in self.tensors)

    @cached_property
    def has_weight_suffixes(self) -> bool:
        return any(name.endswith("weight") for name in self.tensors)


Predicate = Callable[[TensorSpec, ModelInfo], object]


def _named(pattern: str) -> Predicate:
    """Matches whole dot-separated parts of a name, so that `gate` does not match `gate_proj`."""
    regex = re.compile(rf"(^|\.)({pattern})(\.|$)", re.IGNORECASE)
    return lambda tensor, _: regex.search(tensor.name)


def _all(*tests: Predicate) -> Predicate:
    return lambda tensor, model: all(test(tensor, model) for test in tests)


def _ndim(*counts: int) -> Predicate:
    return lambda tensor, _: len(tensor.shape) in counts


def _outside_blocks(tensor: TensorSpec, _: ModelInfo) -> bool:
    return len(tensor.shape) == 2 and not re.search(r"(^|\.)\d+\.", tensor.name)


def _is_vocab_sized(tensor: TensorSpec, model: ModelInfo) -> bool:
    rows, columns = tensor.shape
    if isinstance(tokens := model.setting("vocab_size"), int):
        return tokens <= rows <= tokens * 1.02 and rows != columns
    return rows >= 20_000 and rows >= 6 * columns


def _experts_inputs_first(tensor: TensorSpec, model: ModelInfo) -> bool:
    """Whether fused experts are [experts, in, out], as in a few models, rather than [experts, out, in].

    One stack may be square, so a layer's up and down projections are compared. If the up projection includes the
    gate, it is twice as wide, and the shapes decide. Otherwise the hidden size or the architecture table does.
    """
    stacks = model.expert_stacks[_parent_module(tensor.name)]
    for (rows, columns), down in itertools.permutations(dict.fromkeys(stack.shape[1:] for stack in stacks), 2):
        if down in ((columns, rows / 2), (columns / 2, rows)):
            return down[0] != columns
    hidden = model.setting("hidden_size", "d_model")
    for stack in sorted(stacks, key=lambda stack: bool(_DOWN_PROJECTION(stack, model))):
        rows, columns = stack.shape[:0:-1] if _DOWN_PROJECTION(stack, model) else stack.shape[1:]
        if (rows == hidden) != (columns == hidden):
            return rows == hidden
    return model.architecture.experts_inputs_first


def _parent_module(name: str) -> str:
    return name.removesuffix(".weight").rpartition(".")[0]


@dataclass(frozen=True)
class Rule:
    role: str
    kept: str | None
    """Why such a tensor is kept by default, or None to quantize it."""
    test: Predicate
    quantizable: bool = True
    """Whether --set can force it to be quantized."""


_VOCABULARY = _named(r"(embed_tokens|embed_in|embed_out|tok_embeddings|word_embeddings|wte|lm_head)\.weight$")
_EXPERTS = _named(r"\w*experts?")
_FUSED_EXPERTS = _all(_ndim(3), _named(r"\w*experts?|\w*moe|(in|out)put_linear"))
_DOWN_PROJECTION = _named(r"(down\w*|out(put)?_(linear|proj)|c_proj|(linear_)?fc2|\w*w2|wo|w_out)([._]weight)?$")
_CONV1D = _all(_ndim(2), _named(CONV1D_MODULES), lambda _, model: model.has_conv1d)

# The first rule that matches decides.
RULES = (
    Rule("data", "not a 16-, 32- or 64-bit float", lambda t, _: t.dtype not in FLOAT_DTYPES, quantizable=False),
    Rule("data", "empty", lambda t, _: t.size == 0, quantizable=False),
    Rule("bias", "bias or mask", _named(r"\w*(bias|mask)$"), quantizable=False),
    Rule("norm", "norm", _named(r"(\w*norm\w*|ln(_\w+|\d*)|bn\d*)\.(weight|gamma|beta|scale)$"), quantizable=False),
    Rule("vector", "vector or scalar", _ndim(0, 1), quantizable=False),
    Rule("autoencoder", "autoencoder beside a denoiser", _all(
        _named(r"^(first_stage_model|(audio_)?vae|vocoder)"), lambda _, model: model.has_denoiser
    )),
    Rule("head", "output head", _named(
        r"lm_head|embed_out|classifier|score|qa_outputs|pooler|output_layer|^(output|head|proj_out|cls)"
    )),
    Rule("embedding", "embedding", _named(
        r"(\w*embed(dings?(_\d+|_table)?|_\w+)?|\w*emb|(row|column)_embedder|wte|wpe|shared|pe_k"
        r"|relative_attention_bias|codebook)(\.\d+)?\.weight$"
    )),
    Rule("embedding", "embedding", _all(_outside_blocks, _is_vocab_sized)),
    Rule("head", "output head", _all(_outside_blocks, lambda t, model: t.shape[0] == model.setting("num_classes"))),
    Rule("router", "router of experts", _named(r"router|shared_expert_gate|(mlp|\w*moe|ffn|feed_forward)\.gate")),
    Rule("router", "router of experts", _all(_named("gate"), lambda _, model: model.has_experts)),
    Rule("vision", "vision or audio tower of a language model", _all(
        _named(
            r"(\w+_)?vision(_\w+)?|visual|(audio|image|video)_(tower|embed)|embed_(vision|audio)|connector"
            r"|\w*(modal|mm|vit\w*)_projector|(language|image_to_text)_projection|qformer"
            r"|^(model\.)?(projector|aligner|resampler|vpm|mlp1|vqmodel|(deepstack_)?merger(_list)?)"
        ),
        lambda _, model: model.generates_text,
    )),
    Rule("linear", "T5's wo, which overflows in float16", _all(
        _named(r"DenseReluDense\.wo"), lambda t, _: t.dtype == "F16"
    )),
    Rule("expert", None, _FUSED_EXPERTS),
    Rule("parameter", "not a layer's weight", lambda t, model: (
        model.has_weight_suffixes and "weight" not in t.name.rpartition(".")[2]
    )),
    Rule("convolution", "input or depthwise convolution", lambda t, _: len(t.shape) > 2 and t.shape[1] <= 4),
    Rule("small", "too small to gain from", lambda t, _: t.shape[0] < 8 or math.prod(t.shape[1:]) < 16),
    Rule("convolution", "one of the smallest convolutions", lambda t, model: (
        len(t.shape) == 4 and t.size <= model.max_kept_convolution
    )),
    Rule("convolution", None, lambda t, _: len(t.shape) > 2),
    Rule("expert", None, _EXPERTS),
    Rule("linear", None, lambda *_: True),
)  # fmt: skip


def rule_for(tensor: TensorSpec, model: ModelInfo) -> Rule:
    key = EXPERT_NUMBER.sub("", tensor.name), tensor.dtype, tensor.shape  # a layer's experts share their rule
    if key not in model.rules:
        model.rules[key] = next(rule for rule in RULES if rule.test(tensor, model))
    return model.rules[key]


def is_vocabulary_matrix(tensor: TensorSpec, model: ModelInfo) -> bool:
    """Whether this is the token embedding or the output head, which have a row for each token."""
    if len(tensor.shape) != 2 or rule_for(tensor, model).role not in ("embedding", "head"):
        return False
    return bool(_VOCABULARY(tensor, model)) or _is_vocab_sized(tensor, model)


def is_tied_embedding(tensor: TensorSpec, model: ModelInfo) -> bool:
    """Whether this is a token embedding that the model also uses as its output head."""
    if not is_vocabulary_matrix(tensor, model) or rule_for(tensor, model).role != "embedding":
        return False
    if (tied := model.setting("tie_word_embeddings")) is not None:
        return bool(tied) and (model.generates_text or "shared.weight" in model.tensors)
    return model.generates_text and not any(name.endswith("lm_head.weight") for name in model.tensors)


def view_for(tensor: TensorSpec, model: ModelInfo) -> str:
    """How to view a tensor as an [out, in] matrix, so that groups run along the input dimension."""
    if _FUSED_EXPERTS(tensor, model):
        return TRANSPOSED if _experts_inputs_first(tensor, model) else COLUMNS_LAST
    return TRANSPOSED if _CONV1D(tensor, model) else ROWS_FIRST
