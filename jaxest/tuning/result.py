"""What `tune_prior` returns."""

import dataclasses
from typing import Any

import jax
from jaxtyping import Array, Bool, Float, Inexact, Int

from jaxest.covariance import Covariance, Isotropic
from jaxest.fit import Fit
from jaxest.inputs.labels import Names, named_pytree
from jaxest.inputs.problem import Options, Problem, run_problem
from jaxest.model import estimates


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
    _compressed: Problem
    _options: Options = dataclasses.field(metadata={"static": True})
    _names: Names = dataclasses.field(metadata={"static": True})

    @property
    def fit(self) -> Fit:
        """Every problem's posterior under the learned prior, mean and scale. Computed when read."""
        fit = self.__dict__.get("_fit")
        if fit is None:
            learned = self.prior, self.prior_mean, self.scale
            # Under an outer vmap or scan, the pools' axes lead and the problems' follow.
            missing = self._compressed.y.ndim - 1 - self.scale.ndim
            if self.scale.ndim:
                learned = jax.tree.map(
                    lambda x: x[(slice(None),) * self.scale.ndim + (None,) * missing], learned
                )
            prior, mean, scale = learned
            problem = self._compressed._replace(
                noise=Isotropic(scale), prior=prior, prior_mean=mean
            )
            estimate = run_problem(estimates.estimate, problem, self._options)
            fit = Fit(estimate, self._options.axis, self._names)
            if not isinstance(fit.coef, jax.core.Tracer):
                self.__dict__["_fit"] = fit
        return fit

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
