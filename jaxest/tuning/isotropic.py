"""The best isotropic prior of one problem, by a global search in the design's eigenbasis."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxest.core import linalg
from jaxest.core.arrays import abs2, hermitian
from jaxest.core.sums import UNROLLED, column_sum
from jaxest.tuning.evidence import Data, Model, deviance

GRID = 24
FACTORS = 4  # per logarithm on the grid, where they are the cost; more could overflow
NEWTON_STEPS = 8


def best_variance(data: Data, model: Model) -> tuple[Array, Array, Array, Array]:
    """The variance relative to the scale, the scale, the deviance, and whether it is an optimum."""
    X, y, q = data.X[0], data.y[0], model.varying
    flat, logdet = X.shape[1] - q, data.logdet
    if flat:  # coefficients without a prior are integrated out
        T = linalg.qr(jnp.column_stack([X[:, q:], X[:, :q], y]))[1]
        pivots = abs(jnp.diag(T)[:flat])
        logdet += (
            2
            * jnp.log(
                jnp.where(pivots > 8 * model.eps * abs(X[:, q:]).max(0), pivots, jnp.nan)
            ).sum()
        )
        X, y = T[flat:, flat:-1], T[flat:, -1]
    values, vectors = linalg.svd(hermitian(X[:q]))
    gains, squares = values**2, abs2(column_sum(jnp.conj(vectors) * y[:q, None]))
    rest, dimension, top = abs2(y[q:]).sum(), data.nobs - flat, gains.max()
    seen, top = gains > 4 * q * jnp.finfo(gains.dtype).eps * top, jnp.where(top > 0, top, 1)
    gains = jnp.where(seen, gains / top, 0)

    def terms(variance: Array, group: int = 1) -> tuple[Array, Array]:
        totals = 1 + variance * gains
        factors = totals
        if group > 1:
            factors = jnp.stack([math.prod(totals[i : i + group]) for i in range(0, q, group)])
        return column_sum(jnp.log(factors)), rest + column_sum(squares / totals)

    def objective(variance: Array, group: int = 1) -> Array:
        growth, rss = terms(variance, group)
        return growth + (dimension * jnp.log(rss) if model.learn_scale else rss)

    def slope(u: Array) -> Array:
        """At the variance expm1(u), which reaches 0 and is logarithmic far from it."""
        return jax.jvp(lambda u: objective(jnp.expm1(u)), (u,), (jnp.ones_like(u),))[1]

    # Past this, the prior explains every direction many times over.
    floor = jnp.where(dimension > seen.sum(), 1e-32, 1e-10) * squares.sum()
    least = (
        jnp.maximum(rest + jnp.where(seen, 0, squares).sum(), floor) / dimension
        if model.learn_scale
        else 1
    )
    spacing = jnp.log1p(10 * jnp.where(seen, (1 + squares / least) / gains, 0).max()) / (GRID - 1)

    group = FACTORS if q <= UNROLLED else 1
    values = jax.vmap(lambda i: objective(jnp.exp(i * spacing) - 1, group))(jnp.arange(GRID))
    u = jnp.where(jnp.isnan(values), jnp.inf, values).argmin() * spacing

    def newton(_: Array, bracket: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        low, u, high = bracket
        first, second = jax.jvp(slope, (u,), (jnp.ones_like(u),))
        low, high = jnp.where(first < 0, u, low), jnp.where(first < 0, high, u)
        step = u - first / second
        return low, jnp.where((step >= low) & (step <= high), step, (low + high) / 2), high

    bracket = jnp.maximum(u - spacing, 0), u, u + spacing
    _, u, _ = lax.fori_loop(0, NEWTON_STEPS, newton, bracket)
    growth, rss = terms(jnp.expm1(u))
    scale = rss / dimension if model.learn_scale else jnp.ones(())
    total = deviance(logdet + growth, rss, dimension, scale, jnp.iscomplexobj(X))
    optimal = jnp.where(u == 0, slope(u) > -1e-5, abs(slope(u)) < 1e-5)
    return jnp.expm1(u) / top, scale, total, optimal & jnp.isfinite(total)
