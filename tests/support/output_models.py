"""Tiny random models of each kind that `verify` runs, saved with their tokenizers and processors, and their samples."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from tests.support.optional import require

transformers = require("transformers")
tokenizers = require("tokenizers")

WORDS = ["<unk>", "<s>", "</s>", "<image>", *(f"w{number}" for number in range(60))]
BLOCKS = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
BLOCKS["initializer_range"] = 0.2
VISION = BLOCKS | {"image_size": 16, "patch_size": 8}
RUINED = {"scheme": "int2:tensor"}


def tokenizer(**options):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special_tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special_tokens, **options)


def text_file(paragraphs=8):
    rows = torch.randint(4, len(WORDS), (paragraphs, 12), generator=torch.Generator().manual_seed(0))
    Path("text.txt").write_text("\n\n".join(" ".join(WORDS[token] for token in row) for row in rows))
    return "text.txt"


def image_folder(count=6):
    Path("images").mkdir(exist_ok=True)
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (count, 20, 20, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(f"images/{number}.png")
    return "images"


def _saved(*parts):
    for part in parts:
        part.save_pretrained("source")
    return Path("source")


def language():
    config = transformers.LlamaConfig(vocab_size=len(WORDS), max_position_embeddings=24, **BLOCKS)
    return _saved(transformers.LlamaForCausalLM(config), tokenizer())


def vision_language():
    text = transformers.LlamaConfig(vocab_size=len(WORDS), **BLOCKS)
    vision = transformers.CLIPVisionConfig(**VISION)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=3, image_seq_length=4)
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16),
        tokenizer(extra_special_tokens={"image_token": "<image>"}),
        patch_size=8, vision_feature_select_strategy="default", num_additional_image_tokens=1,
        chat_template="<s> <image> w1 w2",
    )  # fmt: skip
    return _saved(transformers.LlavaForConditionalGeneration(config), processor)


def embedding(pooling="mean_tokens"):
    config = transformers.BertConfig(vocab_size=len(WORDS), **BLOCKS)
    folder = _saved(transformers.BertModel(config, add_pooling_layer=False), tokenizer())
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{pooling}": True}))
    return folder


def text_classifier(labels=5):
    config = transformers.BertConfig(vocab_size=len(WORDS), num_labels=labels, **BLOCKS)
    return _saved(transformers.BertForSequenceClassification(config), tokenizer())


def reranker():
    return text_classifier(labels=1)


def image_classifier(labels=12):
    model = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=labels, **VISION))
    return _saved(model, transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}))


def image_embedding():
    model = transformers.ViTModel(transformers.ViTConfig(**VISION))
    return _saved(model, transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}))


def unet(**options):
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    sizes = {"block_out_channels": [32], "layers_per_block": 1, "cross_attention_dim": 32}
    return require("diffusers").UNet2DConditionModel(8, **blocks, **sizes, **options)


def denoiser():
    return _saved(unet())


def pipeline():
    diffusers = require("diffusers")
    sizes = BLOCKS | {"hidden_size": 32, "num_hidden_layers": 1}
    text = transformers.CLIPTextModel(
        transformers.CLIPTextConfig(vocab_size=99, bos_token_id=0, eos_token_id=2, **sizes)
    )
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = diffusers.AutoencoderKL(block_out_channels=[32]), text, transformers.CLIPTokenizer(model_max_length=8)
    return _saved(diffusers.StableDiffusionPipeline(*parts, unet(), scheduler, None, None, None, False))
