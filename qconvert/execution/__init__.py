"""Where work runs: devices, and executors for threads and Ray. Only `device` imports torch."""
