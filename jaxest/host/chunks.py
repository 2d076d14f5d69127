"""Stream NumPy and stored arrays through a batched function, a chunk at a time."""

import collections
import itertools
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxest.core.batches import batch_shape
from jaxest.core.route import CPU, keep_to_one_core
from jaxest.host.stored import Stored, Window, select

CHUNK_BYTES = 256 << 20  # of arrays that are read where they lie: a fraction of a second's work
COPY_BYTES = 4 * CPU.chunk_bytes  # of those that are copied, and of temporaries
THREAD_BYTES = 32 << 20  # of each of those that run side by side, which share the interpreter
BLOCK_BYTES = 64 << 20  # read from storage at a time
IN_FLIGHT = 1  # chunks on the device while the next one is copied
PATIENCE = 2.0  # seconds before a progress bar appears

Call = Callable[[list[np.ndarray], int], Any]  # from the arrays and their number of batch axes


def in_chunks(
    call: Call,
    leaves: list[Any],
    ndim: int,
    work: int,
    equal: bool = False,
    progress: bool = True,
    threads: int = 1,
) -> Any:
    """`work` is the number of elements that one problem needs beyond its own arrays.

    `equal` chunks all have one of a few shapes, so that they share their compiled code. With
    `threads`, that many chunks run side by side, for work that NumPy does on one core.
    """
    batch = batch_shape(leaves, ndim)
    if math.prod(batch) > 1 and any(isinstance(leaf, Stored) for leaf in leaves):
        return _from_storage(call, leaves, batch, work, equal, threads)
    room = 1 if math.prod(batch) <= 1 else _room(leaves, batch, work, equal, threads)
    if math.prod(batch) <= (1 if equal else room):
        leaves = list(map(np.asarray, leaves))
        return jax.tree.map(lambda result: _own(result, leaves), call(leaves, ndim))
    leaves, merged = _merge_axes(leaves, batch)
    shape = _chunk_shape(merged, room, equal)

    def chunk(leaf: np.ndarray, window: Window) -> np.ndarray:
        part = select(leaf, window)
        for axis, size in enumerate(shape if equal else ()):
            if leaf.shape[axis] > 1 and part.shape[axis] < size:
                part = part.take(np.arange(size), axis, mode="wrap")
        return part

    def solve(window: Window) -> Any:
        return call([chunk(leaf, window) for leaf in leaves], len(merged))

    results = _joined(solve, merged, shape, progress, threads)
    return jax.tree.map(lambda result: _unmerge(result, merged, batch), results)


def _own(result: Any, inputs: list[np.ndarray]) -> np.ndarray:
    """The result as a writable array that does not change when an input does."""
    if type(result) is not np.ndarray or not result.flags.writeable:
        return np.array(result)
    if result.base is None:
        return result.copy() if id(result) in map(id, inputs) else result
    return result.copy() if any(np.may_share_memory(result, a) for a in inputs) else result


def _from_storage(
    call: Call, leaves: list[Any], batch: tuple[int, ...], work: int, equal: bool, threads: int
) -> Any:
    """Read blocks that are whole stored pieces, so that each piece is decoded once."""
    ndim = len(batch)
    leaves = [np.asarray(leaf) if math.prod(leaf.shape[:ndim]) == 1 else leaf for leaf in leaves]
    pieces = np.max(
        [(1,) * ndim, *(leaf.chunks[:ndim] for leaf in leaves if isinstance(leaf, Stored))], axis=0
    )
    shape = np.minimum(np.maximum(pieces, 2), batch)
    room = BLOCK_BYTES // (sum(map(_nbytes, leaves)) // math.prod(batch) + 1)
    while shape.prod() > max(4 * room, 2**ndim):  # a piece with all its rows may be too large
        shape[shape.argmax()] = -(-shape.max() // 2)
    for axis in reversed(range(ndim)):
        shape[axis] = min(batch[axis], shape[axis] * max(1, room // shape.prod()))

    def solve(window: Window) -> Any:
        return in_chunks(
            call, [select(leaf, window) for leaf in leaves], ndim, work, equal, False, threads
        )

    return _joined(solve, batch, tuple(shape.tolist()), progress=True)


def _joined(
    solve: Callable[[Window], Any],
    batch: tuple[int, ...],
    shape: tuple[int, ...],
    progress: bool,
    threads: int = 1,
) -> Any:
    def allocate(part: Any) -> np.ndarray:
        own = (1 if length == 1 else size for length, size in zip(part.shape, batch, strict=False))
        return np.empty((*own, *part.shape[len(batch) :]), part.dtype)

    results: Any = None
    windows = _windows(batch, shape, progress)
    for window, part in (
        _ahead(solve, windows) if threads == 1 else _side_by_side(solve, windows, threads)
    ):
        results = jax.tree.map(allocate, part) if results is None else results
        for whole, piece in zip(jax.tree.leaves(results), jax.tree.leaves(part), strict=True):
            # What is shared comes from the first window: a smaller last one may not share it.
            if any(size == 1 and s.start for size, s in zip(whole.shape, window, strict=False)):
                continue
            target = select(whole, window)
            target[...] = np.asarray(piece)[tuple(map(slice, target.shape))]
    return results


def _ahead(
    solve: Callable[[Window], Any], windows: Iterator[Window], depth: int = IN_FLIGHT
) -> Iterator[tuple[Window, Any]]:
    """Later chunks start before earlier ones are waited for."""
    running: collections.deque[tuple[Window, Any]] = collections.deque()
    for window in windows:
        running.append((window, solve(window)))
        if len(running) > depth:
            yield running.popleft()
    yield from running


def _side_by_side(
    solve: Callable[[Window], Any], windows: Iterator[Window], threads: int
) -> Iterator[tuple[Window, Any]]:
    with ThreadPoolExecutor(threads, initializer=keep_to_one_core) as pool:
        for window, future in _ahead(lambda window: pool.submit(solve, window), windows, threads):
            yield window, future.result()


def _windows(batch: tuple[int, ...], shape: tuple[int, ...], progress: bool) -> Iterator[Window]:
    starts = [range(0, size, step) for size, step in zip(batch, shape, strict=True)]
    windows = (
        tuple(map(slice, start, np.add(start, shape))) for start in itertools.product(*starts)
    )
    deadline = math.inf
    for done, window in enumerate(windows, 1):
        yield window
        if done == 1 and progress:  # the first chunk's time is compilation
            deadline = time.monotonic() + PATIENCE
        if time.monotonic() >= deadline:
            from tqdm.auto import tqdm  # slow to import

            total = math.prod(map(len, starts))
            yield from tqdm(
                windows, "jaxest", total, initial=done, unit="chunk", disable=None, leave=False
            )


def _nbytes(leaf: Any) -> int:
    return math.prod(leaf.shape) * leaf.dtype.itemsize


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


def _room(
    leaves: list[np.ndarray], batch: tuple[int, ...], work: int, equal: bool, threads: int
) -> int:
    """How many problems make a chunk."""
    total = math.prod(batch)
    own = [leaf for leaf in leaves if math.prod(leaf.shape[: len(batch)]) > 1]
    shared = sum(leaf.nbytes for leaf in leaves) - sum(leaf.nbytes for leaf in own)
    each = sum(leaf.nbytes for leaf in own) // total + 8 * work + 1
    converted = any(not leaf.dtype.isnative or leaf.dtype.char not in "?bfdFD" for leaf in own)
    budget = min(COPY_BYTES, CHUNK_BYTES) if equal or converted or work else CHUNK_BYTES
    budget = THREAD_BYTES if threads > 1 else budget
    budget = CHUNK_BYTES if equal and jax.default_backend() != "cpu" else budget
    # Every chunk factors what is shared again, so a chunk is large beside that.
    least = max(budget // 32, min(64 * shared, 256 << 20), each) // each
    # The last of equal chunks is padded, which wastes little once there are several.
    return max(least, min(total // 4 if equal else total, budget // each))


def _chunk_shape(batch: tuple[int, ...], room: int, equal: bool) -> tuple[int, ...]:
    shape, room = [], _power_of_two(room) if equal else room
    for size in reversed(batch):
        # A chunk of length 1 could not show which results are shared along its axis.
        whole = _power_of_two(2 * size - 1) if equal else size
        shape.append(1 if size == 1 else max(2, min(whole, room)))
        room = max(1, room // shape[-1])
    return tuple(shape[::-1])


def _power_of_two(at_most: int) -> int:
    return 1 << (at_most.bit_length() - 1)
