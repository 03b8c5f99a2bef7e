"""Translates a Jinja chat template into a Go template for Ollama, by rendering it on marker messages.

A prompt is the messages' text with fixed text around it. That text is read off two rendered conversations, and then
checked on others.
"""

import re
from collections.abc import Mapping
from datetime import datetime
from itertools import product
from typing import NamedTuple

from qconvert.models.gguf.tokenizer_chat import ChatTemplate, Message, TemplateFailure

_SYSTEM, _DATE, _EFFORT = "QCONVERTSYSTEM", "QCONVERTDATE", "QCONVERTEFFORT"
_GO_VALUES = {_SYSTEM: "$.System", _DATE: "currentDate", _EFFORT: 'or $.ThinkLevel "medium"'}
_MESSAGE = re.compile(r"QCONVERTMESSAGE\d")
_DAYS = datetime(2031, 7, 19), datetime(2042, 11, 23)


class Gaps(NamedTuple):
    """The text before each kind of message, and after the last one."""

    only_question: str
    first_question: str
    later_question: str
    last_question: str
    answer: str
    end: str

    def prompt(self, texts: list[str]) -> str:
        """What the Go template gives for messages that alternate, and start and end with the user's."""
        before = [self.answer if index % 2 else self.later_question for index in range(len(texts))]
        before[0], before[-1] = self.first_question, self.last_question if len(texts) > 1 else self.only_question
        return "".join(gap + text for gap, text in zip(before, texts, strict=True)) + self.end


class Translation:
    """Raises TemplateFailure if the template does not give each message once, in order."""

    def __init__(self, source: str, tokens: Mapping[str, str], *, adds_bos: bool, has_effort: bool) -> None:
        self.notes: list[str] = []
        self.thinks = "<think>" in source and "</think>" in source
        self._day = _DAYS[0]
        self._date_formats: set[str] = set()
        self._jinja = ChatTemplate(
            source, {**tokens, **({"reasoning_effort": _EFFORT} if has_effort else {})}, self._now
        )
        self._bos = tokens.get("bos_token", "") if adds_bos else ""

        self.gaps: dict[tuple[bool, bool], Gaps] = {}
        """By whether there is a system prompt, and whether thinking is turned off."""
        cases = list(product((False, True), (False, True)))
        self._takes_system = self._accepts_system()
        for system, unthinking in cases:
            self.gaps[system, unthinking] = self._find_gaps(system, unthinking)
        self._day = _DAYS[1]
        if not all(self._agrees(*case, turns) for case in cases for turns in (1, 2, 4)):
            self.notes.append(
                "The chat template cannot be expressed exactly for Ollama, so some prompts will differ from it. "
                "Check the Modelfile's TEMPLATE."
            )
        if self._date_formats - {"%Y-%m-%d"} and any(_DATE in "".join(gaps) for gaps in self.gaps.values()):
            self.notes.append("Ollama writes the chat template's date as YYYY-MM-DD.")

    def _now(self, date_format: str) -> str:
        self._date_formats.add(date_format)
        return self._day.strftime(date_format)

    def _accepts_system(self) -> bool:
        try:
            return _SYSTEM in self._jinja.render([("system", _SYSTEM), ("user", "A question")])
        except TemplateFailure:
            return False

    def _render(self, texts: list[str], system: str | None, unthinking: bool) -> str:
        messages: list[Message] = [(("user", "assistant")[index % 2], text) for index, text in enumerate(texts)]
        if system and self._takes_system:
            messages.insert(0, ("system", system))
        elif system:  # Gemma 2 has no such role
            messages[0] = ("user", f"{system}\n\n{texts[0]}")
        prompt = self._jinja.render(messages, **({"enable_thinking": False} if unthinking and self.thinks else {}))
        for date in sorted({self._day.strftime(each) for each in self._date_formats}, key=len, reverse=True):
            if str(self._day.year) in date:
                prompt = prompt.replace(date, _DATE)
        return prompt.removeprefix(self._bos)  # Ollama's tokenizer adds it

    def _find_gaps(self, system: bool, unthinking: bool) -> Gaps:
        def around(count: int) -> list[str]:
            markers = [f"QCONVERTMESSAGE{index}" for index in range(count)]
            prompt = self._render(markers, _SYSTEM if system else None, unthinking)
            if _MESSAGE.findall(prompt) != markers:
                raise TemplateFailure("it omits, repeats or changes messages")
            return _MESSAGE.split(prompt)

        only, end = around(1)
        first, answer, later, _, last, _ = around(5)
        return Gaps(only, first, later, last, answer, end)

    def _agrees(self, system: bool, unthinking: bool, turns: int) -> bool:
        texts = [f'Line {index}, with "quotes" & <tags>.\nAnd another.' for index in range(2 * turns - 1)]
        instruction = "Answer briefly.\nBe kind."
        try:
            expected = self._render(texts, instruction if system else None, unthinking)
        except TemplateFailure:
            return False
        return self.gaps[system, unthinking].prompt(texts).replace(_SYSTEM, instruction) == expected

    def go_template(self) -> str:
        """Messages of other roles count as the user's. A final answer is left open, for the model to continue."""
        only, first, later, last, answer, end = map(self._go_gap, range(len(Gaps._fields)))
        is_last = "eq (len (slice $.Messages $i)) 1"
        # Ollama separates an answer's thinking if it finds the tags around .Thinking, even where they are never used.
        tags = ["  {{- if false }}<think>{{ .Thinking }}</think>{{ end }}"] if self.thinks else []
        lines = [
            '{{- $previous := "" }}',
            "{{- range $i, $_ := .Messages }}",
            '{{- if eq .Role "assistant" }}',
            *tags,
            _if("not $previous", first, ""),
            _if('eq $previous "assistant"', _go_text("\n\n"), answer),
            '  {{- .Content }}{{ $previous = "assistant" }}',
            '{{- else if ne .Role "system" }}',
            _if("not $previous", _if(is_last, only, first), ""),
            _if('eq $previous "assistant"', _if(is_last, last, later), ""),
            _if('eq $previous "user"', _go_text("\n\n"), ""),
            '  {{- .Content }}{{ $previous = "user" }}',
            "{{- end }}",
            "{{- end }}",
            _if('eq $previous "user"', end, "").lstrip(),
        ]
        return "\n".join(filter(None, lines))

    def _go_gap(self, index: int) -> str:
        def by_system(unthinking: bool) -> str:
            return _if("$.System", *(_go_text(self.gaps[system, unthinking][index]) for system in (True, False)))

        return _if("and $.IsThinkSet (not $.Think)", by_system(True), by_system(False))


def _if(condition: str, then: str, otherwise: str) -> str:
    """Every action starts with `{{-`, which removes the indentation before it."""
    if then == otherwise:
        return then
    else_branch = "{{ else }}" + otherwise.lstrip() if otherwise else ""
    return "  {{- if " + condition + " }}" + then.lstrip() + else_branch + "{{ end }}"


def _go_text(text: str) -> str:
    """An action that prints `text`. Inside a string literal, no text can become a directive of Go's or Ollama's."""
    parts = filter(None, re.split(f"({'|'.join(_GO_VALUES)})", text))
    values = [_GO_VALUES.get(part) or '"' + "".join(map(_escaped, part)) + '"' for part in parts]
    return "".join("{{- " + value + " }}" for value in values)


def _escaped(char: str) -> str:
    """Quotes could end the Modelfile's value, and its parser drops unprintable characters."""
    if char in '\n\t\\"':
        return {"\n": r"\n", "\t": r"\t", "\\": r"\\", '"': r"\x22"}[char]
    return char if char.isprintable() else "".join(f"\\x{byte:02x}" for byte in char.encode(errors="replace"))
