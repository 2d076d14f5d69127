"""The rows of sliding windows, at a cost per window that does not depend on its length.

A few neighbouring windows form a chunk, and have all but a few rows in common. With a triangle in
place of those, each of them is a short slice of one array:

    [rows that leave during the chunk, the common triangle, rows that arrive]

The common rows are mostly whole blocks, which slide from chunk to chunk. So their triangle comes
from the same method, with the blocks' triangles for rows. Nothing is ever subtracted, so a row that
has left leaves no trace.
"""

from typing import Any, NamedTuple

import jax
from jax import Array

from jaxest.core.arrays import joined, namespace, pad_end, runs
from jaxest.core.compress import compress
from jaxest.core.types import Rows

CHUNK = 16  # windows: a whole number of vectors


class Series(NamedTuple):
    """Whitened rows. Each array is (..., rows, columns)."""

    X: Array
    y: Array
    constant: Array  # what whitening has made of a column of ones
    group: Array | None  # the rows of a group are neighbours

    def rows(self) -> Rows:
        """Those in the last row's group."""
        mask = None if self.group is None else self.group[..., 0] == self.group[..., -1:, 0]
        return Rows(self.X, self.y[..., 0], mask=mask, constant=self.constant[..., 0])

    def compressed(self) -> "Series":
        triangle, group = compress(self.rows()), self.group
        return Series(
            triangle.R,
            triangle.projection[..., None],
            triangle.constant[..., None],
            None if group is None else group[..., -1:, :].repeat(triangle.R.shape[-2], -2),
        )

    def flattened(self) -> "Series":
        """With the rows of all the problems along the last batch axis in one."""
        return _each(lambda a: _merged(a, a.ndim - 3), self)

    def slices(self, start: int, length: int, step: int, count: int) -> "Series":
        """That many runs of rows, along a new batch axis."""
        return _each(lambda a: runs(a, range(start, start + step * count, step), length, -2), self)


def windows(series: Series, window: int, height: int = 1) -> Series:
    """For each item, a few rows with the Gram matrix of the window that ends there.

    An item is `height` rows. The two new batch axes are the chunk and the place in it, so that the
    last few windows may lie past the end.
    """
    count, size = series.X.shape[-2] // height, series.X.shape[-1] + 2
    chunks, common = -(-count // CHUNK), window - (CHUNK - 1)
    padding = (window - 1) * height, (chunks * CHUNK - count) * height
    padded = _each(
        lambda a: namespace(a).pad(a, [(0, 0)] * (a.ndim - 2) + [padding, (0, 0)]), series
    )

    def items(first: int, length: int) -> Series:
        """For each chunk, counted from the start of its first window."""
        return padded.slices(first * height, length * height, CHUNK * height, chunks)

    if common * height <= CHUNK * height + size:  # a triangle would save too little
        span = items(0, window + CHUNK - 1)
    else:
        if common * height <= 2 * CHUNK * (height + size):  # and so would blocks
            middle = items(CHUNK - 1, common)
        else:
            blocks = items(window - CHUNK, CHUNK).compressed().flattened()
            middle = windows(blocks, common // CHUNK, size).compressed()
            middle = _each(lambda a: unchunked(a, a.ndim - 4, chunks), middle)
            middle = _joined(items(CHUNK - 1, common % CHUNK), middle)
        span = _joined(items(0, CHUNK - 1), middle.compressed(), items(window, CHUNK - 1))
    return span.slices(0, span.X.shape[-2] - (CHUNK - 1) * height, height, CHUNK)


def chunked(a: Array) -> Array:
    """An entry per window on the last axis, arranged as `windows` has them."""
    return pad_end(a, -1, -a.shape[-1] % CHUNK).reshape(
        *a.shape[:-1], -(-a.shape[-1] // CHUNK), CHUNK
    )


def unchunked(a: Array, axis: int, count: int) -> Array:
    return _merged(a, axis)[(slice(None),) * axis + (slice(count),)]


def _merged(a: Array, axis: int) -> Array:
    return a.reshape(*a.shape[:axis], a.shape[axis] * a.shape[axis + 1], *a.shape[axis + 2 :])


def _joined(*parts: Series) -> Series:
    return _each(lambda *arrays: joined(arrays, -2), *parts)


def _each(function: Any, *series: Series) -> Series:
    return jax.tree.map(function, *series)  # type: ignore[no-any-return]
