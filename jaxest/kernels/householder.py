"""Householder QR of the rows: the rescue of hard problems, and one design with many responses."""

import functools

import jax.numpy as jnp
from jax import Array

from jaxest.kernels import triangle
from jaxest.kernels.dense import hermitian
from jaxest.kernels.route import Route
from jaxest.kernels.sums import abs2, length
from jaxest.kernels.triangle import Inverse
from jaxest.kernels.types import Prior, Rows, Solution, Status, finish, flag, used, weighted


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


def whitened_design(
    rows: Rows, prior: Prior | None, dtype: jnp.dtype
) -> tuple[Array, Array | None, Array, Array]:
    """√w X, √w, the rows in use and the design's status. A faulty design becomes zeros."""
    X, w = rows.X.astype(dtype), rows.weight(dtype)
    nobs, negative, root = jnp.full(1, X.shape[1]), jnp.zeros(1, bool), None
    if w is not None:
        nobs, negative, root = (w != 0).sum(-1), (w < 0).any(-1), jnp.sqrt(w)
        X = root[..., None] * used(w[..., None], X)
    finite = jnp.isfinite(X).all((1, 2))
    status = faults(rows, prior, nobs, negative, ~finite)
    return jnp.where(finite[:, None, None], X, 0), root, nobs, status


def orthogonal_factors(A: Array) -> tuple[Array, Array]:
    """Q and the square R of each A = QR. Long ones go by blocks, so rounding does not grow with n."""
    count, n, p = A.shape
    block = max(512, 8 * p)
    if n > 2 * block:
        A = jnp.pad(A, ((0, 0), (0, -n % block), (0, 0)))
        inner, triangles = orthogonal_factors(A.reshape(-1, block, p))
        outer, R = orthogonal_factors(triangles.reshape(count, -1, p))
        return (inner @ outer.reshape(-1, p, p)).reshape(A.shape)[:, :n], R
    Q, R = jnp.linalg.qr(A)
    missing = (0, p - R.shape[1])
    return jnp.pad(Q, ((0, 0), (0, 0), missing)), jnp.pad(R, ((0, 0), missing, (0, 0)))


def respond(
    R: Array, inverse: Inverse, mean: Array | None, c: Array, beyond: Array
) -> tuple[Array, ...]:
    """The estimate, residual norm and penalty of responses with projections c (batch, k, p).

    `beyond` is the norm of each response's part outside the design's span.
    """
    if mean is not None:
        c = c - mean @ R.mT
    t = c @ jnp.conj(inverse.range)
    shift = t @ inverse.factor.mT
    return (
        shift if mean is None else mean + shift,
        shift,
        jnp.hypot(beyond, length(c - t @ inverse.range.mT)),
        abs2(t @ inverse.penalty.mT).sum(-1),
    )


def assemble(
    R: Array, inverse: Inverse, response: tuple[Array, ...], nobs: Array, status: Array
) -> Solution:
    coef, shift, residual_norm, penalty = response
    p = R.shape[-1]
    return Solution(
        coef=coef,
        shift=shift,
        rss=residual_norm**2,
        residual_norm=residual_norm,
        misfit=residual_norm**2 + penalty,
        status=jnp.maximum(status, flag(inverse.rank < p, Status.RANK_DEFICIENT)),
        factor=inverse.factor,
        root=hermitian(inverse.range) @ R,
        logdet=inverse.logdet,
        cond=condition(inverse.inflation, p),
        rank=inverse.rank,
        nobs=nobs,
    )


def with_overflow(status: Array, coef: Array, dtype: jnp.dtype) -> Array:
    return jnp.maximum(status, flag(~jnp.isfinite(coef.astype(dtype)).all(-1), Status.NONFINITE))


def solve(rows: Rows, prior: Prior | None, route: Route) -> Solution:
    """Solve a block of problems, whatever their condition, rank or range."""
    dtype, (n, p) = route.working_dtype(rows.X), rows.X.shape[1:]
    X, root, nobs, status = whitened_design(rows, prior, dtype)
    y = weighted(root, used(root, rows.y.astype(dtype)))
    count = max(
        len(x) for x in (X, y, status, *(() if prior is None else prior[:3])) if x is not None
    )
    X, y = jnp.broadcast_to(X, (count, n, p)), jnp.broadcast_to(y, (count, n))
    status = jnp.maximum(status, flag(~jnp.isfinite(y).all(-1), Status.NONFINITE))

    _, T = orthogonal_factors(jnp.concatenate([X, y[..., None]], axis=-1))
    R = T[:, :p, :p]
    inverse = triangle.invert(R, prior, rows.X.dtype)
    mean = None if prior is None or prior.mean is None else prior.mean[:, None]
    response = respond(R, inverse, mean, T[:, None, :p, p], abs(T[:, p:, p]))
    solution = assemble(R, inverse, tuple(x[:, 0] for x in response), nobs, status)
    status = with_overflow(solution.status, solution.coef, rows.y.dtype)
    return finish(solution, rows.y.dtype, status, status)
