"""The pipeline of `quantize`: it runs a plan's jobs and writes their results. Start at `pipeline`."""
