"""Tensor file formats: safetensors, GGUF and `torch.save`. Only `torch_save` imports torch."""
