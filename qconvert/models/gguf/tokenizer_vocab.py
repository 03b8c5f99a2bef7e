"""The GGUF keys of each kind of vocabulary, and the checks that llama.cpp will tokenize as the original does."""

import re
from itertools import pairwise

from qconvert.errors import QConvertError
from qconvert.fields import Json
from qconvert.models.gguf.tokenizer_files import (
    BYTE,
    CONTROL,
    NORMAL,
    SPACE,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    SavedTokenizer,
    unsupported,
)
from qconvert.models.gguf.tokenizer_splits import PRE_TOKENIZERS, matching_pre_tokenizers, steps_of

_LOOKS_SPECIAL = re.compile("<[|\uff5c].*[|\uff5c]>|<unused.*>|<pad>|<mask>")
"""Models often leave such markers unmarked. As control tokens, they stay out of the generated text."""
_SAMPLED_TOKENS = 1000


def vocabulary_keys(saved: SavedTokenizer, vocab_size: int, notes: list[str]) -> Json:
    """The keys under `tokenizer.ggml` that describe the vocabulary. Known differences are appended to `notes`."""
    model = saved.spec.model
    prefixes = (None, "##") if saved.kind == "WordPiece" else (None, "")
    if model.end_of_word_suffix or model.continuing_subword_prefix not in prefixes:
        raise unsupported(saved.file, "it marks the parts of words with its own prefix or suffix")
    tokens, types = _token_list(saved, vocab_size, notes)
    build = {"BPE": _bpe, "SentencePiece": _sentencepiece, "WordPiece": _wordpiece}[saved.kind]
    keys = build(saved, tokens, types, notes)
    if len(set(tokens)) < len(tokens):  # llama.cpp would abort
        last = {text: index for index, text in enumerate(tokens)}
        index, text = next((index, text) for index, text in enumerate(tokens) if last[text] != index)
        raise unsupported(saved.file, f"tokens {index} and {last[text]} would both be {text!r}")
    return {**keys, "tokens": tokens, "token_type": types}


def examples(texts: list[str]) -> str:
    return ", ".join(map(repr, texts[:3])) + (f" and {len(texts) - 3:,} more" if len(texts) > 3 else "")


def _token_list(saved: SavedTokenizer, vocab_size: int, notes: list[str]) -> tuple[list[str], list[int]]:
    """One token and one type for each row of the embedding."""
    added = saved.spec.added_tokens
    texts = dict(zip(saved.vocab.values(), saved.vocab, strict=True))
    if len(texts) < len(saved.vocab) or min([*texts, *(token.id for token in added)], default=-1) < 0:
        raise ValueError("the vocabulary is empty, or has a negative or repeated id")
    if max(texts.keys() - {token.id for token in added}, default=0) >= vocab_size:
        raise QConvertError(
            f"{saved.file} has {max(texts) + 1:,} tokens, but the model's embedding has only {vocab_size:,} rows. "
            "Use the tokenizer that the model was trained with."
        )
    tokens = [texts.get(index) or f"[PAD{index}]" for index in range(vocab_size)]
    types = [NORMAL if index in texts else UNUSED for index in range(vocab_size)]
    kept = [token for token in added if token.id < vocab_size]
    for token in kept:
        tokens[token.id] = token.content
        types[token.id] = CONTROL if token.special or _LOOKS_SPECIAL.fullmatch(token.content) else USER_DEFINED
    if dropped := [token.content for token in added if token.id >= vocab_size]:
        notes.append(f"The embedding has no row for {examples(dropped)}, so the GGUF reads that as ordinary text.")
    if whole := [token.content for token in kept if token.single_word]:
        notes.append(f"The tokenizer matches {examples(whole)} only as a whole word. GGUF has no key for that.")
    return tokens, types


def _merges(saved: SavedTokenizer) -> list[tuple[str, str]]:
    merges = saved.spec.model.merges or []
    pairs = [merge.partition(" ")[::2] if isinstance(merge, str) else merge for merge in merges]
    vocab = saved.vocab
    if bad := next((pair for pair in pairs if not pair[1] or pair[0] + pair[1] not in vocab), None):
        raise ValueError(f"the merge {' '.join(bad)!r} does not make a token of the vocabulary")
    return pairs


def _bpe(saved: SavedTokenizer, tokens: list[str], types: list[int], notes: list[str]) -> Json:
    normalizers = {step["type"] for step in steps_of(saved.spec.normalizer)}
    if others := normalizers - {"NFC"}:
        raise unsupported(saved.file, f"llama.cpp lacks its normalizer ({', '.join(sorted(others))})")
    matches = matching_pre_tokenizers(saved.spec.pre_tokenizer)
    if not matches:
        names = ", ".join(known.name for known in PRE_TOKENIZERS)
        raise unsupported(saved.file, f"its pre-tokenizer is none of those that qconvert can match ({names})")
    merges = _merges(saved)
    if not merges:
        raise ValueError("the list of merges is empty")
    ignores_merges = saved.spec.model.ignore_merges
    pre = min(matches, key=lambda known: known.ignore_merges != ignores_merges)
    if pre.ignore_merges != ignores_merges and (token := _unmergeable_token(tokens, types, merges)):
        reason = f"ignore_merges differs from llama.cpp's '{pre.name}' pre-tokenizer, which matters for {token!r}"
        raise unsupported(saved.file, reason)
    if normalizers:
        notes.append("llama.cpp skips this tokenizer's NFC step, so accents typed as combining marks get other ids.")
    if pre.splits_at_marks:
        notes.append("llama.cpp build 9222 splits words at combining marks, so Hindi or Thai text gets other ids.")
    if saved.file.name != "tokenizer.json":
        notes.append(f"There is no tokenizer.json, so the pre-tokenizer '{pre.name}' comes from the tokenizer's class.")
    return {"model": "gpt2", "pre": pre.name, "merges": list(map(" ".join, merges))}


def _unmergeable_token(tokens: list[str], types: list[int], merges: list[tuple[str, str]]) -> str | None:
    """A token that the merges do not build from its own text. Only for those does `ignore_merges` matter.

    Training never makes one, but extending a vocabulary does. Merging every token would take seconds, so this tries
    those that no merge makes, the last ones, and an even sample of the rest.
    """
    ranks = {pair: rank for rank, pair in enumerate(merges)}
    made = set(map("".join, merges))
    words = [text for text, kind in zip(tokens, types, strict=True) if kind == NORMAL and len(text) > 1]
    sample = words[-_SAMPLED_TOKENS:] + words[:: len(words) // _SAMPLED_TOKENS + 1]
    for word in [word for word in words if word not in made] + sample:
        parts = list(word)
        while found := [(ranks[pair], index) for index, pair in enumerate(pairwise(parts)) if pair in ranks]:
            index = min(found)[1]
            parts[index : index + 2] = [parts[index] + parts[index + 1]]
        if len(parts) > 1:
            return word
    return None


def _sentencepiece(saved: SavedTokenizer, tokens: list[str], types: list[int], notes: list[str]) -> Json:
    add_space_prefix = _adds_space_prefix(saved, notes)
    vocab = saved.vocab
    for byte in range(256):
        if (index := vocab.get(f"<0x{byte:02X}>")) is not None and index < len(types):
            types[index] = BYTE
        elif byte >= 128 or chr(byte) not in vocab:  # Gemma's tokenizer.json has a tab in place of <0x09>
            raise unsupported(saved.file, f"its byte fallback lacks <0x{byte:02X}>")
    if (index := vocab.get(saved.roles.get("unk", ""))) is not None and index < len(types):
        types[index] = UNKNOWN

    if saved.scores is not None:
        scores = (saved.scores + [-10000.0] * len(tokens))[: len(tokens)]
    else:
        # llama.cpp joins whichever neighbours make the token with the highest score. Ranks give the merges' order.
        if saved.spec.model.ignore_merges:
            raise unsupported(saved.file, "llama.cpp's SentencePiece has no ignore_merges")
        made = dict.fromkeys(map("".join, _merges(saved)))
        ranks = {text: -float(rank) for rank, text in enumerate(made)}
        scores = [ranks.get(text, -float(len(ranks))) for text in tokens]
        unmade = (text for text, kind in zip(tokens, types, strict=True) if kind == NORMAL and text not in made)
        if joined := [
            text for text in unmade if any(text[:i] in vocab and text[i:] in vocab for i in range(len(text)))
        ]:
            notes.append(f"No merge makes {examples(joined)}, but llama.cpp can produce such a token from its parts.")
    for token in saved.spec.added_tokens:
        if token.id < len(tokens) and types[token.id] == USER_DEFINED:  # matched before spaces are replaced
            tokens[token.id] = token.content.replace(SPACE, " ")
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": add_space_prefix}


def _adds_space_prefix(saved: SavedTokenizer, notes: list[str]) -> bool:
    """Check that the tokenizer only replaces spaces, and return whether it also puts one before the text."""
    replaces = prefix = False
    for step in steps_of(saved.spec.normalizer) + steps_of(saved.spec.pre_tokenizer):
        match step:
            case {"type": "Prepend", "prepend": "\u2581"}:
                prefix = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}:
                replaces = True
            case {"type": "Split", "pattern": {"String": " "}, "invert": False} if replaces:
                pass  # Gemma's. No space is left to split at.
            case {"type": "Metaspace", "replacement": "\u2581"} if not (
                step.get("split", True) and _spans_words(saved)
            ):
                replaces = True
                scheme = step.get("prepend_scheme", "always") if step.get("add_prefix_space", True) else "never"
                if scheme != "never" and not prefix:
                    prefix = True
                    where = "after special tokens, and " if scheme == "first" else ""
                    notes.append(f"Unlike tokenizer.json, llama.cpp adds a space {where}before a leading space.")
            case _:
                raise unsupported(saved.file, f"llama.cpp's SentencePiece lacks its {step['type']} step")
    if not replaces:
        raise unsupported(saved.file, f"it does not replace spaces with {SPACE}")
    return prefix


def _spans_words(saved: SavedTokenizer) -> bool:
    """Whether a token has a space after its start. If none does, splitting at spaces changes nothing."""
    return any(SPACE in text[1:] for text in saved.vocab)


def _wordpiece(saved: SavedTokenizer, tokens: list[str], types: list[int], notes: list[str]) -> Json:
    match steps_of(saved.spec.normalizer) + steps_of(saved.spec.pre_tokenizer):
        case [{"type": "BertNormalizer", **options}, {"type": "BertPreTokenizer"}]:
            if not options.get("lowercase", True) or options.get("strip_accents") is False:
                raise unsupported(saved.file, "it keeps case or accents, which llama.cpp's WordPiece removes")
            if not (options.get("handle_chinese_chars", True) and options.get("clean_text", True)):
                raise unsupported(saved.file, "it keeps control characters, or does not split Chinese characters")
        case _:
            raise unsupported(saved.file, "its normalizer and pre-tokenizer are not BERT's")
    notes.append("llama.cpp build 9222 keeps combining marks and shortens Korean syllables, so these get other ids.")
    if added := [text for text, kind in zip(tokens, types, strict=True) if kind == USER_DEFINED]:
        notes.append(f"llama.cpp matches the added tokens {examples(added)} only at the start of a word.")
    for index, text in enumerate(tokens):
        if types[index] in (NORMAL, USER_DEFINED):  # GGUF marks where words start, not where they continue
            tokens[index] = text[2:] if text.startswith("##") and len(text) > 2 else SPACE + text
    return {"model": "bert", "pre": "default"}
