"""Least squares in a sliding window."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike

from jaxest.core.arrays import joined, namespace
from jaxest.core.compress import whitened
from jaxest.core.types import Rows
from jaxest.core.windows import window_rows
from jaxest.covariance import Covariance
from jaxest.estimators import Scale, split_scale
from jaxest.fit import Fit
from jaxest.host.arrays import is_jax
from jaxest.host.dispatch import run
from jaxest.inference.estimate import Estimate
from jaxest.inputs.checks import NanPolicy, check, check_count, refuse_correlated
from jaxest.inputs.problem import Options, Problem, batch_ndims
from jaxest.model import estimates
from jaxest.model import groups as grouping
from jaxest.model.noise import Whitened
from jaxest.model.rows import whitened_rows
from jaxest.status import Status, describe, flag, warn

STRETCH = 1 << 20  # elements of the windows' rows that one piece of a long NumPy series forms
NO_GROUP = -1


def rolling(
    X: ArrayLike,
    y: ArrayLike,
    *,
    window: int,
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
        window: The window's length in rows, excluded ones among them.
        min_nobs: A window with fewer rows in use is NaN, with the status NO_DATA and no warning.
            By default it is `window`.
        groups: Each window holds the last rows of its own group. Results keep the table's order.

    >>> jaxest.rolling(np.ones((4, 1)), [1, 3, 5, 9], window=2).coef[:, 0]
    array([nan,  2.,  4.,  7.])
    """
    window = check_count("window", window)
    min_nobs = window if min_nobs is None else check_count("min_nobs", min_nobs)
    if min_nobs > window:
        raise ValueError(f"min_nobs={min_nobs} can never be met in a window of {window} rows.")
    scale, estimate = split_scale(scale, noise is not None)
    given = Problem(X, y, weights, where, noise, scale=scale)
    problem, options = check(given, nan_policy, axis, required=("y",))
    refuse_correlated(problem, "rolling")
    table = grouping.check(groups, num_groups, problem, y)
    n = problem.X.shape[-2]
    if n == 0:
        raise ValueError("rolling needs at least one row, but X has none.")
    static = options, min(window, n), min_nobs, estimate

    if table is None:
        fit = _along_series(problem, np.zeros(n, np.int32), *static)
    else:
        if any(jax.tree.leaves(batch_ndims(problem))):
            raise ValueError(
                "With groups=, rolling takes one scale and one isotropic noise for all."
            )
        order = table.segments.order
        xp = jnp if is_jax((problem, order)) else np
        codes = xp.asarray(table.codes)[order]
        codes = xp.where(codes == len(table.labels.values), NO_GROUP, codes)
        fit = _along_series(
            _at_rows(
                problem, lambda x, _: x[order] if namespace(order) is np else jnp.asarray(x)[order]
            ),
            codes,
            *static,
        )
        back = xp.argsort(order)
        fit = jax.tree.map(lambda x: x[back], fit)
    if isinstance(fit.status, np.ndarray):
        warn(describe(np.where(fit.status == Status.NO_DATA, 0, fit.status)))
    return Fit(fit, -1)


def _at_rows(problem: Problem, function: Any) -> Problem:
    """With `function(array, row axis)` in place of each array that has an entry per row."""
    rows = grouping.row_part(problem)
    rows = jax.tree.map(function, rows, batch_ndims(rows))
    return rows._replace(noise=rows.noise or problem.noise, scale=problem.scale)


def _along_series(
    problem: Problem, codes: Any, options: Options, window: int, *static: Any
) -> Estimate:
    """A long NumPy series goes in overlapping pieces, which bound the memory and fit the cache."""
    n, p = problem.X.shape[-2:]
    length = min(n, max(8 * window, STRETCH // (2 * (p + 2) ** 2)))

    def piece(start: int, length: int) -> Estimate:
        part = (
            problem
            if length == n
            else _at_rows(
                problem, lambda x, axis: x[(slice(None),) * axis + (slice(start, start + length),)]
            )
        )
        operands, work = (part, codes[start : start + length]), 4 * length * (p + 2) ** 2
        return run(
            _windows,
            operands,
            (batch_ndims(part), 0),
            options,
            window,
            *static,
            work=work,
        )

    if length == n or not isinstance(problem.y, np.ndarray) or is_jax((problem, codes)):
        return piece(0, n)
    whole, done = piece(0, length), length
    axis = whole.status.ndim - 1

    def extended(x: np.ndarray) -> np.ndarray:
        result = np.empty((*x.shape[:axis], n, *x.shape[axis + 1 :]), x.dtype)
        np.moveaxis(result, axis, 0)[:length] = np.moveaxis(x, axis, 0)
        return result

    whole = jax.tree.map(extended, whole)
    while done < n:
        start = min(done - window + 1, n - length)
        for target, new in zip(*map(jax.tree.leaves, (whole, piece(start, length))), strict=True):
            np.moveaxis(target, axis, 0)[done : start + length] = np.moveaxis(new, axis, 0)[
                done - start :
            ]
        done = start + length
    return whole


def _windows(
    problem: Problem, codes: Array, options: Options, window: int, min_nobs: int, estimate: bool
) -> Estimate:
    """`codes` gives the group of each row. Those of one group are neighbours."""
    rows, variance, *_ = whitened_rows(problem, options)
    xp, codes, w = namespace(rows.X), codes.ravel(), rows.weight()
    ones = xp.ones((1,) * (rows.y.ndim - 1) + (len(codes), 1), rows.dtype)
    A, _, status = whitened(joined([rows.X, ones, rows.y[..., None]], -1), rows)

    index = xp.arange(len(codes), dtype=np.int32)
    group_start = xp.maximum.accumulate(xp.where(codes != xp.roll(codes, 1), index, 0))
    first = xp.maximum(index - (window - 1), group_start)

    def count(marked: Array) -> Array:
        """In each window."""
        totals = xp.cumsum(marked, axis=-1, dtype=np.int32)
        return totals - (totals - marked).take(first, -1)

    nobs = (index - first + 1).reshape(ones.shape[:-1]) if w is None else count(w != 0)
    if xp is not np or status.any():
        faults = Status.NONFINITE, Status.INVALID_COVARIANCE
        status = xp.maximum(*(flag(count(status == fault.value) > 0, fault) for fault in faults))
    status = xp.where(nobs < min_nobs, np.int8(Status.NO_DATA.value), status)
    if xp is not np:
        status = xp.maximum(status, grouping.stray_labels(rows, codes == NO_GROUP))

    windows = window_rows(
        Rows(A[..., :-2], A[..., -1], constant=A[..., -2]), first, index + 1, window
    )
    variance, scale = (None if a is None else a[..., None] for a in (variance, problem.scale))
    fit = estimates.of_rows(
        Whitened(windows._replace(status=status), variance, nobs=nobs), scale, estimate
    )
    batch = fit.status.shape
    return jax.tree.map(
        lambda x: (
            x
            if x.shape[: len(batch)] == batch
            else xp.broadcast_to(x, batch + x.shape[len(batch) :])
        ),
        fit,
    )
