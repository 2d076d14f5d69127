"""A covariance in the role of noise: rows become uncorrelated rows with weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxest.core import autoregression, linalg
from jaxest.core.arrays import (
    all_finite,
    as_diagonal,
    constant,
    finite,
    hermitian,
    identity_like,
    joined,
    namespace,
    pad_end,
    tangent_only,
    total,
)
from jaxest.core.batches import if_any, per_problem
from jaxest.core.compress import compress, whitened
from jaxest.core.product import matmul
from jaxest.core.roots import Whitening, whitening, whitening_beside_identity, whitening_of_factor
from jaxest.core.types import Rows, used
from jaxest.status import Status, flag

FILTERS = 8  # from this many on one design, it pays to compress the design's lags once


class Whitened(NamedTuple):
    """Rows whose noise has covariance variance · diag(1 / weights)."""

    rows: Rows
    variance: Array | None = None  # None is 1
    logdet: Array | float = 0.0  # of the covariance that the whitening removed
    nobs: Array | None = None  # the rows in use, if these rows are compressed from them


def variance_status(variance: Array, valid: Array) -> Array:
    xp = namespace(variance)
    return xp.maximum(
        flag(~xp.isfinite(variance), Status.NONFINITE),
        flag(~valid & ~xp.isnan(variance), Status.INVALID_COVARIANCE),
    )


def by_variances(rows: Rows, var: Array) -> Whitened:
    """A variance that is not positive becomes a negative weight, which the kernels report."""
    xp, positive = namespace(var), var > 0
    weights = xp.where(positive, 1 / xp.where(positive, var, 1), xp.where(var <= 0, -1, var))
    if (given := rows.weights) is not None:
        valid = (given >= 0) & (weights >= 0) & xp.isfinite(given) & xp.isfinite(weights)
        # A row that either excludes is excluded. Otherwise the fault of either stays.
        fault = xp.where((given < 0) | (weights < 0), -1, constant(given * weights))
        fault = xp.where((given == 0) | (weights == 0), 0, fault)
        weights = xp.where(valid, finite(given) * finite(weights), fault)
    return Whitened(rows._replace(weights=weights))


def by_weights(rows: Rows) -> tuple[Whitened, Array]:
    """With the weights multiplied into the rows, and their roots."""
    rows, logdet = rows.masked(), -rows.log_weights().sum(-1)
    _, root, status = whitened(namespace(rows.X).ones(1, rows.dtype)[None], rows)
    assert root is not None
    column, rows = root[..., None], rows._replace(mask=root != 0)
    return _transformed(rows, lambda a: (column * a, logdet), status.max(-1)), column


def with_weights(rows: Rows, noise: Any) -> Whitened:
    """For the covariance W^(−½) V W^(−½), where the `noise` is V."""
    xp, (rows, _, logdet, _) = namespace(rows.X), by_weights(rows)[0]
    assert rows.mask is not None and rows.status is not None

    def at_rows(mask: Array | None) -> Whitened:
        own = noise._whiten(rows._replace(mask=mask), False)
        status = xp.maximum(own.rows.status, rows.status)
        return own._replace(
            rows=own.rows._replace(status=status, mask=rows.mask), logdet=own.logdet + logdet
        )

    # Each pattern of gaps has a factorisation of its own, which weights alone do not need.
    return if_any(
        ~rows.mask, lambda _: at_rows(rows.mask), lambda _: at_rows(None), (rows, noise, logdet)
    )


def by_low_rank(rows: Rows, U: Array) -> Whitened:
    """For diag(1 / weights) + UUᴴ, by the reflections that make [I; √w U] a triangle T."""
    xp, ((rows, _, logdet, _), root) = namespace(U), by_weights(rows)
    U = used(root, U)
    V, faulty = root * finite(U), flag(~all_finite(U, (-2, -1)), Status.NONFINITE)
    W = whitening_beside_identity(hermitian(V))
    inverse = hermitian(W.matrix)
    Q = matmul(V, inverse)
    middle = linalg.upper_inverse(inverse + identity_like(inverse))

    def reflected(columns: Array) -> tuple[Array, Array]:
        return columns - matmul(Q, matmul(middle, matmul(hermitian(Q), columns))), logdet + W.logdet

    return _transformed(rows, reflected, xp.maximum(xp.maximum(rows.status, faulty), W.status))


def by_matrix(rows: Rows, matrix: Array) -> Whitened:
    """By the covariance of the kept rows, with the identity on the others."""
    xp, rows = namespace(matrix), rows.masked()
    if (mask := rows.mask) is not None:
        identity = xp.eye(mask.shape[-1], dtype=matrix.dtype)
        matrix = xp.where(mask[..., None] & mask[..., None, :], matrix, identity)
    return _by_whitening(rows, whitening(matrix))


def by_factor(rows: Rows, factor: Array, status: Array | None = None) -> Whitened:
    """`by_matrix` for factor factorᴴ, without forming it."""
    xp, rows = namespace(factor), rows.masked()
    if (mask := rows.mask) is not None:
        others = as_diagonal(~mask).astype(factor.dtype)
        factor = joined([xp.where(mask[..., None], factor, 0), others], -1)
    W = whitening_of_factor(factor)
    return _by_whitening(
        rows, W if status is None else W._replace(status=xp.maximum(status, W.status))
    )


def _by_whitening(rows: Rows, W: Whitening) -> Whitened:
    return _transformed(rows, lambda columns: (matmul(W.matrix, columns), W.logdet), W.status)


def by_filter(rows: Rows, ar: autoregression.Process, may_compress: bool) -> Whitened:
    """With `may_compress`, the result may have fewer rows with the same Gram matrix."""
    rows, (n, p), order = rows.masked(), rows.X.shape[-2:], ar.predictors.shape[-1]
    one_design = rows.X.size == n * p and rows.mask is None
    if may_compress and one_design and ar.status.size >= FILTERS and 3 * (order + 1) * p < n:
        compressed = (_through_lags if namespace(*rows) is np else _differentiable)(rows, ar)
        logdet = namespace(ar.variances).log(ar.variances[..., :order]).sum(-1)
        return Whitened(compressed, None, logdet.astype(np.finfo(rows.dtype).dtype), rows.nobs())
    return _transformed(rows, lambda a: autoregression.whiten(ar, a, rows.mask), ar.status)


def _through_lags(rows: Rows, ar: autoregression.Process) -> Rows:
    """One design under many filters: every filtered design lies in the span of its lags.

    So the lags are compressed once, and each problem filters their few rows.
    """
    xp, (n, p), order = namespace(rows.X), rows.X.shape[-2:], ar.predictors.shape[-1]
    y, _ = _apply(rows, rows.y[..., None], lambda a: autoregression.whiten(ar, a, None))
    lags = [rows.X[..., order - j : n - j, :] for j in range(order + 1)]
    lagged = compress(Rows(joined(lags, -1), y[..., order:, 0]), with_ones=True, shared=True)
    taps = [1.0, *xp.moveaxis(-ar.predictors[..., -1, :, None, None], -3, 0)]
    X = total(tap * lagged.R[..., j * p : (j + 1) * p] for j, tap in enumerate(taps))
    ones = total(tap * lagged.constant[..., None] for tap in taps)[..., 0]

    head = by_filter(Rows(rows.X[..., :order, :], rows.y[..., :order]), ar, False).rows
    return Rows(
        joined([head.X, X.astype(rows.dtype)], -2),
        joined([head.y, lagged.projection], -1),
        status=xp.maximum(lagged.row_status, ar.status),
        constant=joined([head.constant, ones.astype(rows.dtype)], -1),
    )


@jax.custom_jvp
def _differentiable(rows: Rows, ar: autoregression.Process) -> Rows:
    return per_problem(_through_lags(rows, ar), rows.y.ndim - 1)


@_differentiable.defjvp
def _through_lags_jvp(primals: Any, tangents: Any) -> Any:
    """Of problems filtered whole: a trend's lags depend on each other, but need not stay so."""
    height = jax.eval_shape(_differentiable, *primals).y.shape[-1]

    def one_by_one(rows: Rows, ar: autoregression.Process) -> Rows:
        own = compress(by_filter(rows, ar, False).rows)
        X, y, ones = (
            pad_end(a, rows.y.ndim - 1, height - own.R.shape[-2])
            for a in (own.R, own.projection, own.constant)
        )
        return per_problem(Rows(X, y, status=own.row_status, constant=ones), rows.y.ndim - 1)

    return jax.jvp(one_by_one, primals, tangents)


Transform = Callable[
    [Array], tuple[Array, Array]
]  # from (..., n, k) columns, with a log determinant


def _apply(rows: Rows, columns: Array, transform: Transform) -> tuple[Array, Array]:
    """The transform maps excluded rows to zeros."""
    xp, real = namespace(rows.X), np.finfo(rows.dtype).dtype
    columns = used(None if rows.mask is None else rows.mask[..., None], columns)
    columns = xp.asarray(columns, rows.dtype)
    result, logdet = transform(columns if xp is np else constant(columns))
    if xp is not np:  # NaN stays out of the derivative, where it would reach that of shared noise
        clean, logdet = transform(finite(columns))
        result = constant(result) + tangent_only(clean)
    return xp.asarray(result, rows.dtype), logdet.astype(real)


def _transformed(rows: Rows, transform: Transform, status: Array) -> Whitened:
    ones = namespace(rows.X).ones((1,) * (rows.y.ndim - 1) + (rows.y.shape[-1], 1), rows.dtype)
    ones = ones if rows.constant is None else rows.constant[..., None]
    (X, _), (y, _), (ones, logdet) = (
        _apply(rows, a, transform) for a in (rows.X, rows.y[..., None], ones)
    )
    return Whitened(
        Rows(X, y[..., 0], mask=rows.mask, status=status, constant=ones[..., 0]), None, logdet
    )
