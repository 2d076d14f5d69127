"""Compress the groups of a long table, in time and memory that follow the number of rows.

Each group is cut into tiles of one size, the tiles are compressed together, and the triangles of a
group then merge, as many at a time as fill a tile.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest.core.arrays import namespace, pad_end, runs, trailing
from jaxest.core.batches import batch_shape, in_pieces, per_problem
from jaxest.core.compress import compress
from jaxest.core.route import CPU
from jaxest.core.types import Rows, Triangle

Places = tuple[Array, Array]  # per tile: its first sorted row, and its group's rows from there


class Segments(NamedTuple):
    order: Array  # (N,): the rows, sorted by group
    sizes: Array  # (groups,)


class Tiling(NamedTuple):
    length: int  # rows in a tile
    tiles: int  # at most this many in all
    longest: int  # and at most this many, a power of two, in one group


def tile_length(rows: int, groups: int, p: int) -> int:
    """A little more than the mean group, in steps coarse enough to share compiled code."""
    wanted = min(max(1.25 * rows / max(groups, 1), 2 * (p + 1)), max(128, 8 * p))
    return int(2 ** (math.ceil(2 * math.log2(wanted)) / 2))


def compress_segments(rows: Rows, segments: Segments, tiling: Tiling, with_ones: bool) -> Triangle:
    """Each group's triangle, along a last batch axis. Until then, the tiles are the first."""
    xp, (length, tiles, longest) = namespace(*rows), tiling
    total, groups, ndim = rows.y.shape[-1], len(segments.sizes), rows.y.ndim - 1
    counts = xp.maximum(1, -(-segments.sizes // length))
    first, starts = xp.cumsum(counts) - counts, xp.cumsum(segments.sizes) - segments.sizes
    group = xp.repeat(
        xp.arange(groups), counts, **{} if xp is np else {"total_repeat_length": tiles}
    )
    rank = xp.arange(tiles) - first[group]
    places = starts[group] + rank * length, segments.sizes[group] - rank * length
    compressed = _in_steps if xp is np else _compress_tiles
    triangles = compressed(length, with_ones, rows, pad_end(segments.order, 0, length), places)

    width = min(longest, max(2, length // triangles.R.shape[-2]))

    def merged(triangles: Triangle, step: int, most: int) -> Triangle:
        merging = (rank % (width * step) == 0) & (rank + step < counts[group])
        (left,) = (
            np.nonzero(merging) if xp is np else jnp.nonzero(merging, size=most, fill_value=tiles)
        )
        index = left[:, None] + step * xp.arange(width)
        inside = index < (first + counts)[group].take(left, mode="clip")[:, None]
        parts = jax.tree.map(
            lambda x: xp.where(trailing(inside, x[None]), x.take(index, 0, mode="clip"), 0),
            triangles,
        )
        parts = jax.tree.map(lambda x: xp.moveaxis(x, 1, ndim + 1), parts)
        new = parts.counted_in(compress(parts.stacked()))
        return jax.tree.map(lambda x, new: _replaced(x, left, new), triangles, new)  # type: ignore[no-any-return]

    step = 1
    while step < longest:
        # A merge removes a tile and needs `step` full ones. Only a group's last may be narrow.
        bounds = tiles - groups, total // (length * step), tiles // (width * step) + groups
        if most := min(tiles // 2, *bounds):
            triangles = merged(triangles, step, most)
        step *= width
    return jax.tree.map(
        lambda x: xp.moveaxis(x if tiles == groups else x[first], 0, ndim), triangles
    )  # type: ignore[no-any-return]


def _replaced(whole: Any, index: Any, new: Array) -> Array:
    if isinstance(whole, jax.Array):
        return whole.at[index].set(new, mode="drop")
    whole = whole if whole.flags.writeable else whole.copy()
    whole[index] = new
    return whole  # type: ignore[no-any-return]


def _at_once(length: int, with_ones: bool, rows: Rows, order: Array, places: Places) -> Triangle:
    xp, (first, remaining) = namespace(order), places
    index = xp.where(xp.arange(length) < remaining[:, None], runs(order, first, length, -1), -1)
    triangles = per_problem(compress(rows.taken(index), with_ones), rows.y.ndim)
    return jax.tree.map(lambda x: xp.moveaxis(x, rows.y.ndim - 1, 0), triangles)  # type: ignore[no-any-return]


def _in_steps(length: int, with_ones: bool, rows: Rows, order: Array, places: Places) -> Triangle:
    """A few tiles at a time: gathering them all would copy the table twice."""
    row_bytes = 8 if namespace(order) is np else (rows.X.shape[-1] + 2) * rows.dtype.itemsize
    row_bytes *= max(1, math.prod(batch_shape(rows, rows.y.ndim - 1)))
    some = functools.partial(_at_once, length, with_ones, rows, order)
    return in_pieces(some, places, CPU.chunk_bytes // (length * row_bytes))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _compress_tiles(length: int, with_ones: bool, *arrays: Any) -> Triangle:
    on_cpu, elsewhere = (functools.partial(f, length, with_ones) for f in (_in_steps, _at_once))
    return lax.platform_dependent(*arrays, cpu=on_cpu, default=elsewhere)  # type: ignore[no-any-return]


@_compress_tiles.defjvp
def _compress_tiles_jvp(length: int, with_ones: bool, primals: Any, tangents: Any) -> Any:
    # Backwards, each step of a loop would write a gradient as large as the table.
    return jax.jvp(functools.partial(_at_once, length, with_ones), primals, tangents)
