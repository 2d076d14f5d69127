"""The error covariance of the n×n form, from the square roots of `split`."""

import functools
from dataclasses import dataclass

import jax
import numpy as np
from jax import Array

from jaxest.core.arrays import (
    abs2,
    constant,
    finite,
    hermitian,
    inner,
    joined,
    namespace,
    tangent_only,
)
from jaxest.core.batches import batch_shape
from jaxest.core.product import matmul, matvec, times
from jaxest.core.sums import length
from jaxest.covariance import Covariance, Factor
from jaxest.covariance.prior import Root
from jaxest.inference.uncertainty import Factored, Uncertainty, leaves_span
from jaxest.model.wide.split import Split


def relative_root(prior: Covariance, variance: Array | None, X: Array) -> tuple[Root, Array]:
    root, status = prior._as_root(X.shape[-1], X.dtype)
    return root if variance is None else root.relative_to(variance), status


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Wide(Uncertainty):
    """The error as a sum of three independent parts: of the weak prior, the noise and the strong z.

    Each is as large as X, so they are formed only when a member is read.
    """

    X: Array
    prior: Covariance
    variance: Array | None  # of the noise

    @functools.cached_property
    def _split(self) -> Split:
        return Split.of(finite(self.X), relative_root(self.prior, self.variance, self.X)[0])

    @functools.cached_property
    def _strong_error(self) -> Factored:
        zeros = namespace(self.X).zeros_like(self._split.strong.design[..., 0])
        small = self._split.strong.solve(zeros, "factor", "rank")
        return Factored(small.factor, small.rank, None)

    @functools.cached_property
    def _gain(self) -> Array:
        """(..., p, n): from whitened rows to the weak part of β."""
        return matmul(self._split.cross_covariance(), hermitian(self._split.whitening.matrix))

    @functools.cached_property
    def _from_strong(self) -> Array:
        directions = self._split.strong_root() - matmul(self._gain, self._split.strong.design)
        return matmul(directions, self._strong_error.root(None))

    def _or_each(self, rows: Array | None) -> Array:
        p, xp = self.X.shape[-1], namespace(self.X)
        shape = (1,) * (self.X.ndim - 2) + (p, p)
        return xp.eye(p, dtype=self.X.dtype).reshape(shape) if rows is None else rows

    def root(self, rows: Array | None) -> Array:
        split, rows = self._split, self._or_each(rows)
        from_noise = matmul(matmul(rows, self._gain), split.whitening.matrix)
        weak = times(rows, self._split.root.L) * split.is_weak[..., None, :]
        from_prior = weak - matmul(from_noise, split.weak)
        return joined([from_prior, from_noise, matmul(rows, self._from_strong)], -1)

    def cov_tangent(self, rows: Array | None, diagonal: bool) -> Array | None:
        if rows is None and diagonal:
            return self._each[1]
        if self._split.root.zeros is None:
            return None
        rows, W = self._or_each(rows), self._split.whitening.matrix
        left = rows - matmul(matmul(matmul(rows, self._gain), W), self._split.X)
        right = times(left, self._split.root.zeros)
        return tangent_only(inner(left, right) if diagonal else matmul(right, hermitian(left)))

    def sizes(self, rows: Array | None) -> Array:
        return self._each[0] if rows is None else length(self.root(rows))

    @functools.cached_property
    def _each(self) -> tuple[Array, Array | None]:
        """Each coefficient's size and `cov_tangent`, without a p×p matrix unless the prior is one.

        Under a diagonal prior, the shares of variance that the rows explain sum to at most n. So at
        most 2n coefficients need their root, and the others keep over half of their variance.
        """
        xp, (n, p), (L, _, zeros) = namespace(self.X), self.X.shape[-2:], self._split.root
        if not self._split.root.is_diagonal or p <= 2 * n:
            rows = self._or_each(None)
            return length(self.root(rows)), self.cov_tangent(rows, diagonal=True)
        sd, explained = L * self._split.is_weak, length(self._gain)
        share = constant(explained / xp.where(sd > 0, sd, 1))
        count = 2 * n if xp is not np else (share**2 > 0.5).sum(-1).max(initial=1)
        chosen = xp.argsort(-share, axis=-1)[..., :count, None] == xp.arange(p)
        rows, others = chosen.astype(self.X.dtype), ~chosen.any(-2)

        def merged(own: Array, rest: Array) -> Array:
            return xp.where(others, rest, (chosen * own[..., None]).sum(-2))  # type: ignore[no-any-return]

        rest = xp.hypot(sd * xp.sqrt((1 - share**2).clip(0)), length(self._from_strong))
        sizes = merged(length(self.root(rows)), constant(rest))
        if zeros is None or (own := self.cov_tangent(rows, diagonal=True)) is None:
            return sizes, None
        variances = sd**2 + zeros - abs2(self._gain).sum(-1) + abs2(self._from_strong).sum(-1)
        return sizes, merged(own, tangent_only(variances))

    def complement(self) -> tuple[Array, Array]:
        """N, where |Ny|² is the misfit of a whitened y, and N if the strong z were known."""
        W, (_, flat, *_, design) = self._split.whitening.matrix, self._split.strong
        F = self._strong_error.root(None)
        gain = matmul(F, matmul(hermitian(matmul(design, F)), W))
        return joined([W - matmul(design, gain), ~flat[..., None] * gain], -2), W

    @property
    def width(self) -> int:
        n, p = self.X.shape[-2:]
        return (max(1, self.prior.L.shape[-1]) if isinstance(self.prior, Factor) else p) + 2 * n

    @property
    def work(self) -> int:
        designs = np.prod(batch_shape(self, self.X.ndim - 2), dtype=int)
        return int(designs) * 8 * self.X.shape[-2] * self.X.shape[-1]

    def draw(self, normal: Array) -> Array:
        xp, split, n, L = namespace(normal), self._split, self.X.shape[-2], self._split.root.L
        z, noise, strong = xp.split(normal, [self.width - 2 * n, self.width - n], axis=-1)
        z, white = z * split.is_weak, matvec(split.whitening.matrix, matvec(split.weak, z) + noise)
        weak = (L * z if self._split.root.is_diagonal else matvec(L, z)) - matvec(self._gain, white)
        return weak + matvec(self._from_strong, strong[..., : self._split.strong.flat.shape[-1]])

    def undetermined(self, rows: Array | None) -> Array:
        """The flat directions that the strong problem leaves open, or that are not even in it."""
        xp, directions, flat = namespace(self.X), self._split.strong_root(), self._split.root.flat
        if isinstance(self.prior, Factor):
            return xp.zeros((self._gain if rows is None else rows).shape[:-1], bool)  # type: ignore[no-any-return]
        null = matmul(directions, self._strong_error.columns(null=True))
        *_, seen, scales, _ = self._split.strong
        if rows is None:
            whole, seen = flat.astype(self.X.real.dtype), abs2(seen).sum(-1)
        else:
            scaled = rows * (flat / scales)[..., None, :]
            whole, seen = abs2(scaled).sum(-1), abs2(matmul(scaled, seen)).sum(-1)
        return leaves_span(rows, null) | (whole - seen > np.finfo(whole.dtype).eps ** 0.5 * whole)
