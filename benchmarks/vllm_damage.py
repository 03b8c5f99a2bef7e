"""Deliberately wrong files, which show that `vllm_end_to_end` can fail."""

import re
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

Tensors = dict[str, Tensor]


def _swap_experts(tensors: Tensors) -> Tensors:
    """Experts 0 and 1 exchange their down projections."""
    pattern = re.compile(r"(?<=\.experts\.)[01](?=\.down_proj\.)")
    return {name: tensors[pattern.sub(lambda n: str(1 - int(n[0])), name)] for name in filter(pattern.search, tensors)}


def _shift_scales(tensors: Tensors) -> Tensors:
    """Each row of a down projection gets the scale of the row before it."""
    return {name: tensor.roll(1, 0) for name, tensor in tensors.items() if name.endswith(".down_proj.weight_scale")}


def _shrink_kv_scales(tensors: Tensors) -> Tensors:
    """Keys and values then saturate at a sixteenth of their range."""
    return {name: tensor / 16 for name, tensor in tensors.items() if name.endswith((".k_scale", ".v_scale"))}


def _rewrite(change: Callable[[Tensors], Tensors], folder: Path, source: Path) -> None:
    for file in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        save_file(tensors | change(tensors), file, metadata={"format": "pt"})


def _replace_with_source(folder: Path, source: Path) -> None:
    """Shows that the limit is tight enough to tell the quantized weights from the original ones."""
    shutil.rmtree(folder)
    folder.symlink_to(source)


DAMAGE: dict[str, Callable[[Path, Path], None]] = {
    "swapped-experts": partial(_rewrite, _swap_experts),
    "shifted-scales": partial(_rewrite, _shift_scales),
    "small-kv-scales": partial(_rewrite, _shrink_kv_scales),
    "unquantized": _replace_with_source,
}
"""Each takes the quantized folder, which it changes, and the folder of the source."""
