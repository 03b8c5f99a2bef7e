"""`--samples`: images, audio or texts, which the model's own processor turns into inputs. Does not import torch."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from qconvert.calibration.dataset import TextDataset, spread
from qconvert.calibration.streaming import refuse_lfs_pointer, visible_files
from qconvert.checkpoint.source import PathLike, local_path
from qconvert.errors import QConvertError, require_extra, transformers_errors
from qconvert.formatting import plural

if TYPE_CHECKING:
    from torch import Tensor

Kind = Literal["image", "audio", "text"]

_SUFFIXES: dict[Kind, tuple[str, ...]] = {
    "image": (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"),
    "audio": (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff"),
}
_PACKAGES = {"image": ["PIL"], "audio": ["soundfile", "soxr"]}
_MAX_SECONDS = 30
_MAX_TOKENS = 512
_IMAGE_PROMPT = "Describe this image."


@dataclass(frozen=True)
class Samples:
    kind: Kind
    description: str
    """A sentence that says how the data is read."""
    data: list[Path] | TextDataset

    @classmethod
    def read(cls, path: PathLike, column: str | None = None) -> Samples:
        """Open an image or audio file, a folder of either with its subfolders, or anything that `TextDataset` reads."""
        root = local_path(path)
        files = visible_files(root) if path and root.is_dir() else [root] if root.is_file() else []
        by_kind = {kind: [f for f in files if f.suffix.lower() in suffixes] for kind, suffixes in _SUFFIXES.items()}
        if all(by_kind.values()):
            raise QConvertError(f"{root} holds both images and audio. Give a folder with only what the model takes.")
        for kind, found in by_kind.items():
            if found:
                if column is not None:
                    raise QConvertError(f"{root} holds {kind} files, so it has no column '{column}'.")
                require_extra("samples", f"Reading {kind} files", _PACKAGES[kind])
                return cls(kind, f"Found {plural(len(found), f'{kind} file')} in {root}.", found)
        dataset = TextDataset.read(path, column)
        return cls("text", dataset.description, dataset)

    def batches(self, model_folder: Path, limit: int, trust_remote_code: bool = False) -> list[dict[str, Tensor]]:
        """The model's keyword arguments for up to `limit` evenly spaced samples, each as a batch of one."""
        require_extra("transformers", "--samples")
        import transformers

        loader = transformers.AutoTokenizer if self.kind == "text" else transformers.AutoProcessor
        with transformers_errors(f"transformers cannot open a processor for {self.kind} samples in {model_folder}"):
            processor = loader.from_pretrained(model_folder, trust_remote_code=trust_remote_code)
        if isinstance(self.data, TextDataset):
            length, texts = min(_MAX_TOKENS, processor.model_max_length), self.data.texts(limit)
            with transformers_errors("The tokenizer failed"):
                return [
                    dict(processor(text, truncation=True, max_length=length, return_tensors="pt")) for text in texts
                ]
        prepare = _image_inputs if self.kind == "image" else _audio_inputs
        batches = []
        for file in spread(self.data, limit):
            refuse_lfs_pointer(file)
            with transformers_errors(f"{file} cannot be used as a sample"):
                batches.append(dict(prepare(processor, file)))
        return batches


def _image_inputs(processor: Any, file: Path) -> Any:
    from transformers.image_processing_utils import BaseImageProcessor
    from transformers.image_utils import load_image

    if not isinstance(getattr(processor, "image_processor", processor), BaseImageProcessor):
        raise QConvertError("the model does not take images.")
    image = load_image(str(file.absolute()))  # upright, and in RGB
    if not hasattr(processor, "tokenizer"):
        return processor(images=image, return_tensors="pt")
    if processor.chat_template:  # it tokenizes too, so that the template's BOS token is not added a second time
        turn = {"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": _IMAGE_PROMPT}]}
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return processor.apply_chat_template([turn], **options)
    # Some processors insert the image's placeholder themselves. The others expect it in the text.
    placeholder = str(getattr(processor, "image_token", None) or "")
    with suppress(ValueError):
        inputs = processor(images=image, text=_IMAGE_PROMPT, return_tensors="pt")
        if not placeholder or processor.tokenizer.convert_tokens_to_ids(placeholder) in inputs["input_ids"]:
            return inputs
    return processor(images=image, text=placeholder + _IMAGE_PROMPT, return_tensors="pt")


def _audio_inputs(processor: Any, file: Path) -> Any:
    import soundfile
    import soxr

    extractor = getattr(processor, "feature_extractor", processor)
    if not (rate := getattr(extractor, "sampling_rate", None)):
        raise QConvertError("the model does not take audio.")
    with soundfile.SoundFile(file) as audio:
        frames = audio.read(_MAX_SECONDS * audio.samplerate, dtype="float32", always_2d=True)  # [time, channels]
    if not len(frames):
        raise QConvertError("it is empty.")
    return extractor(
        soxr.resample(frames.mean(axis=1), audio.samplerate, rate), sampling_rate=rate, return_tensors="pt"
    )
