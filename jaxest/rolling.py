"""Least squares in a sliding window."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike

from jaxest.core.arrays import finite
from jaxest.core.compress import augmented, root_weights
from jaxest.core.types import used, weighted
from jaxest.core.windows import window_rows
from jaxest.covariance import Covariance, Isotropic
from jaxest.estimators import Scale, split_scale
from jaxest.fit import Fit
from jaxest.host.arrays import is_jax
from jaxest.host.dispatch import run
from jaxest.inputs.checks import NanPolicy, check, check_count, refuse_correlated
from jaxest.inputs.problem import Census, Options, Problem, batch_ndims, unrounded
from jaxest.model import estimates
from jaxest.model import groups as grouping
from jaxest.model.noise import whitened_rows
from jaxest.status import Status, describe, flag, warn

STRETCH = 1 << 20  # elements of the windows' rows that one piece of a long NumPy series forms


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
        fit = _along_series(problem, np.arange(n) == 0, *static)
    else:
        if any(jax.tree.leaves(batch_ndims(problem))):
            raise ValueError(
                "With groups=, rolling takes one scale and one isotropic noise for all."
            )
        order = table.segments.order
        xp = jnp if is_jax((problem, order)) else np
        codes = xp.asarray(table.codes)[order]
        starts = xp.concatenate([xp.ones(1, bool), codes[1:] != codes[:-1]])
        fit = _along_series(
            _at_rows(problem, lambda x, axis: xp.take(x, order, axis)), starts, *static
        )
        back = xp.argsort(order)
        fit = jax.tree.map(lambda x: x[back], fit)
    if isinstance(fit.status, np.ndarray):
        warn(describe(np.where(fit.status == Status.NO_DATA, 0, fit.status)))
    return fit


def _at_rows(problem: Problem, function: Any) -> Problem:
    """With `function(array, row axis)` in place of each array that has an entry per row."""
    rows = grouping.row_part(problem)
    rows = jax.tree.map(function, rows, batch_ndims(rows))
    return rows._replace(noise=rows.noise or problem.noise, scale=problem.scale)


def _along_series(
    problem: Problem, starts: Any, options: Options, window: int, *static: Any
) -> Fit:
    """A long NumPy series goes in overlapping pieces, which bound the memory and fit the cache."""
    n, p = problem.X.shape[-2:]
    length = min(n, max(8 * window, STRETCH // (2 * (p + 2) ** 2)))

    def piece(start: int, length: int) -> Fit:
        part = (
            problem
            if length == n
            else _at_rows(
                problem, lambda x, axis: x[(slice(None),) * axis + (slice(start, start + length),)]
            )
        )
        operands, work = (part, starts[start : start + length]), 4 * length * (p + 2) ** 2
        return run(
            _windows,
            operands,
            (batch_ndims(part), 0),
            options,
            window,
            *static,
            work=work,
            traced=True,
        )

    if length == n or not isinstance(problem.y, np.ndarray) or is_jax((problem, starts)):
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


def _windows(problem: Problem, starts: Array, options: Options, *static: Any) -> Fit:
    return unrounded(problem, _fit_windows, options, starts.ravel(), *static)


def _fit_windows(
    problem: Problem, options: Options, starts: Array, window: int, min_nobs: int, estimate: bool
) -> Fit:
    compressed = _compressed(problem, starts, options, window, min_nobs)
    fit = estimates.least_squares(compressed, options._replace(omit_nan=False, axis=-1), estimate)
    batch = fit.status.shape
    return jax.tree.map(lambda x: jnp.broadcast_to(x, batch + x.shape[len(batch) :]), fit)


def _compressed(
    problem: Problem, starts: Array, options: Options, window: int, min_nobs: int
) -> Problem:
    """One problem per window."""
    whitened = whitened_rows(problem, options)
    rows, n = whitened.rows, len(starts)
    root, status = root_weights(rows)
    A, column = augmented(rows), None if root is None else root[..., None]
    A = used(column, jnp.concatenate([A, jnp.ones_like(A[..., :1])], axis=-1))
    status = jnp.maximum(status, flag(~jnp.isfinite(A).all(-1), Status.NONFINITE))
    A = jnp.vectorize(lambda A: window_rows(A, starts, window), signature="(n,m)->(n,k,m)")(
        weighted(column, finite(A))
    )

    index = jnp.arange(n)
    first = jnp.maximum(index - window + 1, jax.lax.cummax(jnp.where(starts, index, 0)))

    def count(marked: Array) -> Array:
        totals = jnp.cumsum(marked, axis=-1, dtype=jnp.int32)
        return totals - (totals - marked)[..., first]

    w = rows.weight()
    nobs = jnp.broadcast_to(index - first + 1 if w is None else count(w != 0), status.shape).astype(
        jnp.int32
    )
    faults = [
        flag(count(status == fault.value) > 0, fault)
        for fault in (Status.NONFINITE, Status.INVALID_COVARIANCE)
    ]
    status = jnp.where(nobs < min_nobs, jnp.int8(Status.NO_DATA.value), jnp.maximum(*faults))
    return Problem(
        A[..., :-2],
        A[..., -2],
        noise=None if whitened.variance is None else Isotropic(whitened.variance[..., None]),
        scale=None if problem.scale is None else problem.scale[..., None],
        census=Census(nobs, jnp.zeros((1,) * nobs.ndim, A.real.dtype), status),
        constant=A[..., -1],
    )
