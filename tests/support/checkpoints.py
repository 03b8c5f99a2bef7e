"""Small checkpoints for tests, written by the safetensors library, and ways to tamper with converted ones."""

import json
from dataclasses import replace

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from qconvert.checkpoint.entry import Part
from qconvert.checkpoint.manifest import Manifest, manifest_beside
from qconvert.containers.files import checksum
from qconvert.containers.safetensors import read_header


def llama_config(layers=2, hidden=64, inner=192, vocab=100):
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": vocab,
        "tie_word_embeddings": False,
    }


def llama_tensors(config, dtype=torch.bfloat16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    hidden, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]

    def matrix(rows, columns):
        uneven = 0.5 + torch.rand(columns, generator=generator)
        return (torch.randn(rows, columns, generator=generator) * 0.05 * uneven).to(dtype)

    def norm():
        return (0.5 + torch.rand(hidden, generator=generator)).to(dtype)

    tensors = {"model.embed_tokens.weight": matrix(vocab, hidden)}
    for layer in range(config["num_hidden_layers"]):
        block = {
            "input_layernorm": norm(),
            "self_attn.q_proj": matrix(hidden, hidden),
            "self_attn.k_proj": matrix(hidden // 2, hidden),
            "self_attn.v_proj": matrix(hidden // 2, hidden),
            "self_attn.o_proj": matrix(hidden, hidden),
            "post_attention_layernorm": norm(),
            "mlp.gate_proj": matrix(inner, hidden),
            "mlp.up_proj": matrix(inner, hidden),
            "mlp.down_proj": matrix(hidden, inner),
        }
        tensors |= {f"model.layers.{layer}.{name}.weight": tensor for name, tensor in block.items()}
    return tensors | {"model.norm.weight": norm(), "lm_head.weight": matrix(vocab, hidden)}


def write_folder(folder, tensors, config, shards=1):
    """Tensors are assigned to shards round-robin, so that each layer spans all shards."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    files = (
        [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    file_of = {name: files[i % shards] for i, name in enumerate(tensors)}
    for file in files:
        save_file({name: t for name, t in tensors.items() if file_of[name] == file}, folder / file, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": file_of}))
    return folder


def gguf_source(folder, tensors=None, **config):
    """A Llama of one layer with a tokenizer. K types fit every width but that of the down projection."""
    from tests.support.tokenizers import VOCAB_SIZE, save_tokenizer

    config = llama_config(layers=1, hidden=256, inner=96, vocab=VOCAB_SIZE) | config
    save_tokenizer(write_folder(folder, llama_tensors(config) | (tensors or {}), config, shards=2), "smollm")
    return folder


def relative_error(decoded, source):
    return ((decoded.double() - source.double()).norm() / source.double().norm()).item()


def contents(path):
    """Every file below a folder, hidden ones too."""
    return {str(file.relative_to(path)): file.read_bytes() for file in path.rglob("*") if file.is_file()}


def flip_byte(file, position):
    data = bytearray(file.read_bytes())
    data[position] ^= 0x10
    file.write_bytes(data)


def flip_in_tensor(file, name):
    flip_byte(file, read_header(file).tensors[name].offset + 1)


def resave(file, change):
    """Change a file's tensors as another tool would, keeping its metadata."""
    with safe_open(file, "pt") as opened:
        metadata, names = opened.metadata(), opened.keys()
        tensors = {name: opened.get_tensor(name).clone() for name in names}
    change(tensors)
    save_file(tensors, file, metadata)
    return tensors


def forge(file, change):
    """Change a single-file checkpoint's tensors as a faulty converter would, keeping every checksum valid."""
    header_manifest = Manifest.from_header(read_header(file))
    tensors = resave(file, change)

    def with_new_checksum(part):
        return Part(part.name, checksum(tensors[part.name].view(torch.uint8).numpy().tobytes()))

    entries = [
        replace(r, parts={key: with_new_checksum(part) for key, part in r.parts.items()})
        for r in header_manifest.entries
    ]
    save_file(tensors, file, header_manifest.metadata(entries, {}))
    manifest = json.loads(manifest_beside(file).read_text())
    for entry in entries:
        manifest["tensors"][entry.name] |= entry.to_json()
    manifest_beside(file).write_text(json.dumps(manifest))
