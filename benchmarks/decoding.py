"""Generation speed of an 8B-shaped model at batch size 1, compared with bf16 and bitsandbytes NF4.

Each model runs in its own process. They load and compile concurrently, and are then timed one at a time.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import qconvert
from benchmarks.table import print_table, verdict

PROMPT, NEW, LAYERS = 128, 64, 32
MODES = "eager", "CUDA graph", "compiled", "generate()"
MODELS = "bf16", "bitsandbytes NF4", "qconvert"
TARGETS = [*((mode, "bitsandbytes NF4", 1.3) for mode in MODES[:3]), ("compiled", "bf16", 1.5)]
READY = "ready"


def _load(name: str, folder: Path) -> Any:
    import torch
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    options: dict[str, Any] = {"dtype": torch.bfloat16, "device_map": "cuda"}
    if name == "qconvert":
        return qconvert.from_pretrained(folder / "converted", **options)
    if name != "bf16":  # without double quantization, which is faster
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
        )
    return AutoModelForCausalLM.from_pretrained(folder / "source", **options)


def _worker(name: str, folder: Path) -> None:
    """Load one model and prepare every mode, then time the mode named by each line of stdin."""
    import torch
    from transformers import StaticCache

    torch.set_grad_enabled(False)
    model = _load(name, folder)
    memory = {"loaded": torch.cuda.memory_allocated(), "loading": torch.cuda.max_memory_allocated()}
    torch.cuda.reset_peak_memory_stats()
    cache = StaticCache(model.config, max_cache_len=PROMPT + NEW)
    prompt = torch.arange(PROMPT, device="cuda")[None]
    token = torch.zeros_like(prompt[:, :1])

    def next_token(ids: Any) -> Any:
        return model(ids, past_key_values=cache, logits_to_keep=1).logits.argmax(dim=2)

    def tokens_per_second(step: Callable[[], object]) -> float:
        cache.reset()
        token.copy_(next_token(prompt))
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(NEW):
            step()
        torch.cuda.synchronize()
        return NEW / (time.perf_counter() - start)

    def eager() -> None:
        token.copy_(next_token(token))

    def generate() -> float:
        """The call in docs/guides/loading.md. Its time includes the prompt's."""
        inputs, start = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}, time.perf_counter()
        output = qconvert.generate(model, **inputs, max_new_tokens=256)
        return (len(output[0].tolist()) - PROMPT) / (time.perf_counter() - start)

    tokens_per_second(eager)
    memory["running"] = torch.cuda.max_memory_allocated()
    compiled, graph = torch.compile(next_token, mode="reduce-overhead", fullgraph=True), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        eager()
    steps = eager, graph.replay, lambda: token.copy_(compiled(token))
    timers: list[Callable[[], float]] = [*(partial(tokens_per_second, step) for step in steps), generate]
    modes = dict(zip(MODES, timers, strict=True))
    for mode in ("compiled", "generate()", "generate()"):
        modes[mode]()
    print(READY, json.dumps(memory), flush=True)
    for line in sys.stdin:
        print(READY, modes[line.strip()](), flush=True)


def _query(child: "subprocess.Popen[str]", request: str = "") -> Any:
    assert child.stdin and child.stdout
    if request:
        print(request, file=child.stdin, flush=True)
    for line in child.stdout:
        if line.startswith(READY):
            return json.loads(line.removeprefix(READY))
    raise RuntimeError("a model's process failed")


def run(scratch: Path) -> None:
    python = sys.executable, "-m"
    subprocess.run([*python, "benchmarks.synthetic", scratch / "source", str(LAYERS)], check=True)
    convert = ["qconvert_cli", "quantize", str(scratch / "source"), "-o", str(scratch / "converted")]
    subprocess.run([*python, *convert], check=True, stdout=subprocess.DEVNULL)
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    children = {name: subprocess.Popen([*python, __name__, name, scratch], **pipes) for name in MODELS}
    try:
        memory = {name: _query(child) for name, child in children.items()}
        rounds = [{(mode, name): _query(children[name], mode) for mode in MODES for name in MODELS} for _ in range(3)]
    finally:
        for child in children.values():
            child.kill()
    speed = {key: sorted(one[key] for one in rounds)[1] for key in rounds[0]}
    print_table(
        f"Decoding {NEW} tokens after a {PROMPT}-token prompt: tokens per second, and GB of GPU memory",
        ("Model", *MODES, "Loaded", "Peak while loading", "Peak while running"),
        (
            (name, *(f"{speed[mode, name]:.1f}" for mode in MODES), *(f"{n / 1e9:.2f}" for n in memory[name].values()))
            for name in MODELS
        ),
    )
    ratios = [(mode, peer, speed[mode, "qconvert"] / speed[mode, peer], target) for mode, peer, target in TARGETS]
    rows = (
        (mode, peer, f"{ratio:.2f}x", f"{target}x", verdict(ratio >= target)) for mode, peer, ratio, target in ratios
    )
    print_table("Targets", ("Mode", "Peer", "Speedup", "Target", ""), rows)


if __name__ == "__main__":
    _worker(sys.argv[1], Path(sys.argv[2]))
