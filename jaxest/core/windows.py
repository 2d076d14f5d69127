"""The triangles of sliding windows, at a cost per window that does not depend on its length.

Rows are cut into blocks of one window's length, so that each window is the end of one block and the
start of the next. Triangles only ever absorb rows, so a row that has left leaves no trace.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxest.core.arrays import abs2
from jaxest.core.sums import column_sum

RUN = 32  # items that one scan absorbs in sequence


def window_rows(A: Array, starts: Array, window: int) -> Array:
    """(n, 2m, m): for each row of A (n, m), rows with the Gram matrix of the window it ends.

    No window reaches back past a row that `starts` marks.
    """
    (n, m), blocks = A.shape, -(-len(A) // window)
    padding = (0, blocks * window - n)
    A = jnp.pad(A, (padding, (0, 0))).reshape(blocks, window, 1, m).transpose(1, 2, 3, 0)
    starts = jnp.pad(starts, padding).reshape(blocks, window).T
    # Both directions run as one batch. Backwards, nothing before a block's last start is needed.
    beyond = jnp.cumsum(starts[::-1], axis=0) - starts[::-1] > 0
    both = jnp.concatenate([A, jnp.where(beyond[:, None, None], 0, A[::-1])], axis=-1)
    prefixes = _prefixes(both, jnp.concatenate([starts, jnp.zeros_like(starts)], axis=-1))
    head, tail = prefixes[..., :blocks], prefixes[::-1, ..., blocks:]
    tail = jnp.pad(tail[1:, ..., :-1], ((0, 1), (0, 0), (0, 0), (1, 0)))
    tail = jnp.where((jnp.cumsum(starts, axis=0) > 0)[:, None, None], 0, tail)
    return jnp.concatenate([head, tail], axis=1).transpose(3, 0, 1, 2).reshape(-1, 2 * m, m)[:n]


def _prefixes(items: Array, restarts: Array) -> Array:
    """The triangle of all the items (length, k, m, batch) up to each, since the last restart."""
    length, k, m, batch = items.shape
    empty = jnp.zeros_like(items, shape=(m, m, batch))
    if length <= 4 * RUN:
        return _scan(empty, items, restarts)[1]
    runs = -(-length // RUN)

    def side_by_side(x: Array) -> Array:
        x = jnp.pad(x, [(0, runs * RUN - length)] + [(0, 0)] * (x.ndim - 1))
        x = jnp.moveaxis(x.reshape(runs, RUN, *x.shape[1:]), 0, -2)
        return x.reshape(*x.shape[:-2], runs * batch)

    items, restarts = side_by_side(items), side_by_side(restarts)
    totals = _scan(jnp.tile(empty, runs), items, restarts)[0].reshape(m, m, runs, batch)
    before = _prefixes(jnp.moveaxis(totals, 2, 0), restarts.any(0).reshape(runs, batch))
    before = jnp.moveaxis(jnp.concatenate([empty[None], before[:-1]]), 0, 2).reshape(m, m, -1)
    prefixes = _scan(before, items, restarts)[1].reshape(RUN, m, m, runs, batch)
    return jnp.moveaxis(prefixes, 3, 0).reshape(-1, m, m, batch)[:length]


def _scan(initial: Array, items: Array, restarts: Array) -> tuple[Array, Array]:
    def step(T: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, restart = item
        T = lax.scan(lambda T, row: (_absorb(T, row), None), jnp.where(restart, 0, T), rows)[0]
        return T, T

    return lax.scan(step, initial, (items, restarts))


def _absorb(T: Array, row: Array) -> Array:
    """Givens rotations fold a row (m, batch) into the triangle (m, m, batch).

    They act on whole rows, so the derivative is that of an orthogonal map and right at any rank.
    """
    eps = jnp.finfo(T.dtype).eps

    def rotate(row: Array, pivot: tuple[Array, Array, Any]) -> tuple[Array, Array]:
        top, size, k = pivot
        a, b = top[k], row[k]
        larger = lax.stop_gradient(jnp.maximum(abs(a), abs(b)))
        empty = larger <= 4 * eps * size  # only rounding is left of this column
        a, b = (
            jnp.where(empty, 1, a / jnp.where(empty, 1, larger)),
            jnp.where(empty, 0, b / jnp.where(empty, 1, larger)),
        )
        scale = lax.rsqrt(abs2(a) + abs2(b))
        a, b = a * scale, b * scale
        return a * row - b * top, jnp.conj(a) * top + jnp.conj(b) * row

    sizes = lax.stop_gradient(column_sum(abs(T)) + abs(row))
    return lax.scan(rotate, row, (T, sizes, jnp.arange(len(T))))[1]
