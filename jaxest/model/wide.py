"""The LMMSE with far more coefficients than rows, through n×n matrices.

The coefficients with a prior act as noise of covariance S = XPXᴴ + I. What is left is a small
generalised least-squares problem for the coefficients that have none.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import register_dataclass

from jaxest.core import linalg
from jaxest.core.arrays import (
    abs2,
    as_diagonal,
    finite,
    hermitian,
    inner,
    real_diagonal,
    with_value,
)
from jaxest.core.compress import whitened
from jaxest.core.product import matmul, matvec
from jaxest.core.roots import whitening
from jaxest.core.solve import solve as solve_narrow
from jaxest.core.sums import length
from jaxest.core.types import Prior, Rows, Solution, used, weighted
from jaxest.inference.uncertainty import Factored, Uncertainty, as_root, leaves_span
from jaxest.status import Status, flag, has_estimate


def _times(rows: Array, matrix: Array) -> Array:
    """rows @ matrix, where a matrix with one axis fewer is diagonal."""
    return rows * matrix[..., None, :] if matrix.ndim < rows.ndim else matmul(rows, matrix)


def _times_cov(rows: Array, root: Array, cov: Array | None) -> Array:
    return matmul(matmul(rows, root), hermitian(root)) if cov is None else _times(rows, cov)


@register_dataclass
@dataclass(frozen=True, eq=False)
class Wide(Uncertainty):
    """C = P − KKᴴ + EEᴴ, which is evaluated as a sum of squares so that nothing cancels."""

    prior_root: Array  # L, with P = LLᴴ
    prior_cov: Array | None  # P, unless L is differentiable
    seen: Array  # T⁻¹XL, with S = TTᴴ; its rows and those of T⁻¹ together are orthonormal
    whitener: Array  # T⁻¹
    gain: Array  # K
    from_flat: Array  # E
    null: Array  # (..., p, n)
    flat: Array  # (..., p)
    flat_basis: Array  # (..., p, n): of the flat directions that the rows can see

    def _identity(self) -> Array:
        return as_diagonal(
            jnp.ones((1,) * (self.flat.ndim - 1) + self.flat.shape[-1:], self.gain.dtype)
        )

    def root(self, rows: Array | None) -> Array:
        rows = self._identity() if rows is None else rows
        u = _times(rows, self.prior_root)
        known = matmul(u, hermitian(self.seen))
        parts = (
            u - matmul(known, self.seen),
            matmul(known, self.whitener),
            matmul(rows, self.from_flat),
        )
        shape = jnp.broadcast_shapes(*(part.shape[:-1] for part in parts))
        whole = [jnp.broadcast_to(part, shape + part.shape[-1:]) for part in parts]
        return lax.stop_gradient(jnp.concatenate(whole, axis=-1))

    def sizes(self, rows: Array | None) -> Array:
        if rows is not None or self.prior_root.ndim > self.flat.ndim:
            return length(self.root(rows))
        # The leverages sum to at most n, so the difference cancels for fewer than 2n coefficients.
        n, p = self.seen.shape[-2:]
        leverage = abs2(self.seen).sum(-2)
        rest = abs(self.prior_root) * jnp.sqrt(jnp.maximum(1 - leverage, 0))
        sizes = lax.stop_gradient(jnp.hypot(rest, length(self.from_flat)))
        chosen = lax.top_k(leverage, 2 * n)[1][..., None] == jnp.arange(p)
        careful = length(self.root(chosen.astype(self.gain.dtype)))
        return jnp.where(chosen.any(-2), (chosen * careful[..., None]).sum(-2), sizes)

    def cov_tangent(self, rows: Array | None, diagonal: bool) -> Array:
        if rows is None and diagonal:
            cov = abs2(self.prior_root).sum(-1) if self.prior_cov is None else self.prior_cov
            cov = real_diagonal(cov) if cov.ndim > self.flat.ndim else cov
            value = cov - abs2(self.gain).sum(-1) + abs2(self.from_flat).sum(-1)
        else:
            rows = self._identity() if rows is None else rows
            left = _times_cov(rows, self.prior_root, self.prior_cov)
            left -= matmul(matmul(rows, self.gain), hermitian(self.gain))
            left += matmul(matmul(rows, self.from_flat), hermitian(self.from_flat))
            value = inner(rows, left) if diagonal else matmul(left, hermitian(rows))
        return value - lax.stop_gradient(value)

    @property
    def width(self) -> int:
        return self.seen.shape[-1] + 2 * self.seen.shape[-2]

    def draw(self, normal: Array) -> Array:
        n = self.seen.shape[-2]
        z, noise, flat = jnp.split(normal, [self.width - 2 * n, self.width - n], axis=-1)
        z -= matvec(hermitian(self.seen), matvec(self.seen, z) + matvec(self.whitener, noise))
        is_diagonal = self.prior_root.ndim == self.flat.ndim
        return (self.prior_root * z if is_diagonal else matvec(self.prior_root, z)) + matvec(
            self.from_flat, flat
        )

    def undetermined(self, rows: Array | None) -> Array:
        if rows is None:
            flat, seen = self.flat.astype(self.gain.real.dtype), abs2(self.flat_basis).sum(-1)
        else:
            flat = abs2(rows * self.flat[..., None, :]).sum(-1)
            seen = abs2(matmul(rows, self.flat_basis)).sum(-1)
        return leaves_span(rows, self.null) | (
            flat - seen > jnp.finfo(flat.dtype).eps ** 0.5 * flat
        )


def solve(rows: Rows, prior: Prior) -> tuple[Solution, Wide]:
    dtype, (n, p) = rows.dtype, rows.X.shape[-2:]
    X, w, status = whitened(rows.X, rows)
    y, status = used(w, rows.y.astype(dtype)), status.max(-1)
    finite_y, y = jnp.isfinite(y), weighted(w, finite(y))
    if prior.mean is not None:
        finite_y &= jnp.isfinite(prior.mean).all(-1, keepdims=True)
        y -= matvec(X, finite(prior.mean))
    nobs = rows.nobs()
    status = jnp.maximum(status, flag((nobs == 0) & prior.flat.any(-1), Status.NO_DATA))

    # Flat coordinates leave the root. Its columns match them unless it is a plain factor.
    root = prior.root
    if prior.cov is not None:
        root = jnp.where(prior.flat if prior.is_diagonal else prior.flat[..., None, :], 0, root)
        if prior.is_diagonal:
            root = as_root(root[..., None, None], prior.cov[..., None, None])[..., 0, 0]
        else:
            root = as_root(root, prior.cov)
    XL, XP = _times(X, root), _times_cov(X, root, prior.cov)
    identity = jnp.broadcast_to(jnp.eye(n, dtype=dtype), (*XL.shape[:-1], n))
    whitened_by = whitening(
        matmul(XP, hermitian(X)) + identity, jnp.concatenate([XL, identity], -1)
    )
    W, overflow = whitened_by
    seen = matmul(W, XL)
    gain = hermitian(
        with_value(
            _times(seen, jnp.conj(root) if root.ndim < X.ndim else hermitian(root)),
            matmul(W, XP),
        )
    )

    basis, in_use = _flat_basis(lax.stop_gradient(matmul(W, X)), prior.flat)
    design, e = matmul(W, matmul(X, basis)), matvec(W, y)
    small_rows = Rows(design, jnp.where(finite_y, e, jnp.nan), status=jnp.maximum(status, overflow))
    pinned = jnp.zeros(in_use.shape, W.real.dtype)
    small, _ = solve_narrow(
        small_rows, Prior(in_use.astype(pinned.dtype), in_use, whitener=pinned, cov=pinned)
    )
    e -= matvec(design, finite(small.coef))
    shift = matvec(basis, finite(small.coef)) + matvec(gain, e)
    residual = matvec(hermitian(W), e)

    unseen = jnp.maximum(prior.flat.sum(-1, dtype=jnp.int32) - n, 0)
    status = jnp.maximum(small.status, flag(unseen > 0, Status.RANK_DEFICIENT))
    live, flat_error = has_estimate(status), Factored(small.factor, small.rank, None)
    solution = small._replace(
        coef=jnp.where(
            live[..., None], shift if prior.mean is None else finite(prior.mean) + shift, jnp.nan
        ),
        rss=jnp.where(live, abs2(residual).sum(-1), jnp.nan),
        status=status,
        logdet=small.logdet + whitened_by.logdet,
        cond=jnp.sqrt(1 + abs2(XL).sum((-2, -1))),
        rank=p - (n - small.rank) - unseen,
        nobs=nobs,
        log_weights=rows.log_weights().sum(-1),
    )
    error = Wide(
        prior_root=root,
        prior_cov=prior.cov,
        seen=seen,
        whitener=W,
        gain=gain,
        from_flat=matmul(basis - matmul(gain, design), flat_error.columns(null=False)),
        null=matmul(basis, flat_error.columns(null=True)),
        flat=prior.flat,
        flat_basis=basis,
    )
    return solution, error


def _flat_basis(X: Array, flat: Array) -> tuple[Array, Array]:
    """n orthonormal or zero columns that span the flat directions in sight; the nonzero ones."""
    n, count = X.shape[-2], flat.sum(-1, keepdims=True)
    one_each = flat[..., None] & (jnp.cumsum(flat, axis=-1)[..., None] == jnp.arange(1, n + 1))
    # With the flat coordinates first, QR completes its basis among them.
    order = jnp.broadcast_to(
        jnp.argsort(~flat, axis=-1)[..., None], jnp.broadcast_shapes(X.mT.shape, one_each.shape)
    )
    span = linalg.qr(jnp.take_along_axis(hermitian(X) * flat[..., None], order, axis=-2))[0]
    span = jnp.take_along_axis(span, jnp.argsort(order, axis=-2), axis=-2)
    return jnp.where((count > n)[..., None], span, one_each), jnp.arange(n) < count
