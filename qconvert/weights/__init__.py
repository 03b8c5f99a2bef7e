"""Weights in memory: the quantized weight, its input transform, views as a matrix, and error measurement."""
