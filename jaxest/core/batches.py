"""Walk through a broadcast batch in pieces, without copying what its problems share."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest.core.arrays import namespace, pad_end
from jaxest.core.primitive import BatchedPrimitive, equally_varying

PIECE = 1 << 19  # entries of a temporary array that still fits the cache


def batch_shape(tree: Any, ndim: int) -> tuple[int, ...]:
    shapes = {leaf.shape[:ndim] for leaf in jax.tree.leaves(tree)}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes((1,) * ndim, *shapes)


def per_problem[T](tree: T, ndim: int) -> T:
    """With every array broadcast to the whole batch."""
    batch = batch_shape(tree, ndim)

    def whole(a: Array) -> Any:
        return (
            a if a.shape[:ndim] == batch else namespace(a).broadcast_to(a, batch + a.shape[ndim:])
        )

    return jax.tree.map(whole, tree)  # type: ignore[no-any-return]


def if_any[T](
    condition: Array, if_true: Callable[[Any], T], if_false: Callable[[Any], T], given: Any
) -> T:
    """One branch for the whole batch, also of a `vmap`, which would otherwise run both."""
    if namespace(condition, *jax.tree.leaves(given)) is np:
        return if_true(given) if condition.any() else if_false(given)

    def typed(function: Callable[[Any], T]) -> T:
        """Inside `shard_map`, both branches' results must vary along the same axes."""
        tree: Any
        results, tree = jax.tree.flatten(function(given))
        return tree.unflatten(equally_varying([*results, *jax.tree.leaves(given)])[: len(results)])  # type: ignore[no-any-return]

    anywhere = _anywhere(jnp.asarray(condition), condition.ndim).reshape(())
    return lax.cond(anywhere, lambda: typed(if_true), lambda: typed(if_false))


_anywhere = BatchedPrimitive(
    "jaxest_anywhere",
    lambda condition, *_: condition.any(keepdims=True),
    lambda condition, ndim: jax.ShapeDtypeStruct((1,) * ndim, bool),
)


def map_chunks[T](function: Callable[[Any], T], operands: Any, ndim: int, limit: int) -> T:
    """`function` of about `limit` problems at a time, along one batch axis."""
    batch = batch_shape(operands, ndim)
    total = math.prod(batch)
    steps = -(-total // max(limit, 1))
    if steps <= 1:
        return function(operands)
    count = -(-total // steps)

    def some(leaf: Array, start: Array) -> Array:
        own = leaf.shape[:ndim]
        flat = leaf.reshape(math.prod(own), *leaf.shape[ndim:])
        if len(flat) == 1:
            return flat
        if own == batch:
            return lax.dynamic_slice_in_dim(flat, start, count, allow_negative_indices=False)
        index = jnp.unravel_index(start + jnp.arange(count), batch)
        return flat[jnp.ravel_multi_index(index, own, mode="clip")]

    @jax.jit  # so that it is traced once
    def chunk(start: Array) -> T:
        return function(jax.tree.map(lambda leaf: some(leaf, start), operands))

    def step(i: Array, results: T) -> Any:
        start = jnp.minimum(i * count, total - count).astype(int)  # the last chunk overlaps
        put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(put, results, chunk(start))

    shapes = jax.eval_shape(chunk, jnp.zeros((), int))
    empty = jax.tree.map(lambda s: jnp.empty((total, *s.shape[1:]), s.dtype), shapes)
    results = lax.fori_loop(0, steps, step, empty)
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), results)  # type: ignore[no-any-return]


def in_pieces[T](function: Callable[[Any], T], items: Any, limit: int) -> T:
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
