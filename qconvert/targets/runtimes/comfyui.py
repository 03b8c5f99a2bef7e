"""ComfyUI."""

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.schemes.scheme import Scheme
from qconvert.targets.base import Entries, Refusal, keep
from qconvert.targets.runtimes.base import Deployment, Runtime

_OTHER_MODELS = ("first_stage_model.", "vae.", "audio_vae.", "vocoder.", "cond_stage_model.", "conditioner.")


class ComfyUI(Runtime):
    name, title = "comfyui", "ComfyUI"
    layouts = ("comfyui",)

    def check_source(self, deployment: Deployment) -> Refusal | None:
        return None

    def check_tensor(self, entry: ManifestEntry, scheme: Scheme, deployment: Deployment) -> Refusal | None:
        if entry.name.startswith(_OTHER_MODELS):
            return keep("a VAE or CLIP model beside the diffusion model")
        return super().check_tensor(entry, scheme, deployment)

    def load_commands(self, path: str, entries: Entries, deployment: Deployment) -> list[str]:
        return [f"put {path} in ComfyUI's models/diffusion_models, or models/checkpoints if it holds a VAE too"]
