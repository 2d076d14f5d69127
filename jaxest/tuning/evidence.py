"""The evidence of a pool as a function of its prior, and the rule for its slope in that prior.

With S = I + ZPZᴴ, dS⁻¹ = −S⁻¹Z dP ZᴴS⁻¹ and d log det S = tr(ZᴴS⁻¹Z dP).
"""

import math
from typing import Any, NamedTuple

from jax import Array

from jaxest.core import linalg, marginal
from jaxest.core.arrays import (
    abs2,
    conj,
    constant,
    hermitian,
    hermitian_part,
    identity_like,
    is_complex,
    joined,
    namespace,
    pad_end,
    real_diagonal,
    variation,
)
from jaxest.core.product import matmul
from jaxest.tuning.plan import Plan
from jaxest.tuning.pool import Pool, outer_sum, stacked, turned


class Evaluation(NamedTuple):
    deviance: Array  # −2 log evidence, or −log evidence for complex data, in the pool's unit
    slope: Array  # of the deviance in the relative prior
    scale_slope: Array  # and in the logarithm of the scale
    scale: Array
    mean: Array  # of the learned columns
    mean_factor: Array  # the upper triangular F, with FFᴴ the mean's covariance at unit scale
    information: Array  # the mean of ZᴴS⁻¹Z over the problems


def in_frame(pool: Pool, frame: Array) -> Pool:
    """With the varying columns times a matrix, or a diagonal one given as a vector."""
    frame = frame if frame.ndim == 2 else frame * namespace(frame).eye(pool.Z.shape[-1])
    changes = pool.changes and (pool.changes[0], matmul(hermitian(frame), pool.changes[1]))
    return pool._replace(Z=turned(pool.Z, frame), changes=changes)


def evaluate(root: Array, scale: Any, pool: Pool, plan: Plan, prior: Any = None) -> Evaluation:
    """At the prior root rootᴴ, relative to the scale. The mean is profiled out, or the scale too.

    Of a smooth pool it has first derivatives, which for the root arrive through its `prior`.
    """
    xp, (_, q, width), k = namespace(pool.J), pool.J.shape, len(pool.centre)
    if pool.changes is None:
        rows, grams, logdets = marginal.whiten(root[None], pool.Z, pool.J)
    else:
        rows, grams, logdets, change = _with_derivatives(root, prior, pool, plan)
    T = stacked(constant(rows[..., : k + 1]), pool.count, pool.lower, plan)
    F = linalg.upper_inverse(T[:k, :k]) if k else T[:0, :0]
    mean, logdet = F @ T[:k, k], plan.total(pool.count * logdets.sum())
    rss = (
        abs2(T[k, k])
        + pool.rest
        + plan.total(pool.count * abs2(constant(rows[..., k + 1 :])).sum())
    )
    logdet = logdet + plan.reml * 2 * xp.log(real_diagonal(T)[:k]).sum()

    # The combinations of J's columns that are residuals.
    residuals = xp.eye(width, width - k, -k) - pad_end(mean, 0, width - k)[:, None] * xp.eye(
        1, width - k
    )
    if pool.changes is not None:
        rss = rss + (conj(residuals) * matmul(change, residuals)).real.sum()
        step = F @ (hermitian(F) @ (change[:k] @ residuals[:, 0]))
        mean, residuals = mean + step, residuals.at[:k, 0].add(-step)
        relative = matmul(hermitian(F), matmul(change[:k, :k], F))
        F, logdet = F - matmul(F, relative) / 2, logdet + plan.reml * real_diagonal(relative).sum()

    dimension = xp.maximum(pool.dimension, 1)
    scale = rss / dimension if scale is None else scale
    turn = joined([residuals / xp.sqrt(scale), pad_end(F, 0, width - k)[:, : k * plan.reml]], -1)
    pulls = outer_sum(turned(grams, xp.pad(turn, [(q, 0), (0, 0)])))
    information = xp.einsum("bij->ij", grams)[:, :q]
    information, spread = plan.total((pool.count * information, pool.count * pulls))
    return Evaluation(
        deviance=deviance(logdet + pool.logdet, rss, dimension, scale, is_complex(T)),
        slope=hermitian_part(information - spread),
        scale_slope=dimension - rss / scale,
        scale=scale,
        mean=mean,
        mean_factor=F,
        information=hermitian_part(information) / pool.size,
    )


def _with_derivatives(root: Array, prior: Array, pool: Pool, plan: Plan) -> tuple[Array, ...]:
    """`marginal.whiten` to first order, and zeros with the derivative of the pool's JᴴS⁻¹J."""
    q, (lower, cross) = len(root), pool.changes
    W, _, logdets = marginal.whiten(root[None], pool.Z, identity_like(pool.Z))
    rows = matmul(W, joined([pool.Z, pool.J], -1))
    growth = variation(matmul(matmul(rows[..., :q], prior), hermitian(rows[..., :q])))
    rows = rows - matmul(growth, constant(rows)) / 2
    grams = matmul(hermitian(rows[..., :q]), rows)

    # Where the varying columns move into the lower rows, S joins those to the upper ones.
    shrunk = constant(matmul(prior, grams))
    pulled = cross - matmul(hermitian(shrunk[..., :q]), cross)
    J, cross, shrunk = (a.reshape(-1, a.shape[-1]) for a in (rows[..., q:], cross, shrunk[..., q:]))
    change = hermitian_part(matmul(hermitian(J), constant(J)) - matmul(hermitian(cross), shrunk))
    change = lower + variation(plan.total(2 * pool.count * change))
    logdets = logdets + real_diagonal(growth).sum(-1)
    return rows[..., q:], grams.at[..., q:].add(pulled), logdets, change


def deviance(logdet: Array, rss: Array, dimension: Array, scale: Array, is_complex: bool) -> Array:
    log = namespace(scale).log
    return logdet + rss / scale + dimension * log((1 if is_complex else 2) * math.pi * scale)
