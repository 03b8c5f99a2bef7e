"""GPT-2, whose Conv1D weights are [in, out]."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from qconvert.fields import Json
from qconvert.models.gguf.architectures.base import GELUS, GgufArchitecture, ModelTensor
from qconvert.models.gguf.model import Shape


class Gpt2(GgufArchitecture):
    name, model_types, model_class = "gpt2", ("gpt2",), "GPT2LMHeadModel"
    defaults = {"n_layer": 12, "n_positions": 1024, "n_embd": 768, "n_head": 12, "layer_norm_epsilon": 1e-5}
    defaults |= {"tie_word_embeddings": True}
    keys = {
        "block_count": "n_layer",
        "context_length": "n_positions",
        "embedding_length": "n_embd",
        "feed_forward_length": "n_inner",
        "attention.head_count": "n_head",
        "attention.layer_norm_epsilon": "layer_norm_epsilon",
    }
    aliases = {
        "num_hidden_layers": "n_layer",
        "max_position_embeddings": "n_positions",
        "hidden_size": "n_embd",
        "num_attention_heads": "n_head",
    }
    fixed = {
        "activation_function": GELUS,
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    }
    embedding = "transformer.wte.weight"

    def __init__(self, config: Json, shapes: Mapping[str, Shape]) -> None:
        super().__init__(config, shapes)
        self.config.values = {**self.config.values, "n_inner": self.config.get("n_inner", 4 * self.hidden)}

    def tensors(self) -> Iterator[ModelTensor]:
        hidden, inner = self.hidden, self.config.count("n_inner")
        linears = {"attn.c_attn": (3 * hidden, hidden), "attn.c_proj": (hidden, hidden)}
        linears |= {"mlp.c_fc": (inner, hidden), "mlp.c_proj": (hidden, inner)}
        yield self.whole(self.embedding, self.vocabulary, hidden)
        yield self.whole("transformer.wpe.weight", self.context, hidden)
        for block in (f"transformer.h.{layer}" for layer in range(self.layers)):
            yield from self.biased(f"{block}.ln_1", hidden)
            yield from self.biased(f"{block}.ln_2", hidden)
            for module, shape in linears.items():
                weight, bias = self.biased(f"{block}.{module}", *shape)
                yield ModelTensor(weight.name, shape[::-1], replace(weight.placement, transposed=True))
                yield bias
        yield from self.biased("transformer.ln_f", hidden)
        yield self.output_head()
