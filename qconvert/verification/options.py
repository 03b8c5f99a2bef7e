"""The options of `verify`, parsed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from qconvert.calibration.dataset import TextDataset
from qconvert.calibration.samples import Samples
from qconvert.checkpoint.source import PathLike


@dataclass(frozen=True)
class OutputOptions:
    """What the two models run on, and the limits on how far their outputs may differ."""

    inputs: Samples | Iterable[object] | None
    """Samples or a text from files, or the user's batches. None stands for `--text self`."""
    limits: Mapping[str, float] = field(default_factory=dict)
    """The limits that the user set, by the keyword of `verify`."""
    max_samples: int | None = None
    examples: bool = False
    """Whether to generate the continuations that the HTML report shows."""
    model: object = None

    @property
    def dataset(self) -> TextDataset | None:
        data = self.inputs.data if isinstance(self.inputs, Samples) else None
        return data if isinstance(data, TextDataset) else None

    @property
    def notes(self) -> list[str]:
        return [self.inputs.description] if isinstance(self.inputs, Samples) else []


@dataclass(frozen=True)
class VerifyOptions:
    max_error: float | None = None
    outputs: OutputOptions | None = None
    """None if only the weights are checked."""
    histograms: bool = False
    """Whether to collect the weight histograms that the HTML report shows."""
    runtime: str | None = None
    tensor_parallel: int | None = None
    base: PathLike | None = None
    """The base model of an original that is an adapter."""
