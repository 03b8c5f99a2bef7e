"""The calls of the model that calibrate it: windows of a text, sampled ones, or the user's own batches."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from qconvert.calibration.blockwise_model import BlockwiseModel
from qconvert.calibration.dataset import TextDataset
from qconvert.calibration.forward_threads import Call
from qconvert.calibration.sampling import last_logits_only
from qconvert.calibration.sequences import batched, text_sequences
from qconvert.errors import QConvertError
from qconvert.fields import Json
from qconvert.planning.plan import Plan
from qconvert.planning.recipe import CalibrationConfig
from qconvert.runtime.scheduler import Progress

_TOKENS_AT_ONCE = {"cuda": 8192, "cpu": 2048}


@dataclass
class Batches:
    calls: list[Call]
    about: Json
    """For the manifest."""
    notes: list[str] = field(default_factory=list)


def own_batches(model: torch.nn.Module, given: Iterable[object], plan: Plan, device: torch.device) -> Batches:
    """A mapping is a call's keywords, a tuple or list its arguments, and anything else its one argument."""
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), None)

    def placed(tensor: Tensor) -> Tensor:
        # Scalars for each sample, such as time steps, would lose too much in 16 bits.
        return tensor.detach().to(device, dtype if tensor.is_floating_point() and tensor.dim() > 1 else None)

    calls: list[Call] = []
    most, notes = (plan.recipe.calibration or CalibrationConfig()).windows, []
    for batch in given:
        if len(calls) == most:
            notes.append(f"Only the first {most} of the batches were used. `calibration_windows` sets that.")
            break
        if isinstance(batch, str):
            raise QConvertError("`calibration` takes a file of text, or batches of tensors, but no list of texts.")
        arguments = () if isinstance(batch, Mapping) else tuple(batch) if isinstance(batch, tuple | list) else (batch,)
        keywords = dict(batch) if isinstance(batch, Mapping) else {}
        try:
            inspect.signature(model.forward).bind(*arguments, **keywords)
        except TypeError as error:
            raise QConvertError(
                f"A batch does not fit the model: {error}. A tuple or list is a call's arguments, so leave labels out."
            ) from None
        calls.append(Call(model, *tree_map_only(Tensor, placed, (arguments, keywords))))
    if not calls:
        raise QConvertError("`calibration` gave no batches.")
    return Batches(calls, {"batches": len(calls)}, notes)


def text_batches(
    weights: BlockwiseModel,
    plan: Plan,
    dataset: TextDataset | None,
    device: torch.device,
    trust: bool,
    progress: Progress | None,
) -> Batches:
    model, options = weights.model, plan.recipe.calibration or CalibrationConfig()
    windows = text_sequences(weights, dataset, options, plan.recipe.seed, plan.max_memory, device, trust, progress)
    extra = {} if any(job.calibrated and job.entry.role == "head" for job in plan.jobs) else last_logits_only(model)
    calls = [
        Call(model, (), windows.inputs(ids) | extra)
        for kind in (windows.given, windows.sampled)
        for ids in batched(kind.to(device), _TOKENS_AT_ONCE[device.type])
    ]
    return Batches(calls, windows.about(), [f"Calibrated on {windows.described()}.", *windows.notes])
