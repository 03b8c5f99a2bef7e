"""The calls of the model that calibrate it: windows of a text, sampled ones, or the user's own batches."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from qconvert.calibration.models import FROM_PYTHON, folder_of
from qconvert.calibration.sampling import last_logits_only, sample, windows_at_once
from qconvert.calibration.texts import Corpus
from qconvert.calibration.walking import Call
from qconvert.calibration.weights import Weights
from qconvert.checkpoint.files import checksum
from qconvert.engine.crew import Progress
from qconvert.engine.divergence import quiet_and_explained
from qconvert.errors import QConvertError
from qconvert.fields import Json
from qconvert.planning.plan import Plan
from qconvert.planning.recipe import Calibration
from qconvert.wording import counted

_TOKENS_AT_ONCE = {"cuda": 8192, "cpu": 2048}
_SAMPLED_SHARE = 0.5
_FEWEST_TOKENS = 64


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
    most, notes = (plan.recipe.calibration or Calibration()).windows, []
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
    weights: Weights, plan: Plan, corpus: Corpus | None, device: torch.device, trust: bool, progress: Progress | None
) -> Batches:
    model: Any = weights.model
    options, name = plan.recipe.calibration or Calibration(), type(model).__name__
    if getattr(model, "main_input_name", None) != "input_ids":
        raise QConvertError(f"{name} does not read text, so it needs inputs of its own kind. {FROM_PYTHON}.")
    two_parts = bool(getattr(model.config, "is_encoder_decoder", False))
    causal = model.can_generate() and not two_parts
    tokenizer = _tokenizer(plan, trust, needed=corpus is not None)
    # Models that were trained to start with a mark, such as Gemma, do badly without it.
    mark = [token for token in tokenizer("a").input_ids[:1] if token in tokenizer.all_special_ids] if tokenizer else []
    room = getattr(model.config.get_text_config(), "max_position_embeddings", None) or options.length
    length = min(options.length, room - (0 if causal else 2)) if room > 8 else options.length
    vocabulary = model.get_input_embeddings().weight.shape[0]

    if corpus is None and options.sampled == 0:
        raise QConvertError("The recipe says to sample no text. Give --calibration FILE.")
    share = 1.0 if corpus is None else _SAMPLED_SHARE if options.sampled is None else options.sampled
    at_once, notes = windows_at_once(weights, device, length, plan.max_memory) if causal and share else 0, []
    if share and at_once < 1:
        where = f"on {device}" + (" within --max-memory" if plan.max_memory else "")
        why = f"{name} is too large to run whole {where}" if causal else f"{name} does not continue text"
        if corpus is None or options.sampled:
            way_out = "Set sampled = 0 in the recipe's [calibration]" if corpus else "Give --calibration FILE"
            raise QConvertError(f"No calibration text can be sampled: {why}. {way_out}, which runs a block at a time.")
        notes += [f"No sampled text was mixed in: {why}."] if causal else []
        share = 0

    wanted = options.windows - round(options.windows * share)
    given = torch.empty(0, length, dtype=torch.long)
    if corpus and wanted:
        given = _windows(corpus, tokenizer, mark, wanted, length, vocabulary)
        if given.numel() < wanted * length:
            notes.append(f"The calibration text has only {given.numel():,} of the {wanted * length:,} tokens wanted.")
    sampled = given[:0]
    if count := options.windows - len(given) if share else 0:
        seed = plan.recipe.seed
        highest = min(vocabulary, len(tokenizer)) if tokenizer else vocabulary
        firsts = torch.randint(highest, (count, 1), generator=torch.Generator().manual_seed(seed))
        starts = torch.cat([torch.tensor([mark], dtype=torch.long).expand(count, -1), firsts], dim=1).to(device)
        with quiet_and_explained(f"Sampling text from {name} failed, and --calibration FILE may do without"):
            sampled = sample(weights, starts, length, at_once, seed, progress).cpu()

    extra = {} if any(job.calibrated and job.record.role == "head" for job in plan.jobs) else last_logits_only(model)
    calls = []
    for windows in (given, sampled):
        for ids in windows.to(device).split(max(1, _TOKENS_AT_ONCE[device.type] // length)) if len(windows) else ():  # type: ignore[no-untyped-call]
            inputs = dict(
                zip(("input_ids", "decoder_input_ids"), ids.chunk(2, 1) if two_parts else [ids], strict=False)
            )
            calls.append(Call(model, (), {key: part.contiguous() for key, part in inputs.items()} | extra))
    about: Json = {"given_tokens": given.numel(), "sampled_tokens": sampled.numel()}
    about["checksum"] = checksum(torch.cat([given.flatten(), sampled.flatten()]).numpy().tobytes())
    notes.insert(0, f"Calibrated on {counted(len(given), 'window')} of the given text and {len(sampled)} sampled.")
    return Batches(calls, about, notes)


def _tokenizer(plan: Plan, trust: bool, needed: bool) -> Any:
    import transformers

    folder = folder_of(plan.source)
    if not any(file.name.startswith(("tokenizer", "vocab", "spiece")) for file in folder.iterdir()):
        if needed:
            raise QConvertError(f"{folder} has no tokenizer, with which to read the calibration text.")
        return None
    with quiet_and_explained(f"transformers cannot open the tokenizer in {folder}"):
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)


def _windows(corpus: Corpus, tokenizer: Any, mark: list[int], count: int, length: int, vocabulary: int) -> Tensor:
    """Up to `count`, spread evenly over the text."""
    with quiet_and_explained("The tokenizer failed"):
        tokens = torch.tensor(corpus.tokens(tokenizer, count * length), dtype=torch.long)
    if len(tokens) < _FEWEST_TOKENS:
        raise QConvertError(
            f"{corpus.file} gives {len(tokens)} tokens, and calibration needs {_FEWEST_TOKENS} or more."
        )
    if (highest := int(tokens.max())) >= vocabulary:
        raise QConvertError(f"The tokenizer gives the token {highest}, but the model has only {vocabulary}.")
    size = min(length - len(mark), len(tokens))
    whole = tokens[: len(tokens) // size * size].view(-1, size)
    chosen = whole[torch.arange(taken := min(count, len(whole))) * len(whole) // taken]
    return torch.cat([torch.tensor([mark], dtype=torch.long).expand(taken, -1), chosen], dim=1)
