"""The best isotropic prior of one problem, by a global search in the design's eigenbasis."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxest.core import linalg
from jaxest.core.arrays import abs2, hermitian
from jaxest.core.product import matmul, matvec
from jaxest.core.rank import CUTOFF
from jaxest.core.sums import UNROLLED, column_sum, length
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
    gains, squares, rest, is_accurate = _spectrum(X[:q], y)
    seen, dimension = gains > 0, data.nobs - flat
    # The search is on numbers of order 1, whatever the units.
    top, total = gains.max(), rest + squares.sum()
    top, unit = jnp.where(top > 0, top, 1), jnp.where(model.learn_scale & (total > 0), total, 1)
    gains, squares, rest = gains / top, squares / unit, rest / unit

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
    least = jnp.maximum(rest, floor) / dimension if model.learn_scale else 1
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
    rss = rss * unit
    scale = rss / dimension if model.learn_scale else jnp.ones(())
    total = deviance(logdet + growth, rss, dimension, scale, jnp.iscomplexobj(X))
    optimal = jnp.where(u == 0, slope(u) > -1e-5, abs(slope(u)) < 1e-5)
    return jnp.expm1(u) / top, scale, total, optimal & is_accurate & jnp.isfinite(total)


def _spectrum(X: Array, y: Array) -> tuple[Array, Array, Array, Array]:
    """The eigenvalues of XXᴴ, |y|² along each eigenvector and beyond, and whether those hold.

    Rotating the columns keeps small ones accurate beside huge ones, so a direction counts as zero
    only if the columns cancel in it.
    """
    values, V = linalg.svd(X)
    eps, sizes = jnp.finfo(values.dtype).eps, length(X.T)
    seen = values > CUTOFF * eps * column_sum(abs(V) * sizes[:, None])
    U = matmul(X, V) * jnp.where(seen, 1 / values, 0)
    along = column_sum(jnp.conj(U) * y[: len(X), None])
    rest = abs2(y[: len(X)] - matvec(U, along)).sum() + abs2(y[len(X) :]).sum()
    is_accurate = abs(matmul(hermitian(U), U) - jnp.diag(seen.astype(U.dtype))).max() < 1e-6
    return jnp.where(seen, values**2, 0), abs2(along), rest, is_accurate
