"""Solve by QR of the rows: hard or tiny problems, and one design with many responses."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxest.core import qr, triangle
from jaxest.core.batches import batch_shape
from jaxest.core.dense import all_finite
from jaxest.core.matmuls import times
from jaxest.core.route import Route
from jaxest.core.selection import Selection
from jaxest.core.sums import abs2, length
from jaxest.core.triangle import Inverse
from jaxest.core.types import Prior, Rows, Solution, finish, used
from jaxest.status import Status, flag


def condition(inflation: Array, p: int) -> Array:
    """An estimate of κ that is 1 for orthogonal columns, and within √p of the truth."""
    return jnp.sqrt(jnp.maximum(inflation - (p - 1), 1))


def faults(
    rows: Rows, prior: Prior | None, nobs: Array, negative: Array, nonfinite: Array
) -> Array:
    empty = nobs == 0 if prior is None else (nobs == 0) & prior.flat.any(-1)
    flags = [
        flag(empty, Status.NO_DATA),
        flag(nonfinite, Status.NONFINITE),
        flag(negative, Status.INVALID_COVARIANCE),
    ]
    return functools.reduce(jnp.maximum, flags if rows.status is None else [*flags, rows.status])


def whitened(A: Array, w: Array | None) -> tuple[Array, Array, Array, Array]:
    """√w A, or zeros if that is not finite; the rows in use; a negative weight; not finite."""
    nobs, negative = jnp.full(1, A.shape[1]), jnp.zeros(1, bool)
    if w is not None:
        nobs, negative = (w != 0).sum(-1), (w < 0).any(-1)
        A = jnp.sqrt(w)[..., None] * used(w[..., None], A)
    finite = all_finite(A, (1, 2))
    return jnp.where(finite[:, None, None], A, 0), nobs, negative, ~finite


def respond(
    R: Array, inverse: Inverse, mean: Array | None, c: Array, beyond: Array
) -> tuple[Array, ...]:
    """The estimate, residual norm and penalty of responses with projections c (batch, k, p).

    `beyond` is the norm of each response's part outside the design's span.
    """
    if mean is not None:
        c = (c - times(mean.astype(R.dtype), R.mT)).astype(c.dtype)
    t = times(c, jnp.conj(inverse.range))
    shift = times(c, jnp.conj(inverse.range) @ inverse.factor.mT)
    return (
        shift if mean is None else mean + shift,
        shift,
        jnp.hypot(beyond, length(c - times(t, inverse.range.mT))),
        abs2(times(t, inverse.penalty.mT)).sum(-1),
    )


def assemble(inverse: Inverse, response: tuple[Array, ...], nobs: Array, status: Array) -> Solution:
    coef, shift, residual_norm, penalty = response
    p = coef.shape[-1]
    return Solution(
        coef=coef,
        shift=shift,
        rss=residual_norm**2,
        residual_norm=residual_norm,
        misfit=residual_norm**2 + penalty,
        status=jnp.maximum(status, flag(inverse.rank < p, Status.RANK_DEFICIENT)),
        factor=inverse.factor,
        logdet=inverse.logdet,
        cond=condition(inverse.inflation, p),
        rank=inverse.rank,
        nobs=nobs,
    )


def with_overflow(status: Array, coef: Array, dtype: jnp.dtype) -> Array:
    return jnp.maximum(status, flag(~jnp.isfinite(coef.astype(dtype)).all(-1), Status.NONFINITE))


def augmented(rows: Rows) -> Array:
    """[X y]."""
    shape = jnp.broadcast_shapes(rows.X.shape[:-1], rows.y.shape)
    X, y = jnp.broadcast_to(rows.X, (*shape, rows.X.shape[-1])), jnp.broadcast_to(rows.y, shape)
    return jnp.concatenate([X, y[..., None]], axis=-1)


def triangle_of(problems: Selection, route: Route) -> tuple[Array, ...]:
    """The triangle of √w [X y] for a block of problems, then the rest of what `whitened` gives.

    It goes a stretch of rows at a time, so that a tall problem is never copied whole.
    """
    dtype, p = route.working_dtype(problems.whole.X), problems.whole.X.shape[-1]
    steps, read = problems.stretches(max(8 * p, route.chunk_bytes // (32 * (p + 1))))

    def reduce(step: Array) -> tuple[Array, ...]:
        part = read(step)
        A, *census = whitened(augmented(part).astype(dtype), part.weight(dtype))
        return qr.upper_triangle(A, route), *census

    if steps == 1:
        return reduce(jnp.array(0))
    T, nobs, negative, nonfinite = lax.map(reduce, jnp.arange(steps))
    T = qr.upper_triangle(T.swapaxes(0, 1).reshape(T.shape[1], -1, p + 1), route)
    return T, nobs.sum(0), negative.any(0), nonfinite.any(0)


def solve(problems: Selection, prior: Prior | None, route: Route) -> Solution:
    """Solve a block of problems, whatever their condition, rank or range."""
    rows = problems.rows()
    p = rows.X.shape[-1]
    T, nobs, negative, nonfinite = triangle_of(problems, route)
    status = faults(rows, prior, nobs, negative, nonfinite)
    T = jnp.broadcast_to(T, (*batch_shape((T, status, prior), 1), p + 1, p + 1))
    R = T[:, :p, :p]
    inverse = triangle.invert(R, prior, rows.X.dtype)
    mean = None if prior is None or prior.mean is None else prior.mean[:, None]
    response = respond(R, inverse, mean, T[:, None, :p, p], abs(T[:, p:, p]))
    solution = assemble(inverse, tuple(x[:, 0] for x in response), nobs, status)
    status = with_overflow(solution.status, solution.coef, rows.y.dtype)
    return finish(solution, rows.y.dtype, status, status)
