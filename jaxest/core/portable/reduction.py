"""From rows to their triangle: CholeskyQR2 where that suffices, and otherwise Householder's QR."""

from typing import Any

import numpy as np
from jax import Array

from jaxest.core.algebra import negligible
from jaxest.core.arrays import (
    abs2,
    branch,
    conj,
    extreme_or_one,
    hermitian,
    identity_like,
    loop,
    namespace,
    pad_end,
    total,
)
from jaxest.core.portable import library
from jaxest.core.product import matmul, matvec
from jaxest.core.sums import BLOCK, FEW, length
from jaxest.core.types import Rows, used, weighted

QR_ROWS = 64  # of the blocks of a long matrix
PROJECTED_ROWS = 1 << 13  # a sum of so many errs by under √ε, which a second round removes


def block_height(n: int, columns: int, most: int = BLOCK) -> int:
    """Of equal blocks that cover n rows."""
    return -(-n // max(1, -(-n // max(most, 4 * columns))))


def cross(a: Array, b: Array, most: int = BLOCK) -> Array:
    """aᴴb, summed by blocks of rows so that its rounding does not grow with their number."""
    n, height = a.shape[-2], max(1, block_height(a.shape[-2], a.shape[-1], most))
    if n <= height or (n <= FEW * height and a.shape[-1] > BLOCK):  # a library's best shapes
        blocks = (slice(i, i + height) for i in range(0, max(n, 1), height))
        return total(matmul(hermitian(a[..., s, :]), b[..., s, :]) for s in blocks)
    rest = n % height
    terms = [matmul(hermitian(a[..., :rest, :]), b[..., :rest, :])] if rest else []
    a, b = (
        x[..., rest:, :].reshape(*x.shape[:-2], n // height, height, x.shape[-1]) for x in (a, b)
    )
    return total([*terms, namespace(a).moveaxis(matmul(hermitian(a), b), -3, -1).copy().sum(-1)])


def householder(A: Array, sizes: Array | None = None) -> tuple[Array, Array]:
    """Q and R, with the rows taken in the order of falling `sizes`, by default their peaks.

    Reflections keep small rows accurate beside huge ones, and zero rows exact, if those come last.
    """
    xp, sizes = namespace(A), abs(A).max(-1) if sizes is None else sizes
    order = xp.argsort(-sizes, axis=-1, stable=True)[..., None]
    # A GPU's batched QR squares the entries as they are, so extreme columns are scaled.
    scale = extreme_or_one(abs(A).max(-2, keepdims=True, initial=0))
    Q, R = _by_blocks(xp.take_along_axis(A / scale, order, axis=-2))
    return xp.take_along_axis(Q, xp.argsort(order, axis=-2), axis=-2), R * scale


def _by_blocks(A: Array) -> tuple[Array, Array]:
    """A long matrix goes by blocks, whose triangles are then stacked and factored in turn."""
    *batch, n, p = A.shape
    height = max(QR_ROWS, 4 * p)
    if n <= 2 * height:
        return library.qr(A)
    blocks = -(-n // height)
    inner, triangles = library.qr(pad_end(A, -2, -n % height).reshape(*batch, blocks, height, p))
    outer, R = _by_blocks(triangles.reshape(*batch, blocks * p, p))
    Q = inner @ outer.reshape(*batch, blocks, p, p)
    return Q.reshape(*batch, blocks * height, p)[..., :n, :], R


def orthogonal_factors(A: Array) -> tuple[Array, Array]:
    """Q and R, for a finite A of any rank and range."""
    (n, p), info = A.shape[-2:], np.finfo(A.dtype)
    if n < p:
        return householder(A)

    # Substitution keeps QR = A whatever R is, so only Q's orthogonality is left to check.
    first = library.cholesky(cross(A, A))
    rough = library.divide(A, first)
    gram = cross(rough, rough)

    def again() -> tuple[Array, Array]:
        second = library.cholesky(gram)
        return library.divide(rough, second), second @ first

    loss = abs2(gram - identity_like(gram)).sum((-2, -1))
    in_range = first.diagonal(axis1=-2, axis2=-1).real > (info.tiny / info.eps) ** 0.5
    return branch((loss < 0.25).all() & in_range.all(), again, lambda: householder(A))


def absorption(A: Array, T: Array) -> Array:
    """`core.algebra.absorb`, for the changes alone and by whole rows."""
    xp, size = namespace(A), A.shape[-1]
    index, zeros = xp.arange(size), xp.zeros(np.broadcast_shapes(A.shape, T.shape), A.dtype)

    def reflect(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (A, changes), row = state, xp.take(T, j, axis=-2)
        a, old = xp.take(A, j, axis=-1), xp.take(row, j, axis=-1).real[..., None]
        overlap, growth = (conj(a)[..., None] * A).sum(-2), abs2(a).sum(-1, keepdims=True)
        new = xp.sqrt(old * old + growth)
        scale = xp.where(new > negligible(new), 1 / (new * (old + new)), 0)
        rise = growth * (new * scale)
        change = xp.where(
            index > j, (overlap - rise * row) * ((old + new) * scale), (index == j) * rise
        )
        A = A - a[..., None] * ((overlap + (old + new) * row) * scale)[..., None, :]
        return A, xp.where(index[:, None] == j, change[..., None, :], changes)

    return loop(xp.zeros((), int), size, reflect, (A + zeros, zeros))[1]


def factors(rows: Rows, qr: Any = orthogonal_factors) -> tuple[Array, Array, Array]:
    """R, Qᴴy and the norm of the rest of y. A design that its responses share is factored once."""
    xp, dtype, w = namespace(*rows), rows.dtype, rows.weight()
    X, y = rows.design(), xp.asarray(rows.y, dtype)
    if w is not None:
        root = xp.sqrt(w)
        X, y = root[..., None] * used(w[..., None], X), root * used(w, y)

    # A design that fails gets a harmless stand-in, so that it costs its neighbours no time.
    valid = xp.isfinite(X).all((-2, -1), keepdims=True)
    valid_in_use = valid & (X != 0).any((-2, -1), keepdims=True)
    Q, R = qr(xp.where(valid_in_use, X, xp.eye(*X.shape[-2:], dtype=dtype)))
    Q, R = (
        xp.where(valid_in_use, Q, 0),
        xp.where(valid_in_use, R, xp.where(valid, 0, xp.nan).astype(dtype)),
    )
    c = cross(Q, y[..., None], PROJECTED_ROWS)[..., 0]
    # A library's long sums round more than QR may, so what they missed is projected once more.
    y = y - matvec(Q, c)
    missed = cross(Q, y[..., None], PROJECTED_ROWS)[..., 0]
    return R, c + missed, length(y - matvec(Q, missed)).astype(dtype)


def spread(rows: Rows) -> tuple[Array, Array]:
    """The weighted mean of y, and its norm about that mean."""
    xp, w, y = namespace(*rows), rows.weight(), rows.y.astype(rows.dtype)
    ones = xp.ones(y.shape[-1:], y.dtype) if rows.constant is None else rows.constant
    root = None if w is None else xp.sqrt(w)
    ones, y = weighted(root, used(w, ones)), weighted(root, used(w, y))
    size = length(ones)
    direction = ones / size[..., None]
    along = (conj(direction) * y).sum(-1)
    rest = length(y - along[..., None] * direction)
    return along / size, xp.where(rest < 16 * np.finfo(y.dtype).eps * abs(along), 0, rest)
