"""`tune`: quantization-aware distillation of a quantized model from its original."""
