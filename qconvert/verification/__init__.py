"""The pipeline of `verify`: it checks each tensor against the original, and compares the models' outputs."""
