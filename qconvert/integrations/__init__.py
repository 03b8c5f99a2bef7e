"""Loading quantized checkpoints into plain torch modules and into transformers and diffusers models."""
