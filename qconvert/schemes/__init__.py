"""Quantization formats as plain data: grids, schemes, presets and error bounds. Does not import torch."""
