"""Small random quantized models, and float reference models that hold the same weights dequantized."""

from pathlib import Path

import torch
from safetensors.torch import save_model
from torch import nn

import qconvert
from qconvert.commands.dequantize import dequantize
from qconvert.nn.modules import packed_of
from tests.support.optional import require

TOKENS = torch.tensor([[5, 17, 3, 99, 42, 8, 61, 20], [7, 7, 30, 2, 88, 14, 9, 50]])
_TEXT = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.1}
_TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
CONFIGS = {
    "llama": _TEXT,
    "gemma3_text": _TEXT,
    "gpt2": {"vocab_size": 128, "n_embd": 64, "n_layer": 2, "n_head": 4, "bos_token_id": 1, "eos_token_id": 1},
    "mixtral": _TEXT | _EXPERTS,
    "qwen3_moe": _TEXT | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
    "gpt_oss": _TEXT | _EXPERTS,
    "llama4_text": _TEXT | _EXPERTS | {"intermediate_size_mlp": 128},
}
TIED = {"config": {"tie_word_embeddings": True}, "set": "*embed_tokens=int8-row"}


def convert(source, **options):
    """Uses round-to-nearest, which is quick. Loading does not depend on the method."""
    options = {"method": "rtn", "balance": True, "device": "cpu", **options}
    return qconvert.quantize(source, Path(source).with_stem("converted"), overwrite=True, **options).path


def saved(model, fused=False):
    """Save the model with random biases and norms, because their initial zeros and ones would hide a failed load."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained("original", **({"save_original_format": False} if fused else {}))
    return Path("original").absolute()


def language_model(kind, *, fused=False, config=None, **options):
    transformers = require("transformers")
    config = transformers.AutoConfig.for_model(kind, **CONFIGS.get(kind, {}) | (config or {}))
    return convert(saved(transformers.AutoModelForCausalLM.from_config(config), fused), **options)


def float_reference(path, model, **options):
    """The float reference for `model`: its class, loaded from the dequantized checkpoint at `path`."""
    plain = dequantize(path, "dequantized", dtype="float32", device="cpu", overwrite=True).path
    return type(model).from_pretrained(plain, **{"dtype": model.dtype} | options)


def loaded_pair(build, **options):
    """For a plain torch module: the quantized model, its float reference, and the checkpoint's path."""
    save_model(build(), "original.safetensors")
    path = convert("original.safetensors", **options)
    reference = build()
    reference.load_state_dict(qconvert.load_state_dict(path))
    with torch.device("meta"):
        model = build()
    return qconvert.load_into(model, path).eval(), reference.eval(), path


def mlp():
    return nn.Sequential(nn.Linear(128, 96), nn.GELU(), nn.LayerNorm(96), nn.Linear(96, 64, bias=False))


class Mixed(nn.Module):
    """Layers that torch builds in unusual ways, and code that uses weights without calling their layers."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 32, padding_idx=0)
        self.block = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)
        self.conv = nn.Conv1d(32, 48, 3, padding=1, padding_mode="circular", groups=2)
        self.back = nn.ConvTranspose1d(48, 32, 3, padding=1)
        self.mix = nn.Linear(32, 32)
        self.head = nn.Linear(32, 50, bias=False)

    def forward(self, tokens):
        x = self.block(self.embed(tokens))
        x = self.back(self.conv(x.mT)).mT.to(self.mix.weight.dtype)
        return self.head(x @ self.mix.weight.T + nn.functional.linear(x, self.mix.weight, self.mix.bias))


def logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model(tokens.to(model.device if model.device.type != "meta" else "cpu")).logits


def quantized_names(model):
    return {f"{path}.{name}".lstrip(".") for path, module in model.named_modules() for name in packed_of(module)}


def held_bytes(model):
    storages = (tensor.untyped_storage() for tensor in (*model.parameters(), *model.buffers()))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def assert_near(found, expected, limit=1e-4):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    found, expected = found.detach().double().cpu(), expected.detach().double().cpu()
    assert (found - expected).norm() < limit * expected.norm()
