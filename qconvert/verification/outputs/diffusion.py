"""Diffusion models: the error of the denoiser's output at several timesteps, and a pipeline's seeded images."""

import inspect
import io
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qconvert.calibration.dataset import TextDataset, spread
from qconvert.checkpoint.folder import PIPELINE_INDEX
from qconvert.checkpoint.pipeline import open_pipeline
from qconvert.containers.files import read_json
from qconvert.errors import QConvertError, require_extra, transformers_errors
from qconvert.execution.device import Device
from qconvert.formatting import plural
from qconvert.layouts.quantized_tensor import QuantizedTensor
from qconvert.readers.checkpoint import NotQuantizedError, open_quantized
from qconvert.readers.source import open_source
from qconvert.reports.outputs import ImagePair, OutputComparison, StepError
from qconvert.verification.classes import FROM_PYTHON
from qconvert.verification.outputs.measures import float_tensors, relative_error
from qconvert.verification.outputs.running import LoadedModel, ModelPair, StoredModel, fits, run_models

_TIMESTEPS = (950, 750, 500, 250, 50)
_STEPS, _PROMPTS, _IMAGE_SIZE = 20, 2, 512
_OWN_PROMPTS = (
    "A red lighthouse on a rocky coast at sunset, photograph",
    "A close-up portrait of an old sailor with a grey beard",
)
_DENOISERS = ("unet", "transformer", "prior", "decoder")
_VAE = "vae"
_LATENTS = ("sample", "hidden_states", "x")

Inputs = dict[str, Any]


def denoiser(pair: ModelPair) -> Callable[[], OutputComparison]:
    """A denoiser without its pipeline has no text encoder, so its latents and its conditioning are random."""
    require_extra("diffusers", "Running the model")
    import diffusers

    name = str((pair.source.config or {})["_class_name"])
    parameters = inspect.signature(getattr(diffusers, name, nn.Module).forward).parameters
    if "timestep" not in parameters:
        raise QConvertError(f"{name} is not a denoiser that diffusers knows. {FROM_PYTHON}.")

    def denoise_all(model: LoadedModel) -> list[Tensor]:
        def denoise(timestep: int) -> Tensor:
            inputs = _random_inputs(model.module.config, list(parameters)[1:], timestep)
            return float_tensors(model.module(**model.on_device(inputs)))[0]

        return model.map(denoise, _TIMESTEPS, "random inputs (its pipeline, if you verify that, gives real ones)")

    def run() -> OutputComparison:
        outputs = zip(_TIMESTEPS, *pair.with_each(denoise_all), strict=True)
        steps = [StepError(timestep, relative_error([before], [after])) for timestep, before, after in outputs]
        return _comparison(f"random latents at {len(steps)} timesteps", steps, [])

    return run


def _random_inputs(config: Any, parameters: Sequence[str], timestep: int) -> Inputs:
    generator, tokens = torch.Generator().manual_seed(timestep), 16

    def noise(*shape: int) -> Tensor:
        return torch.randn(1, *shape, generator=generator)

    size = config.get("sample_size") or 32
    height, width = (size, size) if isinstance(size, int) else size
    inputs = {parameters[0]: noise(config["in_channels"], height, width), "timestep": torch.tensor([timestep])}
    if "img_ids" in parameters:  # Flux takes a sequence of patches with their positions, and a time from 0 to 1
        positions = torch.cartesian_prod(torch.arange(1), torch.arange(height), torch.arange(width)).float()
        inputs[parameters[0]] = inputs[parameters[0]].flatten(2).mT
        inputs |= {"img_ids": positions, "txt_ids": torch.zeros(tokens, 3), "timestep": inputs["timestep"] / 1000}
    widths = ("encoder_hid_dim", "caption_channels", "joint_attention_dim", "cross_attention_dim")
    extra: Inputs = {}
    if text_width := next(filter(None, map(config.get, widths)), None):
        extra["encoder_hidden_states"] = noise(tokens, text_width)
    if pooled_width := config.get("pooled_projection_dim"):
        extra["pooled_projections"] = noise(pooled_width)
    if config.get("guidance_embeds"):
        extra["guidance"] = torch.tensor([3.5])
    if config.get("num_class_embeds") or config.get("num_embeds_ada_norm"):
        extra["class_labels"] = torch.tensor([0])
    if config.get("addition_embed_type") == "text_time":  # SDXL: the original size, the crop and the target size
        pooled_width = config["projection_class_embeddings_input_dim"] - 6 * config["addition_time_embed_dim"]
        sizes = torch.tensor([[1024.0, 1024, 0, 0, 1024, 1024]])
        extra["added_cond_kwargs"] = {"text_embeds": noise(pooled_width), "time_ids": sizes}
    return inputs | {key: value for key, value in extra.items() if key in parameters}


@dataclass(frozen=True)
class _Generation:
    """One prompt's image, and the denoiser's inputs and outputs at some of its steps."""

    image: bytes | None
    steps: list[tuple[Inputs, Tensor]]
    decodings: list[tuple[Any, Inputs, Tensor]]
    """The arguments, the keywords and the output of each call of the VAE's `decode`."""


def pipelines(
    path: Path, original: Path, dataset: TextDataset | None, limit: int | None, device: Device
) -> Callable[[], OutputComparison]:
    """The quantized denoiser gets the original's latents, with the conditioning from its own text encoders."""
    require_extra("diffusers", "Running a pipeline")
    require_extra("transformers", "Running a pipeline")
    prompts = dataset.texts(limit or _PROMPTS) if dataset else _OWN_PROMPTS[:limit]
    if set(_DENOISERS).isdisjoint(open_pipeline(original).models):
        raise QConvertError(f"The pipeline {original} has no denoiser, which would be its unet or transformer.")

    def run() -> OutputComparison:
        before = _Pipeline(original, device).generate(prompts)
        quantized = _Pipeline(path, device)
        after, steps = quantized.generate(prompts), []
        by_prompt = (zip(a.steps, b.steps, strict=False) for a, b in zip(before, after, strict=True))
        for pairs in zip(*by_prompt, strict=False):  # one step of every prompt
            inputs = [own | {key: given[key] for key in _LATENTS if key in given} for (given, _), (own, _) in pairs]
            error = relative_error([output for (_, output), _ in pairs], quantized.denoise(inputs))
            steps.append(StepError(float(torch.as_tensor(inputs[0].get("timestep", math.nan)).flatten()[0]), error))
        both = zip(prompts, before, after, strict=True)
        images = [ImagePair(prompt, a.image, b.image) for prompt, a, b in both if a.image and b.image]
        inputs_used = f"{plural(len(prompts), 'prompt')} at {len(steps)} timesteps"
        decodings = [call for generation in before for call in generation.decodings]
        if not (decodings and quantized.has_quantized_vae):
            return _comparison(inputs_used, steps, images)
        error = relative_error([output for *_, output in decodings], quantized.decode(decodings))
        return _comparison(f"{inputs_used}, and in the VAE", steps, images, error)

    return run


class _Pipeline:
    def __init__(self, path: Path, device: Device) -> None:
        import diffusers

        index = read_json(path / PIPELINE_INDEX)
        names = [name for name in open_pipeline(path).models if index[name][0] in ("diffusers", "transformers")]
        stored = {name: _component(path / name) for name in names}
        whole = fits(stored.values(), device)
        self._models = {name: LoadedModel(model, "module", device, whole) for name, model in stored.items()}
        self._denoiser = next(self._models[name] for name in _DENOISERS if name in self._models)
        vae = stored[_VAE].weights.tensors.values() if _VAE in stored else ()
        self.has_quantized_vae = any(isinstance(tensor, QuantizedTensor) for tensor in vae)
        modules = {name: model.module for name, model in self._models.items()}
        verbosity, bars = diffusers.logging.get_verbosity(), diffusers.logging.is_progress_bar_enabled()
        diffusers.logging.set_verbosity_error()
        diffusers.logging.disable_progress_bar()
        try:
            with transformers_errors(f"diffusers cannot open the pipeline {path}"):
                self._pipeline = diffusers.DiffusionPipeline.from_pretrained(path, trust_remote_code=False, **modules)
        finally:
            diffusers.logging.set_verbosity(verbosity)
            if bars:
                diffusers.logging.enable_progress_bar()
        self._pipeline.set_progress_bar_config(disable=True)
        for name, component in self._pipeline.components.items():
            if isinstance(component, nn.Module) and name not in modules:
                component.to(device.torch, torch.float32)

    def generate(self, prompts: Sequence[str]) -> list[_Generation]:
        """One at a time, because a pipeline keeps the state of its scheduler."""
        models = list(self._models.values())
        return [run_models(models, self._generate, [item], "a prompt")[0] for item in enumerate(prompts)]

    def denoise(self, inputs: Sequence[Inputs]) -> list[Tensor]:
        return self._denoiser.map(lambda given: float_tensors(self._denoiser.module(**given))[0], inputs, "a prompt")

    def decode(self, calls: Sequence[tuple[Any, Inputs, Tensor]]) -> list[Tensor]:
        vae = self._models[_VAE]
        return vae.map(lambda call: float_tensors(vae.module.decode(*call[0], **call[1]))[0], calls, "a prompt")

    @contextmanager
    def _recorded_decodings(self) -> Iterator[list[tuple[Any, Inputs, Tensor]]]:
        """Pipelines call `decode`, which forward hooks do not see."""
        calls: list[tuple[Any, Inputs, Tensor]] = []
        vae: Any = self._models[_VAE].module if _VAE in self._models else None
        if not hasattr(vae, "decode"):
            yield calls
            return

        def decode(*arguments: Any, **keywords: Any) -> Any:
            given = self._denoiser.on_device((arguments, keywords))
            output = type(vae).decode(vae, *arguments, **keywords)
            calls.append((*given, float_tensors(output)[0].clone()))
            return output

        vae.decode = decode
        try:
            yield calls
        finally:
            del vae.decode

    def _generate(self, item: tuple[int, str]) -> _Generation:
        (seed, prompt), steps = item, []
        names = list(inspect.signature(type(self._denoiser.module).forward).parameters)[1:]

        def record(_: nn.Module, arguments: tuple[Any, ...], keywords: Inputs, output: object) -> None:
            inputs = dict(zip(names, arguments, strict=False)) | keywords
            steps.append((self._denoiser.on_device(inputs), float_tensors(output)[0].clone()))

        accepted = inspect.signature(self._pipeline.__call__).parameters
        settings = {"prompt": prompt, "class_labels": [seed], "num_inference_steps": _STEPS, "output_type": "pil"}
        settings["generator"] = torch.Generator().manual_seed(seed)
        with self._denoiser.module.register_forward_hook(record, with_kwargs=True), self._recorded_decodings() as calls:
            output = self._pipeline(**{key: value for key, value in settings.items() if key in accepted})
        images = output["frames"][0] if "frames" in output else output.get("images")
        return _Generation(_png(images[len(images) // 2]) if images else None, spread(steps, len(_TIMESTEPS)), calls)


def _component(folder: Path) -> StoredModel:
    source = open_source(folder)
    try:
        return StoredModel.quantized(open_quantized(folder), source)
    except NotQuantizedError:
        return StoredModel.original(source)


def _png(image: Any) -> bytes:
    image.thumbnail((_IMAGE_SIZE, _IMAGE_SIZE))
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _comparison(
    inputs: str, steps: Sequence[StepError], images: Sequence[ImagePair], vae_error: float = 0.0
) -> OutputComparison:
    errors = [vae_error, *(step.error for step in steps)]
    worst = float(torch.tensor(errors, dtype=torch.float64).max())  # NaN if any is
    return OutputComparison("diffusion", inputs, error=worst, steps=steps, images=images)
