"""SIMD values for Numba, with a problem per lane, and the arithmetic of `core.entries` on them.

Each function is typed and lowered directly. An `overload` would run Numba's whole compiler once
for every function and type, which takes several times as long.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from jaxest.core import entries
from jaxest.core.cpu.target import lane_count

I32 = ir.IntType(32)
Builder = Any
Value = Any  # of LLVM


class Lanes(types.Type):
    """An entry or, with a height above 1, a column. With `flags`, conditions on such values."""

    def __init__(self, dtype: np.dtype, height: int = 1, flags: bool = False) -> None:
        self.number, self.height, self.flags = np.dtype(dtype), height, flags
        self.real, self.parts = np.finfo(dtype).dtype, 2 if self.number.kind == "c" else 1
        super().__init__(f"{'Flags' if flags else 'Lanes'}_{self.number.char}{height}")

    @property
    def vector(self) -> Any:
        element = ir.FloatType() if self.real == np.float32 else ir.DoubleType()
        return ir.VectorType(ir.IntType(1) if self.flags else element, lane_count(self.real))


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.ArrayType(lanes.vector, lanes.height * lanes.parts))


def define(function: Any, typer: Callable[..., Any], lower: Any, *patterns: Any) -> None:
    """Teach Numba a function. `typer` gives the type of its result, or None for other arguments."""

    class Template(AbstractTemplate):
        key = staticmethod(function)

        def generic(self, args: Any, keywords: Any) -> Any:
            result = typer(*args)
            return None if result is None else result(*args)

    infer_global(function, types.Function(Template))
    for pattern in patterns:
        lower_builtin(function, *pattern)(lower)


def builtin(result: Any, name: Any = None) -> Callable[[Any], Any]:
    """Make `emit(builder, argument types, *arguments)` a function that Numba can call.

    It is called by its own name, or as the function of `core.entries` that is given.
    """

    def register(emit: Any) -> Any:
        def lower(context: Any, builder: Builder, signature: Any, args: Any) -> Value:
            value = emit(builder, signature.args, *args)
            return context.get_dummy_value() if value is None else value

        typer = (lambda *_: result) if isinstance(result, types.Type) else result
        define(name or emit, typer, lower, [types.VarArg(types.Any)])
        return emit

    return register


class Number(NamedTuple):
    """One row of a value while its code is emitted. `im` is None unless it is complex."""

    re: Value
    im: Value = None

    def map(self, function: Callable[[Value], Value]) -> "Number":
        return Number(*(function(part) for part in self if part is not None))


def splat(builder: Builder, vector: Any, scalar: Value) -> Value:
    first = builder.insert_element(vector(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, vector.count)(None))


def unpack(builder: Builder, kind: Any, value: Value, like: Lanes) -> list[Number]:
    """The rows of a value. A Python number counts as the same in every lane."""
    if not isinstance(kind, Lanes):
        vector = Lanes(like.real).vector
        convert = builder.sitofp if isinstance(kind, types.Integer) else builder.fptrunc
        return [Number(splat(builder, vector, convert(value, vector.element)))]
    vectors = [builder.extract_value(value, i) for i in range(kind.height * kind.parts)]
    return [Number(*vectors[i : i + kind.parts]) for i in range(0, len(vectors), kind.parts)]


def vectors_of(rows: list[Number], parts: int) -> list[Value]:
    return [row.re.type(None) if v is None else v for row in rows for v in row[:parts]]


def llvm_call(builder: Builder, name: str, *args: Value) -> Value:
    """One of LLVM's functions whose arguments and result have one vector type."""
    vector = args[0].type
    name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
    signature = ir.FunctionType(vector, [vector] * len(args))
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _operation(
    function: Any, arity: int, real: bool = False, flags: bool = False, reduces: bool = False
) -> Callable[[Any], Any]:
    """Define a function row by row, or if it `reduces`, from lists of rows to one row."""

    def typer(*args: Any) -> Lanes | None:
        values = [a for a in args if isinstance(a, Lanes)]
        if not values or not all(isinstance(a, Lanes | types.Number) for a in args):
            return None
        dtype = np.result_type(*(value.real if real or flags else value.number for value in values))
        return Lanes(dtype, 1 if reduces else max(value.height for value in values), flags)

    def register(emit: Any) -> Any:
        def lower(context: Any, builder: Builder, signature: Any, args: Any) -> Value:
            result = signature.return_type
            columns = [unpack(builder, *a, result) for a in zip(signature.args, args, strict=True)]
            if reduces:
                rows = [emit(builder, *columns)]
            else:
                rows = [
                    emit(builder, *(column[i % len(column)] for column in columns))
                    for i in range(result.height)
                ]
            return cgutils.pack_array(builder, vectors_of(rows, result.parts))

        patterns = itertools.product([Lanes, types.Number], repeat=arity)
        define(function, typer, lower, *(pattern for pattern in patterns if Lanes in pattern))
        return emit

    return register


def _partwise(function: Callable[[Value, Value], Value], a: Number, b: Number) -> Number:
    parts = 1 if a.im is None and b.im is None else 2
    return Number(*map(function, vectors_of([a], parts), vectors_of([b], parts)))


@_operation(operator.add, 2)
def _add(builder: Builder, a: Number, b: Number) -> Number:
    return _partwise(functools.partial(builder.fadd, flags=["contract"]), a, b)


@_operation(operator.sub, 2)
def _subtract(builder: Builder, a: Number, b: Number) -> Number:
    return _partwise(functools.partial(builder.fsub, flags=["contract"]), a, b)


@_operation(operator.neg, 1)
def _negative(builder: Builder, a: Number) -> Number:
    return a.map(builder.fneg)


@_operation(entries.conj, 1)
def _conj(builder: Builder, a: Number) -> Number:
    return a if a.im is None else Number(a.re, builder.fneg(a.im))


@_operation(operator.mul, 2)
def _multiply_add(builder: Builder, a: Number, b: Number, total: Number | None = None) -> Number:
    sums = [None, None] if total is None else list(total)
    for (i, x), (j, y) in itertools.product(enumerate(a), enumerate(b)):
        if x is not None and y is not None:
            x, part = builder.fneg(x) if i and j else x, i ^ j
            sums[part] = (
                builder.fmul(x, y, flags=["contract"])
                if sums[part] is None
                else llvm_call(builder, "fmuladd", x, y, sums[part])
            )
    return Number(*sums)


@_operation(operator.truediv, 2)
def _divide(builder: Builder, a: Number, b: Number) -> Number:
    assert b.im is None, "only real divisors are defined"
    return a.map(lambda part: builder.fdiv(part, b.re))


@_operation(entries.less, 3)
def _less(builder: Builder, c: Number, s: Number, a: Number) -> Number:
    return _multiply_add(builder, _negative(builder, s), a, c)


def _tree(function: Callable[[Any, Any], Any], terms: list[Any]) -> Any:
    half = len(terms) // 2
    return (
        function(_tree(function, terms[:half]), _tree(function, terms[half:])) if half else terms[0]
    )


@_operation(entries.dot, 2, reduces=True)
def _dot(builder: Builder, a: list[Number], c: list[Number]) -> Number:
    # Several sums at once hide the latency of each, and round less.
    sums: list[Any] = [None] * min(len(a), 4 if a[0].im is None else 2)
    for i, (x, y) in enumerate(zip(a, c, strict=True)):
        sums[i % len(sums)] = _multiply_add(builder, _conj(builder, x), y, sums[i % len(sums)])
    return _tree(functools.partial(_add, builder), sums)


@_operation(entries.squares, 1, real=True, reduces=True)
def _squares(builder: Builder, a: list[Number]) -> Number:
    parts = [Number(part) for row in a for part in row if part is not None]
    return _dot(builder, parts, parts)


_operation(entries.abs2, 1, real=True)(lambda builder, a: _squares(builder, [a]))
_operation(entries.real, 1, real=True)(lambda builder, a: Number(a.re))
_operation(entries.full, 2)(lambda builder, like, value: value)
_operation(entries.sqrt, 1)(lambda builder, a: Number(llvm_call(builder, "sqrt", a.re)))
_operation(entries.where, 3)(
    lambda builder, flag, a, b: _partwise(functools.partial(builder.select, flag.re), a, b)
)
_operation(operator.invert, 1, flags=True)(lambda builder, a: a.map(builder.not_))
_operation(operator.and_, 2, flags=True)(lambda builder, a, b: _partwise(builder.and_, a, b))
_operation(operator.or_, 2, flags=True)(lambda builder, a, b: _partwise(builder.or_, a, b))


def _compare(symbol: str, builder: Builder, a: Number, b: Number) -> Number:
    compare = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
    return Number(compare(symbol, a.re, b.re))


for _name, _symbol in {"lt": "<", "gt": ">", "eq": "==", "ne": "!="}.items():
    _operation(getattr(operator, _name), 2, flags=True)(functools.partial(_compare, _symbol))


def _limits(vector: Value) -> Any:
    return np.finfo(np.float32 if isinstance(vector.type.element, ir.FloatType) else np.float64)


def _as_bits(builder: Builder, vector: Value) -> Value:
    integers = ir.VectorType(ir.IntType(_limits(vector).bits), vector.type.count)
    return builder.bitcast(vector, integers)


def _constant(like: Value, value: float) -> Value:
    return like.type([value] * like.type.count)


@_operation(entries.larger, 2)
def _larger(builder: Builder, a: Number, b: Number) -> Number:
    # As unsigned integers, the bits have the numbers' order, with NaN last.
    bits = llvm_call(builder, "umax", _as_bits(builder, a.re), _as_bits(builder, b.re))
    return Number(builder.bitcast(bits, a.re.type))


@_operation(entries.magnitude, 1, real=True)
def _magnitude(builder: Builder, a: Number) -> Number:
    re, im = a.map(functools.partial(llvm_call, builder, "fabs"))
    return Number(re) if im is None else _larger(builder, Number(re), Number(im))


@_operation(entries.unit, 1)
def _unit(builder: Builder, size: Number) -> Number:
    bits, limits = _as_bits(builder, size.re), _limits(size.re)
    one, top = 1 << limits.nmant, (2 * limits.maxexp - 1) << limits.nmant
    exponent = llvm_call(
        builder, "umax", builder.and_(bits, _constant(bits, top)), _constant(bits, one)
    )
    exponent = llvm_call(builder, "umin", exponent, _constant(bits, top - 2 * one))
    return Number(builder.bitcast(builder.sub(_constant(bits, top - one), exponent), size.re.type))


@_operation(entries.log, 1)
def _log(builder: Builder, a: Number) -> Number:
    """LLVM would call the C library for each lane. This is e log 2 + 2 atanh((m − 1) / (m + 1))."""
    limits, mantissa, exponent = _limits(a.re), a.re, _constant(a.re, 0.0)
    for _ in range(2):  # a subnormal number takes two steps
        scale = _unit(builder, Number(builder.fmul(mantissa, _constant(a.re, 2**0.5)))).re
        bits = _as_bits(builder, scale)
        biased = builder.sitofp(builder.lshr(bits, _constant(bits, limits.nmant)), a.re.type)
        exponent = builder.fadd(
            exponent, builder.fsub(_constant(a.re, limits.maxexp - 1.0), biased)
        )
        mantissa = builder.fmul(mantissa, scale)
    one = _constant(a.re, 1.0)
    s = builder.fdiv(builder.fsub(mantissa, one), builder.fadd(mantissa, one))
    series, square = _constant(a.re, 0.0), builder.fmul(s, s)
    for power in reversed(range(1, limits.nmant // 2, 2)):
        series = llvm_call(builder, "fmuladd", series, square, _constant(a.re, 2 / power))
    whole = builder.fmul(exponent, _constant(a.re, math.log(2)))
    return Number(llvm_call(builder, "fmuladd", series, s, whole))


@_operation(entries.total, 1, reduces=True)
def _total(builder: Builder, a: list[Number]) -> Number:
    return _tree(functools.partial(_add, builder), a)


@_operation(entries.peak, 1, real=True, reduces=True)
def _peak(builder: Builder, a: list[Number]) -> Number:
    return _tree(functools.partial(_larger, builder), [_magnitude(builder, row) for row in a])


@_operation(entries.is_nan, 1, flags=True)
def _is_nan(builder: Builder, a: Number) -> Number:
    return Number(builder.fcmp_unordered("uno", a.re, a.re if a.im is None else a.im))


@_operation(entries.times_or_zero, 2)
def _times_or_zero(builder: Builder, weight: Number, a: Number) -> Number:
    zero = weight.re.type(None)
    in_use = builder.fcmp_unordered("!=", weight.re, zero)
    return a.map(lambda part: builder.select(in_use, builder.fmul(weight.re, part), zero))


def _of_precision(name: str) -> Any:
    return lambda context, builder, signature, args: ir.DoubleType()(
        float(getattr(np.finfo(signature.args[0].real), name))
    )


define(entries.epsilon, lambda like: types.float64, _of_precision("eps"), [Lanes])
define(entries.tiny, lambda like: types.float64, _of_precision("tiny"), [Lanes])


def _lane_bits(builder: Builder, flags: Value) -> Value:
    vector = builder.extract_value(flags, 0)
    return builder.zext(builder.bitcast(vector, ir.IntType(vector.type.count)), ir.IntType(64))


def _any_of(context: Any, builder: Builder, signature: Any, args: Any) -> Value:
    return cgutils.is_not_null(builder, _lane_bits(builder, args[0]))


define(entries.any_of, lambda flags: types.boolean, _any_of, [Lanes])


# The rest is for the CPU's drivers alone.


@builtin(types.int64)
def lane_bits(builder: Builder, kinds: Any, flags: Value) -> Any:
    """Bit l is the condition in lane l."""
    return _lane_bits(builder, flags)


def _across_lanes(function: Any, builder: Builder, a: Number) -> Number:
    count = a.re.type.count
    for bit in range(count.bit_length() - 1):
        partners = ir.VectorType(I32, count)([i ^ 1 << bit for i in range(count)])
        swapped = Number(*(builder.shuffle_vector(v, v, partners) for v in a if v is not None))
        a = function(builder, a, swapped)
    return a


def _emitted(emit: Any) -> Any:
    """A function that only Numba can call."""
    return _operation(emit, 1)(emit)


sum_of_lanes = _emitted(lambda builder, a: _across_lanes(_add, builder, a))
largest_lane = _emitted(lambda builder, a: _across_lanes(_larger, builder, a))
