"""Arrays that are read on demand, such as Zarr's, HDF5's and netCDF's."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Window = tuple[slice, ...]


@dataclasses.dataclass(frozen=True)
class Stored:
    """A view of such an array that reads nothing until it is sliced."""

    read: Callable[[Window], Any]
    sizes: tuple[int, ...]  # of the source
    pieces: tuple[int, ...]  # that it stores, and decodes, as a whole
    dtype: np.dtype
    axes: tuple[int | None, ...]  # the source's axis behind each of the view's; None has length 1

    @classmethod
    def of(cls, source: Any, pieces: tuple[int, ...]) -> "Stored":
        shape = tuple(source.shape)
        return cls(
            source.__getitem__, shape, pieces, np.dtype(source.dtype), tuple(range(len(shape)))
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self._along(self.sizes)

    @property
    def chunks(self) -> tuple[int, ...]:
        return self._along(self.pieces)

    @property
    def ndim(self) -> int:
        return len(self.axes)

    def _along(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(1 if axis is None else sizes[axis] for axis in self.axes)

    def arranged(self, order: Sequence[int | None]) -> "Stored":
        """With the axes in that order, where None is a new one of length 1."""
        return dataclasses.replace(
            self, axes=tuple(i if i is None else self.axes[i] for i in order)
        )

    def taken(self, index: np.ndarray, axis: int) -> "Stored":
        """With the entries along an axis in that order. A block is read from its first to last."""
        own = self.axes[axis]
        assert own is not None

        def read(window: Window) -> Any:
            wanted = index[window[own]]
            span = slice(wanted.min(), wanted.max() + 1)
            block = np.asarray(self.read((*window[:own], span, *window[own + 1 :])))
            return block.take(wanted - span.start, own)

        sizes = *self.sizes[:own], len(index), *self.sizes[own + 1 :]
        return dataclasses.replace(self, read=read, sizes=sizes)

    def __getitem__(self, window: Window) -> np.ndarray:
        wanted = dict(zip(self.axes, window, strict=False))
        block = self.read(tuple(wanted.get(axis, slice(None)) for axis in range(len(self.sizes))))
        block = np.asarray(block).transpose([axis for axis in self.axes if axis is not None])
        return np.expand_dims(block, tuple(i for i, axis in enumerate(self.axes) if axis is None))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[()], dtype)


def select(array: Any, window: Window) -> np.ndarray:
    """An axis of length 1 is shared by all windows."""
    slices = (slice(None) if n == 1 else s for n, s in zip(array.shape, window, strict=False))
    return array[tuple(slices)]  # type: ignore[no-any-return]


def with_leading_axes(array: Any, count: int) -> Any:
    if isinstance(array, Stored):
        return array.arranged([*[None] * count, *range(array.ndim)])
    return array.reshape((1,) * count + array.shape) if count else array


class Masked:
    """A source that masks entries, or marks them by fill values. It is read once for both views."""

    def __init__(self, source: Any, fills: Sequence[Any]) -> None:
        self.source, self.fills = source, fills
        self.last: tuple[Window | None, Any] = None, None

    def block(self, window: Window) -> Any:
        if self.last[0] != window:
            self.last = window, np.asanyarray(self.source[window])
        return self.last[1]

    def mask(self, window: Window) -> np.ndarray:
        block = self.block(window)
        return np.ma.getmaskarray(block) | np.isin(np.asarray(block), self.fills)  # type: ignore[no-any-return]

    def views(self, pieces: tuple[int, ...]) -> tuple[Stored, Stored]:
        unpacked = self.block((slice(1),) * len(pieces)).dtype
        whole = Stored(
            self.block, tuple(self.source.shape), pieces, unpacked, tuple(range(len(pieces)))
        )
        return whole, dataclasses.replace(whole, read=self.mask, dtype=np.dtype(bool))


def derived(function: Callable[..., Any], arrays: Sequence[Any], dropped: int = 0) -> Any:
    """A boolean function of arrays that broadcast, which drops so many of their last axes.

    It waits until it is read if any of them is stored, and the others are in memory.
    """
    stored = [array for array in arrays if isinstance(array, Stored)]
    if not stored or not all(isinstance(array, Stored | np.ndarray) for array in arrays):
        return function(*(np.asarray(a) if isinstance(a, Stored) else a for a in arrays))
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    arrays = [with_leading_axes(array, len(shape) - array.ndim) for array in arrays]
    shape, pieces = shape[: len(shape) - dropped], (1,) * len(shape) + stored[0].chunks

    def read(window: Window) -> Any:
        return function(*(select(array, window) for array in arrays))

    pieces = pieces[stored[0].ndim :][: len(shape)]
    return Stored(read, shape, pieces, np.dtype(bool), tuple(range(len(shape))))


def unmasked(where: Any, masks: Sequence[Any]) -> Any:
    """`where`, or all rows if that is None, less those that any of the masks hides."""
    kept = derived(lambda *masks: ~functools.reduce(operator.or_, masks), masks)
    return kept if where is None else derived(operator.and_, [where, kept])
