"""What every layout answers. All but `write` and `read` work without torch, so that a plan can ask them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from qconvert.checkpoint.header import Spec
from qconvert.checkpoint.record import Record
from qconvert.fields import Json
from qconvert.schemes.scheme import Form, Scheme

if TYPE_CHECKING:
    from torch import Tensor

    from qconvert.kernels import Kernels
    from qconvert.weight import QuantizedWeight


class Layout(ABC):
    """How quantized weights are named and arranged in a file. A layout rearranges, and never rounds again."""

    name: str
    default_scheme: str
    holds_extras: bool
    """Whether there is a place for column scales, a rotation and a low-rank pair."""
    activations: tuple[str, ...] = ()
    """The 8-bit types that its runtimes can round a layer's input to."""
    group_sizes: tuple[int, ...] = ()
    """If not empty, one of these serves the whole model, and must divide every width."""
    load_example: str
    """Python that loads the output at `{path}`."""

    def refusal(self, scheme: Scheme) -> str | None:
        """Why the layout cannot hold a scheme, whatever its group size."""
        return None

    def adapt(self, scheme: Scheme) -> Scheme:
        """The scheme within the layout's limits, which the passes then keep to."""
        return scheme

    def leaves(self, tensor: Spec, role: str, view: str) -> str | None:
        """Why the layout's runtimes need this tensor in floating point."""
        return None

    def holds(self, record: Record) -> bool:
        """Whether a plan for this layout could have made the record."""
        if (form := record.form) is None:
            return True
        return (
            (self.holds_extras or not (form.rank or form.column_scale or form.hadamard))
            and form.activations in (None, *self.activations)
            and self.adapt(form.scheme) == form.scheme
            and not (self.refusal(form.scheme) or self.leaves(record.source, record.role, record.view))
        )

    @abstractmethod
    def parts(self, name: str, form: Form) -> dict[str, Spec]:
        """The tensors that store a weight, by their role."""

    @abstractmethod
    def write(self, weight: QuantizedWeight, kernels: Kernels) -> dict[str, Tensor]:
        """The values of `parts`."""

    @abstractmethod
    def read(self, form: Form, parts: Mapping[str, Tensor], kernels: Kernels) -> QuantizedWeight:
        """The inverse of `write`."""

    @abstractmethod
    def config(self, records: Sequence[Record]) -> Json:
        """The `quantization_config` entry of config.json."""
