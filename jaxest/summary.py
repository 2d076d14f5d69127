"""Rows that arrive over time, folded into a summary whose size does not depend on their number."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike

from jaxest.core.batches import batch_shape
from jaxest.core.compress import compress
from jaxest.core.types import Rows
from jaxest.core.x64 import in_double
from jaxest.covariance import Covariance, Isotropic
from jaxest.estimators import Scale, split_scale
from jaxest.fit import Fit
from jaxest.host.arrays import as_array
from jaxest.host.dispatch import run
from jaxest.inputs.checks import NanPolicy, check, check_broadcast, refuse_correlated
from jaxest.inputs.problem import (
    Options,
    Problem,
    batch_ndims,
    keeping_digits,
    restored,
    run_problem,
)
from jaxest.model import estimates, reduction
from jaxest.model.noise import whitened_rows
from jaxest.status import Status, flag, reported


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """All that the estimators need of the rows so far. An immutable pytree, from `summarize`.

    >>> jaxest.summarize(np.ones((1000, 2)), np.ones((5, 1000)))
    Summary(batch=(5,), p=2, float64)
    """

    _compressed: Problem  # every array has the whole batch shape, so that it can be a scan's carry
    _noise_is_known: bool = dataclasses.field(metadata={"static": True})
    _axis: int = dataclasses.field(metadata={"static": True})

    @property
    def nobs(self) -> Array:
        """The number of rows in use so far, however much they have been forgotten."""
        return self._compressed.census.nobs

    def update(
        self,
        X: ArrayLike,
        y: ArrayLike,
        forget: ArrayLike = 1.0,
        *,
        weights: ArrayLike | None = None,
        noise: Covariance | ArrayLike | None = None,
        where: ArrayLike | None = None,
        nan_policy: NanPolicy = "propagate",
        axis: int | None = None,
    ) -> "Summary":
        """The summary with more rows. The arguments are those of `summarize`.

        Each new row in use multiplies the weight of all earlier rows by `forget`, however the rows
        are chunked. `axis` is by default the one that the summary began with; the other
        arguments hold for this call only.

        >>> start = jaxest.summarize(np.ones((0, 1)), [])
        >>> start.update(np.ones((2, 1)), [0, 3], forget=0.5).lse().coef
        array([2.])
        """
        given = Problem(X, y, weights, where, noise)
        problem, options = _check(given, forget, nan_policy, self._axis if axis is None else axis)
        self._check_partner(problem, "X")
        known = self._common_noise(noise is not None, problem.X.shape[-2] == 0)
        if isinstance(self.nobs, jax.core.Tracer) and self._compressed.exact is None:
            problem = problem._replace(exact=None)  # a scan's carry must keep its structure
        operands = self._compressed, problem
        compressed = run(
            _combine, operands, tuple(map(batch_ndims, operands)), options, traced=True
        )
        return Summary(compressed, known, self._axis)

    def merge(self, other: "Summary") -> "Summary":
        """The summary of both sets of rows, with their weights as they are.

        >>> first, second = (jaxest.summarize(np.ones((1, 1)), [y]) for y in (1, 3))
        >>> first.merge(second).lse().coef
        array([2.])
        """
        if not isinstance(other, Summary):
            raise TypeError(
                f"merge takes a Summary, not {type(other).__name__}. Add rows with update."
            )
        self._check_partner(other._compressed, "other")
        known = self._common_noise(other._noise_is_known, other._is_empty())
        operands = self._compressed, other._compressed
        compressed = run(_combine, operands, tuple(map(batch_ndims, operands)), None, traced=True)
        return Summary(compressed, known, self._axis)

    def lse(self, *, scale: Scale = None) -> Fit:
        """The fit that `jaxest.wls` gives on all the rows, with their weights as forgotten.

        >>> jaxest.summarize(np.ones((2, 1)), [0, 4]).lse().stderr
        array([2.])
        """
        scale, estimate = split_scale(scale, self._noise_is_known)
        return self._fit(estimates.least_squares, {"scale": scale}, estimate)

    def lmmse(
        self,
        *,
        prior: Covariance | ArrayLike,
        noise: Isotropic | ArrayLike = 1.0,
        prior_mean: ArrayLike | None = None,
    ) -> Fit:
        """The fit that `jaxest.lmmse` gives. `noise` multiplies the variances as summarised.

        >>> jaxest.summarize([[1, 1]], [3]).lmmse(prior=1).coef
        array([1., 1.])
        """
        if isinstance(noise, Covariance) and not isinstance(noise, Isotropic):
            raise ValueError(
                "A summary takes only a scalar or Isotropic noise. Give others to summarize."
            )
        return self._fit(
            estimates.posterior, {"prior": prior, "noise": noise, "prior_mean": prior_mean}
        )

    def __repr__(self) -> str:
        X = self._compressed.X
        return (
            f"Summary(batch={X.shape[:-2]}, p={X.shape[-1]}, {X.dtype})"
            if hasattr(X, "shape")
            else "Summary()"
        )

    def _fit(self, function: Any, arguments: dict[str, Any], *static: Any) -> Fit:
        own = self._compressed
        required = ("prior", "noise") if function is estimates.posterior else ()
        problem, options = check(Problem(own.X, own.y, **arguments), required=required)
        problem = problem._replace(census=own.census, constant=own.constant)
        problem = problem if own.exact is None else problem._replace(exact=own.exact)
        return reported(run_problem(function, problem, options._replace(axis=self._axis), *static))

    def _is_empty(self) -> bool:
        return not isinstance(self.nobs, jax.core.Tracer) and not self.nobs.any()

    def _common_noise(self, known: bool, empty: bool) -> bool:
        if known == self._noise_is_known or empty:
            return self._noise_is_known
        if self._is_empty():
            return known
        raise ValueError(
            "Some of the rows have noise= stated and others do not, so their weights cannot be "
            "compared. Pass noise= in every call, the first included, or in none."
        )

    def _check_partner(self, other: Problem, name: str) -> None:
        own = self._compressed
        if other.X.shape[-1] != own.X.shape[-1]:
            raise ValueError(
                f"The summary has {own.X.shape[-1]} columns, but {name} has {other.X.shape[-1]}."
            )
        check_broadcast(other._replace(census=own.census), census="the summary")


def summarize(
    X: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    noise: Covariance | ArrayLike | None = None,
    where: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
    axis: int = -1,
    forget: ArrayLike = 1.0,
) -> Summary:
    """Reduce rows to the triangle R with RᴴR = [X y]ᴴΣ⁻¹[X y], to which more can be added.

    The arguments are those of `wls`, and the noise must be uncorrelated. No rows at all are a valid
    start. With `forget`, in (0, 1], each row in use multiplies the weight of earlier ones by it.

    >>> summary = jaxest.summarize([[1, 0], [1, 1]], [1, 3])
    >>> summary.update([[1, 2], [1, 3]], [2, 5]).lse().coef
    array([1.1, 1.1])
    """
    problem, options = _check(Problem(X, y, weights, where, noise), forget, nan_policy, axis)
    compressed = run_problem(_summarize, problem, options, traced=True)
    return Summary(compressed, noise is not None, options.axis)


def _check(given: Problem, forget: Any, nan_policy: str, axis: int) -> tuple[Problem, Options]:
    """The forgetting factor rides in `scale`, which is a real number per problem too."""
    forget = as_array("forget", forget)
    if not isinstance(forget, jax.core.Tracer) and not ((forget > 0) & (forget <= 1)).all():
        raise ValueError(f"forget must lie in (0, 1], such as 0.99, but it is {forget}.")
    problem, options = check(given._replace(scale=forget), nan_policy, axis, required=("y",))
    refuse_correlated(problem, "A Summary")
    return problem, options


def _summarize(problem: Problem, options: Options) -> Problem:
    whitened = whitened_rows(problem, options)
    rows, log_forget = whitened.rows, _log_forget(problem, options)
    w = rows.weight()
    in_use = (
        jnp.ones((1,) * (rows.y.ndim - 1) + rows.y.shape[-1:], int)
        if w is None
        else (w != 0).astype(int)
    )
    ages = in_use.sum(-1, keepdims=True) - jnp.cumsum(in_use, axis=-1)
    nobs, logdet = whitened.counted()
    logdet -= log_forget * nobs * (nobs - 1.0) / 2
    # A weight must not underflow to 0, or it would hide a NaN that a shorter chunk would show.
    decay = jnp.maximum(jnp.exp(ages * log_forget[..., None]), jnp.finfo(log_forget.dtype).tiny)
    rows = rows._replace(weights=decay if rows.weights is None else rows.weights * decay)
    reduced = reduction.as_problem(compress(reduction.with_ones(rows)), nobs, logdet, True)
    noise = None if whitened.variance is None else Isotropic(whitened.variance)
    reduced = reduction.at_unit_variance(reduced._replace(noise=noise), options)
    invalid = flag(~((problem.scale > 0) & (problem.scale <= 1)), Status.INVALID_COVARIANCE)
    census = reduced.census._replace(status=jnp.maximum(reduced.census.status, invalid))
    return _per_problem(reduced._replace(census=census), rows.y.ndim - 1)


def _log_forget(problem: Problem, options: Options) -> Array:
    forget = jnp.where((problem.scale > 0) & (problem.scale <= 1), problem.scale, 1)
    return jnp.log(forget).astype(np.finfo(options.dtype).dtype)


def _per_problem(reduced: Problem, ndim: int) -> Problem:
    batch = batch_shape(reduced, ndim)
    return jax.tree.map(lambda x: jnp.broadcast_to(x, batch + x.shape[ndim:]), reduced)


def _combine(old: Problem, other: Problem, options: Options | None) -> Problem:
    """With new rows or, without options, with another summary."""

    def combine() -> Problem:
        first, second = restored(old), restored(other)
        if options is None:
            return _merge(first, second)
        dtype = np.result_type(
            options.dtype, first.X.dtype, np.float32 if other.exact is None else float
        )
        return _update(first, second, options._replace(dtype=dtype))

    if old.exact is None and other.exact is None:
        return combine()
    return in_double(lambda: keeping_digits(combine()), like=old.y.dtype)


def _update(old: Problem, problem: Problem, options: Options) -> Problem:
    new = _summarize(problem, options)
    log_decay = new.census.nobs * _log_forget(problem, options)
    census = old.census._replace(logdet=old.census.logdet - old.census.nobs * log_decay)
    return _merge(reduction.scaled(old, jnp.exp(log_decay / 2))._replace(census=census), new)


def _merge(first: Problem, second: Problem) -> Problem:
    ndim = first.y.ndim - 1
    first, second = _per_problem((first, second), ndim)  # type: ignore[arg-type, misc]
    X, y, ones = (
        jnp.concatenate([getattr(first, name), getattr(second, name)], axis=ndim)
        for name in ("X", "y", "constant")
    )
    a, b = first.census, second.census
    rows = Rows(X, y, status=jnp.maximum(a.status, b.status))
    rows = compress(reduction.with_ones(rows._replace(constant=ones)))
    return reduction.as_problem(rows, a.nobs + b.nobs, a.logdet + b.logdet, with_constant=True)
