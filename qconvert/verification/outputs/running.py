"""Builds a model from its own config and runs it in float32: whole if it fits on the device, else block by block."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qconvert.calibration.blockwise_model import BlockwiseModel
from qconvert.calibration.empty_model import build, meta_copy
from qconvert.calibration.forward_threads import Call, run_in_lockstep
from qconvert.calibration.samples import Samples
from qconvert.checkpoint.entry import KEPT_PART, ManifestEntry, Part
from qconvert.checkpoint.source import Checkpoint
from qconvert.errors import OutOfMemory, QConvertError, first_line, transformers_errors
from qconvert.execution.device import Device, free_memory, total_memory
from qconvert.integrations.load_into import load_checkpoint_into
from qconvert.models.roles import ModelInfo, rule_for
from qconvert.readers.gguf import read_contents
from qconvert.readers.quantized import QuantizedCheckpoint
from qconvert.readers.source import model_folder, open_source
from qconvert.verification.classes import model_class
from qconvert.verification.folder_differences import own_folder
from qconvert.verification.pairing import is_head

Item = TypeVar("Item")
Result = TypeVar("Result")
Tree = TypeVar("Tree")
Batch = dict[str, Tensor]

_MEMORY_SHARE = 0.6
"""The share of the device's memory that the weights may take. The rest is for hidden states and logits."""


@dataclass(frozen=True)
class StoredModel:
    weights: Checkpoint
    config: Checkpoint
    files: Checkpoint
    """Where the config, and the tokenizer or processor, come from. A single file borrows them from its original."""
    quantized_layers: QuantizedCheckpoint | None = None
    """Set if it quantizes activations, which dequantized weights would not show."""

    @classmethod
    def original(cls, source: Checkpoint) -> "StoredModel":
        return cls(source, source, source)

    @classmethod
    def quantized(cls, checkpoint: QuantizedCheckpoint, original: Checkpoint) -> "StoredModel":
        if checkpoint.gguf:
            weights = read_contents(checkpoint.gguf).checkpoint
        else:
            weights = open_source(own_folder(checkpoint) or checkpoint.path)
        activations = any(entry.qspec and entry.qspec.activations for entry in checkpoint.entries.values())
        config = weights if weights.is_whole and weights.config else original
        if checkpoint.layout.name == "mlx" and lacks_vision(checkpoint, original):
            # transformers' class needs the vision tower, although a text never reaches it.
            unused = {name: tensor for name, tensor in original.tensors.items() if not is_head(name)}
            weights = replace(weights, shards=(replace(original.shards[0], tensors=unused), *weights.shards))
            config = original
        return cls(weights, config, weights if weights.is_folder else original, checkpoint if activations else None)

    def batches(self, samples: Samples, limit: int) -> list[Batch]:
        with model_folder(self.files) as folder:
            return samples.batches(folder, limit)

    def open(self, auto_class: str) -> Any:
        """Its tokenizer or its processor, from the auto class of transformers with this name."""
        import transformers

        failure = f"transformers' {auto_class} cannot open {self.files.path}"
        with transformers_errors(failure), model_folder(self.files) as folder:
            return getattr(transformers, auto_class).from_pretrained(folder, trust_remote_code=False)


def lacks_vision(checkpoint: QuantizedCheckpoint, original: Checkpoint) -> bool:
    """Whether it holds only the language model of a vision-language model, as GGUF and MLX files do."""
    return checkpoint.layout.name in ("gguf", "mlx") and "vision_config" in (original.config or {})


def memory_for_weights(device: torch.device) -> float:
    return _MEMORY_SHARE * (free_memory(device) if device.type == "cuda" else total_memory(device))


def fits(models: Iterable[StoredModel], device: Device) -> bool:
    count = sum(tensor.size for model in models for tensor in model.weights.tensors.values())
    return count * torch.float32.itemsize < memory_for_weights(device.torch)


class LoadedModel:
    """`template` is the user's module, which is copied. Without one, the model is built from its config."""

    def __init__(self, stored: StoredModel, kind: str, device: Device, whole: bool, template: object = None) -> None:
        self.stored, self.device = stored, device
        self.module: Any = _empty_model(stored, kind) if template is None else meta_copy(template).float()
        self.streamed: BlockwiseModel | None = None
        with torch.inference_mode(False), torch.no_grad(), _out_of_memory_explained():
            if stored.quantized_layers:
                load_checkpoint_into(self.module, stored.quantized_layers, device.torch)
            else:
                resident = sys.maxsize if whole else 0
                weights = BlockwiseModel(self.module, stored.weights, _entries(stored.weights), device, resident)
                self.streamed = None if whole else weights

    def map(self, function: Callable[[Item], Result], items: Iterable[Item], what: str) -> list[Result]:
        """The results of a function that runs this model on one item. `what` names the items in an error."""
        return run_models([self], function, items, what)

    def on_device(self, tree: Tree) -> Tree:
        """A copy, because a model may modify its inputs in place."""

        def moved(tensor: Tensor) -> Tensor:
            dtype = torch.float32 if tensor.is_floating_point() else None
            return tensor.detach().to(self.device.torch, dtype, copy=True)

        return tree_map_only(Tensor, moved, tree)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class ModelPair:
    """The two models, which are loaded one at a time."""

    source: Checkpoint
    checkpoint: QuantizedCheckpoint
    kind: str
    device: Device
    template: object = None

    @property
    def original(self) -> StoredModel:
        return StoredModel.original(self.source)

    def with_original(self, function: Callable[[LoadedModel], Result]) -> Result:
        return function(self._load(self.original))

    def with_quantized(self, function: Callable[[LoadedModel], Result]) -> Result:
        return function(self._load(StoredModel.quantized(self.checkpoint, self.source)))

    def with_each(self, function: Callable[[LoadedModel], Result]) -> tuple[Result, Result]:
        return self.with_original(function), self.with_quantized(function)

    def on_samples(
        self, samples: Samples, limit: int, function: Callable[[LoadedModel, list[Batch]], Result]
    ) -> tuple[int, Callable[[], tuple[Result, Result]]]:
        """The number of samples, and a `with_each` that gives each model the batches of its own processor.

        The original's batches are made now, so that a bad sample is refused before any other work.
        """
        batches = self.original.batches(samples, limit)

        def run() -> tuple[Result, Result]:
            before = self.with_original(lambda model: function(model, model.on_device(batches)))
            after = self.with_quantized(
                lambda model: function(model, model.on_device(model.stored.batches(samples, limit)))
            )
            return before, after

        return len(batches), run

    def _load(self, stored: StoredModel) -> LoadedModel:
        return LoadedModel(stored, self.kind, self.device, fits([stored], self.device), self.template)


def run_models(
    models: Sequence[LoadedModel], function: Callable[[Item], Result], items: Iterable[Item], what: str
) -> list[Result]:
    """`map` for a function that runs several models. All items pass through a block while it is loaded."""
    streamed, device = [model.streamed for model in models if model.streamed], models[0].device
    results: dict[int, Result] = {}

    def run(index: int, item: Item) -> None:
        results[index] = function(item)

    with _out_of_memory_explained(), _failure_explained(what), torch.no_grad(), device.current():
        if not streamed:
            return [function(item) for item in items]
        calls = [Call(run, numbered, {}) for numbered in enumerate(items)]
        root, blocks = nn.ModuleList(w.model for w in streamed), [block for w in streamed for block in w.blocks]
        with run_in_lockstep(root, blocks, calls, device.torch, with_original=False) as paused:
            for module, batches in paused:
                with ExitStack() as stack:
                    for weights in streamed:
                        stack.enter_context(weights.materialized(module))
                    for batch in batches:
                        batch.quantized.advance()
    return [results[index] for index in range(len(calls))]


def _empty_model(stored: StoredModel, kind: str) -> nn.Module:
    source, config = stored.config, stored.config.config or {}
    if "model_type" in config and "_class_name" not in config:
        source = replace(source, config=config | {"architectures": [model_class(source, kind).__name__]})
    model: Any = build(source, torch.float32, trust_remote_code=False)
    has_pooler = any("pooler." in name for name in stored.weights.tensors)
    if kind == "embedding" and hasattr(getattr(model, "pooler", None), "dense") and not has_pooler:
        model.pooler = None  # embedding models are often saved without BERT's pooler, which they do not use
    return model  # type: ignore[no-any-return]


def _entries(source: Checkpoint) -> Iterator[ManifestEntry]:
    """Tied tensors with equal checksums are read once. With names as checksums, a stored head is always used."""
    model = ModelInfo(source.tensors, source.config)
    for name, tensor in source.tensors.items():
        yield ManifestEntry(tensor, 0, rule_for(tensor, model).role, {KEPT_PART: Part(name, checksum=name)})


@contextmanager
def _out_of_memory_explained() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise OutOfMemory("The GPU ran out of memory. Lower --max-samples, or use --device cpu.") from None


@contextmanager
def _failure_explained(what: str) -> Iterator[None]:
    """Also silences transformers' logging, for the models that use it."""
    try:
        with transformers_errors(what) if "transformers" in sys.modules else nullcontext():
            yield
    except Exception as error:  # a model may raise anything
        cause = error
        while isinstance(cause, QConvertError) and isinstance(cause.__cause__, Exception):
            cause = cause.__cause__
        if isinstance(cause, torch.OutOfMemoryError):
            raise cause from None
        raise QConvertError(f"The model failed on {what}: {first_line(cause)}") from cause
