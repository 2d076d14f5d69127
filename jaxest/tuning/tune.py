"""`tune_prior`: check the call, compress the data once, and learn from the triangles."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike

from jaxest.covariance import Covariance
from jaxest.estimators import split_scale
from jaxest.host.arrays import is_jax
from jaxest.host.dispatch import run, run_whole
from jaxest.inputs.checks import NanPolicy, check, check_choice, check_count
from jaxest.inputs.containers import read
from jaxest.inputs.labels import Names, listed, positions
from jaxest.inputs.matching import TERMS, Matcher
from jaxest.inputs.problem import (
    Options,
    Problem,
    batch_of,
    row_part,
    run_problem,
)
from jaxest.model import groups as grouping
from jaxest.model import rows as row_model
from jaxest.status import describe, warn
from jaxest.tuning import each, split
from jaxest.tuning import pooled as pooling
from jaxest.tuning.members import given_mean
from jaxest.tuning.plan import Plan
from jaxest.tuning.result import Tuned, operand_ndims

Family = Literal["isotropic", "diagonal", "full"] | Callable[[Any], Covariance]
MOST_IN_FULL = 256  # varying coefficients under a full prior
ONE_BY_ONE = 100  # NumPy problems, up to which a loop is faster than compiling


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
    order, q = _order_of(varying, problem.X.shape[-1], names.terms)
    if family == "full" and q > MOST_IN_FULL:
        raise ValueError(
            f"A full prior takes at most {MOST_IN_FULL} varying coefficients, but there are {q}. "
            'Pass prior="diagonal", or a function of fewer parameters.'
        )
    init = jax.tree.map(lambda value: _check_init(value, problem), init)

    plan = Plan(
        family="function" if callable(family) else family,
        function=family if callable(family) else None,
        order=order,
        varying=q,
        pooled=pooled,
        given=0 if pooled and prior_mean is None else q,
        reml=method == "reml",
        learn_scale=split_scale(None, noise)[1],
        max_steps=check_count("max_steps", max_steps),
        options=options,
        terms=tuple(names.terms[j] for j in order[:q])
        if names.terms and callable(family)
        else None,
    )
    mean, rows = problem.prior_mean, _reduced(problem._replace(prior_mean=None), table, plan)
    operands, ndims = (rows, mean, init), (*operand_ndims(rows, mean), 0)
    if pooled:
        members, status = run_whole(pooling.tune, operands, ndims, plan, axis_name=axis_name)
        if mean is not None:
            members["prior_mean"] = run(_with_given, (members["prior_mean"], mean), (0, 0), plan)
    else:
        work = (4 if family == "isotropic" else 50) * len(order) ** 2
        traced = family != "isotropic" and not 0 < math.prod(batch) <= ONE_BY_ONE
        members, status = run(
            each.tune,
            operands,
            ndims,
            plan,
            work=work,
            traced=traced,
            threaded=family == "isotropic",
        )
    out_of_range = members.pop("out_of_range")
    # The result does not keep a function, which may hold anything, and may not pickle.
    plan = plan._replace(function=None, axes=axis_name or ())
    tuned = Tuned(**members, _rows=rows, _given=mean, _plan=plan, _names=names)
    if isinstance(status, np.ndarray) or (is_jax(status) and _is_readable(status)):
        warn(_complaints(tuned, np.asarray(status), np.asarray(out_of_range)))
    return tuned


def _reduced(problem: Problem, table: grouping.Table | None, plan: Plan) -> Any:
    """The only pass over the data: to a `Split` of a pool, and otherwise to triangles."""
    if table is None and plan.pooled:
        return run_problem(split.of_batch, problem, plan.options, plan)
    if table is None:
        return run_problem(row_model.compressed, problem, plan.options)
    if plan.pooled:
        return table.run(split.of_table, problem, plan)
    triangles = table.compressed(problem, plan.options)._replace(constant=None)
    return run_problem(_at_unit_variance, triangles, plan.options)


def _at_unit_variance(problem: Problem, options: Options) -> Problem:
    return row_model.at_unit_variance(problem, problem.noise and problem.noise.var)


def _with_given(learned: Array, given: Array, plan: Plan) -> Array:
    return learned + given_mean(given, learned, plan)  # type: ignore[no-any-return]


def _is_readable(array: Any) -> bool:
    return not isinstance(array, jax.core.Tracer) and array.is_fully_addressable


def _check_family(prior: Any, init: Any, pooled: bool, batch: tuple[int, ...], spread: bool) -> Any:
    if pooled and not spread and math.prod(batch) < 2:
        raise ValueError(
            f"Pooling needs at least two problems, but the batch has shape {batch}. "
            "Pass pooled=False, or groups= for a long table."
        )
    if callable(prior) != (init is not None):
        raise ValueError("A function as prior= and its first parameters as init= go together.")
    if callable(prior):
        if not jax.tree.leaves(init):
            raise ValueError("init must hold at least one parameter.")
        return functools.partial(prior)  # a new object, since what it closes over may have changed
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


def _order_of(varying: Any, p: int, terms: Any) -> tuple[tuple[int, ...], int]:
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


def _complaints(tuned: Tuned, status: np.ndarray, out_of_range: np.ndarray) -> str | None:
    notes = [f"{text} They are left out."] if (text := describe(status)) else []
    tried = np.asarray(tuned.excluded) < status.size / max(tuned.excluded.size, 1)
    for faulty, text in (
        (~np.asarray(tuned.converged) & ~out_of_range, "did not converge"),
        (
            out_of_range,
            f"has variances beyond the range of {tuned.scale.dtype}, so change the units",
        ),
        (
            ~np.asarray(tuned.determined),
            "has a prior or a mean that the designs leave partly undetermined",
        ),
    ):
        if count := np.count_nonzero(tried & faulty):
            among = f", in {count} of {faulty.size} problems" if faulty.ndim else ""
            notes.append(f"The tuning {text}{among}.")
    return " ".join(notes) or None
