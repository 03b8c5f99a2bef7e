"""ComfyUI."""

from collections.abc import Iterator
from functools import lru_cache

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.models.comfyui import DetectedModel, identify, reason_to_keep
from qconvert.models.module_names import module_of
from qconvert.models.roles import ModelInfo
from qconvert.schemes.scheme import Scheme
from qconvert.targets.base import Entries, Refusal, keep
from qconvert.targets.gguf import gguf_keys, is_for_comfyui
from qconvert.targets.runtimes.base import Deployment, Runtime


@lru_cache(maxsize=1)
def _contents(model: ModelInfo) -> DetectedModel:
    return identify(model.tensors)


def _is_packed(scheme: Scheme) -> bool:
    return scheme.grid.bits < 8


def _is_gguf(deployment: Deployment) -> bool:
    """Such a file is loaded by the extension ComfyUI-GGUF, whose limits are in `models/gguf/diffusion.py`."""
    return deployment.target.name == "gguf"


class ComfyUI(Runtime):
    name, title = "comfyui", "ComfyUI"
    layouts = ("comfyui", "gguf")

    def check_source(self, deployment: Deployment) -> Refusal | None:
        if _is_gguf(deployment):
            is_loaded = is_for_comfyui(gguf_keys(deployment.arrangement))
            return None if is_loaded else Refusal("it is not a diffusion model. Use --runtime llama.cpp")
        if what := _contents(deployment.model).unsupported:
            return Refusal(
                f"it is not known to apply the scales of {what}, and would take the codes for weights. "
                "Use the original file in ComfyUI, or --layout native for qconvert's own loader"
            )
        return None

    def check_tensor(self, entry: ManifestEntry, scheme: Scheme, deployment: Deployment) -> Refusal | None:
        if _is_gguf(deployment):
            return None
        reason = reason_to_keep(entry.name, _contents(deployment.model), _is_packed(scheme))
        return keep(reason) if reason else None

    def check_model(self, entries: Entries, deployment: Deployment) -> Refusal | None:
        return None if _is_gguf(deployment) else self.check_source(deployment)

    def notes(self, entries: Entries, deployment: Deployment) -> Iterator[str]:
        if _is_gguf(deployment):
            return
        qspecs = {entry.name: entry.qspec for entry in entries if entry.qspec}
        if not _contents(deployment.model).known:
            note = "qconvert does not know this model, and could not check that ComfyUI applies its scales."
            if any(_is_packed(qspec.scheme) for qspec in qspecs.values()):
                note += " ComfyUI detects models from weight shapes, so only blocks after the first are packed."
            yield note
        stored = {part.name for entry in entries for part in entry.parts.values()}
        fp8_inputs = (module_of(name) for name, qspec in qspecs.items() if qspec.activations == "fp8")
        if any(f"{module}.input_scale" not in stored for module in fp8_inputs):
            yield (
                "No input_scale is written, so ComfyUI casts activations to FP8 with a scale of 1, which clips values "
                "above 448. Drop --activations if images get worse."
            )

    def load_commands(self, path: str, entries: Entries, deployment: Deployment) -> list[str]:
        if _is_gguf(deployment):
            return [f"put {path} in ComfyUI's models/diffusion_models, and use ComfyUI-GGUF's Unet Loader (GGUF)"]
        if _contents(deployment.model).text_encoder:
            return [f"put {path} in ComfyUI's models/text_encoders"]
        return [f"put {path} in ComfyUI's models/diffusion_models, or models/checkpoints if it holds a VAE too"]
