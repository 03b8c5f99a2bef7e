"""`verify` checks each tensor against the original, and compares the models' outputs. Start at `model`."""
