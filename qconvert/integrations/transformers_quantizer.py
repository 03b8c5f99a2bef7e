"""The transformers quantizer and config for `quant_method: qconvert`.

This module is imported while transformers is being imported, so imports that need its model classes are deferred.
Pickled models refer to these classes by module and name.
"""

from typing import Any

from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from qconvert.integrations.quantizers import CANNOT_SAVE, checkpoint_being_loaded, require_pre_quantized
from qconvert.models.transformers_limits import IMPORT_HINT


class Config(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, **entries: Any) -> None:
        self.__dict__.update(entries, quant_method="qconvert")


class Quantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = True
    is_compileable = True
    _adapter: Any = None  # set only while a model is loading

    def __init__(self, quantization_config: Config, pre_quantized: bool = True, **kwargs: Any) -> None:
        require_pre_quantized(pre_quantized)
        super().__init__(quantization_config, **kwargs)

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        """transformers calls this again after it has resolved a `device_map` such as "auto"."""
        if self._adapter:
            self._adapter.device_map = device_map

    def update_attn_implementation(self, config: Any) -> Any:
        """The only hook that sees the config before transformers looks for the weight files."""
        for key, hint in IMPORT_HINT.items():
            if getattr(config, key, None) == hint:
                delattr(config, key)
        return config

    update_tp_plan = update_attn_implementation  # the hook that transformers 5.17 calls there

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Any = None, device_map: Any = None, **kwargs: Any
    ) -> None:
        from qconvert.integrations.transformers_hooks import TransformersLoaderAdapter

        self._adapter = TransformersLoaderAdapter(model, checkpoint_being_loaded(checkpoint_files), device_map)
        # With `pre_quantized` set, transformers would prefetch every tensor, so each would be in memory twice.
        self.pre_quantized = False

    def update_weight_conversions(self, weight_conversions: list[Any], *args: Any, **kwargs: Any) -> list[Any]:
        return [self._adapter] if self._adapter else weight_conversions

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        self._adapter.finish()
        self._adapter, self.pre_quantized = None, True
        model.is_quantized = False  # otherwise transformers refuses `.half()` and training, which our layers support
        return model

    def dequantize(self, model: Any, dtype: Any = None) -> Any:
        from qconvert.integrations.load_into import dequantize_in_place

        dequantize_in_place(model)
        return model.to(dtype) if dtype else model

    def is_serializable(self) -> bool:
        logging.get_logger("transformers.quantizers").warning(CANNOT_SAVE)
        return False


register_quantization_config("qconvert")(Config)
register_quantizer("qconvert")(Quantizer)
