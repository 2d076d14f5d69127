"""One prior for a whole batch, and each problem's posterior under it."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxest.core.arrays import (
    abs2,
    as_diagonal,
    conj,
    constant,
    finite,
    hermitian,
    joined,
    namespace,
    or_nan,
    pad_end,
    variation,
)
from jaxest.core.product import matmul, matvec
from jaxest.core.solve import solve
from jaxest.core.types import Rows
from jaxest.core.x64 import in_double
from jaxest.inference.estimate import Estimate
from jaxest.inference.uncertainty import Factored
from jaxest.inputs.problem import Problem, Tally
from jaxest.status import Status, has_estimate
from jaxest.tuning import members, satterthwaite
from jaxest.tuning.custom import Written
from jaxest.tuning.errors import WithLearnedMean
from jaxest.tuning.learn import learn
from jaxest.tuning.members import Learned
from jaxest.tuning.plan import Plan
from jaxest.tuning.pool import Data
from jaxest.tuning.split import Split, only


def tune(
    split: Split, prior_mean: Any, init: Any, plan: Plan, axes: Any
) -> tuple[dict[str, Any], Array]:
    """The members of a `Tuned`, and each problem's status.

    In double precision, whatever the data's: a million problems' evidence needs its digits.
    """
    init = jax.tree.map(lambda x: x[(0,) * split.batch_ndim], init)
    tuned = functools.partial(_tune, plan=plan._replace(axes=axes))
    return in_double(tuned, split, prior_mean, init, like=plan.options.dtype, local=not axes)  # type: ignore[no-any-return]


def _tune(split: Split, prior_mean: Any, init: Any, plan: Plan) -> tuple[dict[str, Any], Array]:
    xp, p, (data, status) = namespace(split.y), len(plan.order), _data(split, prior_mean, plan)
    written = Written.of(init, plan, split.X.dtype) if plan.family == "function" else None
    estimates, outcome = learn(plan, data, written)
    good = plan.total(data.live.sum()) > 0
    mean, factor = (
        or_nan(xp.pad(a, [(plan.given, 0)] + [(0, 0)] * (a.ndim - 1))[plan.back], good)
        for a in (estimates.mean, estimates.mean_factor)
    )
    root, null = xp.split(factor, 2, axis=-1)
    cov = (estimates.level * root) @ hermitian(estimates.level * root)
    place = outcome.point, outcome.frame
    learned = Learned(estimates.prior, estimates.level, mean, factor, outcome.rounding, *place)
    if written is not None and plan.given < p:  # the result does not keep the function
        learned = learned._replace(
            sensitivity=satterthwaite.sensitivity(data, written, *place, plan)
        )
    return members.of_tuned(estimates, outcome, good, plan) | {
        "prior_mean": mean,
        "prior_mean_cov": xp.where(as_diagonal(finite(null).any(-1)), np.inf, cov),
        "excluded": plan.total((status != Status.OK.value).sum()),
        "_learned": learned,
    }, status


def _about(split: Split, mean: Array) -> Split:
    """With X @ mean taken from y. The mean has the batch's axes, and the order of the split."""
    if split.codes is None:
        lower = matvec(split.lower_X, mean)
    else:
        lower = (
            namespace(mean).einsum("np,np->n", split.lower_X, split.owners.spread(mean))
            if len(mean) > 1
            else matvec(split.lower_X, mean[0])
        )
    return split._replace(y=split.y - matvec(split.X, mean), lower_y=split.lower_y - lower)


def _ordered(mean: Any, split: Split, plan: Plan) -> Any:
    """A vector of the caller's, in the split's order and with its batch axes."""
    mean = mean[..., np.array(plan.order)].astype(split.X.dtype)
    return mean[(None,) * (split.y.ndim - mean.ndim)]


def _data(split: Split, prior_mean: Any, plan: Plan) -> tuple[Data, Array]:
    xp, tally, given = (
        namespace(split.y),
        split.tally,
        members.given_mean(prior_mean, split.X, plan),
    )
    status = members.status_of(tally, split.y, given, plan)
    if given is not None:
        split = _about(split, _ordered(finite(given), split, plan))
    live = status == Status.OK.value
    nobs, logdet = (
        plan.total(xp.where(live, a, 0).sum()) for a in (tally.nobs.astype(float), tally.logdet)
    )
    return Data(only(split, live), live.ravel().astype(float), nobs, logdet), status


def sensitivity(
    split: Split, prior_mean: Any, place: Any, plan: Plan, axes: Any
) -> tuple[Any, None]:
    plan, place = (
        plan._replace(axes=axes),
        jax.tree.map(lambda x: x[(0,) * split.batch_ndim], place),
    )

    def of(split: Split, prior_mean: Any, place: Any) -> satterthwaite.Sensitivity:
        (data, _), (point, frame) = _data(split, prior_mean, plan), place
        return satterthwaite.sensitivity(data, None, point, frame, plan)

    return in_double(of, split, prior_mean, place, like=plan.options.dtype, local=not axes), None


def posteriors(split: Split, prior_mean: Any, learned: Learned, plan: Plan) -> Estimate:
    """Each problem is solved for its varying coefficients alone."""
    xp, q, p = namespace(split.y), plan.varying, len(plan.order)
    if split.codes is not None:
        learned = jax.tree.map(lambda x: x[None], learned)
    given = members.given_mean(prior_mean, split.X, plan)
    mean = _ordered(learned.mean if given is None else learned.mean + given, split, plan)
    own = _varying_rows(_about(split, finite(mean) * (np.arange(p) >= q)) if q < p else split, q)
    own = own._replace(prior=members.as_covariance(learned.prior, plan), prior_mean=mean[..., :q])
    fit = members.posterior(own, learned.level, plan)

    errors: Any = fit.uncertainty
    level, factor = learned.level[..., None, None], finite(learned.mean_factor).astype(mean.dtype)
    root = factor[..., np.array(plan.order), : factor.shape[-1] // 2]
    through = _passed_on(root, split, learned.prior, plan) if root.size else root[..., :q, :]
    if xp is not np and root.size:  # zeros, for the derivative through the lower rows
        lower = matmul(split.lower_X, root if split.codes is None else root[0])
        cross = variation(split.owners.cross(split.lower_X[..., :q], constant(lower)))
        F = constant(errors.root(None) / xp.where(level > 0, level, 1))
        through = through - matmul(F, matmul(hermitian(F), cross))

    coef = or_nan(joined([fit.coef, mean[..., q:]], -1)[..., plan.back], has_estimate(fit.status))
    uncertainty = WithLearnedMean(errors, level * through, mean_errors(factor, level), plan.order)
    return fit._replace(coef=coef, uncertainty=uncertainty, rank=fit.rank + (p - q))


def _passed_on(changes: Array, split: Split, prior: Array, plan: Plan) -> Array:
    """How the varying coefficients follow changes of the mean: as its posteriors at y = 0."""
    xp, q, changes = namespace(changes), plan.varying, changes.mT
    y = -matmul(changes[..., q:], split.X[..., q:].mT) if q < len(plan.order) else 0 * changes
    covariance = members.as_covariance(xp.expand_dims(prior, y.ndim - 2), plan)
    own = covariance._as_prior(q, y.dtype)[0]._replace(mean=changes[..., :q])
    return finite(solve(Rows(split.X[..., None, :, :q], y), own, ("coef",))[0].coef).mT


def unseen(learned: Learned, prior_mean: Any, plan: Plan) -> Estimate:
    """The posterior of a problem without rows."""
    xp, (q, p), dtype = (
        namespace(learned.level),
        (plan.varying, len(plan.order)),
        learned.mean.dtype,
    )
    batch = learned.level.shape
    X, y = xp.zeros((*batch, q, p), dtype), xp.zeros((*batch, q), dtype)
    tally = Tally(xp.zeros(batch, np.int32), xp.zeros_like(learned.level), xp.zeros(batch, np.int8))
    plan = plan._replace(options=plan.options._replace(min_nobs=0, dtype=dtype))
    return posteriors(Split(X, y, X, y, tally), prior_mean, learned, plan)


def mean_errors(factor: Array, level: Array) -> Factored:
    """From `Learned.mean_factor`."""
    xp, k = namespace(factor), factor.shape[-1] // 2
    scaled = factor * xp.where(np.arange(2 * k) < k, level, 1)
    return Factored(
        scaled if k else pad_end(scaled, -1, 1), xp.full(level.shape[:-2], k, np.int32), None
    )


def _varying_rows(split: Split, q: int) -> Problem:
    """Without the common columns. A table's lower rows become one row of each group."""
    xp, Z, y = namespace(split.y), split.lower_X[..., :q], split.lower_y[..., None]
    if split.codes is not None:
        scaled = constant(y / abs(y).max().clip(min=np.finfo(y.dtype).tiny))
        sizes = xp.sqrt(split.owners.sums(abs2(scaled)))
        direction = conj(scaled) * split.owners.spread(xp.where(sizes > 0, 1 / sizes, 0))
        Z, y = (split.owners.sums(direction * a)[:, None] for a in (Z, y))
    X = joined([split.X[..., :q], variation(Z)], -2)
    return Problem(X, joined([split.y, y[..., 0]], -1), tally=split.tally)
