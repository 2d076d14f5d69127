"""The rows of sliding windows, at a cost per window that does not depend on its length.

Rows are cut into blocks. A window is a few rows at each end and whole blocks between them. The
triangle of those blocks is found in the same way, with the blocks' triangles in place of rows.
Nothing is ever subtracted, so a row that has left leaves no trace.
"""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxest.core.arrays import below, joined, namespace
from jaxest.core.compress import compress
from jaxest.core.types import Rows

FAN = 3  # triangles in a block


def window_rows(rows: Rows, start: Array, stop: Array, longest: int, height: int = 1) -> Rows:
    """For each range of items, a few rows with the same Gram matrix, along a new batch axis.

    An item is `height` of the plain rows. Neither the starts nor the stops ever decrease, except
    at ranges that are empty.
    """
    xp, size = namespace(rows.X), rows.X.shape[-1] + 2
    count, block = rows.y.shape[-1] // height, max(6, size) if height == 1 else FAN

    def items(first: Array, end: Array, most: int) -> Array:
        """The numbers of their rows, and −1 for the rest. NumPy is faster with the ranges last."""
        index = first * height + xp.arange(most * height, dtype=np.int32)[:, None]
        return below(index, end * height, index)

    if longest * height <= 2 * (block - 1) * height + size:
        return rows.taken(items(start, stop, longest).T)

    # Neighbouring ranges share their whole blocks. Those are told apart by the sum of their ends.
    low, high, blocks = -(-start // block), stop // block, count // block
    which = xp.where(high > low, low + high, 0)
    lows, highs = (_spread(xp.where(which > 0, end, 0), which, 2 * blocks) for end in (low, high))
    firsts = block * xp.arange(blocks, dtype=np.int32)
    triangles = compress(rows.taken(items(firsts, firsts + block, block).T)).stacked(status=False)
    middles = compress(window_rows(triangles, lows, highs, longest // block, size)).stacked(
        status=False
    )

    head = xp.minimum(low * block, stop)
    middle = count * height + which * size + xp.arange(size, dtype=np.int32)[:, None]
    index = [
        items(start, head, block - 1),
        items(xp.maximum(high * block, head), stop, block - 1),
        middle,
    ]
    ndim = rows.y.ndim - 1
    pool = jax.tree.map(lambda *parts: joined(parts, ndim - parts[0].ndim), rows, middles)
    return pool.taken(xp.concatenate(index).T)  # type: ignore[no-any-return]


def _spread(values: Array, index: Array, length: int) -> Any:
    """Zeros, but for the values at their indices."""
    zeros = namespace(values).zeros(length, values.dtype)
    if isinstance(zeros, jax.Array):
        return zeros.at[index].set(values)
    zeros[index] = values
    return zeros
