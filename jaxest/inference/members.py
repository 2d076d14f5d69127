"""The members of a `Fit` that are computed when read, as pure JAX functions.

They work on finite stand-ins and put NaN in last. Otherwise a failed problem would leak NaN into
the gradient of whatever it shares with the others.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxest.core.dense import finite, hermitian, hermitian_part, inner
from jaxest.core.product import matmul, matvec
from jaxest.core.solve import solve
from jaxest.core.sums import length, trailing
from jaxest.core.types import Rows
from jaxest.inference.uncertainty import Factored
from jaxest.status import has_estimate

if TYPE_CHECKING:
    from jaxest.fit import Fit


def _or_nan(value: Array, valid: Array) -> Array:
    return jnp.where(trailing(valid, value), value, jnp.nan)


def scale(fit: "Fit") -> Array:
    live = has_estimate(fit.status)
    if fit._residual_norm is None:
        return _or_nan(jnp.ones_like(fit.rss) if fit._scale is None else fit._scale, live)
    return _or_nan(fit.rss / jnp.maximum(fit.dof, 1), live & (fit.dof > 0))


def noise_level(fit: "Fit") -> tuple[Array, Array]:
    """The standard deviation that multiplies the uncertainty, and where it is known."""
    level, known = jnp.ones_like(fit.rss), has_estimate(fit.status)
    if fit._robust:  # the sandwich has the residuals in it already
        return level, known & (fit.dof > 0) & ~jnp.isnan(fit._uncertainty.factor[..., 0, 0])  # type: ignore[attr-defined]
    if fit._residual_norm is not None:
        known &= fit.dof > 0
        dof = jnp.maximum(fit.dof, 1).astype(level.dtype)
        return jnp.where(known, fit._residual_norm, 1) / jnp.sqrt(dof), known
    for variance in (fit._scale, fit._variance):
        if variance is not None:
            root = jnp.sqrt(jnp.where(known & (variance > 0), variance, 1))
            level *= jnp.where(variance == 0, 0, root)
    return level, known


def _mark(fit: "Fit", rows: Array | None, value: Array, known: Array) -> Array:
    undetermined = fit._uncertainty.undetermined(rows) & has_estimate(fit.status)[..., None]
    return jnp.where(undetermined, jnp.inf, _or_nan(value, known))


def _finite_rows(fit: "Fit", rows: Array | None) -> tuple[Array | None, Array | bool]:
    if rows is None:
        return None, True
    return finite(rows).astype(jnp.result_type(rows, fit.coef)), jnp.isfinite(rows).all(-1)


def standard_errors(fit: "Fit", rows: Array | None = None) -> Array:
    (level, known), (rows, valid) = noise_level(fit), _finite_rows(fit, rows)
    value = level[..., None] * fit._uncertainty.sd(rows)
    return _mark(fit, rows, value, known[..., None] & valid)


def variances(fit: "Fit", rows: Array | None = None) -> Array:
    (level, known), (rows, valid) = noise_level(fit), _finite_rows(fit, rows)
    value = (level[..., None] * fit._uncertainty.sizes(rows)) ** 2
    if (drift := fit._uncertainty.drift(rows, diagonal=True)) is not None:
        value += level[..., None] * (level[..., None] * drift)
    return _mark(fit, rows, value, known[..., None] & valid)


def mean_squared_error(fit: "Fit") -> Array:
    return variances(fit).sum(-1)


def covariance(fit: "Fit") -> Array:
    level, known = noise_level(fit)
    level = level[..., None, None]
    root = level * fit._uncertainty.root(None)
    value = matmul(root, hermitian(root))
    if (drift := fit._uncertainty.drift(None, diagonal=False)) is not None:
        value += level * (level * drift)
    value = _or_nan(hermitian_part(value), known)
    undetermined = fit._uncertainty.undetermined(None) & has_estimate(fit.status)[..., None]
    return jnp.where(undetermined[..., None] & jnp.eye(value.shape[-1], dtype=bool), jnp.inf, value)


def predict(fit: "Fit", rows: Array) -> Array:
    clean, valid = _finite_rows(fit, rows)
    assert clean is not None
    return _or_nan(matvec(clean, finite(fit.coef)), has_estimate(fit.status)[..., None] & valid)


def _ratio(top: Array, bottom: Array) -> Array:
    """top / bottom, with derivative zero where the result is not an ordinary number."""
    ordinary = jnp.isfinite(top) & jnp.isfinite(bottom) & (bottom > 0)
    exception = lax.stop_gradient(top / bottom)
    return jnp.where(
        ordinary, jnp.where(ordinary, top, 0) / jnp.where(ordinary, bottom, 1), exception
    )


def contrast(fit: "Fit", rows: Array) -> tuple[Array, Array, Array]:
    estimate, stderr = predict(fit, rows), standard_errors(fit, rows)
    return estimate, stderr, _ratio(estimate, stderr)


def joint_statistic(fit: "Fit", rows: Array) -> tuple[Array, Array]:
    """The root of the F statistic of rows @ β = 0, and the number of independent rows."""
    (level, known), (clean, valid) = noise_level(fit), _finite_rows(fit, rows)
    assert clean is not None
    # As a design, the root's transpose has the covariance that inverts the estimates'.
    design = hermitian(fit._uncertainty.root(clean))
    inverse, _ = solve(Rows(design, jnp.zeros(design.shape[:-1], design.dtype)))
    factor = Factored(inverse.factor, inverse.rank, None).root(None)
    standardised = matvec(hermitian(factor), matvec(clean, finite(fit.coef)))
    size = length(standardised)
    if (drift := fit._uncertainty.drift(clean, diagonal=False)) is not None:
        direction = matvec(factor, standardised) / jnp.where(size > 0, size, 1)[..., None]
        size /= jnp.sqrt(1 + inner(direction, matvec(drift, direction)))
    known = known & jnp.all(valid, -1) & ~fit._uncertainty.undetermined(clean).any(-1)
    root = _ratio(size, level * jnp.sqrt(inverse.rank.astype(size.dtype)))
    return _or_nan(root, known), jnp.broadcast_to(inverse.rank, root.shape)


def draws(fit: "Fit", normal: Array) -> Array:
    level, known = noise_level(fit)
    value = finite(fit.coef) + level[..., None] * fit._uncertainty.draw(normal)
    return _or_nan(value, known[..., None] & ~fit._uncertainty.undetermined(None))


def interval(fit: "Fit", t: Array) -> Array:
    half = t.astype(fit.rss.dtype) * standard_errors(fit)
    if jnp.iscomplexobj(fit.coef):  # each part has half the variance
        half = lax.complex(half * 0.5**0.5, half * 0.5**0.5)
    return jnp.stack([fit.coef - half, fit.coef + half], axis=-1)


def by_group(
    fit: "Fit", rows: Array, index: Array, member: Callable[["Fit", Array], Array]
) -> Array:
    """`member` at each row, from the problem at its index, or NaN where that is −1."""
    each = jax.tree.map(lambda x: x if len(x) == 1 else x[index], fit)
    return jnp.where(index < 0, jnp.nan, member(each, rows[:, None])[:, 0])
