"""Orthonormal bases for columns that may depend on each other. They have no derivatives."""

from typing import Any, NamedTuple

from jax import Array

from jaxest.core import linalg
from jaxest.core.arrays import abs2, branch, hermitian, identity_like, joined, loop, namespace
from jaxest.core.product import matmul
from jaxest.core.sums import length


class Normalised(NamedTuple):
    """A @ basis is orthonormal, except that it is zero in the directions that are `unseen`."""

    basis: Array
    root: Array  # an invertible triangle, whose inverse is basis + null
    unseen: Array  # a projector
    null: Array  # spans the null space of A, with exact zeros for the columns that play no part
    sizes: Array  # of A's columns


def normalise(A: Array, cutoff: float) -> Normalised:
    xp, norms = namespace(A), length(A.T)
    if not A.shape[-1]:
        return Normalised(A[:0], A[:0], A[:0], A[:0], norms)
    sizes = xp.where(norms > 0, norms, 1)
    R = linalg.qr(A / sizes)[1]
    inverse = linalg.upper_inverse(R)

    def at_any_rank() -> tuple[Array, Array, Array]:
        """Each direction that the columns lack gets a row of its own."""
        values, vectors = linalg.svd(R)
        lacking = xp.where(
            values[:, None] < cutoff * values.max().clip(min=1), hermitian(vectors), 0
        )
        root = linalg.qr(joined([R, lacking], -2))[1]
        inverse = linalg.upper_inverse(root)
        return root, inverse, lacking @ inverse

    is_clear = abs2(inverse).sum() * len(R) * cutoff**2 < 1
    root, inverse, lacking = branch(is_clear, lambda: (R, inverse, xp.zeros_like(R)), at_any_rank)
    unseen = hermitian(lacking) @ lacking
    null = inverse @ unseen
    plays = length(null)[:, None] > cutoff**0.5
    basis, null = (a / sizes[:, None] for a in (inverse - null, xp.where(plays, null, 0)))
    return Normalised(basis, root * sizes, unseen, null, norms)


class Independent(NamedTuple):
    """Of the columns that do not depend on earlier ones, which are those that lme4 keeps."""

    Q: Array  # orthonormal, with zeros for the other columns
    basis: Array  # A @ basis = Q
    logdet: Array  # of their Gram matrix
    rank: Array


def independent(A: Array, cutoff: float) -> Independent:
    """By Gram–Schmidt, for a batch."""
    xp, sizes, identity = (
        namespace(A),
        length(A.mT),
        identity_like(A[..., :1, :].mT * A[..., :1, :]),
    )
    index, nothing = xp.arange(A.shape[-1]), xp.zeros_like(sizes[..., 0])

    def step(j: Any, own: Independent) -> Independent:
        column, mix = (xp.take(a, j, axis=-1)[..., None] for a in (A, identity))
        for _ in range(2):  # the first round leaves ε of what it removed
            parts = matmul(hermitian(own.Q), column)
            column, mix = column - matmul(own.Q, parts), mix - matmul(own.basis, parts)
        size = length(column[..., 0])
        kept = size > cutoff * length(mix[..., 0] * sizes)
        size = xp.where(kept, size, 1)
        place = (kept / size)[..., None, None] * (index == j)
        return Independent(
            own.Q + column * place,
            own.basis + mix * place,
            own.logdet + 2 * xp.log(size),
            own.rank + kept,
        )

    start = Independent(xp.zeros_like(A), xp.zeros_like(identity), nothing, nothing)
    return loop(xp.zeros((), int), len(index), step, start)
