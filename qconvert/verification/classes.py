"""Choosing the class of transformers with which a model is run."""

import re
from typing import Any

from qconvert.checkpoint.source import Checkpoint
from qconvert.errors import QConvertError, require_extra
from qconvert.verification.kinds import GENERATIVE, architecture

FROM_PYTHON = "From Python, pass the module to `verify` as `model=` and its inputs as `samples=`"


def model_class(source: Checkpoint, kind: str) -> Any:
    """The class that the config names, or the one for its model type if that does not suit the check of this kind."""
    require_extra("transformers", "Running the model")
    import transformers

    name, config_class = architecture(source.config), _config_class(source)
    named = getattr(transformers, name, None)
    if kind == "language":
        suits = has_language_head(source)
        mappings = [
            transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
            transformers.MODEL_FOR_MASKED_LM_MAPPING,
            transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
            transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        ]
    elif kind == "embedding":
        suits, mappings = not re.search(f"{GENERATIVE}|For[A-Z]", name), [transformers.MODEL_MAPPING]
    else:
        suits, mappings = True, []
    found = named if named and suits else next((m[config_class] for m in mappings if config_class in m), None)
    if found is None:
        raise QConvertError(f"transformers has no class that runs {source.path}. {FROM_PYTHON}.")
    return found


def has_language_head(source: Checkpoint) -> bool:
    """Whether the class that the config names predicts tokens."""
    return bool(re.search(f"{GENERATIVE}|MaskedLM", architecture(source.config)))


def is_bare_decoder(source: Checkpoint) -> bool:
    """Whether it was saved without a head, as `GPT2Model` is, but is a language model with its embedding as one."""
    import transformers

    config_class, config = _config_class(source), source.config or {}
    causal, masked = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_MASKED_LM_MAPPING
    tied = config.get("tie_word_embeddings", getattr(config_class, "tie_word_embeddings", False))
    return bool(tied) and config_class in causal and config_class not in masked


def _config_class(source: Checkpoint) -> Any:
    import transformers

    if (model_type := str((source.config or {}).get("model_type"))) not in transformers.CONFIG_MAPPING:
        raise QConvertError(
            f"transformers does not know the model type '{model_type}' of {source.path}, and verify does not run code "
            f"that ships with a model. {FROM_PYTHON}."
        )
    return transformers.CONFIG_MAPPING[model_type]
