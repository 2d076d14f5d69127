"""The estimators of β in y = Xβ + ε, and their errors."""

from typing import Any, Literal

from jaxtyping import Array, ArrayLike, Float, Inexact

from jaxest.covariance import AR, Covariance, EstimatedAR
from jaxest.fit import Fit
from jaxest.inputs.checks import (
    Call,
    NanPolicy,
    check,
    check_choice,
    limit_square,
    refuse_correlated,
    require_variance,
)
from jaxest.inputs.eager import checked_once
from jaxest.inputs.problem import Problem, run_problem
from jaxest.model import gain as filters
from jaxest.model import methods
from jaxest.model.expected_error import expected_error
from jaxest.model.methods import Method
from jaxest.robust import HAC, Cluster
from jaxest.status import reported

Robust = Literal["HC0", "HC1", "HC2", "HC3"] | Cluster | HAC | None
Loss = Literal["squared", "huber"]
Scale = ArrayLike | Literal["estimate"] | None


@checked_once
def lse(
    X: ArrayLike,
    y: ArrayLike,
    *,
    where: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
    axis: int = -1,
    scale: Scale = None,
    robust: Robust = None,
    loss: Loss = "squared",
    groups: Any = None,
    num_groups: int | None = None,
    min_nobs: int | None = None,
) -> Fit:
    """Least squares: β̂ = (XᴴX)⁻¹Xᴴy, with error covariance σ²(XᴴX)⁻¹.

    Leading axes broadcast, so one problem, a shared design and a design per problem are the same
    call. A problem with bad values fails alone; see `Status`.

    Args:
        X: The design, `(..., n, p)`. No intercept is added.
        y: The responses, `(..., n)`.
        where: Boolean, like `y`: the rows to use. The others may hold anything.
        nan_policy: `"omit"` excludes rows that hold NaN. By default they fail their problem.
        axis: The row axis of `y`, `weights` and `where`.
        scale: σ². By default, or with `"estimate"`, it is rss / dof.
        robust: Makes `cov` the sandwich estimate, which holds under unequal variances. HC0 weighs
            each row by its squared residual, HC1 by that times nobs / dof, and HC2 and HC3 by that
            over 1 − leverage and its square. `Cluster` and `HAC` allow for correlated rows too.
        loss: `"huber"` bounds each row's pull, so that outliers in y move the estimate little.
            The scale is then estimated from the median size of the residuals.
        groups: A label per row of a long table, or several columns of them. There is one problem
            per label, in the order of `fit.groups`, on a last batch axis.
        num_groups: Says that the labels are 0 to num_groups − 1, so that they can be traced.
        min_nobs: A problem with fewer rows in use has the status `NO_DATA`.

    >>> X = np.column_stack([np.ones(4), np.arange(4)])
    >>> jaxest.lse(X, [[1, 3, 2, 5], [0, 1, 2, 3]]).coef.round(6) + 0
    array([[1.1, 1.1],
           [0. , 1. ]])
    """
    return _least_squares(
        Problem(X, y, where=where),
        scale,
        robust,
        loss,
        nan_policy,
        axis,
        groups,
        num_groups,
        min_nobs,
    )


@checked_once
def wls(
    X: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    noise: Covariance | EstimatedAR | ArrayLike | None = None,
    where: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
    axis: int = -1,
    scale: Scale = None,
    robust: Robust = None,
    loss: Loss = "squared",
    groups: Any = None,
    num_groups: int | None = None,
    min_nobs: int | None = None,
) -> Fit:
    """Weighted or generalised least squares for noise of covariance σ²V.

    β̂ = (XᴴV⁻¹X)⁻¹XᴴV⁻¹y, with error covariance σ²(XᴴV⁻¹X)⁻¹. Give V as `weights`, as `noise`, or
    as both: V = W^(−½) noise W^(−½) with W = diag(weights). The other arguments are those of `lse`.

    Args:
        weights: Like `y`, and proportional to 1 / variance. A row of weight 0 is excluded.
        noise: V, as a covariance type or `AR.estimate(order)`. With `where`, kept rows have their
            marginal covariance.
        scale: σ². By default it is 1 with `noise`, and estimated without.

    >>> fit = jaxest.wls(np.ones((2, 1)), [0, 5], noise=jaxest.Diagonal([1, 4]))
    >>> fit.coef, fit.cov
    (array([1.]), array([[0.8]]))
    """
    if weights is None and noise is None:
        raise ValueError(
            "wls got neither of weights= and noise=. Pass "
            "weights= for relative precisions or noise= for a known covariance, or call lse."
        )
    return _least_squares(
        Problem(X, y, weights, where, noise),
        scale,
        robust,
        loss,
        nan_policy,
        axis,
        groups,
        num_groups,
        min_nobs,
    )


@checked_once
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
    groups: Any = None,
    num_groups: int | None = None,
    min_nobs: int | None = None,
) -> Fit:
    """The linear minimum mean-square error estimate of a β with mean μ and covariance P.

    β̂ = μ + PXᴴS⁻¹(y − Xμ) with S = XPXᴴ + Σ, and error covariance P − PXᴴS⁻¹XP. For Gaussian β and
    noise these are the posterior's mean and covariance. The other arguments are those of `lse`.

    Args:
        noise: Σ, as a covariance type or a scalar variance. It must be positive definite.
        prior: P, likewise. It may be singular or, along some directions, flat.
        prior_mean: μ, `(..., p)` or a scalar. By default 0.
        weights: Makes Σ = W^(−½) noise W^(−½), with W = diag(weights).

    >>> fit = jaxest.lmmse([[1, 1]], [3], noise=1, prior=1)
    >>> fit.coef, fit.log_evidence.round(6)
    (array([1., 1.]), np.float64(-2.968245))
    """
    given = Problem(X, y, weights, where, noise, prior, prior_mean)
    call = check(given, nan_policy, axis, ("y", "noise", "prior"), groups, num_groups, min_nobs)
    require_variance(call.problem)
    return _fit(call, Method())


def error_cov(
    X: ArrayLike,
    *,
    noise: Covariance | ArrayLike = 1.0,
    prior: Covariance | ArrayLike | None = None,
    true_noise: Covariance | ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Inexact[Array, "*batch p p"]:
    """The error covariance that a design will give, before any y exists.

    It is (XᴴΣ⁻¹X)⁻¹, that of `wls`, or with a `prior` (XᴴΣ⁻¹X + P⁻¹)⁻¹, that of `lmmse`.
    With `true_noise`, the estimator still assumes `noise`, and the result is its error when the
    noise in fact has that covariance. `noise=1` thus gives the error of `lse` under any noise.

    >>> jaxest.error_cov(np.ones((3, 1)), noise=1, prior=1)
    array([[0.25]])
    """
    return _before_data(
        Problem(X, where=where, noise=noise, prior=prior, true_noise=true_noise), trace=False
    )


def mse(
    X: ArrayLike,
    *,
    noise: Covariance | ArrayLike = 1.0,
    prior: Covariance | ArrayLike | None = None,
    true_noise: Covariance | ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Float[Array, "*batch"]:
    """The mean squared error E‖β̂ − β‖² that a design will give: the trace of `error_cov`.

    >>> jaxest.mse(np.eye(3), noise=2)
    array(6.)
    """
    return _before_data(
        Problem(X, where=where, noise=noise, prior=prior, true_noise=true_noise), trace=True
    )


@checked_once
def gain(
    X: ArrayLike,
    *,
    noise: Covariance | ArrayLike = 1.0,
    prior: Covariance | ArrayLike | None = None,
    weights: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Inexact[Array, "*batch p n"]:
    """The matrix K of an estimator: β̂ = μ + K(y − Xμ), or Ky without a prior.

    It is that of `wls`, or with a `prior` that of `lmmse`. An excluded row's column is 0.

    >>> jaxest.gain(np.ones((3, 1)), noise=1, prior=1)
    array([[0.25, 0.25, 0.25]])
    """
    problem, options, *_ = check(
        Problem(X, None, weights, where, noise, prior), required=("noise",)
    )
    require_variance(problem)
    n, p = problem.X.shape[-2:]
    if square := filters.by_unit_responses(problem):
        limit_square(problem, "gain")
    work = n * (3 * p + 3 * n * square)
    return reported(run_problem(filters.gain, problem, options, work=work)).value  # type: ignore[no-any-return]


def split_scale(scale: Scale, noise: Any) -> tuple[Any, bool]:
    """The stated scale, if any, and whether to estimate it."""
    noise_is_known = noise is not None and not (isinstance(noise, AR) and noise.var is None)
    if isinstance(scale, str) and scale != "estimate":
        raise ValueError(f'scale must be a number, an array or "estimate", not {scale!r}.')
    estimate = isinstance(scale, str) or (scale is None and not noise_is_known)
    return None if estimate else scale, estimate


def _least_squares(
    given: Problem,
    scale: Scale,
    robust: Robust,
    loss: str,
    nan_policy: str,
    axis: int,
    *options: Any,
) -> Fit:
    check_choice("loss", loss, ("squared", "huber"))
    if not isinstance(robust, Cluster | HAC):
        check_choice(
            "robust", robust, (None, "HC0", "HC1", "HC2", "HC3"), "Cluster(labels) or HAC(lags)"
        )
    order = given.noise.order if isinstance(given.noise, EstimatedAR) else 0
    given, huber = given._replace(noise=None) if order else given, loss == "huber"
    scale, estimate = split_scale(scale, given.noise)
    cluster = robust if isinstance(robust, Cluster) else None
    call = check(given._replace(scale=scale), nan_policy, axis, ("y",), *options, cluster=cluster)

    if order and not estimate:
        raise ValueError(
            "AR.estimate learns the scale too, so it does not go with a stated scale=."
        )
    if huber:
        refuse_correlated(call.problem, "loss='huber'")
        for refused, name in (
            (order, "AR.estimate"),
            (robust, "robust="),
            (call.options.dtype.kind == "c", "complex data"),
        ):
            if refused:
                raise ValueError(f"loss='huber' does not go with {name}.")
    if isinstance(robust, HAC) and 0 < (n := call.problem.X.shape[-2]) <= robust.lags:
        raise ValueError(f"HAC({robust.lags}) needs more rows than lags, but X has {n}.")
    if isinstance(robust, Cluster):
        return _fit(call, Method(estimate, "cluster", huber, order, robust.count or 0))
    return _fit(call, Method(estimate, robust, huber, order))


def _fit(call: Call, method: Method) -> Fit:
    return reported(Fit(methods.run(call, method), call.options.axis, call.names))  # type: ignore[no-any-return]


def _before_data(given: Problem, trace: bool) -> Any:
    problem, options, *_ = check(given, required=("noise",))
    require_variance(problem)
    return reported(run_problem(expected_error, problem, options, trace)).value
