"""The architectures that qconvert writes to GGUF and reads from it."""

from qconvert.models.gguf.architectures.base import GgufArchitecture
from qconvert.models.gguf.architectures.bert import Bert
from qconvert.models.gguf.architectures.deepseek import DeepseekV2, DeepseekV3
from qconvert.models.gguf.architectures.gemma import Gemma2, Gemma3
from qconvert.models.gguf.architectures.gpt2 import Gpt2
from qconvert.models.gguf.architectures.gpt_oss import GptOss
from qconvert.models.gguf.architectures.llama import Llama, Ministral3, Mistral, Mixtral
from qconvert.models.gguf.architectures.phi3 import Phi3
from qconvert.models.gguf.architectures.qwen import Qwen2, Qwen2Vl, Qwen3, Qwen3Moe, Qwen3Vl, Qwen3VlMoe
from qconvert.models.gguf.architectures.qwen35 import Qwen35

GGUF_ARCHITECTURES: tuple[type[GgufArchitecture], ...] = (
    *(Mixtral, Ministral3, Mistral, Llama, Qwen2, Qwen2Vl, Qwen3, Qwen3Moe, Qwen3Vl, Qwen3VlMoe, Qwen35),
    *(Gemma2, Gemma3, Phi3, Gpt2, GptOss, DeepseekV2, DeepseekV3, Bert),
)
"""A file is read by the first that recognizes it."""

BY_MODEL_TYPE = {model_type: row for row in GGUF_ARCHITECTURES for model_type in row.model_types}

WRAPPERS = {
    "gemma3": "gemma3_text",
    "mistral3": "mistral",
    **dict.fromkeys(["llava", "llava_next"], "llama"),
    **{name: f"{name}_text" for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5")},
}
"""Vision-language models, and the type of their text model unless `text_config` names another."""

WITH_MROPE = {row.restored_as: row for row in GGUF_ARCHITECTURES if row.restored_as}
"""What a config with `mrope_section` was restored from."""
