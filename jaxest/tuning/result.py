"""What `tune_prior` returns."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Inexact, Int

from jaxest.covariance import Covariance
from jaxest.fit import Fit
from jaxest.host.dispatch import run, run_whole
from jaxest.hypotheses import Contrast, FTest
from jaxest.inference import tables
from jaxest.inference.estimate import Estimate
from jaxest.inputs.labels import Names, named_pytree
from jaxest.tuning import each, pooled
from jaxest.tuning.mean import LearnedMean
from jaxest.tuning.members import Learned
from jaxest.tuning.plan import Plan
from jaxest.tuning.split import Split

MOST_TESTED = 32  # varying coefficients under a full prior, whose Hessian has q⁴ entries


def operand_ndims(rows: Any, mean: Any) -> tuple[int, int]:
    """Those of a call's reduced rows and of its given mean."""
    ndim = rows.batch_ndim if isinstance(rows, Split) else rows.y.ndim - 1
    is_whole = isinstance(rows, Split) and rows.codes is not None
    return ndim, 0 if mean is None or is_whole else max(0, mean.ndim - 1)


@named_pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tuned:
    """A learned prior. An immutable pytree, with batch axes where each problem has its own.

    >>> tuned = jaxest.tune_prior(np.ones((2, 1)), [[1, 3], [0, 4], [2, 2]])
    >>> tuned.prior_mean, tuned.prior_cov, tuned.scale.round(4)
    (array([2.]), array([[0.]]), np.float64(1.6667))
    """

    prior: Covariance
    """The prior covariance, to pass to `lmmse`."""
    prior_cov: Inexact[Array, "*batch p p"]
    """The same as a matrix. A common coefficient has variance 0, and one without a prior inf."""
    params: Any
    """The variance, variances or matrix of the varying coefficients, or a function's parameters."""
    prior_mean: Inexact[Array, "*batch p"]
    """The prior mean, which holds the common coefficients too."""
    prior_mean_cov: Inexact[Array, "*batch p p"]
    """Its error covariance: 0 where it was given, with variance inf where it is undetermined."""
    scale: Float[Array, "*batch"]
    """σ² in Σ = σ² / weights, or 1 if `noise` was stated."""
    log_evidence: Float[Array, "*batch"]
    """The maximum, summed over a pool. Under REML, the learned mean is integrated out of it."""
    converged: Bool[Array, "*batch"]
    """Whether the result is an optimum. If not, it is the best point that the search reached."""
    determined: Bool[Array, "*batch"]
    """False if the designs leave part of the prior or its mean open, and so arbitrary."""
    steps: Int[Array, "*batch"]
    """The optimiser's steps."""
    excluded: Int[Array, "*batch"]
    """How many problems failed, and were left out."""
    _rows: Any  # or, once they have been left behind, the `Estimate` from them
    _given: Any
    _learned: Learned
    _plan: Plan = dataclasses.field(metadata={"static": True})
    _names: Names = dataclasses.field(metadata={"static": True})

    @property
    def fit(self) -> Fit:
        """Every problem's posterior under the learned prior, mean and scale. Computed when read.

        Its errors include those of the learned mean.
        """
        if isinstance(self._rows, Estimate):
            return Fit(self._rows, self._plan.options.axis, self._names)
        return self._once(Tuned._posteriors)  # type: ignore[no-any-return]

    def contrast(self, c: Any) -> Contrast:
        """As `Fit.contrast`, for the learned mean, on Satterthwaite's degrees of freedom.

        >>> tuned = jaxest.tune_prior(np.ones((2, 1)), [[1, 2], [5, 4], [8, 9]], method="reml")
        >>> test = tuned.contrast([1])
        >>> test.dof.round(3), test.pvalue.round(3)
        (np.float64(2.0), np.float64(0.14))
        """
        return self._mean().contrast(c)

    def f_test(self, C: Any) -> FTest:
        """As `Fit.f_test`, for the learned mean, on Satterthwaite's degrees of freedom."""
        return self._mean().f_test(C)

    def conf_int(self, level: float = 0.95) -> Inexact[Array, "*batch p 2"]:
        """As `Fit.conf_int`, for the learned mean, on Satterthwaite's degrees of freedom."""
        return self._mean().conf_int(level)

    def to_frame(self, level: float = 0.95) -> Any:
        """As `Fit.to_frame`, with each term's prior variance as `prior_var`.

        From a pool, the rows are the tests of the learned mean, with their `dof`. Otherwise they
        are those of `fit`.
        """
        fit = self._mean() if self._plan.pooled else self.fit
        frame, shape = fit.to_frame(level), fit.coef.shape
        variances = tables.concrete(self.prior_cov).diagonal(0, -2, -1).real
        variances = np.expand_dims(variances, tuple(range(variances.ndim - 1, len(shape) - 1)))
        columns = {"dof": fit._dof_at(None)} if self._plan.pooled else {}
        columns["prior_var"] = variances
        return frame.assign(**{k: np.broadcast_to(v, shape).ravel() for k, v in columns.items()})

    def _once(self, method: Callable[["Tuned"], Any]) -> Any:
        """Computed for each pool of an outer `vmap`, and kept unless it is traced."""
        if (value := self.__dict__.get(key := f"{method.__name__}_value")) is None:
            for _ in range(self.scale.ndim if self._plan.pooled else 0):
                method = jax.vmap(method)
            value = method(self)
            if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
                self.__dict__[key] = value
        return value

    def _posteriors(self) -> Fit:
        return Fit(self._estimate(), self._plan.options.axis, self._names)

    def _estimate(self) -> Any:
        plan, learned = self._plan, self._learned._replace(point=None, frame=None, sensitivity=None)
        operands, ndims = (self._rows, self._given, learned), operand_ndims(self._rows, self._given)
        if not plan.pooled:
            return run(each.posteriors, operands, (*ndims, self.scale.ndim), plan)
        estimate = run(pooled.posteriors, operands, (*ndims, 0), plan)
        if self._names.groups is None or math.prod(self.prior_mean.shape[:-1]) > 1:  # a mean each
            return estimate
        given = None if self._given is None else self._given.reshape(-1)
        prior = jax.tree.map(lambda x: x[None], (learned, given))
        return estimate._replace(unseen=run(pooled.unseen, prior, 0, plan))

    def _sensitivity(self) -> Any:
        plan, learned = self._plan, self._learned
        operands = self._rows, self._given, (learned.point, learned.frame)
        ndims = *operand_ndims(self._rows, self._given), 0
        # Outside its `shard_map`, the result holds the whole pool.
        inside = set(jax.tree.leaves(plan.axes)) <= set(
            jax.sharding.get_abstract_mesh().manual_axes
        )
        return run_whole(
            pooled.sensitivity, operands, ndims, plan, axis_name=plan.axes if inside else ()
        )[0]

    def _is_testable(self) -> bool:
        return self._plan.family != "full" or self._plan.varying <= MOST_TESTED

    def _with_sensitivity(self) -> Learned:
        plan, learned = self._plan, self._learned
        is_needed = plan.pooled and plan.given < len(plan.order) and self._is_testable()
        if not is_needed or learned.sensitivity is not None:
            return learned
        return learned._replace(sensitivity=self._once(Tuned._sensitivity))

    def _without_data(self) -> "Tuned":
        """With all that would be computed from the rows in their place."""
        learned = self._with_sensitivity()
        return dataclasses.replace(self, _rows=self.fit._estimate, _given=None, _learned=learned)

    def _mean(self) -> LearnedMean:
        if not (plan := self._plan).pooled:
            raise ValueError(
                "Only a pool learns a mean to test. For each problem's tests, use tuned.fit."
            )
        if not self._is_testable():
            raise ValueError(
                f"Satterthwaite's degrees of freedom take a full prior on at most {MOST_TESTED} "
                f"coefficients, but this one has {plan.varying}. The errors are in prior_mean_cov."
            )
        return LearnedMean.of(self.prior_mean, self._with_sensitivity(), self._names)

    def __repr__(self) -> str:
        if isinstance(self.scale, jax.core.Tracer) or not hasattr(self.scale, "shape"):
            return f"Tuned(prior={self.prior!r})"
        kind = type(self.prior).__name__
        if self.scale.ndim:
            return f"Tuned({kind}, batch={self.scale.shape}, converged={self.converged.sum()})"
        return (
            f"Tuned({kind}, scale={self.scale:.4g}, log_evidence={self.log_evidence:.6g}, "
            f"converged={self.converged}, determined={self.determined}, steps={self.steps})"
        )
