"""Classifiers, speech and text recognition, and any other module: whether their predictions agree."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from qconvert.calibration.batches import as_arguments
from qconvert.calibration.samples import Samples
from qconvert.calibration.sampling import load_generation_config
from qconvert.errors import QConvertError, transformers_errors
from qconvert.formatting import plural
from qconvert.readers.source import model_folder
from qconvert.reports.outputs import Example, OutputComparison
from qconvert.verification.divergence import kl_divergence
from qconvert.verification.outputs.measures import (
    cosines,
    float_tensors,
    relative_error,
    require_same_shapes,
    word_error_rate,
)
from qconvert.verification.outputs.running import Batch, LoadedModel, ModelPair

_EXAMPLES, _MAX_TOKENS = 3, 224


def classes(pair: ModelPair, samples: Samples, limit: int) -> Callable[[], OutputComparison]:
    """A model that classifies tokens or frames has a prediction for each of them."""

    def classify_all(model: LoadedModel, batches: list[Batch]) -> Tensor:
        logits = model.map(lambda batch: model.module(**batch).logits.flatten(0, -2).cpu(), batches, "the samples")
        return torch.cat(logits).double().log_softmax(dim=1)

    count, run_both = pair.on_samples(samples, limit, classify_all)

    def run() -> OutputComparison:
        before, after = run_both()
        require_same_shapes([before], [after])
        inputs, kl = plural(count, f"{samples.kind} sample"), float(kl_divergence(before, after).mean())
        return OutputComparison("classifier", inputs, kl, agreement=_top1_agreement([before], [after]))

    return run


def transcripts(pair: ModelPair, samples: Samples, limit: int) -> Callable[[], OutputComparison]:
    """The original's transcripts are the references."""

    def transcribe_all(model: LoadedModel, batches: list[Batch]) -> list[str]:
        tokenizer, module = model.stored.open("AutoTokenizer"), model.module
        with (
            model_folder(model.stored.files) as folder,
            transformers_errors(f"The generation config in {folder} is bad"),
        ):
            load_generation_config(module, folder)

        def transcribe(batch: Batch) -> str:
            if not module.can_generate():
                return str(tokenizer.decode(module(**batch).logits[0].argmax(dim=-1)))  # CTC needs its blanks
            inputs = {"pixel_values": batch["pixel_values"]} if "pixel_values" in batch else batch  # with no prompt
            tokens = module.generate(**inputs, do_sample=False, num_beams=1, max_new_tokens=_MAX_TOKENS)
            return str(tokenizer.decode(tokens[0], skip_special_tokens=True))

        return model.map(transcribe, batches, "the samples")

    count, run_both = pair.on_samples(samples, limit, transcribe_all)

    def run() -> OutputComparison:
        before, after = run_both()
        if not any(map(str.strip, before)):
            raise QConvertError("The original found no words in the samples, so there is nothing to compare.")
        examples = [Example(f"Sample {n}", *both) for n, both in enumerate(zip(before, after, strict=True), 1)]
        examples.sort(key=lambda example: -word_error_rate([example.original], [example.quantized]))
        inputs, agreement = plural(count, f"{samples.kind} sample"), max(0.0, 1 - word_error_rate(before, after))
        return OutputComparison("transcription", inputs, agreement=agreement, examples=examples[:_EXAMPLES])

    return run


def raw_outputs(pair: ModelPair, given: Samples | Iterable[object], limit: int) -> Callable[[], OutputComparison]:
    """All floating-point tensors in the outputs are compared."""
    batches = pair.original.batches(given, limit) if isinstance(given, Samples) else list(islice(given, limit))
    if not batches:
        raise QConvertError("`samples` contains no batches.")
    if isinstance(batches[0], str):
        raise QConvertError("`samples` takes a path or batches of tensors, not a list of strings.")

    def run_all(model: LoadedModel) -> list[tuple[list[Tensor], bool]]:
        def call(batch: Any) -> tuple[list[Tensor], bool]:
            arguments, keywords = as_arguments(batch)
            output = model.module(*model.on_device(arguments), **model.on_device(keywords))
            if isinstance(output, Mapping) and "logits" in output:
                others = [value for key, value in output.items() if key != "logits"]
                return float_tensors([output["logits"], *others]), True
            return float_tensors(output), isinstance(output, Tensor) and output.dim() == 2

        return model.map(call, batches, "the samples")

    def run() -> OutputComparison:
        results = pair.with_each(run_all)
        before, after = ([torch.cat([t.flatten() for t in tensors]) for tensors, _ in side] for side in results)
        similarities, agreement = cosines(before, after), None
        if all(has_scores and tensors[0].shape[-1] > 1 for tensors, has_scores in results[0]):
            agreement = _top1_agreement(*([tensors[0] for tensors, _ in side] for side in results))
        return OutputComparison(
            "module", f"{len(batches)} batch{'es' * (len(batches) != 1)}", similarity=float(similarities.mean()),
            worst_similarity=float(similarities.min()), agreement=agreement, error=relative_error(before, after),
        )  # fmt: skip

    return run


def _top1_agreement(before: Sequence[Tensor], after: Sequence[Tensor]) -> float:
    same = [(a.argmax(dim=-1) == b.argmax(dim=-1)).flatten() for a, b in zip(before, after, strict=True)]
    return float(torch.cat(same).double().mean())
