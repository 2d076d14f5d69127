"""The triangle from Gram matrices, which take few passes over the rows and never form Q.

The result is that of `reduction.factors`, which takes over unless the Gram matrices of all problems
hold, and the caller finds the rows `suitable`.
"""

from typing import Any

import numpy as np
from jax import Array

from jaxest.core.arrays import (
    abs2,
    as_diagonal,
    branch,
    conj,
    finite,
    identity_like,
    is_complex,
    joined,
    namespace,
    pad_end,
    real_diagonal,
)
from jaxest.core.portable import library
from jaxest.core.portable.reduction import block_height, cross, factors
from jaxest.core.product import matmul, matvec
from jaxest.core.types import Rows, shares_designs, used, weighted

Factors = tuple[Array, Array, Array]
# Rounding can make the Gram matrix of dependent columns indefinite. Raising its diagonal by so many
# ε prevents that. In double precision, it moves each column by about single precision's ε.
RAISED = 64


def from_double_sums(rows: Rows, suitable: Any) -> Factors:
    """For single-precision rows, squaring in double loses less than rounding the rows has."""
    xp, (XX, Xy, yy) = namespace(*rows), _sums(rows)
    R, present, valid = _raised_cholesky(XX)
    held = (real_diagonal(R) > 0).all() & suitable
    c = _divided(conj(Xy), R)
    rest = xp.sqrt(xp.maximum(yy - abs2(c).sum(-1), 0))
    R = xp.where(valid[..., None], R * present[..., None], xp.nan)
    result = R.astype(rows.dtype), conj(c).astype(rows.dtype), rest.astype(rows.dtype)
    return branch(held, lambda: result, lambda: factors(rows))


def in_two_rounds(rows: Rows, suitable: Any) -> Factors:
    """Shifted CholeskyQR2 of [X y]: the second round restores what the first lost or raised."""
    xp, info, A = namespace(*rows), np.finfo(rows.dtype), _columns(rows, rows.dtype)
    gram = _gram(A, rows.dtype)
    first, present, valid = _raised_cholesky(gram)
    # For a dependent column, this leaves a pivot of ε/4 of its length, as reflections would.
    floor = xp.eye(first.shape[-1], dtype=info.dtype) * float(info.eps / (16 * RAISED))
    second = library.cholesky(_gram(library.divide(A, _on_parts(first)), rows.dtype) + floor)
    T = xp.where(valid[..., None], matmul(second, first) * present[..., None, :], xp.nan)

    result, squares = (T[..., :-1, :-1], T[..., :-1, -1], T[..., -1, -1]), real_diagonal(gram)
    held = ((real_diagonal(second) > 0) | ~valid).all() & suitable
    ordinary = (squares > info.tiny / info.eps**2) & (squares < info.max * info.eps)

    def after_a_look() -> Factors:
        """Squares do not tell zeros and faults from values whose squares leave the range."""
        peaks = abs(_columns(rows, rows.dtype)).max(-2).reshape(*squares.shape, -1).max(-1)
        in_range = (ordinary | (peaks == 0)).all(-1) | ~xp.isfinite(peaks).all(-1)
        return branch(held & in_range.all(), lambda: result, lambda: factors(rows))

    return branch(held & ordinary.all(), lambda: result, after_a_look)


def _raised_cholesky(gram: Array) -> tuple[Array, Array, Array]:
    """Its R, with the identity in place of columns that are not present or not all valid."""
    xp, squares = namespace(gram), real_diagonal(gram)
    valid = xp.isfinite(squares).all(-1, keepdims=True)
    present = valid & (squares > 0)
    raised = gram + as_diagonal(xp.where(present, RAISED * np.finfo(gram.dtype).eps * squares, 1))
    return library.cholesky(xp.where(valid[..., None], raised, identity_like(gram))), present, valid


def _columns(rows: Rows, dtype: np.dtype) -> Array:
    """√w [X y] in whole blocks of rows, and in real parts, which spare a conjugated copy."""
    xp, w = namespace(*rows), rows.weight()
    A = joined([rows.design().astype(dtype, copy=False), rows.y.astype(dtype)[..., None]], -1)
    if w is not None:
        A = xp.sqrt(w.astype(A.real.dtype))[..., None] * used(w[..., None], A)
    if is_complex(A) and xp is np:
        A = np.ascontiguousarray(A).view(A.real.dtype)  # type: ignore[assignment]
    elif is_complex(A):
        A = xp.stack([A.real, A.imag], -1).reshape(*A.shape[:-1], 2 * A.shape[-1])
    return pad_end(A, -2, -A.shape[-2] % block_height(*A.shape[-2:]))


def _gram(parts: Array, dtype: np.dtype) -> Array:
    G = cross(parts, parts)
    if dtype.kind != "c":
        return G
    return G[..., ::2, ::2] + G[..., 1::2, 1::2] + 1j * (G[..., ::2, 1::2] - G[..., 1::2, ::2])


def _on_parts(R: Array) -> Array:
    """The real triangle that acts on rows of real and imaginary parts as R does on complex ones."""
    if not is_complex(R):
        return R
    xp, size = namespace(R), 2 * R.shape[-1]
    pairs = xp.stack([R.real, R.imag], -1), xp.stack([-R.imag, R.real], -1)
    return xp.stack(pairs, -3).reshape(*R.shape[:-2], size, size)


def _sums(rows: Rows) -> tuple[Array, Array, Array]:
    """XᴴWX, XᴴWy and yᴴWy, in double precision."""
    xp, w, wide = namespace(*rows), rows.weight(), np.promote_types(rows.dtype, np.float64)
    X, p = rows.design().astype(wide), rows.X.shape[-1] + rows.reading.with_ones
    few_weights = w is None or w.size * p <= X.size
    if few_weights and not shares_designs(rows):
        G = _gram(_columns(rows, wide), wide)
        return G[..., :-1, :-1], G[..., :-1, -1], G[..., -1, -1].real
    y = used(w, rows.y.astype(wide))
    if w is None or few_weights:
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
