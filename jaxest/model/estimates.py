"""From a checked problem to its `Fit`, as pure JAX functions."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxest.core.segments import Segments, Tiling, compress_segments
from jaxest.core.solve import solve
from jaxest.core.spread import spread
from jaxest.core.types import Solution
from jaxest.covariance import is_correlated
from jaxest.fit import Fit
from jaxest.inference import sandwich
from jaxest.inference.uncertainty import Factored, Uncertainty
from jaxest.inputs.problem import Options, Problem, in_precision, is_wide, run_problem
from jaxest.model import groups, wide
from jaxest.model.noise import variance_status, whitened_rows
from jaxest.model.prior import relative_to, standardise
from jaxest.status import Status, has_estimate


def least_squares(
    problem: Problem, options: Options, estimate_scale: bool, robust: str | None = None
) -> Fit:
    whitened = whitened_rows(problem, options, may_compress=robust is None)
    solution, _ = solve(whitened.rows)
    solution = solution if whitened.nobs is None else solution._replace(nobs=whitened.nobs)
    scale, variance, status = problem.scale, whitened.variance, solution.status
    if scale is not None:
        scale = scale.astype(solution.rss.dtype)
        status = jnp.maximum(status, variance_status(scale, scale >= 0))
    if variance is not None:
        status = jnp.maximum(status, variance_status(variance, variance > 0))
    live = has_estimate(status)

    total = spread(whitened.rows, whitened.constant)
    explained = (
        1 - (jnp.where(live, solution.residual_norm, 0) / jnp.where(total > 0, total, 1)) ** 2
    )
    residual_norm = jnp.broadcast_to(solution.residual_norm, status.shape)
    fit = _fit(
        solution._replace(status=status),
        Factored(solution.factor, solution.rank, None),
        variance,
        options,
        _scale=scale,
        _residual_norm=residual_norm if estimate_scale else None,
        _r2=jnp.where(live & (total > 0), explained, jnp.nan),
    )

    return fit if robust is None else sandwich.with_robust_errors(fit, whitened.rows, robust)


def of_groups(
    problem: Problem,
    options: Options,
    codes: Array,
    segments: Segments,
    tiling: Tiling,
    estimate_scale: bool,
    robust: str,
) -> Fit:
    """Least squares with robust errors, which need a second pass over a long table."""
    rows = groups.row_part(problem)
    compressed = groups.with_arguments(
        groups.reduced(rows, options, codes, segments, tiling), problem
    )
    fit = run_problem(least_squares, compressed, options._replace(omit_nan=False), estimate_scale)
    return sandwich.with_robust_errors(
        fit,
        whitened_rows(rows, options).rows,
        robust,
        codes,
        lambda rows: compress_segments(rows, segments, tiling),
    )


def posterior(problem: Problem, options: Options) -> Fit:
    whitened = whitened_rows(problem, options, may_compress=True)
    rows, variance, (n, p) = whitened.rows, whitened.variance, whitened.rows.X.shape[-2:]
    covariance = in_precision(problem.prior, options.dtype)
    if is_correlated(problem.noise):
        # One factorisation waits for the other; see `Whitening` on batched LAPACK side by side.
        zero = 0 * jax.lax.stop_gradient(jnp.sum(whitened.logdet))
        covariance = jax.tree.map(lambda x: x + zero.astype(x.dtype), covariance)
    prior, status, logdet = standardise(
        covariance, p, options.dtype, square=not is_wide(n, p, problem.prior)
    )
    if problem.prior_mean is not None:
        prior = prior._replace(mean=problem.prior_mean.astype(options.dtype))
    if variance is not None:
        status = jnp.maximum(status, variance_status(variance, variance > 0))
        variance = jnp.where(jnp.isfinite(variance) & (variance > 0), variance, 1)
        prior = relative_to(prior, variance)
    rows = rows._replace(status=status if rows.status is None else jnp.maximum(rows.status, status))

    uncertainty: Uncertainty
    if is_wide(n, p, problem.prior):
        solution, uncertainty = wide.solve(rows, prior)
    else:
        solution, drift = solve(rows, prior)
        uncertainty = Factored(solution.factor, solution.rank, drift)

    nobs, noise_logdet = whitened.counted()
    solution = solution if whitened.nobs is None else solution._replace(nobs=nobs)
    proper = solution.status == Status.OK.value
    unit = 1.0 if variance is None else variance
    dimension = (solution.nobs - prior.flat.sum(-1)).astype(solution.rss.dtype)
    is_complex = options.dtype.kind == "c"
    deviance = jnp.where(proper, solution.misfit, 0) / unit + jnp.where(proper, solution.logdet, 0)
    deviance += dimension * jnp.log((math.pi if is_complex else 2 * math.pi) * unit)
    deviance += logdet + noise_logdet
    if variance is not None and prior.precision is not None:
        # The precision was multiplied by the variance after its constant was taken.
        deviance -= (p - prior.flat.sum(-1)) * jnp.log(variance / jax.lax.stop_gradient(variance))
    evidence = jnp.where(proper, -deviance if is_complex else -deviance / 2, jnp.nan)
    return _fit(
        solution, uncertainty, variance, options, _log_evidence=evidence.astype(solution.rss.dtype)
    )


def _fit(
    solution: Solution,
    uncertainty: Uncertainty,
    variance: Array | None,
    options: Options,
    **members: Array | None,
) -> Fit:
    live = has_estimate(solution.status)
    rss = jnp.where(live, solution.rss, 0)
    if variance is not None:
        rss /= jnp.where(live, variance, 1)
    optional: dict[str, Any] = (
        dict.fromkeys(("_scale", "_residual_norm", "_r2", "_log_evidence")) | members
    )
    return Fit(
        coef=jnp.where(live[..., None], solution.coef, jnp.nan),
        rss=jnp.where(live, rss, jnp.nan),
        status=solution.status,
        _uncertainty=uncertainty,
        _variance=variance,
        _nobs=solution.nobs,
        _rank=solution.rank,
        _cond=solution.cond,
        _axis=options.axis,
        **optional,
    )
