"""From the triangle R of a design, and a prior, to the linear map that solves its problems."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxest.core.dense import hermitian
from jaxest.core.sums import abs2, length
from jaxest.core.types import Prior

RANK_CUTOFF = 8  # in ε, on the singular values of the design with unit columns


class Inverse(NamedTuple):
    """With t = rangeᴴc for the projected response c, the estimate is factor[:, :rank] @ t."""

    factor: Array  # (batch, p, p), as in `Solution`
    range: Array  # (batch, p, p): the fitted part of c is range @ t
    penalty: Array  # (batch, p, p): the penalised part of z is penalty @ t
    logdet: Array
    inflation: Array
    rank: Array


def upper_inverse(R: Array) -> Array:
    # The left inverse: it is the one whose product with Rβ is accurate.
    identity = jnp.broadcast_to(jnp.eye(R.shape[-1], dtype=R.dtype), R.shape)
    return lax.linalg.triangular_solve(R, identity)


def phases(R: Array) -> Array:
    """Of the diagonal, as a row. With them, QR gives the factor that Cholesky would."""
    diagonal = jnp.diagonal(R, axis1=-2, axis2=-1)[..., None, :]
    return jnp.where(diagonal == 0, 1, jnp.sign(diagonal))


def unique_triangle(A: Array) -> Array:
    """The R of A = QR that has a positive diagonal."""
    R = jnp.linalg.qr(A, mode="r")
    return hermitian(phases(R)) * R


def invert(R: Array, prior: Prior | None, precision: jnp.dtype) -> Inverse:
    """`precision` is that of the data, which sets where rank is lost."""
    eps = float(jnp.finfo(precision).eps)
    count, p, _ = R.shape
    identity = jnp.broadcast_to(jnp.eye(p, dtype=R.dtype), R.shape)
    sizes = length(R.mT)
    if prior is None:
        basis, flat = identity, jnp.ones((count, p), bool)
        F = upper_inverse(R) * phases(R)
        inflation = abs2(sizes[..., None] * F).sum((1, 2))
        logdet = jnp.zeros(count, sizes.dtype)
        rank, turn = jnp.full(count, p), identity * phases(R)
        regular = Inverse(F, turn, jnp.zeros_like(R), logdet, inflation, rank)
    else:
        basis = identity * prior.root[:, None] if prior.is_diagonal else prior.root.astype(R.dtype)
        basis, flat = jnp.broadcast_to(basis, R.shape), jnp.broadcast_to(prior.flat, (count, p))
        sizes = length((sizes[..., None] * basis).mT)
        regular = _with_penalty(R, basis, ~flat, sizes)

    # The inflation is at least 1/σ², so the singular values are seldom needed.
    suspect = flat.any(-1) & ~(regular.inflation * p * (RANK_CUTOFF * eps) ** 2 < 1)

    def reveal_rank() -> Inverse:
        reduced = _minimum_norm(R, None if prior is None else basis, flat, sizes, eps)
        deficient = suspect & (reduced.rank < p)
        return jax.tree.map(lambda a, b: jnp.where(deficient, a.T, b.T).T, reduced, regular)

    return lax.cond(suspect.any(), reveal_rank, lambda: regular)


def _with_penalty(R: Array, basis: Array, penalised: Array, sizes: Array) -> Inverse:
    """QR of the data's rows stacked with the prior's."""
    count, p, _ = R.shape
    stack = jnp.concatenate([R @ basis, jnp.eye(p) * penalised[:, None]], axis=1).astype(R.dtype)
    # Householder keeps small rows accurate beside huge ones only if the huge ones come first.
    order = jnp.argsort(-abs(stack).max(-1), axis=-1)
    Q, T = jnp.linalg.qr(jnp.take_along_axis(stack, order[..., None], axis=1))
    Q = jnp.take_along_axis(Q, jnp.argsort(order, axis=-1)[..., None], axis=1)
    F, Q = upper_inverse(T) * phases(T), Q * phases(T)
    logdet = 2 * jnp.log(abs(jnp.diagonal(T, axis1=1, axis2=2))).sum(-1)
    inflation = abs2(jnp.hypot(sizes, penalised)[..., None] * F).sum((1, 2))
    return Inverse(basis @ F, Q[:, :p], Q[:, p:], logdet, inflation, jnp.full(count, p))


def _minimum_norm(R: Array, basis: Array | None, flat: Array, sizes: Array, eps: float) -> Inverse:
    """Find the flat directions that the data leave open, and solve orthogonally to them."""
    count, p, _ = R.shape
    index = jnp.arange(p)
    scale = jnp.where(flat & (sizes > 0), sizes, 1)
    if basis is None:
        matrix = R / scale[:, None]
    else:
        # Directions with a prior get singular values of their own, distinct and above the rest.
        own = jnp.eye(p) * jnp.where(flat, 0, p + 1.0 + index)[:, None]
        matrix = jnp.concatenate([R @ basis * (flat / scale)[:, None], own], axis=1)
    U, values, Vh = jnp.linalg.svd(matrix.astype(R.dtype), full_matrices=False)
    proper = index < (~flat).sum(-1, keepdims=True)
    cutoff = RANK_CUTOFF * eps * jnp.where(proper, 1, values).max(-1, keepdims=True).clip(min=1)
    kept = values > cutoff
    directions = hermitian(Vh) / scale[..., None]

    # Rounding in the null vectors would be blown up by the scales, and mark every error infinite.
    null = jnp.where(kept[:, None], 0, hermitian(Vh))
    noise = jnp.minimum(cutoff / jnp.where(kept, values, jnp.inf).min(-1, keepdims=True), eps**0.5)
    null = jnp.where((length(null) > noise)[..., None], null, 0) / scale[..., None]

    if basis is None:
        factor = directions * jnp.where(kept, 1 / values, 0)[:, None]
        inverse = Inverse(factor, U, jnp.zeros_like(R), *[jnp.zeros(count, sizes.dtype)] * 3)
    else:
        null = basis @ null
        columns = jnp.where(kept[:, None], basis @ directions, 0)
        inverse = _with_penalty(R, columns, proper | ~kept, sizes)
    # Rows go largest first, so that the zero rows stay exactly zero.
    order = jnp.argsort(-abs(null).max(-1), axis=-1)
    null = jnp.linalg.qr(jnp.take_along_axis(null, order[..., None], axis=1)[..., ::-1])[0][
        ..., ::-1
    ]
    null = jnp.take_along_axis(null, jnp.argsort(order, axis=-1)[..., None], axis=1)
    null = jnp.where(kept[:, None], 0, null)
    factor = inverse.factor - null @ (hermitian(null) @ inverse.factor)
    return inverse._replace(
        factor=jnp.where(kept[:, None], factor, null),
        range=jnp.where(kept[:, None], inverse.range, 0),
        inflation=jnp.full(count, jnp.inf, sizes.dtype),
        rank=kept.sum(-1).astype(int),
    )
