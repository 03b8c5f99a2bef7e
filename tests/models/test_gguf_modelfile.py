"""Ollama itself renders these templates in tests/runtimes/test_gguf_chat.py."""

import re

import pytest

from qconvert import QConvertError
from qconvert.models.gguf.modelfile import modelfile
from tests.support.chat_templates import NO_SYSTEM, TEMPLATES, chat_metadata
from tests.support.tokenizers import CHATML


def directives(text):
    return re.sub('""".*?"""', "...", text, flags=re.DOTALL).splitlines()


@pytest.mark.parametrize("template", [*TEMPLATES.values(), NO_SYSTEM], ids=[*TEMPLATES, "no system role"])
def test_a_template_is_translated_exactly_and_adds_no_directive(template):
    text, notes = modelfile('my "best" {model}.gguf', chat_metadata(template))
    assert directives(text) == ['FROM ./my "best" {model}.gguf', "TEMPLATE ...", 'PARAMETER stop "</s>"']
    assert notes == ()


@pytest.mark.parametrize("add_bos", [False, True])
def test_bos_comes_from_the_template_or_the_tokenizer_but_not_both(add_bos):
    text, _ = modelfile("m.gguf", chat_metadata("{{ bos_token }}" + CHATML, add_bos=add_bos))
    assert ("<s>" in text) != add_bos


@pytest.mark.parametrize(
    ("template", "note", "has_template"),
    [
        ("{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}", "cannot be expressed exactly", True),
        ("{% for m in messages %}{{ m.content | tojson }}{% endfor %}", "cannot be expressed exactly", True),
        ("{{ strftime_now('%d %b %Y') }}" + CHATML, "YYYY-MM-DD", True),
        ("{% if tools %}<tool_call>{% endif %}" + CHATML, "not tool calls", True),
        ("{{ messages[-1].content }}", "omits, repeats or changes", False),
        ("{% for %}", "cannot be translated", False),
        ("{{ messages.__class__.__mro__ }}" + CHATML, "unsafe", False),
        ("", "no chat template", False),
    ],
)
def test_what_ollama_will_do_differently_is_noted(template, note, has_template):
    text, notes = modelfile("m.gguf", chat_metadata(template))
    assert len(notes) == 1 and note in notes[0]
    assert ("TEMPLATE" in text) == has_template


def test_the_date_is_left_to_ollama():
    text, notes = modelfile("m.gguf", chat_metadata("Today is {{ strftime_now('%Y-%m-%d') }}." + CHATML))
    assert "currentDate" in text and not re.search(r"\d{4}", text) and not notes


def test_built_in_renderers_are_used_only_for_the_template_that_they_implement():
    tools = "{% if tools %}<function=name>{% endif %}"
    text, _ = modelfile("m.gguf", chat_metadata(tools + TEMPLATES["thinking"], "qwen35"))
    assert directives(text)[1:3] == ["RENDERER qwen3.5", "PARSER qwen3.5"]
    for template in (CHATML, tools + "A default prompt. " + TEMPLATES["thinking"]):
        assert directives(modelfile("m.gguf", chat_metadata(template, "qwen35"))[0])[1] == "TEMPLATE ..."
    assert "PARSER harmony" in modelfile("m.gguf", chat_metadata("<|channel|>" + CHATML, "gpt-oss"))[0]


def test_every_stop_token_that_can_be_written_is_a_parameter():
    metadata = chat_metadata(CHATML, tokens=["<s>", "</s>", "<turn>", 'x"\nSYSTEM injected', "<call>"])
    metadata |= {"tokenizer.ggml.eot_token_id": 2, "tokenizer.ggml.eos_token_ids": [1, 3, 4, 99]}
    assert directives(modelfile("m.gguf", metadata)[0])[2:] == [
        f'PARAMETER stop "{stop}"' for stop in ("</s>", "<turn>", "<call>")
    ]


def test_an_embedding_model_needs_only_its_file():
    assert modelfile("m.gguf", chat_metadata("", "bert")) == ("FROM ./m.gguf\n", ())


@pytest.mark.parametrize("name", ["a\nSYSTEM b.gguf", "a\rb.gguf", "a\u200db.gguf", "a.gguf "])
def test_a_file_name_that_ollama_would_misread_is_refused(name):
    with pytest.raises(QConvertError, match="Choose a name"):
        modelfile(name, chat_metadata(CHATML))
