"""Inference with weights that stay quantized: the modules, and the `torch.library` operators that they call."""
