"""What `quantize` does with a plan. Start at `model`, which calls `writer`, which calls `converter`."""
