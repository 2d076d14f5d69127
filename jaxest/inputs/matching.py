"""Match the labels of a call's arguments, or refuse them. None is ever ignored.

Each axis of an argument has a role: the rows, the terms, or a batch axis, which is a negative
number. The first labels in a role are its reference. Terms and problems are then put in that order.
Rows must be in it already, since their order can have a meaning.
"""

import itertools
from collections.abc import Hashable
from typing import Any

import numpy as np

from jaxest.host.stored import Stored
from jaxest.inputs.containers import Labelled
from jaxest.inputs.labels import Axis, Groups, Names, are_shuffled, listed, positions, repeats, same

ROWS, TERMS = "rows", "columns"
Role = str | int | None  # None is an axis that nothing else shares


class Matcher:
    def __init__(self, known: Names | None = None, batch: Any = (), owner: str = "") -> None:
        """`known` are the names of the `owner`, a result that the arguments must fit."""
        self.references: dict[Role, tuple[str, Axis]] = {}
        self.dimensions: dict[Hashable, tuple[str, Role]] = {}
        self.groups: Groups | None = None
        self.sources = "X", "y", "groups", "other", owner
        if known is not None:
            if known.terms is not None:
                self.references[TERMS] = owner, Axis(known.terms)
            self(owner, Labelled(None, None, tuple(known.axes(batch))))

    def with_groups(self, groups: Groups, name: Any) -> None:
        self.groups, self.references[-1] = groups, ("groups", Axis(groups.values, name=name))

    def axis(self, role: Role) -> Axis | None:
        return self.references[role][1] if role in self.references else None

    def names(self) -> Names:
        if not self.references:
            return Names()
        source, axis = self.references.get(TERMS, ("", Axis(None)))
        terms = None if source not in self.sources or axis.is_default else axis.labels
        first = min((role for role in self.references if isinstance(role, int)), default=0)
        # Where the problems themselves have no labels, another argument's would be a guess.
        found = (self.references.get(role, ("", None)) for role in range(first, 0))
        problems = tuple(axis if source in self.sources else None for source, axis in found)
        return Names(None if terms is None else tuple(terms), self.groups, problems)

    def __call__(
        self, name: str, item: Labelled, *core: Role, before: int = 0, subset: str = ""
    ) -> Labelled:
        """The item in the references' order. Its batch axes come `before` so many of the call's.

        With `subset` as "given", terms that it lacks are 0. As "used", it may have further ones.
        """
        if len(item.axes) < max(1, len(core)):
            return item
        roles = *range(len(core) - len(item.axes) - before, -before), *core
        for i, (axis, role) in enumerate(zip(item.axes, roles, strict=True)):
            if axis is not None and role is not None:
                self._check_dimension(name, axis, role)
                if (index := self._index(name, axis, role, subset)) is not None:
                    item = _taken(item, index, i)
        return item

    def _check_dimension(self, name: str, axis: Axis, role: Role) -> None:
        if axis.kind != "dimension":
            return
        other, first = self.dimensions.setdefault(axis.name, (name, role))
        if first != role:
            raise ValueError(
                f"The dimension {axis.name!r} is {_place(first)} of {other}, but {_place(role)} of "
                f"{name}. Call jaxest.xarray, which matches dimensions by name."
            )

    def _index(self, name: str, axis: Axis, role: Role, subset: str) -> np.ndarray | None:
        """Where the axis has each label of the reference, unless they are in order."""
        other, reference = self.references.get(role, (name, None))
        if reference is None or reference.labels is None or _only_numbered(reference, axis, role):
            if role == TERMS and axis.kind == "keys" and name != "X" and axis.labels is not None:
                raise ValueError(
                    f"{name} names columns, but X had no names. Pass X as a frame, or {name} as "
                    "an array."
                )
            if axis.labels is not None or reference is None:
                self.references[role] = name, axis
            return None
        wanted, given = reference.labels, axis.labels
        if are_shuffled(reference.name, axis.name):
            raise ValueError(
                f"{other} is labelled by {list(reference.name)}, but {name} by {list(axis.name)}. "
                "Put those in one order."
            )
        if given is None or _only_numbered(axis, reference, role) or same(wanted, given):
            return None
        if role == ROWS:
            if len(wanted) != len(given):  # which the check of shapes reports
                return None
            what = "coordinates" if axis.kind == reference.kind == "dimension" else "pandas indexes"
            what = what if {axis.kind, reference.kind} <= {"index", "dimension"} else "labels"
            raise ValueError(
                f"{other} and {name} have different {what} on their rows: {listed(wanted)} and "
                f"{listed(given)}. Put them in one order, such as with .loc or .sel, or pass "
                f"{name}.to_numpy() to match them by position."
            )
        if name in ("weights", "where") and axis.kind == "columns" and len(given) == 1:
            return None  # a lone column's name says what it holds

        index, unknown = positions(wanted, given), positions(given, wanted) < 0
        what = "columns" if role == TERMS else "problems"
        if repeats(wanted) or repeats(given):
            raise ValueError(f"{name} and {other} have different {what}, and a label repeats.")
        may_have_more = subset == "used" if role == TERMS else other == "groups"
        if unknown.any() and not may_have_more:
            extra = listed(itertools.compress(given, unknown))
            cause = f"has the {what} {extra}, but those of {other} are {listed(wanted)}"
        elif (index < 0).any() and not (role == TERMS and subset == "given"):
            cause = f"lacks the {what} {listed(itertools.compress(wanted, index < 0))} of {other}"
        else:
            return index
        raise ValueError(f"{name} {cause}. To match by position, pass an array.")


def _only_numbered(axis: Axis, other: Axis, role: Role) -> bool:
    """A library's own numbers count between indexes of rows, or beside the same ones shuffled."""
    if not axis.is_default or other.labels is None:
        return False
    if other.is_default or other.kind == "dimension":
        return True
    if role == ROWS and axis.kind == other.kind == "index":
        return False
    as_long = len(other.labels) == len(axis.labels)
    return not (as_long and (positions(other.labels, axis.labels) >= 0).all())


def _place(role: Role) -> str:
    return f"the {role}" if isinstance(role, str) else f"batch axis {role}"


def _taken(item: Labelled, index: np.ndarray, axis: int) -> Labelled:
    def take(array: Any) -> Any:
        if isinstance(array, Stored) and (index >= 0).all():
            return array.taken(index, axis)
        array = np.asarray(array) if isinstance(array, Stored) else array
        taken = array[(slice(None),) * axis + (index,)]
        present = (index >= 0).reshape(-1, *[1] * (array.ndim - axis - 1))
        return taken if present.all() else taken * present

    return item.mapped(take, item.axes)
