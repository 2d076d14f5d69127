"""The arithmetic that `algebra` and `rank` are written in.

An entry is one number per problem, and a column is a few entries, one per row of a block. These
definitions take JAX arrays, with a column's rows on the first axis. `cpu/lanes.py` gives Numba the
same functions on SIMD values.
"""

from typing import Annotated, Any

import jax.numpy as jnp

Entry = Any
Real = Annotated[Entry, "real"]
Condition = Annotated[Entry, "boolean"]
Column = Any
Matrix = Any  # of entries, with a `shape` and `M[i, j]`. One of a single row also has `M[j]`.
Block = Any  # (columns, rows): `A[j]` is column j, and `A[j, i]` its entry in row i


def where(condition: Entry, a: Entry, b: Entry) -> Entry:
    return jnp.where(condition, a, b)


def any_of(condition: Entry) -> Any:
    """Whether it holds for any of the problems."""
    return jnp.any(condition)


def full(like: Entry, value: float) -> Entry:
    return jnp.full_like(like, value)


def epsilon(like: Entry) -> float:
    return float(jnp.finfo(like.dtype).eps)


def tiny(like: Entry) -> float:
    return float(jnp.finfo(like.dtype).tiny)


def real(a: Entry) -> Entry:
    return jnp.real(a)


def conj(a: Entry) -> Entry:
    return jnp.conj(a)


def abs2(a: Entry) -> Entry:
    return jnp.real(jnp.conj(a) * a)


def sqrt(a: Entry) -> Entry:
    return jnp.sqrt(a)


def log(a: Entry) -> Entry:
    """Of a positive, finite number."""
    return jnp.log(a)


def magnitude(a: Entry) -> Entry:
    """|a| to within √2, without a square that could overflow."""
    return jnp.maximum(abs(jnp.real(a)), abs(jnp.imag(a)))


def larger(a: Entry, b: Entry) -> Entry:
    """Of two numbers that are not negative; NaN if either is."""
    return jnp.maximum(a, b)


def unit(size: Entry) -> Entry:
    """The power of two that brings a size close to 1. Multiplying by it is exact."""
    limit = jnp.finfo(size.dtype).maxexp - 2
    return jnp.ldexp(jnp.ones_like(size), jnp.clip(1 - jnp.frexp(size)[1], -limit, limit))


def less(c: Column, s: Entry, a: Column) -> Column:
    return c - s * a


def dot(a: Column, c: Column) -> Entry:
    return (jnp.conj(a) * c).sum(0)


def squares(a: Column) -> Entry:
    return abs2(a).sum(0)
