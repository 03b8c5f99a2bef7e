"""Names a BPE pre-tokenizer for llama.cpp. A GGUF file stores only a name, which selects built-in patterns."""

from dataclasses import dataclass

from qconvert.fields import Json

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _DIGITS, _THREE_DIGITS = r"\p{N}", r"\p{N}+", r"\p{N}{1,3}"


def _words(digits: str) -> str:
    return "|".join([_CONTRACTIONS, _LEAD + r"\p{L}+", digits, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES])


def _cased_words(ending: str, digits: str) -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
QWEN2 = _words(_DIGIT)
QWEN35 = "|".join([_CONTRACTIONS, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES])
_LLAMA3 = _words(_THREE_DIGITS)
_TEKKEN = _cased_words("", _DIGIT)
_O200K = _cased_words(_CONTRACTIONS + "?", _THREE_DIGITS)

# Characters are escaped, since an editor that normalizes Unicode would change some of them.
_DEEPSEEK_LETTERS = (
    "\\s?[A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    "\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-"
    "\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-"
    "\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-"
    "\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-"
    "\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-"
    "\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943]+"
)
_DEEPSEEK_PUNCTUATION = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_DEEPSEEK_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_LLM = (r"[\r\n]", _DEEPSEEK_LETTERS, _DEEPSEEK_PUNCTUATION, r"\s+$", _DEEPSEEK_CJK)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"""
    + _SPACES,
)


@dataclass(frozen=True)
class PreTokenizer:
    name: str
    """The value of `tokenizer.ggml.pre`."""
    patterns: tuple[str, ...]
    """As tokenizer.json has them. Each splits the pieces that the one before it left."""
    ignore_merges: bool = False
    """Whether llama.cpp takes a word that is in the vocabulary as one token, without applying the merges."""
    splits_at_marks: bool = False
    """Whether build 9222 ends a word at a combining mark, although the patterns do not."""


PRE_TOKENIZERS = (
    PreTokenizer("gpt-2", (GPT2,)),
    PreTokenizer("smollm", (_DIGIT, GPT2)),
    PreTokenizer("llama-bpe", (_LLAMA3,), ignore_merges=True),
    PreTokenizer("dbrx", (_LLAMA3,)),
    PreTokenizer("qwen2", (QWEN2,)),
    PreTokenizer("qwen35", (QWEN35,)),
    PreTokenizer("tekken", (_TEKKEN,), ignore_merges=True, splits_at_marks=True),
    PreTokenizer("gpt-4o", (_O200K,), splits_at_marks=True),
    # llama.cpp keeps runs of digits together here. That gives the same ids, since no merge joins two digits.
    PreTokenizer("deepseek-llm", (*_DEEPSEEK_LLM, _DIGIT)),
    PreTokenizer("deepseek-coder", (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)),
    PreTokenizer("deepseek-v3", _DEEPSEEK_V3),
)

_OTHER_NAMES = {
    "gpt-2": ("phi-2", "mpt", "olmo"),
    "smollm": ("starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"),
    "llama-bpe": ("llama3", "llama-v3", "falcon3"),
    "dbrx": ("smaug-bpe",),
    "qwen2": ("deepseek-r1-qwen", "stablelm2"),
    "tekken": ("pixtral",),
}
"""Names that select the same patterns in llama.cpp."""

_COMPLETE_PATTERNS = (GPT2, QWEN2, QWEN35, _LLAMA3, _TEKKEN, _O200K)
"""These match every character, so removing what they do not match removes nothing."""
_SPELLINGS = {
    "\r": r"\r",
    "\n": r"\n",
    r"\p{N}{1}": _DIGIT,
    "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])": _CONTRACTIONS,
    "'(?i:[sdmt]|ll|ve|re)": _CONTRACTIONS,
}


def pre_tokenizer_named(name: str) -> PreTokenizer | None:
    return next((pre for pre in PRE_TOKENIZERS if name in (pre.name, *_OTHER_NAMES.get(pre.name, ()))), None)


def steps_of(stage: Json | None) -> list[Json]:
    """The steps of a normalizer, a pre-tokenizer or a post-processor, with nested sequences flattened."""
    if not stage or stage["type"] != "Sequence":
        return [stage] if stage else []
    inner = stage.get("normalizers") or stage.get("pretokenizers") or stage.get("processors") or []
    return [step for part in inner for step in steps_of(part)]


def matching_pre_tokenizers(pre_tokenizer: Json | None) -> list[PreTokenizer]:
    """Those of llama.cpp's pre-tokenizers that split text as this one does."""
    *splits, last = steps_of(pre_tokenizer) or [{"type": None}]
    if last["type"] != "ByteLevel" or last.get("add_prefix_space"):
        return []
    patterns = (*map(_pattern_of, splits), *([GPT2] if last.get("use_regex", True) else []))
    return [known for known in PRE_TOKENIZERS if known.patterns == patterns]


def _pattern_of(step: Json) -> str | None:
    """The pattern whose matches a step makes into pieces of their own. None if it does anything else."""
    if step["type"] == "Digits":
        return _DIGIT if step.get("individual_digits") else _DIGITS
    if step["type"] != "Split" or "Regex" not in step["pattern"]:
        return None
    pattern: str = step["pattern"]["Regex"]
    for spelling, usual in _SPELLINGS.items():
        pattern = pattern.replace(spelling, usual)
    keeps_matches = step["behavior"] == "Removed" and step.get("invert") and pattern in _COMPLETE_PATTERNS
    return pattern if step["behavior"] == "Isolated" or keeps_matches else None
