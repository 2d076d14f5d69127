"""From a triangle and a prior to the solution: `core.algebra` and `core.rank` by whole matrices."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxest.core.arrays import (
    abs2,
    as_diagonal,
    branch,
    finite,
    hermitian,
    identity_like,
    joined,
    loop,
    namespace,
    or_nan,
    pad_end,
    real_diagonal,
    trailing,
)
from jaxest.core.portable import library
from jaxest.core.portable.reduction import householder
from jaxest.core.product import matmul, matvec
from jaxest.core.rank import CUTOFF, is_clearly_full
from jaxest.core.sums import length
from jaxest.core.types import Prior, Triangle
from jaxest.status import Status, flag, has_estimate


class Inverse(NamedTuple):
    """With t = rangeᴴc for the projected response c, the estimate is factor[:, :rank] @ t."""

    factor: Array  # (..., p, p), as in `Solution`
    range: Array  # (..., p, p)
    rest: Array  # (..., p, p): restᴴc has the norm of the misfit, and rest restᴴc is c's residual
    logdet: Array
    inflation: Array
    rank: Array


def solve(triangle: Triangle, prior: Prior | None, designs: tuple[int, ...]) -> dict[str, Array]:
    """The members of a `Solution`, but for the spread and its centre."""
    xp, p = namespace(*triangle), triangle.R.shape[-1]
    R = xp.broadcast_to(triangle.R[..., :p, :], (*designs, p, p))
    sizes, empty = length(R.mT), triangle.nobs == 0
    design_status = xp.maximum(
        xp.maximum(triangle.row_status, flag(~xp.isfinite(sizes).all(-1), Status.NONFINITE)),
        flag(empty if prior is None else empty & prior.flat.any(-1), Status.NO_DATA),
    )
    live = has_estimate(design_status)
    R, sizes = xp.where(live[..., None, None], R, identity_like(R)), finite(sizes)
    inverse = _invert(R, prior)

    c, mean = triangle.projection[..., :p], None if prior is None else prior.mean
    c = c if mean is None else c - matvec(R, mean)
    coef = shift = matvec(inverse.factor, matvec(hermitian(inverse.range), c))
    if mean is not None:
        coef = mean + shift
    beyond, misfit = triangle.projection[..., p].real, matvec(hermitian(inverse.rest), c)
    residual = xp.hypot(beyond, length(matvec(inverse.rest, misfit)))
    size = residual + (sizes * abs(coef)).sum(-1)
    status = xp.maximum(design_status, flag(inverse.rank < p, Status.RANK_DEFICIENT))
    status = xp.maximum(status, flag(live & ~xp.isfinite(size), Status.NONFINITE))

    own = {"coef": coef, "shift": shift, "residual_norm": residual, "rss": residual**2}
    own["misfit"] = beyond**2 + abs2(misfit).sum(-1)
    own["rounding"] = size * np.finfo(R.dtype).eps
    shared = {"factor": inverse.factor, "logdet": inverse.logdet}
    shared["cond"] = xp.sqrt(xp.maximum(inverse.inflation - (p - 1), 1))
    return {
        **{name: or_nan(value, has_estimate(status)) for name, value in own.items()},
        **{name: or_nan(value, live) for name, value in shared.items()},
        "status": status,
        "rank": xp.where(live, inverse.rank, 0),
        "nobs": triangle.nobs,
        "log_weights": triangle.log_weights,
    }


def _inverse(R: Array) -> Array:
    """Through a unit diagonal: one column's size over another's can leave the range."""
    pivots = real_diagonal(R)
    return library.divide(as_diagonal(1 / pivots).astype(R.dtype), R / pivots[..., None, :])


def _invert(R: Array, prior: Prior | None) -> Inverse:
    xp, p, sizes = namespace(R), R.shape[-1], length(R.mT)
    if prior is None:
        basis, flat = None, xp.ones(sizes.shape, bool)
        F = _inverse(R)
        inflation = abs2(sizes[..., None] * F).sum((-2, -1))
        logdet, rank = xp.zeros_like(inflation), xp.full(inflation.shape, p, np.int32)
        regular = Inverse(F, identity_like(R), xp.zeros_like(R), logdet, inflation, rank)
    else:
        basis = as_diagonal(prior.root) if prior.is_diagonal else prior.root
        basis = xp.broadcast_to(basis.astype(R.dtype), R.shape)
        flat, sizes = (
            xp.broadcast_to(prior.flat, sizes.shape),
            length((sizes[..., None] * basis).mT),
        )
        regular = _with_prior(R, basis, ~flat, sizes)
    doubtful = flat.any(-1) & ~is_clearly_full(regular.inflation, p, float(np.finfo(R.dtype).eps))

    def reveal_rank() -> Any:
        reduced = _minimum_norm(R, basis, flat, sizes)
        deficient = doubtful & (reduced.rank < p)
        return jax.tree.map(lambda a, b: xp.where(trailing(deficient, a), a, b), reduced, regular)

    return branch(doubtful.any(), reveal_rank, lambda: regular)


def _with_prior(R: Array, basis: Array, proper: Array, sizes: Array) -> Inverse:
    """QR of the data's rows stacked on a unit row for each proper coordinate."""
    xp, p, proper = namespace(R), R.shape[-1], proper.astype(sizes.dtype)
    stack = joined([matmul(R, basis), as_diagonal(proper).astype(R.dtype)], -2)
    Q, T = householder(pad_end(stack, -1, p), abs(stack).max(-1))  # zero columns make Q square
    T = T[..., :p, :p]
    F = _inverse(T)
    logdet = 2 * xp.log(real_diagonal(T)).sum(-1)
    inflation = abs2(xp.hypot(sizes, proper)[..., None] * F).sum((-2, -1))
    rank = xp.full(logdet.shape, p, np.int32)
    return Inverse(matmul(basis, F), Q[..., :p, :p], Q[..., :p, p:], logdet, inflation, rank)


def _project_out(N: Array, M: Array) -> Array:
    for _ in range(2):  # the first round leaves ε of what it removed, which can be most of all
        M = M - matmul(N, matmul(hermitian(N), M))
    return M


def _minimum_norm(R: Array, basis: Array | None, flat: Array, sizes: Array) -> Inverse:
    """Find the flat directions that the data leave open, and solve orthogonally to them."""
    xp, p, eps = namespace(R), R.shape[-1], np.finfo(R.dtype).eps
    index, scale = xp.arange(p, dtype=sizes.dtype), xp.where(flat & (sizes > 0), sizes, 1)
    if basis is None:
        matrix = R / scale[..., None, :]
    else:
        # Directions with a prior get singular values of their own, distinct and above the rest.
        own = as_diagonal(xp.where(flat, 0, p + 1 + index)).astype(R.dtype)
        matrix = joined([matmul(R, basis) * (flat / scale)[..., None, :], own], -2)
    U, values, V = library.svd(matrix)
    proper = index < (~flat).sum(-1, keepdims=True)
    cutoff = CUTOFF * eps * xp.where(proper, 1, values).max(-1, keepdims=True).clip(min=1)
    kept, directions = values > cutoff, V / scale[..., None]
    columns = kept[..., None, :]

    def separate(j: Array, null: Array) -> Array:
        """A step of Gauss–Jordan elimination, for the reasons in `core.rank.separate`."""
        vector = xp.take(null, j, axis=-1)[..., None]
        row = xp.take_along_axis(null, abs(vector).argmax(-2, keepdims=True), axis=-2)
        pivot = xp.take(row, j, axis=-1)[..., None]
        return null - vector * xp.where((index != j) & (pivot != 0), row / pivot, 0)

    rank = kept.sum(-1, dtype=np.int32)
    null = loop(rank.min(), p, separate, xp.where(columns, 0, V))
    noise = xp.minimum(cutoff / xp.where(kept, values, xp.inf).min(-1, keepdims=True), eps**0.5)
    null = xp.where(abs(null) > (noise * length(null.mT))[..., None, :], null, 0) / scale[..., None]

    if basis is None:
        factor, unused = directions * xp.where(kept, 1 / values, 0)[..., None, :], cutoff[..., 0]
        U = xp.where(columns, U, 0)
        rest = _project_out(U, identity_like(U))
        inverse = Inverse(factor, U, rest, xp.zeros_like(unused), unused, unused)
    else:
        null = matmul(basis, null)
        inverse = _with_prior(
            R, xp.where(columns, matmul(basis, directions), 0), proper | ~kept, sizes
        )

    def orthonormalise(j: Array, null: Array) -> Array:
        """Gram–Schmidt keeps a vector's zeros, which reflections would fill with rounding."""
        vector = _project_out(xp.where(index < j, null, 0), xp.take(null, j, axis=-1)[..., None])
        size = length(vector.mT)[..., None]
        return xp.where(index == j, xp.where(size > 0, vector / size, 0), null)

    null = loop(rank.min(), p, orthonormalise, null)
    factor = _project_out(null, inverse.factor)
    return inverse._replace(
        factor=xp.where(columns, factor, null),
        range=xp.where(columns, inverse.range, 0),
        inflation=xp.full_like(inverse.inflation, xp.inf),
        rank=rank,
    )
