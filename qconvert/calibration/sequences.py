"""Windows of tokens for a language model: cut from a text, written by the model itself, or both."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qconvert.calibration.blockwise_model import BlockwiseModel
from qconvert.calibration.dataset import TextDataset
from qconvert.calibration.empty_model import FROM_PYTHON, folder_of
from qconvert.calibration.sampling import sample, sampling_batch_size
from qconvert.checkpoint.source import Checkpoint
from qconvert.containers.files import checksum
from qconvert.errors import QConvertError, transformers_errors
from qconvert.fields import Json
from qconvert.formatting import plural
from qconvert.planning.recipe import CalibrationConfig
from qconvert.runtime.scheduler import Progress

_SAMPLED_SHARE = 0.5
_FEWEST_TOKENS = 64


@dataclass(frozen=True)
class TokenSequences:
    given: Tensor
    sampled: Tensor
    two_parts: bool
    """Whether the first half of a window goes to an encoder, and the second to a decoder."""
    mask: int | None
    """The token that hides another, for a model that fills in gaps."""
    notes: list[str]

    def inputs(self, ids: Tensor) -> dict[str, Any]:
        parts = ids.chunk(2, 1) if self.two_parts else [ids]
        return {key: part.contiguous() for key, part in zip(("input_ids", "decoder_input_ids"), parts, strict=False)}

    def described(self) -> str:
        return f"{plural(len(self.given), 'window')} of the given text and {len(self.sampled)} sampled"

    def about(self) -> Json:
        """For the manifest."""
        tokens = torch.cat([self.given.flatten(), self.sampled.flatten()])
        counts = {"given_tokens": self.given.numel(), "sampled_tokens": self.sampled.numel()}
        return counts | {"checksum": checksum(tokens.numpy().tobytes())}


def batched(windows: Tensor, tokens: int) -> list[Tensor]:
    return list(torch.split(windows, max(1, tokens // windows.shape[1]))) if len(windows) else []


def text_sequences(
    weights: BlockwiseModel, dataset: TextDataset | None, options: CalibrationConfig, seed: int, max_memory: int | None,
    device: torch.device, trust: bool, progress: Progress | None,
) -> TokenSequences:  # fmt: skip
    model: Any = weights.model
    name = type(model).__name__
    if getattr(model, "main_input_name", None) != "input_ids":
        raise QConvertError(f"{name} does not read text, so it needs inputs of its own kind. {FROM_PYTHON}.")
    two_parts = bool(getattr(model.config, "is_encoder_decoder", False))
    causal = model.can_generate() and not two_parts
    tokenizer = _tokenizer(weights.source, trust, needed=dataset is not None)
    # Models that were trained to start with a mark, such as Gemma, do badly without it.
    mark = [token for token in tokenizer("a").input_ids[:1] if token in tokenizer.all_special_ids] if tokenizer else []
    room = getattr(model.config.get_text_config(), "max_position_embeddings", None) or options.length
    length = min(options.length, room - (0 if causal else 2)) if room > 8 else options.length
    vocabulary = model.get_input_embeddings().weight.shape[0]

    if dataset is None and options.sampled == 0:
        raise QConvertError("No text is to be sampled, and none is given. Give --calibration FILE.")
    share = 1.0 if dataset is None else _SAMPLED_SHARE if options.sampled is None else options.sampled
    at_once, notes = sampling_batch_size(weights, device, length, max_memory) if causal and share else 0, []
    if share and at_once < 1:
        where = f"on {device}" + (" within --max-memory" if max_memory else "")
        why = f"{name} is too large to run whole {where}" if causal else f"{name} does not continue text"
        if dataset is None or options.sampled:
            way_out = "Set the sampled share to 0" if dataset else "Give --calibration FILE"
            raise QConvertError(f"No calibration text can be sampled: {why}. {way_out}, which runs a block at a time.")
        notes += [f"No sampled text was mixed in: {why}."] if causal else []
        share = 0

    wanted = options.windows - round(options.windows * share)
    given = torch.empty(0, length, dtype=torch.long)
    if dataset and wanted:
        given = _windows(dataset, tokenizer, mark, wanted, length, vocabulary)
        if given.numel() < wanted * length:
            notes.append(f"The calibration text has only {given.numel():,} of the {wanted * length:,} tokens wanted.")
    sampled = given[:0]
    if count := options.windows - len(given) if share else 0:
        highest = min(vocabulary, len(tokenizer)) if tokenizer else vocabulary
        firsts = torch.randint(highest, (count, 1), generator=torch.Generator().manual_seed(seed))
        starts = torch.cat([torch.tensor([mark], dtype=torch.long).expand(count, -1), firsts], dim=1).to(device)
        with transformers_errors(f"Sampling text from {name} failed, and --calibration FILE may do without"):
            sampled = sample(weights, starts, length, at_once, seed, progress).cpu()

    mask = tokenizer.mask_token_id if tokenizer and not (causal or two_parts) else None
    return TokenSequences(given, sampled, two_parts, mask, notes)


def _tokenizer(source: Checkpoint, trust: bool, needed: bool) -> Any:
    import transformers

    folder = folder_of(source)
    if not any(file.name.startswith(("tokenizer", "vocab", "spiece")) for file in folder.iterdir()):
        if needed:
            raise QConvertError(f"{folder} has no tokenizer, with which to read the calibration text.")
        return None
    with transformers_errors(f"transformers cannot open the tokenizer in {folder}"):
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)


def _windows(dataset: TextDataset, tokenizer: Any, mark: list[int], count: int, length: int, vocabulary: int) -> Tensor:
    """Up to `count`, spread evenly over the text."""
    with transformers_errors("The tokenizer failed"):
        tokens = torch.tensor(dataset.tokens(tokenizer, count * length), dtype=torch.long)
    if len(tokens) < _FEWEST_TOKENS:
        raise QConvertError(
            f"{dataset.file} gives {len(tokens)} tokens, and calibration needs {_FEWEST_TOKENS} or more."
        )
    if (highest := int(tokens.max())) >= vocabulary:
        raise QConvertError(f"The tokenizer gives the token {highest}, but the model has only {vocabulary}.")
    size = min(length - len(mark), len(tokens))
    whole = tokens[: len(tokens) // size * size].view(-1, size)
    chosen = whole[torch.arange(taken := min(count, len(whole))) * len(whole) // taken]
    return torch.cat([torch.tensor([mark], dtype=torch.long).expand(taken, -1), chosen], dim=1)
