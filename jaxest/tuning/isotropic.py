"""The best isotropic prior of each problem, by a global search in its design's eigenbasis."""

import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxest.core import linalg
from jaxest.core.arrays import abs2, hermitian, is_complex, joined, loop, namespace
from jaxest.core.product import matmul
from jaxest.core.rank import CUTOFF
from jaxest.core.sums import UNROLLED, column_sum, length
from jaxest.tuning.evidence import deviance
from jaxest.tuning.plan import Plan
from jaxest.tuning.pool import FLOOR

GRID = 24
FACTORS = 4  # per logarithm on the grid, where they are the cost; more could overflow
NEWTON_STEPS = 8


class Best(NamedTuple):
    variance: Array  # relative to the scale
    typical: Array  # the relative variance that is as large as the noise
    level: Array  # the root of the scale
    deviance: Array
    converged: Array
    determined: Array


def best_variance(X: Array, y: Array, dimension: Array, logdet: Array, plan: Plan) -> Best:
    """For a batch of triangles. The eigenvalues are on the first axis, for long passes."""
    xp, q = namespace(X, y), X.shape[-1]
    # The search is on numbers of order 1, whatever the units.
    unit = length(y) if plan.learn_scale else xp.ones(y.shape[:-1])
    values, squares, rest, is_accurate = _spectrum(
        X[..., :q, :], y / xp.where(unit > 0, unit, 1)[..., None]
    )
    top = xp.where(values.max(0) > 0, values.max(0), 1)
    gains, seen, rest = (values / top) ** 2, values > 0, rest + FLOOR**2 * plan.learn_scale
    count, size = seen.sum(0), xp.maximum(dimension, 1)

    def terms(variance: Array, group: int = 1) -> tuple[Array, Array]:
        totals = factors = 1 + variance * gains
        if group > 1:
            factors = xp.stack([math.prod(totals[i : i + group]) for i in range(0, q, group)])
        return column_sum(xp.log(factors)), rest + column_sum(squares / totals)

    def slopes(u: Array) -> tuple[Array, Array]:
        """Two, at the variance expm1(u), which reaches 0 and is logarithmic far from it."""
        variance = xp.expm1(u)
        inverse = 1 / (1 + variance * gains)
        rates, shares = (1 + variance) * gains * inverse, squares * inverse
        falls, first = shares * rates, column_sum(rates)
        second, fall = first - column_sum(rates * rates), column_sum(falls)
        bend = 2 * column_sum(falls * rates) - fall
        if not plan.learn_scale:
            return first - fall, second + bend
        rss = rest + column_sum(shares)
        return first - size * fall / rss, second + size * (bend / rss - (fall / rss) ** 2)

    # Past this, the prior explains every direction many times over.
    least = xp.where(size > count, rest, xp.maximum(rest, 1e-10)) / size if plan.learn_scale else 1
    spacing = xp.log1p(10 * xp.where(seen, (1 + squares / least) / gains, 0).max(0)) / (GRID - 1)

    def look(i: Any, best: tuple[Array, Array]) -> tuple[Array, Array]:
        growth, rss = terms(xp.exp(i * spacing) - 1, FACTORS if q <= UNROLLED else 1)
        value = growth + (size * xp.log(rss) if plan.learn_scale else rss)
        return xp.where(value < best[1], i * spacing, best[0]), xp.fmin(value, best[1])

    def newton(_: Any, bracket: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        low, u, high = bracket
        first, second = slopes(u)
        low, high = xp.where(first < 0, u, low), xp.where(first < 0, high, u)
        step = u - first / second
        return low, xp.where((step >= low) & (step <= high), step, (low + high) / 2), high

    zero = xp.zeros((), int)
    u, _ = loop(zero, GRID, look, (xp.zeros_like(spacing), xp.full_like(spacing, np.inf)))
    _, u, _ = loop(zero, NEWTON_STEPS, newton, (xp.maximum(u - spacing, 0), u, u + spacing))
    (growth, rss), slope = terms(xp.expm1(u)), slopes(u)[0]
    scale = rss / size if plan.learn_scale else xp.ones_like(rss)
    total = deviance(logdet + growth, rss, size, scale, is_complex(X))
    optimal = xp.where(u == 0, slope > -1e-5, abs(slope) < 1e-5) & is_accurate & xp.isfinite(total)
    # Where every direction of the data has the same gain, the prior is just more noise.
    like_noise = (
        plan.learn_scale & (count >= dimension) & (xp.where(seen, gains, 1).min(0) > 1 - 1e-5)
    )
    level, total = unit * xp.sqrt(scale), total + 2 * size * xp.log(unit)
    return Best(xp.expm1(u) / top**2, 1 / top**2, level, total, optimal, (count > 0) & ~like_noise)


def _spectrum(X: Array, y: Array) -> tuple[Array, Array, Array, Array]:
    """X's singular values, |y|² along each left vector and beyond them, and whether those hold.

    Rotating the columns keeps small ones accurate beside huge ones, so a direction counts as zero
    only if the columns cancel in it.
    """
    xp, q, (values, V) = namespace(X, y), X.shape[-1], linalg.svd(X)
    floor = (
        CUTOFF * np.finfo(values.dtype).eps * matmul(length(X.mT)[..., None, :], abs(V))[..., 0, :]
    )
    values = xp.where(values > floor, values, 0)
    U = matmul(X, V) * xp.where(values > 0, 1 / values, 0)[..., None, :]
    along = matmul(hermitian(U), y[..., :q, None])
    rest = length(joined([y[..., :q] - matmul(U, along)[..., 0], y[..., q:]], -1)) ** 2
    loss = matmul(hermitian(U), U) - xp.eye(q) * (values > 0)[..., None]
    is_accurate = length(loss.reshape(*loss.shape[:-2], q * q)) < 1e-6 * q
    values, squares = (xp.moveaxis(a, -1, 0).copy() for a in (values, abs2(along[..., 0])))
    return values, squares, rest, is_accurate
