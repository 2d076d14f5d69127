"""The columns of pandas, Polars and Arrow objects, as NumPy arrays."""

import sys
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

import numpy as np

from jaxest.inputs.labels import Axis, positions


def is_a(value: Any, module: str, *classes: str) -> bool:
    """`isinstance`, without importing a library that the caller does not use."""
    library = sys.modules.get(module)
    return library is not None and isinstance(value, tuple(getattr(library, c) for c in classes))


class Frame(NamedTuple):
    """A frame, or with `is_series` one column."""

    data: Any  # of pandas or of Narwhals
    is_series: bool

    @classmethod
    def of(cls, value: Any) -> "Frame | None":
        # Narwhals has no index, and refuses the repeated names that pandas allows.
        if is_a(value, "pandas", "Series", "DataFrame"):
            return cls(value, value.ndim == 1)
        import narwhals as nw  # slow to import

        if is_a(value, "pyarrow", "RecordBatch"):
            value = sys.modules["pyarrow"].table(value)
        data = nw.from_native(value, allow_series=True, pass_through=True)
        if isinstance(data, nw.LazyFrame):
            return cls.of(data.collect().to_native())
        return None if data is value else cls(data, isinstance(data, nw.Series))

    @property
    def in_pandas(self) -> bool:
        return is_a(self.data, "pandas", "Series", "DataFrame")

    def names(self) -> list[Hashable]:
        return [self.data.name] if self.is_series else list(self.data.columns)

    def rows(self) -> Axis | None:
        if not self.in_pandas:
            return None
        index = self.data.index
        is_default = is_a(index, "pandas", "RangeIndex") and (index.start, index.step) == (0, 1)
        return Axis(index, "index", index.names if index.nlevels > 1 else index.name, is_default)

    def columns(self) -> Axis:
        labels, names = self.data.columns, self.names()
        numbers = range(len(names))
        if not self.in_pandas:
            return Axis(labels, "columns", None, names == [f"column_{j}" for j in numbers])
        name = labels.names if labels.nlevels > 1 else labels.name
        return Axis(labels, "columns", name, names == list(numbers))

    def only(self, names: Collection[Hashable]) -> "Frame":
        """Without the columns that have other names, and may hold anything."""
        if self.is_series or self.columns().is_default:
            return self
        wanted = np.flatnonzero(positions(self.names(), names) >= 0).tolist()
        if len(wanted) in (0, len(self.data.columns)):
            return self
        return self._replace(data=(self.data.iloc if self.in_pandas else self.data)[:, wanted])

    def as_block(self) -> np.ndarray | None:
        """All at once and often without a copy, if they are pandas columns of one plain type."""
        if self.is_series or not self.in_pandas or len(dtypes := set(self.data.dtypes)) > 1:
            return None
        is_plain = all(isinstance(dtype, np.dtype) and dtype.kind in "biufc" for dtype in dtypes)
        return self.data.to_numpy() if is_plain else None

    def arrays(self) -> list[np.ndarray]:
        if self.is_series:
            return [_as_array(self.data)]
        columns = (c for _, c in self.data.items()) if self.in_pandas else self.data.iter_columns()
        return list(map(_as_array, columns))


def _as_array(column: Any) -> np.ndarray:
    own = column if is_a(column, "pandas", "Series") else column.to_native()
    if is_a(getattr(own, "type", None), "pyarrow", "DictionaryType"):
        return np.asarray(own.cast(own.type.value_type))  # or its nulls would become a category
    is_too_wide = str(column.dtype) in ("Int128", "UInt128")  # for NumPy
    return np.array(column.to_list(), object) if is_too_wide else column.to_numpy()
