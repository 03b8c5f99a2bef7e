"""KL divergence and perplexity of a quantized model against its original. Needs the transformers extra."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from qconvert.calibration.dataset import TextDataset
from qconvert.calibration.sequences import evaluation_windows
from qconvert.checkpoint.source import Checkpoint
from qconvert.errors import transformers_errors
from qconvert.readers.source import model_folder
from qconvert.reports.report import Divergence
from qconvert.verification.classes import model_class

SEQUENCE_LENGTH, SEQUENCE_COUNT = 512, 32
_MASK_EVERY = 7

Prediction = tuple[Tensor, Tensor]
"""Log-probabilities [tokens, vocabulary], and the token that each row should have predicted."""


class TextTask:
    """What a language model is asked to predict in a text.

    Causal models predict each next token, masked ones every seventh token, and encoder-decoder models
    the second half of a sequence from the first.
    """

    def __init__(self, source: Checkpoint) -> None:
        self.model_class = model_class(source, "language")
        import transformers

        failure = f"transformers cannot open the configuration and tokenizer of {source.path}"
        with transformers_errors(failure), model_folder(source) as folder:
            self.config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            vars(self.config).pop("quantization_config", None)  # the weights are passed in dequantized
            self.tokenizer = tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            first = tokenizer("a").input_ids[:1]
        self.masked = "MaskedLM" in self.model_class.__name__
        self.causal = not (self.masked or getattr(self.config, "is_encoder_decoder", False))
        # Models that were trained with a BOS token, such as Gemma, do badly without it.
        self.bos: int | None = first[0] if self.causal and first == [tokenizer.bos_token_id] else None
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None) or SEQUENCE_LENGTH
        self.length = min(SEQUENCE_LENGTH, positions - 2 * self.masked - (self.bos is not None))

    def sequences(self, dataset: TextDataset, count: int) -> Tensor:
        """Token ids [sequences, length] of up to `count` sequences, spread evenly over the text."""
        return evaluation_windows(dataset, self.tokenizer, self.length, count, self.bos)

    def predict(self, model: Any, sequence: Tensor) -> Prediction:
        if self.causal:
            logits, targets = model(input_ids=sequence[None], use_cache=False).logits[0, :-1], sequence[1:]
        elif self.masked:
            tokenizer = self.tokenizer
            framed = sequence.new_tensor([tokenizer.cls_token_id, *sequence.tolist(), tokenizer.sep_token_id])
            framed[1:-1:_MASK_EVERY] = tokenizer.mask_token_id
            logits, targets = model(framed[None]).logits[0, 1:-1:_MASK_EVERY], sequence[::_MASK_EVERY]
        else:
            given, targets = sequence.chunk(2)
            logits = model(given[None], labels=targets[None]).logits[0]
        return logits.float().log_softmax(dim=-1), targets


def kl_divergence(before: Tensor, after: Tensor) -> Tensor:
    """KL(before ‖ after) of each row of log-probabilities."""
    return torch.where(before.isinf(), 0.0, before.exp() * (before - after)).sum(dim=-1)


def token_sums(before: Tensor, prediction: Prediction) -> Tensor:
    """Over the tokens of one sequence: the sums of the KL and of both losses, the agreements, and the count."""
    after, targets = prediction
    before = before.to(after.device)
    if before.shape != after.shape:  # the padding at the end of the vocabulary may have been cut off
        size = min(before.shape[1], after.shape[1])
        before, after = (scores[:, :size].log_softmax(dim=1) for scores in (before, after))
    losses = (-scores.gather(1, targets[:, None])[:, 0] for scores in (before, after))
    agrees = before.argmax(dim=1) == after.argmax(dim=1)
    return torch.stack([kl_divergence(before, after), *losses, agrees, torch.ones_like(agrees)]).double().sum(1).cpu()


def pooled_divergence(sums: Iterable[Tensor]) -> Divergence:
    """The result of the `token_sums` of all sequences."""
    total = torch.stack(list(sums)).sum(dim=0)
    kl, loss_before, loss_after, agreement, _ = (total / total[-1]).tolist()
    return Divergence(kl, math.exp(min(loss_before, 700)), math.exp(min(loss_after, 700)), agreement, int(total[-1]))
