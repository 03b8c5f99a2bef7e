"""Runs a model on calibration data, one block at a time, and records the activations that each layer receives."""
