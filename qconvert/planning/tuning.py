"""How long and how hard `tune` trains. Free of torch, so that the command's help can give the defaults."""

from dataclasses import dataclass

from qconvert.planning.recipe import check_option

TUNING_WINDOWS = 512
_WARMUP_SHARE = 0.05


@dataclass(frozen=True)
class Schedule:
    steps: int = 256
    batch_size: int = 4
    learning_rate: float = 0.03
    """In units of each tensor's rounding error."""
    train_weights: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        check_option("steps", self.steps, int, low=1)
        check_option("batch size", self.batch_size, int, low=1)
        check_option("learning rate", self.learning_rate, float, low=0)
        check_option("train weights", self.train_weights, bool)
        check_option("seed", self.seed, int, low=0)

    def rate_at(self, step: int) -> float:
        """A short rise, and then a straight fall to nothing."""
        return min((step + 1) / max(1.0, self.steps * _WARMUP_SHARE), 1.0) * (1 - step / self.steps)
