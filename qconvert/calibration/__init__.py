"""Running a model on sample inputs, a block at a time, so that each layer is rounded for the inputs that it meets."""
