"""A SIMD type for Numba: vectors of 16 lanes, which LLVM maps to the registers that the CPU has.

A loop over these vectors does not depend on LLVM's loop vectorizer, and its sums have one order on every CPU. Operators
work lane by lane, and a scalar operand is converted to the vector's type. The functions below can be called only from
compiled code, and their Python bodies emit its LLVM instructions.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

LANES = 16
FEATURES = frozenset(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
"""The instruction sets that Numba compiles for, such as "+avx2". They are part of its cache key."""

Value = Any
"""A vector, scalar or pointer in compiled code."""
Builder = Any


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, _vector_of(manager.lookup(vector.dtype).get_value_type()))


FLOATS, DOUBLES, INTS, MASK = map(Vector, (types.float32, types.float64, types.uint32, types.boolean))
_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))


def _vector_of(element: Any, lanes: int = LANES) -> Any:
    return ir.VectorType(element, lanes)


def _shuffle(builder: Builder, vector: Value, lanes: list[int]) -> Value:
    return builder.shuffle_vector(vector, vector, ir.Constant(_vector_of(_I32, len(lanes)), lanes))


def _splat(builder: Builder, scalar: Value) -> Value:
    return _shuffle(builder, builder.insert_element(_vector_of(scalar.type)(None), scalar, _I32(0)), [0] * LANES)


def _widest(*arguments: Any) -> Vector | None:
    """The type to which scalar operands are converted, or None if no operand is a vector."""
    return next((each for each in (DOUBLES, FLOATS, INTS) if each in arguments), None)


def _register(function: Any, emit: Callable[..., Value], result: Any, lanewise: bool, *patterns: Any) -> None:
    class Template(AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, arguments: Any, _keywords: Any) -> Any:
            if lanewise and not _widest(*arguments):
                return None
            return (result if isinstance(result, types.Type) else result(*arguments))(*arguments)

    def lower(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
        vector = _widest(*signature.args) if lanewise else None
        operands = [
            _splat(builder, context.cast(builder, value, kind, vector.dtype))
            if vector and isinstance(kind, types.Number)
            else value
            for value, kind in zip(values, signature.args, strict=True)
        ]
        emitted = emit(builder, *operands)
        return context.get_dummy_value() if emitted is None else emitted

    infer_global(function, types.Function(Template))
    for pattern in patterns:
        lower_builtin(function, *pattern)(lower)


def _primitive(result: Any, lanewise: bool = False) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """`result` is the Numba type of the result, or a function from the arguments' types to it."""

    def decorate(emit: Callable[..., Value]) -> Callable[..., Value]:
        _register(emit, emit, result, lanewise, (types.VarArg(types.Any),))
        return emit

    return decorate


def _is_integer(vector: Value) -> bool:
    return isinstance(vector.type.element, ir.IntType)


def _arithmetic(on_floats: str, on_ints: str, builder: Builder, a: Value, b: Value) -> Value:
    return getattr(builder, on_ints if _is_integer(a) else on_floats)(a, b)


def _comparison(symbol: str, builder: Builder, a: Value, b: Value) -> Value:
    return (builder.icmp_unsigned if _is_integer(a) else builder.fcmp_ordered)(symbol, a, b)


_OPERANDS = (Vector, Vector), (Vector, types.Number), (types.Number, Vector)
for _name, _instructions in {
    "add": ("fadd", "add"),
    "sub": ("fsub", "sub"),
    "mul": ("fmul", "mul"),
    "truediv": ("fdiv", ""),
    "and": ("", "and_"),
    "or": ("", "or_"),
    "xor": ("", "xor"),
    "lshift": ("", "shl"),
    "rshift": ("", "lshr"),
}.items():
    for _function in (getattr(operator, f"__{_name}__"), getattr(operator, f"__i{_name}__")):
        _register(_function, partial(_arithmetic, *_instructions), _widest, True, *_OPERANDS)
for _function, _symbol in {operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.ge: ">="}.items():
    _register(_function, partial(_comparison, _symbol), MASK, True, *_OPERANDS)


@_primitive(_widest, lanewise=True)
def where(builder: Builder, mask: Value, a: Value, b: Value) -> Value:
    return builder.select(mask, a, b)


@_primitive(_widest, lanewise=True)
def minimum(builder: Builder, a: Value, b: Value) -> Value:
    """`b` where either is NaN."""
    return builder.select(_comparison("<", builder, a, b), a, b)


@_primitive(_widest, lanewise=True)
def maximum(builder: Builder, a: Value, b: Value) -> Value:
    """`b` where either is NaN."""
    return builder.select(_comparison(">", builder, a, b), a, b)


def _call(name: str, builder: Builder, *values: Value) -> Value:
    """Call a function whose result has the type of its first argument."""
    signature = ir.FunctionType(values[0].type, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def _intrinsic(name: str, builder: Builder, *vectors: Value) -> Value:
    return _call(f"llvm.{name}.v{LANES}{vectors[0].type.element.intrinsic_name}", builder, *vectors)


@_primitive(_widest, lanewise=True)
def multiply_add(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    """`a * b + c`, in one instruction if the CPU has it. The operators never fuse."""
    return _intrinsic("fmuladd", builder, a, b, c)


@_primitive(_widest)
def absolute(builder: Builder, vector: Value) -> Value:
    return _intrinsic("fabs", builder, vector)


@_primitive(_widest)
def rint(builder: Builder, vector: Value) -> Value:
    """The nearest integers, with ties to even."""
    return _intrinsic("rint", builder, vector)


def _reduce(combine: Callable[..., Value], builder: Builder, vector: Value) -> Value:
    while half := vector.type.count // 2:
        vector = combine(builder, *(_shuffle(builder, vector, [*range(at, at + half)]) for at in (0, half)))
    return builder.extract_element(vector, _I32(0))


@_primitive(lambda vector: vector.dtype)
def total(builder: Builder, vector: Value) -> Value:
    return _reduce(partial(_arithmetic, "fadd", "add"), builder, vector)


@_primitive(lambda vector: vector.dtype)
def least(builder: Builder, vector: Value) -> Value:
    return _reduce(minimum, builder, vector)


@_primitive(lambda vector: vector.dtype)
def greatest(builder: Builder, vector: Value) -> Value:
    return _reduce(maximum, builder, vector)


@_primitive(types.int64)
def first_true(builder: Builder, mask: Value) -> Value:
    """The first lane that is set, or 0 if there is none."""
    return builder.zext(builder.and_(builder.cttz(builder.bitcast(mask, _I16), cgutils.false_bit), _I16(15)), _I64)


@_primitive(lambda vector, _: vector.dtype)
def lane(builder: Builder, vector: Value, index: Value) -> Value:
    return builder.extract_element(vector, index)


@_primitive(FLOATS)
def filled(builder: Builder, scalar: Value) -> Value:
    """A float32 vector with the float `scalar` in every lane."""
    return _splat(builder, builder.fptrunc(scalar, ir.FloatType()))


@_primitive(INTS)
def filled_ints(builder: Builder, scalar: Value) -> Value:
    return _splat(builder, builder.trunc(scalar, _I32) if scalar.type.width > 32 else builder.zext(scalar, _I32))


@_primitive(INTS)
def lane_numbers(builder: Builder) -> Value:
    return _vector_of(_I32)([*range(LANES)])


@_primitive(DOUBLES)
def to_doubles(builder: Builder, vector: Value) -> Value:
    return builder.fpext(vector, _vector_of(ir.DoubleType()))


@_primitive(INTS)
def to_ints(builder: Builder, vector: Value) -> Value:
    return builder.fptosi(vector, _vector_of(_I32))


@_primitive(INTS)
def bits_of(builder: Builder, vector: Value) -> Value:
    return builder.bitcast(vector, _vector_of(_I32))


@_primitive(FLOATS)
def from_bits(builder: Builder, vector: Value) -> Value:
    return builder.bitcast(vector, _vector_of(ir.FloatType()))


def _address(builder: Builder, pointer: Value, index: Value, kind: Any) -> Value:
    return builder.bitcast(builder.gep(pointer, [index]), kind.as_pointer())


@_primitive(lambda pointer, _: FLOATS if pointer.dtype == types.float32 else INTS)
def load(builder: Builder, pointer: Value, index: Value) -> Value:
    """The 16 elements from `pointer[index]` on. Integers are extended to 32 bits with zeros."""
    vector = builder.load(_address(builder, pointer, index, _vector_of(pointer.type.pointee)), align=1)
    return builder.zext(vector, _vector_of(_I32)) if _is_integer(vector) else vector


@_primitive(types.void)
def store(builder: Builder, pointer: Value, index: Value, vector: Value) -> None:
    """The inverse of `load`."""
    kind = _vector_of(pointer.type.pointee)
    vector = builder.trunc(vector, kind) if _is_integer(vector) else vector
    builder.store(vector, _address(builder, pointer, index, kind), align=1)


@_primitive(lambda pointer, _: FLOATS if pointer.dtype == types.float32 else INTS)
def gather(builder: Builder, table: Value, indices: Value) -> Value:
    """`table[indices]`, for a table of 32-bit elements."""
    vector = _vector_of(table.type.pointee)(None)
    for i in map(_I32, range(LANES)):
        index = builder.zext(builder.extract_element(indices, i), _I64)
        vector = builder.insert_element(vector, builder.load(builder.gep(table, [index])), i)
    return vector


@_primitive(FLOATS)
def lookup(builder: Builder, table: Value, indices: Value) -> Value:
    """`table[indices % 16]`, for a table of 16 floats. Where the CPU can, it is a shuffle of registers."""
    if "+avx512f" in FEATURES:
        return _call("llvm.x86.avx512.permvar.sf.512", builder, load(builder, table, _I64(0)), indices)
    if "+avx2" not in FEATURES:
        return gather(builder, table, builder.and_(indices, _splat(builder, _I32(15))))

    def halves(vector: Value) -> list[Value]:
        return [_shuffle(builder, vector, [*range(at, at + 8)]) for at in (0, 8)]

    def permuted(half: Value) -> Value:
        low, high = (_call("llvm.x86.avx2.permps", builder, half, each) for each in halves(indices))
        return builder.shuffle_vector(low, high, lane_numbers(builder))

    is_high = builder.icmp_signed("<", builder.shl(indices, _splat(builder, _I32(28))), _splat(builder, _I32(0)))
    return builder.select(is_high, *map(permuted, halves(load(builder, table, _I64(0)))[::-1]))


@_primitive(INTS)
def load_quads(builder: Builder, pointer: Value, index: Value, bits: Value) -> Value:
    """The 64 packed codes from the byte `pointer[index]` on, as four in the low bits of each lane."""
    done, cases = builder.append_basic_block(), {width: builder.append_basic_block() for width in range(2, 9)}
    switch = builder.switch(bits, cases[8])
    builder.position_at_end(done)
    result = builder.phi(_vector_of(_I32))
    for width, block in cases.items():
        switch.add_case(width, block)
        builder.position_at_end(block)
        if 8 % width == 0:
            quads = builder.load(_address(builder, pointer, index, _vector_of(ir.IntType(4 * width))), align=1)
            quads = builder.zext(quads, result.type)
        else:
            data = builder.load(_address(builder, pointer, index, _vector_of(_I8, 8 * width)), align=1)
            places = [min(i * width // 2 + byte, 8 * width - 1) for i in range(LANES) for byte in range(4)]
            quads = builder.bitcast(_shuffle(builder, data, places), result.type)
            quads = builder.lshr(quads, result.type([i * width % 2 * 4 for i in range(LANES)]))
        result.add_incoming(quads, block)
        builder.branch(done)
    builder.position_at_end(done)
    return result


@_primitive(types.void)
def prefetch(builder: Builder, pointer: Value, index: Value) -> None:
    """Start to load the byte `pointer[index]` into the cache. It need not exist."""
    signature = ir.FunctionType(ir.VoidType(), [pointer.type, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [builder.gep(pointer, [index]), _I32(0), _I32(3), _I32(1)])


@_primitive(types.void)
def transpose(builder: Builder, pointer: Value, index: Value) -> None:
    """Transpose the 16 x 16 floats from `pointer[index]` on in place, as four squares that fit AVX2's registers."""
    pointer, kind = builder.gep(pointer, [index]), _vector_of(ir.FloatType(), 8)

    def addresses(row: int, column: int) -> list[Value]:
        return [_address(builder, pointer, _I64((row + i) * LANES + column), kind) for i in range(8)]

    def transposed(rows: list[Value]) -> list[Value]:
        for bit in (4, 2, 1):  # swap this bit of the row's number with the same bit of the column's
            masks = [[j & ~bit | i & bit | 8 * bool(j & bit) for j in range(8)] for i in range(8)]
            rows = [
                builder.shuffle_vector(rows[i & ~bit], rows[i | bit], _vector_of(_I32, 8)(masks[i])) for i in range(8)
            ]
        return rows

    for corners in ([(0, 0)], [(8, 8)], [(0, 8), (8, 0)]):
        squares = [transposed([builder.load(at, align=4) for at in addresses(*corner)]) for corner in corners]
        for (row, column), square in zip(corners, squares, strict=True):
            for at, vector in zip(addresses(column, row), square, strict=True):
                builder.store(vector, at, align=4)


@_primitive(types.CPointer(types.float32))
def as_floats(builder: Builder, pointer: Value) -> Value:
    return builder.bitcast(pointer, ir.FloatType().as_pointer())


@_primitive(types.CPointer(types.uint32))
def as_ints(builder: Builder, pointer: Value) -> Value:
    return builder.bitcast(pointer, _I32.as_pointer())


@_primitive(types.CPointer(types.uint8))
def as_bytes(builder: Builder, pointer: Value) -> Value:
    return builder.bitcast(pointer, _I8.as_pointer())


@_primitive(types.int64)
def load_word(builder: Builder, pointer: Value, index: Value) -> Value:
    """The 8 bytes from `pointer[index]` on."""
    return builder.load(_address(builder, pointer, index, _I64), align=1)


@_primitive(types.void)
def store_word(builder: Builder, pointer: Value, index: Value, word: Value) -> None:
    builder.store(word, _address(builder, pointer, index, _I64), align=1)


@_primitive(types.int64)
def word_of(builder: Builder, vector: Value, half: Value) -> Value:
    """The low bytes of the first (0) or the last (1) eight lanes."""
    return builder.extract_element(builder.bitcast(builder.trunc(vector, _vector_of(_I8)), _vector_of(_I64, 2)), half)


@_primitive(INTS)
def from_words(builder: Builder, first: Value, last: Value) -> Value:
    """The inverse of `word_of`."""
    pair = builder.insert_element(builder.insert_element(_vector_of(_I64, 2)(None), first, _I32(0)), last, _I32(1))
    return builder.zext(builder.bitcast(pair, _vector_of(_I8)), _vector_of(_I32))


SCRATCH_FLOATS = 2048


@_primitive(types.CPointer(types.float32))
def scratch(builder: Builder) -> Value:
    """SCRATCH_FLOATS uninitialized floats on the stack."""
    pointer = cgutils.alloca_once(builder, ir.FloatType(), SCRATCH_FLOATS)
    pointer.align = 64
    return pointer


@_primitive(types.CPointer(types.float32))
def allocate(builder: Builder, count: Value) -> Value:
    """`count` uninitialized floats on the stack, until the loop returns."""
    pointer = builder.alloca(ir.FloatType(), count)
    pointer.align = 64
    return pointer


@_primitive(lambda pointer, _: pointer)
def advanced(builder: Builder, pointer: Value, count: Value) -> Value:
    """The address of `pointer[count]`."""
    return builder.gep(pointer, [count])
