"""The errors of posteriors whose prior mean was learned."""

from dataclasses import dataclass, field

import jax
import numpy as np
from jax import Array

from jaxest.core.arrays import (
    joined,
    namespace,
)
from jaxest.core.product import matmul, matvec
from jaxest.core.sums import length
from jaxest.inference.uncertainty import Factored, Uncertainty


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class WithLearnedMean(Uncertainty):
    """A posterior's own errors, plus those that the learned mean passes on to it."""

    own: Factored  # of the varying coefficients
    through: Array  # (..., q, k): a root of what they get from the mean
    mean: Factored  # of the learned mean, which is all that the common coefficients have
    order: tuple[int, ...] = field(metadata={"static": True})

    @property
    def _varying(self) -> np.ndarray:
        return np.array(self.order[: self.through.shape[-2]])

    def _parts(self) -> tuple[Array, Array, np.ndarray]:
        """The roots of the varying coefficients and of the mean, and which are common."""
        own, shared = joined([self.own.root(None), self.through], -1), self.mean.root(None)
        common = ~np.isin(np.arange(len(self.order)), self._varying)
        return own, shared[..., : self.through.shape[-1]] * common[:, None], common

    def _rows(self, rows: Array | None) -> Array:
        if rows is not None:
            return rows
        identity = namespace(self.through).eye(len(self.order), dtype=self.through.dtype)
        return identity[(None,) * (self.through.ndim - 2)]  # type: ignore[no-any-return]

    def root(self, rows: Array | None) -> Array:
        (own, shared, common), rows, q = self._parts(), self._rows(rows), len(self._varying)
        root = matmul(rows[..., self._varying], own)
        if not common.any():
            return root
        return joined([root[..., :q], root[..., q:] + matmul(rows, shared)], -1)

    def sizes(self, rows: Array | None) -> Array:
        if rows is not None:
            return length(self.root(rows))
        own, shared, common = self._parts()
        sizes = length(own)[..., np.argsort(self.order).clip(max=len(self._varying) - 1)]
        return namespace(own).where(common, length(shared), sizes) if common.any() else sizes

    def cov_tangent(self, rows: Array | None, diagonal: bool) -> Array | None:
        return self.own.cov_tangent(self._rows(rows)[..., self._varying], diagonal)

    def undetermined(self, rows: Array | None) -> Array:
        return self.mean.undetermined(rows)

    @property
    def width(self) -> int:
        return sum(self.through.shape[-2:])

    def draw(self, normal: Array) -> Array:
        (_, shared, _), q = self._parts(), len(self._varying)
        own = self.own.draw(normal[..., :q]) + matvec(self.through, normal[..., q:])
        placed = matvec(self._rows(None)[..., self._varying], own)
        return placed + matvec(shared, normal[..., q:])
