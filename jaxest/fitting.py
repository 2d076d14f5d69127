"""From a checked problem to its `Fit`, as pure JAX functions."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxest import wide
from jaxest.covariance import Precision
from jaxest.fit import Fit
from jaxest.kernels.solve import solve
from jaxest.kernels.spread import spread
from jaxest.kernels.types import Rows, Solution, Status, has_estimate
from jaxest.noise import Whitened, variance_status, whiten
from jaxest.prior import relative_to, standardise
from jaxest.problem import Options, Problem, in_precision, rows_of
from jaxest.uncertainty import Factored, Uncertainty


def least_squares(problem: Problem, options: Options, estimate_scale: bool) -> Fit:
    whitened = _whitened(problem, options)
    solution, _ = solve(whitened.rows)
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
    return _fit(
        solution._replace(status=status),
        Factored(solution.factor, solution.rank, None),
        variance,
        options,
        _scale=scale,
        _residual_norm=residual_norm if estimate_scale else None,
        _r2=jnp.where(live & (total > 0), explained, jnp.nan),
    )


def posterior(problem: Problem, options: Options) -> Fit:
    whitened = _whitened(problem, options)
    rows, variance, (n, p) = whitened.rows, whitened.variance, whitened.rows.X.shape[-2:]
    is_wide = wide.is_wide(n, p) and not isinstance(problem.prior, Precision)
    covariance = in_precision(problem.prior, options.dtype)
    prior, status, logdet = standardise(covariance, p, options.dtype, square=not is_wide)
    if problem.prior_mean is not None:
        prior = prior._replace(mean=problem.prior_mean.astype(options.dtype))
    if variance is not None:
        status = jnp.maximum(status, variance_status(variance, variance > 0))
        variance = jnp.where(jnp.isfinite(variance) & (variance > 0), variance, 1)
        prior = relative_to(prior, variance)
    rows = rows._replace(status=status if rows.status is None else jnp.maximum(rows.status, status))

    uncertainty: Uncertainty
    if is_wide:
        solution, uncertainty = wide.solve(rows, prior)
    else:
        solution, drift = solve(rows, prior)
        uncertainty = Factored(solution.factor, solution.rank, drift)

    proper = solution.status == Status.OK.value
    unit = 1.0 if variance is None else variance
    dimension = (solution.nobs - prior.flat.sum(-1)).astype(solution.rss.dtype)
    is_complex = options.dtype.kind == "c"
    deviance = jnp.where(proper, solution.misfit, 0) / unit + jnp.where(proper, solution.logdet, 0)
    deviance += dimension * jnp.log((math.pi if is_complex else 2 * math.pi) * unit)
    deviance += logdet + whitened.logdet - _log_weights(rows)
    if variance is not None and prior.precision is not None:
        # The precision was multiplied by the variance after its constant was taken.
        deviance -= (p - prior.flat.sum(-1)) * jnp.log(variance / jax.lax.stop_gradient(variance))
    evidence = jnp.where(proper, -deviance if is_complex else -deviance / 2, jnp.nan)
    return _fit(
        solution, uncertainty, variance, options, _log_evidence=evidence.astype(solution.rss.dtype)
    )


def _whitened(problem: Problem, options: Options) -> Whitened:
    rows = rows_of(problem, options)
    if rows.y.shape[-1] > 0:
        return whiten(rows, in_precision(problem.noise, options.dtype))
    # The kernels need a row to work on: an excluded one stands for none.
    batch = jnp.broadcast_shapes(
        rows.X.shape[:-2], *(x.shape[: rows.y.ndim - 1] for x in jax.tree.leaves(problem))
    )
    X, y = (
        jnp.zeros((*batch, 1, rows.X.shape[-1]), options.dtype),
        jnp.zeros((*batch, 1), options.dtype),
    )
    return Whitened(Rows(X, y, mask=jnp.zeros(y.shape, bool)))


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
    optional = dict.fromkeys(("_scale", "_residual_norm", "_r2", "_log_evidence")) | members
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


def _log_weights(rows: Rows) -> Array | float:
    if rows.weights is None:
        return 0.0
    w = rows.weights if rows.mask is None else jnp.where(rows.mask, rows.weights, 0)
    return jnp.log(jnp.where((w > 0) & jnp.isfinite(w), w, 1)).sum(-1)
