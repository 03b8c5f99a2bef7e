"""Write a checkpoint of random values: synthetic.py FOLDER LAYERS [moe]

It has the names and shapes of Llama-3.1-8B, or with `moe` those of Qwen3-30B-A3B.
"""

import json
import sys
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase

import torch
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from qconvert.models.gguf.tokenizer_splits import PRE_TOKENIZERS

HIDDEN, INTERMEDIATE, KV, VOCAB = 4096, 14336, 1024, 128256
SPECIAL_TOKENS, MERGES = 256, 280_147
SHARD_BYTES = 5_000_000_000
BLOCK = {
    "input_layernorm": (HIDDEN,),
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KV, HIDDEN),
    "self_attn.v_proj": (KV, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "post_attention_layernorm": (HIDDEN,),
    "mlp.gate_proj": (INTERMEDIATE, HIDDEN),
    "mlp.up_proj": (INTERMEDIATE, HIDDEN),
    "mlp.down_proj": (HIDDEN, INTERMEDIATE),
}
CONFIG = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": HIDDEN, "vocab_size": VOCAB,
    "intermediate_size": INTERMEDIATE, "num_attention_heads": 32, "num_key_value_heads": 8,
}  # fmt: skip
MOE_HIDDEN, EXPERT_WIDTH, EXPERTS, MOE_VOCAB = 2048, 768, 128, 151936
EXPERT = {"gate": (EXPERT_WIDTH, MOE_HIDDEN), "up": (EXPERT_WIDTH, MOE_HIDDEN), "down": (MOE_HIDDEN, EXPERT_WIDTH)}
MOE_BLOCK = {
    "input_layernorm": (MOE_HIDDEN,),
    "self_attn.q_proj": (4096, MOE_HIDDEN),
    "self_attn.k_proj": (512, MOE_HIDDEN),
    "self_attn.v_proj": (512, MOE_HIDDEN),
    "self_attn.o_proj": (MOE_HIDDEN, 4096),
    "self_attn.q_norm": (128,),
    "self_attn.k_norm": (128,),
    "post_attention_layernorm": (MOE_HIDDEN,),
    "mlp.gate": (EXPERTS, MOE_HIDDEN),
    **{f"mlp.experts.{i}.{name}_proj": shape for i in range(EXPERTS) for name, shape in EXPERT.items()},
}
MOE_CONFIG = {
    "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "hidden_size": MOE_HIDDEN,
    "vocab_size": MOE_VOCAB, "intermediate_size": 6144, "moe_intermediate_size": EXPERT_WIDTH, "num_experts": EXPERTS,
    "num_experts_per_tok": 8, "norm_topk_prob": True, "num_attention_heads": 32, "num_key_value_heads": 4,
    "head_dim": 128,
}  # fmt: skip


def write_tokenizer(folder: Path) -> None:
    """GGUF stores the tokenizer. This one has as many tokens and merges as Llama 3's, all made of lowercase letters."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    spellings = ("".join(letters) for length in (2, 3, 4) for letters in product(ascii_lowercase, repeat=length))
    words = list(islice(spellings, VOCAB - SPECIAL_TOKENS - len(alphabet)))
    merges = [(word[:-cut], word[-cut:]) for cut in (1, 2, 3) for word in words if len(word) > cut][:MERGES]
    vocab = {text: index for index, text in enumerate(alphabet + words)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=True))
    (pattern,) = next(known.patterns for known in PRE_TOKENIZERS if known.name == "llama-bpe")
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.add_special_tokens([f"<|special_{index}|>" for index in range(SPECIAL_TOKENS)])
    tokenizer.save(str(folder / "tokenizer.json"))


def write(folder: Path, layers: int, moe: bool = False) -> None:
    block, embedding = (MOE_BLOCK, (MOE_VOCAB, MOE_HIDDEN)) if moe else (BLOCK, (VOCAB, HIDDEN))
    shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens.weight": embedding}
    shapes |= {f"model.layers.{i}.{name}.weight": shape for i in range(layers) for name, shape in block.items()}
    shapes |= {"model.norm.weight": embedding[1:], "lm_head.weight": embedding}
    sizes = {name: 2 * torch.Size(shape).numel() for name, shape in shapes.items()}
    shards: list[list[str]] = [[]]
    for name in shapes:
        if sizes[name] + sum(sizes[other] for other in shards[-1]) > SHARD_BYTES:
            shards.append([])
        shards[-1].append(name)

    folder.mkdir(parents=True)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {name: torch.empty(shapes[name], dtype=torch.bfloat16, device=device) for name in names}
        save_file({n: t.normal_(t.dim() == 1, 0.02).cpu() for n, t in tensors.items()}, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = {"dtype": "bfloat16", "num_hidden_layers": layers, "eos_token_id": VOCAB - 1, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps((MOE_CONFIG if moe else CONFIG) | config))
    write_tokenizer(folder)


if __name__ == "__main__":
    write(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:] == ["moe"])
