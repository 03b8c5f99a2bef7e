"""`verify --text` on tiny models of each kind."""

import json
from pathlib import Path

import pytest
import torch

import qconvert
from qconvert.calibration.dataset import TextDataset
from qconvert.checkpoint.source import open_checkpoint
from qconvert.verification.divergence import TextTask
from tests.support.optional import require

transformers = require("transformers")
tokenizers = require("tokenizers")

WORDS = ["<unk>", "<s>", "</s>", "<mask>", *"abcdefghijklmnop"]
TEXT = " ".join("abcdefghijklmnop" * 10)
BLOCKS = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
BLOCKS["initializer_range"] = 0.2
MODELS = {
    "llama": ("AutoModelForCausalLM", BLOCKS | {"max_position_embeddings": 33}),
    "bert": ("AutoModelForMaskedLM", BLOCKS),
    "t5": ("AutoModelForSeq2SeqLM", {"d_model": 64, "d_ff": 64, "num_layers": 1, "decoder_start_token_id": 0}),
}


def save(family, vocabulary=20):
    kind, sizes = MODELS[family]
    config = transformers.AutoConfig.for_model(family, vocab_size=vocabulary, **sizes)
    getattr(transformers, kind).from_config(config).save_pretrained("source")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    special_tokens = {"bos_token": "<s>", "cls_token": "<s>", "sep_token": "</s>", "mask_token": "<mask>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special_tokens).save_pretrained("source")
    Path("text.txt").write_text(TEXT)


@pytest.mark.parametrize(
    ("name", "tied", "kind"),
    [
        ("Model", True, "embedding"),
        ("ForCausalLM", False, "embedding"),
        ("ForSequenceClassification", True, "reranker"),
    ],
)
def test_max_kl_checks_the_language_model_in_an_embedding_model_or_a_reranker(name, tied, kind):
    save("llama")
    config = transformers.AutoConfig.from_pretrained("source", tie_word_embeddings=tied, num_labels=1)
    getattr(transformers, f"Llama{name}")(config).save_pretrained("source")
    Path("source/1_Pooling").mkdir()
    Path("source/1_Pooling/config.json").write_text('{"pooling_mode_lasttoken": true}')
    Path("text.txt").write_text(TEXT.replace(" p ", " p\n\n"))
    output = qconvert.quantize("source").path
    assert qconvert.verify(output, "source", text="text.txt").outputs.kind == kind
    report = qconvert.verify(output, "source", text="text.txt", max_kl=0)
    assert report.divergence.kl > 0 and [problem.kind for problem in report.problems] == ["kl"]


@pytest.mark.parametrize("family", MODELS)
def test_fewer_bits_diverge_more(family):
    save(family)
    fine, coarse = (
        qconvert.verify(qconvert.quantize("source", scheme=scheme).path, "source", text="text.txt")
        for scheme in ("int8", "int3")
    )
    assert 0 < fine.divergence.kl < coarse.divergence.kl / 30
    assert fine.divergence.original_perplexity == coarse.divergence.original_perplexity
    assert json.loads(json.dumps(fine.to_dict()))["text"]["tokens"] == {"llama": 160, "bert": 23, "t5": 80}[family]


def test_activation_quantization_adds_divergence():
    save("llama")
    whole, rounded = (
        qconvert.verify(
            qconvert.quantize("source", kind or "whole", scheme="int8-row", activations=kind).path,
            "source",
            text="text.txt",
        )
        for kind in (None, "int8")
    )
    assert 1.2 * whole.divergence.kl < rounded.divergence.kl < 0.1


def test_each_sequence_starts_with_the_bos_token():
    save("llama")
    dataset = TextDataset("the text", "", lambda: iter([TEXT]), True, len(TEXT))
    windows = TextTask(open_checkpoint("source")).sequences(dataset, 32)
    assert windows.shape == (5, 33)
    assert windows[:, :2].tolist() == [[1, 4]] * 5


@pytest.mark.skipif(torch.cuda.is_available(), reason="an index out of range poisons a CUDA context")
def test_a_tokenizer_that_does_not_fit_the_model():
    save("llama", vocabulary=10)
    with pytest.raises(qconvert.QConvertError, match="The model failed on the text"):
        qconvert.verify(qconvert.quantize("source").path, "source", text="text.txt")
