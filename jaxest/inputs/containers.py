"""The one way in: from whatever holds an argument to its numbers, its mask and its labels."""

import datetime
import decimal
import numbers
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxest.host.arrays import is_dask
from jaxest.host.stored import Masked, Stored
from jaxest.inputs.frames import Frame, is_a
from jaxest.inputs.labels import Axis, same

TO_DAYS = "Pass numbers, such as (t - t[0]) / np.timedelta64(1, 'D')."


class Labelled(NamedTuple):
    values: Any  # of NumPy, JAX or Dask, or `Stored`
    mask: Any = None  # likewise, and true where an entry is masked
    axes: tuple[Axis | None, ...] = ()  # one per axis, or none at all

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape  # type: ignore[no-any-return]

    def mapped(self, function: Any, axes: Sequence[Axis | None]) -> "Labelled":
        mask = None if self.mask is None else function(self.mask)
        return Labelled(function(self.values), mask, tuple(axes))

    def arranged(self, order: Sequence[int | None]) -> "Labelled":
        """With the axes in that order, where None is a new one of length 1."""

        def arrange(array: Any) -> Any:
            if isinstance(array, Stored):
                return array.arranged(order)
            array = array.transpose([axis for axis in order if axis is not None])
            return array[tuple(None if axis is None else slice(None) for axis in order)]

        return self.mapped(arrange, self.axes and [i if i is None else self.axes[i] for i in order])

    def filled(self, value: float = np.nan) -> Any:
        """The values, with that in place of the masked ones."""
        if self.mask is None:
            return self.values
        values, mask = (a if is_dask(a) else np.asarray(a) for a in self[:2])
        return np.where(mask, value, values.astype(np.result_type(values.dtype, np.float32)))


def read(name: str, value: Any, columns: Collection[Hashable] | None = None) -> Labelled:
    """Nothing is copied or loaded that need not be. Of a frame, only those `columns` are read."""
    if isinstance(value, jax.Array):
        return Labelled(value)
    if isinstance(value, Labelled):
        return value
    if type(value) is np.ndarray or isinstance(value, int | float | complex | np.generic):
        return Labelled(_numbers(name, np.asarray(value)))
    if isinstance(value, np.ndarray):
        return _from_subclass(name, value)
    if isinstance(value, Mapping):
        keys = [key for key in value if columns is None or key in columns] or list(value)
        return _stacked(name, [read(f"{name}[{key!r}]", value[key]) for key in keys], Axis(keys))
    if isinstance(value, list | tuple):
        return _from_sequence(name, value)
    if is_a(value, "xarray", "DataArray", "Variable"):
        return _from_xarray(name, value)
    if is_dask(value):
        return _from_dask(name, value)
    if (frame := Frame.of(value)) is not None:
        return _from_frame(name, frame if columns is None else frame.only(columns))
    if is_a(value, "netCDF4", "Variable"):
        pieces, names = value.chunking(), [Axis(None, "dimension", d) for d in value.dimensions]
        pieces = pieces if isinstance(pieces, list) else None
        return _from_storage(name, value, pieces, can_mask=True)._replace(axes=tuple(names))
    if all(hasattr(value, attribute) for attribute in ("chunks", "shape", "dtype")):
        return _from_storage(name, value, value.chunks)
    return Labelled(_numbers(name, np.asarray(value), type(value)))


def _numbers(name: str, array: Any, holder: type = np.ndarray) -> Any:
    kind = array.dtype.kind
    if kind in "biufc" or jnp.issubdtype(array.dtype, jnp.floating):
        return array
    if kind in "mM":
        raise TypeError(f"{name} has dtype {array.dtype}. {TO_DAYS}")
    if kind == "O" and isinstance(array, np.ndarray):
        kinds = set(map(type, array.flat))
        missing = {k for k in kinds if k.__name__ in ("NoneType", "NAType")}
        if all(issubclass(k, numbers.Real | decimal.Decimal | np.bool_) for k in kinds - missing):
            if kinds <= {bool, np.bool_}:
                return array.astype(bool)
            values = (np.nan if type(x) in missing else x for x in array.flat)
            return np.fromiter(values, float, array.size).reshape(array.shape)
        if any(issubclass(k, datetime.date | datetime.timedelta) for k in kinds):
            raise TypeError(f"{name} holds dates or times. {TO_DAYS}")
    raise TypeError(
        f"{name} must be an array of numbers, but it is a {holder.__name__} of dtype "
        f"{array.dtype}. Pass a dense numeric array, with any categories encoded."
    )


def _from_subclass(name: str, value: np.ndarray) -> Labelled:
    mask = np.ma.getmaskarray(value) if np.ma.is_masked(value) else None
    axes: tuple[Axis | None, ...] = ()
    if (design := getattr(value, "design_info", None)) and value.ndim == 2:  # from patsy
        axes = None, Axis(design.column_names, "columns")
    return Labelled(_numbers(name, np.asarray(value)), mask, axes)


def _is_plain(items: Sequence[Any]) -> bool:
    """Whether nested lists hold nothing that has labels or a mask."""
    kinds = set(map(type, items))
    plain = numbers.Number | np.generic | jax.Array | jax.core.Tracer | str | None
    if not all(k in (list, tuple, np.ndarray, range) or issubclass(k, plain) for k in kinds):
        return False
    return kinds.isdisjoint((list, tuple)) or all(
        _is_plain(item) for item in items if isinstance(item, list | tuple)
    )


def _from_sequence(name: str, value: Sequence[Any]) -> Labelled:
    try:
        if _is_plain(value):
            return Labelled(_numbers(name, np.asarray(value), type(value)))
        items = [read(name, item) for item in value]
    except jax.errors.TracerArrayConversionError:
        return Labelled(jnp.asarray(value))
    except ValueError as error:
        raise _ragged(name) from error
    if len({item.shape for item in items}) > 1:
        raise _ragged(name)
    return _stacked(name, items, None).arranged(np.roll(range(len(items[0].shape) + 1), 1).tolist())


def _ragged(name: str) -> ValueError:
    return ValueError(
        f"{name} is ragged. Pad it and exclude the padding with where=, or pass groups=."
    )


def _stacked(name: str, items: list[Labelled], last: Axis | None) -> Labelled:
    """Broadcast, and side by side along a new last axis. Their own labels must agree."""
    if not items:
        raise ValueError(f"{name} is empty.")
    try:
        shape = np.broadcast_shapes(*(item.shape for item in items))
    except ValueError as error:
        raise _ragged(name) from error
    axes: list[Axis | None] = [None] * len(shape)
    for item in items:
        for i, axis in enumerate(item.axes, len(shape) - len(item.axes)):
            first = axes[i] = axes[i] or axis
            if first and axis and not _agree(first, axis):
                raise ValueError(f"The parts of {name} have different labels. Align them first.")

    xp: Any = jnp if any(isinstance(item.values, jax.Array) for item in items) else np
    values = [a if isinstance(a := item.values, jax.Array) else np.asarray(a) for item in items]
    # As elsewhere, a scalar does not widen an array.
    values = [
        a.item() if shape and a.ndim == 0 and isinstance(a, np.ndarray) else a for a in values
    ]
    dtype = xp.result_type(*values)
    mask = None
    if any(item.mask is not None for item in items):
        masks = (False if item.mask is None else item.mask for item in items)
        mask = np.stack([np.broadcast_to(own, shape) for own in masks], -1)
    stack = xp.stack([xp.broadcast_to(xp.asarray(a, dtype), shape) for a in values], -1)
    return Labelled(stack, mask, (*axes, last))


def _agree(a: Axis, b: Axis) -> bool:
    if a.kind == b.kind == "dimension" and a.name != b.name:
        return False
    return a.labels is None or b.labels is None or same(a.labels, b.labels)


def _from_frame(name: str, frame: Frame) -> Labelled:
    if frame.is_series:
        values = _numbers(name, frame.arrays()[0], type(frame.data))
        return Labelled(values, None, (frame.rows(), *[None] * (values.ndim - 1)))
    if (values := frame.as_block()) is None:
        columns, others, advice = [], [], "Encode them, or leave them out."
        for label, column in zip(frame.names(), frame.arrays(), strict=True):
            try:
                columns.append(_numbers(name, column if column.ndim == 1 else np.array([()], "V")))
            except TypeError as error:
                others.append(str(label))
                advice = TO_DAYS if TO_DAYS in str(error) else advice
        if others:
            raise TypeError(
                f"{name} has columns that are not numbers: {', '.join(others)}. {advice}"
            )
        values = np.stack(columns).T if columns else np.empty((len(frame.data), 0))
    return Labelled(values, None, (frame.rows(), frame.columns()))


def _from_dask(name: str, value: Any) -> Labelled:
    if np.isnan(value.shape).any():
        raise ValueError(f"{name} has an unknown shape. Call {name}.compute_chunk_sizes() first.")
    if not isinstance(_numbers(name, value, type(value))._meta, np.ma.MaskedArray):
        return Labelled(value)
    import dask.array

    data = value.map_blocks(np.asarray, meta=np.empty((0,) * value.ndim, value.dtype))
    return Labelled(data, dask.array.ma.getmaskarray(value))


def _from_xarray(name: str, value: Any) -> Labelled:
    indexes = getattr(value, "indexes", {})
    axes = tuple(Axis(indexes.get(dim), "dimension", dim) for dim in value.dims)
    variable = getattr(value, "variable", value)
    # Reading `data` would load a variable that is still in its file.
    if (
        value.chunks is None
        and value.ndim > 1
        and {"source", "preferred_chunks"} & set(value.encoding)
    ):
        pieces = value.encoding.get("preferred_chunks", {})
        pieces = [np.max(pieces.get(dim, 1)) for dim in value.dims]
        return _from_storage(name, variable, pieces)._replace(axes=axes)
    item = read(name, variable.data)._replace(axes=axes)
    if (fills := fill_values(value)) and item.mask is None:
        return item._replace(mask=np.isin(item.values, fills))
    return item


def fill_values(value: Any) -> list[Any]:
    """Those that an array still declares in its attributes, by the CF conventions."""
    attributes = getattr(value, "attrs", {})
    given = (np.ravel(attributes[k]) for k in ("_FillValue", "missing_value") if k in attributes)
    fills = [x for values in given if values.dtype.kind in "iuf" for x in values if x == x]
    with np.errstate(over="ignore"):  # the entries have been rounded, and the attribute may not be
        return list(np.array(fills, value.dtype)) if fills and value.dtype.kind == "f" else fills


def _from_storage(name: str, value: Any, pieces: Any, can_mask: bool = False) -> Labelled:
    fills = fill_values(value)
    if not value.shape or 0 in value.shape:
        return read(name, np.asanyarray(value[...]))
    pieces = tuple(map(int, pieces or (1,) * len(value.shape)))
    if not can_mask and not fills:
        return Labelled(_numbers(name, Stored.of(value, pieces), type(value)))
    values, mask = Masked(value, fills).views(pieces)
    return Labelled(_numbers(name, values, type(value)), mask)
