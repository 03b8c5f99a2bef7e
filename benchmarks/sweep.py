"""Real models of several kinds, converted with default options, verified, loaded and compared with the original."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn

import qconvert
from benchmarks.table import print_table, verdict
from qconvert.checkpoint.source import locate
from qconvert.formatting import format_bytes
from qconvert.nn.modules import packed_of

SENTENCES = [
    "The river leaves the mountains in a narrow gorge and then wanders across the plain for two hundred miles.",
    "Farmers have grown wheat and barley on its banks since the earliest times, and the towns grew rich from trade.",
    "In spring the melting snow raises the water by several feet, and the fields are often flooded.",
    "A dam was built in the last century to hold back the worst of the floods and to supply the capital with power.",
    "She opened the letter, read it twice, and put it back in the drawer without saying a word to anyone.",
    "To sort a list in place, compare each pair of neighbours and swap them until no more swaps are needed.",
    "The committee will meet again on Thursday to decide whether the old library should be repaired or replaced.",
    "Add the flour a little at a time, stir until the dough is smooth, and leave it to rise for an hour.",
]
PHOTOGRAPHS = [
    *("astronaut.png", "camera.png", "chelsea.png", "clock_motion.png"),
    *("coffee.png", "coins.png", "motorcycle_left.png", "rocket.jpg"),
]
MAX_ERROR = 0.35
"""The largest acceptable relative output error. A model unrelated to the original scores about 1.4."""

Run = Callable[[Any, Path], Tensor]
"""Computes a model's outputs, one row per prediction, given the folder with its tokenizer or processor."""


def _tokens(folder: Path) -> list[Tensor]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return [tokenizer(sentence, return_tensors="pt").input_ids for sentence in SENTENCES]


def _logits(model: Any, folder: Path) -> Tensor:
    return torch.cat([model(tokens).logits[0] for tokens in _tokens(folder)])


def _seq2seq_logits(model: Any, folder: Path) -> Tensor:
    halves = (tokens.chunk(2, dim=1) for tokens in _tokens(folder))
    return torch.cat([model(prefix, labels=rest).logits[0] for prefix, rest in halves])


def _embeddings(model: Any, folder: Path) -> Tensor:
    return torch.cat([model(tokens).last_hidden_state.mean(dim=1) for tokens in _tokens(folder)])


def _photographs() -> Tensor:
    """scikit-image's sample images and their horizontal flips, as [16, 3, 224, 224] with values from 0 to 1."""
    if (package := importlib.util.find_spec("skimage")) is None:
        sys.exit("This suite takes its photographs from scikit-image: pip install --no-deps scikit-image")
    files = (Path(str(package.origin)).parent / "data" / name for name in PHOTOGRAPHS)
    pixels = numpy.stack([numpy.asarray(Image.open(file).convert("RGB").resize((224, 224))) for file in files])
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    return torch.cat([images, images.flip(-1)])


def _vit_logits(model: Any, _: Path) -> Tensor:
    logits: Tensor = model(2 * _photographs() - 1).logits
    return logits


def _resnet_logits(model: Any, _: Path) -> Tensor:
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    logits: Tensor = model((_photographs() - mean) / deviation)
    return logits


def _whisper_logits(model: Any, folder: Path) -> Tensor:
    """Teacher-force the decoder on the sentences, with five seconds of seeded noise as the audio."""
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    audio = 0.1 * torch.randn(80_000, generator=torch.Generator().manual_seed(0)).numpy()
    encoded = model.get_encoder()(extractor(audio, sampling_rate=16_000, return_tensors="pt").input_features)
    return torch.cat([model(encoder_outputs=encoded, decoder_input_ids=t).logits[0] for t in _tokens(folder)])


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x))


def _resnet18() -> nn.Module:
    """ResNet-18 with timm's parameter names. Importing timm would require torchvision."""
    model = nn.Sequential()
    stem = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64), "act1": nn.ReLU()}
    stages = {
        f"layer{number}": nn.Sequential(_Block(max(64, width // 2), width), _Block(width, width))
        for number, width in enumerate((64, 128, 256, 512), 1)
    }
    head = {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(512, 1000)}
    for name, module in {**stem, "maxpool": nn.MaxPool2d(3, 2, 1), **stages, **head}.items():
        model.add_module(name, module)
    return model


MODELS: dict[str, Run] = {
    "openai-community/gpt2": _logits,
    "google/flan-t5-small": _seq2seq_logits,
    "google-bert/bert-base-uncased": _logits,
    "sentence-transformers/all-MiniLM-L6-v2": _embeddings,
    "google/vit-base-patch16-224": _vit_logits,
    "openai/whisper-tiny": _whisper_logits,
    "timm/resnet18.a1_in1k": _resnet_logits,
}


def _load_both(name: str, folder: Path, output: Path) -> tuple[nn.Module, nn.Module]:
    if name.startswith("timm/"):
        (original := _resnet18()).load_state_dict(load_file(folder / "model.safetensors"))
        return original.eval(), qconvert.load_into(_resnet18(), output).eval()
    quantized = qconvert.from_pretrained(output, dtype=torch.float32)
    return type(quantized).from_pretrained(folder, dtype=torch.float32), quantized


def measure(name: str, scratch: Path) -> tuple[list[str], bool]:
    """A table row, and whether the model passed `verify` and stayed within MAX_ERROR."""
    folder, run = locate(name), MODELS[name]
    report = qconvert.quantize(name, scratch / name)
    verified = qconvert.verify(report.path, name).ok
    original, quantized = _load_both(name, folder, report.path)
    with torch.no_grad():
        before, after = run(original, folder), run(quantized, report.path)
    agreement = (
        "" if run is _embeddings else f"{(before.argmax(1) == after.argmax(1)).float().mean():.0%} of {len(before)}"
    )
    if run is not _embeddings:  # a shift of all logits changes nothing, and would hide the error
        before, after = (logits - logits.mean(dim=1, keepdim=True) for logits in (before, after))
    error = float((after - before).norm() / before.norm())
    met = verified and any(map(packed_of, quantized.modules())) and error < MAX_ERROR
    sizes = f"{format_bytes(report.source_bytes)} -> {format_bytes(report.stored_bytes)}"
    assert report.error
    return [
        name,
        sizes,
        f"{report.quantized_share:.0%}",
        f"{report.error.relative:.3f}",
        f"{error:.3f}",
        agreement,
    ], met


def run(scratch: Path) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    missed = []

    def rows() -> Iterator[list[str]]:
        for name in MODELS:
            row, met = measure(name, scratch)
            missed.extend([] if met else [name])
            yield [*row, verdict(met)]

    headings = [
        "Model",
        "Size",
        "Quantized",
        "Weight error",
        "Output error",
        "Top-1 agreement",
        "Verified and accurate",
    ]
    print_table("Real models, with the default options", headings, rows())
    if missed:
        sys.exit(f"Failed verification or exceeded the error limit: {', '.join(missed)}")
