"""The labels of a long table's groups, and each row's place among them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxest.host.arrays import is_dask
from jaxest.inputs.containers import Labelled, fill_values
from jaxest.inputs.frames import Frame, is_a
from jaxest.inputs.labels import Axis, Groups, are_shuffled, listed, positions
from jaxest.inputs.matching import ROWS, Matcher

MOST_ROWS = 2_000_000_000  # so that 32 bits can number them


class Keys(NamedTuple):
    """The columns that label the rows."""

    columns: list[Any]
    names: list[Any]
    mask: np.ndarray | None  # the rows whose label is masked

    @classmethod
    def of(cls, groups: Any, rows: int, match: Matcher, name: str = "groups") -> "Keys":
        if isinstance(groups, str) or _are_names(groups, rows):
            raise TypeError(
                f"{name} must hold a label per row, such as table[{groups!r}], not a name."
            )
        if rows > MOST_ROWS:
            raise ValueError(
                f"A table takes at most {MOST_ROWS} rows, but X has {rows}. Split it by group."
            )
        keys = list(groups) if isinstance(groups, Mapping) else None
        groups = groups if keys is None else [groups[key] for key in keys]
        several = isinstance(groups, list | tuple) and groups and _is_column(groups[0])
        columns, names, masks = [], [], []
        for part in groups if several else [groups]:
            own, own_names, axis = _columns(part)
            if shapes := [column.shape for column in own if column.shape != (rows,)]:
                raise ValueError(
                    f"{name} must label each of the {rows} rows, but it has shape {shapes[0]}."
                )
            match(name, Labelled(None, None, (axis,)), ROWS)
            masks += [np.ma.getmaskarray(column) for column in own if np.ma.is_masked(column)]
            columns += [np.asarray(a) if isinstance(a, np.ndarray) else a for a in own]
            names += own_names
        return cls(columns, keys or names, np.any(masks, axis=0) if masks else None)

    @property
    def is_traced(self) -> bool:
        return any(isinstance(column, jax.core.Tracer) for column in self.columns)

    @property
    def name(self) -> Any:
        if len(self.names) > 1:
            return [f"group_{j}" if name is None else name for j, name in enumerate(self.names)]
        return "group" if self.names[0] is None else self.names[0]

    def encode(self, count: int | None, where: Any = None) -> tuple[Groups, Any]:
        """The labels, and each row's index among them, which is their number if it has none.

        With a `count`, they are 0 to count − 1. A row may have another label if `where` excludes
        it, or a trace hides that.
        """
        if count is not None:
            return Groups(np.arange(count)), self._numbered(count, where)
        if self.is_traced:
            raise ValueError(
                "Traced groups need num_groups=, with labels from 0 to num_groups − 1."
            )
        kept: Any = slice(None) if self.mask is None else ~self.mask
        values, codes = _combined([_factorised(column[kept]) for column in self.columns])
        labels = Groups(values, tuple(self.names) if len(self.names) > 1 else ())
        if self.mask is not None:
            whole = np.full(len(self.mask), len(values), np.int32)
            whole[kept] = codes
            return labels, whole
        return labels, codes

    def find(self, known: Groups, strict: bool = True) -> Any:
        """The index of each label, or −1. If `strict`, one that is plainly unknown raises."""
        if self.is_traced:
            (column,), values = self.columns, jnp.asarray(known.values)
            index = jnp.searchsorted(values, column).clip(max=len(values) - 1)
            return jnp.where(values[index] == column, index, -1)
        if are_shuffled(self.names, known.columns):
            by_name = dict(zip(self.names, self.columns, strict=True))
            return Keys([by_name[k] for k in known.columns], [*known.columns], self.mask).find(
                known, strict
            )
        seen, codes = self.encode(None)
        places = positions(seen.values, known.values)
        if strict and (places < 0).any():
            unknown = listed(seen.values[places < 0])
            raise ValueError(f"groups holds {unknown}, which is not among fit.groups.")
        return np.append(places, -1)[codes]

    def _numbered(self, count: int, where: Any) -> Any:
        column = self.columns[0]
        if len(self.columns) > 1 or column.dtype.kind not in "iu":
            found = "several columns" if len(self.columns) > 1 else f"of dtype {column.dtype}"
            raise TypeError(f"With num_groups=, groups must be integers, not {found}.")
        outside = (column < 0) | (column >= np.int64(count).astype(np.int32))
        if self.is_traced:
            return jnp.where(outside, count, column.astype(int))
        if outside.any() and not isinstance(where, jax.core.Tracer):
            in_use = True if where is None else np.asarray(where).reshape(-1, len(column)).any(0)
            if (stray := outside & in_use).any():
                raise ValueError(
                    f"With num_groups={count}, groups must lie in 0 to {count - 1}, but it holds "
                    f"{column[stray][0]}. Exclude padding with where=."
                )
        outside = outside if self.mask is None else outside | self.mask
        return np.where(outside, count, column.astype(np.int32))


def _are_names(groups: Any, rows: int) -> bool:
    is_short = isinstance(groups, list) and 0 < len(groups) < min(rows, 4)
    return is_short and all(isinstance(item, str) for item in groups)


def _is_column(item: Any) -> bool:
    return hasattr(item, "__len__") and not isinstance(item, str | bytes | tuple)


def _columns(part: Any) -> tuple[list[Any], list[Any], Axis | None]:
    """Its columns, their names, and the labels of its rows."""
    name, axis = None, None
    if isinstance(part, jax.core.Tracer):
        return [part], [name], axis
    if is_a(part, "xarray", "DataArray") and part.ndim == 1:
        name, axis = part.name, Axis(part.indexes.get(part.dims[0]), "dimension", part.dims[0])
    elif is_a(part, "netCDF4", "Variable"):
        name, part = part.name, part[...]
    elif is_a(part, "pandas", "Index"):
        return [part.get_level_values(j).to_numpy() for j in range(part.nlevels)], part.names, axis
    elif not isinstance(part, np.ndarray | list | tuple | jax.Array) and (frame := Frame.of(part)):
        return frame.arrays(), [name if n == "" else n for n in frame.names()], frame.rows()
    elif isinstance(part, list | tuple) and part and isinstance(part[0], tuple):
        return (
            [_as_column(column) for column in zip(*part, strict=True)],
            [name] * len(part[0]),
            axis,
        )
    array, fills = part.data if is_a(part, "xarray", "DataArray") else part, fill_values(part)
    array = _as_column(array.compute() if is_dask(array) else array)
    array = np.ma.array(array, mask=np.isin(array, fills)) if fills else array
    columns = list(array.T) if array.ndim == 2 and len(array) > array.shape[1] else [array]
    return columns, [name] * len(columns), axis


def _as_column(values: Any) -> np.ndarray:
    array = np.asanyarray(values)
    if isinstance(values, list | tuple) and array.dtype.kind == "U":
        return np.array(values, object)  # NumPy would turn 1 into "1"
    return array


def _combined(columns: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """The tuples of labels that occur, in order, and each row's place among them."""
    if len(columns) == 1:
        return columns[0]
    codes, places = columns[0][1], [np.arange(len(columns[0][0]))]
    for values, own in columns[1:]:
        pairs, codes = _factorised(codes.astype(np.int64) * len(values) + own)
        places = [place[pairs // len(values)] for place in places] + [pairs % len(values)]
    levels = (
        list(values[place]) if values.dtype.kind in "mM" else values[place].tolist()
        for (values, _), place in zip(columns, places, strict=True)
    )
    return np.fromiter(zip(*levels, strict=True), object, len(places[0])), codes


def _factorised(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted labels, and each row's place among them."""
    rows = len(array)
    if (
        array.dtype.kind in "iu"
        and rows
        and int(array.max()) - int(least := array.min()) < min(4 * rows, 2**31 - 1)
    ):
        offsets = np.subtract(array, least, dtype=np.int32, casting="unsafe")
        present = np.zeros(offsets.max() + 1, bool)
        present[offsets] = True
        codes = offsets if present.all() else (np.cumsum(present, dtype=np.int32) - 1)[offsets]
        return np.flatnonzero(present).astype(array.dtype) + least, codes
    if array.dtype.kind in "OUST":  # hashing, because sorting every string is slow
        first: dict[Any, int] = {}
        codes = np.fromiter(
            (first.setdefault(x, len(first)) for x in array.tolist()), np.int32, rows
        )
        array = np.fromiter(first, array.dtype, len(first))
    else:
        codes = slice(None)  # type: ignore[assignment]
    try:
        values, inverse = np.unique(array, return_inverse=True)
        if (values != values).any() or (values.dtype == object and None in values.tolist()):
            raise _missing_labels()
    except TypeError:
        raise _missing_labels() from None
    return values, inverse.astype(np.int32)[codes]


def _missing_labels() -> ValueError:
    return ValueError(
        "groups has missing labels, or labels of mixed types. Drop, relabel or mask those rows."
    )
