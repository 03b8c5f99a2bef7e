"""Which models each runtime loads with a quantized output head or token embedding.

That depends on each model's own code, and SGLang silently skips the tensors of one that does not expect them. So the
table lists only the models that tests/runtimes loads.
"""

from qconvert.models.module_names import EMBEDDING, HEAD
from qconvert.models.roles import ModelInfo
from qconvert.targets.base import Refusal, keep

_IN_ALL = {
    "llama", "llama4", "mistral", "mistral3", "qwen2", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe", "phi3",
    "deepseek_v3",
}  # fmt: skip
_HEAD_IN_ALL = _IN_ALL | {"qwen3_5", "qwen3_5_moe", "glm4_moe", "nemotron_h"}
_IN_TRANSFORMERS = (_HEAD_IN_ALL | {"mixtral", "qwen3_next", "gpt_oss"}) - {"llama4"}
_MODEL_TYPES = {
    ("vLLM", HEAD): _HEAD_IN_ALL | {"mixtral"},
    ("vLLM", EMBEDDING): _IN_ALL,
    ("SGLang", HEAD): _HEAD_IN_ALL | {"qwen3_next"},
    ("transformers", HEAD): _IN_TRANSFORMERS,
    ("transformers", EMBEDDING): _IN_TRANSFORMERS,
}
_TITLES = {HEAD: "output head", EMBEDDING: "embedding"}


def check_vocabulary_layer(layer: str, runtime: str, model: ModelInfo) -> Refusal | None:
    """Why the runtime with this title cannot load the model's `HEAD` or `EMBEDDING` quantized, in any scheme."""
    if not _is_untied(model):
        return keep(
            f"{runtime} cannot share quantized weights, and the config does not set tie_word_embeddings to false"
        )
    if (runtime, layer) not in _MODEL_TYPES:
        return keep(f"{runtime} does not load a quantized {_TITLES[layer]}")
    if not model.known or str(model.setting("model_type")) not in _MODEL_TYPES[runtime, layer]:
        return keep(f"{runtime} is not known to load a quantized {_TITLES[layer]} in {model.setting('model_type')}")
    return None


def _is_untied(model: ModelInfo) -> bool:
    """The default differs between models, and runtimes differ in whether they read the text model's setting."""
    scopes = (scope for scope in (model.config, model.config.get("text_config")) if isinstance(scope, dict))
    settings = [scope.get("tie_word_embeddings") for scope in scopes]
    return False in settings and True not in settings
