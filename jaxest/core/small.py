"""Algebra on many small matrices, stored batch-last so that it vectorises over the problems."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxest.core.route import Route
from jaxest.core.sums import abs2, total

UNROLLED = 20  # past this order, library calls are as fast and compile sooner
LANES = 16  # and so they are for fewer problems than this


def adjoint(a: Array) -> Array:
    return jnp.conj(a.swapaxes(0, 1))


def column_sum(a: Array) -> Array:
    """The sum over the first axis. Written out, it fuses and vectorises where a reduction won't."""
    return total(list(a)) if len(a) <= UNROLLED else a.sum(0)


def diagonal(a: Array) -> Array:
    p = len(a)
    if p > UNROLLED:  # these are stored batch-first, and a reshape would transpose them
        return jnp.real(jnp.diagonal(a)).T
    return jnp.real(a.reshape(p * p, -1)[:: p + 1])


def product(a: Array, b: Array, route: Route) -> Array:
    """(i, k, batch) times (k, j, batch)."""
    if len(b) > UNROLLED or max(a.shape[-1], b.shape[-1]) < LANES:
        return jnp.einsum("ikb,kjb->ijb", a, b)
    return route.apart(lambda a, b: total(a[:, k, None] * b[k] for k in range(len(b))), a, b)


def apply(a: Array, v: Array, route: Route) -> Array:
    """(i, k, batch) times (k, batch)."""
    return product(a, v[:, None], route)[:, 0]


def squared_norm(upper: Array, scales: Array) -> Array:
    """The squared 2-norm of a triangle with scaled rows, from below, by power iteration."""
    a, d = upper.T, scales.T[:, None]
    start = abs(diagonal(upper) * scales).argmax(0)  # the column that closes a near dependence
    v = jnp.take_along_axis(a, start[:, None, None], axis=1) * d
    for step in range(2):
        u = (jnp.conj(a) * (d * v)).sum(2, keepdims=True)
        v = v if step else (a * u).sum(1, keepdims=True) * d
    return abs2(u).sum((1, 2)) / abs2(v).sum((1, 2))


class Cholesky(NamedTuple):
    """The factorisation G = RᴴR, and the solution of Gz = g. NaN or inf unless G is definite."""

    inverse: Callable[[], Array]  # builds R⁻¹, which the solution does not need
    solution: Array  # z
    variances: Array  # the diagonal of G⁻¹
    explained: Array  # gᴴz
    logdet: Array  # of G


def cholesky(gram: Array, moment: Array, route: Route) -> Cholesky:
    p, count = len(gram), max(gram.shape[-1], moment.shape[-1])
    if p > UNROLLED or count < LANES:
        return _by_library(gram, moment)
    return _unrolled(jnp.broadcast_to(gram, (p, p, count)), moment, route)


def _unrolled(gram: Array, moment: Array, route: Route) -> Cholesky:
    """Eliminate on [G g I], in place: row k holds R⁻ᴴ up to its diagonal, then R, then R⁻ᴴg."""
    p, _, count = gram.shape

    def position(length: int) -> Array:
        return lax.broadcasted_iota(jnp.int32, (length, count), 0)

    def next_row(gram: Array, moment: Array, rows: list[Array]) -> Array:
        k, j = len(rows), position(p + 1)
        row = jnp.where(j == p, moment[k], jnp.pad(gram[k], ((0, 1), (0, 0))))
        row, pivot = jnp.where(j > k, row, (j == k).astype(gram.dtype)), jnp.real(gram[k, k])
        for i, above in enumerate(rows):
            row -= jnp.conj(above[k]) * jnp.where((j > i) & (j <= k), 0, above)
            pivot -= abs2(above[k])
        return row * lax.rsqrt(pivot)

    def inverse_columns(rows: list[Array]) -> list[Array]:
        return [jnp.where(position(p) <= k, jnp.conj(row[:p]), 0) for k, row in enumerate(rows)]

    def solve(rows: list[Array]) -> tuple[Array, Array, Array]:
        columns = inverse_columns(rows)
        return (
            total(column * row[p] for column, row in zip(columns, rows, strict=True)),
            total(map(abs2, columns)),
            total(abs2(row[p]) for row in rows),
        )

    rows: list[Array] = []
    for _ in range(p):
        rows.append(route.apart(next_row, gram, moment, rows))
    solution, variances, explained = route.apart(solve, rows)

    def inverse() -> Array:
        packed = route.apart(jnp.concatenate, rows).reshape(p, p + 1, count)[:, :p]
        i, j = (lax.broadcasted_iota(jnp.int32, packed.shape, axis) for axis in (0, 1))
        return adjoint(jnp.where(j <= i, packed, 0))

    return Cholesky(
        inverse=inverse,
        solution=solution,
        variances=variances,
        explained=explained,
        logdet=-2 * total(jnp.log(jnp.real(row[k])) for k, row in enumerate(rows)),
    )


def _by_library(gram: Array, moment: Array) -> Cholesky:
    gram, moment = jnp.moveaxis(gram, -1, 0), moment.T
    lower = lax.linalg.cholesky(gram, symmetrize_input=False)
    identity = jnp.broadcast_to(jnp.eye(gram.shape[-1], dtype=gram.dtype), lower.shape)
    inverse = lax.linalg.triangular_solve(lower, identity, lower=True)
    projection = (inverse * moment[:, None]).sum(2)
    return Cholesky(
        inverse=lambda: jnp.conj(inverse).T,
        solution=(jnp.conj(inverse) * projection[..., None]).sum(1).T,
        variances=abs2(inverse).sum(1).T,
        explained=abs2(projection).sum(1),
        logdet=2 * jnp.log(jnp.real(jnp.diagonal(lower, axis1=1, axis2=2))).sum(1),
    )
