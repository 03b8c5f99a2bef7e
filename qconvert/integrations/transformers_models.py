"""Renaming, merging, tying and rebuilding a transformers model's tensors, by transformers' own rules."""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, AutoHfQuantizer

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.errors import QConvertError, first_line
from qconvert.integrations.library import Library
from qconvert.nn.matching import Kind, Source, slots_of


class Transformers(Library):
    model: Any
    conversions: Sequence[Any] = ()
    """The weight conversions that the checkpoint needed, which `save_pretrained` reverses."""

    def sources(self, entries: Mapping[str, ManifestEntry]) -> dict[str, Source]:
        conversions = get_model_conversion_mapping(self.model)
        renamings = [conversion for conversion in conversions if isinstance(conversion, loading.WeightRenaming)]
        converters = [conversion for conversion in conversions if isinstance(conversion, loading.WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        slots, prefix = slots_of(self.model), self.model.base_model_prefix

        sources: dict[str, Source] = {}
        to_convert: dict[str, dict[str, list[ManifestEntry]]] = defaultdict(lambda: defaultdict(list))
        for name in sorted(entries, key=loading.dot_natural_key):
            target, pattern = loading.rename_source_key(name, renamings, converters, prefix, slots)
            if target not in slots and name in slots:
                target, pattern = name, None
            if pattern is not None and target in slots:
                to_convert[target][pattern].append(entries[name])
            else:
                sources[name if target in sources else target] = Source.of(entries[name])
        for target, inputs in to_convert.items():
            sources.update(self._converted_sources(by_pattern[next(iter(inputs))], target, inputs))
        self.conversions = [conversion for conversion in conversions if conversion.was_used()]
        return sources

    def _converted_sources(
        self, converter: Any, target: str, inputs: Mapping[str, list[ManifestEntry]]
    ) -> Iterator[tuple[str, Source]]:
        """Run a `WeightConverter` on meta tensors to find the names and shapes of the tensors that it produces."""
        patterns = [pattern for pattern in converter.source_patterns if pattern in inputs]
        bands = tuple(tuple(inputs[pattern]) for pattern in patterns)

        def convert(tensors: list[list[Tensor]]) -> dict[str, Tensor]:
            fresh = copy.deepcopy(converter)
            fresh.collected_tensors.update(zip(patterns, tensors, strict=True))
            results = fresh.convert(target, model=self.model, config=self.model.config)
            return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in results.items()}

        def assemble(name: str, tensors: list[list[Tensor]]) -> Tensor:
            return convert(tensors)[name].clone()

        meta_inputs = [[torch.empty(entry.source.shape, device="meta") for entry in band] for band in bands]
        try:
            results = convert(meta_inputs)
        except (RuntimeError, ValueError) as error:
            raise QConvertError(f"Cannot build {target} from the checkpoint: {first_line(error)}") from error
        kind = _conversion_kind(converter.operations, bands, {tuple(result.shape) for result in results.values()})
        for position, (name, result) in enumerate(results.items()):
            yield name, Source(bands, tuple(result.shape), kind, partial(assemble, name), position)

    def ties(self) -> Mapping[str, str]:
        return dict(self.model.get_expanded_tied_weights_keys(all_submodels=True))

    def filter_ignored_keys(self, missing: Collection[str], unexpected: Collection[str]) -> tuple[set[str], set[str]]:
        report = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
        self.model._adjust_missing_and_unexpected_keys(report)
        return report.missing_keys, report.unexpected_keys

    def rebuilt_buffers(self, module: nn.Module) -> dict[str, Tensor]:
        """Run `_init_weights` on copies with zeroed and one-filled buffers. Buffers that end up equal were set."""
        on_meta = {name: buffer for name, buffer in module._buffers.items() if buffer is not None and buffer.is_meta}
        meta_parameters = {id(p): nn.Parameter(torch.empty_like(p, device="meta"), False) for p in module.parameters()}
        attempts = []
        for fill_value in (0, 1):
            clone = copy.deepcopy(module, dict(meta_parameters))
            clone._buffers.update({name: torch.full_like(b, fill_value, device="cpu") for name, b in on_meta.items()})
            self.model._init_weights(clone)
            attempts.append({name: clone.get_buffer(name) for name in on_meta})
        return {name: value for name, value in attempts[0].items() if torch.equal(value, attempts[1][name])}

    def mark_quantized(self) -> None:
        if not isinstance(getattr(self.model, "hf_quantizer", None), AUTO_QUANTIZER_MAPPING["qconvert"]):
            self.model.hf_quantizer = AutoHfQuantizer.from_config({"quant_method": "qconvert"})

    def unmark_quantized(self) -> None:
        if isinstance(quantizer := getattr(self.model, "hf_quantizer", None), AUTO_QUANTIZER_MAPPING["qconvert"]):
            quantizer.remove_quantization_config(self.model)
            vars(self.model.config).pop("_is_quantized", None)
            self.model.all_tied_weights_keys = self.ties()


def _conversion_kind(
    operations: Sequence[Any], bands: Sequence[Sequence[ManifestEntry]], shapes: set[tuple[int, ...]]
) -> Kind:
    """Classify a converter's operations, given the `shapes` of its results."""
    steps = [(type(operation).__name__, getattr(operation, "dim", None)) for operation in operations]
    if steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
        return "stacked"
    if [len(band) for band in bands] != [1] or len(shapes) != 1:
        return "other"
    if steps == [("Chunk", 0)]:
        return "chunk"
    stored = bands[0][0].source.shape
    if steps == [("Transpose", None)] and len(stored) == 3 and {operations[0].dim0, operations[0].dim1} == {1, 2}:
        return "same" if operations[0].check_dims and stored in shapes else "transposed"
    return "other"
