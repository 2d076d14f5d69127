"""Labels: when two are equal, and which of them a result keeps."""

import dataclasses
import datetime
import operator
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.tree_util import GetAttrKey


class Axis(NamedTuple):
    """What a container knows about one of its axes."""

    labels: Any  # a pandas index or another sequence, or None
    kind: Literal["index", "columns", "dimension", "keys"] = "keys"
    name: Any = None  # a list, if the labels are tuples
    is_default: bool = False  # the library has only numbered the entries


@dataclasses.dataclass(frozen=True, eq=False)
class Groups:
    """A table's sorted labels, hashable so that they can ride in a pytree's structure."""

    values: np.ndarray
    columns: tuple[Any, ...] = ()  # their names, if the labels came from several

    def __hash__(self) -> int:
        return hash(len(self.values))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Groups) or self.columns != other.columns:
            return False
        return np.array_equal(self.values, other.values)


@dataclasses.dataclass(frozen=True)
class Names:
    """Those of a result. The labels of its problems do not tell two pytrees apart."""

    terms: tuple[Hashable, ...] | None = None
    groups: Groups | None = None
    problems: tuple[Axis | None, ...] = dataclasses.field(default=(), compare=False)

    def axes(self, batch: tuple[int, ...]) -> list[Axis | None]:
        """One for each batch axis. They line up from the right, where their lengths still fit."""
        own = [*[None] * len(batch), *self.problems][len(self.problems) :]
        if self.groups is not None and batch and own[-1] is None:
            own[-1] = Axis(self.groups.values, name="group")
        return [
            axis if axis is None or axis.labels is None or len(axis.labels) == size else None
            for axis, size in zip(own, batch, strict=True)
        ]

    def as_seen_with(self, arrays: Any) -> "Names":
        """A trace serves all pytrees that are alike, so it must not know their problems' labels."""
        if self.problems and any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves(arrays)):
            return dataclasses.replace(self, problems=())
        return self


def named_pytree[T](cls: type[T]) -> type[T]:
    """As `register_dataclass`, for a class whose static fields come last and end with `Names`."""
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    arrays = [field.name for field in fields if not field.metadata.get("static")]
    children, static = operator.attrgetter(*arrays, "__class__"), fields[len(arrays) :]

    def flatten(self: T) -> tuple[Any, Any]:
        return children(self)[:-1], (cls, *(getattr(self, field.name) for field in static))

    def with_keys(self: T) -> tuple[Any, Any]:
        values, rest = flatten(self)
        return list(zip(map(GetAttrKey, arrays), values, strict=True)), rest

    def unflatten(rest: Any, values: Any) -> T:
        return rest[0](*values, *rest[1:-1], rest[-1].as_seen_with(values))  # type: ignore[no-any-return]

    jax.tree_util.register_pytree_with_keys(cls, with_keys, unflatten, flatten)
    return cls


def is_missing(label: Any) -> bool:
    """NaN, or pandas' NA or NaT."""
    return (
        type(label).__name__ in ("NAType", "NaTType") or isinstance(label, float) and label != label
    )


def _key(label: Any) -> Hashable:
    """Equal for equal labels. Times have many types, units and zones, which do not hash alike."""
    if isinstance(label, tuple):
        return tuple(map(_key, label))
    if is_missing(label):
        return None  # so that one equals another
    if isinstance(label, datetime.date | datetime.timedelta):
        if hasattr(label, "asm8"):  # pandas keeps nanoseconds
            label = label.asm8
        elif isinstance(label, datetime.datetime) and label.tzinfo:
            label = np.datetime64(label.astimezone(datetime.UTC).replace(tzinfo=None))
        else:
            label = (np.datetime64 if isinstance(label, datetime.date) else np.timedelta64)(label)
    if isinstance(label, np.datetime64 | np.timedelta64):
        seconds = label.astype(f"{label.dtype.kind}8[s]")
        rest = (label - seconds).astype("m8[ns]")
        return label.dtype.kind, int(seconds.astype(np.int64)), int(rest.astype(np.int64))
    return label  # type: ignore[no-any-return]


def _keys(labels: Iterable[Any]) -> Iterator[Hashable]:
    is_plain = isinstance(labels, np.ndarray) and (
        labels.dtype.kind in "biuU" or labels.dtype.kind == "f" and not np.isnan(labels).any()
    )
    return iter(labels.tolist()) if is_plain else map(_key, labels)  # type: ignore[attr-defined]


def same(a: Any, b: Any) -> bool:
    """Whether two sequences have equal labels in the same order."""
    if a is b or (hasattr(a, "equals") and a.equals(b)):
        return True
    return len(a) == len(b) and all(
        x is y or x == y for x, y in zip(_keys(a), _keys(b), strict=True)
    )


def positions(wanted: Any, among: Any) -> np.ndarray:
    """The place of each wanted label, or −1."""
    place = {key: i for i, key in enumerate(_keys(among))}
    return np.fromiter((place.get(key, -1) for key in _keys(wanted)), np.intp, len(wanted))


def are_shuffled(a: Any, b: Any) -> bool:
    """Whether two lists of the names of columns or levels have the same ones in another order."""
    are_lists = isinstance(a, list | tuple) and isinstance(b, list | tuple)
    return are_lists and list(a) != list(b) and len(set(a)) == len(a) and set(a) == set(b)


def repeats(labels: Any) -> bool:
    return len(set(_keys(labels))) < len(labels)


def listed(labels: Iterable[Any]) -> str:
    """A few of them, for a message."""
    some = [
        repr(x.item() if isinstance(x, np.str_ | np.number) else x)
        for x, _ in zip(labels, range(6), strict=False)
    ]
    return ", ".join(some[:5] + ["…"] * (len(some) > 5))
