"""Small tokenizers of each kind, trained on the text below, with the steps that real models' tokenizer.json files have.

`save_tokenizer(folder, kind)` writes one, and returns it. Its ids are below `VOCAB_SIZE`, unless another size is given.
"""

import functools
import io
import json

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

from qconvert.models.gguf.tokenizer_splits import PRE_TOKENIZERS

VOCAB_SIZE = 512

HARD_TEXT = (
    "The keeper's lamp isn't lit; they'll say WE'VE waited, I'M sure, and she'd agree. 'Tis O'Reilly's.\n"
    "Rows:   12  345\t\t6789 \n  0 and 1234567 or 3.14159, 1,000,000; x2 ½ ٣٤٥ 2nd   7\n\n\n   42\r\n\r\n"
    "def readHTTPHeader(self, maxSize=1024):\n    return {'a': [1, 2]}  # path/to/file.txt\n\t\tpass;\n//\n/x\n"
    "量化模型很小，真的。 日本語のテキストとカタカナ 123個 mixed中文words\n"  # noqa: RUF001
    "Café naïve Ångström déjà vu, Übergröße señor! Привет, мир. नमस्ते दुनिया สวัสดี\n"
    "Emoji 🙂🙂 👩‍🔬 🇳🇴 and symbols $5+€6=<7> ... ?! “quoted” — _under_score_ @name #tag  \n"
    "trailing spaces   \n \n end"
)
"""Text on which pre-tokenizers differ. It is in NFC."""

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)

BPE_KINDS = (*(known.name for known in PRE_TOKENIZERS), "phi-4", "gpt-oss")
"""Each is named after its value of `tokenizer.ggml.pre`, except for those in `PRE_OF_KIND`."""
PRE_OF_KIND = {"phi-4": "dbrx", "gpt-oss": "gpt-4o"}
SENTENCEPIECE_KINDS = ("llama-spm", "mistral-spm", "gemma-spm")
KINDS = (*BPE_KINDS, *SENTENCEPIECE_KINDS, "wordpiece")

_ADDS_BOS = ("llama-bpe", "tekken", "deepseek-llm", "deepseek-coder", "deepseek-v3", *SENTENCEPIECE_KINDS)
_CHAT_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


def save_tokenizer(folder, kind="gpt-2", vocab_size=VOCAB_SIZE, *, chat_template=CHATML):
    """Write tokenizer.json and tokenizer_config.json. Byte-level and SentencePiece kinds need about 450 ids."""
    tokenizer = Tokenizer.from_str(_trained(kind, vocab_size))
    if kind == "wordpiece":
        settings = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "cls", "sep", "pad", "mask")}
    else:
        settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": chat_template}
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **settings})
    )
    return tokenizer


def save_sentencepiece_model(folder, vocab_size=VOCAB_SIZE, **options):
    """Write a tokenizer.model like Llama 2's, and return its processor. `options` go to SentencePiece's trainer."""
    import sentencepiece

    model = io.BytesIO()
    defaults = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
        "split_digits": True,
        "character_coverage": 0.98,
        "hard_vocab_limit": False,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(HARD_TEXT.split("\n")),
        model_writer=model,
        vocab_size=vocab_size,
        num_threads=1,
        minloglevel=2,
        **defaults | options,
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@functools.cache
def _trained(kind, vocab_size):
    if kind == "wordpiece":
        return _wordpiece(vocab_size).to_str()
    tokenizer = (_sentencepiece if kind in SENTENCEPIECE_KINDS else _byte_level)(kind, vocab_size - 4)
    tokenizer.add_special_tokens(_CHAT_TOKENS)
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    if kind in _ADDS_BOS:
        bos = [("<s>", tokenizer.token_to_id("<s>"))]
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", bos)
    assert tokenizer.get_vocab_size() <= vocab_size
    return tokenizer.to_str()


def _byte_level(kind, vocab_size):
    known = next(known for known in PRE_TOKENIZERS if known.name == PRE_OF_KIND.get(kind, kind))
    tokenizer = Tokenizer(models.BPE(ignore_merges=known.ignore_merges or kind == "gpt-oss"))
    uses_regex = kind in ("gpt-2", "smollm")
    steps = [
        pre.Digits(individual_digits=True)
        if pattern == r"\p{N}"
        else pre.Split(Regex(pattern), "removed" if kind == "phi-4" else "isolated", invert=kind == "phi-4")
        for pattern in (known.patterns[:-1] if uses_regex else known.patterns)
    ]
    tokenizer.pre_tokenizer = pre.Sequence([*steps, pre.ByteLevel(add_prefix_space=False, use_regex=uses_regex)])
    tokenizer.decoder = decoders.ByteLevel()
    if kind.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    return _train(tokenizer, vocab_size, ["<s>", "</s>"], initial_alphabet=pre.ByteLevel.alphabet())


def _train(tokenizer, vocab_size, special_tokens, text=(HARD_TEXT,), **options):
    trainer = trainers.BpeTrainer(vocab_size=vocab_size, special_tokens=special_tokens, show_progress=False, **options)
    tokenizer.train_from_iterator(text, trainer)
    return tokenizer


def _sentencepiece(kind, vocab_size):
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.pre_tokenizer = pre.Metaspace()
    common = "".join(char for char in HARD_TEXT if " " <= char <= "\xff")  # the rest falls back to bytes
    document = json.loads(_train(tokenizer, vocab_size, ["<unk>", "<s>", "</s>", *byte_tokens], [common]).to_str())
    tokenizer = Tokenizer.from_str(json.dumps(document | {"added_tokens": document["added_tokens"][:3]}))
    replace = normalizers.Replace(" ", "▁")
    tokenizer.normalizer, tokenizer.pre_tokenizer = {
        "llama-spm": (normalizers.Sequence([normalizers.Prepend("▁"), replace]), None),
        "mistral-spm": (None, pre.Metaspace(prepend_scheme="first", split=False)),
        "gemma-spm": (replace, pre.Split(" ", "merged_with_previous")),
    }[kind]
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def _wordpiece(vocab_size):
    """Built from the text's characters and words, because WordPiece's trainer is not deterministic."""
    normalizer, splitter = normalizers.BertNormalizer(), pre.BertPreTokenizer()
    words = [word for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(HARD_TEXT))]
    letters = sorted({char for word in words for char in word if char.isascii() or "\u4e00" <= char <= "\u9fff"})
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    pieces = [*special, *letters, *(f"##{char}" for char in letters if char.isascii() and char.isalnum())]
    pieces += [piece for word in words if word.isascii() and len(word) > 3 for piece in (word[:3], f"##{word[3:]}")]
    vocab = {piece: index for index, piece in enumerate(list(dict.fromkeys(pieces))[:vocab_size])}
    tokenizer = Tokenizer(models.WordPiece(vocab, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.decoder = normalizer, splitter, decoders.WordPiece()
    tokenizer.add_special_tokens(special)
    ends = [("[CLS]", 2), ("[SEP]", 3)]
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", ends)
    return tokenizer
