"""Finds the text or the chat in a dataset's records. Does not import torch."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from qconvert.errors import QConvertError
from qconvert.fields import Json
from qconvert.formatting import short_list

Chat = list[Json]
Document = str | Chat

_TEXT_COLUMNS = ("text", "messages", "conversations", "conversation")
_EXCHANGES = (
    # The columns of the user's turn, of which the first is required, and the column of the assistant's turn.
    (("instruction", "input"), "output"),
    (("instruction", "context"), "response"),
    (("prompt",), "completion"),
    (("prompt",), "response"),
    (("question",), "answer"),
)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_SERIALIZED_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")
_COLUMNS_SHOWN = 20


class RecordParser:
    """Turns records into documents, and remembers which columns it used."""

    def __init__(self, column: str | None) -> None:
        self._column = column
        self._only_column: str | None = None
        """The only column that can hold text, in a dataset whose column names are not known ones."""
        self._used: dict[str, None] = {}

    @property
    def description(self) -> str:
        return " and ".join(self._used)

    def documents(self, records: Iterable[tuple[str, Any]]) -> Iterator[Document]:
        """Each record comes with its location, for messages. Records whose text is null are skipped."""
        for where, record in records:
            columns = self._columns(record, where) if isinstance(record, dict) else []
            values = {name: _parse(record[name], name, where) for name in columns if record.get(name) is not None}
            if len(columns) > 1:
                document = _exchange(values, columns[-1], record.get("system"))
            else:
                document = values.get(columns[0]) if columns else _parse(record, "text", where)
            if document is not None:
                kind = "texts" if isinstance(document, str) else "chats"
                self._used[f"{kind} from {_names(columns)}" if columns else kind] = None
                yield document

    def _columns(self, record: Json, where: str) -> list[str]:
        if self._column is not None:
            if self._column not in record:
                raise QConvertError(f"{where} has no column '{self._column}'. Its columns are {_names(record)}.")
            return [self._column]
        if self._only_column in record:
            return [self._only_column]
        known = [[name] for name in _TEXT_COLUMNS if name in record]
        for asked, answer in _EXCHANGES:
            if asked[0] in record and answer in record:
                known.append([name for name in (*asked, answer) if name in record])
        if known:
            return next((columns for columns in known if any(record[name] is not None for name in columns)), known[0])
        candidates = [name for name, value in record.items() if _may_hold_text(value)]
        if not candidates:
            raise QConvertError(f"{where} has no text. Its columns are {_names(record) or 'missing'}.")
        if candidates[1:]:
            raise QConvertError(
                f"{where} has several columns that could be the text: {_names(candidates)}. "
                "Pick one with --column NAME."
            )
        if re.search("[;\t]", candidates[0]):
            raise QConvertError(f"{where} is not split into columns: {candidates[0]!r}. Give one uncompressed file.")
        if self._used:
            raise QConvertError(f"{where} has only {_names(record)}, but the records before it are {self.description}.")
        self._only_column = candidates[0]
        return candidates


def plain_text(document: Document) -> str:
    """A document without a chat template: the turns of a chat become paragraphs."""
    if isinstance(document, str):
        return document
    return "\n\n".join(turn["content"] for turn in document if turn.get("content"))


def _names(columns: Iterable[str]) -> str:
    return short_list([f"'{name}'" for name in columns], _COLUMNS_SHOWN)


def _may_hold_text(value: object) -> bool:
    return value is None or isinstance(value, str) or _is_list_of_objects(value)


def _is_list_of_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _parse(value: Any, column: str, where: str) -> Document:
    if isinstance(value, str) and _SERIALIZED_CHAT.match(value) and column != "text":  # as a CSV file holds a chat
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise QConvertError(f"{where} has a chat in '{column}' that is not valid JSON.") from None
    if isinstance(value, str):
        return value
    if _is_list_of_objects(value):
        return [_turn(turn, where) for turn in value] or ""
    raise QConvertError(f"{where} holds neither text nor a list of chat messages in '{column}'.")


def _turn(turn: Json, where: str) -> Json:
    """An OpenAI or ShareGPT message, with a `role` and a string as its `content`. A tool call may have no content."""
    role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value", turn.get("text")))
    if isinstance(content, list):
        parts = (part.get("text") if isinstance(part, dict) else part for part in content)
        content = "\n".join(part for part in parts if isinstance(part, str))
    if isinstance(role, str) and isinstance(content, str):
        return {**turn, "role": role if "role" in turn else _SHAREGPT_ROLES.get(role, role), "content": content}
    if "role" in turn and content is None and turn.keys() & {"content", "tool_calls", "function_call"}:
        return turn
    raise QConvertError(
        f"{where} has a message with the keys {_names(turn)}. Each needs a 'role', and text as its 'content'."
    )


def _exchange(values: Mapping[str, Document], answer: str, system: object) -> Document | None:
    """The chat that a prompt and its completion make up. Each is a text, or already a list of messages."""
    chat: Chat = []
    for column, value in values.items():
        role = "assistant" if column == answer else "user"
        if not isinstance(value, str):
            chat += value
        elif value and chat and chat[-1]["role"] == role:
            chat[-1]["content"] = plain_text([chat[-1], {"content": value}])
        elif value:
            chat.append({"role": role, "content": value})
    if chat and system and isinstance(system, str):
        chat.insert(0, {"role": "system", "content": system})
    return chat or None
