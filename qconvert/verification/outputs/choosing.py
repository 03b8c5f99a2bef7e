"""Prepares the output check that suits a model, so that bad inputs are refused before any other work."""

from collections.abc import Callable

from qconvert.calibration.samples import Samples
from qconvert.checkpoint.source import CONFIG, Checkpoint
from qconvert.errors import QConvertError, require_extra
from qconvert.execution.device import Device
from qconvert.readers.quantized import QuantizedCheckpoint
from qconvert.verification.classes import FROM_PYTHON, has_language_head, is_bare_decoder, model_class
from qconvert.verification.kinds import kind_of, pooling_mode
from qconvert.verification.options import OutputOptions
from qconvert.verification.outputs import diffusion, language, predictions, retrieval
from qconvert.verification.outputs.limits import require_applicable
from qconvert.verification.outputs.running import ModelPair
from qconvert.verification.outputs.verdict import Measured

_SAMPLES = 64


def prepare_check(
    checkpoint: QuantizedCheckpoint, source: Checkpoint, options: OutputOptions, device: Device
) -> Callable[[], Measured]:
    inputs, limit, kind = options.inputs, options.max_samples or _SAMPLES, _kind(source, options)
    require_applicable(options.limits, kind)
    pair = ModelPair(source, checkpoint, kind, device, options.model)
    if inputs is None:
        if kind not in ("language", "diffusion"):
            raise QConvertError(
                f"--text self needs a model that generates text, and {source.path} does not. "
                "Give it texts with --text FILE, or images or audio with --samples PATH."
            )
        return language.on_text(pair, None, options) if kind == "language" else diffusion.denoiser(pair)
    if kind == "module" or not isinstance(inputs, Samples):
        return predictions.raw_outputs(pair, inputs, limit)
    if kind == "diffusion":
        raise QConvertError(f"{source.path} has no text encoder. Use --text self, or verify its whole pipeline.")
    if dataset := options.dataset:
        takes = model_class(source, kind).main_input_name
        if kind == "transcription" or (takes != "input_ids" and kind != "embedding"):
            raise QConvertError(f"{source.path} does not take text. Give it images or audio with --samples PATH.")
        if kind == "language":
            return language.on_text(pair, dataset, options)
        if kind == "reranker":
            return retrieval.reranking(pair, dataset, limit)
    if kind == "language":
        return language.on_samples(pair, inputs, options)
    by_kind = {"embedding": retrieval.embeddings, "transcription": predictions.transcripts}
    return by_kind.get(kind, predictions.classes)(pair, inputs, limit)


def _kind(source: Checkpoint, options: OutputOptions) -> str:
    if options.model is not None:
        return "module"
    if not {"model_type", "_class_name"} & (source.config or {}).keys():
        raise QConvertError(f"{source.path} has no {CONFIG} from which to build the model. {FROM_PYTHON}.")
    if not isinstance(options.inputs, Samples | None):
        return "module"
    if (kind := kind_of(source)) != "diffusion":
        require_extra("transformers", "Running the model")
    if kind in ("embedding", "reranker") and "max_kl" in options.limits:  # it asks for the language model inside
        return "language" if has_language_head(source) or is_bare_decoder(source) else kind
    return "language" if kind == "embedding" and not pooling_mode(source) and is_bare_decoder(source) else kind
