"""`tune_prior`: check the call, compress the data once, and learn from the triangles."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike

from jaxest.core.arrays import as_diagonal, finite, hermitian, or_nan, trailing
from jaxest.core.product import matvec
from jaxest.core.x64 import in_double
from jaxest.covariance import AR, Covariance, Dense, Diagonal, Factor, Isotropic
from jaxest.host.arrays import is_jax
from jaxest.host.dispatch import run, run_whole
from jaxest.inputs.checks import NanPolicy, check, check_choice, check_count, check_covariance
from jaxest.inputs.containers import read
from jaxest.inputs.labels import Names, listed, positions
from jaxest.inputs.matching import TERMS, Matcher
from jaxest.inputs.problem import (
    Options,
    Problem,
    batch_ndims,
    batch_of,
    in_precision,
    row_part,
    run_problem,
)
from jaxest.model import groups as grouping
from jaxest.model import rows as row_model
from jaxest.status import Status, describe, flag, warn
from jaxest.tuning.evidence import Data, Model
from jaxest.tuning.learn import Task, learn
from jaxest.tuning.result import Tuned

Family = Literal["isotropic", "diagonal", "full"] | Callable[[Any], Covariance]
MOST_IN_FULL = 256  # varying coefficients under a full prior


def tune_prior(
    X: ArrayLike,
    y: ArrayLike,
    *,
    prior: Family | None = None,
    pooled: bool | None = None,
    prior_mean: ArrayLike | None = None,
    varying: Sequence[int | str] | None = None,
    noise: Covariance | ArrayLike | None = None,
    weights: ArrayLike | None = None,
    method: Literal["ml", "reml"] = "ml",
    init: Any = None,
    max_steps: int = 1000,
    where: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
    axis: int = -1,
    groups: Any = None,
    num_groups: int | None = None,
    min_nobs: int | None = None,
    axis_name: Any = None,
) -> Tuned:
    """Find the prior that maximises the evidence, log N(y; Xμ, XPXᴴ + Σ).

    Pooled, this fits a linear mixed model with one grouping factor. The other arguments are those
    of `wls`.

    Args:
        prior: `"isotropic"`, `"diagonal"`, `"full"`, or a function from a pytree of parameters to
            the covariance of the varying coefficients. By default full if pooled, else isotropic.
        pooled: Learn one prior from the whole batch, or one per problem. By default, a batch or a
            table with `groups` is pooled.
        prior_mean: The mean of the varying coefficients. By default learned if pooled, else 0.
        varying: The indices or names of the coefficients under the prior; by default all. The
            others have no prior and, if pooled, are common to all problems.
        noise: Σ, if it is known. Otherwise Σ = σ² / weights, and σ² is learned.
        method: `"reml"` integrates the learned mean out, and `"ml"` maximises over it.
        init: The first parameters of a function `prior`.
        max_steps: The most steps that the optimiser may take.
        axis_name: Inside `shard_map`, the mesh axes that a pool is spread over.

    >>> rng = np.random.default_rng(0)
    >>> X, beta = rng.normal(size=(2000, 6, 2)), rng.normal([5, 0], [2, 1], (2000, 2))
    >>> y = np.einsum("bnp,bp->bn", X, beta) + rng.normal(size=(2000, 6))
    >>> tuned = jaxest.tune_prior(X, y, prior="diagonal")
    >>> np.sqrt(tuned.params).round(1)
    array([2., 1.])
    """
    check_choice("method", method, ("ml", "reml"))
    given = Problem(X, y, weights, where, noise, prior_mean=prior_mean)
    problem, options, names, *_ = call = check(
        given, nan_policy, axis, ("y",), groups, num_groups, min_nobs
    )
    if (table := grouping.table_of(call)) is not None and batch_of(row_part(problem)):
        raise ValueError(
            "With groups=, tune_prior takes one response, since each has a prior of its own. "
            "Tune them one at a time."
        )
    batch = batch_of(problem) if table is None else (len(table.segments.sizes),)
    pooled = bool(batch) if pooled is None else pooled
    family = _check_family(prior, init, pooled, batch, axis_name is not None)
    order, q = _varying_first(varying, problem.X.shape[-1], names.terms)
    if family == "full" and q > MOST_IN_FULL:
        raise ValueError(
            f"A full prior takes at most {MOST_IN_FULL} varying coefficients, but there are {q}. "
            'Pass prior="diagonal", or a function of fewer parameters.'
        )
    init = jax.tree.map(lambda value: _check_init(value, problem), init)

    rows = problem._replace(prior_mean=None)
    if table is None:
        compressed = run_problem(row_model.compressed, rows, options)
    else:
        compressed = table.compressed(rows, options)._replace(constant=None)
        compressed = run_problem(_at_unit_variance, compressed, options)

    learn_scale = noise is None or (isinstance(noise, AR) and noise.var is None)
    eps = float(np.finfo(options.dtype).eps)
    given_means = 0 if pooled and prior_mean is None else q
    model = Model(q, given_means, method == "reml" or not pooled, learn_scale, eps)
    terms = tuple(names.terms[j] for j in order[:q]) if names.terms and callable(family) else None
    task = Task(family, model, pooled, check_count("max_steps", max_steps))
    plan = _Plan(task, order, options, terms)
    operands = compressed._replace(prior_mean=problem.prior_mean), init
    ndims = batch_ndims(operands[0]), 0
    if pooled:
        members, status = run_whole(_tune, operands, ndims, plan, axis_name=axis_name)
    else:
        work = (4 if family == "isotropic" else 50) * len(order) ** 2
        members, status = run(_tune, operands, ndims, plan, work=work, traced=True)
    tuned = Tuned(
        **members,
        _compressed=compressed,
        _options=options,
        _names=names,
    )
    if isinstance(status, np.ndarray) or (is_jax(status) and _is_readable(status)):
        warn(_complaints(tuned, np.asarray(status)))
    return tuned


def _at_unit_variance(problem: Problem, options: Options) -> Problem:
    return row_model.at_unit_variance(problem, problem.noise and problem.noise.var)


def _as_matrix(covariance: Covariance, p: int, dtype: np.dtype) -> Array:
    """Differentiably. NaN unless it is a proper covariance."""
    identity = jnp.eye(p, dtype=dtype)
    matrix, status = in_precision(covariance, dtype)._between(identity)
    return or_nan(matrix, status == Status.OK.value)


def _is_readable(array: Any) -> bool:
    return not isinstance(array, jax.core.Tracer) and array.is_fully_addressable


class _Plan(NamedTuple):
    task: Task
    order: tuple[int, ...]  # the varying coefficients, then the others
    options: Options
    terms: tuple[Any, ...] | None  # the names of the varying ones, for a function prior


def _check_family(prior: Any, init: Any, pooled: bool, batch: tuple[int, ...], spread: bool) -> Any:
    if pooled and not spread and math.prod(batch) < 2:
        raise ValueError(
            f"Pooling needs at least two problems, but the batch has shape {batch}. "
            "Pass pooled=False, or groups= for a long table."
        )
    if callable(prior) != (init is not None):
        raise ValueError("A function as prior= and its first parameters as init= go together.")
    if callable(prior):
        return prior
    if not isinstance(prior, str | None) or prior not in (None, "isotropic", "diagonal", "full"):
        raise ValueError(
            f"prior must be 'isotropic', 'diagonal', 'full' or a function, not {prior!r}. "
            "To use a prior that is known, call lmmse."
        )
    if prior == "full" and not pooled:
        raise ValueError(
            'One problem cannot determine a full prior. Pool a batch, or pass "diagonal".'
        )
    return prior or ("full" if pooled else "isotropic")


def _varying_first(varying: Any, p: int, terms: Any) -> tuple[tuple[int, ...], int]:
    chosen = np.arange(p) if varying is None else np.atleast_1d(varying)
    if chosen.dtype == bool or isinstance(varying, dict):
        chosen = Matcher(Names(terms), (), "X")("varying", read("varying", varying), TERMS).values
    elif chosen.dtype.kind in "OUT" and (chosen := positions(chosen, terms or ())).min() < 0:
        known = f"those of X are {listed(terms)}" if terms else "X has no names"
        raise ValueError(f"varying names the columns {varying!r}, but {known}.")
    if chosen.dtype == bool and chosen.shape == (p,):
        chosen = np.flatnonzero(chosen)
    valid = chosen.ndim == 1 and chosen.size and chosen.dtype.kind in "iu"
    if not valid or chosen.min() < -p or chosen.max() >= p or len(set(chosen % p)) < len(chosen):
        raise ValueError(
            f"varying must list distinct columns of X, from 0 to {p - 1}, not {varying!r}."
        )
    first = (chosen % p).tolist()
    return (*first, *(j for j in range(p) if j not in first)), len(first)


def _check_init(value: Any, problem: Problem) -> Any:
    array = read("init", value).filled()
    if array.dtype.kind == "c":
        raise TypeError("init must be real. Pass real and imaginary parts as separate parameters.")
    return array.astype(jnp.result_type(float) if is_jax((problem, array)) else float)


def _complaints(tuned: Tuned, status: np.ndarray) -> str | None:
    notes = [f"{text} They are left out."] if (text := describe(status)) else []
    tried = np.asarray(tuned.excluded) < status.size / tuned.excluded.size
    for good, text in (
        (tuned.converged, "did not converge"),
        (tuned.determined, "has a prior or a mean that the designs leave partly undetermined"),
    ):
        if count := np.count_nonzero(tried & ~np.asarray(good)):
            notes.append(
                f"The tuning {text}"
                + (f", in {count} of {good.size} problems." if good.ndim else ".")
            )
    return " ".join(notes) or None


def _tune(problem: Problem, init: Any, plan: _Plan, axes: Any = ()) -> tuple[dict[str, Any], Array]:
    """In double precision, whatever the data's: a million problems' evidence needs its digits."""
    init = jax.tree.map(lambda x: x[(0,) * (problem.y.ndim - 1)], init)
    plan = plan._replace(task=plan.task._replace(model=plan.task.model._replace(axes=axes)))
    return in_double(
        functools.partial(_in_double, plan=plan),
        problem,
        init,
        like=plan.options.dtype,
        local=not axes,
    )


def _in_double(problem: Problem, init: Any, plan: _Plan) -> tuple[dict[str, Any], Array]:
    task, order, (rows, p) = plan.task, np.array(plan.order), problem.X.shape[-2:]
    q, tally, batch = task.model.varying, problem.tally, batch_of(problem)
    given = jnp.zeros((1,) * len(batch) + (p,), problem.X.dtype)
    if problem.prior_mean is not None:
        given = jnp.where(np.isin(np.arange(p), order[:q]), problem.prior_mean, given)
    status = jnp.maximum(
        tally.status, flag(tally.nobs < max(1, plan.options.min_nobs), Status.NO_DATA)
    )
    status = jnp.maximum(
        status,
        flag(~jnp.isfinite(problem.y).all(-1) | ~jnp.isfinite(given).all(-1), Status.NONFINITE),
    )
    status = jnp.broadcast_to(status, batch)
    live = status == Status.OK.value

    def each(x: Array, *core: int) -> Array:
        return jnp.where(trailing(live, x), x, 0).reshape(-1, *core)

    X, y = problem.X[..., order], each(problem.y - matvec(problem.X, finite(given)), rows)
    X = X.reshape(1, rows, p) if task.pooled and X.size == rows * p else each(X, rows, p)
    data = Data(X, y, each(jnp.ones(batch)), each(tally.nobs).astype(float), each(tally.logdet))

    constants: Any = ()
    if not isinstance(user := task.family, str):

        def matrix(params: Any) -> Array:
            covariance = check_covariance(
                "prior(init)", user(params), q, Matcher(Names(plan.terms), (), "varying"), TERMS
            )
            if covariance is None:
                raise TypeError("prior(init) must return a covariance, but it returned None.")
            result = _as_matrix(covariance, q, X.dtype)
            if result.ndim != 2:
                raise ValueError(
                    f"prior(init) must have no batch axes, but it has {result.shape[:-2]}."
                )
            return result

        function, constants = jax.closure_convert(matrix, init)
        task = task._replace(family=function)
    if task.pooled:
        estimates, outcome = learn(
            task,
            data._replace(
                nobs=task.model.total(data.nobs.sum()), logdet=task.model.total(data.logdet.sum())
            ),
            init,
            constants,
        )
        good, excluded = task.model.total(live.sum()) > 0, task.model.total((~live).sum())
    else:
        alone = data._replace(X=data.X[:, None], y=data.y[:, None], live=data.live[:, None])
        results = jax.vmap(lambda data: learn(task, data, init, constants))(alone)
        estimates, outcome = jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), results)
        good, excluded = live, (~live).astype(int)
    estimates = jax.tree.map(lambda x: jnp.where(trailing(good, x), x, jnp.nan), estimates)

    back = np.argsort(order)
    unknown = as_diagonal(outcome.undetermined_mean) != 0
    mean = estimates.mean[..., back]
    members = {
        **_prior_members(estimates.prior, estimates.params, plan),
        "params": estimates.params,
        "prior_mean": mean + (given.reshape(p) if given.size == p else given),
        "prior_mean_cov": jnp.where(unknown, jnp.inf, estimates.mean_cov)[..., back, :][..., back],
        "scale": estimates.scale,
        "log_evidence": -estimates.deviance / (1 if jnp.iscomplexobj(X) else 2),
        "converged": outcome.converged & good,
        "determined": outcome.determined & good,
        "steps": outcome.steps,
        "excluded": excluded,
    }
    return members, status


def _prior_members(prior: Array, params: Any, plan: _Plan) -> dict[str, Any]:
    """The prior of the varying coefficients, extended to all of them."""
    task, back, p = plan.task, np.argsort(plan.order), len(plan.order)
    q, others = task.model.varying, 0.0 if task.pooled else jnp.inf
    covariance: Covariance
    if task.family in ("isotropic", "diagonal"):
        var = jnp.pad(prior, [(0, 0)] * (prior.ndim - 1) + [(0, p - q)], constant_values=others)[
            ..., back
        ]
        covariance = Isotropic(params) if task.family == "isotropic" and q == p else Diagonal(var)
        return {
            "prior": covariance,
            "prior_cov": as_diagonal(var).astype(jnp.result_type(var, plan.options.dtype)),
        }
    prior = jnp.pad(prior, [(0, 0)] * (prior.ndim - 2) + [(0, p - q)] * 2)[..., back, :]
    if task.family == "full":  # a factor keeps the digits that a column of calendar years needs
        return {"prior": Factor(prior), "prior_cov": prior @ hermitian(prior)}
    matrix = prior[..., back] + jnp.diag(jnp.where(back < q, 0, others))
    return {"prior": Dense(matrix), "prior_cov": matrix}
