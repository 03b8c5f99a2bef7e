"""Running a whole model with different sets of weights, so that tools can be compared by their KL divergence."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from qconvert.calibration.dataset import TextDataset
from qconvert.checkpoint.source import Checkpoint
from qconvert.errors import QConvertError, transformers_errors
from qconvert.execution.device import Device, total_memory
from qconvert.reports.report import Divergence
from qconvert.verification.divergence import SEQUENCE_COUNT, Prediction, TextTask, pooled_divergence, token_sums


class TextEvaluator(TextTask):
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
