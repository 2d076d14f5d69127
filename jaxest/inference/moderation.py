"""Scales that borrow from the whole batch, by Smyth's empirical Bayes method, as limma has it.

The true scales are taken as scaled inverse χ², whose two parameters follow from the mean and the
variance of the logarithms of the estimated ones.
"""

import functools
from typing import Any

import jax.scipy.special
import numpy as np
from jax import Array

from jaxest.core.arrays import is_complex, namespace, or_nan
from jaxest.core.sums import median
from jaxest.core.x64 import in_double
from jaxest.host.dispatch import run
from jaxest.inference.estimate import Estimate
from jaxest.inference.members import ROUNDING
from jaxest.status import has_estimate

FLOOR = 1e-5  # of the median scale, which a smaller one counts as, so that its logarithm is finite
NEWTON_STEPS = 15


def moderated(fit: Estimate) -> Estimate:
    operands = fit.residual_norm, fit.rounding, fit.variance, fit.counted_rows, fit.rank, fit.status
    members = run(_members, operands, 0, 1 + is_complex(fit.coef))
    return fit._replace(**members)


def _members(*operands: Any) -> dict[str, Array]:
    *arrays, parts = operands
    return in_double(functools.partial(_in_double, parts), *arrays, like=arrays[0].dtype)  # type: ignore[no-any-return]


def _in_double(
    parts: int, norm: Array, rounding: Array, variance: Any, rows: Array, rank: Array, status: Array
) -> dict[str, Array]:
    xp, live = namespace(norm), has_estimate(status)
    dof = xp.where(live, (rows - rank).clip(0), 0).astype(float)
    known, root = dof > 0, 1.0 if variance is None else xp.sqrt(xp.where(live, variance, 1))
    levels = xp.where(known, norm, 0) / root / xp.sqrt(xp.where(known, dof, 1))
    # Where most fits are perfect, the floor comes from the others.
    rough = known & (norm > ROUNDING * rounding)
    typical = median(levels.ravel(), xp.where(2 * rough.sum() > known.sum(), known, rough).ravel())
    scales = (levels / xp.where(typical > 0, typical, 1)) ** 2

    prior, prior_dof = _prior(xp.maximum(scales, FLOOR).ravel(), parts * dof.ravel())
    prior_dof = prior_dof / parts
    share = dof / xp.where(known, dof + prior_dof, 1)
    level = typical * xp.sqrt(xp.maximum(share * scales + (1 - share) * prior, 1e-300))
    dof = xp.where(live, xp.minimum(dof + prior_dof, dof.sum()), 0)
    return {
        "scale": or_nan(level**2, dof > 0),
        "level": or_nan(level * root, dof > 0),
        "test_dof": dof,
        "effective_nobs": dof + rank,
    }


def _prior(scales: Array, dof: Array) -> tuple[Array, Array]:
    """The typical scale, and its degrees of freedom. Those are huge if all scales look alike."""
    xp, known = namespace(scales), dof > 0
    count, half = known.sum(), xp.where(known, dof, 1) / 2

    def mean(values: Array) -> Array:
        return xp.where(known, values, 0).sum() / xp.maximum(count, 1)

    logs = xp.log(scales) - _polygamma(0, half) + xp.log(half)
    spread = mean((logs - mean(logs)) ** 2) * count / xp.maximum(count - 1, 1)
    excess = spread - mean(_polygamma(1, half))
    differ = excess > 1e-12
    excess = xp.where(differ, excess, 1)

    # Newton's method on the reciprocal of the trigamma function, which is nearly linear.
    own = 0.5 + 1 / excess
    for _ in range(NEWTON_STEPS):
        value = _polygamma(1, own)
        own = own + value * (1 - value / excess) / _polygamma(2, own)
    typical = xp.exp(mean(logs) + _polygamma(0, own) - xp.log(own))
    return xp.where(differ, typical, mean(scales)), xp.where(differ, 2 * own, (count > 1) * 1e30)


def _polygamma(order: int, x: Array) -> Array:
    if namespace(x) is not np:
        return jax.scipy.special.polygamma(order, x)
    from scipy.special import polygamma  # slow to import

    distinct, index = np.unique(x, return_inverse=True)  # they are few, and each is slow
    return polygamma(order, distinct)[index].reshape(np.shape(x))  # type: ignore[no-any-return]
