"""KL divergence and perplexity of a quantized model against its original. Needs the transformers extra."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qconvert.checkpoint.source import Checkpoint
from qconvert.errors import QConvertError, require_extra, transformers_errors
from qconvert.execution.device import Device, total_memory
from qconvert.readers.source import model_folder
from qconvert.reports.report import Divergence

SEQUENCE_LENGTH, SEQUENCE_COUNT = 512, 32
_MIN_TOKENS = 8
_MASK_EVERY = 7

Prediction = tuple[Tensor, Tensor]
"""Log-probabilities [tokens, vocabulary], and the token that each row should have predicted."""


class TextEvaluator:
    """A language model's architecture and tokenizer, which can be run with different sets of weights.

    Causal models predict each next token, masked ones every seventh token, and encoder-decoder models
    the second half of a sequence from the first.
    """

    def __init__(self, source: Checkpoint, device: torch.device) -> None:
        require_extra("transformers", "--text")
        import transformers

        self._source, failure = source, f"transformers cannot open the configuration and tokenizer of {source.path}"
        with transformers_errors(failure), model_folder(source) as folder:
            self._config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            vars(self._config).pop("quantization_config", None)  # the weights are passed in dequantized
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        classes = {
            "seq2seq": transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
            "masked": transformers.MODEL_FOR_MASKED_LM_MAPPING,
            "causal": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        }
        kind = next((kind for kind, known in classes.items() if type(self._config) in known), None)
        if kind is None or (kind == "causal" and getattr(self._config, "is_encoder_decoder", False)):
            raise QConvertError(f"--text runs language models, and {self._config.model_type} is not one.")
        self._kind, self._class = kind, classes[kind][type(self._config)]
        self.device, self.dtype = _placement(sum(tensor.size for tensor in source.tensors.values()), device)

    def windows(self, text: str, count: int = SEQUENCE_COUNT) -> Tensor:
        """Token ids [sequences, length] of up to `count` sequences, spread evenly over the text."""
        tokenizer = self._tokenizer
        with transformers_errors("The tokenizer failed"):
            tokens = torch.tensor(tokenizer(text, add_special_tokens=False).input_ids, dtype=torch.long)
            # Models that were trained with a BOS token, such as Gemma, do badly without it.
            adds_bos = self._kind == "causal" and tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id]
        if len(tokens) < _MIN_TOKENS:
            raise QConvertError(f"The text gives {len(tokens)} tokens, and at least {_MIN_TOKENS} are needed.")
        capacity = getattr(self._config, "max_position_embeddings", SEQUENCE_LENGTH) - 2 * self._masked - adds_bos
        length = min(SEQUENCE_LENGTH, len(tokens), capacity)
        whole = tokens[: len(tokens) // length * length].view(-1, length)
        chosen = whole[:: max(1, len(whole) // count)][:count]
        return torch.nn.functional.pad(chosen, (1, 0), value=tokenizer.bos_token_id) if adds_bos else chosen

    @property
    def _masked(self) -> bool:
        return self._kind == "masked"

    def original_weights(self, names: Iterable[str] | None = None) -> dict[str, Tensor]:
        cpu, tensors = Device(torch.device("cpu")), self._source.tensors
        return {name: cpu.load(tensors[name])[0] for name in (tensors if names is None else names)}

    def model(self, weights: Mapping[str, Tensor]) -> Any:
        with transformers_errors(f"transformers cannot build {self._class.__name__} from these weights"):
            model, info = self._class.from_pretrained(
                None, config=self._config, state_dict=dict(weights), dtype=self.dtype, output_loading_info=True
            )
        if missing := sorted(info["missing_keys"]):
            raise QConvertError(f"--text runs {self._class.__name__}, and the checkpoint lacks its {missing[0]}.")
        with transformers_errors(f"The model cannot be put on {self.device}"):
            return model.to(self.device).eval()

    def loaded(self, load: Callable[..., Any]) -> Any:
        """The model that `load(model_class, config, dtype=...)` returns, ready for evaluation."""
        with transformers_errors(f"transformers cannot run {self._class.__name__} quantized on {self.device}"):
            return load(self._class, self._config, dtype=self.dtype).to(self.device).eval()

    def predictions(self, model: Any, sequences: Tensor) -> Iterator[Prediction]:
        for sequence in sequences.to(self.device):
            with transformers_errors("The model failed on the text"), torch.no_grad():
                logits, targets = self._predict(model, sequence)
                scores = logits.float().log_softmax(dim=-1)
            yield scores, targets

    def _predict(self, model: Any, sequence: Tensor) -> tuple[Tensor, Tensor]:
        if self._kind == "causal":
            return model(sequence[None], use_cache=False).logits[0, :-1], sequence[1:]
        if self._masked:
            tokenizer = self._tokenizer
            framed = sequence.new_tensor([tokenizer.cls_token_id, *sequence.tolist(), tokenizer.sep_token_id])
            framed[1:-1:_MASK_EVERY] = tokenizer.mask_token_id
            return model(framed[None]).logits[0, 1:-1:_MASK_EVERY], sequence[::_MASK_EVERY]
        given, targets = sequence.chunk(2)
        return model(given[None], labels=targets[None]).logits[0], targets


def divergence(original: Iterable[Prediction], quantized: Iterable[Prediction]) -> Divergence:
    sums, tokens = torch.zeros(4, dtype=torch.float64), 0
    for (before, _), (after, targets) in zip(original, quantized, strict=True):
        before = before.to(after.device)
        kl = torch.where(before.isinf(), 0.0, before.exp() * (before - after)).sum(dim=1)
        losses = (-scores.gather(1, targets[:, None])[:, 0] for scores in (before, after))
        sums += torch.stack([kl, *losses, before.argmax(dim=1) == after.argmax(dim=1)]).double().sum(dim=1).cpu()
        tokens += len(targets)
    kl_mean, loss_before, loss_after, agreement = (sums / tokens).tolist()
    return Divergence(kl_mean, math.exp(min(loss_before, 700)), math.exp(min(loss_after, 700)), agreement, tokens)


def compare_models(evaluator: TextEvaluator, sequences: Tensor, quantized: Callable[[], Any]) -> Divergence:
    """Only one model is in memory at a time, so the original's predictions are stored in temporary files."""
    with tempfile.TemporaryDirectory(prefix="qconvert-") as scratch:
        files = [Path(scratch) / f"{index}.pt" for index in range(len(sequences))]
        model = evaluator.model(evaluator.original_weights())
        for file, prediction in zip(files, evaluator.predictions(model, sequences), strict=True):
            with file.open("wb") as stream:
                torch.save(prediction, stream)
        del model
        stored = (torch.load(file, weights_only=True) for file in files)
        return divergence(stored, evaluator.predictions(quantized(), sequences))


def _placement(parameters: int, device: torch.device) -> tuple[torch.device, torch.dtype]:
    """The first that fits of float32 and bfloat16 on the GPU, then of the same on the CPU."""
    capacities = [(torch.device("cpu"), total_memory(torch.device("cpu")))]
    if device.type == "cuda":
        capacities.insert(0, (device, torch.cuda.mem_get_info(device)[0]))
    for candidate, capacity in capacities:
        for dtype in (torch.float32, torch.bfloat16):
            if parameters * dtype.itemsize * 1.2 + 2e9 < capacity:
                return candidate, dtype
    raise QConvertError(f"There is not enough memory for --text, which loads all {parameters:,} weights.")
