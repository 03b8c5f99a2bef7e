"""Turns headers and a recipe into a plan of how and where each tensor is stored. Does not import torch."""
