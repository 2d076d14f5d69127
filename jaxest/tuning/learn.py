"""Learn the prior of one pool, differentiably in its data."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxest.core import linalg
from jaxest.core.arrays import abs2, finite, hermitian
from jaxest.tuning import identify, isotropic
from jaxest.tuning.evidence import Data, Evaluation, Model, Pool, evaluate, gather
from jaxest.tuning.families import Custom, Structured


class Task(NamedTuple):
    family: str | Callable[..., Array]  # a function takes the parameters, then `constants`
    model: Model
    pooled: bool
    max_steps: int


class Estimates(NamedTuple):
    prior: Array  # variances, a factor or a matrix, as the family has it
    params: Any
    mean: Array
    mean_cov: Array
    scale: Array
    deviance: Array


class Outcome(NamedTuple):
    converged: Array
    steps: Array
    determined: Array
    undetermined_mean: Array


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def learn(task: Task, data: Data, init: Any, constants: Any) -> tuple[Estimates, Outcome]:
    return _search(task, data, init, constants)[:2]


def _family(task: Task, pool: Pool, init: Any, constants: Any) -> Structured | Custom:
    family = task.family
    if isinstance(family, str):
        return Structured(family, pool, task.model)
    return Custom(lambda params: family(params, *constants), init, pool, task.model)


def _search(task: Task, data: Data, init: Any, constants: Any) -> tuple[Estimates, Outcome, Any]:
    model, p = task.model, data.X.shape[-1]
    pool = gather(data, model).trimmed(model)
    family = _family(task, pool, init, constants)
    if task.pooled:
        unknown = identify.undetermined_mean(pool, model)
        determined = identify.prior_is_determined(family, data, pool, model) & ~unknown.any()
    else:
        unknown, seen = jnp.zeros(p, bool), abs2(data.X[0, :, : model.varying]).sum(0) > 0
        determined = seen.all() if task.family == "diagonal" else seen.any()
        determined &= data.nobs > p - model.varying + model.learn_scale

    if task.family == "isotropic" and not task.pooled:
        assert isinstance(family, Structured)
        variance, scale, deviance, converged = isotropic.best_variance(data, model)
        # Tied to the data: under vmap, JAX needs these batched just as their tangents are.
        nothing = jnp.zeros((p, p), data.X.dtype) * finite(scale)
        variances = jnp.full(model.varying, scale * variance)
        estimates = Estimates(variances, variances[0], nothing[0], nothing, scale, deviance)
        steps, place = jnp.array(isotropic.NEWTON_STEPS), family.point_of(variance)
    else:
        *place, evaluation, converged, steps = family.fit(pool, task.max_steps)  # type: ignore[assignment]
        estimates = _estimates(task, family, pool, place, evaluation)
    return estimates, Outcome(converged, steps, determined, unknown), place


def _estimates(
    task: Task, family: Any, pool: Pool, place: Any, evaluation: Evaluation
) -> Estimates:
    # A single problem's flat coefficients are integrated out, and leave no mean behind.
    given = task.model.given
    basis = (pool.basis - pool.basis @ pool.unseen)[:, given:] * task.pooled
    root = evaluation.mean_root @ hermitian(basis)
    prior, params = family.result(*place, evaluation.scale)
    return Estimates(
        prior=prior,
        params=params,
        mean=basis @ (pool.centre[given:] + evaluation.mean),
        mean_cov=evaluation.scale * hermitian(root) @ root,
        scale=evaluation.scale,
        deviance=evaluation.deviance,
    )


@learn.defjvp
def _learn_jvp(task: Task, primals: Any, tangents: Any) -> Any:
    """The implicit function theorem: the optimum moves by one Newton step on the changed data."""
    (data, init, constants), (d_data, _, d_constants) = primals, tangents
    estimates, outcome, (point, frame) = _search(task, *lax.stop_gradient(primals))
    # A pool that failed is swapped for a harmless one, so that it adds nothing to any gradient.
    live = jnp.isfinite(estimates.deviance)
    point, frame = finite(point), finite(frame)
    rows, p = data.X.shape[1:]
    harmless = Data(
        jnp.eye(rows, p), jnp.ones(()), jnp.ones(()), 2.0 * rows * len(data.y), jnp.zeros(())
    )  # type: ignore[arg-type]

    def at(point: Array, data: Data, constants: Any) -> Estimates:
        pool = gather(jax.tree.map(lambda a, b: jnp.where(live, a, b), data, harmless), task.model)
        family = _family(task, pool, lax.stop_gradient(init), constants)
        evaluation = evaluate(*family.arguments(point, frame), pool, task.model, smooth=True)
        return _estimates(task, family, pool, (point, frame), evaluation)

    gradient = jax.grad(lambda *args: at(*args).deviance)
    hessian = jax.jacfwd(gradient)(point, data, constants).reshape(point.size, point.size)
    sizes = jnp.sqrt(abs(jnp.diag(hessian)))
    sizes = jnp.where(sizes > 1e-7 * sizes.max(), sizes, jnp.inf)
    values, vectors = linalg.eigh(hessian / sizes / sizes[:, None])
    vectors = vectors / sizes[:, None]
    inverse = jnp.where(abs(values) > 1e-8 * abs(values).max(), vectors / values, 0) @ vectors.T
    push = jax.jvp(functools.partial(gradient, point), (data, constants), (d_data, d_constants))[1]
    d_point = -(finite(inverse) @ push.ravel()).reshape(point.shape)
    d_estimates = jax.jvp(at, (point, data, constants), (d_point, d_data, d_constants))[1]
    d_estimates = jax.tree.map(lambda d: jnp.where(live, d, 0), d_estimates)
    no_change = jax.tree.map(lambda x: jnp.zeros(x.shape, jax.dtypes.float0), outcome)
    return (estimates, outcome), (d_estimates, no_change)
