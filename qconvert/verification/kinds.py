"""Which kind of model a config describes, and so which output check suits it. Does not import torch."""

import os
import re

from qconvert._os import shell_command
from qconvert.checkpoint.source import Checkpoint, PathLike
from qconvert.containers.files import read_json
from qconvert.fields import Json
from qconvert.formatting import shell_path

GENERATIVE = r"CausalLM|LMHead|ConditionalGeneration|Seq2Seq|EncoderDecoderModel"
PYTHON_CHECK = "qconvert.verify({!r}, {!r}, model=model, samples=batches)"


def architecture(config: Json | None) -> str:
    """The name of the model's class in transformers, or an empty string."""
    match (config or {}).get("architectures"):
        case [str(name), *_]:
            return name
    return ""


def kind_of(source: Checkpoint) -> str:
    """A key of `reports.outputs.AGREEMENTS`."""
    config, name = source.config or {}, architecture(source.config)
    if "_class_name" in config:
        return "diffusion"
    if "model_type" not in config:
        return "module"
    if re.search(r"For\w*Classification", name):
        labels = config.get("id2label")
        one_score = (len(labels) if isinstance(labels, dict) else config.get("num_labels")) == 1
        if one_score and "Sequence" in name and not _has_processor(source):
            return "reranker"
        # A softmax hides the errors of a regression, and that of a single score is always 1.
        return "module" if one_score or config.get("problem_type") == "regression" else "classifier"
    if pooling_mode(source):
        return "embedding"
    if name.endswith("ForCTC") or (config.get("is_encoder_decoder") and _has_processor(source)):
        return "transcription" if re.search(f"ForCTC|{GENERATIVE}", name) else "module"
    if re.search(f"{GENERATIVE}|MaskedLM|PreTraining|^$", name):
        return "language"
    return "embedding" if name.endswith(("Model", "WithProjection")) else "module"


def pooling_mode(source: Checkpoint) -> str | None:
    """How sentence-transformers makes one vector of a text, such as `mean` or `cls`. None for any other model."""
    name = next((name for name in source.side_files if name.endswith("_Pooling/config.json")), None)
    settings = read_json(source.path / name) if name else source.config or {}
    flags = (key.split("_")[2] for key, on in settings.items() if key.startswith("pooling_mode_") and on)
    mode = settings.get("pooling_mode") or next(flags, None)
    return None if mode is None else str(mode)


def dense_folders(source: Checkpoint) -> list[str]:
    """The folders of sentence-transformers' layers that follow the pooling, in order."""
    return sorted(match[1] for name in source.side_files if (match := re.fullmatch(r"(\d_Dense)/config\.json", name)))


def _has_processor(source: Checkpoint) -> bool:
    return any(name.endswith("processor_config.json") for name in source.side_files)


def output_check_command(
    path: PathLike, original: PathLike | None, model: Checkpoint | None, base: PathLike | None = None
) -> str:
    """The command that checks the outputs of `model`, which is None for a pipeline or an unknown GGUF file."""
    paths = os.fspath(path), "ORIGINAL" if original is None else os.fspath(original)
    if model is None or (kind := kind_of(model)) == "diffusion":
        flags = "--text self"
    elif "model_type" not in (config := model.config or {}):
        return PYTHON_CHECK.format(*paths)
    elif kind == "language":
        generates = re.search(GENERATIVE, architecture(config)) and not config.get("is_encoder_decoder")
        flags = "--text self" if generates else "--text FILE"
    else:
        flags = "--samples PATH" if _has_processor(model) else "--text FILE"
    arguments = map(shell_path, paths)
    return shell_command(
        ["qconvert", "verify", *arguments, *([] if base is None else [f"--base={base}"]), *flags.split()]
    )
