"""The tables of transformers' limits cover what its modeling code does."""

from collections import defaultdict

import pytest

from qconvert.models.transformers_limits import load_failure, reads_weight_directly
from tests.support.modeling_scan import weight_reads
from tests.support.optional import require

require("transformers")
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name  # noqa: E402
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES  # noqa: E402

CT = "compressed-tensors"

HARMLESS_READS = {
    ("qwen2_vl", "mlp.fc2"),  # in `get_dtype` and `get_device`, which the forward pass does not call
    ("seamless_m4t", "ffn.fc2"),  # allows for bitsandbytes' dtypes, and the other packed layouts fail to load
    ("seamless_m4t_v2", "ffn.fc2"),
    ("vjepa2", "patch_embeddings.proj"),  # a convolution with the name of a linear layer
}
PARTS = {"blip_2_qformer", "gemma4_audio", "maskformer-swin"}
"""Models that share a file with a larger one, and lack the layers that it reads."""
FULL_NAMES = {"kernel": "tdnn.0.kernel", "k_proj": "bbox_attention.k_proj", "k_linear": "bbox_attention.k_linear"}
"""For the layers whose parent the scan cannot name."""
NOT_QUANTIZED = {
    "afmoe": {"gate"},
    "longcat_flash": {"classifier"},
    "minicpmv4_6": {"linear_1", "linear_2"},
    **{name: {"out_proj"} for name in ("t5gemma", "t5gemma2")},
    **{name: {"k_proj", "q_proj", "k_linear", "q_linear"} for name in ("detr", "dab_detr", "conditional_detr")},
    "maskformer": {"k_proj", "q_proj"},
}
"""Layers that `_init_weights` reads, but that are routers, in a vision tower, or in an optional head."""
NO_LINEAR_QUANTIZED = {
    "bit", "efficientnet", "regnet", "resnet", "rt_detr_resnet", "swiftformer", "swin2sr", "phi4_multimodal",
}  # fmt: skip
"""Convolutional networks, and a model that reads weights only in its vision tower."""


def scanned():
    """Each model type that can be loaded on its own, with what its modeling code reads."""
    types = defaultdict(list)
    for kind in CONFIG_MAPPING_NAMES:
        folder = model_type_to_module_name(kind)
        if kind in MODEL_MAPPING_NAMES or not types[folder]:
            types[folder].append(kind)
    return [(folder, kind, reads) for folder, reads in weight_reads().items() for kind in types[folder]]


def test_every_weight_that_inference_reads_directly_is_kept():
    found = [
        (kind, layer)
        for folder, kind, reads in scanned()
        for layer in reads.in_inference
        if layer != "lm_head" and kind not in PARTS and (folder, layer) not in HARMLESS_READS
    ]
    assert {("mamba", "mixer.dt_proj"), ("wavlm", "attention.q_proj")} <= set(found)

    def kept(kind, layer):
        config = {"model_type": kind, "slow_but_exact": True}
        return reads_weight_directly(f"model.{FULL_NAMES.get(layer, layer)}.weight", (), config)

    assert [pair for pair in found if not kept(*pair)] == []


@pytest.mark.parametrize("layout", [CT, "gptq"])
def test_every_model_that_initializes_a_packed_weight_is_known_to_fail(layout):
    failing = {
        kind
        for folder, kind, reads in scanned()
        if reads.in_initialization - NOT_QUANTIZED.get(folder, set()) or (reads.every_linear and layout == CT)
        if folder not in NO_LINEAR_QUANTIZED
    }
    assert {"modernbert", "mamba"} <= failing
    assert sorted(kind for kind in failing if not load_failure(layout, {"model_type": kind})) == []


def test_other_layers_and_models_are_not_affected():
    names = {"head.attention.in_proj_weight", "head.attention.out_proj.weight", "layers.0.attn.out_proj.weight"}
    assert [name for name in names if reads_weight_directly(name, names, {})] == ["head.attention.out_proj.weight"]
    assert not reads_weight_directly("layers.0.mixer.out_proj.weight", (), {"model_type": "nemotron_h"})
    assert not reads_weight_directly("h.0.mlp.dense_4h_to_h.weight", (), {"model_type": "bloom"})
    assert not reads_weight_directly("layers.0.attention.q_proj.weight", (), {"model_type": "wav2vec2"})

    tower = {"model_type": "siglip_vision_model"}
    assert load_failure(CT, tower)
    assert not load_failure(CT, {"model_type": "gemma3", "text_config": {}, "vision_config": tower})
    assert load_failure(CT, {"model_type": "instructblip", "text_config": {"model_type": "t5"}})
    assert not load_failure(CT, {"model_type": "modernbert"}, packed=False)
    assert not load_failure("bnb", {"model_type": "modernbert"})
    assert not load_failure("gptq", {"model_type": "dinov2"})
