"""Comparing a GGUF file from another tool with its original: by the original's names, and in its settings."""

import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from qconvert.checkpoint.source import Checkpoint
from qconvert.errors import QConvertError
from qconvert.fields import Json
from qconvert.layouts.third_party.gguf import restore_file
from qconvert.models.gguf import GgufModel, restore
from qconvert.models.gguf.tokenizer_files import NORMAL
from qconvert.models.gguf.tokenizer_restore import tokenizer_keys
from qconvert.models.roles import ModelInfo
from qconvert.readers.checkpoint import from_gguf_contents
from qconvert.readers.gguf import read_contents
from qconvert.readers.quantized import QuantizedCheckpoint
from qconvert.reports.report import Problem
from qconvert.targets.gguf import describe_source, is_for_comfyui
from qconvert.verification.config_differences import problems_and_notes

_MAY_DIFFER = ("vocab_size", "tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id")
"""The tensors and the tokenizer are compared by themselves."""
_IGNORED_BY_LLAMA_CPP = ("rope_scaling.truncate",)
_LIMITS = ("max_position_embeddings", "n_positions")
"""These set how long a text may be, and do not change the output for a shorter one."""


def align_with_original(
    checkpoint: QuantizedCheckpoint, source: Checkpoint
) -> tuple[QuantizedCheckpoint, list[Problem]]:
    """The file with the original's tensor names, and the settings that differ. Harmless ones are in its notes."""
    assert checkpoint.gguf is not None
    model, notes = ModelInfo(source.tensors, source.config), list[str]()
    try:
        expected = describe_source(model, source)
    except QConvertError as error:  # if the cause is not the tokenizer, it is raised again
        expected = describe_source(model, source, with_tokenizer=False)
        notes.append(f"The tokenizers were not compared. {error}")
    placed = {name: (source.tensors[name].shape, placement) for name, placement in expected.placements.items()}
    aligned = from_gguf_contents(read_contents(checkpoint.gguf, placed))

    differences = [
        *_config_differences(restore_file(checkpoint.gguf).config, expected),
        *_tokenizer_differences(checkpoint.gguf.metadata, expected.metadata),
    ]
    problems, warnings = problems_and_notes(differences)
    notes += warnings
    return replace(aligned, dropped=tuple(expected.dropped), notes=(*aligned.notes, *notes)), problems


def own_file_differences(checkpoint: QuantizedCheckpoint, source: Checkpoint) -> list[tuple[str, bool]]:
    """qconvert's own file has checksums for its settings, but the original's config may be another one."""
    if checkpoint.gguf is None or is_for_comfyui(checkpoint.gguf.metadata):
        return []
    try:
        expected = describe_source(ModelInfo(source.tensors, source.config), source, with_tokenizer=False)
    except QConvertError as error:
        return [(f"The settings were not compared. {error}", False)]
    return list(_config_differences(restore_file(checkpoint.gguf).config, expected))


def _config_differences(found: Json | None, expected: GgufModel) -> Iterator[tuple[str, bool]]:
    """Messages, each with whether the difference changes the output.

    Both sides are compared as the config that their keys imply, since files spell one model in several ways.
    """
    wanted = restore(expected.metadata, expected.shapes, expected.constants).config
    have, want = _flattened(found or {}), _flattened(wanted or {})
    for key in sorted((have.keys() | want.keys()) - {*_MAY_DIFFER, *_IGNORED_BY_LLAMA_CPP}):
        if not _same(have.get(key), want.get(key)):
            yield _difference(key, have.get(key), want.get(key)), key not in _LIMITS


def _flattened(config: Json, prefix: str = "") -> Json:
    flat: Json = {}
    for key, value in config.items():
        flat |= _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _same(have: Any, want: Any) -> bool:
    """Floats are stored as float32."""
    if isinstance(have, list) and isinstance(want, list):
        return len(have) == len(want) and all(map(_same, have, want))
    if isinstance(have, float) and isinstance(want, float):
        return abs(have - want) <= 1e-4 * abs(want)
    return bool(have == want)


def _difference(what: str, have: object, want: object) -> str:
    found, wanted = ("not set" if value is None else reprlib.repr(value) for value in (have, want))
    return f"{what} is {found} in the GGUF file, but {wanted} in the original."


def _tokenizer_differences(found: Mapping[str, Any], expected: Mapping[str, Any]) -> Iterator[tuple[str, bool]]:
    have, want = tokenizer_keys(found), tokenizer_keys(expected)
    if "tokens" not in want:
        return
    if have.get("model") != want["model"] or not isinstance(have.get("tokens"), list):
        yield _difference("The kind of tokenizer", have.get("model"), want["model"]), True
        return
    tokens = dict(enumerate(have["tokens"]))
    for index, (text, kind) in enumerate(zip(want["tokens"], want.get("token_type", ()), strict=False)):
        if kind == NORMAL and tokens.get(index) != text:
            yield _difference(f"Token {index}", tokens.get(index), text), True
            break
    if want["model"] == "gpt2" and have.get("pre") != want.get("pre"):
        yield _difference("tokenizer.ggml.pre", have.get("pre"), want.get("pre")), True
    if have.get("merges") != want.get("merges"):
        yield "The tokenizer's merges differ from the original's.", True
    for key in ("add_bos_token", "add_space_prefix"):
        if have[key] != want[key]:
            yield _difference(f"tokenizer.ggml.{key}", have[key], want[key]), False
    stops = [have.get(f"{role}_token_id") for role in ("eos", "eot", "eom")]
    if "eos_token_id" in want and want["model"] != "bert" and want["eos_token_id"] not in stops:
        yield _difference("The end-of-text token's id", stops[0], want["eos_token_id"]), False
    if expected.get("tokenizer.chat_template") not in (None, found.get("tokenizer.chat_template")):
        yield "The GGUF file does not have the original's chat template.", False
