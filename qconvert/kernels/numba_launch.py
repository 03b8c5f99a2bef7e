"""Compiling a Numba loop on first use, and running it on torch's threads.

Those threads spin for a while after each torch operation, so a second pool would compete with them for the cores.
"""

import ctypes
import inspect
import struct
import threading
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Annotated, Any, get_args

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import register_jitable
from torch import Tensor

from qconvert import _os

# The annotations of a loop's parameters, other than `int` and `float`. Each is a pointer to a contiguous tensor.
Floats = Annotated[Any, types.float32, torch.float32]
Doubles = Annotated[Any, types.float64, torch.float64]
Ints = Annotated[Any, types.uint32, torch.int32]
Bytes = Annotated[Any, types.uint8, torch.uint8]
Weights = Annotated[Any, types.uint16, torch.float32, torch.bfloat16, torch.float16]
_SCALARS: dict[type, tuple[Any, str]] = {int: (types.int64, "q"), float: (types.float32, "f")}

_MIN_TASK_WEIGHTS = 2**15
"""A smaller task takes less time than handing it to a thread."""

inlined = register_jitable(forceinline=True, error_model="numpy")
"""Marks a function that loops may call."""

_parallel_for = _os.torch_library(torch._C.__file__).torch_parallel_for  # in torch's stable ABI; it releases the GIL
_parallel_for.argtypes = *[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_char_p


@cache
def _source_checksum() -> int:
    return zlib.crc32(b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.rglob("numba_*.py"))))


@global_compiler_lock
def _callback(address: int, parameters: list[Any]) -> int:
    """The address of a function `(start, stop, pointer to a struct)` that calls a loop with the struct's fields."""
    context, name = cpu_target.target_context, f"qconvert_callback_{address:x}"
    kinds, module = [context.get_value_type(each) for each in parameters], context.create_module(name)
    fields = ir.LiteralStructType(kinds[2:])
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [*kinds[:2], fields.as_pointer()]), name)
    builder = ir.IRBuilder(function.append_basic_block())
    loop = builder.inttoptr(kinds[0](address), ir.FunctionType(ir.VoidType(), kinds).as_pointer())
    values = builder.load(function.args[2], align=1)
    builder.call(loop, [*function.args[:2], *(builder.extract_value(values, i) for i in range(len(fields)))])
    builder.ret_void()
    library = context.codegen().create_library(name)
    library.add_ir_module(module)
    return int(library.get_pointer_to_function(name))


class Loop:
    """A function `(start, stop, ...)` that processes a range of items. It has one signature, so it compiles once."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function, self._lock = function, threading.Lock()
        self._annotations = annotations = list(inspect.get_annotations(function).values())[:-1]
        self._types = [_SCALARS[a][0] if a in _SCALARS else types.CPointer(get_args(a)[1]) for a in annotations]
        self._struct = struct.Struct("".join(_SCALARS[a][1] if a in _SCALARS else "P" for a in annotations[2:]) + "0q")
        self._address = 0
        # Numba notices changes only in the function's own file. The name is part of its cache key.
        function.__qualname__ += f"_{_source_checksum():08x}"

    def compile(self, cached: bool) -> Any:
        return numba.cfunc(types.void(*self._types), cache=cached, error_model="numpy")(self._function)

    def _load(self) -> int:
        with self._lock:
            if not self._address:
                try:
                    self._compiled = self.compile(cached=True)
                except Exception:  # no cache folder is writable, the disk is full, or a cached file is damaged
                    self._compiled = self.compile(cached=False)
                self._address = _callback(self._compiled.address, self._types)
            return self._address

    def bind(self, items: int, item_weights: int, *last: Tensor | float | None) -> Callable[..., None]:
        """Fix the last arguments. The result takes the others, with tensors as addresses, and holds no tensor."""
        callback, pack, grain = self._address or self._load(), self._struct.pack, _MIN_TASK_WEIGHTS // item_weights + 1
        values: list[float] = []
        for argument, annotation in zip(last, self._annotations[-len(last) :], strict=True):
            if isinstance(argument, Tensor):
                if not (argument.is_cpu and argument.is_contiguous() and argument.dtype in get_args(annotation)):
                    raise TypeError(f"argument {len(values)} of {self._function.__name__} has the wrong type or layout")
                argument = argument.data_ptr()
            values.append(0 if argument is None else int(argument) if annotation is int else argument)

        def run(*first: int) -> None:
            if _parallel_for(0, items, grain, callback, pack(*first, *values)):
                raise RuntimeError("torch could not run a parallel loop")

        return run

    def __call__(self, items: int, item_weights: int, *arguments: Tensor | float | None) -> None:
        """Process `items` items of `item_weights` weights each. Nothing checks the tensors' sizes."""
        if items * item_weights:
            self.bind(items, item_weights, *arguments)()
