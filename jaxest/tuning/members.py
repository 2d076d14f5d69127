"""What pooled tuning and tuning per problem share: statuses, members and posteriors."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxest.core.arrays import (
    all_finite,
    as_diagonal,
    finite,
    hermitian,
    is_complex,
    namespace,
    or_nan,
    trailing,
    where_finite,
)
from jaxest.covariance import Covariance, Dense, Diagonal, Factor, Isotropic
from jaxest.inference.estimate import Estimate
from jaxest.inference.uncertainty import Factored
from jaxest.inputs.problem import Problem, Tally
from jaxest.model import estimates as model
from jaxest.status import Status, flag, has_estimate
from jaxest.tuning.learn import Estimates, Outcome
from jaxest.tuning.plan import Plan


class Learned(NamedTuple):
    """In roots and ratios, which stay in range where variances would not."""

    prior: Any  # of the varying coefficients, as in `Estimates`
    level: Array
    mean: Any = None  # (p,), in the caller's order, with zeros where it is given
    mean_factor: Any = None  # likewise, as in `Estimates`
    rounding: Any = None
    point: Any = None
    frame: Any = None
    sensitivity: Any = None


def given_mean(prior_mean: Any, like: Array, plan: Plan) -> Any:
    """In the caller's order, with zeros for the coefficients that do not vary."""
    if prior_mean is None:
        return None
    return namespace(like).where(plan.back < plan.varying, prior_mean, 0).astype(like.dtype)


def status_of(tally: Tally, y: Array, given: Any, plan: Plan) -> Array:
    xp, valid = namespace(y), all_finite(y, -1) & (True if given is None else all_finite(given, -1))
    status = xp.maximum(
        tally.status, flag(tally.nobs < max(1, plan.options.min_nobs), Status.NO_DATA)
    )
    return xp.maximum(status, flag(~valid, Status.NONFINITE))


def as_covariance(prior: Array, plan: Plan) -> Covariance:
    return (Dense if plan.family == "function" else Factor if plan.family == "full" else Diagonal)(
        prior
    )


def extended(prior: Array, plan: Plan) -> Array:
    """To all coefficients in the caller's order. The others are common, or have no prior."""
    xp, back, q = namespace(prior), plan.back, plan.varying
    others = np.where(back < q, 0, 0 if plan.pooled else np.inf).astype(np.finfo(prior.dtype).dtype)
    index, varies = back.clip(max=q - 1), back < q
    if plan.family in ("isotropic", "diagonal"):
        return xp.where(varies, prior[..., index], others)
    return xp.where(varies[:, None] & varies, prior[..., index, :][..., index], np.diag(others))


def of_tuned(estimates: Estimates, outcome: Outcome, good: Array, plan: Plan) -> dict[str, Any]:
    """The members of a `Tuned` that describe the prior and the search."""
    estimates = jax.tree.map(lambda x: or_nan(x, good), estimates)
    xp, relative, dtype = (
        namespace(good),
        estimates.prior,
        np.result_type(plan.options.dtype, float),
    )
    level = trailing(estimates.level, relative)
    if plan.family == "function":  # its prior is absolute, whatever the level
        level = xp.where(level > 0, level, 1)
    own = relative * level if plan.family == "full" else relative * level * level
    prior = extended(own, plan)
    if plan.family == "full":  # a factor keeps the digits that a column of calendar years needs
        cov = prior @ hermitian(prior)
    else:
        cov = prior if plan.family == "function" else as_diagonal(prior).astype(dtype)
    whole = plan.family == "isotropic" and plan.varying == len(plan.order)

    limits, axes = np.finfo(plan.options.dtype), tuple(range(good.ndim, relative.ndim))
    largest = abs(relative).max(axes) ** (1 if plan.family == "full" else 0.5)
    roots = xp.stack([estimates.level, largest, estimates.level * largest])
    outside = (roots > float(limits.max) ** 0.5) | (roots > 0) & (roots < float(limits.tiny) ** 0.5)
    return {
        "prior": Isotropic(estimates.params) if whole else as_covariance(prior, plan),
        "prior_cov": cov,
        "params": estimates.params,
        "scale": estimates.level**2,
        "log_evidence": estimates.deviance * (-1 if dtype.kind == "c" else -0.5),
        "converged": outcome.converged & good & ~outside.any(0),
        "determined": outcome.determined & good,
        "steps": outcome.steps,
        "out_of_range": outside.any(0),
    }


def posterior(problem: Problem, level: Array, plan: Plan) -> Estimate:
    """Under a relative prior, at a noise level that may be 0, or have a square out of range."""
    xp, level = namespace(problem.y), level.astype(np.finfo(problem.X.dtype).dtype)
    divisor = xp.where(level > 0, level, 1)[..., None]
    y, mean = jax.tree.map(
        lambda a: where_finite(xp.divide, a, divisor), (problem.y, problem.prior_mean)
    )
    fit = model.estimate(problem._replace(y=y, prior_mean=mean), plan.options)
    own: Any = fit.uncertainty
    flat = 0 if plan.pooled else len(plan.order) - plan.varying
    logs = (fit.nobs - flat).astype(level.dtype) * xp.where(
        level > 0, xp.log(divisor[..., 0]), -np.inf
    )
    # The null vectors beyond the rank keep their size.
    factors = xp.where(xp.arange(own.width) < own.rank[..., None], level[..., None], 1)[
        ..., None, :
    ]
    zeros = None if own.zeros is None else own.zeros * level[..., None, None] ** 2
    return fit._replace(
        coef=or_nan(finite(fit.coef) * divisor, has_estimate(fit.status)),
        uncertainty=Factored(finite(own.factor) * factors, own.rank, zeros),
        log_evidence=fit.log_evidence - logs * (2 if is_complex(fit.coef) else 1),
    )
