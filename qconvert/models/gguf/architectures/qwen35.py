"""Qwen3.5, in which most layers have a gated delta net in place of attention."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from qconvert.checkpoint.placement import Piece, Placement
from qconvert.fields import Json
from qconvert.models.gguf.architectures.base import ModelTensor
from qconvert.models.gguf.architectures.decoder import Decoder, Tensors, sizes
from qconvert.models.gguf.architectures.qwen import MultimodalRope
from qconvert.models.gguf.model import Shape
from qconvert.models.gguf.settings import Settings


class Qwen35(MultimodalRope):
    name, model_types, model_class = "qwen35", ("qwen3_5_text",), "Qwen3_5ForCausalLM"
    defaults = sizes(32, 4096, 12288, 16, 4, 32768) | {"head_dim": 256, "partial_rotary_factor": 0.25}
    defaults |= {"linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    defaults |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
    keys = Decoder.keys | {
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
    }
    fixed = Decoder.fixed | {"attn_output_gate": (True,)}
    norm_values = "plus-one"
    qk_norms = partial_rope = True
    sections = [11, 11, 10]

    @cached_property
    def interval(self) -> int:
        return self.full_attention_period("linear_attention", self.config.count("full_attention_interval", 4))

    def linear(self, module: str, rows: int, columns: int) -> Tensors:
        gated = module.endswith("self_attn.q_proj")  # Each head also has the rows of its output's gate.
        return super().linear(module, 2 * rows if gated else rows, columns)

    def attention(self, block: str, layer: int) -> Tensors:
        is_full = (layer + 1) % self.interval == 0
        return super().attention(block, layer) if is_full else self._delta_net(f"{block}.linear_attn")

    def _delta_net(self, module: str) -> Tensors:
        """transformers orders the value heads by their key head, and llama.cpp takes one of each key head in turn."""
        size, key_heads = self.config.count("linear_key_head_dim"), self.config.count("linear_num_key_heads")
        value_heads, kernel = self.config.count("linear_num_value_heads"), self.config.count("linear_conv_kernel_dim")
        group, query_key_rows, value_rows = value_heads // key_heads, 2 * key_heads * size, value_heads * size

        reorders = min(key_heads, group) > 1

        def tiled(name: str, shape: Shape, first: int = 0, known_as: str | None = None) -> ModelTensor:
            stored, per_head = self.stored_name(f"{module}.{known_as or name}"), (shape[0] - first) // value_heads
            heads = Piece(stored, shape, (group, key_heads, per_head), (per_head, group * per_head, 1), first, first)
            pieces = (Piece(stored, shape, (first,)), heads) if first else (heads,)
            if not reorders:
                pieces = (Piece(stored, shape, shape[:1]),)
            return ModelTensor(f"{module}.{name}", shape, Placement(pieces, shape[1] if len(shape) > 1 else 1))

        channels = query_key_rows + value_rows
        yield tiled("in_proj_qkv.weight", (channels, self.hidden), query_key_rows)
        yield tiled("in_proj_z.weight", (value_rows, self.hidden))
        yield tiled("in_proj_b.weight", (value_heads, self.hidden))
        yield tiled("in_proj_a.weight", (value_heads, self.hidden))
        yield replace(tiled("conv1d.weight", (channels, kernel), query_key_rows), shape=(channels, 1, kernel))
        yield tiled("dt_bias", (value_heads,), known_as="dt_proj.bias")
        decay = tiled("A_log", (value_heads,))
        yield replace(decay, placement=replace(decay.placement, values="negative-exp"))
        yield self.whole(f"{module}.norm.weight", size)
        output = self.whole(f"{module}.out_proj.weight", self.hidden, value_rows)
        order = (key_heads, group) if reorders else ()
        yield replace(output, placement=replace(output.placement, column_order=order))

    def metadata(self) -> Json:
        keys = super().metadata()
        self.config.require("linear_value_head_dim", keys["ssm.state_size"])
        if keys["ssm.time_step_rank"] % keys["ssm.group_count"]:
            raise self.config.unsupported("linear_num_value_heads", "it must be a multiple of linear_num_key_heads")
        inner = keys["ssm.time_step_rank"] * keys["ssm.state_size"]
        return keys | {"ssm.inner_size": inner, "full_attention_interval": self.interval}

    @classmethod
    def recover(cls, file: Settings, shapes: Mapping[str, Shape]) -> Json:
        config: Json = {"partial_rotary_factor": 1.0} | super().recover(file, shapes)
        layers = range(min(config["num_hidden_layers"], len(shapes)))
        types = ["linear_attention" if f"blk.{layer}.ssm_a" in shapes else "full_attention" for layer in layers]
        return config | {"linear_value_head_dim": config["linear_key_head_dim"], "layer_types": types}
