"""A layer of routed experts on one GPU, compared with vLLM's fused MoE kernel. It has the shapes of Qwen3-30B-A3B."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks import vllm_kernels
from benchmarks.inference import ROUNDS, graph_timer, quantized_parts
from benchmarks.synthetic import EXPERT_WIDTH, EXPERTS, MOE_HIDDEN
from benchmarks.table import print_table
from qconvert.kernels.matmul.parts import Parts

BATCH_SIZES = 1, 16, 128, 512, 4096
TOP_K = 8
ROUTINGS = 8
Experts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""A function of the tokens, their experts and the router's weights."""


def _layer(up: Callable[[Tensor, Tensor], Tensor], down: Callable[[Tensor, Tensor], Tensor]) -> Experts:
    """The steps of `qconvert.nn.layers.Experts`, given the two routed matmuls."""

    def forward(x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        gate, inner = up(x.repeat_interleave(TOP_K, dim=0), experts.view(-1)).chunk(2, dim=1)
        y = down(torch.nn.functional.silu(gate) * inner, experts.view(-1))
        return (y.view(len(x), TOP_K, -1) * weights[..., None]).sum(dim=1).to(x.dtype)

    return forward


def _quantized(scheme: str, stack: Tensor, **options: bool) -> Callable[[Tensor, Tensor], Tensor]:
    operators, parts = zip(*(quantized_parts(scheme, matrix, **options) for matrix in stack), strict=True)
    stacked = [None if same[0] is None else torch.stack(same) for same in zip(*parts, strict=True)]
    return partial(operators[0].routed, parts=Parts._make(stacked))


def _exact(stack: Tensor, x: Tensor, experts: Tensor) -> Tensor:
    y = x.new_empty(len(x), stack.shape[1])
    for index, matrix in enumerate(stack):
        y[experts == index] = x[experts == index] @ matrix.T
    return y


def _routing(tokens: int) -> dict[str, Tensor]:
    logits, experts = torch.randn(tokens, EXPERTS, device="cuda").topk(TOP_K)
    return {"experts": experts.int(), "weights": logits.softmax(dim=1)}


def _latencies(layer: Experts, exact: Experts) -> Iterator[str]:
    for tokens in BATCH_SIZES:
        torch.manual_seed(tokens)
        x, routings = (
            torch.randn(tokens, MOE_HIDDEN, device="cuda").bfloat16(),
            [_routing(tokens) for _ in range(ROUTINGS)],
        )
        expected = exact(x, *routings[0].values())
        if not (layer(x, *routings[0].values()) - expected).norm() < 0.3 * expected.norm():
            raise RuntimeError(f"A layer gives a wrong result at batch size {tokens}")
        timer = graph_timer([partial(layer, **routing) for routing in routings], x)
        yield f"{statistics.median(timer() for _ in range(ROUNDS // 5)):.0f}"


@torch.no_grad()
def run() -> None:
    torch.manual_seed(0)
    shapes = (2 * EXPERT_WIDTH, MOE_HIDDEN), (MOE_HIDDEN, EXPERT_WIDTH)
    stacks = [(torch.randn(EXPERTS, *shape, device="cuda") * 0.02).bfloat16() for shape in shapes]
    layers = {"vLLM's fused Marlin MoE, int4": vllm_kernels.fused_moe(*stacks)} if vllm_kernels.INSTALLED else {}
    layers["int4:128"] = _layer(*(_quantized("int4:128", stack) for stack in stacks))
    layers["nf4, column scales"] = _layer(*(_quantized("nf4", stack, column_scale=True) for stack in stacks))
    exact = _layer(*(partial(_exact, stack) for stack in stacks))
    print_table(
        f"{EXPERTS} experts, {TOP_K} for each token: latency in us on {torch.cuda.get_device_name()}",
        ("Batch size", *map(str, BATCH_SIZES)),
        ((name, *_latencies(layer, exact)) for name, layer in layers.items()),
    )
