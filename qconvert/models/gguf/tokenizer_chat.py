"""Finds a model's chat templates, and renders them as transformers does."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from qconvert.containers.files import read_text
from qconvert.errors import first_line
from qconvert.fields import Json, get_field, validate
from qconvert.models.gguf.tokenizer_files import read_optional_json

Message = tuple[str, str]
"""A role and its text."""


class TemplateFailure(Exception):
    """A chat template is not valid Jinja, or it rejects a conversation."""


def read_chat_templates(folder: Path, settings: Json) -> dict[str, str]:
    """The templates by name. The usual one is "default". As in transformers, Jinja files come first."""
    files = {file.stem: file for file in sorted((folder / "additional_chat_templates").glob("*.jinja"))}
    if (default := folder / "chat_template.jinja").is_file():
        files["default"] = default
    if files:
        return {name: read_text(file) for name, file in files.items()}
    saved = settings.get("chat_template") or read_optional_json(folder / "chat_template.json").get("chat_template")
    if isinstance(saved, list):
        return {get_field(entry, "name", str): get_field(entry, "template", str) for entry in saved}
    return validate(saved if isinstance(saved, dict) else {"default": saved or ""}, dict[str, str], "chat_template")


class ChatTemplate:
    """A template in Jinja's sandbox. `tokens` has variables such as bos_token, and `today` formats the date."""

    def __init__(self, source: str, tokens: Mapping[str, str], today: Callable[[str], str] = str) -> None:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        jinja.globals.update(tokens, raise_exception=_reject, strftime_now=today, tools=None, documents=None)
        # transformers' `generation` block only marks text for training. `with` is a block that does nothing.
        source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", source)
        try:
            self._template = jinja.from_string(source)
        except Exception as error:  # besides its own errors, Jinja can raise SyntaxError and RecursionError
            raise TemplateFailure(first_line(error)) from None

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        """The prompt. Unless the assistant spoke last, it ends with the start of the assistant's turn."""
        try:
            return self._template.render(
                messages=[{"role": role, "content": text} for role, text in messages],
                add_generation_prompt=messages[-1][0] != "assistant",
                **variables,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise TemplateFailure(first_line(error)) from None

    def end_of_turn(self, special_tokens: Sequence[str]) -> str | None:
        """The special token that follows the assistant's answer, if there is one."""
        after = self.render([("user", "A question"), ("assistant", "QCONVERTANSWER")]).partition("QCONVERTANSWER")[2]
        return max((token for token in special_tokens if after.lstrip().startswith(token)), key=len, default=None)


def _reject(message: str) -> NoReturn:
    raise TemplateFailure(message)
