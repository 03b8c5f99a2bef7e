"""Opening a quantized checkpoint, whether qconvert or another tool wrote it. Only `tensors` imports torch."""
