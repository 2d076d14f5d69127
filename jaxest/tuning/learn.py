"""Learn the prior of one pool, differentiably in its data."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest.core.arrays import constant, finite, is_complex, joined, namespace
from jaxest.tuning import identify, isotropic
from jaxest.tuning.custom import Custom, Written
from jaxest.tuning.evidence import Evaluation, in_frame
from jaxest.tuning.families import Structured
from jaxest.tuning.optimiser import spread_of
from jaxest.tuning.plan import Plan
from jaxest.tuning.pool import Data, Pool, gather


class Estimates(NamedTuple):
    prior: Array  # relative to the scale: variances, a factor or a matrix, as the family has it
    params: Any
    level: Array  # the root of the scale
    deviance: Array
    mean: Any = None  # of the learned coefficients
    mean_factor: Any = None  # a root of its covariance at unit scale, then as many null vectors


class Outcome(NamedTuple):
    converged: Array
    steps: Array
    determined: Array
    point: Array
    frame: Array
    rounding: Any = None


def learn(plan: Plan, data: Data, written: Written | None) -> tuple[Estimates, Outcome]:
    return (_search if namespace(data.live) is np else _differentiable)(plan, data, written)  # type: ignore[no-any-return]


def family_of(plan: Plan, pool: Pool, written: Written | None) -> Structured | Custom:
    return Structured(plan, is_complex(pool.J)) if written is None else Custom(plan, written, pool)


def each_isotropic(plan: Plan, data: Data) -> tuple[Estimates, Outcome]:
    """`learn` for pools of one problem, with any batch axes."""
    xp, rows = namespace(data.live), data.rows
    y = joined([rows.y, rows.lower_y], -1)[..., 0, :]
    best = isotropic.best_variance(rows.X[..., 0, :, :], y, data.nobs, data.logdet, plan)
    prior = best.variance[..., None].repeat(plan.varying, -1)
    estimates = Estimates(
        prior, (best.level * xp.sqrt(best.variance)) ** 2, best.level, best.deviance
    )
    frame = xp.sqrt(best.variance + best.typical)[..., None]
    steps, point = (
        xp.full(best.level.shape, isotropic.NEWTON_STEPS),
        xp.sqrt(prior[..., :1]) / frame,
    )
    return estimates, Outcome(best.converged, steps, best.determined, point, frame)


def _search(plan: Plan, data: Data, written: Written | None) -> tuple[Estimates, Outcome]:
    if plan.family == "isotropic" and not plan.pooled:
        return each_isotropic(plan, data)
    pool = gather(data, plan)
    family = family_of(plan, pool, written)
    point, frame, evaluation, converged, steps = family.fit(pool)
    determined = identify.is_determined(family.directions(pool), pool, plan)
    determined = determined & ~pool.learned.null.any()
    outcome = Outcome(converged, steps, determined, point, frame, pool.rounding)
    return _estimates(plan, family, pool, point, frame, evaluation), outcome


def _estimates(
    plan: Plan, family: Any, pool: Pool, point: Array, frame: Array, evaluation: Evaluation
) -> Estimates:
    xp, basis = namespace(point), pool.learned.basis
    level = pool.unit * xp.sqrt(evaluation.scale)
    deviance = evaluation.deviance + 2 * xp.maximum(pool.dimension, 1) * xp.log(pool.unit)
    prior, params = family.result(point, frame, level)
    estimates = Estimates(prior, params, level, deviance)
    if not plan.pooled:
        return estimates
    return estimates._replace(
        mean=basis @ (pool.centre + pool.unit * evaluation.mean),
        mean_factor=joined([basis @ evaluation.mean_factor, pool.learned.null], -1),
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(plan: Plan, data: Data, written: Written | None) -> tuple[Estimates, Outcome]:
    estimates, outcome = _search(plan, data, written)
    # A stated noise level is a constant, but vmap must batch it here as it does in the rule.
    live = jnp.isfinite(estimates.deviance)
    return jax.tree.map(lambda a: jnp.where(live, a, a), estimates), outcome


@_differentiable.defjvp
def _search_jvp(plan: Plan, primals: Any, tangents: Any) -> Any:
    """The implicit function theorem: the optimum moves by one Newton step on the changed data."""
    estimates, outcome = _search(plan, *jax.tree.map(constant, primals))
    point, frame = finite(outcome.point), finite(outcome.frame)

    def at(point: Array, data: Data, written: Written | None) -> tuple[Array, Estimates]:
        pool = gather(data, plan, smooth=True)
        family = family_of(plan, pool, written)
        evaluation, gradient = family.at(point, in_frame(pool, frame))
        return gradient.ravel(), _estimates(plan, family, pool, point, frame, evaluation)

    _, linear = jax.linearize(at, point, *primals)
    still = jax.tree.map(_no_change, primals)
    units = jnp.eye(point.size).reshape(-1, *point.shape)
    hessian, slopes = jax.vmap(lambda unit: linear(unit, *still))(units)
    push, direct = linear(jnp.zeros_like(point), *tangents)
    spread = spread_of(hessian)
    move = -spread @ (push @ spread)
    # A pool that failed adds nothing to any gradient.
    live = jnp.isfinite(estimates.deviance)
    changes = jax.tree.map(
        lambda own, slope: jnp.where(live, own + jnp.tensordot(move, finite(slope), 1), 0),
        direct,
        slopes,
    )
    return (estimates, outcome), (changes, jax.tree.map(_no_change, outcome))


def _no_change(x: Array) -> Any:
    inexact = jnp.issubdtype(x.dtype, jnp.inexact)
    return jnp.zeros_like(x) if inexact else np.zeros(x.shape, jax.dtypes.float0)
