"""A user's calibration file: plain text, or JSON Lines of texts and chats. Free of torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qconvert.containers.files import read_text
from qconvert.errors import QConvertError, first_line
from qconvert.fields import Json

Chat = list[Json]
_LINES = (".jsonl", ".ndjson")
_CHARACTERS_A_TOKEN = 40
"""Ample for any language. A tokenizer takes over a hundred bytes of memory for each character."""
_PIECE = 2**14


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
        if file.suffix.lower() in _LINES or _is_object(lines[0][1]):
            return cls(file, [_document(line, f"Line {number} of {file}") for number, line in lines])
        return cls(file, [text])

    def tokens(self, tokenizer: Any, wanted: int) -> list[int]:
        """Documents in a row, each with the end mark if there are several. Of far more than `wanted`, a spread."""
        end = [tokenizer.eos_token_id] if len(self.documents) > 1 and tokenizer.eos_token_id is not None else []
        enough = wanted * _CHARACTERS_A_TOKEN
        pieces: list[tuple[str | Chat, list[int]]] = []
        for document in self.documents:
            if isinstance(document, str) and len(document) > enough:
                pieces += [(document[start : start + _PIECE], []) for start in range(0, len(document), _PIECE)]
            else:
                pieces.append((document, end if isinstance(document, str) else []))
        tokens: list[int] = []
        for piece, after in pieces[:: max(1, sum(len(str(piece)) for piece, _ in pieces) // enough)]:
            text = piece if isinstance(piece, str) else self._rendered(piece, tokenizer)
            tokens += tokenizer(text, add_special_tokens=False).input_ids + after
        return tokens

    def _rendered(self, chat: Chat, tokenizer: Any) -> str:
        if not tokenizer.chat_template:
            raise QConvertError(f'{self.file} holds chats, but the model has no chat template. Give lines of "text".')
        try:
            return str(tokenizer.apply_chat_template(chat, tokenize=False))
        except Exception as error:  # a template may raise anything
            raise QConvertError(f"The model's template refuses a chat of {self.file}: {first_line(error)}") from error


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
