"""Runs mlx and mlx-lm on the CPU, offline. Arrays are passed in safetensors files."""

import os
from pathlib import Path
from unittest import mock

from tests.runtimes.workers import torchvision_stand_in
from tests.runtimes.workers.serving import serve


def start():
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    torchvision_stand_in.install()  # transformers imports torchvision when it loads a tokenizer
    import mlx.core as mx
    import mlx_lm
    from mlx_lm import utils
    from mlx_lm.convert import convert as convert_model

    mx.disable_compile()  # on the CPU it calls a C++ compiler for each function

    def dequantize(weights, module, output, **settings):
        stored = mx.load(weights)
        codes, *scales = (stored.get(f"{module}.{key}") for key in ("weight", "scales", "biases"))
        if settings["mode"] == "affine":  # otherwise the result is rounded to the dtype of the scales
            scales = [each.astype(mx.float32) for each in scales]
        mx.save_safetensors(output, {"matrix": mx.dequantize(codes, *scales, **settings, dtype=mx.float32)})

    def logits(folder, tokens, output):
        model, _ = utils.load_model(Path(folder))
        model.set_dtype(mx.float32)
        mx.save_safetensors(output, {"logits": model(mx.array(tokens)).astype(mx.float32)})

    def convert(source, output, **options):
        """`mlx_lm.convert -q` for a model that has no tokenizer."""
        with mock.patch.object(utils, "load_tokenizer"), mock.patch.object(utils, "create_model_card"):
            convert_model(source, output, quantize=True, **options)

    def chat(folder, messages, max_tokens):
        model, tokenizer = mlx_lm.load(folder)
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        steps = list(mlx_lm.stream_generate(model, tokenizer, prompt, max_tokens=max_tokens))
        return "".join(step.text for step in steps), steps[-1].finish_reason

    return {function.__name__: function for function in (dequantize, logits, convert, chat)}


if __name__ == "__main__":
    serve(start)
