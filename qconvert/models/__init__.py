"""What qconvert knows about architectures: tensor roles, fused layers and smoothing groups. Does not import torch."""
