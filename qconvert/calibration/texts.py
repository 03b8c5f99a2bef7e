"""A user's calibration file: plain text, or JSON Lines of texts and chats. Free of torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qconvert.checkpoint.files import read_text
from qconvert.errors import QConvertError, first_line
from qconvert.fields import Json

Chat = list[Json]
_LINES = (".jsonl", ".ndjson")


@dataclass(frozen=True)
class Corpus:
    file: Path
    documents: list[str | Chat]

    @classmethod
    def read(cls, file: Path) -> "Corpus":
        text = read_text(file)
        lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        if not lines:
            raise QConvertError(f"The calibration file {file} is empty.")
        if file.suffix.lower() == ".json" and not _is_object(lines[0][1]):
            raise QConvertError(f"{file} is not JSON Lines. Put one object on each line, or give plain text.")
        if file.suffix.lower() in _LINES or _is_object(lines[0][1]):
            return cls(file, [_document(line, f"Line {number} of {file}") for number, line in lines])
        return cls(file, [text])

    def tokens(self, tokenizer: Any) -> list[int]:
        """All documents in a row, each followed by the end mark if there are several."""
        end = [tokenizer.eos_token_id] if len(self.documents) > 1 and tokenizer.eos_token_id is not None else []
        tokens: list[int] = []
        for document in self.documents:
            text = document if isinstance(document, str) else self._rendered(document, tokenizer)
            tokens += tokenizer(text, add_special_tokens=False).input_ids
            tokens += end if isinstance(document, str) else []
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
