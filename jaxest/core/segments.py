"""Compress the groups of a long table, in time and memory that follow the number of rows.

Each group is cut into tiles of one size, the tiles are compressed together, and the triangles of a
group then merge, as many at a time as fill a tile.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxest.core.arrays import trailing
from jaxest.core.compress import compress
from jaxest.core.route import CPU
from jaxest.core.types import Rows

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


def compress_segments(
    rows: Rows, segments: Segments, tiling: Tiling, with_ones: bool = False
) -> Rows:
    """Each group's rows compressed, `with_ones` after a last column of ones is added."""
    length, tiles, longest = tiling
    total, p, groups = len(rows.y), rows.X.shape[1] + with_ones, len(segments.sizes)
    counts = jnp.maximum(1, -(-segments.sizes // length))
    first, starts = jnp.cumsum(counts) - counts, jnp.cumsum(segments.sizes) - segments.sizes
    group = jnp.repeat(jnp.arange(groups), counts, total_repeat_length=tiles)
    rank = jnp.arange(tiles) - first[group]
    places = starts[group] + rank * length, segments.sizes[group] - rank * length
    triangles = _compress_tiles(length, with_ones, rows, segments.order, places)

    width = min(longest, max(2, length // (p + 1)))

    def merged(triangles: Rows, step: int, most: int) -> Rows:
        merging = (rank % (width * step) == 0) & (rank + step < counts[group])
        (left,) = jnp.nonzero(merging, size=most, fill_value=tiles)
        index = left[:, None] + step * jnp.arange(width)
        inside = index < (first + counts)[group].at[left].get(mode="clip")[:, None]
        parts = jax.tree.map(
            lambda x: jnp.where(trailing(inside, x[None]), x.at[index].get(mode="clip"), 0),
            triangles,
        )
        X, y = parts.X.reshape(most, -1, p), parts.y.reshape(most, -1)
        new = compress(Rows(X, y, status=parts.status.max(1)))
        return jax.tree.map(lambda x, new: x.at[left].set(new, mode="drop"), triangles, new)

    step = 1
    while step < longest:
        # A merge removes a tile and needs `step` full ones. Only a group's last may be narrow.
        bounds = tiles - groups, total // (length * step), tiles // (width * step) + groups
        if most := min(tiles // 2, *bounds):
            triangles = merged(triangles, step, most)
        step *= width
    return jax.tree.map(lambda x: x[first], triangles)


def _at_once(length: int, with_ones: bool, rows: Rows, order: Array, places: Places) -> Rows:
    first, remaining = places
    index = order.at[first[:, None] + jnp.arange(length)].get(mode="clip")
    inside = jnp.arange(length) < remaining[:, None]
    tiled = jax.tree.map(lambda x: x.at[index].get(mode="promise_in_bounds"), rows)
    if with_ones:
        tiled = tiled._replace(
            X=jnp.concatenate([tiled.X, jnp.ones_like(tiled.X[..., :1])], axis=-1)
        )
    return compress(tiled._replace(mask=inside if tiled.mask is None else inside & tiled.mask))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _compress_tiles(length: int, with_ones: bool, rows: Rows, order: Array, places: Places) -> Rows:
    """On the CPU, a few tiles at a time: gathering them all would copy the table twice."""
    some = functools.partial(_at_once, length, with_ones, rows, order)
    tiles = len(places[0])
    steps = -(-tiles * length * (rows.X.shape[1] + 2) * rows.X.dtype.itemsize // CPU.chunk_bytes)
    if steps == 1:
        return some(places)

    def in_steps(places: Places) -> Rows:
        parts = jax.tree.map(lambda x: jnp.pad(x, (0, -tiles % steps)).reshape(steps, -1), places)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:tiles], lax.map(some, parts))

    return lax.platform_dependent(places, cpu=in_steps, default=some)


@_compress_tiles.defjvp
def _compress_tiles_jvp(length: int, with_ones: bool, primals: Any, tangents: Any) -> Any:
    # Backwards, each step of a loop would write a gradient as large as the table.
    return jax.jvp(functools.partial(_at_once, length, with_ones), primals, tangents)
