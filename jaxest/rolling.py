"""Least squares in a sliding window."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike

from jaxest.core.arrays import namespace
from jaxest.core.batches import per_problem
from jaxest.core.compress import whitened
from jaxest.core.types import Rows
from jaxest.core.windows import Series, chunked, unchunked, windows
from jaxest.covariance import Covariance
from jaxest.covariance.noise import Whitened
from jaxest.estimators import Scale, split_scale
from jaxest.fit import Fit
from jaxest.host.arrays import is_jax
from jaxest.host.dispatch import run
from jaxest.inference.estimate import Estimate
from jaxest.inputs.checks import NanPolicy, check, check_count, refuse_correlated
from jaxest.inputs.labels import Axis, Names
from jaxest.inputs.problem import Options, Problem, batch_ndims, row_part
from jaxest.model import estimates
from jaxest.model import groups as grouping
from jaxest.model.rows import whitened_rows
from jaxest.status import Status, describe, flag, warn

NO_GROUP = -1


def rolling(
    X: ArrayLike,
    y: ArrayLike,
    *,
    window: int | None,
    min_nobs: int | None = None,
    weights: ArrayLike | None = None,
    noise: Covariance | ArrayLike | None = None,
    where: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
    axis: int = -1,
    scale: Scale = None,
    groups: Any = None,
    num_groups: int | None = None,
) -> Fit:
    """`wls` on rows t − window + 1 to t, for every row t. `coef` is shaped `(..., n, p)`.

    The cost per window does not grow with its length, and a row that has left it leaves no trace.
    The other arguments are those of `wls`, and the noise must be uncorrelated.

    Args:
        window: The window's length in rows, excluded ones among them. None is all rows so far.
        min_nobs: A window with fewer rows in use is NaN, with the status NO_DATA and no warning.
            By default it is `window`, or p if that is None.
        groups: Each window holds the last rows of its own group. Results keep the table's order.

    >>> jaxest.rolling(np.ones((4, 1)), [1, 3, 5, 9], window=2).coef[:, 0]
    array([nan,  2.,  4.,  7.])
    """
    window = None if window is None else check_count("window", window)
    scale, estimate = split_scale(scale, noise)
    given = Problem(X, y, weights, where, noise, scale=scale)
    problem, options, names, row_labels, _ = call = check(
        given, nan_policy, axis, ("y",), groups, num_groups, min_nobs
    )
    refuse_correlated(problem, "rolling")
    table, (n, p) = grouping.table_of(call), problem.X.shape[-2:]
    if n == 0:
        raise ValueError("rolling needs at least one row, but X has none.")
    min_nobs = options.min_nobs or window or p
    if window is not None and min_nobs > window:
        raise ValueError(f"min_nobs={min_nobs} can never be met in a window of {window} rows.")
    static = options, min(window or n, n), min_nobs, estimate

    if table is None:
        fit, series = _along_series(problem, None, *static), names.problems
    else:
        fit, series = _in_table(problem, table, *static), names.problems[:-1]
    if isinstance(fit.status, np.ndarray):
        warn(describe(np.where(fit.status == Status.NO_DATA, 0, fit.status)))
    return Fit(fit, -1, Names(names.terms, None, (*series, row_labels or Axis(None, name="row"))))


def _in_table(problem: Problem, table: grouping.Table, *static: Any) -> Estimate:
    """With each group's rows side by side, and then back in the table's order."""
    if grouping.batch_of_arguments(problem):
        raise ValueError("With groups=, rolling takes one scale and one isotropic noise for all.")
    order, rows = table.segments.order, row_part(problem)
    xp = jnp if is_jax((problem, order)) else np
    codes = xp.asarray(table.codes)[order]
    codes = xp.where(codes == len(table.segments.sizes), NO_GROUP, codes)
    rows = jax.tree.map(
        lambda x, axis: namespace(x, order).asarray(x).take(order, axis), rows, batch_ndims(rows)
    )
    fit = _along_series(grouping.with_arguments(rows, problem), codes, *static)
    back, axis = xp.argsort(order), fit.status.ndim - 1
    return jax.tree.map(lambda x: x.take(back, axis), fit)  # type: ignore[no-any-return]


def _along_series(problem: Problem, codes: Any, *static: Any) -> Estimate:
    n, p = problem.X.shape[-2:]
    ndims = batch_ndims(problem), None if codes is None else 0
    return run(_windows, (problem, codes), ndims, *static, work=4 * n * (p + 2))  # type: ignore[no-any-return]


def _windows(
    problem: Problem,
    codes: Array | None,
    options: Options,
    window: int,
    min_nobs: int,
    estimate_scale: bool,
) -> Estimate:
    """`codes` gives the group of each row. Those of one group are neighbours."""
    rows, variance, *_ = whitened_rows(problem, options)
    xp, ndim, n = namespace(rows.X), rows.y.ndim - 1, rows.y.shape[-1]
    X, root, X_faults = whitened(rows.X, rows)
    y, _, y_faults = whitened(rows.y[..., None].astype(rows.dtype, copy=False), rows)
    root = xp.ones((1,) * ndim + (n,), rows.dtype) if root is None else root.astype(rows.dtype)
    series = Series(X, y, root[..., None], None if codes is None else codes[..., None])
    nobs, status = _tally(rows, xp.maximum(X_faults, y_faults), codes, window, min_nobs)

    short = windows(series, window).rows()._replace(status=chunked(status))
    variance, scale = (None if a is None else a[..., None, None] for a in (variance, problem.scale))
    fit = estimates.of_rows(Whitened(short, variance, nobs=chunked(nobs)), scale, estimate_scale)
    return jax.tree.map(lambda a: unchunked(a, ndim, n), per_problem(fit, ndim + 2))  # type: ignore[no-any-return]


def _tally(
    rows: Rows, faults: Array, codes: Array | None, window: int, min_nobs: int
) -> tuple[Array, Array]:
    """Each window's number of rows in use, and the status that its rows give it."""
    xp, w = namespace(rows.X), rows.weight()
    stop = xp.arange(1, rows.y.shape[-1] + 1, dtype=np.int32)
    start = xp.maximum(stop - window, 0)
    if codes is not None:
        group_starts = xp.where(codes != xp.roll(codes, 1), stop - 1, 0).ravel()
        start = xp.maximum(start, xp.maximum.accumulate(group_starts))

    def count(marked: Array) -> Array:
        totals = xp.cumsum(marked, axis=-1, dtype=np.int32)
        return totals - (totals - marked).take(start, -1)

    nobs = (stop - start).reshape((1,) * (rows.y.ndim - 1) + (-1,)) if w is None else count(w != 0)
    status = flag(nobs < min_nobs, Status.NO_DATA)
    if xp is not np or faults.any():
        for fault in Status.NONFINITE, Status.INVALID_COVARIANCE:
            found = (count(faults == fault.value) > 0) & (nobs >= min_nobs)
            status = xp.maximum(status, flag(found, fault))
    if codes is not None and xp is not np:
        status = xp.maximum(status, grouping.stray_labels(rows, codes == NO_GROUP))
    return nobs, status
