"""Matmul kernels that read a quantized weight in its stored format.

A token is a row of the input. `T` is the input transform: the per-column scale, then the Hadamard rotation.
"""
