"""Training in low precision. The converter never imports this package."""

from qconvert.training.tuning.run import tune

__all__ = ["tune"]
