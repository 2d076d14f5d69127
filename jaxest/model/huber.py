"""Huber's M-estimate by reweighted least squares, with the defaults of statsmodels' `RLM`."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxest.core.arrays import constant, finite, namespace, or_nan, pad_end, tangent_only
from jaxest.core.batches import if_any
from jaxest.core.compress import compress
from jaxest.core.product import matvec
from jaxest.core.solve import solve
from jaxest.core.sums import length, median
from jaxest.core.types import Rows, used, weighted
from jaxest.inference import members
from jaxest.inference.estimate import Estimate
from jaxest.inference.uncertainty import Factored
from jaxest.model.iteration import until_done
from jaxest.status import Status, flag, has_estimate

BOUND = 1.345  # on a row's pull, in noise levels: 95% efficiency under normal noise
QUARTILE = 0.6744897501960817  # the median size of a standard normal value
TOLERANCE = 1e-8  # on the last change of the fitted values, in noise levels
ACCELERATED, MOST_STEPS = 20, 1000
LONGEST_LEAP = 300  # in steps


class _Data(NamedTuple):
    X: Array  # X and y are multiplied by the roots of the weights
    y: Array
    kept: Any
    level: Any  # if it is stated
    R: Array  # X's triangle, over the root of the number of rows
    sizes: Array  # of its columns
    tolerance: Array
    least: Array  # of the sizes in y that are not 0

    def rounding(self, coef: Array) -> Array:
        """Of a residual."""
        limits = np.finfo(coef.dtype)
        return limits.eps * namespace(coef).einsum("...j,...j", self.sizes, abs(coef)).clip(
            min=self.least
        )

    def level_and_bound(self, coef: Array, sizes: Array) -> tuple[Array, Array]:
        level = median(sizes, self.kept) / QUARTILE if self.level is None else self.level
        least = 8 * constant(self.rounding(coef)) + np.finfo(coef.dtype).tiny
        return level, namespace(coef).maximum(BOUND * level, least)[..., None]


def estimate(plain: Estimate, rows: Rows) -> Estimate:
    """From the least squares fit of those rows."""
    xp, real, live = namespace(plain.coef), plain.rss.dtype, has_estimate(plain.status)
    data, dof = _data(plain, rows), plain.dof
    fixed = jax.tree.map(constant, data)
    start = finite(constant(plain.coef))
    state = _State(start, start, pad_end(0 * start, -1, 1), 0 * plain.status.astype(np.int32))
    state, done = until_done(_reweighted, state, fixed, ~live | (dof <= 0), MOST_STEPS)
    coef = finite(state.coef)
    coef = coef if xp is np else coef + _change(coef, data)

    residuals = data.y - matvec(data.X, coef)
    level, bound = data.level_and_bound(coef, abs(residuals))
    nobs, norm = xp.maximum(plain.nobs, 1).astype(real), length(residuals)
    # Huber's own covariance, with his correction for small samples. Excluded rows hold zeros.
    share = xp.maximum(nobs - (abs(residuals) > bound).sum(-1).astype(real), 1) / nobs
    correction = 1 + plain.rank.astype(real) / nobs * (1 - share) / share
    spread = length(xp.clip(residuals, -bound, bound)) / xp.sqrt(xp.maximum(dof, 1))
    variance = 1 if plain.variance is None else xp.where(live, plain.variance, 1)
    estimated = plain.scale_is_estimated
    fit = plain._replace(
        coef=coef,
        rss=norm**2 / variance,
        residual_norm=norm,
        rounding=fixed.rounding(constant(coef)) * nobs**0.5,
        scale=or_nan(level**2 / variance, xp.broadcast_to(dof > 0, live.shape))
        if estimated
        else plain.scale,
        level=xp.where(
            (dof > 0) & ~_has_collapsed(constant(residuals), constant(level), fixed),
            correction * spread / share,
            np.nan,
        ),
        test_dof=dof.clip(0) if estimated else None,
    )
    return fit.flagged(flag(~done, Status.NOT_CONVERGED))


def _has_collapsed(residuals: Array, level: Array, data: _Data) -> Array:
    """Whether the level has fallen toward 0 because half of the rows can be fitted exactly.

    The estimate is then its limit, and the level says nothing about the other rows.
    """
    xp, sizes = namespace(residuals), abs(residuals)
    suspect = (level < 0.05 * sizes.max(-1)) & (data.level is None)

    def exactly(_: Any) -> Array:
        near = sizes <= 2 * median(sizes, data.kept)[..., None]
        half, _ = solve(Rows(data.X, data.y, mask=near), wanted=("residual_norm", "rounding"))
        rounding = members.ROUNDING * half.rounding
        return suspect & (half.residual_norm <= rounding) & (sizes.max(-1) > 1e3 * rounding)

    return if_any(suspect, exactly, lambda _: xp.zeros_like(suspect), (data, sizes, suspect))


def _data(plain: Estimate, rows: Rows) -> _Data:
    xp, w, eps = namespace(plain.coef), rows.weight(), np.finfo(rows.dtype).eps
    X, y, kept = finite(rows.X), finite(rows.y).astype(rows.dtype, copy=False), None
    if w is not None:
        kept = (w > 0) & xp.isfinite(w)
        root = xp.where(kept, xp.sqrt(xp.where(kept, w, 1)), 0)
        X, y = root[..., None] * X, weighted(root, used(root, y))
    R = compress(Rows(constant(X), xp.zeros_like(X[..., 0]))).R
    R = R / xp.sqrt(xp.maximum(plain.nobs, 1).astype(R.dtype))[..., None, None]
    level = None if plain.scale_is_estimated else members.noise_level(plain)[0]
    tolerance = xp.maximum(TOLERANCE, xp.fmin(4 * eps * finite(plain.cond).clip(min=4), eps**0.5))
    least = finite(xp.where(y != 0, abs(constant(y)), np.inf).min(-1))
    return _Data(X, y, kept, level, R, length(R.mT), tolerance, least)


class _State(NamedTuple):
    coef: Array
    last: Array  # the last reweighted fit
    move: Array  # from where that started, in the fitted values
    steps: Array


def _reweighted(state: _State, data: _Data) -> tuple[_State, Array]:
    xp, coef = namespace(state.coef), state.coef
    sizes = abs(data.y - matvec(data.X, coef))
    level, bound = data.level_and_bound(coef, sizes)
    rows = Rows(data.X, data.y, bound / xp.maximum(sizes, bound))
    new = solve(rows, wanted=("coef",))[0].coef
    move = xp.einsum("...ij,...j", data.R, new - coef)
    # Leaps magnify rounding. A level that falls to 0 is left crawling at that size when they end.
    resolution = xp.where(state.steps < MOST_STEPS // 2, 4, LONGEST_LEAP).astype(move.dtype)
    done = length(move) <= data.tolerance * level + resolution * data.rounding(coef)
    # Anderson's secant step halves the steps. A search that crawls gets a long one now and then.
    # Reweighting alone is sure to end, so it has the last steps.
    change, steps = (state.move - move) / bound, state.steps
    share = finite(xp.vecdot(move / bound, change) / xp.vecdot(change, change))
    early, leaping = (
        (steps > 0) & (steps <= ACCELERATED),
        (steps % 10 == 9) & (steps < MOST_STEPS // 2),
    )
    share = (
        xp.where(early, share.clip(-0.5, 2), xp.where(leaping, share.clip(0, LONGEST_LEAP), 0))
        * ~done
    )
    return _State(new + share[..., None] * (new - state.last), new, move, state.steps + 1), done


def _change(coef: Array, data: _Data) -> Array:
    """Zeros with the estimate's derivative. It is linear in the bound until a row crosses it."""
    xp, fixed = namespace(coef), jax.tree.map(constant, data)
    residuals = data.y - matvec(data.X, coef)
    level, bound = fixed.level_and_bound(coef, abs(constant(residuals)))
    inside = abs(residuals) <= bound
    inner, _ = solve(Rows(fixed.X, fixed.y * 0, mask=inside))
    F = Factored(inner.factor, inner.rank, None).root(None)

    def response(X: Array, pulls: Array) -> Array:
        return matvec(F, matvec(F.mT, matvec(X.mT, pulls)))

    signs = xp.where(inside, 0, xp.sign(constant(residuals)))
    direct = tangent_only(response(data.X, xp.where(inside, residuals, signs * bound)))
    per_level = response(fixed.X, BOUND * signs)
    if data.level is not None:
        return direct + per_level * tangent_only(data.level)[..., None]

    def level_at(residuals: Array) -> Array:
        return median(abs(residuals), data.kept) / QUARTILE

    feedback = jax.jvp(level_at, (constant(residuals),), (matvec(fixed.X, per_level),))[1]
    gain = finite(1 / (1 + feedback))
    return (
        direct
        + per_level
        * (gain * tangent_only(level_at(residuals - matvec(fixed.X, direct))))[..., None]
    )
