"""The error covariance C of an estimate, at unit noise, in a form that is cheap to hold."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import register_dataclass

from jaxest.core.arrays import (
    finite,
    hermitian,
    inner,
    namespace,
    real_diagonal,
    tangent_only,
    upper_half,
)
from jaxest.core.product import matmul, matvec
from jaxest.core.solve import pseudo_inverse
from jaxest.core.sums import length


class Uncertainty(ABC):
    """`rows` (..., m, p) are linear combinations of the coefficients; None is each of them."""

    @abstractmethod
    def root(self, rows: Array | None) -> Array:
        """S with SSᴴ = rows C rowsᴴ. Forming C first would square the condition number."""

    @abstractmethod
    def cov_tangent(self, rows: Array | None, diagonal: bool) -> Array | None:
        """Zeros that carry whatever derivative of SSᴴ, or of its diagonal, S does not."""

    @abstractmethod
    def undetermined(self, rows: Array | None) -> Array:
        """Which rows the data say nothing about."""

    @property
    @abstractmethod
    def width(self) -> int:
        """How many standard normal values a draw takes."""

    @abstractmethod
    def draw(self, normal: Array) -> Array:
        """A vector of covariance C."""

    @property
    def work(self) -> int:
        """The elements of the temporary arrays that reading any member takes."""
        return 0

    def sizes(self, rows: Array | None) -> Array:
        return length(self.root(rows))

    def sd(self, rows: Array | None) -> Array:
        sd, cov_tangent = self.sizes(rows), self.cov_tangent(rows, diagonal=True)
        if cov_tangent is None:
            return sd
        divisor = jnp.where(sd > 0, sd, 1)
        return sd * jnp.sqrt(1 + tangent_only(cov_tangent / divisor / divisor))


@jax.custom_jvp
def as_root(root: Array, cov: Array) -> Array:
    """`root`, which also takes on the derivative of a covariance, as far as its span allows."""
    return root + tangent_only(cov).sum(-1, keepdims=True)  # batched by vmap as the derivative is


@as_root.defjvp
def _as_root_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (root, _), (d_root, d_cov) = primals, tangents
    sizes = length(root)[..., None]
    sizes = jnp.where(sizes > 0, sizes, 1)
    inverse = pseudo_inverse(root / sizes) / sizes.mT
    change = matmul(inverse, matmul(d_cov, hermitian(inverse)))
    return as_root(*primals), d_root + matmul(root, upper_half(change))


def leaves_span(rows: Array | None, null: Array) -> Array:
    """Whether each row has a part along the null space that is more than rounding."""
    if rows is None:
        return (null != 0).any(-1)
    terms = matmul(abs(rows), length(null)[..., None])[..., 0]
    return length(matmul(rows, null)) > np.finfo(null.dtype).eps ** (2 / 3) * terms


@register_dataclass
@dataclass(frozen=True, eq=False)
class Factored(Uncertainty):
    """As `core.solve` returns it."""

    factor: Array
    rank: Array
    zeros: Array | None

    def _is_regular(self) -> bool:
        """Known to have full rank throughout, which spares NumPy several passes."""
        return namespace(self.rank) is np and bool((self.rank == self.factor.shape[-1]).all())

    def columns(self, null: bool) -> Array:
        if not null and self._is_regular():
            return finite(self.factor)
        xp = namespace(self.factor)
        beyond = xp.arange(self.factor.shape[-1]) >= self.rank[..., None, None]
        return xp.where(beyond == null, finite(self.factor), 0)

    def root(self, rows: Array | None) -> Array:
        return self.columns(null=False) if rows is None else matmul(rows, self.columns(null=False))

    def cov_tangent(self, rows: Array | None, diagonal: bool) -> Array | None:
        if self.zeros is None:
            return None
        if rows is None:
            return real_diagonal(self.zeros) if diagonal else self.zeros
        left = matmul(rows, self.zeros)
        return inner(rows, left) if diagonal else matmul(left, hermitian(rows))

    def undetermined(self, rows: Array | None) -> Array:
        if self._is_regular():
            return np.zeros((self.factor if rows is None else rows).shape[-2], bool)  # type: ignore[return-value]
        return leaves_span(rows, self.columns(null=True))

    @property
    def width(self) -> int:
        return self.factor.shape[-1]

    def draw(self, normal: Array) -> Array:
        root = self.root(None)
        return matvec(root if self.zeros is None else as_root(root, self.zeros), normal)
