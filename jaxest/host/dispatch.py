"""Run a batched JAX function on the caller's arrays: NumPy in, NumPy out, and JAX in, JAX out."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxest.kernels.batches import batch_shape
from jaxest.kernels.primitive import library_settings

CPU_CHUNK_BYTES = 4 << 20  # copies of this size stay in the cache, and reuse their memory
ACCELERATOR_CHUNK_BYTES = 256 << 20
IN_FLIGHT = 2  # chunks on the device while the next one is copied


def run(
    function: Callable[..., Any], operands: Any, ndims: Any, *static: Any, work: int = 0
) -> Any:
    """Call `function(*operands, *static)` with the operands' batch axes aligned.

    `ndims` is a prefix tree of the operands, with the number of batch axes of each part. `work` is
    the number of elements that one problem needs beyond its own arrays.
    """
    leaves, tree = jax.tree.flatten(operands)
    counts = tuple(jax.tree.leaves(jax.tree.broadcast(ndims, operands)))
    if any(isinstance(leaf, jax.Array) for leaf in leaves):
        return _compiled(function, tree, counts, static, *leaves)

    ndim = max(counts)
    leaves = [
        np.asarray(leaf)[(None,) * (ndim - count) + (...,)]
        for leaf, count in zip(leaves, counts, strict=True)
    ]

    def call(leaves: list[np.ndarray], ndim: int) -> Any:
        return _compiled(function, tree, (ndim,) * len(leaves), static, *map(_native, leaves))

    # The evaluation context computes NumPy results even inside a caller's jit.
    with jax.enable_x64(True), jax.core.eval_context():
        return _in_chunks(call, leaves, ndim, work)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _compiled(function: Any, tree: Any, counts: tuple[int, ...], static: Any, *leaves: Any) -> Any:
    aligned = [
        jax.lax.expand_dims(leaf, range(max(counts) - count))
        for leaf, count in zip(leaves, counts, strict=True)
    ]
    with library_settings():
        return function(*tree.unflatten(aligned), *static)


def _native(array: np.ndarray) -> np.ndarray:
    dtype = {"g": np.float64, "G": np.complex128}.get(
        array.dtype.char, array.dtype.newbyteorder("=")
    )
    return array.astype(dtype, copy=False)


def _in_chunks(call: Callable[..., Any], leaves: list[np.ndarray], ndim: int, work: int) -> Any:
    batch = batch_shape(leaves, ndim)
    if math.prod(batch) <= 1:
        return jax.tree.map(np.array, call(leaves, ndim))
    leaves, merged = _merge_axes(leaves, batch)
    shape = _chunk_shape(leaves, merged, work)
    results: Any = None
    for window, part in _stream(call, leaves, merged, shape):
        parts, tree = jax.tree.flatten(part)
        if results is None:
            results = [np.empty(_whole_shape(p.shape, shape, merged), p.dtype) for p in parts]
        for whole, piece in zip(results, parts, strict=True):
            target = _select(whole, window)
            target[...] = np.asarray(piece)[tuple(map(slice, target.shape))]
    return tree.unflatten([_unmerge(whole, merged, batch) for whole in results])


def _merge_axes(
    leaves: list[np.ndarray], batch: tuple[int, ...]
) -> tuple[list[np.ndarray], tuple[int, ...]]:
    """Views in which neighbouring batch axes are one, wherever no array tells them apart."""
    merged = list(batch)
    for axis in reversed(range(len(batch) - 1)):
        pair = tuple(merged[axis : axis + 2])

        def mergeable(leaf: np.ndarray, axis: int = axis, pair: tuple[int, ...] = pair) -> bool:
            own = leaf.shape[axis : axis + 2]
            adjacent = leaf.strides[axis] == leaf.strides[axis + 1] * own[1]
            return own == (1, 1) or (own == pair and (adjacent or 1 in own))

        if all(map(mergeable, leaves)):
            merged[axis : axis + 2] = [math.prod(pair)]
            leaves = [
                a.reshape(*a.shape[:axis], a.shape[axis] * a.shape[axis + 1], *a.shape[axis + 2 :])
                for a in leaves
            ]
    return leaves, tuple(merged)


def _unmerge(result: np.ndarray, merged: tuple[int, ...], batch: tuple[int, ...]) -> np.ndarray:
    lengths = [size for size in merged if size > 1]
    shared = [own == 1 for size, own in zip(merged, result.shape, strict=False) if size > 1]
    shape, group, covered = [], 0, 1
    for size in batch:
        shape.append(1 if size == 1 or shared[group] else size)
        covered *= size
        if size > 1 and covered == lengths[group]:
            group, covered = group + 1, 1
    return result.reshape(*shape, *result.shape[len(merged) :])


def _chunk_shape(leaves: list[np.ndarray], batch: tuple[int, ...], work: int) -> tuple[int, ...]:
    """One of a few sizes, so that neighbouring batch sizes share their compiled code."""
    total = math.prod(batch)
    shared = sum(leaf.nbytes for leaf in leaves if math.prod(leaf.shape[: len(batch)]) == 1)
    each = (sum(leaf.nbytes for leaf in leaves) - shared) // total + 8 * work + 1
    budget = CPU_CHUNK_BYTES if jax.default_backend() == "cpu" else ACCELERATOR_CHUNK_BYTES
    # Every chunk factors what is shared again, so a chunk is large beside that.
    room = _power_of_two(max(budget, min(64 * shared, 256 << 20), each) // each)
    shape = []
    for size in reversed(batch):
        # A chunk of length 1 could not show which results are shared along its axis.
        shape.append(1 if size == 1 else max(2, min(_power_of_two(2 * size - 1), room)))
        room = max(1, room // shape[-1])
    return tuple(reversed(shape))


def _power_of_two(at_most: int) -> int:
    return 1 << (at_most.bit_length() - 1)


def _whole_shape(
    part: tuple[int, ...], chunk: tuple[int, ...], batch: tuple[int, ...]
) -> tuple[int, ...]:
    return (
        *(1 if own == 1 else size for own, size in zip(part, batch, strict=False)),
        *part[len(chunk) :],
    )


def _select(array: np.ndarray, window: tuple[slice, ...]) -> np.ndarray:
    return array[
        tuple(slice(None) if n == 1 else s for n, s in zip(array.shape, window, strict=False))
    ]


def _stream(
    call: Callable[..., Any],
    leaves: list[np.ndarray],
    batch: tuple[int, ...],
    shape: tuple[int, ...],
) -> Iterator[tuple[tuple[slice, ...], Any]]:
    """Each chunk's place and results. Later chunks start before earlier ones are waited for."""

    def chunk(leaf: np.ndarray, window: tuple[slice, ...]) -> np.ndarray:
        part = _select(leaf, window)
        for axis, size in enumerate(shape):
            if leaf.shape[axis] > 1 and part.shape[axis] < size:
                part = part.take(np.arange(size), axis, mode="wrap")
        return part

    running: collections.deque[Any] = collections.deque()
    for starts in itertools.product(
        *(range(0, n, step) for n, step in zip(batch, shape, strict=True))
    ):
        window = tuple(
            slice(start, start + step) for start, step in zip(starts, shape, strict=True)
        )
        running.append((window, call([chunk(leaf, window) for leaf in leaves], len(batch))))
        if len(running) > IN_FLIGHT:
            yield running.popleft()
    yield from running
