"""vLLM. tests/runtimes checks these limits against its loaders."""

from collections.abc import Iterator

from qconvert._os import shell_command
from qconvert.checkpoint.entry import ManifestEntry
from qconvert.layouts.compressed_tensors import FP8_BLOCK
from qconvert.models.experts import experts_module
from qconvert.models.module_names import EMBEDDING
from qconvert.schemes.grids import E2M1, IntGrid
from qconvert.schemes.presets import PRESETS
from qconvert.schemes.scheme import Scheme
from qconvert.targets.base import Entries, Refusal, keep
from qconvert.targets.runtimes.base import Deployment, has_kv_scales, max_rank
from qconvert.targets.runtimes.servers import Server


class VLLM(Server):
    name, title = "vllm", "vLLM"

    def _can_permute_rows(self, scheme: Scheme, deployment: Deployment) -> bool:
        return deployment.target.name == "compressed-tensors" and not scheme.zero and scheme.block != FP8_BLOCK

    def _check_vocabulary(
        self, layer: str, entry: ManifestEntry, scheme: Scheme, deployment: Deployment
    ) -> Refusal | None:
        if refusal := super()._check_vocabulary(layer, entry, scheme, deployment):
            return refusal
        # Its lookup kernel ignores zero points, and takes no code that spans two words.
        if layer == EMBEDDING and (
            scheme.zero or not isinstance(scheme.grid, IntGrid) or scheme.grid.bits not in (4, 8)
        ):
            return keep("vLLM looks up an embedding only as int4-sym, int8-sym or int8-row")
        return None

    def _check_scheme(self, entry: ManifestEntry, scheme: Scheme, deployment: Deployment) -> Refusal | None:
        if deployment.model.architecture.router_scales_inputs and scheme.grid == E2M1 and experts_module(entry.name):
            reason = "its kernels for FP4 experts apply this model's router weights twice, which gives wrong outputs"
            return Refusal(f"{reason}. Use -s int4-sym or -s fp8")
        return super()._check_scheme(entry, scheme, deployment)

    def notes(self, entries: Entries, deployment: Deployment) -> Iterator[str]:
        if (model_type := deployment.model.setting("model_type")) and not deployment.model.known:
            yield (
                f"qconvert does not know the architecture {model_type}. Which layers {self.title} fuses, and which it "
                "needs in floating point, was inferred from their names and could not be checked."
            )
        if any(entry.qspec and entry.qspec.scheme == PRESETS["mxfp4"] for entry in entries):
            yield (
                "On Blackwell GPUs, vLLM also quantizes the activations of mxfp4 layers to 4 bits, which loses more "
                "accuracy than `verify` measures. nvfp4 and int4-sym keep their activations in 16 bits."
            )
        if deployment.model.architecture.interleaved_experts and any(entry.split for entry in entries):
            yield "These experts load in vLLM 0.36. vLLM 0.25 raises an IndexError on them."

    def load_commands(self, path: str, entries: Entries, deployment: Deployment) -> list[str]:
        words = ["vllm", "serve", path]
        if deployment.tp_size > 1:
            words += ["--tensor-parallel-size", str(deployment.tp_size)]
        words += ["--kv-cache-dtype", "fp8"] * has_kv_scales(entries)
        if rank := max_rank(entries):
            words += ["--enable-lora", "--max-lora-rank", str(max(8, 1 << (rank - 1).bit_length()))]
            words += ["--lora-modules", f"corrected={path}/adapter"]
        return [shell_command(words)]
