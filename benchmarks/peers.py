"""An end-to-end conversion with another library, as its documentation shows: peers.py PEER SOURCE OUTPUT DEVICE"""

import sys


def bitsandbytes(source: str, output: str, device: str) -> None:
    import torch
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = AutoModelForCausalLM.from_pretrained(
        source, quantization_config=config, dtype=torch.bfloat16, device_map=device
    )
    model.save_pretrained(output)


def llmcompressor(source: str, output: str, device: str) -> None:
    from llmcompressor import model_free_ptq

    model_free_ptq(
        source, output, scheme="W4A16", ignore=["lm_head", "model.embed_tokens", r"re:.*\.gate$"], device=device
    )


if __name__ == "__main__":
    {"bitsandbytes": bitsandbytes, "llmcompressor": llmcompressor}[sys.argv[1]](*sys.argv[2:])
