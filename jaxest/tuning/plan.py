"""What a call of `tune_prior` asks for, beside its arrays."""

from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jaxest.inputs.problem import Options


class Plan(NamedTuple):
    family: str  # "isotropic", "diagonal", "full" or "function"
    order: tuple[int, ...]  # the varying coefficients, then the others
    varying: int
    pooled: bool
    given: int  # the means of this many leading coefficients are given, and the others learned
    options: Options
    # Only the search needs the rest.
    reml: bool = False
    learn_scale: bool = False
    max_steps: int = 0
    function: Any = None
    terms: tuple[Any, ...] | None = None  # the names of the varying coefficients, for that
    axes: Any = ()  # of the mesh that the pool is spread over

    @property
    def back(self) -> np.ndarray:
        """The index that restores the caller's order."""
        return np.argsort(self.order)

    @property
    def cutoff(self) -> float:
        """Below this share of its length, what is left of a column is rounding."""
        return max(32 * float(np.finfo(self.options.dtype).eps), 1e-13)

    def total(self, x: Any) -> Any:
        """The sum over the pool, of sums over this device's share."""
        return lax.psum(x, self.axes) if self.axes else x
