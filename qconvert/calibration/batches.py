"""Calibration batches, as calls of the model: token sequences, samples, or the user's own batches."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from qconvert.calibration.blockwise_model import BlockwiseModel
from qconvert.calibration.dataset import TextDataset
from qconvert.calibration.forward_threads import Call
from qconvert.calibration.samples import Samples
from qconvert.calibration.sampling import decoder_inputs, last_logits_only
from qconvert.calibration.sequences import batched, text_sequences
from qconvert.errors import QConvertError
from qconvert.execution.scheduler import Progress
from qconvert.fields import Json
from qconvert.formatting import plural
from qconvert.planning.calibration_memory import TOKENS_PER_BATCH
from qconvert.planning.plan import Plan
from qconvert.planning.recipe import CalibrationConfig
from qconvert.readers.source import model_folder


@dataclass
class Batches:
    calls: list[Call]
    about: Json
    """A summary of the data, for the manifest."""
    notes: list[str] = field(default_factory=list)
    fewer_logits: Mapping[str, int] = field(default_factory=dict)
    """Keywords that spare the model most of the logits. The calls lack them if the head is calibrated."""
    is_text: bool = False
    """Whether each call's keywords are token ids [sequences, length], apart from `fewer_logits`."""


def as_arguments(batch: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A mapping is passed as keyword arguments, a tuple or list as positional ones, and anything else as is."""
    if isinstance(batch, Mapping):
        return (), dict(batch)
    return tuple(batch) if isinstance(batch, tuple | list) else (batch,), {}


def user_batches(model: torch.nn.Module, given: Iterable[object], plan: Plan, device: torch.device) -> Batches:
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), None)

    def to_device(tensor: Tensor) -> Tensor:
        # Per-sample scalars, such as diffusion time steps, would lose too much precision in 16 bits.
        return tensor.detach().to(device, dtype if tensor.is_floating_point() and tensor.dim() > 1 else None)

    calls: list[Call] = []
    limit, notes = (plan.recipe.calibration or CalibrationConfig()).windows, []
    for batch in given:
        if len(calls) == limit:
            notes.append(f"Only the first {limit} batches were used. Raise `calibration_windows` to use more.")
            break
        if isinstance(batch, str):
            raise QConvertError("`calibration` takes a text file or batches of tensors, not a list of strings.")
        arguments, keywords = as_arguments(batch)
        try:
            inspect.signature(model.forward).bind(*arguments, **keywords)
        except TypeError as error:
            raise QConvertError(
                f"The model cannot take a batch: {error}. A tuple or list is passed as arguments, so leave labels out."
            ) from None
        calls.append(Call(model, *tree_map_only(Tensor, to_device, (arguments, keywords))))
    if not calls:
        raise QConvertError("`calibration` contains no batches.")
    return Batches(calls, {"batches": len(calls)}, notes)


def sample_batches(
    weights: BlockwiseModel, plan: Plan, samples: Samples, device: torch.device, trust_remote_code: bool
) -> Batches:
    model, options = weights.model, plan.recipe.calibration or CalibrationConfig()
    with model_folder(plan.source) as folder:
        inputs = samples.batches(folder, options.windows, trust_remote_code)
        if (needed := getattr(model, "main_input_name", None)) and needed not in inputs[0]:
            raise QConvertError(f"{type(model).__name__} takes {needed}, which {samples.kind} samples do not give.")
        batches = user_batches(model, inputs, plan, device)
        if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            keywords = [call.keywords for call in batches.calls]
            generated = decoder_inputs(weights, keywords, folder, options.length, device, plan.max_memory)
            for given, more in zip(keywords, generated, strict=True):
                given.update(more)
    batches.notes += [f"Calibrated on {plural(len(inputs), f'{samples.kind} sample')}.", samples.description]
    return batches


def text_batches(
    weights: BlockwiseModel,
    plan: Plan,
    dataset: TextDataset | None,
    device: torch.device,
    trust_remote_code: bool,
    progress: Progress | None,
) -> Batches:
    model, options = weights.model, plan.recipe.calibration or CalibrationConfig()
    sequences = text_sequences(
        weights, dataset, options, plan.recipe.seed, plan.max_memory, device, trust_remote_code, progress
    )
    calibrates_head = any(job.calibrated and job.entry.role in ("head", "embedding") for job in plan.jobs)
    extra = {} if calibrates_head else last_logits_only(model)
    calls = [
        Call(model, (), sequences.inputs(ids) | extra)
        for subset in (sequences.given, sequences.sampled)
        for ids in batched(subset.to(device), TOKENS_PER_BATCH[device.type])
    ]
    notes = [f"Calibrated on {sequences.description()}.", *sequences.notes]
    return Batches(calls, sequences.about(), notes, last_logits_only(model), is_text=True)
