"""The model card of an output folder: the original's card, with new metadata and a section on the quantization."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qconvert import _os
from qconvert.checkpoint.folder import CARD
from qconvert.checkpoint.hub_cache import origin
from qconvert.errors import QConvertError
from qconvert.formatting import format_bytes, plural, printable
from qconvert.reports.outputs import OutputComparison
from qconvert.reports.report import Report
from qconvert.version import __version__

REPOSITORY = "REPO"
"""Stands for the output in its card, which cannot know where it will be uploaded."""
_START, _END = "<!-- qconvert -->", "<!-- /qconvert -->"
_SECTION = re.compile(rf"^{_START}$.*?^{_END}$\s*", re.MULTILINE | re.DOTALL)
_STALE_KEYS = {"base_model", "base_model_relation", "model-index", "eval_results", "quantized_by", "new_version"}
_FORMAT_TAG = re.compile(
    r"qconvert|quantized|safetensors|pytorch|tf|jax|rust|onnx|transformers\.js|openvino|coreml|tflite|gguf|mlx|exl\d"
    r"|awq|gptq|bitsandbytes|compressed-tensors|comfyui|peft|lora|\d+-?bit|(b?f|fp|int|nf|mxfp|nvfp)\d+|base_model:.*",
    re.IGNORECASE,
)
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_LAYOUT_TAGS = {"native": [], "bnb": ["bitsandbytes"], "awq-v2": ["awq"]}


@dataclass(frozen=True)
class Conversion:
    """What a card says about a conversion. None of it may depend on the machine, or on the names of local files."""

    report: Report
    base_model: str | None
    """The source's id on the Hub."""
    methods: Sequence[str]
    command: Sequence[str]
    recipe: str
    """The text of the command's recipe.toml, if it needs one."""
    loading: Sequence[str]


def read_card(*files: Path) -> tuple[dict[str, Any], str]:
    """The metadata and the text of the first card that exists. Any later ones only supply a missing licence."""
    cards = [_parse(file.read_text(encoding="utf-8-sig", errors="replace")) for file in files if file.is_file()]
    metadata, text = cards[0] if cards else ({}, "")
    licensed = next((found for found, _ in cards if "license" in found), {})
    return metadata | {key: value for key, value in licensed.items() if key.startswith("license")}, text


def quantized_card(metadata: dict[str, Any], text: str, conversion: Conversion) -> bytes:
    layout = str(conversion.report.layout)
    base_model = conversion.base_model or (metadata.get("base_model") if _SECTION.search(text) else None)
    metadata = {key: value for key, value in metadata.items() if key not in _STALE_KEYS}
    if datasets := metadata.get("datasets"):  # trainers list local files there, and the Hub refuses those
        listed = datasets if isinstance(datasets, list) else [datasets]
        metadata["datasets"] = [name for name in listed if _HUB_ID.fullmatch(str(name))] or None
    if base_model:
        metadata |= {"base_model": base_model, "base_model_relation": "quantized"}
    if layout == "mlx" or metadata.get("library_name") in ("mlx", "peft"):
        metadata["library_name"] = "mlx" if layout == "mlx" else None
    metadata["tags"] = [*_topic_tags(metadata), "qconvert", "quantized", *_LAYOUT_TAGS.get(layout, [layout])]
    section = "\n\n".join([_START, *_paragraphs(conversion), _END])
    return _serialized(metadata, f"\n{section}\n\n{_SECTION.sub('', text).lstrip()}")


def dequantized_card(file: Path) -> bytes | None:
    """The card without what it says about quantization, or None if qconvert did not write it."""
    metadata, text = read_card(file)
    if not _SECTION.search(text):
        return None
    metadata |= {"tags": _topic_tags(metadata) or None, "base_model_relation": None}
    if metadata.get("library_name") == "mlx":
        del metadata["library_name"]
    return _serialized(metadata, _SECTION.sub("", text))


def with_paragraph(file: Path, title: str, sentence: str, obsolete: Sequence[str] = ()) -> bytes | None:
    """The card with a paragraph in qconvert's section, in place of any with its title or an `obsolete` one.

    The rest of the card stays byte for byte. Returns None if there is no such section.
    """
    card = file.read_bytes().decode(errors="surrogateescape") if file.is_file() else ""
    if not (end := re.search(rf"(?m)^{_END}", card)):
        return None
    before, after = card[: end.start()], card[end.start() :]
    before = re.sub(rf"(?m)^\*\*({'|'.join([title, *obsolete])})\.\*\* .*\s*", "", before)
    return f"{before}**{title}.** {_text(sentence)}\n\n{after}".encode(errors="surrogateescape")


def require_editable(folder: Path) -> None:
    if origin(folder):
        raise QConvertError(f"--update-card does not change files in the Hub cache, and {folder} is in it.")
    if with_paragraph(folder / CARD, "Outputs", "") is None:
        raise QConvertError(f"--update-card needs a folder whose {CARD} qconvert wrote, and {folder} has none.")


def add_outputs(folder: Path, outputs: OutputComparison) -> None:
    figures = "; ".join(f"{label}: {value.replace('->', 'to')}" for label, value in outputs.figures().items())
    sentence = f"qconvert verify compared this model with the original on {outputs.inputs}. {figures}."
    if card := with_paragraph(folder / CARD, "Outputs", sentence):
        (new := folder / f".{CARD}.partial").write_bytes(card)
        _os.replace_file(new, folder / CARD)


def _parse(card: str) -> tuple[dict[str, Any], str]:
    """A card with invalid metadata, which the Hub would refuse, counts as text."""
    from huggingface_hub import repocard
    from yaml import YAMLError

    card = re.sub(r"\A(\s*---)[ \t]+", r"\1", card)
    try:
        parsed: Any = repocard.RepoCard(card) if repocard.REGEX_YAML_BLOCK.match(card) else None
    except (ValueError, TypeError, YAMLError):
        parsed = None
    metadata = parsed.data.to_dict() if parsed else {}
    if (codes := metadata.get("language")) is not None:  # PyYAML reads Norwegian's code as a boolean
        named = ["no" if code is False else code for code in (codes if isinstance(codes, list) else [codes])]
        metadata["language"] = named if isinstance(codes, list) else named[0]
    return metadata, parsed.text if parsed else card


def _serialized(metadata: dict[str, Any], text: str) -> bytes:
    from huggingface_hub import ModelCard, ModelCardData

    return str(ModelCard(f"---\n{ModelCardData(**metadata).to_yaml()}\n---\n{text}")).encode()


def _topic_tags(metadata: dict[str, Any]) -> list[str]:
    tags = metadata.get("tags") or []
    return [tag for tag in map(str, tags if isinstance(tags, list) else [tags]) if not _FORMAT_TAG.fullmatch(tag)]


def _paragraphs(conversion: Conversion) -> Iterator[str]:
    report, base = conversion.report, conversion.base_model
    original = f"[{_text(base)}](https://huggingface.co/{base})" if base else "a model"
    yield f"# Quantized with qconvert\n\nThis is {original}, quantized with qconvert {__version__}."
    schemes = Counter(tensor.scheme for tensor in report.quantized).most_common()
    facts = {
        "Scheme": ", ".join(f"{plural(count, 'tensor')} as {scheme}" for scheme, count in schemes),
        "Method": ", ".join(conversion.methods),
        "Layout": str(report.layout),
        "Size": f"{format_bytes(report.stored_bytes)}, from {format_bytes(report.source_bytes)}",
        "Bits per quantized weight": f"{report.bits_per_weight:.2f}",
    }
    yield "\n".join(f"- {name}: {_text(value)}" for name, value in facts.items())
    yield f"To load it, replace `{REPOSITORY}` with the id of this repository or the path of a copy:"
    yield _code("\n".join(conversion.loading))
    yield "This command reproduces it. Words in capitals stand for local files."
    yield _code(shlex.join(conversion.command))
    if conversion.recipe:
        yield f"Its `recipe.toml` is:\n\n{_code(conversion.recipe.rstrip())}"
    if report.error:
        yield f"**Weights.** The relative error of the quantized weights is {report.error.relative:.3f}."


def _text(text: str) -> str:
    """Escape Markdown and HTML."""
    return re.sub(r"[\\`*_\[\]<>&|~$]", r"\\\g<0>", printable(text))


def _code(text: str) -> str:
    """A code block. It is indented, so that no text can end it."""
    return "\n".join(f"    {printable(line)}".rstrip() for line in text.split("\n"))
