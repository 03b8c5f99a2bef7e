"""A model's tokenizer as GGUF metadata. What llama.cpp does with each key was checked against build 9222."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qconvert.errors import QConvertError, explained_os_errors, first_line
from qconvert.fields import Json, get_field, validate
from qconvert.models.gguf.tokenizer_chat import ChatTemplate, TemplateFailure, read_chat_templates
from qconvert.models.gguf.tokenizer_files import SavedTokenizer, read_optional_json, read_saved_tokenizer, unsupported
from qconvert.models.gguf.tokenizer_splits import steps_of
from qconvert.models.gguf.tokenizer_vocab import examples, vocabulary_keys

KEY_OF_ROLE = {
    **{role: role for role in ("bos", "eos", "eot", "eom", "mask")},
    "unk": "unknown",
    "sep": "seperator",  # GGUF's spelling
    "pad": "padding",
}
_STOPS_BY_NAME = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"),
    *("<|end|>", "<|return|>", "<|call|>", "<end_of_turn>"),
)
"""llama.cpp stops at these tokens even if no key names them."""
_PHI3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}
_PHI3_NAME = re.compile("(phi)-?3", re.IGNORECASE)


@dataclass(frozen=True)
class GgufTokenizer:
    metadata: dict[str, Any]
    """Every `tokenizer.*` key, and for Phi-3 `general.name` (see `model_name`).

    An int is stored as u32, a list of ints as i32, and a list of floats as f32.
    """
    notes: tuple[str, ...]
    """Where llama.cpp will differ from the original tokenizer."""


def read_tokenizer(folder: Path, config: Json, architecture: str, vocab_size: int) -> GgufTokenizer:
    """Read the tokenizer in a model's folder. `architecture` is GGUF's name, and `vocab_size` the embedding's rows."""
    try:
        with explained_os_errors():
            return _read_tokenizer(folder, config, architecture, vocab_size)
    except (ValueError, KeyError, TypeError, AttributeError) as error:  # the steps in tokenizer.json are free-form
        cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        raise QConvertError(f"The tokenizer in {folder} is damaged: {cause}. Download or save it again.") from error


def _read_tokenizer(folder: Path, config: Json, architecture: str, vocab_size: int) -> GgufTokenizer:
    notes: list[str] = []
    saved = read_saved_tokenizer(folder, config)
    keys = vocabulary_keys(saved, vocab_size, notes)
    config = {**(config.get("text_config") or {}), **{key: value for key, value in config.items() if value is not None}}
    added = {token.content: token.id for token in saved.spec.added_tokens if token.id < vocab_size}

    ids = {role: added[text] for role, text in saved.roles.items() if text in added}
    if saved.kind == "WordPiece":
        if not {"cls", "sep", "unk"} <= ids.keys():
            raise unsupported(saved.file, "it lacks one of the tokens [CLS], [SEP] and [UNK]")
        ids |= {"bos": ids["cls"], "eos": ids["sep"]}
    for role in ("bos", "eos", "pad"):
        if role not in ids and (listed := _ids_in(config, role, vocab_size)):
            ids[role] = listed[0]

    templates = read_chat_templates(folder, saved.settings)
    end_of_turn = _end_of_turn(templates.get("default"), saved, added, notes)
    generation = read_optional_json(folder / "generation_config.json")
    stops = [ids.get("eos"), end_of_turn, *_ids_in(generation or config, "eos", vocab_size)]

    flags = _added_around_text(saved, ids, vocab_size)
    if saved.kind != "WordPiece":
        keys |= _assign_stops([stop for stop in stops if stop is not None], end_of_turn, ids, keys["tokens"], notes)
    keys |= {f"{key}_token_id": ids[role] for role, key in KEY_OF_ROLE.items() if role in ids}
    keys |= {f"add_{role}_token": flag for role, flag in flags.items()}
    if architecture == "bert":
        keys["token_type_count"] = get_field(config, "type_vocab_size", int, 2)
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    stripping = [token.content for token in saved.spec.added_tokens if token.lstrip or token.rstrip]
    if architecture == "phi3" and "<|end|>" in stripping and added.keys() >= _PHI3_TOKENS:
        metadata["general.name"] = "Phi-3"
    elif stripping:
        notes.append(f"The tokenizer drops whitespace next to {examples(stripping)}. GGUF has no key for that.")
    return GgufTokenizer(metadata | _template_keys(templates), tuple(notes))


def model_name(name: str, metadata: Mapping[str, Any]) -> str:
    """`name`, made fit to be `general.name` beside a tokenizer's `metadata`.

    If the name has "phi-3" or "phi3" in it, llama.cpp drops whitespace after special tokens, as Phi-3's tokenizer does.
    It then fails to load a vocabulary without Phi-3's tokens.
    """
    if "general.name" not in metadata:
        return _PHI3_NAME.sub(r"\1 3", name)
    return name if _PHI3_NAME.search(name) else f"{name} (Phi-3)"


def _ids_in(config: Json, role: str, vocab_size: int) -> list[int]:
    value = config.get(f"{role}_token_id")
    listed = [] if value is None else value if isinstance(value, list) else [value]
    return [index for index in validate(listed, list[int], f"{role}_token_id") if 0 <= index < vocab_size]


def _end_of_turn(template: str | None, saved: SavedTokenizer, added: dict[str, int], notes: list[str]) -> int | None:
    if not template:
        return None
    try:
        chat = ChatTemplate(template, {f"{role}_token": text for role, text in saved.roles.items()})
        return added.get(chat.end_of_turn([text for text in added if text.strip()]) or "")
    except TemplateFailure as error:
        notes.append(f"The chat template fails on a plain conversation ({error}), so chat may not work or stop.")
        return None


def _added_around_text(saved: SavedTokenizer, ids: dict[str, int], vocab_size: int) -> dict[str, bool]:
    """Whether BOS, EOS and SEP are added. Sets `ids` to the tokens that the post-processor adds."""
    found = [parts for step in steps_of(saved.spec.post_processor) if (parts := _post_processor_ids(step, saved))]
    if found:
        before, after, between = found[0]
    elif saved.kind == "WordPiece":
        before, after, between = [ids["cls"]], [ids["sep"]], [ids["sep"]]
    else:  # DeepSeek's tokenizer.json, like the older files, leaves this to tokenizer_config.json
        defaults = {"bos": saved.scores is not None, "eos": False}
        before, after = (
            [ids[role]] if role in ids and saved.settings.get(f"add_{role}_token", default) else []
            for role, default in defaults.items()
        )
        between = []
    if len(found) > 1 or len(before) > 1 or len(after) > 1:
        raise unsupported(saved.file, "it adds more than one token before or after the text")
    if saved.kind == "WordPiece" and not (before and after == [ids["sep"]]):
        raise unsupported(saved.file, "it does not put the text between [CLS] and [SEP]")
    for role, added in (("bos", before), ("eos", after)):
        if added:
            ids[role] = validate(added[0], int, "post_processor")
            if not 0 <= ids[role] < vocab_size:
                raise unsupported(saved.file, f"it adds token {ids[role]} to every text, which the embedding lacks")
    # Between two texts, llama.cpp puts EOS if add_eos is set, and then SEP if add_sep is.
    return {"bos": bool(before), "eos": bool(after), "sep": ids.get("sep") in between[len(after) :]}


def _post_processor_ids(step: Json, saved: SavedTokenizer) -> tuple[list[int], list[int], list[int]] | None:
    """The ids that a step puts before a text, after it, and between a pair of texts. None if it never adds any."""
    if step["type"] == "ByteLevel":
        return None
    if step["type"] in ("BertProcessing", "RobertaProcessing"):
        (_, first), (_, last) = step["cls"], step["sep"]
        return [first], [last], [last] * (2 if step["type"] == "RobertaProcessing" else 1)
    if step["type"] != "TemplateProcessing":
        raise unsupported(saved.file, f"llama.cpp lacks its post-processor ({step['type']})")

    def runs(template: list[Json]) -> list[list[int]]:
        found: list[list[int]] = [[]]
        for part in template:
            if "Sequence" in part:
                found.append([])
            else:
                found[-1] += step["special_tokens"][part["SpecialToken"]["id"]]["ids"]
        return found

    before, after = runs(step["single"])
    pair = runs(step.get("pair") or [])
    return before, after, pair[1] if len(pair) == 3 else []


def _assign_stops(
    stops: list[int], end_of_turn: int | None, ids: dict[str, int], tokens: list[str], notes: list[str]
) -> Json:
    """Put the stop tokens in llama.cpp's three roles for them, in `ids`, and return Ollama's key, which lists all."""
    stops = list(dict.fromkeys([ids["eos"], *stops] if "eos" in ids else stops))
    if not stops:
        notes.append("The model names no end-of-text token, so llama.cpp will stop at a default id instead.")
        return {}
    ids["eos"] = stops[0]
    if end_of_turn is not None:
        ids["eot"] = end_of_turn
    waiting = [stop for stop in stops[1:] if stop != end_of_turn and tokens[stop] not in _STOPS_BY_NAME]
    free = ["eom", "eot"] if end_of_turn in (None, stops[0]) else ["eom"]
    ids.update(zip(free, waiting, strict=False))
    if missed := [tokens[stop] for stop in waiting[len(free) :]]:
        notes.append(f"llama.cpp takes three stop tokens. To stop at {examples(missed)} too, use --reverse-prompt.")
    return {"eos_token_ids": stops} if len(stops) > 1 else {}


def _template_keys(templates: dict[str, str]) -> Json:
    named = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in sorted(templates.items()) if name and text}
    keys: Json = {"tokenizer.chat_template": named.pop("default")} if "default" in named else {}
    keys |= {f"tokenizer.chat_template.{name}": text for name, text in named.items()}
    return keys | ({"tokenizer.chat_templates": list(named)} if named else {})
