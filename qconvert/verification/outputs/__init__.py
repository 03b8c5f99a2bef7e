"""Running a quantized model and its original on the same inputs, with one module for each kind of measure."""
