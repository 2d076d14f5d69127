"""What goes into the core and what comes out.

Every array of one call has the same number of leading batch axes, with length 1 where it is shared.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxest.core.arrays import namespace
from jaxest.core.batches import batch_shape


@jax.tree_util.register_static
@dataclass(frozen=True)
class Reading:
    """How the rows are to be read."""

    omit_nan: bool = False  # a row with NaN in X, y or its weight is excluded
    axis: int = -1  # where the caller's y had its rows, so that XLA need not move them


class Rows(NamedTuple):
    """The rows of a batch of problems whose noise is uncorrelated."""

    X: Array  # (..., n, p)
    y: Array  # (..., n)
    weights: Array | None = None  # (..., n)
    mask: Array | None = None  # (..., n)
    exact: Array | None = None  # X in double precision, as 32-bit words, where JAX would round it
    status: Array | None = None  # (...): faults that the caller has already found
    constant: Array | None = None  # (..., n): what whitening has made of a column of ones
    reading: Reading = Reading()

    @property
    def dtype(self) -> np.dtype:
        return np.promote_types(self.X.dtype, self.y.dtype)

    def masked(self) -> "Rows":
        """With the rows that are omitted for their NaN in the mask."""
        if not self.reading.omit_nan:
            return self
        xp = namespace(self.X, self.y)
        missing = xp.isnan(self.y) | xp.isnan(self.X).any(-1)
        if self.weights is not None:
            missing = missing | xp.isnan(self.weights)
        mask = ~missing if self.mask is None else self.mask & ~missing
        return self._replace(mask=mask, reading=Reading(False, self.reading.axis))

    def weight(self) -> Array | None:
        """Real weights that are 0 on excluded rows, or None if every row has weight 1."""
        mask, real = self.masked().mask, np.finfo(self.dtype).dtype
        if self.weights is None:
            return None if mask is None else mask.astype(real)
        weights = self.weights.astype(real)
        return weights if mask is None else namespace(weights, mask).where(mask, weights, 0)

    def nobs(self) -> Array:
        """The number of rows in use."""
        if (w := self.weight()) is None:
            return namespace(self.y).full((1,) * (self.y.ndim - 1), self.y.shape[-1], np.int32)
        return (w != 0).sum(-1, dtype=np.int32)

    def log_weights(self) -> Array:
        """Per row, and 0 where it is excluded."""
        xp, w = namespace(self.y), None if self.weights is None else self.weight()
        if w is None:
            shape = (1,) * (self.y.ndim - 1) + self.y.shape[-1:]
            return xp.zeros(shape, np.finfo(self.dtype).dtype)
        return xp.log(xp.where((w > 0) & xp.isfinite(w), w, 1))


def used(weight: Array | None, values: Array) -> Array:
    """`values` with zeros in the rows of weight 0, which may hold anything."""
    return values if weight is None else namespace(weight, values).where(weight != 0, values, 0)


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


class Triangle(NamedTuple):
    """The R of the QR of √w [X y]: p + 1 plain rows that stand for all of a problem's.

    `core.algebra` has its algebra. NaN or inf in the rows stays NaN or inf here.
    """

    R: Array  # (..., p + 1, p): upper triangular, and so with a last row of zeros
    projection: Array  # (..., p + 1): Qᴴy, then the norm of the rest of y
    nobs: Array
    log_weights: Array  # Σ log w
    row_status: Array  # the faults that the values do not show


class Solution(NamedTuple):
    """The minimiser of Σ w|y − Xβ|² + |z|², and the error covariance C at unit noise."""

    coef: Array  # (..., p)
    shift: Array  # coef − the prior's mean, free of cancellation
    rss: Array  # Σ w|y − Xβ|²
    residual_norm: Array  # its root, which stays in range when rss does not
    misfit: Array  # rss + |z|²
    rounding: Array  # ε times the size of the terms that the residuals are the sum of
    status: Array
    centre: Array  # the weighted mean of y; None under a prior
    spread: Array  # the norm of y about it, or 0 if that is only rounding; likewise
    # The members below do not depend on y, and are shared where the design is.
    factor: Array  # (..., p, p): `rank` columns F with C = FFᴴ, then a basis of the null space
    logdet: Array  # of the posterior precision of z; None without a prior
    log_weights: Array  # Σ log w
    cond: Array
    rank: Array
    nobs: Array


PER_DESIGN = ("R", "row_status", "factor", "logdet", "log_weights", "cond", "rank", "nobs")


def design_batch(rows: Rows, prior: Prior | None = None) -> tuple[int, ...]:
    """The batch shape of the designs, each with its weights and its prior's covariance."""
    design: Any = [getattr(rows, name) for name in ("X", "weights", "mask", "status", "constant")]
    design += [rows.y if rows.reading.omit_nan else None, prior and (prior.root, prior.flat)]
    return batch_shape(design, rows.y.ndim - 1)


def member_type(name: str, p: int, dtype: np.dtype) -> tuple[tuple[int, ...], Any]:
    """The shape, after the batch axes, and the dtype of a member of a `Triangle` or `Solution`."""
    numbers = {"coef": (p,), "shift": (p,), "centre": (), "factor": (p, p)}
    numbers |= {"R": (p + 1, p), "projection": (p + 1,)}
    if name in numbers:
        return numbers[name], dtype
    counts = {"status": np.int8, "row_status": np.int8, "rank": np.int32, "nobs": np.int32}
    return (), counts.get(name, np.finfo(dtype).dtype)


def member_shapes(names: Any, rows: Rows, prior: Prior | None) -> dict[str, Any]:
    batch, designs = batch_shape((rows, prior), rows.y.ndim - 1), design_batch(rows, prior)
    types = {name: member_type(name, rows.X.shape[-1], rows.dtype) for name in names}
    return {
        name: jax.ShapeDtypeStruct((designs if name in PER_DESIGN else batch) + shape, dtype)
        for name, (shape, dtype) in types.items()
    }
