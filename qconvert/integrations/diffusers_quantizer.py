"""The diffusers quantizer and config for `quant_method: qconvert`.

This module is imported while diffusers is still being imported, so imports that need its model classes are deferred.
Pickled models refer to these classes by module and name.
"""

from enum import StrEnum
from typing import Any

from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from diffusers.utils import logging

from qconvert.integrations.quantizers import CANNOT_SAVE, checkpoint_being_loaded, require_pre_quantized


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
    _adapter: Any = None  # set only while a model is loading

    def __init__(self, quantization_config: Config, pre_quantized: bool = True, **kwargs: Any) -> None:
        require_pre_quantized(pre_quantized)
        super().__init__(quantization_config, **kwargs)
        self._files: list[str] = []
        self._keys: list[str] = []

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        """diffusers checks the model against this list. It is updated in place once the model exists."""
        self._files, self._keys = checkpoint_files, list(loaded_keys)
        return self._keys

    def _process_model_before_weight_loading(self, model: Any, keep_in_fp32_modules: Any = (), **kwargs: Any) -> None:
        from qconvert.integrations.diffusers_models import DiffusersLoaderAdapter

        self._adapter = DiffusersLoaderAdapter(model, checkpoint_being_loaded(self._files), keep_in_fp32_modules)
        self._keys[:] = self._adapter.keys

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> Any:
        return self._adapter.shard(state_dict)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        self._adapter, self._files, self._keys = None, [], []
        model.is_quantized = False  # otherwise diffusers refuses dtype casts, which our layers support
        return model

    def dequantize(self, model: Any) -> Any:
        from qconvert.integrations.load_into import dequantize_in_place

        dequantize_in_place(model)
        return model

    @property
    def is_serializable(self) -> bool:
        logging.get_logger("diffusers.quantizers").warning(CANNOT_SAVE)
        return False


AUTO_QUANTIZATION_CONFIG_MAPPING["qconvert"] = Config
AUTO_QUANTIZER_MAPPING["qconvert"] = Quantizer
