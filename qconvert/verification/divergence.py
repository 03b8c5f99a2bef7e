"""KL divergence and perplexity of a quantized model against its original. Needs the transformers extra."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from qconvert.calibration.dataset import TextDataset
from qconvert.calibration.sequences import evaluation_windows
from qconvert.checkpoint.source import Checkpoint
from qconvert.errors import QConvertError, transformers_errors
from qconvert.execution.device import Device, total_memory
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


class TextEvaluator(TextTask):
    """Runs one architecture, whole, with different sets of weights. The benchmarks compare tools with it."""

    def __init__(self, source: Checkpoint, device: torch.device) -> None:
        super().__init__(source)
        self._source = source
        self.device, self.dtype = _placement(sum(tensor.size for tensor in source.tensors.values()), device)

    def windows(self, text: str, count: int = SEQUENCE_COUNT) -> Tensor:
        return self.sequences(TextDataset("the text", "", lambda: iter([text]), True, len(text)), count)

    def original_weights(self) -> dict[str, Tensor]:
        cpu = Device(torch.device("cpu"))
        return {name: cpu.load(tensor)[0] for name, tensor in self._source.tensors.items()}

    def model(self, weights: Mapping[str, Tensor]) -> Any:
        with transformers_errors(f"transformers cannot build {self.model_class.__name__} from these weights"):
            model, info = self.model_class.from_pretrained(
                None, config=self.config, state_dict=dict(weights), dtype=self.dtype, output_loading_info=True
            )
        if missing := sorted(info["missing_keys"]):
            raise QConvertError(f"The checkpoint lacks {missing[0]} of {self.model_class.__name__}.")
        with transformers_errors(f"The model cannot be put on {self.device}"):
            return model.to(self.device).eval()

    def predictions(self, model: Any, sequences: Tensor) -> Iterator[Prediction]:
        for sequence in sequences.to(self.device):
            with transformers_errors("The model failed on the text"), torch.no_grad():
                prediction = self.predict(model, sequence)
            yield prediction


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


def divergence(original: Iterable[Prediction], quantized: Iterable[Prediction]) -> Divergence:
    pairs = zip(original, quantized, strict=True)
    return pooled_divergence(token_sums(before, after) for (before, _), after in pairs)


def _placement(parameters: int, device: torch.device) -> tuple[torch.device, torch.dtype]:
    """The first that fits of float32 and bfloat16 on the GPU, then of the same on the CPU."""
    capacities = [(torch.device("cpu"), total_memory(torch.device("cpu")))]
    if device.type == "cuda":
        capacities.insert(0, (device, torch.cuda.mem_get_info(device)[0]))
    for candidate, capacity in capacities:
        for dtype in (torch.float32, torch.bfloat16):
            if parameters * dtype.itemsize * 1.2 + 2e9 < capacity:
                return candidate, dtype
    raise QConvertError(f"There is not enough memory to load all {parameters:,} weights.")
