"""sentence-transformers casts its other modules to the dtype of the model's first parameter."""

import pickle

import pytest
import torch

import qconvert
from tests.support.checkpoints import relative_error
from tests.support.optional import require

transformers = require("transformers")
from tests.support.subprocesses import SIZES, TOKENS  # noqa: E402


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_the_first_parameter_is_a_float_when_the_embedding_is_quantized(family):
    config = transformers.AutoConfig.for_model(family, **SIZES)
    transformers.AutoModel.from_config(config).save_pretrained("source")
    path = qconvert.quantize("source", set="*word_embeddings=int8" if family == "bert" else "embed_tokens=int8").path
    model = transformers.AutoModel.from_pretrained(path)
    assert "QuantizedEmbedding" in repr(model) and next(model.parameters()).dtype == torch.float32

    # load_into leaves all codes as parameters, which is how state dicts and pickles have them.
    plain = transformers.AutoModel.from_config(config).eval()
    qconvert.load_into(plain, path)
    copied = pickle.loads(pickle.dumps(model))
    assert model.state_dict().keys() == plain.state_dict().keys()
    assert dict(copied.named_parameters()).keys() == dict(plain.named_parameters()).keys()
    model.load_state_dict(plain.state_dict())

    tokens = torch.tensor([TOKENS])
    expected = plain(tokens).last_hidden_state
    assert torch.equal(model(tokens).last_hidden_state, expected)
    assert torch.equal(copied(tokens).last_hidden_state, expected)
    assert next(model.double().parameters()).dtype == torch.float64
    qconvert.dequantize_model(model.float())
    assert relative_error(model(tokens).last_hidden_state, expected) < 1e-4
    assert not [name for name, _ in model.named_buffers() if "codes" in name]
