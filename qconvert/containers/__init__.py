"""Tensor file formats: safetensors and `torch.save`. Only `torch_save` imports torch."""
