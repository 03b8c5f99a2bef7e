"""Checkpoints as files: finding, reading, describing and publishing them. Free of torch."""
