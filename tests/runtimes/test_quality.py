"""`verify` on a real model of each kind: a good conversion passes its output check, and a ruined one fails it."""

import argparse
import inspect
import json
import pydoc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

import qconvert
from tests.runtimes.programs import run

pytestmark = pytest.mark.hub

SENTENCES = ["The weather will be cold and wet tomorrow.", "Please put the red book on the kitchen table."]


def paragraphs():
    """The first paragraph of some docstrings in Python's standard library."""
    documented = (getattr(module, name) for module in (argparse, json, pydoc) for name in module.__all__)
    texts = {(inspect.getdoc(item) or "").partition("\n\n")[0] for item in documented}
    Path("text.txt").write_text("\n\n".join(sorted(filter(None, texts))))
    return "text.txt"


def drawings():
    """A chequered flag, a target and a striped screen."""
    Path("images").mkdir()
    y, x = np.mgrid[:224, :224]
    for name, mask in {"squares": (x // 28 + y // 28) % 2, "stripes": x // 8 % 2}.items():
        Image.fromarray((mask * 255).astype(np.uint8)).save(f"images/{name}.png")
    target = Image.new("RGB", (224, 224), "green")
    for radius in range(100, 0, -20):
        ImageDraw.Draw(target).circle((112, 112), radius, "red" if radius % 40 else "white")
    target.save("images/target.jpg")
    return "images"


def speech():
    Path("speech").mkdir()
    for number, sentence in enumerate(SENTENCES):
        run("espeak-ng", "-v", "en-us", "-s", "140", "-w", f"speech/{number}.wav", sentence)
    return "speech"


CASES = {
    "HuggingFaceTB/SmolLM2-135M": ("language", lambda: {"text": paragraphs(), "max_kl": 0.02}),
    "sentence-transformers/all-MiniLM-L6-v2": ("embedding", lambda: {"text": paragraphs(), "min_similarity": 0.999}),
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("reranker", lambda: {"text": paragraphs(), "min_agreement": 0.9}),
    "google/vit-base-patch16-224": ("classifier", lambda: {"samples": drawings(), "max_kl": 0.01}),
    "openai/whisper-tiny": ("transcription", lambda: {"samples": speech(), "min_agreement": 0.7}),
    "facebook/wav2vec2-base-960h": ("transcription", lambda: {"samples": speech(), "min_agreement": 0.7}),
}


@pytest.mark.parametrize("model", CASES)
def test_a_good_conversion_passes_and_a_ruined_one_fails(model):
    kind, inputs = CASES[model][0], CASES[model][1]()
    good, ruined = (qconvert.quantize(model, scheme=s, method="rtn").path for s in ("int8", "int2:tensor"))
    report = qconvert.verify(good, model, **inputs)
    assert report.problems == [] and report.outputs.kind == kind
    if kind == "transcription":
        assert any("cold and wet" in example.original.lower() for example in report.outputs.examples)

    without_limits = {key: value for key, value in inputs.items() if key in ("text", "samples")}
    problems = qconvert.verify(ruined, model, **without_limits).problems
    assert {"kl", "outputs"} & {problem.kind for problem in problems}
