"""Has other tools quantize small models, in a process of their own: python make_third_party.py CASES.json

Each case leaves, in a folder of its name: `original`, the tool's `checkpoint`, and `decoded.safetensors`, which holds
the quantized weights as the tool itself decodes them. A case that fails leaves `failure.txt`.
"""

import json
import os
import sys
import traceback
import types
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from tests.support.peers import autoawq, kitchen_layout
from tests.support.subprocesses import tiny_model


def inner_linears(model):
    return {name: module for name, module in model.named_modules() if type(module) is torch.nn.Linear and "." in name}


def original(place, family="llama", dtype=torch.float32, **sizes):
    if family == "unet":
        import diffusers

        torch.manual_seed(0)
        blocks = {"down_block_types": ["ResnetDownsampleBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
        model = diffusers.UNet2DModel(8, block_out_channels=(32, 64), layers_per_block=1, **blocks)
    else:
        model = tiny_model(family, dtype, **sizes)
    model.save_pretrained(place / "original")
    return model


def save_by_hand(place, model, tensors, config):
    """For tools that pack single layers: the model with `tensors` in the place of those layers' weights."""
    modules = {name.rpartition(".")[0] for name in tensors}
    rest = {name: t for name, t in model.state_dict().items() if name.removesuffix(".weight") not in modules}
    model.config.quantization_config = config
    model.config.save_pretrained(place / "checkpoint")
    tensors = {name: tensor.contiguous() for name, tensor in (rest | tensors).items()}
    save_file(tensors, place / "checkpoint" / "model.safetensors")


def bnb(place, family="llama", **options):
    import bitsandbytes.functional as functional

    original(place, family, torch.bfloat16)
    config = transformers.BitsAndBytesConfig(**options)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        place / "original", quantization_config=config, device_map="cpu"
    )
    model.save_pretrained(place / "checkpoint")
    for name, weight in model.named_parameters():
        if weight.dtype == torch.int8:
            yield name, functional.int8_vectorwise_dequant(weight.data, weight.SCB)
        elif weight.dtype == torch.uint8:
            weight.quant_state.dtype = torch.float32
            matrix = functional.dequantize_4bit(weight.data, weight.quant_state)
            yield name, matrix.T if family == "gpt2" else matrix


def bnb_layers(place, shapes, **options):
    import bitsandbytes.functional as functional

    weights, tensors = {f"layers.{i}.weight": torch.randn(shape) for i, shape in enumerate(shapes)}, {}
    for name, weight in weights.items():
        tensors[name], state = functional.quantize_4bit(weight, **options)
        tensors |= {f"{name}.{key}": part.clone() for key, part in state.as_dict(packed=True).items()}
        state.shape = (1, weight.numel())  # its AVX-512 kernel, unlike its others, misreads blocks that cross rows
        yield name, functional.dequantize_4bit(tensors[name], state).view(weight.shape)
    save_lone(place, weights, tensors)


def save_lone(place, weights, tensors, metadata=None):
    for name, held in (("original", weights), ("checkpoint", tensors)):
        (place / name).mkdir()
        save_file(held, place / name / "model.safetensors", metadata if name == "checkpoint" else None)


def compressed_tensors(place, groups):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = original(place, dtype=torch.bfloat16)
    schemes = {
        f"group_{index}": quantization.preset_name_to_scheme(scheme, [target])
        if isinstance(scheme, str)
        else quantization.QuantizationScheme(targets=[target], weights=scheme)
        for index, (target, scheme) in enumerate(groups.items())
    }
    config = quantization.QuantizationConfig(config_groups=schemes, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in inner_linears(model).values():
        arguments, weight, outer = layer.quantization_scheme.weights, layer.weight.data, None
        down, across = (*layer.weight_scale.shape, 1)[:2]
        blocks = weight.view(down, len(weight) // down, across, -1)
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data = outer = generate_gparam(weight.min(), weight.max())
        found = calculate_qparams(blocks.amin(dim=(1, 3)), blocks.amax(dim=(1, 3)), arguments, global_scale=outer)
        for parameter, value in zip((layer.weight_scale, layer.weight_zero_point), found, strict=True):
            parameter.data.copy_(value.view(parameter.shape))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(place / "checkpoint")
    compressor.update_config(place / "checkpoint")
    compressor.decompress_model(model)
    return ((f"{name}.weight", layer.weight) for name, layer in inner_linears(model).items())


def awq(place, version, fold=False):
    model = original(place, dtype=torch.float16)
    if fold:  # as AWQ does, with scales that it would find from activations
        for block in model.model.layers:
            attention, mlp = block.self_attn, block.mlp
            for feeder, readers in [
                (block.input_layernorm, [attention.q_proj, attention.k_proj, attention.v_proj]),
                (block.post_attention_layernorm, [mlp.gate_proj, mlp.up_proj]),
                (mlp.up_proj, [mlp.down_proj]),
            ]:
                scales = (0.5 * torch.randn(len(feeder.weight))).exp().half()
                feeder.weight.data /= scales.view(-1, *[1] * (feeder.weight.dim() - 1))
                for reader in readers:
                    reader.weight.data *= scales
    tensors, gemm = {}, autoawq("modules.linear.gemm")
    for name, layer in inner_linears(model).items():
        groups = layer.weight.data.float().view(len(layer.weight), -1, 128)
        low, high = groups.aminmax(dim=2)
        scales = ((high - low) / 15).half().float()
        zeros = (-low / scales).round().clamp(0, 15)
        codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 15)
        layer.weight.data = ((codes - zeros[..., None]) * scales[..., None]).flatten(1)
        packed = gemm.WQLinear_GEMM.from_linear(layer, 4, 128, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
        yield f"{name}.weight", gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 128).T
        if version == "gemv_fast":
            kind = autoawq("modules.linear.gemv_fast").WQLinear_GEMVFast
            packed = kind.from_linear(layer, 4, 128, scales=scales, zeros=zeros)
        tensors |= packed.state_dict(prefix=f"{name}.")
    config = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": version}
    save_by_hand(place, model, tensors, config)


def gptq(place, v1_zeros=True, **options):
    from gptqmodel import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format
    from optimum.gptq import GPTQQuantizer

    model, tokens = original(place, dtype=torch.float16, num_hidden_layers=1), torch.randint(320, (4, 1, 256))
    samples = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in tokens]
    quantizer = GPTQQuantizer(dataset=samples, backend="torch", act_group_aware=False, **options)
    quantizer.quantize_model(model)
    for name, layer in model.named_modules():
        if hasattr(layer, "qweight"):
            yield f"{name}.weight", layer.dequantize_weight().T
    if v1_zeros:
        convert_gptq_v2_to_v1_format(model, QuantizeConfig(bits=quantizer.bits), quantizer.quant_linear)
    kind = "gptq" if v1_zeros else "gptq_v2"
    model.config.quantization_config = quantizer.to_dict() | {
        "dataset": None,
        "format": kind,
        "checkpoint_format": kind,
    }
    model.save_pretrained(place / "checkpoint")


def quanto(place, weights, family="llama"):
    import optimum.quanto as tool
    from optimum.quanto.library.extensions import cpp

    def unpack(packed, bits):
        """Its own torch code, which is the operator's kernel for any other device, in place of a C++ build."""
        return torch.ops.quanto.unpack.default._op_dk(torch.DispatchKey.CompositeExplicitAutograd, packed, bits)

    cpp.ext = types.SimpleNamespace(lib=types.SimpleNamespace(unpack=unpack))
    sizes = {"intermediate_size": 288} if family == "llama" else {}  # which takes groups of 96
    model = original(place, family, **sizes)
    if family == "llama":
        tool.QuantizedModelForCausalLM.quantize(model, weights, exclude="lm_head").save_pretrained(place / "checkpoint")
    else:
        tool.quantize(model, weights)
        tool.freeze(model)
        model.save_pretrained(place / "checkpoint")
    return (
        (name, weight.dequantize()) for name, weight in model.named_parameters() if isinstance(weight, tool.QTensor)
    )


def sdnq(place, family="llama", dtype="float32", **options):
    import sdnq as tool

    model = original(place, family, getattr(torch, dtype))
    model = tool.sdnq_post_load_quant(model, minimum_allowed_numel=1024, **options)
    tool.save_sdnq_model(model, place / "checkpoint")
    for name, layer in list(model.named_modules()):
        if hasattr(layer, "sdnq_dequantizer"):
            yield f"{name}.weight", layer.dequantize().weight


def loaded_by_transformers(place, ending):
    """Without a GPU, transformers decodes these formats as it loads them."""
    model = transformers.AutoModelForCausalLM.from_pretrained(place / "checkpoint", dtype=torch.float32)
    return ((name, weight) for name, weight in model.named_parameters() if name.endswith(ending))


def fp8(place, **options):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    model, config = original(place, num_key_value_heads=4), transformers.FineGrainedFP8Config(**options)
    weights = {f"{name}.weight": layer.weight.data for name, layer in inner_linears(model).items()}
    tensors = Fp8Quantize(types.SimpleNamespace(quantization_config=config)).convert(weights)
    save_by_hand(place, model, tensors, config.to_dict())
    return loaded_by_transformers(place, "_proj.weight")


def gpt_oss(place):
    """Its quantizer needs a GPU, so the codes are random, and the original is what transformers makes of them."""
    model, tensors = tiny_model("gpt_oss", num_local_experts=4, intermediate_size=96), {}
    for name, weight in model.state_dict().items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            blocks = (len(weight), weight.shape[2], weight.shape[1] // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(118, 124, blocks, dtype=torch.uint8)
        else:
            tensors[name] = weight
    model.config.architectures = [type(model).__name__]
    model.config.quantization_config = {"quant_method": "mxfp4", "dequantize": True}
    model.config.save_pretrained(place / "checkpoint")
    save_file(tensors, place / "checkpoint" / "model.safetensors")
    decoded = dict(loaded_by_transformers(place, ("experts.gate_up_proj", "experts.down_proj")))
    model.load_state_dict(decoded, strict=False)
    del model.config.quantization_config
    model.save_pretrained(place / "original")
    return decoded.items()


def comfyui(place, kind, marked_by="tensor", **options):
    layout, prefix = kitchen_layout(kind), "model.diffusion_model."
    weights = {f"{prefix}blocks.0.qkv.weight": torch.randn(416, 192), f"{prefix}blocks.0.qkv.bias": torch.randn(416)}
    name, marker = next(iter(weights)), {"format": kind} | {k: v for k, v in options.items() if "convrot" in k}
    if kind.startswith("float8"):
        options["dtype"] = getattr(torch, kind)
    data, parameters = layout.quantize(weights[name], **options)
    yield name, layout.dequantize(data, parameters)
    tensors = weights | {name + key: part for key, part in layout.state_dict_tensors(data, parameters).items()}
    stem, metadata = name.removesuffix("weight"), None
    if marked_by == "tensor":
        tensors[f"{stem}comfy_quant"] = torch.tensor(list(json.dumps(marker).encode()), dtype=torch.uint8)
    elif marked_by == "header":
        metadata = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": {"blocks.0.qkv": marker}})}
    else:
        tensors[f"{stem}scale_weight"] = tensors.pop(f"{name}_scale")
        tensors[f"{prefix}scaled_fp8"] = torch.zeros(0, dtype=data.dtype)
    save_lone(place, weights, tensors, metadata)


if __name__ == "__main__":
    sys.modules["qconvert"] = None  # any import of it fails
    os.environ["GPTQMODEL_DISABLE_PACK_EXT"] = "1"  # a C++ build
    for folder, (maker, options) in json.loads(Path(sys.argv[1]).read_text()).items():
        (place := Path(folder)).mkdir()
        try:
            torch.manual_seed(0)
            with torch.no_grad():
                decoded = {name: t.detach().contiguous().clone() for name, t in globals()[maker](place, **options)}
            save_file(decoded, place / "decoded.safetensors")
        except Exception:
            (place / "failure.txt").write_text(traceback.format_exc())
