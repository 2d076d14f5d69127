"""What the methods of a fit take: new rows, and contrasts."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxest.host.stored import Stored
from jaxest.inputs.containers import Labelled, read
from jaxest.inputs.labels import Axis
from jaxest.inputs.matching import ROWS, TERMS, Matcher


def new_rows(X: Any, p: int, match: Matcher) -> Any:
    """(..., m, p), with NaN where it is masked."""
    terms = match.axis(TERMS)
    item = match("X", read("X", X, terms and terms.labels), ROWS, TERMS, subset="used")
    return _checked("X", item, p, 2)


def contrasts(name: str, value: Any, p: int, match: Matcher) -> tuple[Any, Axis | None]:
    """(p,) or (..., q, p), and the labels of those q. A term's name stands for its coefficient."""
    labels = None
    if isinstance(value, str):
        value = {value: 1}
    elif isinstance(value, list | tuple) and any(isinstance(v, str | Mapping) for v in value):
        labels = Axis(value) if all(isinstance(v, str) for v in value) else None
        value = [contrasts(name, one, p, match)[0] for one in value]
    item = read(name, value)
    item = match(name, item, *(None, TERMS)[-len(item.shape) :], subset="given")
    return _checked(name, item, p, 1), item.axes[-2] if len(item.axes) > 1 else labels


def _checked(name: str, item: Labelled, p: int, least_axes: int) -> Any:
    if len(item.shape) < least_axes or item.shape[-1] != p:
        raise ValueError(
            f"{name} must have shape (..., m, {p}), with the fit's {p} columns, but it has "
            f"shape {item.shape}."
            + (f" For one row, pass {name}[None]." if item.shape == (p,) else "")
        )
    array = item.filled()
    return np.asarray(array) if isinstance(array, Stored) else array
