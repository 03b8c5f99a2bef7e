"""The training schedule of `tune`. It is here so that `--help` can show its defaults without importing torch."""

from dataclasses import dataclass

from qconvert.planning.recipe import check_option

TUNING_SEQUENCES = 512
_WARMUP_FRACTION = 0.05


@dataclass(frozen=True)
class Schedule:
    steps: int = 256
    batch_size: int = 4
    learning_rate: float = 0.03
    """In units of each tensor's quantization error."""
    train_weights: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        check_option("steps", self.steps, int, low=1)
        check_option("batch size", self.batch_size, int, low=1)
        check_option("learning rate", self.learning_rate, float, low=0)
        check_option("train weights", self.train_weights, bool)
        check_option("seed", self.seed, int, low=0)

    def lr_multiplier(self, step: int) -> float:
        """The learning rate multiplier: a linear warmup, then a linear decay to zero."""
        return min((step + 1) / max(1.0, self.steps * _WARMUP_FRACTION), 1.0) * (1 - step / self.steps)
