"""The triangle of single-precision rows from their Gram matrix, summed in double precision.

Squaring then loses less than rounding the rows has, at any condition number, so no second
factorisation is needed.
"""

import numpy as np
from jax import Array

from jaxest.core.arrays import (
    abs2,
    as_diagonal,
    conj,
    finite,
    identity_like,
    namespace,
    real_diagonal,
)
from jaxest.core.portable import library
from jaxest.core.portable.reduction import cross
from jaxest.core.product import matvec
from jaxest.core.types import Rows, used, weighted

# Rounding can make the Gram matrix of dependent columns indefinite. Raising its diagonal by this
# share prevents that, and moves each column by about single precision's ε.
ROUNDING = 2.0**-46


def factors(rows: Rows) -> tuple[Array, Array, Array, Array]:
    """R, Qᴴy, the norm of the rest of y, and whether the factorisation held for all problems."""
    xp, wide = namespace(*rows), np.promote_types(rows.dtype, np.float64)
    XX, Xy, yy = _sums(rows.design().astype(wide), rows.y.astype(wide), rows.weight())
    squares = real_diagonal(XX)
    valid = xp.isfinite(squares).all(-1, keepdims=True)
    present = valid & (squares > 0)
    raised = XX + as_diagonal(xp.where(present, ROUNDING * squares, 1))
    R = library.cholesky(xp.where(valid[..., None], raised, xp.eye(XX.shape[-1])))
    held = (real_diagonal(R) > 0).all()
    c = _divided(conj(Xy), R)
    rest = xp.sqrt(xp.maximum(yy - abs2(c).sum(-1), 0))
    R = xp.where(valid[..., None], R * present[..., None], xp.nan)
    return R.astype(rows.dtype), conj(c).astype(rows.dtype), rest.astype(rows.dtype), held


def _sums(X: Array, y: Array, w: Array | None) -> tuple[Array, Array, Array]:
    """XᴴWX, XᴴWy and yᴴWy."""
    xp, p = namespace(X, y), X.shape[-1]
    y = used(w, y)
    if w is None or w.size * p <= X.size:
        root = None if w is None else xp.sqrt(w.astype(X.real.dtype))
        column = None if root is None else root[..., None]
        X, y = weighted(column, used(column, X)), weighted(root, y)
        return cross(X, X), cross(X, y[..., None])[..., 0], abs2(y).sum(-1)

    # A shared design is not copied: one product sums its pairs of columns under everyone's weights.
    faulty = ((w != 0) & ~xp.isfinite(X).all(-1)).any(-1)
    X, w = finite(X), w.astype(X.real.dtype)
    pairs = (X[..., None] * conj(X)[..., None, :]).reshape(*X.shape[:-1], p * p)
    XX = cross(pairs, w[..., None].astype(X.dtype))
    XX = xp.where(faulty[..., None, None], xp.nan, XX.reshape(*XX.shape[:-2], p, p))
    return XX, cross(X, (w * y)[..., None])[..., 0], (w * abs2(y)).sum(-1)


def _divided(row: Array, R: Array) -> Array:
    """row R⁻¹. An R that many rows share is not copied."""
    if R.size // R.shape[-1] >= row.size:
        return library.divide(row[..., None, :], R)[..., 0, :]
    return matvec(library.divide(identity_like(R), R).mT, row)
