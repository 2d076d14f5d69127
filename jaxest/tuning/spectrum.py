"""A response in the basis of its design's left singular vectors."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxest.core import linalg
from jaxest.core.arrays import abs2, hermitian
from jaxest.core.batches import batch_shape, map_chunks, take
from jaxest.core.primitive import BatchedPrimitive
from jaxest.core.route import Route
from jaxest.core.sums import column_sum
from jaxest.tuning import small

ROTATED = 8  # up to this order, rotations across the batch beat a library call per problem
SWEEPS = 30  # convergence is quadratic, and takes about five


def spectrum(X: Array, y: Array) -> tuple[Array, Array]:
    """The eigenvalues of XXᴴ for a square X, in any order, and |y|² along each eigenvector."""
    return _spectrum((X, y), 0)


def _implementation(operands: tuple[Array, Array], ndim: int, route: Route) -> tuple[Array, Array]:
    (X, y), batch, q = operands, batch_shape(operands, ndim), operands[0].shape[-1]
    if q > ROTATED or math.prod(batch) < small.LANES:
        gains, vectors = linalg.eigh(X @ hermitian(X))
        squares = abs2((jnp.conj(vectors) * y[..., None]).sum(-2))
        return jnp.broadcast_to(gains, squares.shape), squares

    def chunk(start: Array, count: int) -> tuple[Array, Array]:
        X, y = (
            jnp.broadcast_to(a, (count, *a.shape[1:])) for a in take(operands, batch, start, count)
        )
        rows = [jnp.concatenate([X[:, i].T, y[None, :, i]]) for i in range(q)]
        rows = _orthogonalised(rows, route)
        gains = [_inner(row, row).real for row in rows]
        return jnp.stack(gains, -1), jnp.stack([abs2(row[-1]) for row in rows], -1)

    results = map_chunks(chunk, math.prod(batch), route.chunk_bytes // (64 * q * q))
    return jax.tree.map(lambda x: x.reshape(*batch, q), results)


def _inner(a: Array, b: Array) -> Array:
    return column_sum(a[:-1] * jnp.conj(b[:-1]))


def _orthogonalised(rows: list[Array], route: Route) -> list[Array]:
    """One-sided Jacobi on batch-last rows, whose last entries are carried along."""
    q, eps = len(rows), jnp.finfo(rows[0].dtype).eps
    size = sum(_inner(row, row).real for row in rows)
    unit = jnp.where(size > 0, size, 1)

    def tangent(a: Array, b: Array) -> Array:
        """Of the smaller angle that makes the rows orthogonal. 0 where they are, to rounding."""
        overlap, aa, bb = (_inner(*pair) / unit for pair in ((a, b), (a, a), (b, b)))
        gap = (aa - bb).real / 2
        root = abs(gap) + jnp.sqrt(gap * gap + abs2(overlap))
        settled = abs2(overlap) <= eps**2 * (16 * (aa * bb).real + eps)
        return jnp.where(settled, 0, overlap / jnp.copysign(root, gap))

    def rotated(a: Array, b: Array, t: Array, cosine: Array) -> tuple[Array, Array]:
        return cosine * (a + t * b), cosine * (b - jnp.conj(t) * a)

    # A round robin: each round turns disjoint pairs, and then every row but one moves a seat.
    def play(state: tuple[list[Array], Array, Array]) -> tuple[list[Array], Array, Array]:
        rows, rounds, quiet_rounds = list(state[0]), *state[1:]
        turned = jnp.zeros(())
        for i in range(q // 2):
            j = q - 1 - i
            t = small.unfused(route, tangent, rows[i], rows[j])
            cosine = small.unfused(route, lambda t: lax.rsqrt(1 + abs2(t)), t)
            rows[i], rows[j] = rotated(rows[i], rows[j], t, cosine)
            turned += jnp.where(abs2(t) > eps, 1.0, 0).sum()
        fixed = 1 - q % 2
        rows = [*rows[:fixed], rows[-1], *rows[fixed:-1]]
        return rows, rounds + 1, jnp.where(turned > 0, 0, quiet_rounds + 1)

    if q == 1:
        return rows
    sweep, start = q - 1 + q % 2, (rows, jnp.array(0), jnp.array(0))
    return lax.while_loop(lambda s: (s[2] < sweep) & (s[1] < SWEEPS * sweep), play, start)[0]


def _shapes(operands: Any, ndim: int) -> tuple[Any, Any]:
    X = operands[0]
    shape = (*batch_shape(operands, ndim), X.shape[-1])
    return (jax.ShapeDtypeStruct(shape, jnp.finfo(X.dtype).dtype),) * 2


_spectrum = BatchedPrimitive("jaxest_spectrum", _implementation, _shapes)
