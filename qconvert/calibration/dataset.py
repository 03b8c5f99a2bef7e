"""The text for calibration, tuning and evaluation, which is streamed and never held whole. Does not import torch."""

import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from qconvert.calibration.records import Document, RecordParser, plain_text
from qconvert.calibration.streaming import BUILDERS, COMPRESSED, HUB_ID, PLAIN_TEXT, Stream, refuse_lfs_pointer
from qconvert.checkpoint.source import PathLike, local_path
from qconvert.containers.limits import MAX_TEXT_BYTES
from qconvert.errors import QConvertError, first_line
from qconvert.formatting import plural

_MAX_CHARS_PER_TOKEN = 40
"""An upper bound for any language. It limits how much is tokenized, which takes over 100 bytes per character."""
_CHUNK_SIZE = 2**14
_SHORT_TEXT_CHARS = 4096
"""More than an embedding model reads of one text."""
_JSON_DOCUMENT = re.compile(r'\s*(\[\s*\{\s*|\{\s*\n\s*)"')
"""The start of a list of objects, or of an object that spans several lines."""


@dataclass(frozen=True)
class TextDataset:
    name: str
    description: str
    """A sentence that says how the data is read."""
    documents: Callable[[], Iterator[Document]]
    """Reads the data from its start."""
    is_prose: bool
    """If true, the documents are consecutive pieces of one text."""
    characters: int | None = None
    """None if the data was not measured, because it may be very large. Then only its start is used."""
    column: str | None = None
    """The column that the user chose."""
    hub_id: str | None = None
    """If the data is on the Hub: its id as the user gave it, with any subset, split and revision."""

    @classmethod
    def read(cls, source: PathLike, column: str | None = None) -> "TextDataset":
        """Open a file, a folder or a Hub dataset id. `column` names the column that holds the text or the chat."""
        return replace(cls._open(source, column), column=column)

    @staticmethod
    def _open(source: PathLike, column: str | None) -> "TextDataset":
        path = local_path(source)
        suffix = path.suffix.lower()
        if not os.fspath(source) or not path.exists():
            names_file = suffix in (*BUILDERS, *COMPRESSED, *PLAIN_TEXT) or path.parent.is_dir()
            if names_file or not (match := HUB_ID.fullmatch(path.as_posix())):
                raise QConvertError(f"'{source}' does not exist. Give a file, a folder or a Hub dataset's OWNER/NAME.")
            return replace(_from_stream(Stream.of_hub(match), column), hub_id=match[0])
        if path.is_dir():
            return _from_stream(Stream.of_folder(path), column)
        if path.is_file():
            refuse_lfs_pointer(path)
        if suffix in COMPRESSED:
            return _from_stream(Stream.of_file(path, BUILDERS.get(Path(path.stem).suffix.lower(), "text")), column)
        if BUILDERS.get(suffix, "json") != "json":
            return _from_stream(Stream.of_file(path, BUILDERS[suffix]), column)
        return _from_text_file(path, column)

    def tokens(self, tokenizer: Any, wanted: int) -> list[int]:
        """Tokenize and join the documents, with EOS between texts. Much more than `wanted` tokens is subsampled."""
        max_chars = wanted * _MAX_CHARS_PER_TOKEN
        several = not self.is_prose and (self.characters is None or len(list(islice(self.documents(), 2))) > 1)
        eos = [tokenizer.eos_token_id] if several and tokenizer.eos_token_id is not None else []
        tokens: list[int] = []
        for piece, is_whole in self._pieces(max_chars):
            is_text = isinstance(piece, str) or not tokenizer.chat_template
            text = plain_text(piece) if is_text else self._render_chat(piece, tokenizer)
            tokens += tokenizer(text, add_special_tokens=False).input_ids + (eos if is_text and is_whole else [])
        return tokens

    def texts(self, count: int) -> list[str]:
        """Up to `count` short texts, spread evenly over the records or over the paragraphs of plain text."""
        texts = [plain_text(piece) for piece, _ in self._pieces(count * _SHORT_TEXT_CHARS)]
        if self.is_prose:
            paragraphs = [part for text in texts for part in re.split(r"\n\s*\n", text) if part.strip()]
            texts = paragraphs if len(paragraphs) > len(texts) else "\n".join(texts).splitlines()
        return spread([text.strip()[:_SHORT_TEXT_CHARS] for text in texts if text.strip()], count)

    def _pieces(self, max_chars: int) -> list[tuple[Document, bool]]:
        """About `max_chars` characters or up to twice that, as pieces, each with whether it is a whole document."""
        stride = max(1, (self.characters or 0) // max_chars)
        pieces, size = [], 0
        for piece in islice(self._cut(max_chars), 0, None, stride):
            pieces.append(piece)
            size += len(str(piece[0]))
            if self.characters is None and size > max_chars:
                break
        if self.is_prose and (self.characters is None or self.characters <= max_chars):
            return [("".join(str(piece) for piece, _ in pieces), True)]
        return pieces

    def _cut(self, max_chars: int) -> Iterator[tuple[Document, bool]]:
        for document in self.documents():
            if isinstance(document, str) and len(document) > max_chars:
                yield from ((document[at : at + _CHUNK_SIZE], False) for at in range(0, len(document), _CHUNK_SIZE))
            else:
                yield document, True

    def _render_chat(self, chat: Document, tokenizer: Any) -> str:
        try:
            return str(tokenizer.apply_chat_template(chat, tokenize=False))
        except Exception as error:  # a template may raise anything
            raise QConvertError(f"The chat template failed on {self.name}: {first_line(error)}") from error


def spread(items: list[Any], count: int) -> list[Any]:
    """Up to `count` evenly spaced items."""
    taken = min(count, len(items))
    return [items[index * len(items) // taken] for index in range(taken)]


def _from_text_file(file: Path, column: str | None) -> TextDataset:
    """Plain text and JSON Lines need no library. One pass checks and measures them, and a second one samples them."""
    reopen = partial(_open_text, file, None if file.is_file() else file.read_bytes())  # a pipe can be read only once

    def chunks() -> Iterator[str]:
        with reopen() as opened:
            yield from iter(partial(opened.read, _CHUNK_SIZE), "")

    def lines() -> Iterator[str]:
        with reopen() as opened:
            yield from iter(partial(opened.readline, MAX_TEXT_BYTES), "")

    start, suffix = next(filter(str.strip, chunks()), ""), file.suffix.lower()
    if not start:
        raise QConvertError(f"{file} is empty.")
    is_json_lines = start.lstrip().startswith("{") and _is_object(next(filter(str.strip, lines())))
    is_json_lines |= suffix in (".jsonl", ".ndjson") and not re.match(r"\s*\[\s*\n", start)
    if not is_json_lines and (suffix == ".json" or _JSON_DOCUMENT.match(start)):
        return _from_stream(Stream.of_file(file, "json"), column)
    is_huge = file.stat().st_size > MAX_TEXT_BYTES
    if not is_json_lines:
        return _prose(str(file), chunks, column, None if is_huge else sum(map(len, chunks())))
    return _records(str(file), lambda: _json_lines(lines(), str(file)), column, measure=not is_huge)


@contextmanager
def _open_text(file: Path, data: bytes | None) -> Iterator[TextIO]:
    with file.open("rb") if data is None else io.BytesIO(data) as binary:
        encoding = json.detect_encoding(binary.read(4))
        binary.seek(0)
        try:
            with io.TextIOWrapper(binary, encoding) as opened:
                yield opened
        except UnicodeError:
            raise QConvertError(f"{file} is not text in UTF-8 or UTF-16.") from None


def _from_stream(stream: Stream, column: str | None) -> TextDataset:
    def lines() -> Iterator[str]:
        return (row["text"] + "\n" for row in stream)

    def rows() -> Iterator[tuple[str, Any]]:
        return ((f"Row {number} of {stream.name}", row) for number, row in enumerate(stream, 1))

    if not stream.is_text:
        return _records(stream.name, rows, column, measure=False)
    if _is_object(next(filter(str.strip, lines()), "")):
        return _records(stream.name, lambda: _json_lines(lines(), stream.name), column, measure=False)
    return _prose(stream.name, lines, column, None)


def _prose(name: str, pieces: Callable[[], Iterator[str]], column: str | None, characters: int | None) -> TextDataset:
    if column not in (None, "text"):
        raise QConvertError(f"{name} is plain text, so it has no column '{column}'.")
    part = name if characters else f"the start of {name}"
    return TextDataset(name, f"Read {part} as plain text.", pieces, True, characters)


def _records(
    name: str, records: Callable[[], Iterable[tuple[str, Any]]], column: str | None, measure: bool
) -> TextDataset:
    parser = RecordParser(column)

    def documents() -> Iterator[Document]:
        found = parser.documents(records())
        return found if measure else (d for d in found if not isinstance(d, str) or d.strip())

    count = characters = 0
    for document in islice(documents(), None if measure else 1):
        count, characters = count + 1, characters + len(str(document))
    if not characters:
        raise QConvertError(f"{name} has no text" + (f" in the column '{column}'." if column else "."))
    part = f"{plural(count, 'record')} of {name}" if measure else f"the first records of {name}"
    return TextDataset(name, f"Read {part} as {parser.description}.", documents, False, characters if measure else None)


def _json_lines(lines: Iterable[str], name: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise QConvertError(f"Line {number} of {name} is not JSON: {first_line(error)}") from None
            yield f"Line {number} of {name}", record


def _is_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False
