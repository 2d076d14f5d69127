"""From a checked problem to its `Estimate`, for NumPy and JAX arrays alike."""

import math
from typing import Any

from jax import Array

from jaxest.core.arrays import constant, namespace, or_nan
from jaxest.core.solve import solve
from jaxest.core.types import Solution
from jaxest.covariance.noise import Whitened, variance_status
from jaxest.covariance.prior import relative_to
from jaxest.inference.estimate import Estimate, FromResiduals
from jaxest.inference.uncertainty import Factored, Uncertainty
from jaxest.inputs.problem import Options, Problem, in_precision
from jaxest.model.rows import whitened_rows
from jaxest.model.wide import estimate as wide
from jaxest.status import Status, flag, has_estimate

MEMBERS = ("coef", "rss", "rounding", "status", "factor", "cond", "rank", "nobs")


def estimate(problem: Problem, options: Options, estimate_scale: bool = False) -> Estimate:
    """The posterior if the problem has a prior, and otherwise least squares."""
    return of_whitened(whitened_rows(problem, options, True), problem, options, estimate_scale)


def of_whitened(
    whitened: Whitened, problem: Problem, options: Options, estimate_scale: bool = False
) -> Estimate:
    if problem.prior is None:
        fit = of_rows(whitened, problem.scale, estimate_scale)
    else:
        fit = _posterior(whitened, problem, options)
    return with_enough_rows(fit, options)


def with_enough_rows(fit: Estimate, options: Options) -> Estimate:
    return (
        fit.flagged(flag(fit.nobs < options.min_nobs, Status.NO_DATA)) if options.min_nobs else fit
    )


def of_rows(whitened: Whitened, scale: Array | None, estimate_scale: bool) -> Estimate:
    solution, _ = solve(whitened.rows, None, (*MEMBERS, "residual_norm", "spread"))
    xp, variance, status = namespace(solution.rss), whitened.variance, solution.status
    if scale is not None:
        scale = scale.astype(solution.rss.dtype)
        status = xp.maximum(status, variance_status(scale, scale >= 0))
    if variance is not None:
        status = xp.maximum(status, variance_status(variance, variance > 0))
    return _estimate(
        solution._replace(
            status=status, nobs=solution.nobs if whitened.nobs is None else whitened.nobs
        ),
        Factored(solution.factor, solution.rank, None),
        variance,
        scale=FromResiduals() if estimate_scale else scale,
        residual_norm=solution.residual_norm,
        spread=solution.spread,
    )


def _posterior(whitened: Whitened, problem: Problem, options: Options) -> Estimate:
    """The problem gives only the prior."""
    rows, variance, p = whitened.rows, whitened.variance, whitened.rows.X.shape[-1]
    xp, covariance = namespace(rows.X), in_precision(problem.prior, options.dtype)
    mean = None if problem.prior_mean is None else problem.prior_mean.astype(options.dtype)
    if variance is not None:
        rows = rows.flagged(variance_status(variance, variance > 0))
        variance = xp.where(xp.isfinite(variance) & (variance > 0), variance, 1)

    uncertainty: Uncertainty
    logdet: Array | float = 0.0
    if options.wide and problem.tally is None:
        solution, uncertainty, flat = wide.solve(rows, covariance, variance, mean)
        flat = flat.astype(solution.rss.dtype)
    else:
        prior, status, logdet = covariance._as_prior(p, options.dtype)
        prior = (prior if variance is None else relative_to(prior, variance))._replace(mean=mean)
        wanted = *MEMBERS, "misfit", "logdet", "log_weights"
        solution, cov_tangent = solve(rows.flagged(status), prior, wanted)
        uncertainty = Factored(solution.factor, solution.rank, cov_tangent)
        flat = prior.flat.sum(-1).astype(solution.rss.dtype)
        if variance is not None and prior.precision is not None:
            # The precision was multiplied by the variance after its constant was taken.
            logdet = logdet - (p - flat) * xp.log(variance / constant(variance))

    solution = solution if whitened.nobs is None else solution._replace(nobs=whitened.nobs)
    proper, real = solution.status == Status.OK.value, solution.rss.dtype
    unit = xp.ones((), real) if variance is None else variance
    is_complex = options.dtype.kind == "c"
    normaliser = xp.log((math.pi if is_complex else 2 * math.pi) * unit)
    shared = (solution.nobs.astype(real) - flat) * normaliser + logdet + whitened.logdet
    own = xp.where(proper, solution.misfit, 0) / unit + (solution.logdet - solution.log_weights)
    evidence = or_nan((own + shared) * (-1 if is_complex else -0.5), proper)
    return _estimate(solution, uncertainty, variance, log_evidence=evidence)


def _estimate(
    solution: Solution, uncertainty: Uncertainty, variance: Array | None, **members: Any
) -> Estimate:
    xp, live, rss = namespace(solution.rss), has_estimate(solution.status), solution.rss
    if variance is not None:
        rss = xp.where(live, rss, 0) / xp.where(live, variance, 1)
    return Estimate(
        coef=or_nan(solution.coef, live),
        rss=or_nan(rss, live),
        status=solution.status,
        uncertainty=uncertainty,
        variance=variance,
        rounding=solution.rounding,
        nobs=solution.nobs,
        rank=solution.rank,
        cond=solution.cond,
        **members,
    )
