"""Launching a Triton program with little work in Python, which is what bounds decoding token by token."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from triton.runtime import driver

Grid = tuple[int, int, int]
CachedLaunch = Callable[[Tensor], Tensor]


class Launcher:
    """A program and its constants, on one GPU. Triton's own dispatch runs only for arguments of a new kind.

    Integer arguments must be the same in every call, or listed in the program's `do_not_specialize`.
    """

    def __init__(self, program: Any, warps: int = 4, stages: int = 1, early: bool = False, **constants: object) -> None:
        """`early` overlaps the launch with the end of the kernel before, for which the program must then wait."""
        self._program, self._constants = program, constants
        self._options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True, "launch_pdl": early}
        self._trailing = [constants[name] for name in program.arg_names[-len(constants) :]]
        self._compiled: dict[tuple[object, ...], Any] = {}

    def __call__(self, grid: Grid, *arguments: Any) -> None:
        key = _kinds(arguments)
        if known := self._compiled.get(key):
            run, stream, fixed = known
            run(*grid, stream(), *fixed, *arguments, *self._trailing)
        elif kernel := dispatch(self._program, grid, *arguments, **self._constants, **self._options):
            stream = partial(driver.active.get_current_stream, driver.active.get_current_device())
            # The three are for the hooks of Triton's profiler, which Inductor leaves out in the same way.
            self._compiled[key] = kernel.run, stream, (kernel.function, kernel.packed_metadata, None, None, None)

    def repeat(
        self, grid: Grid, x: Tensor, middle: tuple[Any, ...], y: Tensor, last: tuple[Any, ...]
    ) -> CachedLaunch | None:
        """A launch that was made with `x, *middle, y, *last`, as a function from an input like `x` to a new `y`.

        It checks nothing, and knows the other tensors only by their addresses. The interpreter has none to give.
        """
        known = self._compiled.get(_kinds((x, *middle, y, *last)))
        if not known:
            return None
        run, stream, fixed = known
        shape, between, after = tuple(y.shape), _addresses(middle), (*_addresses(last), *self._trailing)

        def again(line: Tensor) -> Tensor:
            out = line.new_empty(shape)
            run(*grid, stream(), *fixed, line.data_ptr(), *between, out.data_ptr(), *after)
            return out

        return again


def dispatch(program: Any, grid: Grid, *arguments: Any, **keywords: object) -> Any:
    """Launch, and return the compiled kernel. The interpreter has none."""
    return program[grid](*arguments, **keywords)


def _addresses(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Triton asks the driver about each tensor that it is given, and takes an address on trust."""
    return tuple(
        _addresses(each) if isinstance(each, tuple) else each.data_ptr() if isinstance(each, Tensor) else each
        for each in arguments
    )


def _kinds(arguments: tuple[Any, ...]) -> tuple[object, ...]:
    """What Triton compiles into a kernel about its pointers: their types, and which are aligned."""
    kinds: list[object] = []
    for argument in arguments:
        if argument is None:
            kinds.append(None)
        elif isinstance(argument, tuple):
            kinds += _kinds(argument)
        elif type(argument) is not int and type(argument) is not float:
            tensor: Tensor = argument
            kinds += tensor.dtype, tensor.data_ptr() & 15 == 0
    return tuple(kinds)
