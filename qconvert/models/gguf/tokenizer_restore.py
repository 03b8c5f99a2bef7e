"""Rebuilds tokenizer.json and tokenizer_config.json from the `tokenizer.*` keys of any GGUF file."""

from collections.abc import Mapping
from typing import Any

from qconvert.errors import QConvertError
from qconvert.fields import Json, get_field
from qconvert.models.gguf.tokenizer import KEY_OF_ROLE
from qconvert.models.gguf.tokenizer_files import CONTROL, NORMAL, SPACE, UNKNOWN, USER_DEFINED
from qconvert.models.gguf.tokenizer_splits import pre_tokenizer_named

_PREFIX = "tokenizer.ggml."
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_BERT_IDS = {"unk": 100, "bos": 101, "sep": 102}
"""llama.cpp's defaults."""


def tokenizer_keys(metadata: Mapping[str, Any]) -> Json:
    """The keys under `tokenizer.ggml`, with llama.cpp's defaults and its first name for the pre-tokenizer."""
    keys = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    model = keys.get("model")
    if model == "gpt2" and (known := pre_tokenizer_named(str(keys.get("pre")))):
        keys["pre"] = known.name
    adds_bos = model != "gpt2" or keys.get("pre") in ("llama-bpe", "tekken")
    return {"add_bos_token": adds_bos, "add_space_prefix": model == "llama"} | keys


def tokenizer_files(metadata: Mapping[str, Any]) -> dict[str, Json]:
    """The contents of each file. Raises QConvertError if the keys describe no tokenizer that qconvert knows."""
    try:
        return _files(tokenizer_keys(metadata), metadata.get("tokenizer.chat_template"))
    except ValueError as error:
        raise QConvertError(f"The tokenizer in the GGUF file cannot be rebuilt: {error}.") from None


def _files(keys: Json, chat_template: object) -> dict[str, Json]:
    kind, tokens = get_field(keys, "model", str), get_field(keys, "tokens", list[str])
    types = get_field(keys, "token_type", list[int], [NORMAL] * len(tokens))
    if kind not in _BUILDERS:
        raise ValueError(f"its kind, {kind[:40]!r}, is not BPE, SentencePiece or WordPiece")
    if len(types) != len(tokens):
        raise ValueError("it does not have one type for each token")
    ids = {role: keys[name] for role, key in KEY_OF_ROLE.items() if (name := f"{key}_token_id") in keys}
    if kind == "bert":
        ids = _BERT_IDS | ids
        ids["cls"] = ids["bos"]
        tokens = [_wordpiece(text) if types[i] in (NORMAL, USER_DEFINED) else text for i, text in enumerate(tokens)]
    ids = {role: index for role, index in ids.items() if type(index) is int and 0 <= index < len(tokens)}
    roles = {role: tokens[index] for role, index in ids.items() if role not in ("eot", "eom")}

    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": index, "content": tokens[index], "special": type != USER_DEFINED, **flags}
        for index, type in enumerate(types)
        if type in (CONTROL, UNKNOWN, USER_DEFINED)
    ]
    before = ["bos"] * bool(keys["add_bos_token"])
    after = ["sep"] if kind == "bert" else ["eos"] * bool(keys.get("add_eos_token"))
    spec = _BUILDERS[kind](keys, {text: index for index, text in enumerate(tokens)}, roles.get("unk"))
    spec |= {"version": "1.0", "added_tokens": added, "post_processor": _post_processor(before, after, ids, tokens)}
    settings: Json = {f"{role}_token": text for role, text in roles.items()}
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast"}
    settings |= {"chat_template": chat_template} if isinstance(chat_template, str) else {}
    return {"tokenizer.json": spec, "tokenizer_config.json": settings}


def _wordpiece(text: str) -> str:
    """GGUF marks where words start, and tokenizer.json where they continue."""
    is_marker = text.startswith("[") and text.endswith("]")
    return text if is_marker else text[1:] if text.startswith(SPACE) else f"##{text}"


def _post_processor(before: list[str], after: list[str], ids: Mapping[str, int], tokens: list[str]) -> Json:
    """`before` and `after` are the roles of the tokens that are added around a text."""

    def template(roles: list[str], type_id: int) -> list[Json]:
        return [{"SpecialToken": {"id": tokens[ids[role]], "type_id": type_id}} for role in roles if role in ids]

    single = [*template(before, 0), {"Sequence": {"id": "A", "type_id": 0}}, *template(after, 0)]
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}, *template(after, 1)]
    used = {tokens[ids[role]]: ids[role] for role in (*before, *after) if role in ids}
    special = {text: {"id": text, "ids": [index], "tokens": [text]} for text, index in used.items()}
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}


def _bpe(keys: Json, vocab: dict[str, int], unknown: str | None) -> Json:
    if (pre := pre_tokenizer_named(name := str(keys.get("pre", "default")))) is None:
        raise ValueError(f"qconvert does not know its pre-tokenizer, {name[:40]!r}")
    splits = [{"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in pre.patterns]
    merges = [merge.partition(" ")[::2] for merge in get_field(keys, "merges", list[str])]
    return {
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "ignore_merges": pre.ignore_merges},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, _BYTE_LEVEL]},
        "decoder": _BYTE_LEVEL,
    }


def _sentencepiece(keys: Json, vocab: dict[str, int], unknown: str | None) -> Json:
    """llama.cpp joins the neighbours that make the token with the highest score. Merges in that order do the same."""
    scores = dict(zip(keys["tokens"], get_field(keys, "scores", list[float]), strict=False))
    merges = [
        (text[:at], text[at:])
        for text in sorted(scores, key=scores.__getitem__, reverse=True)
        for at in range(1, len(text))
        if text[:at] in vocab and text[at:] in vocab
    ]
    has_prefix = bool(keys["add_space_prefix"])
    encode = [{"type": "Prepend", "prepend": SPACE}] * has_prefix + [_replace(" ", SPACE)]
    decode = [_replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    decode += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * has_prefix
    return {
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "unk_token": unknown, "byte_fallback": True},
        "normalizer": {"type": "Sequence", "normalizers": encode},
        "decoder": {"type": "Sequence", "decoders": decode},
    }


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _bert(keys: Json, vocab: dict[str, int], unknown: str | None) -> Json:
    model = {"type": "WordPiece", "vocab": vocab, "unk_token": unknown, "continuing_subword_prefix": "##"}
    options = dict.fromkeys(("clean_text", "handle_chinese_chars", "lowercase"), True)
    return {
        "model": model | {"max_input_chars_per_word": 100},
        "normalizer": {"type": "BertNormalizer", "strip_accents": None, **options},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


_BUILDERS = {"gpt2": _bpe, "llama": _sentencepiece, "bert": _bert}
