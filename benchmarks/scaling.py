"""How run time grows with the number of tensors. The tensors are tiny, so this measures per-tensor overhead."""

import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file

import qconvert
from benchmarks.table import print_table
from qconvert.commands.inspect import inspect_checkpoint
from qconvert.containers.files import json_bytes

COUNTS, PER_SHARD, EXPERTS = (10_000, 100_000), 2_500, 384


def _write_experts(folder: Path, count: int) -> None:
    kinds = "gate", "up", "down"
    weight_map: dict[str, str] = {}
    names = [
        f"model.layers.{i // 3 // EXPERTS}.mlp.experts.{i // 3 % EXPERTS}.{kinds[i % 3]}_proj.weight"
        for i in range(count)
    ]
    folder.mkdir()
    for shard in range(shards := count // PER_SHARD):
        file, shard_names = f"model-{shard + 1:05}-of-{shards:05}.safetensors", names[shard * PER_SHARD :][:PER_SHARD]
        save_file({name: torch.randn(8, 64).bfloat16() for name in shard_names}, folder / file)
        weight_map |= dict.fromkeys(shard_names, file)
    (folder / "model.safetensors.index.json").write_bytes(json_bytes({"weight_map": weight_map}))
    (folder / "config.json").write_bytes(json_bytes({"model_type": "qwen3_moe", "hidden_size": 64}))


def _seconds(work: Callable[[], object]) -> str:
    started = time.process_time()
    work()
    return f"{time.process_time() - started:.1f}"


def _row(count: int, scratch: Path) -> list[str]:
    source, output = scratch / f"{count}", scratch / f"{count}.nf4"
    _write_experts(source, count)
    return [
        f"{count:,}",
        _seconds(lambda: qconvert.quantize(source, output, dry_run=True)),
        _seconds(lambda: qconvert.quantize(source, output, method="rtn", device="cpu")),
        _seconds(lambda: inspect_checkpoint(output)),
        _seconds(lambda: qconvert.verify(output, source, device="cpu")),
    ]


def run(scratch: Path) -> None:
    headings = ["Tensors", "`--dry-run`", "`quantize --method rtn`", "`inspect`", "`verify`"]
    print_table("Seconds of CPU time", headings, (_row(count, scratch) for count in COUNTS))
