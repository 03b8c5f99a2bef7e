"""Streaming jobs through a device. `crew`, `startup` and `finding` are free of torch; the others are imported late."""
