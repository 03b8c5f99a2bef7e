"""Triton kernel launches with little Python overhead, which is the bottleneck when decoding one token at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from triton.runtime import driver

Grid = tuple[int, int, int]
CachedLaunch = Callable[[Tensor], Tensor]


class Launcher:
    """A kernel with its constexpr arguments, on one GPU. Triton's dispatcher runs only once per argument signature.

    Integer arguments must be the same in every call, or listed in the kernel's `do_not_specialize`.
    """

    def __init__(self, kernel: Any, warps: int = 4, stages: int = 1, pdl: bool = False, **constants: object) -> None:
        """`pdl` enables programmatic dependent launch. The kernel must then wait for the previous one itself."""
        self._kernel, self._constants = kernel, constants
        self._options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True, "launch_pdl": pdl}
        self._constexprs = [constants[name] for name in kernel.arg_names[-len(constants) :]]
        self._compiled: dict[tuple[object, ...], Any] = {}

    def __call__(self, grid: Grid, *arguments: Any) -> None:
        key = _signature(arguments)
        if cached := self._compiled.get(key):
            run, stream, fixed = cached
            run(*grid, stream(), *fixed, *arguments, *self._constexprs)
        elif compiled := dispatch(self._kernel, grid, *arguments, **self._constants, **self._options):
            stream = partial(driver.active.get_current_stream, driver.active.get_current_device())
            # The three Nones disable Triton's profiler hooks, as Inductor does.
            self._compiled[key] = compiled.run, stream, (compiled.function, compiled.packed_metadata, None, None, None)

    def bind(
        self, grid: Grid, x: Tensor, middle: tuple[Any, ...], y: Tensor, last: tuple[Any, ...]
    ) -> CachedLaunch | None:
        """Turn an earlier launch with `x, *middle, y, *last` into a function from a new input like `x` to a new `y`.

        The function validates nothing and holds only the other tensors' addresses. Returns None under the interpreter.
        """
        cached = self._compiled.get(_signature((x, *middle, y, *last)))
        if not cached:
            return None
        run, stream, fixed = cached
        shape, middle_args, last_args = tuple(y.shape), _addresses(middle), (*_addresses(last), *self._constexprs)

        def launch(new_x: Tensor) -> Tensor:
            out = new_x.new_empty(shape)
            run(*grid, stream(), *fixed, new_x.data_ptr(), *middle_args, out.data_ptr(), *last_args)
            return out

        return launch


def dispatch(kernel: Any, grid: Grid, *arguments: Any, **keywords: object) -> Any:
    """Launch through Triton's dispatcher and return the compiled kernel, or None under the interpreter."""
    return kernel[grid](*arguments, **keywords)


def _addresses(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Replace tensors with raw addresses, which spares Triton a driver query for each one."""
    return tuple(
        _addresses(each) if isinstance(each, tuple) else each.data_ptr() if isinstance(each, Tensor) else each
        for each in arguments
    )


def _signature(arguments: tuple[Any, ...]) -> tuple[object, ...]:
    """The properties of pointer arguments that Triton specializes on: dtype and 16-byte alignment."""
    signature: list[object] = []
    for argument in arguments:
        if argument is None:
            signature.append(None)
        elif isinstance(argument, tuple):
            signature += _signature(argument)
        elif isinstance(argument, Tensor):
            tensor: Tensor = argument
            signature += tensor.dtype, tensor.data_ptr() & 15 == 0
    return tuple(signature)
