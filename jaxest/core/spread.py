"""The norm of y about its weighted mean: the root of the total sum of squares in R²."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxest.core.batches import batch_shape, map_chunks, take
from jaxest.core.dense import finite, inner
from jaxest.core.primitive import BatchedPrimitive
from jaxest.core.route import Route
from jaxest.core.sums import abs2, long_length, total
from jaxest.core.types import Rows, used, weighted


def spread(rows: Rows, constant: Array | None) -> Array:
    """`constant` is the column of ones, if whitening has changed it."""
    return _spread(Rows(constant, rows.y, rows.weights, rows.mask), rows.y.ndim - 1)[0]  # type: ignore[arg-type]


def _implementation(rows: Rows, ndim: int, route: Route) -> tuple[Array, Array]:
    batch, dtype = batch_shape(rows, ndim), rows.y.dtype

    def chunk(start: Array, count: int) -> tuple[Array, Array]:
        part = take(rows, batch, start, count)
        w, y = part.weight(dtype), part.y
        one = jnp.ones((1, y.shape[-1]), dtype) if part.X is None else part.X
        moment = weighted(w, used(w, y) if part.X is None else jnp.conj(one) * used(w, y)).sum(-1)
        weight = weighted(w, abs2(one)).sum(-1)
        mean, root = moment / weight, None if part.weights is None or w is None else jnp.sqrt(w)
        size = long_length(lambda: weighted(root, used(w, y - weighted(part.X, mean[:, None]))))
        constant = size < 16 * jnp.finfo(dtype).eps * abs(mean) * jnp.sqrt(weight)
        return jnp.where(constant, 0, size), mean

    limit = route.chunk_bytes // (2 * dtype.itemsize * rows.y.shape[-1])
    size, mean = map_chunks(chunk, math.prod(batch), limit)
    return size.reshape(batch), mean.reshape(batch)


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
