"""How models map to GGUF files and back: their keys, tensors and tokenizers. Does not import torch."""
