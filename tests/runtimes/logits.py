"""A tiny model's outputs in transformers and in llama.cpp."""

import json

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer

from qconvert.containers.gguf import read_gguf
from tests.runtimes.programs import llama_cpp, run

PROSE = " ".join(
    f"In {1890 + 7 * number}, the keeper's lamp burned {number} nights, and they'll say we've waited for Rows of them."
    for number in range(40)
)
_EXACT = ("-t", "1", "-fa", "off", "-ctk", "f32", "-ctv", "f32", "-fit", "off", "--no-escape")


def text_for(folder, length):
    """A text of about `length` tokens, and their ids, whose number is a multiple of 4."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding(), tokenizer.no_truncation()
    words = PROSE.split()
    for count in range(1, len(words)):
        ids = tokenizer.encode(text := " ".join(words[:count])).ids
        if len(ids) >= length and len(ids) % 4 == 0:
            return text, ids
    raise AssertionError("The text is too short.")


def load(folder, model_class):
    model, info = getattr(transformers, model_class).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    absent = ("pooler.", "cls.", "visual.", "vision_tower.", "multi_modal_projector.")
    assert not [key for keys in info.values() for key in keys if not any(part in key for part in absent)]
    return model.eval()


def build_from(tensors, config, folder):
    folder.mkdir()
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return load(folder, config["architectures"][0])


def outputs(model, tokens):
    """The logits, or BERT's hidden states."""
    with torch.no_grad():
        if model.config.model_type == "bert":
            return model.base_model(input_ids=tokens).last_hidden_state[0]
        return model(input_ids=tokens, use_cache=False).logits[0]


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def llama_cpp_logits(file, text, *options):
    """The token ids and their logits. llama-results aborts unless the logits' size is a multiple of 16 bytes."""
    results = file.with_name("results.gguf")
    run(llama_cpp("llama-results"), "-m", file, "-p", text, "-o", results, "-c", "512", *_EXACT, *options)
    found = read_gguf(results).tensors
    ids = np.fromfile(results, "<i4", found["tokens"].size, offset=found["tokens"].offset)
    logits = np.fromfile(results, "<f4", found["logits"].size, offset=found["logits"].offset)
    return ids.tolist(), torch.from_numpy(logits).view(len(ids), -1)


def llama_cpp_embedding(file, text):
    """The token ids and the pooled embedding. llama-embedding can exit before it prints, so this reads saved files."""
    folder = file.with_name("embedding")
    options = ("--embedding", "--embd-normalize", "-1", "--save-logits", "--logits-output-dir", folder, *_EXACT)
    run(llama_cpp("llama-debug"), "-m", file, "-p", text, *options)
    (ids,), (values,) = folder.glob("*-tokens.bin"), folder.glob("*-embeddings.bin")
    return np.fromfile(ids, "<i4").tolist(), torch.from_numpy(np.fromfile(values, "<f4"))
