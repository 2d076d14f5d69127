"""What goes into the core and what comes out.

Every array of one call has the same number of leading batch axes, with length 1 where it is shared.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxest.core.arrays import joined, namespace
from jaxest.core.batches import batch_shape


@jax.tree_util.register_static
class Reading(NamedTuple):
    """How the rows are to be read."""

    omit_nan: bool = False  # a row with NaN in X, y or its weight is excluded
    axis: int = -1  # where the caller's y had its rows, so that XLA need not move them
    with_ones: bool = False  # a triangle takes in the column of ones too


class Rows(NamedTuple):
    """The rows of a batch of problems whose noise is uncorrelated."""

    X: Array  # (..., n, p)
    y: Array  # (..., n)
    weights: Array | None = None  # (..., n)
    mask: Array | None = None  # (..., n)
    status: Array | None = None  # (...): faults that the caller has already found
    constant: Any = None  # (..., n): what whitening has made of a column of ones
    index: Any = None  # (..., rows): the rows that each problem takes, or −1; see `taken`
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
        return self._replace(mask=mask, reading=self.reading._replace(omit_nan=False))

    def flagged(self, status: Array) -> "Rows":
        own = status if self.status is None else namespace(status).maximum(self.status, status)
        return self._replace(status=own)

    def taken(self, index: Array) -> "Rows":
        """A problem for each row of a matrix of indices, along a new batch axis.

        From NumPy arrays nothing is copied, since the CPU's kernel gathers as it reads.
        """
        xp, ndim = namespace(index), self.y.ndim - 1
        rows = jax.tree.map(lambda x: x.reshape(*x.shape[:ndim], 1, *x.shape[ndim:]), self)
        index = index.reshape((1,) * ndim + index.shape).astype(np.int32, copy=False)
        rows = rows._replace(index=index, reading=self.reading._replace(axis=-1))
        return rows if xp is np else rows.gathered()  # type: ignore[no-any-return]

    def gathered(self) -> "Rows":
        if self.index is None:
            return self
        ndim, index = self.y.ndim - 2, self.index.reshape(self.index.shape[-2:])
        rows = jax.tree.map(
            lambda x: x.squeeze(ndim).take(index, ndim, mode="clip"),
            self._replace(status=None, index=None),
        )
        mask = self.index >= 0 if rows.mask is None else rows.mask & (self.index >= 0)
        return rows._replace(mask=mask, status=self.status)  # type: ignore[no-any-return]

    def design(self) -> Array:
        """X, and the column of ones if a triangle takes that in."""
        xp = namespace(self.X)
        if not self.reading.with_ones:
            return xp.asarray(self.X, self.dtype)  # type: ignore[no-any-return]
        ones = xp.ones_like(self.X[..., 0]) if self.constant is None else self.constant
        return joined([self.X, ones[..., None]], -1).astype(self.dtype)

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
    """The R of the QR of √w [X y], or of √w [X 1 y]: a few plain rows that stand for them all.

    `core.algebra` has its algebra.
    """

    R: Array  # (..., rows, p): upper triangular
    projection: Array  # (..., rows): Qᴴy, then the norm of the rest of y
    nobs: Array
    log_weights: Array  # Σ log w
    row_status: Array  # the faults that the values do not show
    constant: Any = None  # (..., rows): what has become of the column of ones

    def square(self) -> Array:
        return joined([self.R, self.constant[..., None], self.projection[..., None]], -1)

    def stacked(self) -> Rows:
        """The rows of all the triangles along the last batch axis."""
        ndim = self.nobs.ndim - 1
        X, y, constant = jax.tree.map(
            lambda a: a.reshape(
                *a.shape[:ndim], a.shape[ndim] * a.shape[ndim + 1], *a.shape[ndim + 2 :]
            ),
            (self.R, self.projection, self.constant),
        )
        return Rows(X, y, status=self.row_status.max(-1), constant=constant)

    def counted_in(self, merged: "Triangle") -> "Triangle":
        """The triangle of those stacked rows, with the tallies of the rows that they stand for."""
        nobs = self.nobs.sum(-1, dtype=np.int32)
        return merged._replace(nobs=nobs, log_weights=self.log_weights.sum(-1))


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


PER_DESIGN = (
    "R",
    "constant",
    "row_status",
    "factor",
    "logdet",
    "log_weights",
    "cond",
    "rank",
    "nobs",
)


def design_batch(rows: Rows, prior: Prior | None = None) -> tuple[int, ...]:
    """The batch shape of the designs, each with its weights and its prior's covariance."""
    design: Any = [
        getattr(rows, name) for name in ("X", "weights", "mask", "status", "constant", "index")
    ]
    design += [rows.y if rows.reading.omit_nan else None, prior and (prior.root, prior.flat)]
    return batch_shape(design, rows.y.ndim - 1)


def shares_designs(rows: Rows) -> bool:
    """Whether a design, with its weights, has several responses."""
    return design_batch(rows) != batch_shape(rows, rows.y.ndim - 1)


def needs_ones(wanted: tuple[str, ...]) -> bool:
    """Whether those members of a `Solution` need the column of ones."""
    return "spread" in wanted or "centre" in wanted


def member_type(name: str, p: int, with_ones: bool, dtype: np.dtype) -> tuple[tuple[int, ...], Any]:
    """The shape, after the batch axes, and the dtype of a member of a `Triangle` or `Solution`."""
    rows = p + with_ones + 1
    numbers = {"coef": (p,), "shift": (p,), "centre": (), "factor": (p, p)}
    numbers |= {"R": (rows, p), "projection": (rows,), "constant": (rows,)}
    if name in numbers:
        return numbers[name], dtype
    counts = {"status": np.int8, "row_status": np.int8, "rank": np.int32, "nobs": np.int32}
    return (), counts.get(name, np.finfo(dtype).dtype)


def member_shapes(names: Any, rows: Rows, prior: Prior | None) -> dict[str, Any]:
    batch, designs = batch_shape((rows, prior), rows.y.ndim - 1), design_batch(rows, prior)
    types = {
        name: member_type(name, rows.X.shape[-1], rows.reading.with_ones, rows.dtype)
        for name in names
    }
    return {
        name: jax.ShapeDtypeStruct((designs if name in PER_DESIGN else batch) + shape, dtype)
        for name, (shape, dtype) in types.items()
    }
