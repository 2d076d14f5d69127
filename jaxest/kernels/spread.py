"""The norm of y about its weighted mean: the root of the total sum of squares in R²."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxest.kernels.batches import batch_shape
from jaxest.kernels.dense import finite, inner
from jaxest.kernels.primitive import BatchedPrimitive
from jaxest.kernels.route import Route
from jaxest.kernels.sums import abs2, norm, row_sums, total, trailing
from jaxest.kernels.types import Rows, used, weighted


def spread(rows: Rows, constant: Array | None) -> Array:
    """`constant` is the column of ones, if whitening has changed it."""
    return _spread(Rows(constant, rows.y, rows.weights, rows.mask), rows.y.ndim - 1)[0]  # type: ignore[arg-type]


def _implementation(rows: Rows, ndim: int, route: Route) -> tuple[Array, Array]:
    dtype = route.working_dtype(rows.y)

    def sums(block: Rows) -> list[Array]:
        w = block.weight(dtype)
        one = jnp.ones((), dtype) if block.X is None else block.X.astype(dtype)
        return [weighted(w, jnp.conj(one) * used(w, block.y)), weighted(w, abs2(one))]

    moment, weight = row_sums(sums, rows, ndim)
    mean = moment / weight

    def deviations(block: Rows) -> Array:
        w = block.weight(dtype)
        deviation = used(w, block.y - weighted(block.X, trailing(mean, block.y)))
        return deviation if block.weights is None else jnp.sqrt(w) * deviation  # type: ignore[arg-type]

    real = jnp.finfo(rows.y.dtype).dtype
    return norm(deviations, rows, ndim).astype(real), mean.astype(rows.y.dtype)


def _shapes(rows: Rows, ndim: int) -> tuple[Any, Any]:
    batch, dtype = batch_shape(rows, ndim), rows.y.dtype
    return jax.ShapeDtypeStruct(batch, jnp.finfo(dtype).dtype), jax.ShapeDtypeStruct(batch, dtype)


def _tangents(rows: Rows, d_rows: Any, result: tuple[Array, Array]) -> tuple[Array, Array]:
    live = (result[0] > 0) & jnp.isfinite(result[0])
    size, mean = jnp.where(live, result[0], 1)[..., None], finite(result[1])[..., None]
    w = rows.weight(rows.y.dtype)
    w = jnp.where(live[..., None], 1 if w is None else w, 0).astype(size.dtype)
    one = jnp.ones((), rows.y.dtype) if rows.X is None else rows.X
    deviation = used(w, rows.y) - mean * one

    changes = [] if d_rows.y is None else [w * used(w, d_rows.y)]
    changes += [] if d_rows.X is None else [-w * mean * d_rows.X]
    reweighted = [] if d_rows.weights is None else [used(w, d_rows.weights) * deviation]
    d_size = inner(deviation / size, total(changes + [term / 2 for term in reweighted]))
    pull = jnp.conj(one) * total(changes + reweighted)
    pull += 0 if d_rows.X is None else jnp.conj(d_rows.X) * w * deviation
    d_mean = pull.sum(-1) / jnp.where(live, (w * abs2(one)).sum(-1), 1)
    return jnp.where(live, d_size, 0), jnp.where(live, d_mean, 0)


_spread = BatchedPrimitive("jaxest_spread", _implementation, _shapes, _tangents)
