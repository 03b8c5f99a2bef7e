"""transformers and diffusers."""

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.layouts.compressed_tensors import INTEGERS, NVFP4, format_of
from qconvert.models.architectures import RUN_IN_FLOAT32
from qconvert.models.experts import experts_module, has_unloadable_experts
from qconvert.models.module_names import EMBEDDING, HEAD, vocabulary_layer
from qconvert.models.roles import ModelInfo
from qconvert.models.transformers_limits import load_failure
from qconvert.schemes.grids import E2M1, E4M3
from qconvert.schemes.scheme import Scheme
from qconvert.targets.base import Entries, Refusal, keep
from qconvert.targets.runtimes.base import Deployment, Runtime, has_kv_scales, is_diffusers, max_rank
from qconvert.targets.runtimes.vocabulary import check_vocabulary_layer

_PACKAGES = {
    "bnb": "bitsandbytes",
    "compressed-tensors": "compressed-tensors",
    "awq": "gptqmodel",
    "awq-v2": "gptqmodel and a GPU",
    "gptq": "gptqmodel and optimum",
}
"""What it needs to load each layout."""
_OTHER_CHOICES = "Use --runtime vllm, or --layout native"


class Transformers(Runtime):
    name = title = "transformers"
    layouts: tuple[str, ...] = (*_PACKAGES, "native")

    def default_layout(self, model: ModelInfo) -> str:
        """Only the native layout makes every kind of expert smaller in memory."""
        return "native" if model.has_experts or model.architecture.transformers_load_issue else "bnb"

    def check_source(self, deployment: Deployment) -> Refusal | None:
        if is_diffusers(deployment.model):
            return Refusal("it is a diffusers model. Use --runtime diffusers")
        return super().check_source(deployment)

    def check_tensor(self, entry: ManifestEntry, scheme: Scheme, deployment: Deployment) -> Refusal | None:
        layout = deployment.target.name
        if layer := vocabulary_layer(entry.name):
            if refusal := check_vocabulary_layer(layer, Transformers.title, deployment.model):
                return refusal
            if layer == HEAD and layout == "awq":
                return keep("transformers would run with a random head in the awq layout; --runtime vllm loads one")
            if layer == EMBEDDING and scheme.grid != E4M3:
                return keep("transformers loads a quantized embedding only in FP8; --runtime vllm loads integers")
        if layout in ("bnb", "awq-v2") and ".experts." in entry.name:
            return keep(f"experts, which transformers cannot load from {layout} tensors")
        if layout in ("bnb", "awq", "awq-v2") and RUN_IN_FLOAT32.search(entry.name):
            return keep("a layer that transformers or diffusers runs in float32")
        return super().check_tensor(entry, scheme, deployment)

    def check_model(self, entries: Entries, deployment: Deployment) -> Refusal | None:
        layout, model = deployment.target.name, deployment.model
        if has_unloadable_experts(model):
            reason = "it needs this model's experts as 3-D stacks, and the source has them as separate layers"
            return Refusal(f"{reason}. Use --runtime vllm, or start from the original model", fatal=False)
        if layout == "native":
            return None
        if any(entry.split for entry in entries):
            remedy = "Use --runtime transformers, which keeps them as stacks"
            return Refusal(f"it would run with wrong experts, since they are stored one by one. {remedy}", fatal=False)
        if fault := model.architecture.transformers_load_issue:
            return Refusal(f"it {fault}. {_OTHER_CHOICES}")
        if layout in ("awq", "awq-v2") and model.architecture.awq_needs_act_scales:
            reason = f"it looks for scaled activation functions in {model.setting('model_type')}"
            return Refusal(f"{reason}. Use --layout compressed-tensors")
        packed = any(
            entry.qspec and entry.name not in {part.name for part in entry.parts.values()} for entry in entries
        )
        if failure := load_failure(layout, model.config, packed):
            return Refusal(f"{failure}. Use --layout bnb or native", fatal=False)
        if has_kv_scales(entries) and model.setting("per_layer_config", "global_head_dim"):
            reason = "it fails on KV-cache scales if the layers differ in their heads. Use vLLM, or drop --kv-cache"
            return Refusal(reason, fatal=False)
        experts = [entry for entry in entries if experts_module(entry.name) and entry.name.endswith(".weight")]
        if layout == "compressed-tensors":
            return _check_compressed_experts(experts)
        return _wrong_experts(layout) if any(entry.qspec for entry in experts) else None

    def uniform_tensors(self, entries: Entries, deployment: Deployment) -> list[str]:
        """If it can load the experts at all, it decodes them all with one scheme."""
        if deployment.target.name != "compressed-tensors" or any(entry.split for entry in entries):
            return []
        return [entry.name for entry in entries if experts_module(entry.name)]

    def load_commands(self, path: str, entries: Entries, deployment: Deployment) -> list[str]:
        layout, config, corrected = deployment.target.name, deployment.model.config, max_rank(entries) > 0
        if layout == "native":
            return deployment.qconvert_commands(path)
        arguments, needs = [repr(path)], _PACKAGES[layout] + " and peft" * (corrected and layout == "bnb")
        if layout == "awq-v2":
            arguments += ['dtype="float16"', 'device_map="cuda"']
        if layout == "compressed-tensors":
            arguments += ['dtype="bfloat16"'] * any(entry.qspec.scheme.grid == E2M1 for entry in entries if entry.qspec)
            arguments += ["quantization_config=transformers.CompressedTensorsConfig(dequantize=True)"] * corrected
        classes = config.get("architectures")
        class_name = config.get("_class_name") or (classes[0] if isinstance(classes, list) and classes else "AutoModel")
        if "auto_map" in config:
            class_name = "AutoModelForCausalLM" if str(class_name).endswith("CausalLM") else "AutoModel"
        library = "diffusers" if is_diffusers(deployment.model) else "transformers"
        lines = [f"{library}.{class_name}.from_pretrained({', '.join(arguments)})  # needs {needs}"]
        if corrected and deployment.target.adapter_folder:
            lines.append(f"peft.PeftModel.from_pretrained(model, {f'{path}/adapter'!r})  # adds the correction")
        return lines


class Diffusers(Transformers):
    """It also loads the transformers models in a pipeline."""

    name = title = "diffusers"
    layouts = ("bnb", "native")

    def applies_by_default(self, model: ModelInfo) -> bool:
        return is_diffusers(model)

    def check_source(self, deployment: Deployment) -> Refusal | None:
        return Runtime.check_source(self, deployment)


def _check_compressed_experts(experts: Entries) -> Refusal | None:
    qspecs = [entry.qspec for entry in experts if entry.qspec]
    if asymmetric := next((qspec.scheme for qspec in qspecs if qspec.scheme.zero), None):
        return Refusal(f"it loads experts without their zero points. Use -s int{asymmetric.grid.bits}-sym")
    if len(qspecs) < len(experts) or len({qspec.scheme for qspec in qspecs}) > 1:
        return _wrong_experts("floats or mixed schemes in compressed-tensors")
    if qspecs and format_of(qspecs[0]) in (NVFP4, INTEGERS):
        return _wrong_experts(format_of(qspecs[0]))
    return None


def _wrong_experts(stored_as: str) -> Refusal:
    return Refusal(f"it would run with wrong experts if they are stored as {stored_as}. {_OTHER_CHOICES}", fatal=False)
