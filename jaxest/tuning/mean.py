"""The learned mean as a `Fit`, whose tests have Satterthwaite's degrees of freedom."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxest.core.arrays import finite, namespace
from jaxest.fit import Fit
from jaxest.host.dispatch import run
from jaxest.hypotheses import Contrast
from jaxest.inference.estimate import Estimate
from jaxest.inputs.labels import Axis, Names
from jaxest.status import Status, flag
from jaxest.tuning import satterthwaite
from jaxest.tuning.members import Learned
from jaxest.tuning.pooled import mean_errors


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LearnedMean(Fit):
    _sensitivity: Any  # None if no mean was learned

    @classmethod
    def of(cls, mean: Any, learned: Learned, names: Names) -> "LearnedMean":
        xp, pools, batch = namespace(mean), learned.level.ndim, mean.shape[:-1]
        # A mean that was given per problem has the problems' axes after those of the pools.
        level, factor, rounding, sensitivity = jax.tree.map(
            lambda a: xp.expand_dims(a, tuple(range(pools, len(batch)))),
            (learned.level, learned.mean_factor, learned.rounding, learned.sensitivity),
        )
        zeros, status = xp.zeros(batch, level.dtype), flag(xp.isnan(mean).any(-1), Status.NONFINITE)
        errors = mean_errors(finite(factor), level[..., None, None])
        rounding = rounding / xp.where(level > 0, level, 1)
        estimate = Estimate(
            mean, zeros, status, errors, None, rounding, errors.rank, errors.rank, zeros
        )
        return cls(estimate, -1, names if len(batch) > pools else Names(names.terms), sensitivity)

    def _satterthwaite(self, function: Any, rows: Any, *rank: Any) -> Any:
        rows = None if rows is None else self._floating(rows).astype(self.coef.dtype)
        ndims = self.status.ndim, 0 if rows is None else rows.ndim - 2, *(r.ndim for r in rank)
        return self._parts * run(function, (self._sensitivity, rows, *rank), ndims)

    def _dof_at(self, rows: Any) -> Any:
        if self._sensitivity is None:
            return namespace(self.rss).full_like(self.rss[..., None], satterthwaite.MOST)
        return self._satterthwaite(satterthwaite.dof, rows)

    def _joint_dof(self, rows: Any, rank: Any) -> Any:
        if self._sensitivity is None:
            return self._dof_at(rows)[..., 0]
        return self._satterthwaite(satterthwaite.joint_dof, rows, rank)

    def _tested(self, tests: Any, rows: Any, last: Axis | None) -> Contrast:
        """A mean that was given is not tested."""
        estimate, stderr, t = tests
        t = namespace(t).where((stderr == 0) & (t != 0), np.nan, t)
        return super()._tested((estimate, stderr, t), rows, last)
