"""Move numbers between a GPU's arrays and its threads, each of which has one problem.

A problem's numbers are neighbours in memory, but neighbouring threads should touch neighbouring
addresses. So the threads copy a tile together, through shared memory, and each has a row of it.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu

THREADS = 128  # of a block, which is one warpgroup
WARP = 32


class Store(NamedTuple):
    """A real array of (problems or 1, numbers), or if it is `transposed`, of the reverse."""

    ref: Any
    first: Array  # the block's first problem
    transposed: bool

    @property
    def is_shared(self) -> bool:
        return not self.transposed and self.ref.shape[0] == 1

    @property
    def needs_tile(self) -> bool:
        return not self.transposed and min(self.ref.shape) > 1

    def number(self, k: Any) -> Array:
        """Each problem's k-th, without a tile."""
        if self.is_shared:
            return lax.broadcast(self.ref[0, k], (THREADS,))
        own = pl.ds(self.first, THREADS)
        return self.ref[(k, own) if self.transposed else (own, k)]  # type: ignore[no-any-return]

    def pieces(self, start: Any, count: int, left: int) -> Iterator[tuple[Any, Any]]:
        """Where a run is in the array, and in a tile from column `left` on.

        Each piece has one number per thread. Mosaic would move more as vectors, which need an
        alignment that a row may not have. Its width is a power of two, so that a thread's addresses
        differ by constants, and need no registers.
        """
        done = 0
        while done < count:
            width = min(WARP, 1 << (count - done).bit_length() - 1)
            height = THREADS // width
            for top in range(0, THREADS, height):
                place = pl.ds(self.first + top, height), pl.ds(start + done, width)
                yield place, (pl.ds(top, height), pl.ds(left + done, width))
            done += width


def read(runs: Sequence[tuple[Store, Any, int]], dtype: np.dtype) -> list[list[Array]]:
    """For each store, start and count: those numbers of each problem."""
    lefts = np.cumsum([0] + [count * store.needs_tile for store, _, count in runs]).tolist()

    def through(tile: Any) -> list[list[Array]]:
        for (store, start, count), left in zip(runs, lefts, strict=False):
            for place, slot in store.pieces(start, count * store.needs_tile, left):
                tile[slot] = store.ref[place].astype(dtype)
        _wait_for_all()
        return [
            [
                tile[:, left + k] if store.needs_tile else store.number(start + k).astype(dtype)
                for k in range(count)
            ]
            for (store, start, count), left in zip(runs, lefts, strict=False)
        ]

    return _with_tile(through, lefts[-1], dtype)  # type: ignore[no-any-return]


def write(store: Store, values: Sequence[Array]) -> None:
    """All of each problem's numbers."""

    def through(tile: Any) -> None:
        for k, value in enumerate(values):
            tile[:, k] = value
        _wait_for_all()
        for place, slot in store.pieces(0, len(values), 0):
            store.ref[place] = tile[slot]

    if store.needs_tile:
        _with_tile(through, len(values), store.ref.dtype)
    else:
        store.ref[pl.ds(store.first, THREADS), 0] = values[0].astype(store.ref.dtype)


def _with_tile(function: Any, width: int, dtype: np.dtype) -> Any:
    _wait_for_all()  # the last tile had the same memory
    # An odd width spreads each column over the banks of shared memory.
    return pl.run_scoped(function, mosaic_gpu.SMEM((THREADS, width | 1), dtype))


def _wait_for_all() -> None:
    """This ends in a barrier. Mosaic's own, around every store, are turned off."""
    mosaic_gpu.commit_smem()
