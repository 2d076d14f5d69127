"""Results as tables, with a row per problem and term."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxest.inputs.labels import Axis

SHOWN = 12  # rows and columns of a printed table


def concrete(array: Any) -> np.ndarray:
    if isinstance(array, jax.core.Tracer):
        raise TypeError("to_frame needs values, which jit, vmap and grad hide. Call it outside.")
    return np.asarray(array)


def to_frame(columns: Mapping[str, Any], problems: list[Axis | None], terms: Axis | None) -> Any:
    """The columns broadcast to the problems' axes, and then to one of `terms` if there is one."""
    try:
        import pandas as pd
    except ImportError as error:
        raise ImportError("to_frame needs pandas. Run: pip install pandas") from error
    arrays = dict(zip(columns, np.broadcast_arrays(*map(concrete, columns.values())), strict=True))
    shape = arrays["pvalue"].shape
    count = math.prod(shape[: len(problems)])
    arrays["qvalue"] = _qvalues(arrays["pvalue"].reshape(count, 1 if terms is None else shape[-1]))

    unnamed = ["problem"] if len(problems) == 1 else [f"problem_{i}" for i in range(len(problems))]
    axes = [
        Axis(None, name=name) if axis is None else axis._replace(name=axis.name or name)
        for axis, name in zip(problems, unnamed, strict=True)
    ] + ([] if terms is None else [terms])
    levels: list[Any] = []
    codes: list[Any] = []
    names: list[Any] = []
    places: Any = np.indices(shape, sparse=True)
    for axis, size, place in zip(axes, shape, places, strict=True):
        index = pd.RangeIndex(size) if axis.labels is None else axis.labels
        if isinstance(axis.name, list):
            index = pd.MultiIndex.from_tuples(list(index), names=axis.name)
        else:
            index = pd.Index(index, name=axis.name, tupleize_cols=False)
        index = index if index.nlevels > 1 else pd.MultiIndex.from_arrays([index])
        codes += [np.broadcast_to(own[place], shape).ravel() for own in index.codes]
        levels, names = levels + list(index.levels), names + list(index.names)
    index = pd.MultiIndex(levels, codes, names=names, verify_integrity=False) if levels else None
    index = index.get_level_values(0) if index is not None and len(levels) == 1 else index
    return pd.DataFrame({name: array.ravel() for name, array in arrays.items()}, index)


def _qvalues(pvalues: np.ndarray) -> np.ndarray:
    """Benjamini–Hochberg down each column, over the entries that are not NaN."""
    from scipy.stats import false_discovery_control  # slow to import

    qvalues = np.full_like(pvalues, np.nan)
    for own, result in zip(pvalues.T, qvalues.T, strict=True):
        if (known := ~np.isnan(own)).any():
            result[known] = false_discovery_control(own[known].astype(float))
    return qvalues


def as_text(heads: Sequence[Any], labels: Sequence[Any], values: Any, rows: int) -> str:
    """`labels` and `values` are the first of that many rows."""
    more = ["…"] * (len(heads) > SHOWN)
    cells = [["", *map(str, heads[:SHOWN]), *more]] + [
        [str(label), *(f"{value:.4g}" for value in own[:SHOWN]), *more]
        for label, own in zip(labels[:SHOWN], values, strict=False)
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for first, *rest in cells
    ]
    return "\n".join(lines + ["…"] * (rows > SHOWN))
