"""The limits on how far a quantized model's outputs may differ from the original's. Does not import torch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from qconvert.errors import QConvertError
from qconvert.reports.outputs import AGREEMENTS, OutputComparison
from qconvert.reports.report import Problem


@dataclass(frozen=True)
class Limit:
    measure: str
    """The attribute of `OutputComparison`."""
    label: str
    defaults: Mapping[str, float | None]
    """The kinds of model that have this measure, each with a loose default that only a broken model fails."""


LIMITS = {
    "max_kl": Limit("kl", "KL divergence", {"language": 1.0, "classifier": 1.0}),
    "min_similarity": Limit("similarity", "cosine similarity", {"embedding": 0.9, "reranker": 0.9, "module": None}),
    "min_agreement": Limit(
        "agreement",
        "",
        {"language": None, "embedding": 0.5, "reranker": 0.5, "classifier": 0.5, "transcription": 0.5, "module": None},
    ),
    "max_output_error": Limit("error", "relative error of the outputs", {"diffusion": 0.5, "module": 0.5}),
}
"""By the keyword of `verify`."""


def flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def require_applicable(limits: Mapping[str, float], kind: str) -> None:
    """A limit on something that is not measured would always pass, so it is refused."""
    applicable = [keyword for keyword, limit in LIMITS.items() if kind in limit.defaults]
    if wrong := [keyword for keyword in limits if keyword not in applicable]:
        flags = " or ".join(map(flag, applicable))
        raise QConvertError(f"{flag(wrong[0])} does not apply to the {kind} check that this model gets. Use {flags}.")


def broken_limits(outputs: OutputComparison, limits: Mapping[str, float]) -> Iterator[Problem]:
    for keyword, limit in LIMITS.items():
        bound, value = limits.get(keyword, limit.defaults.get(outputs.kind)), getattr(outputs, limit.measure)
        label = limit.label or AGREEMENTS[outputs.kind].lower()
        if value is None and keyword in limits:
            raise QConvertError(f"{flag(keyword)} does not apply, because these outputs have no {label}.")
        if value is None or bound is None or (value <= bound if keyword.startswith("max") else value >= bound):
            continue
        whose = flag(keyword) if keyword in limits else f"the default of {flag(keyword)}"
        kind = "kl" if limit.measure == "kl" else "outputs"
        yield Problem(kind, f"The {label} is {value:.4g}; {whose} is {bound:.4g}.")
