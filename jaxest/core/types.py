"""What goes into the kernels and what comes out.

Every array of one call has the same number of leading batch axes, with length 1 where it is shared.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxest.core.sums import trailing
from jaxest.status import has_estimate


class Rows(NamedTuple):
    """The rows of a batch of problems whose noise is uncorrelated."""

    X: Array  # (..., n, p)
    y: Array  # (..., n)
    weights: Array | None = None  # (..., n)
    mask: Array | None = None  # (..., n)
    exact: Array | None = None  # X in double precision, as 32-bit words, where JAX would round it
    status: Array | None = None  # (...): faults that the caller has already found

    def nobs(self) -> Array:
        """The number of rows in use."""
        w = self.weight(self.y.dtype)
        if w is None:
            return jnp.full((1,) * (self.y.ndim - 1), self.y.shape[-1], jnp.int32)
        return (w != 0).sum(-1, dtype=jnp.int32)

    def weight(self, dtype: jnp.dtype) -> Array | None:
        """Real weights that are 0 on excluded rows, or None if every row has weight 1."""
        real = jnp.finfo(dtype).dtype
        if self.weights is None:
            return None if self.mask is None else self.mask.astype(real)
        weights = self.weights.astype(real)
        return weights if self.mask is None else jnp.where(self.mask, weights, 0)


def used(weight: Array | None, values: Array) -> Array:
    """`values` with zeros in the rows of weight 0, which may hold anything."""
    return values if weight is None else jnp.where(weight != 0, values, 0)


def weighted(weight: Array | None, values: Array) -> Array:
    return values if weight is None else weight * values


class Prior(NamedTuple):
    """β = mean + root @ z, with z standard normal except where it is flat.

    A singular prior has no differentiable root, so derivatives arrive through `cov` or `precision`,
    whichever is set. A matrix with one axis fewer is diagonal.
    """

    root: Array  # (..., p, p); the columns of flat coordinates are orthonormal
    flat: Array  # (..., p)
    mean: Array | None = None  # (..., p)
    whitener: Array | None = None  # (..., p, p): J, with JᴴJ the precision where that is modest
    cov: Array | None = None  # (..., p, p), without its flat part
    precision: Array | None = None  # (..., p, p)

    @property
    def is_diagonal(self) -> bool:
        return self.root.ndim == self.flat.ndim


class Solution(NamedTuple):
    """The minimiser of Σ w|y − Xβ|² + |z|², and the error covariance C at unit noise."""

    coef: Array  # (..., p)
    shift: Array  # coef − the prior's mean, free of cancellation
    rss: Array  # Σ w|y − Xβ|²
    residual_norm: Array  # its root, which stays in range when rss does not
    misfit: Array  # rss + |z|²
    status: Array
    # The members below do not depend on y, and are shared where the design is.
    factor: Array  # (..., p, p): `rank` columns F with C = FFᴴ, then a basis of the null space
    logdet: Array  # of the posterior precision of z
    cond: Array
    rank: Array
    nobs: Array


PER_DESIGN = ("factor", "logdet", "cond", "rank", "nobs")


def finish(solution: Solution, dtype: jnp.dtype, status: Array, design_status: Array) -> Solution:
    """Round to the data's precision, and put NaN into the results of failed problems."""
    real = jnp.finfo(dtype).dtype

    def result(name: str, value: Array) -> Array:
        live = has_estimate(design_status if name in PER_DESIGN else status)
        if name == "status":
            return status
        if name in ("rank", "nobs"):
            return (value if name == "nobs" else jnp.where(live, value, 0)).astype(jnp.int32)
        value = value.astype(dtype if name in ("coef", "shift", "factor") else real)
        return jnp.where(trailing(live, value), value, jnp.nan)

    return Solution(*(result(*member) for member in solution._asdict().items()))
