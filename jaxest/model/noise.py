"""A covariance in the role of noise: rows become uncorrelated rows with weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxest.core.batches import batch_shape
from jaxest.core.compress import compress
from jaxest.core.dense import as_diagonal, finite, hermitian
from jaxest.core.product import matmul
from jaxest.core.projection import RESPONSES
from jaxest.core.roots import Whitening, whitening
from jaxest.core.sums import total
from jaxest.core.types import Rows, used
from jaxest.covariance import AR, Covariance, Dense, Diagonal, Factor, Isotropic, Precision
from jaxest.inputs.problem import Options, Problem, in_precision, rows_of
from jaxest.model import autoregression
from jaxest.status import Status, flag


class Whitened(NamedTuple):
    """Rows whose noise has covariance variance · diag(1 / weights)."""

    rows: Rows
    variance: Array | None = None  # None is 1
    logdet: Array | float = 0.0  # of the covariance that the whitening removed
    constant: Array | None = None  # what a column of ones became, if it changed
    nobs: Array | None = None  # the rows in use, if these rows are compressed from them

    def log_weights(self) -> Array:
        """Per row, and 0 where it is excluded."""
        rows = self.rows
        if rows.weights is None:
            return jnp.zeros((1,) * (rows.y.ndim - 1) + rows.y.shape[-1:], rows.y.real.dtype)
        w = rows.weights if rows.mask is None else jnp.where(rows.mask, rows.weights, 0)
        return jnp.log(jnp.where((w > 0) & jnp.isfinite(w), w, 1))

    def counted(self) -> tuple[Array, Array]:
        """The rows in use, and the log determinant of their noise covariance at unit variance."""
        return (
            self.rows.nobs() if self.nobs is None else self.nobs,
            self.logdet - self.log_weights().sum(-1),
        )


def variance_status(variance: Array, valid: Array) -> Array:
    return jnp.maximum(
        flag(~jnp.isfinite(variance), Status.NONFINITE),
        flag(~valid & ~jnp.isnan(variance), Status.INVALID_COVARIANCE),
    )


def whitened_rows(problem: Problem, options: Options, may_compress: bool = False) -> Whitened:
    """With `may_compress`, the result may have fewer rows with the same Gram matrix."""
    rows, noise = rows_of(problem, options), in_precision(problem.noise, options.dtype)
    if problem.census is not None:
        nobs, logdet, status = problem.census
        mask = jnp.broadcast_to((nobs > 0)[..., None], (*nobs.shape, rows.y.shape[-1]))
        whitened = _whiten(rows._replace(mask=mask, status=status), noise)
        return whitened._replace(logdet=logdet, constant=problem.constant, nobs=nobs)
    if rows.y.shape[-1] > 0:
        return _whiten(rows, noise, may_compress)
    # The kernels need a row to work on: an excluded one stands for none.
    batch = batch_shape(problem, rows.y.ndim - 1)
    X, y = (
        jnp.zeros((*batch, 1, rows.X.shape[-1]), options.dtype),
        jnp.zeros((*batch, 1), options.dtype),
    )
    return Whitened(Rows(X, y, mask=jnp.zeros(y.shape, bool)))


def _whiten(rows: Rows, noise: Covariance | None, may_compress: bool = False) -> Whitened:
    real = jnp.finfo(rows.y.dtype).dtype
    if noise is None:
        return Whitened(rows)
    if isinstance(noise, Isotropic):
        return Whitened(rows, jnp.asarray(noise.var, real))
    if isinstance(noise, Diagonal):
        var = jnp.asarray(noise.var, real)
        # A variance that is not positive becomes a negative weight, which the kernels report.
        otherwise = jnp.where(jnp.isnan(var), jnp.nan, -1).astype(real)
        weights = jnp.where(var > 0, 1 / jnp.where(var > 0, var, 1), otherwise)
        return Whitened(rows._replace(weights=weights))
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
    return one_design and ar.status.size >= RESPONSES and 3 * (order + 1) * p < n


def _through_lags(rows: Rows, whitened: Whitened, ar: autoregression.Process) -> Whitened:
    """One design under many filters: every filtered design lies in the span of its lags.

    So the lags are compressed once, and each problem filters their few rows.
    """
    (n, p), order = rows.X.shape[-2:], ar.predictors.shape[-1]
    lags = [rows.X[..., order - j : n - j, :] for j in range(order + 1)]
    columns = jnp.concatenate([*lags, jnp.ones_like(lags[0][..., :1])], axis=-1)
    R, y, *_, status = compress(Rows(columns, whitened.rows.y[..., order:]))
    assert status is not None
    taps = [jnp.ones(()), *jnp.moveaxis(-ar.predictors[..., -1, :, None, None], -3, 0)]
    X = total(tap * R[..., j * p : (j + 1) * p] for j, tap in enumerate(taps))
    ones = total(tap * R[..., -1:] for tap in taps)[..., 0]

    start = jax.tree.map(
        lambda x: x[(slice(None),) * (y.ndim - 1) + (slice(order),)], Rows(rows.X, rows.y)
    )
    head = decorrelate(start, *autoregression.whitener(ar, order, None), ar.status)

    def joined(first: Any, rest: Array) -> Array:
        first = jnp.broadcast_to(first, y.shape[:-1] + first.shape[y.ndim - 1 :])
        return jnp.concatenate([first, rest.astype(y.dtype)], axis=y.ndim - 1)

    compressed = Rows(
        joined(head.rows.X, X), joined(head.rows.y, y), status=jnp.maximum(status, ar.status)
    )
    return whitened._replace(
        rows=compressed, constant=joined(head.constant, ones), nobs=rows.nobs()
    )


def decorrelate(
    rows: Rows, transform: Callable[[Array], Array], logdet: Array, status: Array
) -> Whitened:
    """Apply a whitening `transform` of (..., n, k) arrays, which maps excluded rows to zeros."""

    def apply(columns: Array) -> Array:
        columns = used(None if rows.mask is None else rows.mask[..., None], columns)
        # NaN stays out of the transform, where it would reach the gradient of shared noise.
        whitened = transform(finite(columns)).astype(rows.y.dtype)
        return jnp.where(jnp.isfinite(columns), whitened, jnp.nan)

    ones = jnp.ones((1,) * (rows.y.ndim - 1) + (rows.y.shape[-1], 1), rows.y.dtype)
    whitened = Rows(apply(rows.X), apply(rows.y[..., None])[..., 0], mask=rows.mask, status=status)
    return Whitened(
        whitened, None, logdet.astype(jnp.finfo(rows.y.dtype).dtype), apply(ones)[..., 0]
    )


def _marginal_whitening(noise: Covariance, mask: Array | None) -> Whitening:
    """Of the kept rows' covariance, with the identity on the other rows."""
    if isinstance(noise, Dense):
        matrix = jnp.asarray(noise.matrix)
        if mask is not None:
            identity = jnp.eye(mask.shape[-1], dtype=matrix.dtype)
            matrix = jnp.where(mask[..., None] & mask[..., None, :], matrix, identity)
        return whitening(matrix)

    if isinstance(noise, Precision):
        inverse, status = whitening(jnp.asarray(noise.matrix))
        factor = hermitian(inverse)
    else:
        assert isinstance(noise, Factor)
        factor, status = jnp.asarray(noise.L), jnp.int8(0)
    if mask is not None:
        kept = jnp.where(mask[..., None], factor, 0)
        others = jnp.broadcast_to(as_diagonal(~mask), kept.shape[:-1] + mask.shape[-1:])
        factor = jnp.concatenate([kept, others.astype(kept.dtype)], axis=-1)
    result = whitening(None, factor)
    return result._replace(status=jnp.maximum(status, result.status))
