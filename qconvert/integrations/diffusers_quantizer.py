"""What diffusers finds under `quant_method: qconvert`.

This is imported while diffusers itself is, so all that needs its models is imported late.
"""

from enum import StrEnum
from typing import Any

from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from diffusers.utils import logging

from qconvert.integrations.quantizers import NOT_SAVED, checkpoint_of, require_converted


class Method(StrEnum):
    QCONVERT = "qconvert"


class Config(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, **entries: Any) -> None:
        self.__dict__.update(entries, quant_method=Method.QCONVERT)

    def to_diff_dict(self) -> Any:
        return self.to_dict()


class Quantizer(DiffusersQuantizer):  # type: ignore[misc]
    is_trainable = True
    is_compileable = True
    supports_parallel_loading = False
    use_keep_in_fp32_modules = True

    def __init__(self, quantization_config: Config, pre_quantized: bool = True, **kwargs: Any) -> None:
        require_converted(pre_quantized)
        super().__init__(quantization_config, **kwargs)
        self._files: list[str] = []
        self._keys: list[str] = []
        self._feed: Any = None

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        """diffusers reports on the list that this returns. It is filled in once the model is known."""
        self._files, self._keys = checkpoint_files, list(loaded_keys)
        return self._keys

    def _process_model_before_weight_loading(self, model: Any, keep_in_fp32_modules: Any = (), **kwargs: Any) -> None:
        from qconvert.integrations.diffusers_models import DiffusersLoaderAdapter

        self._feed = DiffusersLoaderAdapter(model, checkpoint_of(self._files), keep_in_fp32_modules)
        self._keys[:] = self._feed.keys

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> Any:
        return self._feed.shard(state_dict)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        self._feed, self._files, self._keys = None, [], []
        model.is_quantized = False  # diffusers takes it to mean that a cast would do harm
        return model

    def dequantize(self, model: Any) -> Any:
        from qconvert.integrations.load_into import to_float

        to_float(model)
        return model

    @property
    def is_serializable(self) -> bool:
        logging.get_logger("diffusers.quantizers").warning(NOT_SAVED)
        return False


AUTO_QUANTIZATION_CONFIG_MAPPING["qconvert"] = Config
AUTO_QUANTIZER_MAPPING["qconvert"] = Quantizer
