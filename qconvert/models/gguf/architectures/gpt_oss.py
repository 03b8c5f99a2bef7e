"""gpt-oss, whose fused experts are [experts, in, out] and alternate gate and up rows."""

from collections.abc import Mapping

from qconvert.checkpoint.placement import Piece, Placement, renamed
from qconvert.fields import Json
from qconvert.models.gguf import rope
from qconvert.models.gguf.architectures.base import ModelTensor
from qconvert.models.gguf.architectures.decoder import SlidingDecoder, Tensors, expert_keys, sizes
from qconvert.models.gguf.model import Shape
from qconvert.models.gguf.settings import Settings


class GptOss(SlidingDecoder):
    name, model_types, model_class = "gpt-oss", ("gpt_oss",), "GptOssForCausalLM"
    defaults = sizes(36, 2880, 2880, 64, 8, 131072) | {"head_dim": 64, "rms_norm_eps": 1e-5, "rope_theta": 150000.0}
    defaults |= {"num_local_experts": 128, "num_experts_per_tok": 4, "sliding_window": 128}
    defaults["rope_parameters"] = {"rope_type": "yarn", "factor": 32.0, "truncate": False, rope.ORIGINAL_CONTEXT: 4096}
    aliases = {"num_experts": "num_local_experts"}
    keys = SlidingDecoder.keys | expert_keys("num_local_experts") | {"expert_feed_forward_length": "intermediate_size"}
    fixed = SlidingDecoder.fixed | {"attention_bias": (True,), "swiglu_limit": (7.0,)}
    head = "required"

    def linear(self, module: str, rows: int, columns: int) -> Tensors:
        yield from self.biased(module, rows, columns)

    def attention(self, block: str, layer: int) -> Tensors:
        yield from super().attention(block, layer)
        sinks, shape = f"{block}.self_attn.sinks", (self.heads,)
        yield ModelTensor(sinks, shape, renamed(self.stored_name(f"{sinks}.weight"), shape))

    def feed_forward(self, block: str, layer: int) -> Tensors:
        count, hidden, width = self.expert_count, self.hidden, self.config.count("intermediate_size")
        yield from self.biased(f"{block}.mlp.router", count, hidden)

        def alternating(suffix: str, shape: Shape) -> tuple[Piece, ...]:
            stacks = (self.expert_stack(layer, name, suffix) for name in ("gate", "up"))
            return tuple(Piece(stack, shape, (count * width,), (2,), first) for first, stack in enumerate(stacks))

        gate_up, down = f"{block}.mlp.experts.gate_up_proj", f"{block}.mlp.experts.down_proj"
        pieces = alternating("weight", (count, width, hidden))
        yield ModelTensor(gate_up, (count, hidden, 2 * width), Placement(pieces, hidden, transposed=True))
        yield ModelTensor(f"{gate_up}_bias", (count, 2 * width), Placement(alternating("bias", (count, width)), 1))
        pieces = renamed(self.expert_stack(layer, "down"), (count, hidden, width)).pieces
        yield ModelTensor(down, (count, width, hidden), Placement(pieces, width, transposed=True))
        shape = (count, hidden)
        yield ModelTensor(f"{down}_bias", shape, renamed(self.expert_stack(layer, "down", "bias"), shape))

    @classmethod
    def recover(cls, file: Settings, shapes: Mapping[str, Shape]) -> Json:
        config = super().recover(file, shapes)
        scaling = config["rope_scaling"] or {"rope_type": "default"}  # Without any, transformers would assume YaRN.
        if scaling["rope_type"] == "yarn":
            scaling["truncate"] = bool(file.get("rope.scaling.yarn_truncate", False))  # as in the published models
        return config | {"rope_scaling": scaling}
