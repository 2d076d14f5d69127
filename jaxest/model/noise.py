"""A covariance in the role of noise: rows become uncorrelated rows with weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest.core.arrays import as_diagonal, finite, hermitian, joined, namespace, total
from jaxest.core.batches import batch_shape
from jaxest.core.compress import compress
from jaxest.core.product import matmul
from jaxest.core.roots import Whitening, whitening
from jaxest.core.types import Rows, used
from jaxest.covariance import AR, Dense, Diagonal, Isotropic, Precision
from jaxest.inputs.problem import Options, Problem, in_precision, rows_of
from jaxest.model import autoregression
from jaxest.status import Status, flag


class Whitened(NamedTuple):
    """Rows whose noise has covariance variance · diag(1 / weights)."""

    rows: Rows
    variance: Array | None = None  # None is 1
    logdet: Array | float = 0.0  # of the covariance that the whitening removed
    nobs: Array | None = None  # the rows in use, if these rows are compressed from them

    def counted(self) -> tuple[Array, Array]:
        """The rows in use, and the log determinant of their noise covariance at unit variance."""
        return (
            self.rows.nobs() if self.nobs is None else self.nobs,
            self.logdet - self.rows.log_weights().sum(-1),
        )


def variance_status(variance: Array, valid: Array) -> Array:
    xp = namespace(variance)
    return xp.maximum(
        flag(~xp.isfinite(variance), Status.NONFINITE),
        flag(~valid & ~xp.isnan(variance), Status.INVALID_COVARIANCE),
    )


def whitened_rows(problem: Problem, options: Options, may_compress: bool = False) -> Whitened:
    """With `may_compress`, the result may have fewer rows with the same Gram matrix."""
    rows, noise = rows_of(problem, options), in_precision(problem.noise, options.dtype)
    xp = namespace(rows.X)
    if problem.census is not None:
        nobs, logdet, status = problem.census
        mask = xp.broadcast_to((nobs > 0)[..., None], (*nobs.shape, rows.y.shape[-1]))
        whitened = _whiten(rows._replace(mask=mask, status=status), noise)
        return whitened._replace(logdet=logdet, nobs=nobs)
    if rows.y.shape[-1] > 0:
        return _whiten(rows, noise, may_compress)
    # The kernels need a row to work on: an excluded one stands for none.
    shape = (*batch_shape(problem, rows.y.ndim - 1), 1)
    X, y = xp.zeros((*shape, rows.X.shape[-1]), options.dtype), xp.zeros(shape, options.dtype)
    return Whitened(Rows(X, y, mask=xp.zeros(shape, bool)))


def _whiten(rows: Rows, noise: Any, may_compress: bool = False) -> Whitened:
    xp, real = namespace(rows.X), np.finfo(rows.dtype).dtype
    if noise is None:
        return Whitened(rows)
    if isinstance(noise, Isotropic):
        return Whitened(rows, xp.asarray(noise.var, real))
    if isinstance(noise, Diagonal):
        var = xp.asarray(noise.var, real)
        # A variance that is not positive becomes a negative weight, which the kernels report.
        positive = var > 0
        weights = xp.where(var <= 0, -1, xp.where(positive, 1 / xp.where(positive, var, 1), np.nan))
        return Whitened(rows._replace(weights=weights))
    rows = rows.masked()
    if isinstance(noise, AR):
        ar = autoregression.process(jnp.asarray(noise.coefs, jnp.result_type(noise.coefs, real)))
        transform, logdet = autoregression.whitener(ar, rows.y.shape[-1], rows.mask)
        variance = None if noise.var is None else jnp.asarray(noise.var, real)
        whitened = decorrelate(rows, transform, logdet, ar.status)._replace(variance=variance)
        return (
            _through_lags(rows, whitened, ar) if may_compress and _lags_pay(rows, ar) else whitened
        )
    W = _marginal_whitening(noise, rows.mask)
    return decorrelate(rows, lambda columns: matmul(W.matrix, columns), W.logdet, W.status)


def _lags_pay(rows: Rows, ar: autoregression.Process) -> bool:
    (n, p), order = rows.X.shape[-2:], ar.predictors.shape[-1]
    one_design = rows.X.size == n * p and rows.mask is None
    return one_design and ar.status.size >= 8 and 3 * (order + 1) * p < n


def _through_lags(rows: Rows, whitened: Whitened, ar: autoregression.Process) -> Whitened:
    """One design under many filters: every filtered design lies in the span of its lags.

    So the lags are compressed once, and each problem filters their few rows.
    """
    (n, p), order = rows.X.shape[-2:], ar.predictors.shape[-1]
    lags = [rows.X[..., order - j : n - j, :] for j in range(order + 1)]
    columns = jnp.concatenate([*lags, jnp.ones_like(lags[0][..., :1])], axis=-1)
    lagged = compress(Rows(columns, whitened.rows.y[..., order:]))
    R, y, status = lagged.X, lagged.y, lagged.status
    assert status is not None
    taps = [jnp.ones(()), *jnp.moveaxis(-ar.predictors[..., -1, :, None, None], -3, 0)]
    X = total(tap * R[..., j * p : (j + 1) * p] for j, tap in enumerate(taps))
    ones = total(tap * R[..., -1:] for tap in taps)[..., 0]

    start = jax.tree.map(
        lambda x: x[(slice(None),) * (y.ndim - 1) + (slice(order),)], Rows(rows.X, rows.y)
    )
    head = decorrelate(start, *autoregression.whitener(ar, order, None), ar.status)

    def stacked(first: Any, rest: Array) -> Array:
        first = jnp.broadcast_to(first, y.shape[:-1] + first.shape[y.ndim - 1 :])
        return jnp.concatenate([first, rest.astype(y.dtype)], axis=y.ndim - 1)

    compressed = Rows(
        stacked(head.rows.X, X),
        stacked(head.rows.y, y),
        status=jnp.maximum(status, ar.status),
        constant=stacked(head.rows.constant, ones),
    )
    return whitened._replace(rows=compressed, nobs=rows.nobs())


def decorrelate(
    rows: Rows, transform: Callable[[Array], Array], logdet: Array, status: Array
) -> Whitened:
    """Apply a whitening `transform` of (..., n, k) arrays, which maps excluded rows to zeros."""
    xp, dtype = namespace(rows.X), rows.dtype

    def apply(columns: Array) -> Array:
        columns = used(None if rows.mask is None else rows.mask[..., None], columns)
        # NaN stays out of the transform, where it would reach the gradient of shared noise.
        whitened = xp.asarray(transform(finite(xp.asarray(columns, dtype))), dtype)
        return xp.where(xp.isfinite(columns), whitened, xp.nan)

    ones = xp.ones((1,) * (rows.y.ndim - 1) + (rows.y.shape[-1], 1), dtype)
    y, ones = apply(rows.y[..., None])[..., 0], apply(ones)[..., 0]
    whitened = Rows(apply(rows.X), y, mask=rows.mask, status=status, constant=ones)
    return Whitened(whitened, None, logdet.astype(np.finfo(dtype).dtype))


def _marginal_whitening(noise: Any, mask: Array | None) -> Whitening:
    """Of the kept rows' covariance, with the identity on the other rows."""
    xp = namespace(*jax.tree.leaves(noise))
    if isinstance(noise, Dense):
        matrix = xp.asarray(noise.matrix)
        if mask is not None:
            identity = xp.eye(mask.shape[-1], dtype=matrix.dtype)
            matrix = xp.where(mask[..., None] & mask[..., None, :], matrix, identity)
        return whitening(matrix)

    if isinstance(noise, Precision):
        inverse, status = whitening(xp.asarray(noise.matrix))
        factor = hermitian(inverse)
    else:
        factor, status = xp.asarray(noise.L), xp.int8(0)
    if mask is not None:
        others = as_diagonal(~mask).astype(factor.dtype)
        factor = joined([xp.where(mask[..., None], factor, 0), others], -1)
    result = whitening(None, factor)
    return result._replace(status=xp.maximum(status, result.status))
