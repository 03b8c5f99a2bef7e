"""Measures one case of `vllm_end_to_end`, which starts this module in a process of its own."""

import json
import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

# Without these, vLLM probes an outside address to find its own, reports usage, and listens on every interface.
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
# The engine stays in this process, so that its layers can be read. The other two would compile kernels for minutes.
os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0"}

import torch
import transformers
from safetensors import safe_open
from torch import Tensor

import qconvert
from benchmarks.vllm_cases import FLOAT, SCHEMES, Case
from benchmarks.vllm_damage import DAMAGE
from qconvert.commands.dequantize import dequantize
from tests.support.families import save_family

SEQUENCES, LENGTH = 8, 128
"""Of the prompts, and also of the calibration data."""
_DOCS = Path(__file__).parents[1] / "docs"
# With transformers 5.17, vLLM 0.25 cannot read the config of a Gemma 4 whose layers differ in their heads.
_OVERRIDES: dict[str, dict[str, int]] = {
    name: {"global_head_dim": 64, "num_global_key_value_heads": 2} for name in ("gemma4", "gemma4_moe")
}
# It also wants a key norm in the layers that reuse another layer's keys, which transformers does not save.
_OVERRIDES["gemma4"]["num_kv_shared_layers"] = 0


def measure(case: Case, scratch: Path, model: Path | None) -> dict[str, Any]:
    source = model or save_family(case.family, scratch / "source", **_OVERRIDES.get(case.family, {}))
    device = "cuda" if model else "cpu"  # tiny models are done before a kernel would be compiled
    prompts, calibration = _tokens(model)
    folder = source
    original = decoded = transformers_log_probabilities(source, prompts, device)
    if case.scheme != FLOAT:
        options = dict(SCHEMES[case.scheme])
        options |= {"calibration": [{"input_ids": calibration}]} if case.variant else {}
        options |= {"kv_cache": "fp8"} if case.variant == "kv" else {}
        folder = qconvert.quantize(source, scratch / "quantized", runtime="vllm", device=device, **options).path
        floats = dequantize(folder, scratch / "decoded", dtype="float32", device=device).path
        decoded = transformers_log_probabilities(floats, prompts, device)
    if case.damage:
        DAMAGE[case.damage](folder, source)

    llm = start_vllm(folder)
    served = vllm_log_probabilities(llm, prompts)
    if case.variant == "kv":
        _check_kv_scales(llm, folder)
    return {
        "from_decoded": (served - decoded).abs().mean().item(),
        "from_original": (served - original).abs().mean().item(),
        "vllm": sys.modules["vllm"].__version__,
        "gpu": torch.cuda.get_device_name(),
    }


def _tokens(model: Path | None) -> Tensor:
    """The prompts and the calibration data, [2, SEQUENCES, LENGTH]."""
    shape = torch.Size((2, SEQUENCES, LENGTH))
    if model is None:
        return torch.randint(3, 300, shape, generator=torch.Generator().manual_seed(0))
    text = "\n".join(page.read_text() for page in sorted(_DOCS.glob("guides/*.md")))
    ids = transformers.AutoTokenizer.from_pretrained(model)(text)["input_ids"]
    return torch.tensor(ids[: shape.numel()]).view(shape)


def transformers_log_probabilities(folder: Path, prompts: Tensor, device: str) -> Tensor:
    """Of each token but the first, [sequences, tokens - 1], computed in float32."""
    model_class = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model = model_class.from_pretrained(folder, dtype=torch.float32).to(device).eval()
    with torch.no_grad():
        logits: Tensor = model(input_ids=prompts.to(device), use_cache=False).logits.cpu()
    return logits[:, :-1].log_softmax(-1).gather(-1, prompts[:, 1:, None])[..., 0]


def start_vllm(folder: Path) -> Any:
    import vllm

    torch.cuda.empty_cache()
    # vLLM adopts an existing process group. Its own would open a TCP store on every interface.
    store = torch.distributed.HashStore()  # type: ignore[attr-defined]
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    return vllm.LLM(
        str(folder),
        skip_tokenizer_init=True,
        language_model_only=True,
        enforce_eager=True,
        enable_prefix_caching=False,
        max_model_len=2 * LENGTH,
        max_num_seqs=SEQUENCES,
        max_num_batched_tokens=SEQUENCES * LENGTH,
        kv_cache_memory_bytes=2**29,
        gpu_memory_utilization=0.01,  # only the share that must be free at the start, as the cache's size is given
        additional_config={} if find_spec("flashinfer") else {"gdn_prefill_backend": "triton"},
        use_tqdm_on_load=False,
    )


def vllm_log_probabilities(llm: Any, prompts: Tensor) -> Tensor:
    import vllm

    sampling = vllm.SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0, detokenize=False)
    outputs = llm.generate([{"prompt_token_ids": ids} for ids in prompts.tolist()], sampling, use_tqdm=False)
    pairs = (zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True) for output in outputs)
    return torch.tensor([[candidates[token].logprob for token, candidates in sequence] for sequence in pairs])


def _check_kv_scales(llm: Any, folder: Path) -> None:
    """FP8 has a wide range, so log-probabilities alone would not show that vLLM used its default scale of 1."""
    stored: dict[tuple[int, str], float] = {}
    loaded: dict[tuple[int, str], float] = {}
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            for name in filter(re.compile(r"\.[kv]_scale$").search, tensors.keys()):
                stored[_layer_number(name), name.rpartition(".")[2]] = tensors.get_tensor(name).item()
    for name, layer in llm.llm_engine.vllm_config.compilation_config.static_forward_context.items():
        if hasattr(layer, "_k_scale"):
            if not layer.kv_cache_dtype.startswith("fp8"):
                raise ValueError(f"The KV cache of {name} has the dtype {layer.kv_cache_dtype}, not FP8.")
            loaded |= {(_layer_number(name), key): getattr(layer, f"_{key}").item() for key in ("k_scale", "v_scale")}
    print(f"KV scales in vLLM: {loaded}")
    if not stored or loaded != stored:
        raise ValueError(f"vLLM has the KV scales {loaded}, but the files have {stored}.")


def _layer_number(name: str) -> int:
    return int(re.findall(r"\.(\d+)\.", name)[0])


def main() -> None:
    fields, scratch, model = json.loads(sys.argv[1])
    result = measure(Case(*fields), Path(scratch), model and Path(model))
    (Path(scratch) / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
