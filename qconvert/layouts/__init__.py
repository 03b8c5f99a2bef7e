"""Layouts: the ways in which quantized weights can be arranged in a file. A new one is one module and one row here."""

from qconvert.layouts.awq import Awq
from qconvert.layouts.base import Layout
from qconvert.layouts.native import Native

LAYOUTS: dict[str, Layout] = {layout.name: layout for layout in (Native(), Awq())}

__all__ = ["LAYOUTS", "Layout"]
