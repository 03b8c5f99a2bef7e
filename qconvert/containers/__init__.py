"""File formats that hold tensors: safetensors and files of `torch.save`. Only `torch_save` imports torch."""
