"""What the calibrating peers make of a model: int4 with zero points in groups of 64, by their own defaults."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

_WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 64}


def llmcompressor(model: Any, folder: Path, windows: Tensor, method: str) -> Any:
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQModifier
    from transformers import AutoTokenizer

    head = next(name for name, module in model.named_modules() if module is model.get_output_embeddings())
    options = {"config_groups": {"group": {"targets": ["Linear"], "weights": _WEIGHTS}}, "ignore": [head]}
    recipe = [GPTQModifier(**options)] if method == "gptq" else [AWQModifier(), QuantizationModifier(**options)]
    samples: Any = [{"input_ids": ids, "attention_mask": ids.new_ones(len(ids))} for ids in windows]
    sizes = {"num_calibration_samples": len(windows), "max_seq_length": windows.shape[1]}
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return oneshot(model=model, processor=tokenizer, dataset=DataLoader(samples), recipe=recipe, **sizes)


def _auto_round(model: Any, folder: Path, windows: Tensor, **options: int) -> Any:
    from auto_round import AutoRound
    from transformers import AutoTokenizer

    data = {"dataset": list(windows[:, None]), "nsamples": len(windows), "seqlen": windows.shape[1]}
    rounder = AutoRound(
        model, AutoTokenizer.from_pretrained(folder), bits=4, group_size=64, sym=False, **data, **options
    )
    return rounder.quantize()[0]


# For each: the package, and the function.
CALIBRATING_PEERS: dict[str, tuple[str, Callable[[Any, Path, Tensor], Any]]] = {
    "llm-compressor AWQ int4": ("llmcompressor", partial(llmcompressor, method="awq")),
    "llm-compressor GPTQ int4": ("llmcompressor", partial(llmcompressor, method="gptq")),
    "AutoRound int4": ("auto_round", _auto_round),
}
