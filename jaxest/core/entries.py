"""The arithmetic that `algebra`, `rank` and `steps` are written in.

An entry is one number per problem, and a column is a few entries, one per row of a block. These
definitions are the ones that JAX traces, and they keep to what Mosaic GPU can lower: a real entry
is an array, and a complex one a pair of them. `cpu/lanes.py` gives Numba the same functions on SIMD
values.
"""

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Entry = Any
Real = Annotated[Entry, "real"]
Condition = Annotated[Entry, "boolean"]
Matrix = Any  # of entries, with a `shape` and `M[i, j]`. One of a single row also has `M[j]`.
Block = Any  # (columns, rows): `A[j]` is column j, and `A[j, i]` its entry in row i


class Part(NamedTuple):
    """A matrix that lies inside another, from that one's entry (i, j) on."""

    of: str
    i: int
    j: int
    shape: tuple[int, int]
    # On the CPU, only loads and stores follow these. (1, 1) is one row down and one column along.
    row_step: tuple[int, int] = (1, 0)
    column_step: tuple[int, int] = (0, 1)


@jax.tree_util.register_dataclass
@dataclass
class Complex:
    real: Any
    imag: Any

    def __add__(self, other: Any) -> "Complex":
        if isinstance(other, Complex):
            return Complex(self.real + other.real, self.imag + other.imag)
        return Complex(self.real + other, self.imag)

    def __neg__(self) -> "Complex":
        return Complex(-self.real, -self.imag)

    def __sub__(self, other: Any) -> "Complex":
        return self + -other

    def __rsub__(self, other: Any) -> "Complex":
        return -self + other

    def __mul__(self, other: Any) -> "Complex":
        a, b = self.real, self.imag
        if isinstance(other, Complex):
            return Complex(a * other.real - b * other.imag, a * other.imag + b * other.real)
        return Complex(a * other, b * other)

    def __truediv__(self, other: Real) -> "Complex":
        return Complex(self.real / other, self.imag / other)

    __radd__, __rmul__ = __add__, __mul__


def _by_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of entries, applied to each row if an argument is a column."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if not any(isinstance(a, Column) for a in args):
            return function(*args)
        columns = (a.rows if isinstance(a, Column) else itertools.repeat(a) for a in args)
        return Column(list(map(function, *columns)))

    return call


@dataclass(eq=False)
class Column:
    rows: list[Entry]

    __lt__, __or__, __ne__ = (_by_rows(f) for f in (operator.lt, operator.or_, operator.ne))  # type: ignore[assignment]


def _parts(a: Entry) -> list[Any]:
    return [a.real, a.imag] if isinstance(a, Complex) else [a]


def _rows(a: Any) -> list[Entry]:
    return a.rows if isinstance(a, Column) else [a]


def column(M: Matrix, j: int) -> Column:
    """Of a matrix that has as many rows as a block."""
    return Column([M[i, j] for i in range(M.shape[0])])


@_by_rows
def where(condition: Condition, a: Entry, b: Entry) -> Entry:
    pairs = itertools.zip_longest(_parts(a), _parts(b), fillvalue=0.0)
    parts = [jnp.where(condition, *pair) for pair in pairs]
    return Complex(*parts) if len(parts) == 2 else parts[0]


def any_of(condition: Condition) -> bool:
    """Whether it may hold for any of the problems. This only ever saves work."""
    return True


def full(like: Entry, value: float) -> Entry:
    return jnp.full_like(real(like), value)


def epsilon(like: Entry) -> float:
    return float(np.finfo(real(like).dtype).eps)


def tiny(like: Entry) -> float:
    return float(np.finfo(real(like).dtype).tiny)


def real(a: Entry) -> Real:
    return _parts(a)[0]


def conj(a: Entry) -> Entry:
    return Complex(a.real, -a.imag) if isinstance(a, Complex) else a


def abs2(a: Entry) -> Real:
    return functools.reduce(operator.add, [part * part for part in _parts(a)])


@_by_rows
def is_nan(a: Entry) -> Condition:
    return functools.reduce(operator.or_, [part != part for part in _parts(a)])


@_by_rows
def sqrt(a: Real) -> Real:
    """From the reciprocal root, which is a GPU's own instruction, by a step of Newton's method."""
    inverse = lax.rsqrt(a)
    root = a * inverse
    better = root + (a - root * root) * (0.5 * inverse)
    return where((inverse == 0.0) | (abs(inverse) == np.inf), a, better)


def log(a: Real) -> Real:
    """Of a positive, finite number."""
    return lax.log(a)


def magnitude(a: Entry) -> Real:
    """|a| to within √2, without a square that could overflow."""
    return functools.reduce(larger, map(abs, _parts(a)))


def larger(a: Real, b: Real) -> Real:
    """Of two numbers that are not negative; NaN if either is."""
    return jnp.maximum(a, b)


def unit(size: Real) -> Real:
    """The power of two that brings a size close to 1. Multiplying by it is exact."""
    limits = np.finfo(size.dtype)
    one, top = 1 << limits.nmant, (2 * limits.maxexp - 1) << limits.nmant
    bits = lax.bitcast_convert_type(size, np.dtype(f"int{limits.bits}"))
    exponent = jnp.minimum(jnp.maximum(bits & top, one), top - 2 * one)
    return lax.bitcast_convert_type(top - one - exponent, size.dtype)


@_by_rows
def less(c: Entry, s: Entry, a: Entry) -> Entry:
    return c - s * a


@_by_rows
def times_or_zero(weight: Real, a: Entry) -> Entry:
    """The product, but 0 for a weight of 0 whatever a is."""
    return where(weight != 0.0, weight * a, 0.0)


def total(a: Column) -> Entry:
    return functools.reduce(operator.add, a.rows)


def dot(a: Column, c: Column) -> Entry:
    return total(Column([conj(x) * y for x, y in zip(a.rows, c.rows, strict=True)]))


def squares(a: Column) -> Real:
    return total(Column(list(map(abs2, a.rows))))


def peak(a: Column) -> Real:
    """The largest magnitude in a column."""
    return functools.reduce(larger, map(magnitude, _rows(a)))
