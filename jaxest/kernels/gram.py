"""The passes over the rows of a chunk: Gram matrices and residuals.

Rows come batch-first, as users hold them. Everything small is batch-last.
"""

import functools
import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest.kernels.sums import abs2, row_sums, total, trailing
from jaxest.kernels.types import Rows, used, weighted

FUSED = 20  # up to this many columns, loops over the rows beat a batched matrix product
ONE_LOOP = 9  # up to this many, one loop forms every sum
TILE = 5  # past that, each loop pairs two groups of columns, so that its sums stay in registers


class Moments(NamedTuple):
    system: Array  # (p, p + 1, batch): XᴴW[X y]
    energy: Array  # yᴴWy
    nobs: Array
    negative: Array  # whether any weight is


def moments(
    rows: Rows,
    dtype: jnp.dtype,
    centre: Array | None = None,
    basis: Array | None = None,
    triangular: bool = False,
) -> Moments:
    """The moments of the design X @ basis and the response y − X @ centre."""
    p = rows.X.shape[-1]
    if p > (FUSED if basis is None else ONE_LOOP):
        return _by_matmul(rows, dtype, centre, basis)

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
        return products + (_census(w) if (p, p) in pairs else [])

    entry: dict[tuple[int, int], Array] = {}
    groups = np.array_split(range(p + 1), 1 if p <= ONE_LOOP else -(-(p + 1) // TILE))
    for first, second in itertools.combinations_with_replacement(groups, 2):
        pairs = [(i, j) for i in first.tolist() for j in second.tolist() if i <= j]
        sums = row_sums(functools.partial(terms, pairs), rows._replace(status=None), axis=1)
        entry |= dict(zip(pairs, sums, strict=False))
    entries = [
        entry[i, j] if i <= j else jnp.conj(entry[j, i]) for i in range(p) for j in range(p + 1)
    ]
    system = jnp.concatenate(jnp.broadcast_arrays(*entries)).reshape(p, p + 1, -1)
    return _with_counts(system, sums[len(pairs) - 1 :], rows)


def _columns(block: Rows, dtype: jnp.dtype, centre: Array | None) -> tuple[list[Array], Array]:
    columns = [block.X[..., j].astype(dtype) for j in range(block.X.shape[-1])]
    y = block.y.astype(dtype)
    if centre is not None:
        y -= total(column * trailing(centre[j], y) for j, column in enumerate(columns))
    return columns, y


def _real_product(a: Array, b: Array) -> Array:
    return a.real * b.real - a.imag * b.imag if jnp.iscomplexobj(a) else a * b


def _census(w: Array | None) -> list[Array]:
    """The terms of the number of rows in use, which is NaN if a weight is negative."""
    return [] if w is None else [jnp.where(w < 0, jnp.nan, (w != 0).astype(w.dtype))]


def _with_counts(system: Array, sums: list[Array], rows: Rows) -> Moments:
    energy, nobs, *_ = *sums, jnp.full(1, rows.y.shape[-1], sums[0].dtype)
    return Moments(system, energy, jnp.nan_to_num(nobs), jnp.isnan(nobs))


def _energy_and_census(y: Array, w: Array | None) -> list[Array]:
    return [term.sum(-1) for term in (weighted(w, abs2(used(w, y))), *_census(w))]


def _centred(X: Array, y: Array, centre: Array | None) -> Array:
    if centre is None:
        return y
    return y - (centre.T @ X[0].T if len(X) == 1 else (X * centre.T[:, None]).sum(-1))


def _by_matmul(rows: Rows, dtype: jnp.dtype, centre: Array | None, basis: Array | None) -> Moments:
    X, w = rows.X.astype(dtype), rows.weight(dtype)
    y = _centred(X, rows.y.astype(dtype), centre)
    if basis is not None:
        X = jnp.einsum("bni,ijb->bnj", X, basis)
    column_w = None if w is None else w[..., None]
    X = used(column_w, X)
    left = jnp.conj(weighted(column_w, X))
    gram, moment = left.mT @ X, used(w, y)[:, None] @ left
    gram = jnp.broadcast_to(gram, moment.shape[:1] + gram.shape[1:])
    system = jnp.moveaxis(jnp.concatenate([gram, moment.mT], axis=2), 0, -1)
    return _with_counts(system, _energy_and_census(y, w), rows)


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
        root, identity = jnp.linalg.qr(X, mode="r"), jnp.eye(p, dtype=X.dtype)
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
    y = _centred(design.Q[None], rows.y.astype(dtype), centre) + design.spoil
    if w is None:
        pairs = design.products.sum(1, keepdims=True)
    else:
        pairs = jnp.einsum("kn,bn->kb", design.products, w.astype(dtype))
    moment = jnp.einsum("ni,bn->ib", jnp.conj(design.Q), weighted(w, used(w, y)))
    pairs = jnp.broadcast_to(pairs, (len(pairs), moment.shape[1]))

    slot = np.zeros((p, p), int)
    i, j = np.triu_indices(p)
    slot[i, j] = slot[j, i] = np.arange(len(i))
    gram = jnp.where(np.tri(p, k=-1, dtype=bool)[..., None], jnp.conj(pairs[slot]), pairs[slot])
    system = jnp.concatenate([gram, moment[:, None]], axis=1)
    sums = _energy_and_census(y, w)
    if rows.weights is None:
        sums[1:] = [jnp.real(pairs[-1])]
    return _with_counts(system, sums, rows), jnp.real(pairs[-p - 1 : -1])


def residual_squares(rows: Rows, dtype: jnp.dtype, coef: Array) -> Array:
    """Σ w|y − X @ coef|²."""
    if rows.X.shape[-1] > FUSED:
        residual = _centred(rows.X.astype(dtype), rows.y.astype(dtype), coef)
        return _energy_and_census(residual, rows.weight(dtype))[0]

    def terms(block: Rows) -> list[Array]:
        w = block.weight(dtype)
        return [weighted(w, abs2(used(w, _columns(block, dtype, coef)[1])))]

    return row_sums(terms, rows._replace(status=None), axis=1)[0]
