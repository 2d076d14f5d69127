"""A prior for each problem, with the coefficients that do not vary integrated out."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxest.core.arrays import (
    abs2,
    constant,
    finite,
    for_each,
    hermitian,
    joined,
    namespace,
    or_nan,
    trailing,
    variation,
)
from jaxest.core.compress import compress
from jaxest.core.product import matmul, matvec
from jaxest.core.sums import length
from jaxest.core.types import Rows
from jaxest.core.x64 import in_double
from jaxest.inference.estimate import Estimate
from jaxest.inputs.problem import Problem
from jaxest.status import Status
from jaxest.tuning import members
from jaxest.tuning.columns import independent
from jaxest.tuning.custom import Written
from jaxest.tuning.learn import each_isotropic, learn
from jaxest.tuning.plan import Plan
from jaxest.tuning.pool import Data
from jaxest.tuning.split import Split


def tune(problem: Problem, prior_mean: Any, init: Any, plan: Plan) -> tuple[dict[str, Any], Array]:
    """From each problem's triangle. Returns the members of a `Tuned`, and each status."""
    init = jax.tree.map(lambda x: x[(0,) * (problem.y.ndim - 1)], init)
    tuned = functools.partial(_tune, plan=plan)
    return in_double(tuned, problem, prior_mean, init, like=plan.options.dtype)  # type: ignore[no-any-return]


def _tune(problem: Problem, prior_mean: Any, init: Any, plan: Plan) -> tuple[dict[str, Any], Array]:
    xp, X, tally, (q, p) = (
        namespace(problem.y),
        problem.X,
        problem.tally,
        (plan.varying, len(plan.order)),
    )
    given = members.given_mean(prior_mean, X, plan)
    status = members.status_of(tally, problem.y, given, plan)
    live, y = status == Status.OK.value, finite(problem.y)
    y = y if given is None else y - matvec(X, finite(given))
    X, y, nobs, logdet = (
        xp.where(trailing(live, a), a, 0) if xp is not np or not live.all() else a
        for a in (X, y, tally.nobs.astype(float), tally.logdet)
    )
    if plan.order != tuple(range(p)) or q < p:
        X, y, rank, growth = _integrated(X[..., np.array(plan.order)], y, plan)
        nobs, logdet = nobs - rank, logdet + growth

    X, y = X[..., None, :, :], y[..., None, :]  # each is a pool of one
    rows = Split(X[..., :q, :], y[..., :q], X[..., q:, :], y[..., q:], None)
    data = Data(rows, live[..., None].astype(float), nobs, logdet)
    if xp is np and plan.family == "isotropic":
        estimates, outcome = each_isotropic(plan, data)
    else:
        written = Written.of(init, plan, X.dtype) if plan.family == "function" else None
        flat = jax.tree.map(
            lambda a: xp.broadcast_to(a, live.shape + a.shape[live.ndim :]).reshape(
                live.size, *a.shape[live.ndim :]
            ),
            data,
        )
        results = for_each(lambda data: learn(plan, data, written), flat)
        estimates, outcome = jax.tree.map(lambda a: a.reshape(live.shape + a.shape[1:]), results)

    zeros = or_nan(xp.zeros((*live.shape, p), X.dtype), live)
    return members.of_tuned(estimates, outcome, live, plan) | {
        "prior_mean": zeros if given is None else zeros + given,
        "prior_mean_cov": zeros[..., None].repeat(p, -1),
        "excluded": (~live).astype(int),
        "_learned": members.Learned(finite(estimates.prior), finite(estimates.level)),
    }, status


def _integrated(X: Array, y: Array, plan: Plan) -> tuple[Array, Array, Any, Any]:
    """The triangle of what the other columns leave of [Z y], and their rank and log det."""
    xp, q = namespace(y), plan.varying
    rank = logdet = xp.zeros(())
    A = joined([X[..., :q], y[..., None]], -1)
    if q < X.shape[-1]:
        flat, sizes = independent(constant(X[..., q:]), plan.cutoff), length(constant(A).mT)
        Q = matmul(X[..., q:], flat.basis)  # to first order, its derivative is all that matters
        A = A - matmul(flat.Q + variation(Q), matmul(hermitian(flat.Q), constant(A)))
        A = A - matmul(flat.Q, matmul(hermitian(flat.Q), A))
        is_left = (length(constant(A).mT) > plan.cutoff * sizes) | (np.arange(q + 1) == q)
        A, rank = xp.where(is_left[..., None, :], A, 0), flat.rank
        logdet = flat.logdet + variation(abs2(Q).sum((-2, -1)))
    triangle = compress(Rows(A[..., :q], A[..., q]))
    return triangle.R, triangle.projection, rank, logdet


def posteriors(problem: Problem, prior_mean: Any, learned: members.Learned, plan: Plan) -> Estimate:
    prior = members.as_covariance(members.extended(learned.prior, plan), plan)
    mean = members.given_mean(prior_mean, problem.X, plan)
    return members.posterior(problem._replace(prior=prior, prior_mean=mean), learned.level, plan)
