"""How models map to GGUF files and back: their keys, tensors and tokenizers. Does not import torch."""

from qconvert.models.gguf.from_gguf import restore
from qconvert.models.gguf.model import GgufModel, RestoredModel
from qconvert.models.gguf.to_gguf import describe, plain_name

__all__ = ["GgufModel", "RestoredModel", "describe", "plain_name", "restore"]
