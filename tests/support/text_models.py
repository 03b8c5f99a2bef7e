"""Small random language models with a tokenizer, and random text in their vocabulary."""

from pathlib import Path

import torch

from tests.support.optional import require
from tests.support.tiny_models import CONFIGS, saved

transformers = require("transformers")
tokenizers = require("tokenizers")

WORDS = ["<unk>", "<s>", "</s>", "user", "assistant", *(f"w{number}" for number in range(123))]
HELD_OUT = torch.randint(5, 25, (8, 32), generator=torch.Generator().manual_seed(1))


def text(count=2000):
    return " ".join(WORDS[token] for token in torch.randint(5, 25, (count,)))


def source(kind="llama", fused=False, auto="AutoModelForCausalLM", **config):
    config = transformers.AutoConfig.for_model(kind, **CONFIGS.get(kind, {}) | config)
    model = getattr(transformers, auto).from_config(config).eval()
    folder = saved(model, fused)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>", mask_token="<unk>")
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.role }} {{ turn.content }} </s> {% endfor %}"
    tokenizer.save_pretrained(folder)
    Path("text.txt").write_text(text())
    return model, folder
