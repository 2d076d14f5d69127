"""The members of a `Fit` that are computed when read, for NumPy and JAX arrays alike.

They work on finite stand-ins and put NaN in last. Otherwise a failed problem would leak NaN into
the gradient of whatever it shares with the others.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxest.core.arrays import (
    constant,
    finite,
    hermitian,
    hermitian_part,
    inner,
    is_complex,
    namespace,
    or_nan,
)
from jaxest.core.batches import PIECE, in_pieces
from jaxest.core.product import matmul, matvec
from jaxest.core.solve import solve
from jaxest.core.sums import length
from jaxest.core.types import Rows
from jaxest.inference.estimate import Estimate
from jaxest.inference.uncertainty import Factored, Uncertainty
from jaxest.status import has_estimate

# Rounding moves an estimate by less than this many times `rounding`, in its errors at unit noise.
ROUNDING = 4


def scale(fit: Estimate) -> Array:
    xp, live = namespace(fit.rss), has_estimate(fit.status)
    if not fit.scale_is_estimated:
        return or_nan(xp.ones_like(fit.rss) if fit.scale is None else fit.scale, live)
    return or_nan(fit.rss / xp.where(fit.dof > 0, fit.dof, 1), live & (fit.dof > 0))


def explained(fit: Estimate) -> Array:
    assert fit.spread is not None
    xp, known = namespace(fit.rss), has_estimate(fit.status) & (fit.spread > 0)
    ratio = xp.where(known, fit.residual_norm, 0) / xp.where(known, fit.spread, 1)
    return or_nan(1 - ratio**2, known)


def noise_level(fit: Estimate) -> tuple[Array, Array]:
    """The standard deviation that multiplies the uncertainty, and where it is known."""
    xp, known = namespace(fit.rss), has_estimate(fit.status)
    level = xp.ones_like(fit.rss)
    if isinstance(fit.sandwich, Factored):  # which has the residuals in it already
        return level, known & (fit.dof > 0) & ~xp.isnan(fit.sandwich.factor[..., 0, 0])
    if fit.level is not None:
        return finite(fit.level), known & xp.isfinite(fit.level)
    if fit.scale_is_estimated:
        known = known & (fit.dof > 0)
        return xp.where(known, fit.residual_norm, 1) / xp.sqrt(
            xp.where(fit.dof > 0, fit.dof, 1)
        ), known
    for variance in (fit.scale, fit.variance):
        if variance is not None:
            root = xp.sqrt(xp.where(known & (variance > 0), variance, 1))
            level = level * xp.where(variance == 0, 0, root)
    return level, known


def _mark(fit: Estimate, rows: Array | None, value: Array, known: Array) -> Array:
    undetermined = fit.undetermined(rows) & has_estimate(fit.status)[..., None]
    return namespace(value).where(undetermined, np.inf, or_nan(value, known))


def _finite_rows(fit: Estimate, rows: Array) -> tuple[Array, Array]:
    xp = namespace(fit.coef)
    return xp.asarray(finite(rows), xp.result_type(rows, fit.coef)), xp.isfinite(rows).all(-1)


def _level_at(fit: Estimate, rows: Array | None) -> tuple[Array, Array | None, Array]:
    """The noise level, finite rows, and where the errors at those rows are known."""
    level, known = noise_level(fit)
    if rows is None:
        return level[..., None], None, known
    rows, valid = _finite_rows(fit, rows)
    return level[..., None], rows, known[..., None] & valid


def standard_errors(fit: Estimate, rows: Array | None = None) -> Array:
    level, rows, known = _level_at(fit, rows)
    return _mark(fit, rows, level * fit.errors.sd(rows), known)


def unmarked_variances(errors: Uncertainty, rows: Array | None, level: Array | float) -> Array:
    value, tangent = (level * errors.sizes(rows)) ** 2, errors.cov_tangent(rows, diagonal=True)
    return value if tangent is None else value + level * (level * tangent)


def variances(fit: Estimate, rows: Array | None = None) -> Array:
    level, rows, known = _level_at(fit, rows)
    return _mark(fit, rows, unmarked_variances(fit.errors, rows, level), known)


def mean_squared_error(fit: Estimate) -> Array:
    return variances(fit).sum(-1)


def unmarked_covariance(errors: Uncertainty, level: Array | float) -> Array:
    root = level * errors.root(None)
    value = matmul(root, hermitian(root))
    if (tangent := errors.cov_tangent(None, diagonal=False)) is not None:
        value = value + level * (level * tangent)
    return hermitian_part(value)


def covariance(fit: Estimate) -> Array:
    xp, (level, known) = namespace(fit.rss), noise_level(fit)
    value = or_nan(unmarked_covariance(fit.errors, level[..., None, None]), known)
    undetermined = fit.undetermined(None) & has_estimate(fit.status)[..., None]
    return xp.where(undetermined[..., None] & xp.eye(value.shape[-1], dtype=bool), np.inf, value)


def predict(fit: Estimate, rows: Array) -> Array:
    rows, valid = _finite_rows(fit, rows)
    return or_nan(matvec(rows, finite(fit.coef)), has_estimate(fit.status)[..., None] & valid)


def _rounding_bound(fit: Estimate, rows: Array | None) -> Array:
    """How far from zero rounding alone can put the estimate at each row."""
    return constant(ROUNDING * fit.rounding[..., None] * fit.uncertainty.sizes(rows))


def _statistic(top: Array, bottom: Array, negligible: Array) -> Array:
    """top / bottom, or 0 for a negligible top. Only an ordinary ratio has a derivative."""
    xp = namespace(top)
    top = xp.where(negligible, top - constant(top), top)
    ordinary = xp.isfinite(top) & xp.isfinite(bottom) & (bottom > 0)
    exception = constant(xp.where(negligible & (bottom == 0), 0, top / bottom))
    return xp.where(ordinary, xp.where(ordinary, top, 0) / xp.where(ordinary, bottom, 1), exception)


def contrast(fit: Estimate, rows: Array | None = None) -> tuple[Array, Array, Array]:
    estimate, stderr = fit.coef if rows is None else predict(fit, rows), standard_errors(fit, rows)
    negligible = abs(estimate) <= _rounding_bound(fit, _level_at(fit, rows)[1])
    return estimate, stderr, _statistic(estimate, stderr, negligible)


def _wald(errors: Uncertainty, rows: Array, estimates: Array) -> tuple[Array, Array]:
    """The norm of the estimates once their errors are whitened, and how many are independent."""
    # As a design, the root's transpose has the covariance that inverts the estimates'.
    xp, design = namespace(estimates), hermitian(errors.root(rows))
    zeros = xp.zeros(design.shape[:-1], design.dtype)
    inverse, _ = solve(Rows(design, zeros), wanted=("factor", "rank"))
    factor = Factored(inverse.factor, inverse.rank, None).root(None)
    standardised = matvec(hermitian(factor), estimates)
    size = length(standardised)
    if (tangent := errors.cov_tangent(rows, diagonal=False)) is not None:
        direction = matvec(factor, standardised) / xp.where(size > 0, size, 1)[..., None]
        size = size / xp.sqrt(1 + inner(direction, matvec(tangent, direction)))
    return size, inverse.rank


def joint_statistic(fit: Estimate, rows: Array) -> tuple[Array, Array]:
    """The root of the F statistic of rows @ β = 0, and the number of independent rows."""
    (level, known), (rows, valid) = noise_level(fit), _finite_rows(fit, rows)
    xp, estimates = namespace(fit.rss), matvec(rows, finite(fit.coef))
    size, count = _wald(fit.errors, rows, estimates)
    plain, independent = (
        (size, count) if fit.sandwich is None else _wald(fit.uncertainty, rows, estimates)
    )
    known = known & valid.all(-1) & ~fit.undetermined(rows).any(-1)
    negligible = (plain <= ROUNDING * fit.rounding) & (independent > 0)
    # A perfect fit leaves a sandwich of zeros, which has no rank of its own.
    level, size = xp.where(count == 0, 0, level), xp.where(count == 0, plain, size)
    count = xp.where(count == 0, independent, count)
    root = _statistic(size, level * xp.sqrt(count.astype(size.dtype)), negligible)
    return or_nan(root, known), xp.broadcast_to(count, root.shape)


def draws(fit: Estimate, normal: Array) -> Array:
    level, known = noise_level(fit)
    value = finite(fit.coef) + level[..., None] * fit.uncertainty.draw(normal)
    return or_nan(value, known[..., None] & ~fit.uncertainty.undetermined(None))


def interval(fit: Estimate, t: Array) -> Array:
    """It reaches at least as far as rounding does, so that it agrees with the test."""
    xp, half = namespace(fit.rss), t.astype(fit.rss.dtype) * standard_errors(fit)
    # Each part of a complex estimate has half the variance.
    half = xp.maximum(half * 0.5**0.5 if is_complex(fit.coef) else half, _rounding_bound(fit, None))
    if is_complex(fit.coef):  # multiplying by 1 + 1j would turn inf into NaN
        half = half.repeat(2, -1).view(fit.coef.dtype) if xp is np else jax.lax.complex(half, half)
    return xp.stack([fit.coef - half, fit.coef + half], axis=-1)


def by_group(
    fit: Estimate, rows: Array, index: Array, member: Callable[[Estimate, Array], Any]
) -> Any:
    """`member` at each of the rows (..., m, k), from the problem at its index; −1 is `unseen`.

    The groups are the fit's last batch axis, and the rows take their place.
    """
    xp, axis = namespace(fit.coef, rows, index), fit.status.ndim - 1
    rows = xp.moveaxis(rows[(None,) * (axis + 2 - rows.ndim)], axis, 0)

    def some(piece: tuple[Array, Array]) -> Any:
        rows, index = piece
        each = jax.tree.map(lambda x: x if x.shape[axis] == 1 else x.take(index.clip(0), axis), fit)
        rows = xp.moveaxis(rows, 0, axis)[..., None, :]
        values = member(each, rows)
        unseen = (
            jax.tree.map(lambda _: np.nan, values)
            if fit.unseen is None
            else member(fit.unseen, rows)
        )

        def chosen(own: Array, other: Any) -> Array:
            seen = index.reshape(-1, *[1] * (own.ndim - axis - 1)) >= 0
            return xp.moveaxis(xp.where(seen, own, other), axis, 0).squeeze(axis + 1)

        return jax.tree.map(chosen, values, unseen)

    # Each row takes a copy of its problem's p×p factor.
    entries = rows.shape[-1] ** (1 if member is predict else 2) * math.prod(fit.status.shape[:-1])
    results = in_pieces(some, (rows, index), PIECE // max(entries, 1))
    return jax.tree.map(lambda x: xp.moveaxis(x, 0, axis), results)
