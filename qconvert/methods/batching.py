"""How many experts GPTQ solves at once. Does not import torch, so that planning can use it."""

_BATCH_BYTES = 2**30
"""It does not depend on `--max-memory`, because a batched matmul's last bits may depend on the size of the batch."""
_MAX_EXPERTS = 32


def expert_bytes(rows: int, columns: int) -> int:
    """The memory that one expert takes in a batch: copies of its Hessian and of its weight."""
    return 16 * columns**2 + 28 * rows * columns


def experts_per_batch(rows: int, columns: int) -> int:
    return max(1, min(_MAX_EXPERTS, _BATCH_BYTES // expert_bytes(rows, columns)))
