"""Codecs: how each format names and packs a quantized weight's tensors. `targets` says which weights it may hold.

Importing a codec does not import torch, so that planning can ask it for names and shapes.
"""
