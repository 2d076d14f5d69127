"""The passes over the rows of a chunk: Gram matrices and residuals.

Rows come batch-first, as users hold them. Everything small is batch-last.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest.kernels import small
from jaxest.kernels.sums import abs2, row_sums
from jaxest.kernels.types import Rows, used, weighted

FUSED = 10  # up to this many columns, one loop over the rows beats a batched matrix product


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
    if rows.X.shape[-1] > FUSED:
        return _by_matmul(rows, dtype, centre, basis)
    p = rows.X.shape[-1]
    pairs = [(i, j) for i in range(p) for j in range(i, p + 1)]

    def terms(block: Rows) -> list[Array]:
        columns, y = _columns(block, dtype, centre)
        if basis is not None:
            columns = [
                small.total(
                    columns[i] * basis[i, j, :, None, None]
                    for i in range(j + 1 if triangular else p)
                )
                for j in range(p)
            ]
        w = block.weight(dtype)
        columns = [used(w, column) for column in (*columns, y)]
        left = [jnp.conj(weighted(w, column)) for column in columns]
        squares = [_real_product(a, b) for a, b in zip(left, columns, strict=True)]
        products = [squares[i] if i == j else left[i] * columns[j] for i, j in pairs]
        return [*products, squares[p], *_census(w)]

    sums = row_sums(terms, rows._replace(status=None), axis=1)
    entry = dict(zip(pairs, sums, strict=False))
    # The factorisation reads only the upper triangle, but a prior's basis mixes in the lower one.
    system = jnp.concatenate(
        [entry[i, j] if i <= j else jnp.conj(entry[j, i]) for i in range(p) for j in range(p + 1)]
    )
    return _with_counts(system.reshape(p, p + 1, -1), sums[len(pairs) :], rows)


def _columns(block: Rows, dtype: jnp.dtype, centre: Array | None) -> tuple[list[Array], Array]:
    X, y = block.X.astype(dtype), block.y.astype(dtype)
    columns = [X[..., j] for j in range(X.shape[-1])]
    if centre is not None:
        y -= small.total(column * centre[j, :, None, None] for j, column in enumerate(columns))
    return columns, y


def _real_product(a: Array, b: Array) -> Array:
    return a.real * b.real - a.imag * b.imag if jnp.iscomplexobj(a) else a * b


def _census(w: Array | None) -> list[Array]:
    return [] if w is None else [(w != 0).astype(w.dtype), (w < 0).astype(w.dtype)]


def _with_counts(system: Array, sums: list[Array], rows: Rows) -> Moments:
    energy, *census = sums
    nobs, negative = census or (jnp.full(1, rows.y.shape[-1]), jnp.zeros(1))
    return Moments(system, energy, nobs, negative > 0)


def _energy_and_census(y: Array, w: Array | None) -> list[Array]:
    def terms(block: tuple[Array, Array | None]) -> list[Array]:
        y, w = block
        return [weighted(w, abs2(used(w, y))), *_census(w)]

    return row_sums(terms, (y, w), axis=1)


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
    gram, moment = jnp.einsum("bni,bnj->ijb", left, X), jnp.einsum("bni,bn->ib", left, used(w, y))
    gram = jnp.broadcast_to(gram, gram.shape[:2] + moment.shape[-1:])
    system = jnp.concatenate([gram, moment[:, None]], axis=1)
    return _with_counts(system, _energy_and_census(y, w), rows)


class SharedDesign(NamedTuple):
    """One design X = QR, prepared so that each chunk's Gram matrices are one matrix product."""

    Q: Array  # (n, p), with zeros in place of rows that are not finite
    root: Array  # R, as (p, p, 1)
    inverse: Array  # R⁻¹, likewise
    products: Array  # (p(p + 1)/2 + p, n): of the pairs of columns of Q, then |X|²
    finite: Array  # (n,)


def share(X: Array, orthogonalise: bool) -> SharedDesign:
    """Orthogonal columns spare a design such as (1, year) a second pass in every problem."""
    n, p = X.shape
    finite = jnp.isfinite(X).all(-1)
    Q = X = jnp.where(finite[:, None], X, 0)
    root = inverse = jnp.eye(p, dtype=X.dtype)
    if orthogonalise and n >= p:
        R = jnp.linalg.qr(X, mode="r")
        root = jnp.where((abs(jnp.diag(R)) > 0).all(), R, root)
        # Substitution perturbs each row by its own size, so any subset of the rows stays accurate.
        Q, inverse = jnp.split(
            lax.linalg.triangular_solve(root, jnp.concatenate([X, inverse])), [n]
        )
    i, j = np.triu_indices(p)
    products = jnp.concatenate([jnp.conj(Q.T[i]) * Q.T[j], abs2(X.T).astype(X.dtype)])
    return SharedDesign(Q, root[..., None], inverse[..., None], products, finite)


def shared_moments(design: SharedDesign, rows: Rows, centre: Array | None) -> tuple[Moments, Array]:
    """The moments of Q and y − Q @ centre, and the weighted squared norms of X's columns."""
    p, dtype = design.Q.shape[1], design.Q.dtype
    w = rows.weight(dtype)
    y = jnp.where(design.finite, _centred(design.Q[None], rows.y.astype(dtype), centre), jnp.nan)
    if w is None:
        pairs = design.products.sum(1, keepdims=True)
    else:
        pairs = jnp.einsum("kn,bn->kb", design.products, w.astype(dtype))
    moment = jnp.einsum("ni,bn->ib", jnp.conj(design.Q), weighted(w, used(w, y)))
    pairs = jnp.broadcast_to(pairs, (len(pairs), moment.shape[1]))

    slot = np.zeros((p, p + 1), int)
    i, j = np.triu_indices(p)
    slot[i, j] = slot[j, i] = np.arange(len(i))
    slot[:, p] = len(pairs) + np.arange(p)
    system = jnp.concatenate([pairs, moment])[slot]
    system = jnp.where(np.tri(p, p + 1, -1, bool)[..., None], jnp.conj(system), system)
    return _with_counts(system, _energy_and_census(y, w), rows), jnp.real(pairs[-p:])


def residual_squares(rows: Rows, dtype: jnp.dtype, coef: Array) -> Array:
    """Σ w|y − X @ coef|²."""
    if rows.X.shape[-1] > FUSED:
        residual = _centred(rows.X.astype(dtype), rows.y.astype(dtype), coef)
        return _energy_and_census(residual, rows.weight(dtype))[0]

    def terms(block: Rows) -> list[Array]:
        w = block.weight(dtype)
        # A second sum keeps XLA from handing the reduction to a library, which stores its input.
        return [
            weighted(w, abs2(used(w, _columns(block, dtype, coef)[1]))),
            jnp.real(block.y).astype(coef.real.dtype),
        ]

    return row_sums(terms, rows._replace(status=None), axis=1)[0]
