"""The results of running a quantized model and its original on the same inputs."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from qconvert.fields import Json
from qconvert.schemes.error_bounds import json_number

AGREEMENTS = {
    "language": "Top-1 agreement",
    "embedding": "Rank agreement",
    "reranker": "Rank agreement",
    "classifier": "Top-1 agreement",
    "transcription": "Word agreement",
    "diffusion": "Agreement",
    "module": "Top-1 agreement",
}
"""The kinds of model, and what `agreement` is called for each."""


@dataclass(frozen=True)
class Example:
    """The text that each model generated from one input."""

    prompt: str
    original: str
    quantized: str


@dataclass(frozen=True)
class StepError:
    timestep: float
    error: float


@dataclass(frozen=True)
class ImagePair:
    """PNG files that the two pipelines generated from one prompt and seed."""

    prompt: str
    original: bytes = field(repr=False)
    quantized: bytes = field(repr=False)


@dataclass(frozen=True)
class OutputComparison:
    """A measure is None if it does not apply to the kind of model."""

    kind: str
    """A key of `AGREEMENTS`."""
    inputs: str
    """What the models ran on, such as `64 images`. It holds no path."""
    kl: float | None = None
    """KL(original ‖ quantized), in nats per token or per sample."""
    original_perplexity: float | None = None
    perplexity: float | None = None
    similarity: float | None = None
    """The mean cosine similarity of the two models' outputs."""
    worst_similarity: float | None = None
    agreement: float | None = None
    """The share of equal predictions, Spearman's correlation of rankings, or 1 minus the word error rate."""
    error: float | None = None
    """The relative error of the outputs. For a denoiser, the largest of `steps` and of a quantized VAE's error."""
    steps: Sequence[StepError] = ()
    examples: Sequence[Example] = ()
    images: Sequence[ImagePair] = ()

    def figures(self) -> dict[str, str]:
        """The measures that apply, by label and formatted for people."""
        is_ranking = self.kind in ("embedding", "reranker")
        formats: list[tuple[str, str, list[float | None]]] = [
            ("KL divergence", "{:.4f}", [self.kl]),
            ("Perplexity", "{:.2f} -> {:.2f}", [self.original_perplexity, self.perplexity]),
            ("Cosine similarity", "{:.4f} (lowest {:.4f})", [self.similarity, self.worst_similarity]),
            (AGREEMENTS[self.kind], "{:.3f}" if is_ranking else "{:.1%}", [self.agreement]),
            ("Output error", "{:.4f}", [self.error]),
        ]
        return {label: text.format(*values) for label, text, values in formats if None not in values}

    def to_dict(self) -> Json:
        """Everything but the images."""
        document = asdict(self, dict_factory=lambda items: {key: _finite(value) for key, value in items})
        return {key: value for key, value in document.items() if key != "images"}


def _finite(value: object) -> object:
    return json_number(value) if isinstance(value, float) else value
