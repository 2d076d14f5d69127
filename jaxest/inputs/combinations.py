"""What the methods of a fit take: new rows, and contrasts."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxest.host.stored import Stored
from jaxest.inputs.containers import Labelled, read
from jaxest.inputs.frames import is_a
from jaxest.inputs.labels import Axis
from jaxest.inputs.matching import ROWS, TERMS, Matcher


def new_rows(X: Any, p: int, match: Matcher) -> Any:
    """(..., m, p), with NaN where it is masked."""
    terms = match.axis(TERMS)
    item = match("X", read("X", X, terms and terms.labels), ROWS, TERMS, subset="used")
    return _checked("X", item, p, 2)


def contrasts(name: str, value: Any, p: int, match: Matcher) -> tuple[Any, Axis | None]:
    """(p,) or (..., q, p), and the labels of those q. A term's name stands for its coefficient."""
    labels, terms = None, match.axis(TERMS)
    if (
        isinstance(value, np.ndarray) or is_a(value, "pandas", "Index")
    ) and value.dtype.kind in "OUT":
        value = value.tolist()
    if _is_name(value, terms):
        value = {value: 1}
    elif isinstance(value, list | tuple) and any(
        _is_name(v, terms) or isinstance(v, Mapping) for v in value
    ):
        labels = Axis(value) if all(isinstance(v, str) for v in value) else None
        value = [vector(name, one, p, match) for one in value]
    item = read(name, value)
    item = match(name, item, *(None, TERMS)[-len(item.shape) :], subset="given")
    return _checked(name, item, p, 1), item.axes[-2] if len(item.axes) > 1 else labels


def vector(name: str, value: Any, p: int, match: Matcher) -> Any:
    if (array := contrasts(name, value, p, match)[0]).ndim > 1:
        raise ValueError(
            f"Each part of {name} must be one contrast, but one has shape {array.shape}."
        )
    return array


def _is_name(value: Any, terms: Axis | None) -> bool:
    is_tuple = isinstance(value, tuple) and any(isinstance(part, str) for part in value)
    return isinstance(value, str) or (is_tuple and terms is not None and value in terms.labels)


def _checked(name: str, item: Labelled, p: int, least_axes: int) -> Any:
    if len(item.shape) < least_axes or item.shape[-1] != p:
        raise ValueError(
            f"{name} must have shape (..., m, {p}), with the fit's {p} columns, but it has "
            f"shape {item.shape}."
            + (
                f" For one row, pass {name}[None], or a frame of one row."
                if item.shape == (p,)
                else ""
            )
        )
    array = item.filled()
    return np.asarray(array) if isinstance(array, Stored) else array
