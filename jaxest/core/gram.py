"""The passes over the rows of a chunk: Gram matrices and residuals.

Rows come batch-first, as users hold them. Everything small is batch-last.
"""

import functools
import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest.core import small
from jaxest.core.matmuls import as_reals, blocked_square, complex_cross, long_times, times
from jaxest.core.route import Route
from jaxest.core.selection import Selection
from jaxest.core.sums import BLOCK, SHORT, abs2, row_sums, total, trailing
from jaxest.core.triangle import unique_triangle
from jaxest.core.types import Rows, used, weighted

FUSED = 20  # up to this many real columns, loops over short rows beat a batched matrix product
ONE_LOOP = 10  # up to this many columns, one loop forms every sum, and wins on long rows too
TILE = 5  # past that, each loop pairs two groups of columns, so that its sums stay in registers
WIDE = 128  # from this many, a single matrix product keeps every core busy


class Moments(NamedTuple):
    gram: Array  # (p, p, batch): XᴴWX
    moment: Array  # (p, batch): XᴴWy
    energy: Array  # yᴴWy
    census: Array  # the number of rows in use, or NaN if a weight is negative


def is_fused(X: Array) -> bool:
    (n, p), parts = X.shape[-2:], 2 if jnp.iscomplexobj(X) else 1
    return p * parts <= (FUSED if n <= SHORT else ONE_LOOP)


def moments(
    chunk: Selection,
    dtype: jnp.dtype,
    route: Route,
    centre: Array | None = None,
    basis: Array | None = None,
    triangular: bool = False,
) -> Moments:
    """The moments of the design X @ basis and the response y − X @ centre."""
    rows, p = chunk.rows(), chunk.whole.X.shape[-1]
    if not is_fused(rows.X) or (basis is not None and p > ONE_LOOP):
        return _by_matmul(chunk, dtype, route, centre, basis)

    def terms(pairs: list[tuple[int, int]], block: Rows) -> list[Array]:
        columns, y = _columns(block, dtype, centre)
        if basis is not None:
            mixed = [range(j + 1 if triangular else p) for j in range(p)]
            columns = [
                total(columns[i] * trailing(basis[i, j], y) for i in mixed[j]) for j in range(p)
            ]
        w = block.weight(dtype)
        columns = [used(w, column) for column in (*columns, y)]
        left = [jnp.conj(weighted(w, column)) for column in columns]
        products = [
            (_real_product if i == j else jnp.multiply)(left[i], columns[j]) for i, j in pairs
        ]
        return products + ([_census(w)] if w is not None and (p, p) in pairs else [])

    entry: dict[tuple[int, int], Array] = {}
    groups = np.array_split(range(p + 1), 1 if p <= ONE_LOOP else -(-(p + 1) // TILE))
    for first, second in itertools.combinations_with_replacement(groups, 2):
        pairs = [(i, j) for i in first.tolist() for j in second.tolist() if i <= j]
        sums = row_sums(functools.partial(terms, pairs), rows._replace(status=None), axis=1)
        entry |= dict(zip(pairs, sums, strict=False))

    def stacked(*columns: int) -> Array:
        entries = [
            entry[i, j] if i <= j else jnp.conj(entry[j, i]) for i in range(p) for j in columns
        ]
        return jnp.concatenate(jnp.broadcast_arrays(*entries)).reshape(p, len(columns), -1)

    census = sums[-1] if len(sums) > len(pairs) else _count(rows.y, None)
    return Moments(stacked(*range(p)).astype(dtype), stacked(p)[:, 0], entry[p, p], census)


def _columns(block: Rows, dtype: jnp.dtype, centre: Array | None) -> tuple[list[Array], Array]:
    columns = [block.X[..., j].astype(dtype) for j in range(block.X.shape[-1])]
    y = block.y.astype(dtype)
    if centre is not None:
        y -= total(column * trailing(centre[j], y) for j, column in enumerate(columns))
    return columns, y


def _real_product(a: Array, b: Array) -> Array:
    return a.real * b.real - a.imag * b.imag if jnp.iscomplexobj(a) else a * b


def _census(w: Array) -> Array:
    return jnp.where(w < 0, jnp.nan, (w != 0).astype(w.dtype))


def _count(y: Array, w: Array | None) -> Array:
    return jnp.full(1, y.shape[-1], y.real.dtype) if w is None else _census(w).sum(-1)


def _energy(y: Array, w: Array | None) -> Array:
    return weighted(w, abs2(used(w, y))).sum(-1)


def _centred(X: Array, y: Array, centre: Array | None) -> Array:
    if centre is None:
        return y
    if len(X) == 1 < centre.shape[1]:
        return y - times(centre.T, X[0].T)
    return y - times(X, centre.T[..., None])[..., 0]


def _stretch(X: Array, dtype: jnp.dtype, route: Route) -> int:
    """The rows of one problem that fill a chunk."""
    return max(2 * SHORT, route.chunk_bytes // (X.shape[-1] * dtype.itemsize))


def _by_matmul(
    chunk: Selection, dtype: jnp.dtype, route: Route, centre: Array | None, basis: Array | None
) -> Moments:
    (n, p), limit = chunk.whole.X.shape[-2:], _stretch(chunk.whole.X, dtype, route)
    # Long rows go in pieces, which keep the sums accurate and give each core its own.
    # A library sums a wider product in blocks of its own.
    longest = BLOCK if p <= FUSED else 4 * BLOCK
    pieces = 1 if p >= WIDE or n <= SHORT else -(-min(n, limit) // longest)

    def sums(rows: Rows) -> tuple[Array, Array, Array, Array]:
        X, w = rows.X.astype(dtype), rows.weight(dtype)
        y = _centred(X, rows.y.astype(dtype), centre)
        if basis is not None:
            X = times(X, jnp.moveaxis(basis, -1, 0))
        X, Y = as_reals(X), as_reals(y[..., None])
        if w is not None:
            root = None if rows.weights is None else jnp.sqrt(w)[..., None]
            X, Y = (weighted(root, used(w[..., None], a)) for a in (X, Y))
        gram = blocked_square(X, pieces)
        X, Y = (a.reshape(len(a), pieces, -1, a.shape[-1]) for a in (X, Y))
        moment = (Y.mT @ X).sum(1).mT
        return gram, moment, (Y * Y).sum((1, 2, 3)), _count(y, w)

    gram, moment, energy, census = chunk.summed(sums, limit, pieces)
    if dtype.kind == "c":
        gram, moment = complex_cross(gram), complex_cross(moment)
    return Moments(jnp.moveaxis(gram, 0, -1), moment[..., 0].T, energy, census)


class SharedDesign(NamedTuple):
    """One design X = QR, prepared so that each chunk's Gram matrices are one matrix product."""

    Q: Array  # (n, p), with zeros in place of the rows that spoil
    inverse: Array | None  # R⁻¹, as (p, p, 1), unless Q is X
    products: Array  # (p(p + 1)/2 + p + 1, n): of the pairs of columns of Q, then |X|², then 1
    spoil: Array  # (n,): 0, or inf for a row that needs QR, or NaN for one that is not finite


def share(X: Array, orthogonalise: bool) -> SharedDesign:
    """Orthogonal columns spare a design such as (1, year) a second pass in every problem."""
    n, p = X.shape
    # A weight of 0 cannot hide an infinite product. Rows that would make one spoil y instead.
    tame = (abs2(X) < jnp.finfo(X.dtype).max / n).all(-1)
    spoil = jnp.where(tame, 0, jnp.where(jnp.isfinite(X).all(-1), jnp.inf, jnp.nan))
    Q = X = jnp.where(tame[:, None], X, 0)
    inverse = None
    if orthogonalise:
        root, identity = unique_triangle(X), jnp.eye(p, dtype=X.dtype)
        root = jnp.where((abs(jnp.diag(root)) > 0).all(), root, identity)
        # Substitution perturbs each row by its own size, so any subset of the rows stays accurate.
        Q, inverse = jnp.split(
            lax.linalg.triangular_solve(root, jnp.concatenate([X, identity])), [n]
        )
        inverse = inverse[..., None]
    i, j = np.triu_indices(p)
    products = jnp.concatenate([jnp.conj(Q.T[i]) * Q.T[j], abs2(X.T), jnp.ones((1, n), X.dtype)])
    return SharedDesign(Q, inverse, products, spoil.astype(X.real.dtype))


def shared_moments(design: SharedDesign, rows: Rows, centre: Array | None) -> tuple[Moments, Array]:
    """The moments of Q and y − Q @ centre, and the weighted squared norms of X's columns."""
    p, dtype = design.Q.shape[1], design.Q.dtype
    w = rows.weight(dtype)
    y = _centred(design.Q[None], rows.y.astype(dtype), centre)
    if w is None:
        pairs = design.products.sum(1, keepdims=True)
    elif p <= small.UNROLLED and dtype.kind != "c" and w.shape[-1] <= SHORT:
        pairs = jnp.einsum("kn,bn->kb", design.products, w)  # straight into batch-last
    else:
        pairs = long_times(w, design.products.T).T

    slot = np.zeros((p, p), int)
    i, j = np.triu_indices(p)
    slot[i, j] = slot[j, i] = np.arange(len(i))
    gram = jnp.where(np.tri(p, k=-1, dtype=bool)[..., None], jnp.conj(pairs[slot]), pairs[slot])
    squares = jnp.real(pairs[-p - 1 : -1])

    def terms(block: tuple[Array, Array, Array, Array]) -> list[Array]:
        Q, spoil, y, w = block
        y = used(w, y + spoil)
        return [w * y * y, _census(w), *(w * y * Q[..., j] for j in range(p))]

    # In double precision, storing the terms for a product costs more than a scalar loop.
    if w is not None and p <= ONE_LOOP and dtype == jnp.float64:
        energy, census, *sums = row_sums(terms, (design.Q[None], design.spoil[None], y, w), axis=1)
        return Moments(gram, jnp.concatenate(sums).reshape(p, -1), energy, census), squares
    y += design.spoil
    moment = long_times(weighted(w, used(w, y)), jnp.conj(design.Q)).T
    census = jnp.real(pairs[-1]) if rows.weights is None else _count(y, w)
    return Moments(gram, moment, _energy(y, w), census), squares


def residual_squares(chunk: Selection, dtype: jnp.dtype, route: Route, coef: Array) -> Array:
    """Σ w|y − X @ coef|²."""

    def by_matmul(rows: Rows) -> Array:
        residual = _centred(rows.X.astype(dtype), rows.y.astype(dtype), coef)
        return _energy(residual, rows.weight(dtype))

    def terms(block: Rows) -> list[Array]:
        w = block.weight(dtype)
        return [weighted(w, abs2(used(w, _columns(block, dtype, coef)[1])))]

    if not is_fused(chunk.whole.X):
        return chunk.summed(by_matmul, _stretch(chunk.whole.X, dtype, route))
    return row_sums(terms, chunk.rows()._replace(status=None), axis=1)[0]
