"""Leave-one-out cross-validation, without a fit per row."""

from typing import Any

from jaxtyping import ArrayLike

from jaxest.core.arrays import namespace
from jaxest.covariance import Covariance, is_correlated
from jaxest.estimators import Scale, split_scale
from jaxest.inputs.checks import NanPolicy, check, limit_square, require_variance
from jaxest.inputs.eager import checked_once
from jaxest.inputs.problem import Problem, run_problem
from jaxest.model import groups as grouping
from jaxest.model import left_out
from jaxest.model.left_out import LeaveOneOut
from jaxest.status import reported


@checked_once
def leave_one_out(
    X: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    noise: Covariance | ArrayLike | None = None,
    prior: Covariance | ArrayLike | None = None,
    prior_mean: ArrayLike | None = None,
    where: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
    axis: int = -1,
    scale: Scale = None,
    groups: Any = None,
    num_groups: int | None = None,
) -> LeaveOneOut:
    """Each row's leverage, and the error and variance of its prediction from the other rows.

    The arguments are those of `wls` or, with a `prior`, of `lmmse`. The rows come out on `axis`.
    residual / √variance is the externally studentised residual. Under correlated noise, the
    prediction also uses what the other rows' residuals say about this row's noise.

    >>> jaxest.leave_one_out(np.ones((4, 1)), [1, 2, 3, 6]).residual.round(3)
    array([-2.667, -1.333,  0.   ,  4.   ])
    """
    if prior is None and prior_mean is not None:
        raise ValueError("prior_mean= needs prior=.")
    if prior is not None and scale is not None:
        raise ValueError("With prior=, state the whole noise covariance as noise=, without scale=.")
    scale, estimate = split_scale(scale, noise)
    given = Problem(X, y, weights, where, noise, prior, prior_mean, scale)
    required = ("y",) if prior is None else ("y", "noise")
    problem, options, *_ = call = check(given, nan_policy, axis, required, groups, num_groups)
    n, p = problem.X.shape[-2:]
    if n == 0:
        raise ValueError("leave_one_out needs at least one row, but X has none.")
    if prior is not None:
        require_variance(problem)
    if square := is_correlated(problem.noise):
        limit_square(problem, "leave_one_out")
    if (table := grouping.table_of(call)) is not None:
        result = table.run(left_out.of_table, problem, options, estimate)
    else:
        one_design = problem.X.ndim == 2 and problem.weights is problem.where is None
        work = n * (12 + 3 * n * square + (0 if one_design else 2 * p))
        result = run_problem(left_out.of_batch, problem, options, estimate, work=work)
    xp, ndim = namespace(result.leverage), result.leverage.ndim
    rows = (xp.moveaxis(a, -1, max(options.axis, -ndim)) for a in result[:-1])
    return reported(LeaveOneOut._make([*rows, result.status]))  # type: ignore[no-any-return]
