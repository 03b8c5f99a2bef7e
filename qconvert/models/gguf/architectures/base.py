"""What every architecture provides. One list of tensors and one table of keys serve both directions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Literal

from qconvert.checkpoint.placement import Placement, renamed
from qconvert.fields import Json
from qconvert.models.gguf.model import Shape
from qconvert.models.gguf.settings import Settings

HEAD = "lm_head.weight"
GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu")
"""llama.cpp computes the tanh approximation for all of them."""
MAX_LAYERS = 512
"""llama.cpp's limit."""

_FLOAT_KEYS = ("epsilon", "softcapping", "scale")


@dataclass(frozen=True)
class ModelTensor:
    """A tensor under the name and shape that published checkpoints have."""

    name: str
    shape: Shape
    placement: Placement
    optional: bool = False


class GgufArchitecture:
    """A subclass describes one of transformers' models, and an instance holds one config of it."""

    name: ClassVar[str]
    """`general.architecture`."""
    model_types: ClassVar[tuple[str, ...]]
    restored_as: ClassVar[str | None] = None
    """The `model_type` of a restored config, if it is not the first of those."""
    model_class: ClassVar[str]
    defaults: ClassVar[Json]
    """What transformers assumes for the settings that a config leaves out."""
    aliases: ClassVar[dict[str, str]] = {}
    """Other names of settings, and the name that is used here."""
    keys: ClassVar[dict[str, str]] = {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
    }
    """The GGUF keys that are simply a setting's value."""
    fixed: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Settings for which llama.cpp has no key, and the values that it implements."""
    embedding: ClassVar[str] = "model.embed_tokens.weight"
    head: ClassVar[Literal["optional", "required", "tied", "none"]] = "optional"
    """Whether llama.cpp takes an `output.weight`. Without one it uses the embedding."""

    def __init__(self, config: Json, shapes: Mapping[str, Shape]) -> None:
        """`shapes` are those of the tensors that exist, in the source or the GGUF file."""
        self.config = Settings(self.defaults | {self.aliases.get(key, key): value for key, value in config.items()})
        self.shapes = shapes
        self.notes: list[str] = []
        self.constants: dict[str, tuple[float, ...]] = {}
        self.vocabulary = self.config.count("vocab_size")
        self.layers = self.config.count(self.keys["block_count"], most=MAX_LAYERS)
        self.hidden = self.config.count(self.keys["embedding_length"])
        self.context = self.config.count(self.keys["context_length"])
        self.heads = self.config.count(self.keys["attention.head_count"])

    def tensors(self) -> Iterator[ModelTensor]:
        raise NotImplementedError

    def metadata(self) -> Json:
        """The keys, without the architecture's name. It also checks the config, and sets `notes` and `constants`."""
        for setting, allowed in self.fixed.items():
            self.config.require(setting, *allowed)
        return {key: _read(self.config, setting, key) for key, setting in self.keys.items()}

    @classmethod
    def recognizes(cls, architecture: str, file: Settings) -> bool:
        """Whether a file holds this model. Several of transformers' models may share a GGUF architecture."""
        return architecture == cls.name

    @classmethod
    def recover(cls, file: Settings, shapes: Mapping[str, Shape]) -> Json:
        """The inverse of `metadata`."""
        return {setting: _read(file, key, key) for key, setting in cls.keys.items()}

    def stored_name(self, name: str) -> str:
        stored = self._name_map.get_name(name, try_suffixes=(".weight", ".bias"))
        assert stored, name
        return str(stored)

    def whole(self, name: str, *shape: int) -> ModelTensor:
        """A tensor that is only renamed."""
        return ModelTensor(name, shape, renamed(self.stored_name(name), shape))

    def biased(self, module: str, *shape: int) -> tuple[ModelTensor, ModelTensor]:
        """The weight and the bias of a linear layer or a LayerNorm."""
        return self.whole(f"{module}.weight", *shape), self.whole(f"{module}.bias", shape[0])

    def output_head(self) -> ModelTensor:
        return replace(self.whole(HEAD, self.vocabulary, self.hidden), optional=self.head != "required")

    @cached_property
    def _name_map(self) -> Any:
        import gguf

        architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == self.name)
        return gguf.get_tensor_name_map(architecture, self.layers)


def _read(settings: Settings, name: str, key: str) -> int | float:
    return settings.number(name) if key.endswith(_FLOAT_KEYS) else settings.count(name)
