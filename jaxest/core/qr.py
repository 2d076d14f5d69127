"""Three ways to A = QR, all backward stable at any rank. Batch-first, with a square R."""

import jax.numpy as jnp
from jax import Array, lax

from jaxest.core.dense import hermitian
from jaxest.core.matmuls import square
from jaxest.core.route import Route
from jaxest.core.sums import abs2, row_sums

TALL = 1 << 16  # of n p²: from here, Cholesky passes repay their compilation
NARROW = 10  # up to this many columns, Gram–Schmidt beats a library call per matrix


def _blocks(A: Array, route: Route) -> Array | None:
    """Long matrices cut into short ones, so that rounding does not grow with their length."""
    _, n, p = A.shape
    block = max(route.qr_rows, 4 * p)
    if n <= 2 * block:
        return None
    return jnp.pad(A, ((0, 0), (0, -n % block), (0, 0))).reshape(-1, block, p)


def upper_triangle(A: Array, route: Route) -> Array:
    """R, by Householder reflections."""
    count, n, p = A.shape
    if (blocks := _blocks(A, route)) is not None:
        return upper_triangle(upper_triangle(blocks, route).reshape(count, -1, p), route)
    return jnp.pad(jnp.linalg.qr(A, mode="r"), ((0, 0), (0, max(0, p - n)), (0, 0)))


def _by_reflections(A: Array, route: Route) -> tuple[Array, Array]:
    count, n, p = A.shape
    if (blocks := _blocks(A, route)) is not None:
        inner, triangles = _by_reflections(blocks, route)
        outer, R = _by_reflections(triangles.reshape(count, -1, p), route)
        return (inner @ outer.reshape(-1, p, p)).reshape(count, -1, p)[:, :n], R
    Q, R = jnp.linalg.qr(A)
    missing = (0, p - R.shape[1])
    return jnp.pad(Q, ((0, 0), (0, 0), missing)), jnp.pad(R, ((0, 0), missing, (0, 0)))


def orthogonal_factors(A: Array, precision: jnp.dtype, route: Route) -> tuple[Array, Array]:
    """Q and R, with Q orthonormal to that precision. Tall matrices try CholeskyQR2 first."""
    _, n, p = A.shape
    if n * p * p < TALL or n < 2 * p:
        return _by_reflections(A, route)

    def orthogonalised(A: Array, gram: Array) -> tuple[Array, Array]:
        R = hermitian(lax.linalg.cholesky(gram, symmetrize_input=False))
        return lax.linalg.triangular_solve(R.mT, A.mT, left_side=True, lower=True).mT, R

    def again() -> tuple[Array, Array]:
        better, step = orthogonalised(Q, gram)
        return better, step @ R

    # Substitution keeps QR = A whatever R is, so only Q's orthogonality is left to check.
    Q, R = orthogonalised(A, square(A))
    gram = square(Q)
    loss = abs2(gram - jnp.eye(p)).sum((1, 2))
    rung = (~(loss < (16 * jnp.finfo(precision).eps) ** 2 * p)).any().astype(int)
    rung += (~(loss < 0.25)).any()
    return lax.switch(rung, [lambda: (Q, R), again, lambda: _by_reflections(A, route)])


def narrow_triangle(columns: list[Array], route: Route) -> Array:
    """R from columns (batch, n), by modified Gram–Schmidt. It is not finite unless they are."""
    n, info = columns[0].shape[1], jnp.finfo(columns[0].dtype)
    sizes = row_sums(lambda columns: [abs(c) / n for c in columns], columns, axis=1)
    sizes = [jnp.where(size == 0, 1, size) for size in sizes]
    columns = [c * (1 / size)[:, None] for c, size in zip(columns, sizes, strict=True)]

    def without(pivot: Array, rest: list[Array], shares: list[Array]) -> list[Array]:
        return [c - pivot * share[:, None] for c, share in zip(rest, shares, strict=True)]

    entries = []
    for k in range(len(sizes)):
        first, *others = row_sums(lambda cs: [jnp.conj(cs[0]) * c for c in cs], columns, axis=1)
        # What is left of a column can be too small to square, and then counts as zero.
        vanished = jnp.real(first) < info.tiny / info.eps**2
        inverse = jnp.where(vanished, 0, lax.rsqrt(jnp.real(first)))
        entries += [jnp.zeros_like(first)] * k
        entries += [s * inverse * size for s, size in zip([first, *others], sizes[k:], strict=True)]
        # Stored, since every later sum must see the same rounding of these columns.
        columns = route.apart(without, columns[0], columns[1:], [s * inverse**2 for s in others])
    return jnp.concatenate(entries).reshape(len(sizes), len(sizes), -1).transpose(2, 0, 1)
