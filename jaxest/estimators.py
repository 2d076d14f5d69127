"""The estimators of β in y = Xβ + ε, and their errors."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from jaxtyping import Array, ArrayLike, Float, Inexact

from jaxest import failures, fit, fitting
from jaxest.covariance import Covariance, Diagonal, Isotropic
from jaxest.fit import Fit
from jaxest.host.dispatch import run
from jaxest.problem import Options, Problem, batch_ndims, check

NanPolicy = Literal["propagate", "omit"]
Scale = ArrayLike | Literal["estimate"] | None


def lse(
    X: ArrayLike,
    y: ArrayLike,
    *,
    where: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
    axis: int = -1,
    scale: Scale = None,
) -> Fit:
    """Least squares: β̂ = (XᴴX)⁻¹Xᴴy, with error covariance σ²(XᴴX)⁻¹.

    Leading axes broadcast, so one problem, a shared design and a design per problem are the same
    call. A problem with bad values fails alone; see `Status`.

    Args:
        X: The design, `(..., n, p)`. No intercept is added.
        y: The responses, `(..., n)`.
        where: Boolean, like `y`: the rows to use. The others may hold anything.
        nan_policy: With `"omit"`, rows that hold NaN are excluded. By default they fail their problem.
        axis: The row axis of `y`, `weights` and `where`.
        scale: σ². By default, or with `"estimate"`, it is rss / dof.

    >>> X = np.column_stack([np.ones(4), np.arange(4)])
    >>> jaxest.lse(X, [[1, 3, 2, 5], [0, 1, 2, 3]]).coef.round(6) + 0
    array([[1.1, 1.1],
           [0. , 1. ]])
    """
    return _least_squares(Problem(X, y, where=where), scale, nan_policy, axis)


def wls(
    X: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    noise: Covariance | ArrayLike | None = None,
    where: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
    axis: int = -1,
    scale: Scale = None,
) -> Fit:
    """Weighted or generalised least squares for noise of covariance σ²V.

    β̂ = (XᴴV⁻¹X)⁻¹XᴴV⁻¹y, with error covariance σ²(XᴴV⁻¹X)⁻¹. Give V as one of `weights` and
    `noise`. The other arguments are those of `lse`.

    Args:
        weights: Like `y`, and proportional to 1 / variance. A row of weight 0 is excluded.
        noise: V, as a covariance type. With `where`, the kept rows have their marginal covariance.
        scale: σ². By default it is estimated with `weights`, and 1 with `noise`.

    >>> fit = jaxest.wls(np.ones((2, 1)), [0, 5], noise=jaxest.Diagonal([1, 4]))
    >>> fit.coef, fit.cov
    (array([1.]), array([[0.8]]))
    """
    if (weights is None) == (noise is None):
        raise ValueError(
            f"wls takes one of weights= and noise=, but it got {'neither' if noise is None else 'both'}. "
            "Pass weights= for relative precisions, noise= for a known covariance, or call lse."
        )
    return _least_squares(Problem(X, y, weights, where, noise), scale, nan_policy, axis)


def lmmse(
    X: ArrayLike,
    y: ArrayLike,
    *,
    noise: Covariance | ArrayLike,
    prior: Covariance | ArrayLike,
    prior_mean: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    where: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
    axis: int = -1,
) -> Fit:
    """The linear minimum mean-square error estimate of a β with mean μ and covariance P.

    β̂ = μ + PXᴴS⁻¹(y − Xμ) with S = XPXᴴ + Σ, and error covariance P − PXᴴS⁻¹XP. For Gaussian β and
    noise these are the posterior's mean and covariance. The other arguments are those of `lse`.

    Args:
        noise: Σ, as a covariance type or a scalar variance. It must be positive definite.
        prior: P, likewise. It may be singular or, along some directions, flat.
        prior_mean: μ, `(..., p)` or a scalar. By default 0.
        weights: With isotropic `noise` σ², makes Σ = σ² diag(1 / weights).

    >>> fit = jaxest.lmmse([[1, 1]], [3], noise=1, prior=1)
    >>> fit.coef, fit.log_evidence.round(6)
    (array([1., 1.]), np.float64(-2.968245))
    """
    _require(y=y, noise=noise, prior=prior)
    problem, options = check(
        Problem(X, y, weights, where, noise, prior, prior_mean), nan_policy, axis
    )
    if weights is not None and not isinstance(problem.noise, Isotropic):
        raise ValueError(
            f"weights= needs a scalar or Isotropic noise, not {type(problem.noise).__name__}. "
            "Fold the weights into the noise covariance."
        )
    return _reported(_run(fitting.posterior, problem, options))


def error_cov(
    X: ArrayLike,
    *,
    noise: Covariance | ArrayLike = 1.0,
    prior: Covariance | ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Inexact[Array, "*batch p p"]:
    """The error covariance that a design will give, before any y exists.

    It is (XᴴΣ⁻¹X)⁻¹, that of `wls`, or with a `prior` (XᴴΣ⁻¹X + P⁻¹)⁻¹, that of `lmmse`.

    >>> jaxest.error_cov(np.ones((3, 1)), noise=1, prior=1)
    array([[0.25]])
    """
    return _before_data(fit.covariance, Problem(X, where=where, noise=noise, prior=prior))


def mse(
    X: ArrayLike,
    *,
    noise: Covariance | ArrayLike = 1.0,
    prior: Covariance | ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Float[Array, "*batch"]:
    """The mean squared error E‖β̂ − β‖² that a design will give: the trace of `error_cov`.

    >>> jaxest.mse(np.eye(3), noise=2)
    array(6.)
    """
    return _before_data(fit.mean_squared_error, Problem(X, where=where, noise=noise, prior=prior))


def _require(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is None:
            raise TypeError(f"{name} is required, but it is None.")


def _least_squares(given: Problem, scale: Scale, nan_policy: str, axis: int) -> Fit:
    _require(y=given.y)
    if isinstance(scale, str) and scale != "estimate":
        raise ValueError(f'scale must be a number, an array or "estimate", not {scale!r}.')
    estimate = isinstance(scale, str) or (scale is None and given.noise is None)
    problem, options = check(given._replace(scale=None if estimate else scale), nan_policy, axis)
    return _reported(_run(fitting.least_squares, problem, options, estimate))


def _before_data(member: Callable[[Fit], Array], given: Problem) -> Any:
    _require(noise=given.noise)
    value, status = _run(_member_of_fit, *check(given), member)
    if isinstance(status, np.ndarray):
        failures.warn(failures.describe(status))
    return value


def _member_of_fit(
    problem: Problem, options: Options, member: Callable[[Fit], Array]
) -> tuple[Array, Array]:
    if problem.prior is None:
        result = fitting.least_squares(problem, options, estimate_scale=False)
    else:
        result = fitting.posterior(problem, options)
    return member(result), result.status


def _run(function: Callable[..., Any], problem: Problem, options: Options, *static: Any) -> Any:
    n, p = problem.X.shape[-2:]
    correlated = problem.noise is not None and not isinstance(problem.noise, Isotropic | Diagonal)
    work = n * (n + p) if correlated and (problem.where is not None or options.omit_nan) else 0
    return run(function, (problem,), (batch_ndims(problem),), options, *static, work=work)


def _reported(result: Fit) -> Fit:
    if isinstance(result.status, np.ndarray):
        failures.warn(failures.describe(result.status))
    return result
