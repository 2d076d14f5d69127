"""The labels of a long table's groups, and each row's place among them."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@dataclass(frozen=True, eq=False)
class Labels:
    """Sorted labels, hashable so that they can ride in a pytree's structure."""

    values: np.ndarray

    def __hash__(self) -> int:
        return hash(len(self.values))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Labels) and np.array_equal(self.values, other.values)

    def find(self, groups: Any, rows: int) -> Any:
        """The index of each label. One that is unknown raises or, if it is traced, gets −1."""
        if isinstance(groups, jax.core.Tracer):
            _check_length(groups, rows)
            index = jnp.searchsorted(jnp.asarray(self.values), groups).clip(
                max=len(self.values) - 1
            )
            return jnp.where(jnp.asarray(self.values)[index] == groups, index, -1)
        seen, codes = encode(groups, None, rows)
        known, given = self.values, seen.values
        if known.dtype.kind == given.dtype.kind in "mM":  # times compare in one unit
            known, given = (a.astype(np.result_type(known, given)) for a in (known, given))
        place = {label: i for i, label in enumerate(known.tolist())}
        try:
            return np.array([place[label] for label in given.tolist()], int)[codes]
        except KeyError as error:
            raise ValueError(f"groups holds {error}, which is not among fit.groups.") from None


def encode(groups: Any, count: int | None, rows: int, where: Any = None) -> tuple[Labels, Any]:
    """The labels and each row's index among them.

    With a `count`, they are 0 to count − 1. A row with another label gets the index `count`, if
    `where` excludes it or a trace hides that.
    """
    traced = isinstance(groups, jax.core.Tracer)
    array = groups if traced else np.asarray(groups)
    if isinstance(groups, str):
        raise TypeError(f"groups must hold a label per row, such as table[{groups!r}], not a name.")
    if isinstance(groups, list | tuple) and array.dtype.kind == "U":
        array = np.array(groups, object)  # NumPy would turn 1 into "1"
    _check_length(array, rows)
    if count is not None:
        if array.dtype.kind not in "iu":
            raise TypeError(
                f"With num_groups=, groups must be integers, not of dtype {array.dtype}."
            )
        outside = (array < 0) | (array >= np.int64(count).astype(np.int32))
        if traced:
            return Labels(np.arange(count)), jnp.where(outside, count, array.astype(int))
        if outside.any() and not isinstance(where, jax.core.Tracer):
            stray = outside if where is None else outside & np.asarray(where)
            if stray.any():
                raise ValueError(
                    f"With num_groups={count}, groups must lie in 0 to {count - 1}, but it holds "
                    f"{array[stray][0]}. Exclude padding with where=."
                )
        return Labels(np.arange(count)), np.where(outside, count, array.astype(np.int32))
    if traced:
        raise ValueError("Traced groups need num_groups=, with labels from 0 to num_groups − 1.")
    if np.ma.is_masked(groups):
        raise _missing_labels()

    if (
        array.dtype.kind in "iu"
        and rows
        and int(array.max()) - int(least := array.min()) < min(4 * rows, 2**31 - 1)
    ):
        offsets = np.subtract(array, least, dtype=np.int32, casting="unsafe")
        present = np.zeros(offsets.max() + 1, bool)
        present[offsets] = True
        codes = offsets if present.all() else (np.cumsum(present, dtype=np.int32) - 1)[offsets]
        return Labels(np.flatnonzero(present).astype(array.dtype) + least), codes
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
    return Labels(values), inverse.astype(np.int32)[codes]


def _missing_labels() -> ValueError:
    return ValueError(
        "groups has missing labels, or labels of mixed types. Drop or relabel those rows."
    )


def _check_length(groups: Any, rows: int) -> None:
    if groups.shape != (rows,):
        raise ValueError(
            f"groups must label each of the {rows} rows, but it has shape {groups.shape}."
        )
