"""Algebra on many small matrices, stored batch-last so that it vectorises over the problems."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxest.core.arrays import abs2, hermitian_part, or_nan, real_diagonal, total
from jaxest.core.roots import whitening
from jaxest.core.route import Route
from jaxest.core.sums import UNROLLED
from jaxest.status import Status

T = TypeVar("T")
LANES = 16  # for fewer problems than this, library calls are as fast and compile sooner


def unfused(route: Route, function: Callable[..., T], *args: Any) -> T:
    """Call `function` so that XLA stores its result, and fuses it with nothing around it.

    On the CPU, XLA otherwise recomputes each step of a factorisation inside all later ones.
    JAX 0.10 drops an optimisation barrier before it fuses, but never fuses across a branch.
    """
    if not route.on_cpu:
        return function(*args)
    function = jax.jit(function, inline=True)
    zeros = jax.eval_shape(function, *args)
    return lax.cond(
        lax.optimization_barrier(jnp.array(True)),
        function,
        lambda *_: jax.tree.map(jnp.zeros_like, zeros),
        *args,
    )


def adjoint(a: Array) -> Array:
    return jnp.conj(a.swapaxes(0, 1))


def product(a: Array, b: Array, route: Route) -> Array:
    """(i, k, batch) times (k, j, batch)."""
    if len(b) > UNROLLED or max(a.shape[-1], b.shape[-1]) < LANES:
        return jnp.einsum("ikb,kjb->ijb", a, b)
    return unfused(route, lambda a, b: total(a[:, k, None] * b[k] for k in range(len(b))), a, b)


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
        rows.append(unfused(route, next_row, gram, moment, rows))
    solution, variances, explained = unfused(route, solve, rows)

    def inverse() -> Array:
        packed = unfused(route, jnp.concatenate, rows).reshape(p, p + 1, count)[:, :p]
        i, j = (lax.broadcasted_iota(jnp.int32, packed.shape, axis) for axis in (0, 1))
        return adjoint(jnp.where(j <= i, packed, 0))

    return Cholesky(
        inverse=inverse,
        solution=solution,
        variances=variances,
        explained=explained,
        logdet=-2 * total(jnp.log(jnp.real(row[k])) for k, row in enumerate(rows)),
    )


def inverse_root(gram: Array) -> Array:
    """T⁻¹ for the lower T with TTᴴ = G, differentiably. NaN unless G is definite."""
    if gram.size == 0:
        return gram
    inverse, status = whitening(hermitian_part(gram))
    return or_nan(inverse, status == Status.OK.value)


def _by_library(gram: Array, moment: Array) -> Cholesky:
    gram, moment = jnp.moveaxis(gram, -1, 0), moment.T
    inverse = inverse_root(gram)
    projection = (inverse * moment[:, None]).sum(2)
    return Cholesky(
        inverse=lambda: jnp.conj(inverse).T,
        solution=(jnp.conj(inverse) * projection[..., None]).sum(1).T,
        variances=abs2(inverse).sum(1).T,
        explained=abs2(projection).sum(1),
        logdet=-2 * jnp.log(real_diagonal(inverse)).sum(1),
    )
