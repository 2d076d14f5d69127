"""Walk through a broadcast batch in pieces, without copying what its problems share."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest.core.arrays import namespace, pad_end

T = TypeVar("T")
PIECE = 1 << 19  # entries of a temporary array that still fits the cache


def batch_shape(tree: Any, ndim: int) -> tuple[int, ...]:
    shapes = {leaf.shape[:ndim] for leaf in jax.tree.leaves(tree)}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes((1,) * ndim, *shapes)


def per_problem(tree: T, ndim: int) -> T:
    """With every array broadcast to the whole batch."""
    batch = batch_shape(tree, ndim)

    def whole(a: Array) -> Any:
        return (
            a if a.shape[:ndim] == batch else namespace(a).broadcast_to(a, batch + a.shape[ndim:])
        )

    return jax.tree.map(whole, tree)  # type: ignore[no-any-return]


def take(tree: T, batch: tuple[int, ...], index: Array, count: int | None = None) -> T:
    """The problems at the flat `index`, or `count` problems from there on, along one batch axis."""

    def one(leaf: Array) -> Array:
        own = leaf.shape[: len(batch)]
        flat = leaf.reshape(math.prod(own), *leaf.shape[len(batch) :])
        if len(flat) == 1:
            return flat
        if own == batch and count is not None:
            return lax.dynamic_slice_in_dim(flat, index, count, allow_negative_indices=False)
        wanted = index if count is None else index + jnp.arange(count)
        if own != batch:
            wanted = jnp.ravel_multi_index(jnp.unravel_index(wanted, batch), own, mode="clip")
        return flat.at[wanted].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return jax.tree.map(one, tree)


def staggered(count: int) -> int:
    """Up to an odd number of cache lines, so that batch-last rows do not collide in the cache."""
    return count if count <= 64 else (-(-count // 8) | 1) * 8


def map_chunks(function: Callable[[Array, int], T], total: int, limit: int, axis: int = 0) -> T:
    """Join `function(start, count)` over equal chunks of at most about `limit` items."""
    steps = -(-total // max(limit, 1))
    if steps <= 1:
        return function(jnp.array(0), total)
    count = min(total, staggered(-(-total // steps)))
    chunk = jax.jit(lambda start: function(start, count), inline=True)

    def step(i: Array, results: T) -> T:
        start = jnp.minimum(i * count, total - count).astype(int)  # the last chunk overlaps
        return jax.tree.map(
            lambda whole, part: lax.dynamic_update_slice_in_dim(
                whole, part, start, axis, allow_negative_indices=False
            ),
            results,
            chunk(start),
        )

    empty = jax.tree.map(
        lambda s: jnp.empty((*s.shape[:axis], total, *s.shape[axis + 1 :]), s.dtype),
        jax.eval_shape(chunk, jnp.zeros((), int)),
    )
    return lax.fori_loop(0, -(-total // count), step, empty)


def in_pieces(function: Callable[[Any], T], items: Any, limit: int) -> T:
    """`function` of arrays with an item on each row, on about that many items at a time."""
    count = len(jax.tree.leaves(items)[0])
    steps = -(-count // max(limit, 1))
    if steps <= 1:
        return function(items)
    if namespace(*jax.tree.leaves(items)) is np:
        size = -(-count // steps)
        parts = [
            function(jax.tree.map(lambda x, i=i: x[i : i + size], items))
            for i in range(0, count, size)
        ]
        return jax.tree.map(lambda *parts: np.concatenate(parts), *parts)  # type: ignore[no-any-return]
    pieces = jax.tree.map(
        lambda x: pad_end(x, 0, -count % steps).reshape(steps, -1, *x.shape[1:]), items
    )
    results = lax.map(jax.checkpoint(function), pieces)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], results)  # type: ignore[no-any-return]
