"""Calibrating on `--samples`: images, audio and short texts."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import qconvert
from qconvert.calibration.samples import Samples
from tests.support import output_models
from tests.support.optional import require
from tests.support.text_models import source, text

transformers, soundfile = require("transformers"), require("soundfile")
Image = require("PIL.Image")

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}


def vit():
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, patch_size=4, **SIZES))
    model.save_pretrained("vit")
    Path("vit/preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor", "size": 32}')
    return Path("vit")


def whisper():
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 128}
    config = transformers.WhisperConfig(
        vocab_size=128, d_model=64, max_source_positions=50, max_target_positions=24, begin_suppress_tokens=None,
        pad_token_id=0, bos_token_id=1, decoder_start_token_id=1, eos_token_id=2,
        **{f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sides.items()},
    )  # fmt: skip
    _, folder = source(num_hidden_layers=1)  # for its tokenizer
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config.suppress_tokens, model.generation_config._from_model_config = [2], False
    for file in folder.glob("*.safetensors*"):
        file.unlink()
    model.save_pretrained(folder)
    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)
    return folder


def pictures(count=4):
    pixels = np.random.default_rng(0).integers(256, size=(count, 6, 8, 3), dtype=np.uint8)
    for index, mode in zip(range(count), ["RGB", "RGBA", "L", "P"], strict=False):
        Path(f"pictures/class{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[index]).convert(mode).save(f"pictures/class{index % 2}/{index}.PNG")
    Path("pictures/._0.png").write_bytes(b"what macOS leaves on a USB stick")
    Path("pictures/labels.csv").write_text("file,label\n")
    return "pictures"


def tone(file, rate, channels=1, hertz=440):
    Path(file).parent.mkdir(exist_ok=True)
    wave = 0.5 * np.sin(2 * np.pi * hertz * np.arange(rate) / rate)
    soundfile.write(file, np.repeat(wave[:, None], channels, axis=1), rate)
    return file


def calibrated(report):
    manifest = json.loads((report.path / "qconvert.json").read_text())
    assert not [name for name, entry in manifest["tensors"].items() if "fallback" in entry]
    return {tensor.name for tensor in report.quantized if tensor.output_error}


def test_a_vision_model_is_calibrated_on_a_folder_of_images():
    report = qconvert.quantize(vit(), "out", method="gptq", samples=pictures(), calibration_windows=3)
    assert len(calibrated(report)) == 6
    assert {"Calibrated on 3 image samples.", "Found 4 image files in pictures."} <= set(report.notes)


def test_a_speech_models_decoder_is_calibrated_on_its_own_transcripts():
    tone("sounds/a.wav", 44_100, channels=2), tone("sounds/b.flac", 8000, hertz=900)
    report = qconvert.quantize(whisper(), "out", method="gptq", samples="sounds", calibration_length=20)
    assert {"model.encoder.layers.0.fc1.weight", "model.decoder.layers.0.fc2.weight"} <= calibrated(report)


def test_a_ctc_model_is_calibrated_on_audio():
    convolutions = {"conv_dim": (64, 64), "conv_stride": (20, 10), "conv_kernel": (20, 10)}
    config = transformers.Wav2Vec2Config(vocab_size=8, num_conv_pos_embeddings=4, **convolutions, **SIZES)
    transformers.Wav2Vec2ForCTC(config).save_pretrained("source")
    Path("vocab.json").write_text('{"<pad>": 0, "<unk>": 1, "|": 2}')
    parts = transformers.Wav2Vec2FeatureExtractor(), transformers.Wav2Vec2CTCTokenizer("vocab.json")
    transformers.Wav2Vec2Processor(*parts).save_pretrained("source")
    report = qconvert.quantize("source", "out", method="gptq", samples=tone("a.wav", 16_000))
    assert "wav2vec2.encoder.layers.0.attention.q_proj.weight" in calibrated(report)


@pytest.mark.parametrize("has_template", [True, False])
def test_a_vision_language_model_is_calibrated_on_images_with_a_prompt(has_template):
    folder = output_models.vision_language()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_bos_token = True
    tokenizer.save_pretrained(folder)
    if not has_template:
        (folder / "chat_template.jinja").unlink()
    [batch] = Samples.read(images := output_models.image_folder()).batches(folder, 1)
    assert tokenizer.convert_ids_to_tokens(batch["input_ids"][0])[:5] == ["<s>", *["<image>"] * 4]
    assert len(calibrated(qconvert.quantize(folder, "out", method="gptq", samples=images))) == 14


def test_an_embedding_model_is_calibrated_on_separate_texts():
    _, folder = source(auto="AutoModel", num_hidden_layers=1)
    Path("texts.txt").write_text("\n".join(text(20) for _ in range(5)))
    report = qconvert.quantize(folder, "out", method="gptq", samples="texts.txt")
    assert len(calibrated(report)) == 7 and "Calibrated on 5 text samples." in report.notes


def test_audio_is_mixed_down_and_resampled():
    folder = whisper()
    clean, studio = (
        Samples.read(file).batches(folder, 1)[0]["input_features"]
        for file in (tone("a.wav", 16_000), tone("b.flac", 48_000, channels=2))
    )
    assert torch.allclose(clean[..., 2:-2], studio[..., 2:-2], atol=0.02)


def test_a_photo_is_turned_upright():
    folder, upright = vit(), Image.open(f"{pictures(1)}/class0/0.PNG")
    (exif := Image.Exif())[0x0112] = 6  # the orientation: turn clockwise to view
    upright.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    expected, found = (Samples.read(path).batches(folder, 1)[0]["pixel_values"] for path in ("pictures", "turned.png"))
    assert torch.equal(found, expected)


def test_unusable_samples_are_refused_and_nothing_is_written():
    vision, speech = vit(), whisper()
    Path("broken.jpg").write_bytes(b"not a picture")
    tone("mixed/a.wav", 8000), Path("mixed/a.png").touch()
    for folder, options, message in [
        (vision, {}, "Give images or audio with --samples"),
        (vision, {"samples": "broken.jpg"}, "broken.jpg cannot be used as a sample"),
        (vision, {"samples": "mixed/a.wav"}, "does not take audio"),
        (speech, {"samples": pictures()}, "does not take images"),
        (speech, {"samples": "text.txt"}, "takes input_features, which text samples do not give"),
        (speech, {"samples": "mixed"}, "both images and audio"),
        (vision, {"samples": "pictures", "calibration": "text.txt"}, "not both"),
        (vision, {"samples": "missing"}, "does not exist"),
    ]:
        with pytest.raises(qconvert.QConvertError, match=message):
            qconvert.quantize(folder, "out", method="gptq", **options)
    assert not list(Path().glob("*out*"))
