"""BERT, as an embedding model."""

from collections.abc import Iterator, Mapping

from qconvert.fields import Json
from qconvert.models.gguf.architectures.base import GELUS, GgufArchitecture, ModelTensor
from qconvert.models.gguf.model import Shape
from qconvert.models.gguf.settings import Settings


class Bert(GgufArchitecture):
    name, model_types, model_class = "bert", ("bert",), "BertModel"
    defaults = {"num_hidden_layers": 12, "hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
    defaults |= {"max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12}
    keys = GgufArchitecture.keys | {"attention.layer_norm_epsilon": "layer_norm_eps"}
    fixed = {"hidden_act": GELUS, "position_embedding_type": ("absolute",), "is_decoder": (False,)}
    embedding = "embeddings.word_embeddings.weight"
    head = "none"

    def tensors(self) -> Iterator[ModelTensor]:
        hidden, inner = self.hidden, self.config.count("intermediate_size")
        modules: dict[str, Shape] = {f"attention.self.{name}": (hidden, hidden) for name in ("query", "key", "value")}
        modules |= {"attention.output.dense": (hidden, hidden), "attention.output.LayerNorm": (hidden,)}
        modules |= {
            "intermediate.dense": (inner, hidden),
            "output.dense": (hidden, inner),
            "output.LayerNorm": (hidden,),
        }
        yield self.whole(self.embedding, self.vocabulary, hidden)
        yield self.whole("embeddings.position_embeddings.weight", self.context, hidden)
        yield self.whole("embeddings.token_type_embeddings.weight", self.config.count("type_vocab_size"), hidden)
        yield from self.biased("embeddings.LayerNorm", hidden)
        for layer in range(self.layers):
            for module, shape in modules.items():
                yield from self.biased(f"encoder.layer.{layer}.{module}", *shape)

    def metadata(self) -> Json:
        return super().metadata() | {"attention.causal": False}

    @classmethod
    def recover(cls, file: Settings, shapes: Mapping[str, Shape]) -> Json:
        table = shapes.get("token_types.weight", ())
        return super().recover(file, shapes) | {"type_vocab_size": table[0] if len(table) == 2 else 1}
