"""A calibration file: plain text, or JSON Lines of texts and chats. Does not import torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qconvert.containers.files import read_text
from qconvert.errors import QConvertError, first_line
from qconvert.fields import Json

Chat = list[Json]
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_MAX_CHARS_PER_TOKEN = 40
"""An upper bound for any language. It limits how much is tokenized, which takes over 100 bytes per character."""
_CHUNK_SIZE = 2**14


@dataclass(frozen=True)
class TextDataset:
    file: Path
    documents: list[str | Chat]

    @classmethod
    def read(cls, file: Path) -> "TextDataset":
        text = read_text(file)
        lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        if not lines:
            raise QConvertError(f"The calibration file {file} is empty.")
        if file.suffix.lower() == ".json" and not _is_object(lines[0][1]):
            raise QConvertError(f"{file} is not JSON Lines. Put one object on each line, or give plain text.")
        if file.suffix.lower() in _JSON_LINES_SUFFIXES or _is_object(lines[0][1]):
            return cls(file, [_document(line, f"Line {number} of {file}") for number, line in lines])
        return cls(file, [text])

    def tokens(self, tokenizer: Any, wanted: int) -> list[int]:
        """Tokenize and join the documents, with EOS between texts. A very large file is subsampled evenly."""
        eos = [tokenizer.eos_token_id] if len(self.documents) > 1 and tokenizer.eos_token_id is not None else []
        max_chars = wanted * _MAX_CHARS_PER_TOKEN
        chunks: list[tuple[str | Chat, list[int]]] = []
        for document in self.documents:
            if isinstance(document, str) and len(document) > max_chars:
                chunks += [
                    (document[start : start + _CHUNK_SIZE], []) for start in range(0, len(document), _CHUNK_SIZE)
                ]
            else:
                chunks.append((document, eos if isinstance(document, str) else []))
        tokens: list[int] = []
        for chunk, suffix in chunks[:: max(1, sum(len(str(chunk)) for chunk, _ in chunks) // max_chars)]:
            text = chunk if isinstance(chunk, str) else self._render_chat(chunk, tokenizer)
            tokens += tokenizer(text, add_special_tokens=False).input_ids + suffix
        return tokens

    def _render_chat(self, chat: Chat, tokenizer: Any) -> str:
        if not tokenizer.chat_template:
            raise QConvertError(f'{self.file} holds chats, but the model has no chat template. Use "text" entries.')
        try:
            return str(tokenizer.apply_chat_template(chat, tokenize=False))
        except Exception as error:  # a template may raise anything
            raise QConvertError(f"The chat template failed on {self.file}: {first_line(error)}") from error


def _is_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _document(line: str, where: str) -> str | Chat:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise QConvertError(f"{where} is not JSON: {first_line(error)}") from None
    found = entry.get("text", entry.get("messages")) if isinstance(entry, dict) else entry
    if isinstance(found, str):
        return found
    if isinstance(found, list) and found and all(isinstance(turn, dict) and "role" in turn for turn in found):
        return found
    raise QConvertError(f'{where} needs "text", or "messages" with a "role" and "content" in each.')
