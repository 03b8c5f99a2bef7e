"""Smoothing groups: the layers that share one vector of column scales, and the layer that it is folded into."""

from dataclasses import dataclass

from qconvert.containers.safetensors import TensorSpec


@dataclass(frozen=True)
class SmoothingGroup:
    """One vector of column scales, shared by `consumers` and folded into `producer`."""

    producer: TensorSpec
    consumers: tuple[str, ...]
    """Those that are to be balanced. Kept readers, such as routers, follow them."""
    length: int
    norm_offset: int | None = None
    """None where the feeder is a linear layer, whose last `length` rows are scaled."""
    head_size: int = 1
    repeats: int = 1
    """The number of query heads that share one head of v."""

    @property
    def rows_vector(self) -> str:
        return self.producer.name

    @property
    def columns_vector(self) -> str:
        same = self.repeats == 1 and self.length == self.producer.shape[0]
        return self.producer.name if same else f"{self.producer.name}:readers"
