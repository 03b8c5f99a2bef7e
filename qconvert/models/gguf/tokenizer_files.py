"""Reads a model folder's tokenizer into the structure of tokenizer.json, whichever files it was saved in."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from qconvert.containers.files import read_json, read_text
from qconvert.containers.limits import MAX_TEXT_BYTES
from qconvert.containers.safetensors import describe_failed_download
from qconvert.errors import QConvertError
from qconvert.fields import Json, validate
from qconvert.models.gguf.tokenizer_splits import GPT2, QWEN2, QWEN35

T = TypeVar("T")

SPACE = "\u2581"
"""SentencePiece's symbol for a space."""
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
"""The types of tokens, which GGUF and SentencePiece number alike."""

_SPLIT_OF_CLASS = {"GPT2": GPT2, "Qwen2": QWEN2, "Qwen3_5": QWEN35}
_CLASS_OF_MODEL_TYPE = {"gpt2": "GPT2", "qwen2": "Qwen2", "qwen3": "Qwen2", "qwen3_moe": "Qwen2"}
_BERT_TOKENS = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
_ROLES = ("bos", "eos", *_BERT_TOKENS)


class AddedToken(msgspec.Struct):
    """A token that is matched in the text before the rest is split."""

    content: str
    id: int = -1
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False


class Model(msgspec.Struct):
    vocab: dict[str, int] | list[Any]  # Unigram has a list
    type: str = ""  # the oldest files do not say
    merges: list[str | tuple[str, str]] | None = None
    unk_token: str | None = None
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False


class TokenizerJson(msgspec.Struct):
    model: Model
    added_tokens: list[AddedToken] = []
    normalizer: Json | None = None
    pre_tokenizer: Json | None = None
    post_processor: Json | None = None


class SavedTokenizer(msgspec.Struct):
    file: Path
    kind: str
    """"BPE", "SentencePiece" or "WordPiece"."""
    spec: TokenizerJson
    vocab: dict[str, int]
    settings: Json
    """The contents of tokenizer_config.json."""
    roles: dict[str, str]
    """The text of the token for each role, such as "bos" or "pad"."""
    scores: list[float] | None = None
    """Only tokenizer.model stores these."""


def read_optional_json(file: Path) -> Json:
    return read_json(file) if file.is_file() else {}


def read_saved_tokenizer(folder: Path, config: Json) -> SavedTokenizer:
    """Raises ValueError if a file's contents have the wrong structure."""
    settings = read_optional_json(folder / "tokenizer_config.json")
    scores: list[float] | None = None
    roles: dict[str, str] = {}
    if (file := folder / "tokenizer.json").is_file():
        spec = _decode(file, TokenizerJson)
    elif (file := folder / "tokenizer.model").is_file():
        spec, scores, roles = _read_sentencepiece(file, settings)
    elif (file := folder / "vocab.json").is_file() and (folder / "merges.txt").is_file():
        spec = _read_vocab_and_merges(file, settings, config)
    elif (file := folder / "vocab.txt").is_file():
        spec = _read_wordpiece(file, settings)
    else:
        raise QConvertError(
            f"A GGUF file includes its tokenizer, but {folder} has none. Copy the model's tokenizer.json there "
            "(or its tokenizer.model, vocab.txt, or vocab.json and merges.txt), with tokenizer_config.json."
        )

    model, vocab = spec.model, spec.model.vocab
    kind = model.type or ("WordPiece" if model.merges is None else "BPE")
    if isinstance(vocab, list) or kind not in ("BPE", "WordPiece"):
        raise unsupported(file, f"it is a {model.type or 'Unigram'} tokenizer, not BPE, SentencePiece BPE or WordPiece")
    if kind == "WordPiece":
        roles = _BERT_TOKENS.copy()
    elif model.byte_fallback and SPACE in vocab:
        kind = "SentencePiece"
    elif "<|endoftext|>" in vocab and "eos_token" not in settings:  # GPT-2 relies on its class's defaults
        roles = dict.fromkeys(("bos", "eos"), "<|endoftext|>")
    if model.unk_token:
        roles["unk"] = model.unk_token
    for source in (read_optional_json(folder / "special_tokens_map.json"), settings):
        for role in _ROLES:
            if token := validate(source.get(f"{role}_token"), str | AddedToken | None, f"{role}_token"):  # type: ignore[arg-type]
                roles[role] = token if isinstance(token, str) else token.content
    spec.added_tokens = _all_added_tokens(folder, spec, vocab, settings, roles)
    return SavedTokenizer(file, kind, spec, vocab, settings, roles, scores)


def unsupported(file: Path, reason: str) -> QConvertError:
    return QConvertError(
        f"{file} cannot be stored in GGUF: {reason}. llama.cpp would give the model the wrong token ids. "
        "Choose a layout other than GGUF, which keeps the tokenizer's files as they are."
    )


def _all_added_tokens(
    folder: Path, spec: TokenizerJson, vocab: dict[str, int], settings: Json, roles: dict[str, str]
) -> list[AddedToken]:
    """Gather the added tokens from every file that lists some. As in transformers, a token with a role is special."""
    listed = validate(read_optional_json(folder / "added_tokens.json"), dict[str, int], "added_tokens.json")
    added = {index: AddedToken(text, index) for text, index in listed.items()}
    added |= {token.id: token for token in spec.added_tokens}
    described = validate(settings.get("added_tokens_decoder") or {}, dict[str, AddedToken], "added_tokens_decoder")
    for key, token in described.items():
        token.id = int(key)
        if token.id not in added or not (folder / "tokenizer.json").is_file():
            added[token.id] = token
    ids = {token.content: index for index, token in added.items()}
    for text in roles.values():
        if (index := ids.get(text, vocab.get(text))) is not None:
            added.setdefault(index, AddedToken(text, index)).special = True
    return list(added.values())


def _check_download(file: Path) -> None:
    with file.open("rb") as opened:
        start = opened.read(64)
    if not start:
        raise QConvertError(f"{file} is empty. Download it again.")
    if description := describe_failed_download(start):
        raise QConvertError(f"{file} {description}")


def _decode(file: Path, kind: type[T]) -> T:
    """Parse and validate in one pass, which is several times faster than `read_json` on a large vocabulary."""
    _check_download(file)
    try:
        return msgspec.json.decode(read_text(file), type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise QConvertError(f"{file} is damaged: {error}. Download or save it again.") from None


def _lines(file: Path) -> list[str]:
    _check_download(file)
    return read_text(file).removesuffix("\n").split("\n")  # `splitlines` would also split at characters of tokens


def _read_vocab_and_merges(file: Path, settings: Json, config: Json) -> TokenizerJson:
    """These files do not say how text is split. The tokenizer's class does."""
    name = str(settings.get("tokenizer_class") or _CLASS_OF_MODEL_TYPE.get(str(config.get("model_type"))))
    pattern = _SPLIT_OF_CLASS.get(name.removesuffix("Fast").removesuffix("Tokenizer"))
    if pattern is None:
        raise QConvertError(f"{file} does not say how text is split into words. Add the model's tokenizer.json.")
    lines = _lines(file.with_name("merges.txt"))
    merges: list[str | tuple[str, str]] = [line for line in lines[lines[0].startswith("#version") :] if line]
    steps = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"},
        {"type": "ByteLevel", "use_regex": False, "add_prefix_space": settings.get("add_prefix_space")},
    ]
    return TokenizerJson(
        Model(_decode(file, dict[str, int]), "BPE", merges),
        normalizer=None if pattern == GPT2 else {"type": "NFC"},
        pre_tokenizer={"type": "Sequence", "pretokenizers": steps},
    )


def _read_wordpiece(file: Path, settings: Json) -> TokenizerJson:
    name = str(settings.get("tokenizer_class") or "BertTokenizer").removesuffix("Fast")
    if name not in ("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer"):
        raise QConvertError(f"{file} does not say how {name} splits text into words. Add the model's tokenizer.json.")
    normalizer = {
        "type": "BertNormalizer",
        "lowercase": settings.get("do_lower_case", True),
        "strip_accents": settings.get("strip_accents"),
        "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
    }
    vocab = {text: index for index, text in enumerate(_lines(file))}
    return TokenizerJson(Model(vocab, "WordPiece"), normalizer=normalizer, pre_tokenizer={"type": "BertPreTokenizer"})


def _read_sentencepiece(file: Path, settings: Json) -> tuple[TokenizerJson, list[float], dict[str, str]]:
    """The field numbers and defaults are those of sentencepiece_model.proto."""
    _check_download(file)
    try:
        if file.stat().st_size > MAX_TEXT_BYTES:
            raise ValueError
        fields = list(_protobuf_fields(file.read_bytes()))
        pieces = [dict(_protobuf_fields(value)) for number, value in fields if number == 1]
        trainer, normalizer = (dict(_protobuf_fields(dict(fields)[number])) for number in (2, 3))
        texts = [piece[1].decode() for piece in pieces]
        scores = [struct.unpack("<f", piece.get(2, bytes(4)))[0] for piece in pieces]
        names = {"unk": trainer.get(45, b"<unk>"), "bos": trainer.get(46, b"<s>"), "eos": trainer.get(47, b"</s>")}
        roles = {role: text.decode() for role, text in names.items()}
    except (ValueError, LookupError, TypeError, AttributeError, struct.error):
        raise QConvertError(
            f"{file} is damaged, or is not a SentencePiece model. Download it again, or add the model's tokenizer.json."
        ) from None
    for fails, reason in (
        (trainer.get(3, 1) != 2, "its algorithm is not BPE"),
        (not trainer.get(35), "it has no byte fallback"),
        (trainer.get(24) or not normalizer.get(5, 1), "it does not mark the spaces before words"),
        (normalizer.get(2) or normalizer.get(4, 1), "it normalizes characters or whitespace"),
    ):
        if fails:
            raise unsupported(file, reason)
    added = [
        AddedToken(texts[index], index, special=piece[3] != USER_DEFINED)
        for index, piece in enumerate(pieces)
        if piece.get(3) in (UNKNOWN, CONTROL, USER_DEFINED)
    ]
    steps: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
    if normalizer.get(3, 1) and settings.get("add_prefix_space") is not False:
        steps.insert(0, {"type": "Prepend", "prepend": SPACE})
    model = Model({text: index for index, text in enumerate(texts)}, "BPE", [], byte_fallback=True)
    return TokenizerJson(model, added, {"type": "Sequence", "normalizers": steps}), scores, roles


def _protobuf_fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """The number and value of each field of a message. A value is an integer or bytes."""
    position = 0
    while position < len(data):
        tag, position = _varint(data, position)
        if tag & 7 in (0, 2):
            size, position = _varint(data, position)
            if tag & 7 == 0:
                yield tag >> 3, size
                continue
        else:
            size = {1: 8, 5: 4}[tag & 7]
        if position + size > len(data):
            raise ValueError("the field is cut short")
        yield tag >> 3, data[position : position + size]
        position += size


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := data[position]) >= 128 and shift < 64:
        value, shift, position = value | (byte & 127) << shift, shift + 7, position + 1
    return value | byte << shift, position + 1
