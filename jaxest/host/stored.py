"""Arrays that are read on demand, such as Zarr's and HDF5's."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Stored:
    """A view of such an array that reads nothing until it is sliced."""

    source: Any
    axes: tuple[int | None, ...]  # the source's axis behind each of the view's; None has length 1

    @property
    def shape(self) -> tuple[int, ...]:
        return self._along(self.source.shape)

    @property
    def chunks(self) -> tuple[int, ...]:
        """The shape of the pieces that the source stores, and decodes, as a whole."""
        return self._along(self.source.chunks or (1,) * len(self.source.shape))

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.source.dtype)

    def _along(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(1 if axis is None else sizes[axis] for axis in self.axes)

    def transpose(self, *order: int) -> "Stored":
        return Stored(self.source, tuple(self.axes[axis] for axis in order))

    def with_leading_axes(self, count: int) -> "Stored":
        return Stored(self.source, (None,) * count + self.axes)

    def __getitem__(self, window: tuple[slice, ...]) -> np.ndarray:
        wanted = dict(zip(self.axes, window, strict=False))
        block = self.source[
            tuple(wanted.get(axis, slice(None)) for axis in range(len(self.source.shape)))
        ]
        block = np.asarray(block).transpose([axis for axis in self.axes if axis is not None])
        return np.expand_dims(block, tuple(i for i, axis in enumerate(self.axes) if axis is None))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[()], dtype)
