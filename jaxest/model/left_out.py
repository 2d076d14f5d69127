"""How well each row is predicted by the others.

One fit gives that in closed form, by dividing by 1 − leverage. Where that difference or the rest of
the residual sum cancels, the problem is fitted again without the row. Leverages sum to at most p,
so few rows need it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest.core.arrays import abs2, finite, hermitian, joined, namespace, or_nan
from jaxest.core.batches import if_any
from jaxest.core.compress import whitened
from jaxest.core.primitive import equally_varying
from jaxest.core.product import matmul, matvec
from jaxest.core.segments import Segments, Tiling
from jaxest.core.sums import length
from jaxest.core.types import used, weighted
from jaxest.covariance import is_correlated
from jaxest.inference import members
from jaxest.inference.estimate import Estimate
from jaxest.inputs.problem import Options, Problem, row_part, run_problem
from jaxest.model import groups
from jaxest.model.estimates import estimate
from jaxest.model.rows import whitened_rows
from jaxest.model.wide.error import Wide
from jaxest.status import has_estimate


class LeaveOneOut(NamedTuple):
    """What `leave_one_out` returns. All but `status` have an entry per row.

    >>> jaxest.leave_one_out(np.ones((4, 1)), [1, 2, 3, 6]).leverage
    array([0.25, 0.25, 0.25, 0.25])
    """

    leverage: Array
    """The row's weight in its own fitted value, from 0 to 1, and 0 if it is excluded.

    In general it is the share of `variance` that the error of the coefficients accounts for.
    """
    residual: Array
    """y less its prediction from the other rows. NaN if it is excluded or they have none."""
    variance: Array
    """That of `residual`, or inf. A scale that is estimated comes from the other rows too."""
    status: Array
    """The `Status` of each problem, with all its rows."""


class Own(NamedTuple):
    """What each row adds to the others: a row of unit noise, which is `size` times its own."""

    X: Array
    y: Array
    size: Array  # (..., n), and 0 where it is excluded
    whitened: tuple[Array, Array]  # X and y
    directions: Array | None  # under correlated noise, X is directionsᴴ @ the whitened X


class Seen(NamedTuple):
    """A fit as each of those rows sees it, at unit noise."""

    residual: Array
    variance: Array  # of the prediction
    level: Array  # of the noise, or NaN
    rss_root: Array
    dof: Array
    live: Array  # 1, or NaN


def of_batch(problem: Problem, options: Options, estimate_scale: bool) -> LeaveOneOut:
    def first(rows: Array) -> Array:
        return rows & (namespace(rows).cumsum(rows, axis=-1) == 1)

    fit = functools.partial(estimate, options=options, estimate_scale=estimate_scale)
    return _left_out(problem, options, fit, _seen, first)


def of_table(
    problem: Problem,
    codes: Array,
    segments: Segments,
    tiling: Tiling,
    options: Options,
    estimate_scale: bool,
) -> LeaveOneOut:
    xp, count = namespace(codes), len(segments.sizes)

    def fit(rows: Problem) -> Estimate:
        whole = groups.compressed(rows, codes, segments, tiling, options)
        return run_problem(estimate, groups.with_arguments(whole, problem), options, estimate_scale)  # type: ignore[no-any-return]

    def in_group(fit: Estimate, rows: Array) -> Seen:
        return Seen._make(xp.broadcast_arrays(*_seen(fit, rows[..., :-1], rows[..., -1])))

    def seen(fit: Estimate, X: Array, y: Array) -> Seen:
        rows = joined([X, y[..., None]], -1)
        return members.by_group(fit, rows, codes.clip(max=count - 1), in_group)  # type: ignore[no-any-return]

    def first(rows: Array) -> Array:
        in_order, starts = rows[..., segments.order], xp.cumsum(segments.sizes) - segments.sizes
        before = xp.cumsum(in_order, axis=-1) - in_order
        own_start = starts.take(codes[segments.order], mode="clip")
        is_first = in_order & (before == before.take(own_start, -1, mode="clip"))
        return is_first[..., xp.argsort(segments.order)]  # type: ignore[no-any-return]

    return _left_out(row_part(problem), options, fit, seen, first)


def _own(problem: Problem, options: Options) -> Own:
    xp, rows, n = namespace(problem.X), whitened_rows(problem, options).rows, problem.X.shape[-2]
    X, root, _ = whitened(rows.X, rows)
    y = weighted(root, finite(used(root, rows.y.astype(rows.dtype, copy=False))))
    if not is_correlated(problem.noise):
        return Own(X, y, xp.ones(n, X.real.dtype) if root is None else root, (X, y), None)
    identity = xp.eye(n, dtype=options.dtype)[(None,) * (X.ndim - 2)]
    units = problem._replace(X=identity, y=None, where=rows.mask)
    W = finite(whitened_rows(units, options._replace(omit_nan=False)).rows.X)
    size = length(W.mT)
    U = W / xp.where(size > 0, size, 1)[..., None, :]
    return Own(matmul(hermitian(U), X), matvec(hermitian(U), y), size, (X, y), U)


def _seen(fit: Estimate, X: Array, y: Array) -> Seen:
    xp, (level, known) = namespace(X), members.noise_level(fit)
    rss_root = fit.residual_norm if fit.scale_is_estimated else level
    live = or_nan(xp.ones_like(level), has_estimate(fit.status))
    shared = or_nan(level, known), finite(rss_root), fit.dof, live
    variance = members.unmarked_variances(fit.uncertainty, X, 1.0)
    variance = xp.where(fit.uncertainty.undetermined(X), np.inf, variance)
    return Seen(y - matvec(X, finite(fit.coef)), variance, *(a[..., None] for a in shared))


def _slack(fit: Estimate, seen: Seen, own: Own, mean: Array | None) -> tuple[Array, Array, Array]:
    """1 − leverage, the residual, and where the first has lost too many digits."""
    eps = np.finfo(fit.rss.dtype).eps
    if not isinstance(fit.uncertainty, Wide):
        slack = 1 - finite(seen.variance)
        return slack, seen.residual, slack < eps**0.25
    # With more columns than rows, every row may have a leverage near 1.
    (N, W), (X, y) = fit.uncertainty.complement(), own.whitened
    misfit = matvec(N, y if mean is None else y - matvec(X, finite(mean)))
    N, W = (a if own.directions is None else matmul(a, own.directions) for a in (N, W))
    slack = abs2(N).sum(-2)
    return slack, matvec(hermitian(N), misfit), slack <= eps**0.5 * abs2(W).sum(-2)


def _left_out(
    problem: Problem,
    options: Options,
    fit: Callable[[Problem], Estimate],
    seen_by: Callable[[Estimate, Array, Array], Seen],
    first: Callable[[Array], Array],
) -> LeaveOneOut:
    """`first` keeps the first of the marked rows in each problem."""
    xp, whole, own = namespace(problem.X), fit(problem), _own(problem, options)
    seen, (n, p) = seen_by(whole, own.X, own.y), problem.X.shape[-2:]
    live, in_use = seen.live == 1, (seen.live == 1) & (own.size > 0)
    slack, residual, doubtful = _slack(whole, seen, own, problem.prior_mean)
    slack = xp.where(doubtful | (own.size == 0), 1, slack)
    level, known = finite(seen.level), ~xp.isnan(seen.level)
    if whole.scale_is_estimated:
        rest = 1 - abs2(residual / xp.where(seen.rss_root > 0, seen.rss_root, 1)) / slack
        known, lost = known & (seen.dof > 1), rest < np.finfo(rest.dtype).eps ** 0.25
        level = seen.rss_root * xp.sqrt(xp.where(lost, 1, rest) / (seen.dof - 1).clip(min=1))
        doubtful = doubtful | (lost & known)

    def without_a_row(state: Any) -> Any:
        waiting, *results = state
        row = first(waiting)
        kept = ~row if problem.where is None else problem.where & ~row
        new = seen_by(fit(problem._replace(where=kept)), own.X, own.y)
        slack = xp.where(xp.isfinite(new.variance), 1 / (1 + finite(new.variance)), 0)
        values = slack, new.residual, finite(new.level), ~xp.isnan(new.level)
        return [waiting & ~row, *map(functools.partial(xp.where, row), values, results)]

    state = [
        xp.broadcast_to(doubtful & in_use, residual.shape),
        slack,
        residual / slack,
        level,
        known,
    ]
    if xp is np:
        while state[0].any():
            state = without_a_row(state)
    else:  # a loop of a fixed length has a derivative

        @jax.checkpoint
        def step(state: Any, _: None) -> Any:
            return if_any(state[0], without_a_row, lambda same: same, state), None

        few = own.directions is None and not isinstance(whole.uncertainty, Wide)
        start = equally_varying(jnp.broadcast_arrays(*state))
        state = lax.scan(step, start, length=min(n, p + 2 + p // 16) if few else n)[0]
    _, slack, residual, level, known = state

    predicted, size = in_use & (slack > 0), xp.where(own.size > 0, own.size, 1)
    variance = or_nan((level / size) ** 2 / xp.where(slack > 0, slack, 1), in_use & known)
    return LeaveOneOut(
        or_nan(xp.where(slack > 0.5, finite(seen.variance), 1 - slack), live),
        or_nan(residual / size, predicted),
        xp.where(in_use & ~predicted, np.inf, variance),
        whole.status,
    )
