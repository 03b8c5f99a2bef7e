"""What transformers finds under `quant_method: qconvert`.

This is imported while transformers itself is, so all that needs its models is imported late.
"""

from typing import Any

from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from qconvert.integrations.quantizers import NOT_SAVED, checkpoint_of, require_converted


class Config(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, **entries: Any) -> None:
        self.__dict__.update(entries, quant_method="qconvert")


class Quantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = True
    is_compileable = True

    def __init__(self, quantization_config: Config, pre_quantized: bool = True, **kwargs: Any) -> None:
        require_converted(pre_quantized)
        super().__init__(quantization_config, **kwargs)
        self._feed: Any = None

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        """Called again once a `device_map` such as "auto" has been worked out."""
        if self._feed:
            self._feed.device_map = device_map

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Any = None, device_map: Any = None, **kwargs: Any
    ) -> None:
        from qconvert.integrations.transformers_adapter import TransformersLoaderAdapter

        self._feed = TransformersLoaderAdapter(model, checkpoint_of(checkpoint_files), device_map)
        # For a checkpoint that is "pre-quantized", transformers would read every tensor ahead, beside our own copy.
        self.pre_quantized = False

    def update_weight_conversions(self, weight_conversions: list[Any], *args: Any, **kwargs: Any) -> list[Any]:
        return [self._feed] if self._feed else weight_conversions

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        self._feed.finish()
        self._feed, self.pre_quantized = None, True
        model.is_quantized = False  # transformers takes it to mean that `.half()` and training would do harm
        return model

    def dequantize(self, model: Any, dtype: Any = None) -> Any:
        from qconvert.integrations.load_into import to_float

        to_float(model)
        return model.to(dtype) if dtype else model

    def is_serializable(self) -> bool:
        logging.get_logger("transformers.quantizers").warning(NOT_SAVED)
        return False


register_quantization_config("qconvert")(Config)
register_quantizer("qconvert")(Quantizer)
