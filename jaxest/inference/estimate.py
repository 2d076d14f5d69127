"""The arrays behind a `Fit`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxest.core.arrays import namespace, or_nan
from jaxest.inference.uncertainty import Factored, Uncertainty, leaves_span
from jaxest.status import has_estimate


@jax.tree_util.register_static
@dataclass(frozen=True)
class FromResiduals:
    """In place of a scale: it is estimated as rss / dof."""


class Estimate(NamedTuple):
    """The error covariance is scale · variance · uncertainty, where None stands for 1."""

    coef: Array
    rss: Array
    status: Array
    uncertainty: Uncertainty
    variance: Array | None
    rounding: Array  # see `core.types.Solution`
    nobs: Array
    rank: Array
    cond: Array
    scale: Any = None
    residual_norm: Any = None  # from least squares: the root of rss at unit variance
    spread: Any = None  # likewise: the norm of y about its mean
    log_evidence: Any = None  # from a posterior
    sandwich: Factored | None = None  # the whole covariance, if the errors are robust
    unjudged: Any = None  # spans the directions in which that has no residual to go by
    level: Any = None  # in place of the root of scale · variance
    test_dof: Any = None  # in place of `dof`, or of the infinity of a stated scale
    noise: Any = None  # the AR coefficients, if they were estimated
    effective_nobs: Any = None  # what the rows count for, if older ones count less
    unseen: Any = None  # the estimate for a group that had no rows, if there is a prior for it

    def precise_members(self) -> tuple[str, ...]:
        return "coef", "uncertainty", "sandwich", "unseen"

    @property
    def scale_is_estimated(self) -> bool:
        return isinstance(self.scale, FromResiduals)

    @property
    def errors(self) -> Uncertainty:
        return self.uncertainty if self.sandwich is None else self.sandwich

    def undetermined(self, rows: Array | None) -> Array:
        """Which rows the data say nothing about, or give no error for."""
        own = self.uncertainty.undetermined(rows)
        return own if self.unjudged is None else own | leaves_span(rows, self.unjudged)

    def flagged(self, status: Array) -> "Estimate":
        """With a further fault, and NaN in the results that it rules out."""
        status = namespace(self.status).maximum(self.status, status)
        values = {name: getattr(self, name) for name in ("coef", "rss", "log_evidence", "noise")}
        marked = jax.tree.map(lambda value: or_nan(value, has_estimate(status)), values)
        return self._replace(status=status, **marked)

    @property
    def counted_rows(self) -> Array:
        return self.nobs if self.effective_nobs is None else self.effective_nobs  # type: ignore[no-any-return]

    @property
    def dof(self) -> Array:
        """In the precision of rss. It may be negative."""
        return self.counted_rows.astype(self.rss.dtype) - self.rank.astype(self.rss.dtype)
