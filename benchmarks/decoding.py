"""Decoding an 8B-shaped model at batch 1, beside bf16 and bitsandbytes NF4.

Each model has a process of its own. They load and compile side by side, and are then timed one at a time.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.table import print_table, verdict

PROMPT, NEW, LAYERS = 128, 64, 32
LOOPS = "eager", "CUDA graph", "compiled"
MODELS = "bf16", "bitsandbytes NF4", "qconvert"
BARS = [*((loop, "bitsandbytes NF4", 1.3) for loop in LOOPS), ("compiled", "bf16", 1.5)]
READY = "ready"


def _load(name: str, folder: Path) -> Any:
    import torch
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    options: dict[str, Any] = {"dtype": torch.bfloat16, "device_map": "cuda"}
    if name == "qconvert":
        import qconvert

        return qconvert.from_pretrained(folder / "converted", **options)
    if name != "bf16":  # without double quantization, which is its faster form
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
        )
    return AutoModelForCausalLM.from_pretrained(folder / "source", **options)


def _contestant(name: str, folder: Path) -> None:
    """Prepare the loops, and then time the one that each line of input names."""
    import torch
    from transformers import StaticCache

    torch.set_grad_enabled(False)
    model = _load(name, folder)
    memory = {"loaded": torch.cuda.memory_allocated(), "loading": torch.cuda.max_memory_allocated()}
    torch.cuda.reset_peak_memory_stats()
    cache = StaticCache(model.config, max_cache_len=PROMPT + NEW)
    prompt = torch.arange(PROMPT, device="cuda")[None]
    token = torch.zeros_like(prompt[:, :1])

    def following(ids: Any) -> Any:
        return model(ids, past_key_values=cache, logits_to_keep=1).logits.argmax(dim=2)

    def tokens_a_second(step: Callable[[], object]) -> float:
        cache.reset()
        token.copy_(following(prompt))
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(NEW):
            step()
        torch.cuda.synchronize()
        return NEW / (time.perf_counter() - start)

    def eager() -> None:
        token.copy_(following(token))

    tokens_a_second(eager)
    memory["running"] = torch.cuda.max_memory_allocated()
    compiled, graph = torch.compile(following, mode="reduce-overhead", fullgraph=True), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        eager()
    steps = dict(zip(LOOPS, (eager, graph.replay, lambda: token.copy_(compiled(token))), strict=True))
    tokens_a_second(steps["compiled"])
    print(READY, json.dumps(memory), flush=True)
    for line in sys.stdin:
        print(READY, tokens_a_second(steps[line.strip()]), flush=True)


def _answer(child: "subprocess.Popen[str]", question: str = "") -> Any:
    assert child.stdin and child.stdout
    if question:
        print(question, file=child.stdin, flush=True)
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
        memory = {name: _answer(child) for name, child in children.items()}
        rounds = [{(loop, name): _answer(children[name], loop) for loop in LOOPS for name in MODELS} for _ in range(3)]
    finally:
        for child in children.values():
            child.kill()
    speed = {key: sorted(one[key] for one in rounds)[1] for key in rounds[0]}
    print_table(
        f"Decoding {NEW} tokens after {PROMPT}: tokens a second, and GB of GPU memory",
        ("Model", *LOOPS, "Loaded", "Peak while loading", "Peak while running"),
        (
            (name, *(f"{speed[loop, name]:.1f}" for loop in LOOPS), *(f"{n / 1e9:.2f}" for n in memory[name].values()))
            for name in MODELS
        ),
    )
    ratios = [(loop, peer, speed[loop, "qconvert"] / speed[loop, peer], bar) for loop, peer, bar in BARS]
    rows = ((loop, peer, f"{ratio:.2f}x", f"{bar}x", verdict(ratio >= bar)) for loop, peer, ratio, bar in ratios)
    print_table("Against the bars", ("Loop", "Peer", "Speed", "Bar", ""), rows)


if __name__ == "__main__":
    _contestant(sys.argv[1], Path(sys.argv[2]))
