"""Finding the checkpoint's tensors for the names in an adapter, which are those of a loaded model."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from qconvert.containers.safetensors import TensorSpec
from qconvert.errors import require_extra, transformers_errors
from qconvert.fields import Json
from qconvert.readers.lora.adapter import AdapterConfig

HEAD_WEIGHT = re.compile(r"(^|\.)(score|classifier)(\.out_proj)?\.weight$")
"""The last matrix of a classification head, which has a row for each label."""
_AUTO_CLASSES = {
    "CAUSAL_LM": "FOR_CAUSAL_LM_MAPPING",
    "SEQ_2_SEQ_LM": "FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "SEQ_CLS": "FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "TOKEN_CLS": "FOR_TOKEN_CLASSIFICATION_MAPPING",
    "QUESTION_ANS": "FOR_QUESTION_ANSWERING_MAPPING",
    "FEATURE_EXTRACTION": "MAPPING",
}
"""For each of peft's task types, the name of transformers' table of model classes."""


class Piece(NamedTuple):
    """A checkpoint's tensor that is all of a model's tensor, or some rows of one of its experts."""

    name: str
    expert: int | None = None
    first_row: int = 0


class ModelTensor(NamedTuple):
    shape: tuple[int, ...]
    pieces: tuple[Piece, ...]
    """Empty if the model has the tensor and the checkpoint does not, such as a new classification head."""


@dataclass(frozen=True)
class ModelNames:
    tensors: Mapping[str, ModelTensor]
    """By the model's names."""
    model_class: str | None = None
    unused: frozenset[str] = frozenset()
    """The checkpoint's tensors that this class has no place for."""
    rename: Callable[[str], str] = field(default=str)
    """Gives today's name for one from an older version of transformers."""

    def find(self, name: str) -> ModelTensor | None:
        return self.tensors.get(name) or self.tensors.get(self.rename(name))

    @cached_property
    def stacks(self) -> dict[str, list[str]]:
        """Each module's 3-D parameters, in the order in which experts modules define them."""
        found = defaultdict(list)
        for name in sorted(self.tensors, key=lambda name: ("down" in name.rpartition(".")[2], name)):
            if len(self.tensors[name].shape) == 3 and not name.endswith(".weight"):
                found[name.rpartition(".")[0]].append(name)
        return dict(found)


def candidate_names(tensors: Mapping[str, TensorSpec], config: Json, adapter: AdapterConfig) -> Iterator[ModelNames]:
    """The checkpoint's own names, and then those of each class that the adapter may have been trained on.

    Only the latter import transformers.
    """
    yield ModelNames({name: ModelTensor(tensor.shape, (Piece(name),)) for name, tensor in tensors.items()})
    if "model_type" not in config:
        return
    require_extra("transformers", "Matching this adapter's tensor names to its base model")
    import transformers

    for name in dict.fromkeys([*(config.get("architectures") or ()), trained_class(config, adapter)]):
        if hasattr(transformers, str(name)):
            with transformers_errors(f"transformers cannot build {name} from the base model's config"):
                names = _names_in(getattr(transformers, str(name)), tensors, config)
            yield names


def trained_class(config: Json, adapter: AdapterConfig) -> str | None:
    """The name of the transformers class that the adapter was trained on, if its config tells."""
    from transformers.models.auto import modeling_auto

    if task := _AUTO_CLASSES.get(str(adapter.task_type)):
        name: str | None = getattr(modeling_auto, f"MODEL_{task}_NAMES").get(config.get("model_type"))
        return name
    return (adapter.auto_mapping or {}).get("base_model_class")


def _names_in(cls: Any, tensors: Mapping[str, TensorSpec], config: Json) -> ModelNames:
    """Build the model on the meta device, and rename the checkpoint's tensors as `from_pretrained` would."""
    import torch
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    is_text_model = config["model_type"] != cls.config_class.model_type and "text_config" in config
    with torch.device("meta"):
        model = cls(cls.config_class.from_dict(dict(config["text_config"] if is_text_model else config)))
    state, conversions = model.state_dict(), get_model_conversion_mapping(model)
    renamings = [conversion for conversion in conversions if isinstance(conversion, loading.WeightRenaming)]
    converters = [conversion for conversion in conversions if isinstance(conversion, loading.WeightConverter)]

    def rename(name: str) -> tuple[str, str | None]:
        target, pattern = loading.rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        return (name, None) if target not in state and name in state else (target, pattern)

    sources: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(tensors, key=loading.dot_natural_key):
        target, pattern = rename(name)
        sources[target][pattern].append(name)

    found = {name: ModelTensor(tensor.shape, (Piece(name),)) for name, tensor in tensors.items()}
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    for target, by_source in sources.items():
        if target in state and None in by_source:
            found[target] = found[by_source[None][0]]
        elif target in state:
            converter = by_pattern[next(iter(by_source))]
            projections = [by_source[pattern] for pattern in converter.source_patterns if pattern in by_source]
            steps = [(type(operation).__name__, getattr(operation, "dim", None)) for operation in converter.operations]
            if steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
                found[target] = ModelTensor(tuple(state[target].shape), tuple(_expert_pieces(projections, tensors)))
    # A converter may produce several tensors, of which `sources` has only the first.
    converted = any(len(c.target_patterns) > 1 and c.was_used() for c in converters)
    absent = () if converted else state.keys() - sources.keys() - model.all_tied_weights_keys.keys()
    found |= {name: ModelTensor(tuple(state[name].shape), ()) for name in absent}
    unused = (name for target in sources.keys() - state.keys() for names in sources[target].values() for name in names)
    return ModelNames(found, cls.__name__, frozenset(unused), lambda name: name if rename(name)[1] else rename(name)[0])


def _expert_pieces(projections: list[list[str]], tensors: Mapping[str, TensorSpec]) -> Iterator[Piece]:
    """`projections` are the experts' matrices by projection, such as gate and up, and then by expert."""
    first_row = 0
    for names in projections:
        yield from (Piece(name, expert, first_row) for expert, name in enumerate(names))
        first_row += tensors[names[0]].shape[0]
