"""The n×n form from square roots, at any condition number and for any prior.

With β = μ + Lz, the whitened rows say y − Xμ = Az + noise, where A = XL. Most of z is *weak*, and
counts as noise of covariance S = I + AAᴴ, whose root is the triangle of [A I]ᴴ. That triangle would
lose small columns beside far larger ones. So those are *strong*, as are the coordinates without a
prior, and they stay the unknowns of an ordinary problem of at most n columns.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxest.core import linalg
from jaxest.core.arrays import (
    abs2,
    constant,
    finite,
    hermitian,
    identity_like,
    namespace,
    pad_end,
    tangent_only,
    trailing,
)
from jaxest.core.product import matmul, matvec, times
from jaxest.core.roots import Whitening, whitening_beside_identity
from jaxest.core.solve import solve
from jaxest.core.sums import length
from jaxest.core.types import Prior, Rows, Solution
from jaxest.covariance.prior import Root
from jaxest.inference.uncertainty import Factored
from jaxest.status import Status, flag

STRONG = 16  # a column is strong at this many times the (n + 1)-th largest, for n rows in use


class Strong(NamedTuple):
    """The strong directions of z. Unused ones are zero."""

    basis: Array  # (..., k, m), with orthonormal columns
    flat: Array  # (..., m)
    seen: Array  # (..., k, m): an orthonormal basis of the flat ones, for columns of unit size
    scales: Array  # (..., k): the sizes of the flat columns, where that matters
    design: Any = None  # (..., n, m): the whitened A @ basis

    def solve(self, y: Array, *wanted: str) -> Solution:
        proper = (~self.flat).astype(self.design.real.dtype)
        prior = Prior(namespace(proper).ones_like(proper), self.flat, precision=proper)
        return solve(Rows(self.design, y), prior, wanted)[0]


class Split(NamedTuple):
    X: Array
    root: Root
    weak: Array  # (..., n, k): A, with zeros in its strong columns
    is_weak: Array
    whitening: Whitening  # of S
    strong: Strong

    @classmethod
    def of(cls, X: Array, root: Root) -> "Split":
        A = times(X, root.L)
        is_weak, strong = _strong_directions(A, root.flat)
        weak = namespace(X).where(is_weak[..., None, :], A, 0)
        zeros = None if root.zeros is None else matmul(times(X, root.zeros), hermitian(X))
        W = whitening_beside_identity(weak, zeros)
        strong = strong._replace(design=matmul(W.matrix, matmul(A, strong.basis)))
        return cls(X, root, weak, is_weak, W, strong)

    def cross_covariance(self) -> Array:
        """(..., p, n): between the weak part of β and the rows."""
        L, _, zeros = self.root
        own = times(self.weak, L if self.root.is_diagonal else hermitian(L))
        return hermitian(own if zeros is None else own + tangent_only(times(self.X, zeros)))

    def strong_root(self) -> Array:
        """(..., p, m): the strong directions in β."""
        L, basis = self.root.L, self.strong.basis
        return L[..., None] * basis if self.root.is_diagonal else matmul(L, basis)

    def solve(self, y: Array) -> dict[str, Array]:
        """Members of a `Solution`, for whitened responses less the prior's mean."""
        xp, (W, status), strong = namespace(y), self.whitening, self.strong
        white = matvec(W, y)
        small = strong.solve(white, "coef", "misfit", "logdet", "status", "rank", "cond")
        z = finite(small.coef)
        residual = matvec(hermitian(W), white - matvec(strong.design, z))
        unseen = self.root.flat.sum(-1, dtype=np.int32) - strong.flat.sum(-1, dtype=np.int32)
        missing = unseen + (strong.flat.shape[-1] - small.rank)
        inflation = small.cond**2 + abs2(constant(self.weak)).sum((-2, -1))
        status = xp.maximum(status, flag(missing > 0, Status.RANK_DEFICIENT))
        return {
            "shift": matvec(self.strong_root(), z) + matvec(self.cross_covariance(), residual),
            "rss": abs2(residual).sum(-1),
            "misfit": small.misfit,
            "status": xp.maximum(status, small.status),
            "logdet": self.whitening.logdet + small.logdet,
            "cond": xp.where(missing > 0, np.inf, xp.sqrt(inflation)),
            "rank": self.X.shape[-1] - missing,
        }


def _strong_directions(A: Array, flat: Array) -> tuple[Array, Strong]:
    """Which columns are weak, and the directions of the others."""
    xp, (n, k) = namespace(A), A.shape[-2:]
    sizes = xp.where(flat[..., None, :], 0, abs(constant(A)))
    # Relative to each row, whose scale does not matter to the triangle.
    sizes = xp.where(flat, np.inf, (sizes / sizes.max(-1, keepdims=True).clip(min=1)).max(-2))
    rows_in_use = (A != 0).any(-1).sum(-1, keepdims=True).clip(max=k)
    ranked = pad_end(-xp.sort(-sizes, axis=-1), -1, 1)
    strong = flat | (sizes > STRONG * xp.take_along_axis(ranked, rows_in_use, -1))
    index = xp.arange(min(n, k if xp is not np else strong.sum(-1).max(initial=1)))
    chosen = strong[..., None] & (xp.cumsum(strong, axis=-1)[..., None] == index + 1)
    basis, flat_ones = chosen.astype(A.dtype), chosen & flat[..., None]
    own = Strong(basis, flat_ones.any(-2), flat_ones.astype(A.dtype), xp.ones_like(sizes))
    many = flat.sum(-1, keepdims=True) > n
    if k <= n or (xp is np and not many.any()):
        return ~strong, own
    in_span = _in_span(hermitian(A) * (flat & many)[..., None])
    return ~strong, jax.tree.map(lambda a, b: xp.where(trailing(many, a), a, b), in_span, own)


def _in_span(rows: Array) -> Strong:
    """Of over n flat directions, the shortest estimate has only those in the span of the rows."""
    xp, scales = namespace(rows), length(constant(rows))
    scales = xp.where(scales > 0, scales, 1)
    unit = constant(rows) / scales[..., None]
    span = solve(Rows(unit, xp.zeros_like(unit[..., 0])), wanted=("factor", "rank"))[0]
    F = Factored(span.factor, span.rank, None).root(None)
    spanning, kept = matmul(rows, F), xp.arange(F.shape[-1]) < span.rank[..., None]
    Q, R = linalg.qr(spanning)
    if xp is not np:
        inverse = linalg.upper_inverse(xp.where(kept[..., None], R, identity_like(R)))
        Q = Q + tangent_only(matmul(spanning, finite(inverse)))
    return Strong(Q * kept[..., None, :], kept, matmul(unit, F), scales)
