"""A triangle that takes in rows for ever, without its rounding building up.

It is kept as the sum of a high and a low part. Once it is large, new rows change it by little, and
that change is known to its own precision. So only the additions need more digits.
"""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxest.core import linalg
from jaxest.core.arrays import constant, joined, namespace, trailing
from jaxest.core.compress import square_triangle
from jaxest.core.x64 import in_double

Pair = tuple[Array, Array]  # the high part and the low part


def add(pair: Pair, term: Array) -> Pair:
    """Kahan's summation."""
    high, term = pair[0], pair[1] + term
    new = high + term
    return new, constant(term - (new - high))


def decayed(pair: Pair, log_factor: Array) -> Pair:
    """Times a factor per problem. One that is close to 1 makes a small change."""
    xp, log_factor = namespace(*pair), trailing(log_factor, pair[0])
    (high, low), slight = pair, log_factor > -1
    kept = xp.where(slight, 1, xp.exp(log_factor))
    change = xp.where(slight, xp.expm1(log_factor), 0)
    return add((high * kept, low * xp.exp(log_factor)), high * change)


def absorbed(triangle: Pair, rows: Array) -> Pair:
    """The square triangle of [X 1 y], with as many further rows."""
    return (_absorbed if namespace(rows) is np else _differentiable)(triangle, rows)  # type: ignore[no-any-return]


def _absorbed(triangle: Pair, rows: Array) -> Pair:
    xp = namespace(rows)
    peaks = xp.maximum(abs(triangle[0]), abs(rows)).max(-2, keepdims=True)
    scale = xp.maximum(peaks, np.finfo(peaks.dtype).tiny ** 0.9)  # keeps the squares in range
    scale = xp.ldexp(xp.ones_like(scale), xp.frexp(scale)[1] - 1)
    return add(triangle, linalg.absorption(triangle[0] / scale, rows / scale) * scale)


_differentiable = jax.custom_jvp(_absorbed)


@_differentiable.defjvp
def _absorbed_jvp(primals: Any, tangents: Any) -> Any:
    """By the rule of `compress`. Double precision then takes the place of the careful additions."""

    def plainly(triangle: Pair, rows: Array) -> Pair:
        A = joined([triangle[0] + triangle[1], rows], -2)
        T = square_triangle(A)
        precision = np.finfo(primals[1].dtype)
        parts = (
            jax.lax.reduce_precision(a, precision.nexp, precision.nmant) for a in (T.real, T.imag)
        )
        return T, constant(T - jax.lax.complex(*parts) if T.dtype.kind == "c" else T - next(parts))

    return jax.jvp(lambda *a: in_double(plainly, *a, like=primals[1].dtype), primals, tangents)
