"""The Modelfile that imports a GGUF file into Ollama.

Ollama 0.24 does not run the file's Jinja template. It substitutes a Go template of its own if it knows a nearly
identical one, which loses a default system prompt, and otherwise passes the user's text to the model as it is.
"""

from collections.abc import Mapping
from typing import Any

from qconvert.errors import QConvertError
from qconvert.models.gguf.modelfile_template import Translation
from qconvert.models.gguf.tokenizer_chat import TemplateFailure

_BUILT_IN = {("qwen35", True): "qwen3.5", ("qwen35moe", True): "qwen3.5", ("qwen3moe", False): "qwen3-coder"}
"""Ollama's own renderers and parsers, which also handle tools, by architecture and whether the model thinks."""
_ADD_BOS_BY_DEFAULT = ("llama", "llama-bpe", "tekken")
_TEMPLATE_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def modelfile(gguf_name: str, metadata: Mapping[str, Any]) -> tuple[str, tuple[str, ...]]:
    """The text of a Modelfile in the same folder as the GGUF file, and notes for the user."""
    if not gguf_name.isprintable() or gguf_name != gguf_name.rstrip():
        raise QConvertError(
            f"A Modelfile cannot refer to {gguf_name!r}. Choose a name of printable characters with -o."
        )
    notes: list[str] = []
    lines = [f"FROM ./{gguf_name}"]  # after "./", quotes have no meaning
    architecture = str(metadata.get("general.architecture"))
    source = metadata.get("tokenizer.chat_template")
    if isinstance(source, str) and source:
        chat_lines, notes = _chat(source, architecture, metadata)
        lines += chat_lines
    elif architecture != "bert":
        notes = ["The model has no chat template, so Ollama will continue the text that it is given."]
    if architecture != "bert":
        ids = [metadata.get(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom")]
        stops = dict.fromkeys(
            _token(metadata, each) for each in [*ids, *metadata.get("tokenizer.ggml.eos_token_ids", ())]
        )
        # A parameter has no escapes. Ollama still stops at the id of a token that is left out.
        lines += [
            f'PARAMETER stop "{stop}"' for stop in stops if stop.strip() and stop.isprintable() and '"' not in stop
        ]
    return "\n".join(lines) + "\n", tuple(notes)


def _token(metadata: Mapping[str, Any], index: object) -> str:
    tokens = metadata.get("tokenizer.ggml.tokens", ())
    return str(tokens[index]) if isinstance(index, int) and 0 <= index < len(tokens) else ""


def _chat(source: str, architecture: str, metadata: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    tokens = {
        name: _token(metadata, metadata.get(f"tokenizer.ggml.{role}_token_id"))
        for name, role in _TEMPLATE_TOKENS.items()
    }
    by_default = any(metadata.get(f"tokenizer.ggml.{key}") in _ADD_BOS_BY_DEFAULT for key in ("model", "pre"))
    adds_bos = bool(metadata.get("tokenizer.ggml.add_bos_token", by_default))
    try:
        chat = Translation(source, tokens, adds_bos=adds_bos, has_effort=architecture == "gpt-oss")
    except TemplateFailure as error:
        return [], [f"The chat template cannot be translated for Ollama ({error}). Add a TEMPLATE to the Modelfile."]

    # A fine-tuned model may have another template, or a default system prompt, which the built-in renderer lacks.
    is_qwens = "<function=" in source and chat.gaps[False, False].only_question == "<|im_start|>user\n"
    if is_qwens and (name := _BUILT_IN.get((architecture, chat.thinks))):
        return [f"RENDERER {name}", f"PARSER {name}"], []
    lines, notes = [f'TEMPLATE """{chat.go_template()}"""'], chat.notes
    if architecture == "gpt-oss" and "<|channel|>" in source:
        lines.append("PARSER harmony")
    if "tool_call" in source or "tokenizer.chat_template.tool_use" in metadata:
        notes.append("The Modelfile's TEMPLATE covers chat, but not tool calls.")
    return lines, notes
