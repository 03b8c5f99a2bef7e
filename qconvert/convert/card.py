"""Gathers what an output's model card says about the conversion."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from qconvert.calibration.dataset import TextDataset
from qconvert.calibration.inputs import SELF, CalibrationInputs
from qconvert.calibration.samples import Samples
from qconvert.checkpoint.folder import CARD
from qconvert.checkpoint.hub_cache import origin
from qconvert.checkpoint.merged import MergedCheckpoint
from qconvert.convert.options import QuantizeOptions
from qconvert.planning.plan import Plan
from qconvert.planning.recipe import CalibrationConfig, Recipe
from qconvert.reports.card import REPOSITORY, Conversion, quantized_card, read_card
from qconvert.reports.report import Report, TensorReport

_FLAG_KEYS = (
    "runtime", "layout", "scheme", "group_size", "activations", "embeddings", "method", "rank", "tensor_parallel",
    "kv_cache", "target_bits", "target_size", "max_kl",
)  # fmt: skip


def card_of_plan(plan: Plan, options: QuantizeOptions, tensors: Sequence[TensorReport]) -> bytes:
    report, source = Report(path=Path(), layout=plan.target.name, tensors=tensors), plan.source
    loading = plan.deployment.load_commands(REPOSITORY, plan.manifest.entries)
    if isinstance(source, MergedCheckpoint):
        return model_card(source.adapter_path, source.path, [plan], options, report, loading)
    return model_card(source.path, None, [plan], options, report, loading)


def model_card(
    source: Path, base: Path | None, plans: Iterable[Plan], options: QuantizeOptions, report: Report,
    loading: Sequence[str],
) -> bytes:  # fmt: skip
    """`source` is the folder that was converted. If that is a LoRA adapter, `base` is its base model."""
    flags, recipe = _flags(options.recipe), ""
    if flags is None:
        flags, recipe = ["--recipe", "recipe.toml"], options.recipe.to_toml()
    command = ["qconvert", "quantize", _argument(source, "MODEL"), *flags]
    command += ["--base", _argument(base, "BASE")] if base else []
    command += _data_flags(options.calibration) if options.recipe.calibration else []
    methods = sorted({job.choice.method for plan in plans for job in plan.jobs if job.entry.qspec})
    hub = origin(source)
    conversion = Conversion(report, hub.repo if hub else None, methods, command, recipe, loading)
    return quantized_card(*read_card(*(folder / CARD for folder in (source, base) if folder)), conversion)


def _argument(path: Path, placeholder: str) -> str:
    hub = origin(path)
    return f"{hub.repo}@{hub.commit}" if hub and hub.snapshot == path.absolute() else placeholder


def _flags(recipe: Recipe) -> list[str] | None:
    """The flags that mean the same as a recipe, or None if it has settings that only a recipe file can give."""
    rest = recipe.to_json()
    flags = [word for key in _FLAG_KEYS if key in rest for word in (f"--{key.replace('_', '-')}", str(rest.pop(key)))]
    flags += ["--hadamard"] if rest.pop("hadamard", False) else []
    flags += [] if (balance := rest.pop("balance", None)) is None else ["--balance" if balance else "--no-balance"]
    flags += [f"--skip={glob}" for glob in rest.pop("skip", ())]
    for override in rest.pop("override", ()):
        if override.keys() != {"match", "scheme"}:
            return None
        flags += [f"--set={glob}={override['scheme']}" for glob in override["match"]]
    if rest.pop("calibration", None) and (calibration := recipe.calibration):
        if calibration != CalibrationConfig(calibration.windows, calibration.length):
            return None
        flags += ["--calibration-windows", str(calibration.windows), "--calibration-length", str(calibration.length)]
    return None if rest else flags


def _data_flags(inputs: CalibrationInputs) -> Iterator[str]:
    data = inputs.data.data if isinstance(inputs.data, Samples) else inputs.data
    hub_id, column = (data.hub_id, data.column) if isinstance(data, TextDataset) else (None, None)
    if isinstance(inputs.data, Samples):
        yield from ("--samples", hub_id or "SAMPLES")
    else:
        yield from ("--calibration", SELF if data is None else hub_id or "DATASET")
    yield from [] if column is None else [f"--column={column}"]
    yield from ["--trust-remote-code"] * inputs.trust_remote_code
