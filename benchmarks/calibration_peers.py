"""Other libraries' calibrated methods: asymmetric int4 with group size 64, and otherwise their default settings."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

_WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 64}


def llmcompressor(model: Any, folder: Path, sequences: Tensor, method: str) -> Any:
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQModifier
    from transformers import AutoTokenizer

    head = next(name for name, module in model.named_modules() if module is model.get_output_embeddings())
    options = {"config_groups": {"group": {"targets": ["Linear"], "weights": _WEIGHTS}}, "ignore": [head]}
    recipe = [GPTQModifier(**options)] if method == "gptq" else [AWQModifier(), QuantizationModifier(**options)]
    samples: Any = [{"input_ids": ids, "attention_mask": ids.new_ones(len(ids))} for ids in sequences]
    sizes = {"num_calibration_samples": len(sequences), "max_seq_length": sequences.shape[1]}
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return oneshot(model=model, processor=tokenizer, dataset=DataLoader(samples), recipe=recipe, **sizes)


def _auto_round(model: Any, folder: Path, sequences: Tensor, **options: int) -> Any:
    from auto_round import AutoRound
    from transformers import AutoTokenizer

    data = {"dataset": list(sequences[:, None]), "nsamples": len(sequences), "seqlen": sequences.shape[1]}
    quantizer = AutoRound(
        model, AutoTokenizer.from_pretrained(folder), bits=4, group_size=64, sym=False, **data, **options
    )
    return quantizer.quantize()[0]


# Label -> (package, function).
CALIBRATING_PEERS: dict[str, tuple[str, Callable[[Any, Path, Tensor], Any]]] = {
    "llm-compressor AWQ int4": ("llmcompressor", partial(llmcompressor, method="awq")),
    "llm-compressor GPTQ int4": ("llmcompressor", partial(llmcompressor, method="gptq")),
    "AutoRound int4": ("auto_round", _auto_round),
}
