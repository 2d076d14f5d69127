"""Rows that arrive over time, folded into a summary whose size does not depend on their number."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import ArrayLike

from jaxest.covariance import Covariance, Isotropic
from jaxest.estimators import Scale, split_scale
from jaxest.fit import Fit
from jaxest.host.dispatch import run
from jaxest.host.precision import has_precise, ready_for, rounded
from jaxest.inputs.checks import Call, NanPolicy, check, check_broadcast, refuse_correlated
from jaxest.inputs.containers import Labelled, read
from jaxest.inputs.labels import Axis, Names, named_pytree
from jaxest.inputs.matching import TERMS, Matcher
from jaxest.inputs.problem import Problem, batch_ndims, run_problem
from jaxest.model import stream
from jaxest.status import reported


@named_pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """All that the estimators need of the rows so far. An immutable pytree, from `summarize`.

    >>> jaxest.summarize(np.ones((1000, 2)), np.ones((5, 1000)))
    Summary(batch=(5,), p=2, float64)
    """

    _stream: stream.Stream
    _noise_is_known: bool = dataclasses.field(metadata={"static": True})
    _axis: int = dataclasses.field(metadata={"static": True})
    _names: Names = dataclasses.field(metadata={"static": True})

    @property
    def terms(self) -> tuple[Hashable, ...] | None:
        """The names of X's columns, or None. Later rows that have names are matched by them."""
        return self._names.terms

    @property
    def nobs(self) -> Array:
        """The number of rows in use so far, however much they have been forgotten."""
        return self._stream.nobs()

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
        given = Problem(X, y, weights, where, noise, tally=self._stream.status)
        axis, match = self._axis if axis is None else axis, self._matcher()
        problem, options, names, *_ = _check(given, forget, nan_policy, axis, match)
        self._check_columns(problem, "X")
        known = self._common_noise(noise is not None, problem.X.shape[-2] == 0)
        own = ready_for(problem, self._stream)
        if isinstance(own.status, jax.core.Tracer) and has_precise(problem) > has_precise(own):
            # A scan's carry must keep its structure, so the design is rounded.
            problem = rounded(problem)
            options = options._replace(dtype=np.promote_types(problem.X.dtype, problem.y.dtype))
        ndims = own.status.ndim, batch_ndims(problem)
        result = run(stream.update, (own, problem), ndims, options)
        return Summary(result, known, self._axis, self._kept(names))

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
        self._check_columns(other._as_problem(), "other")
        other = other._matched(match := self._matcher())
        check_broadcast(
            other._as_problem()._replace(tally=self._stream.status), tally="the summary"
        )
        known = self._common_noise(other._noise_is_known, other._is_empty())
        first, second = self._stream, other._stream
        operands = ready_for(second, first), ready_for(first, second)
        merged = run(stream.merge, operands, (first.status.ndim, second.status.ndim))
        return Summary(merged, known, self._axis, self._kept(match.names()))

    def lse(self, *, scale: Scale = None) -> Fit:
        """The fit that `jaxest.wls` gives on all the rows, with their weights as forgotten.

        >>> jaxest.summarize(np.ones((2, 1)), [0, 4]).lse().stderr
        array([2.])
        """
        scale, estimate = split_scale(scale, self._noise_is_known or None)
        return self._fit({"scale": scale}, (), estimate)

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
            {"prior": prior, "noise": noise, "prior_mean": prior_mean}, ("prior", "noise"), False
        )

    def __repr__(self) -> str:
        if not hasattr(T := rounded(self._stream.triangle), "shape"):
            return "Summary()"
        return f"Summary(batch={T.shape[:-2]}, p={T.shape[-1] - 2}, {T.dtype})"

    def _as_problem(self) -> Problem:
        """For checks of shapes and dtypes."""
        return Problem(rounded(self._stream.triangle)[..., :-2])

    def _fit(
        self, arguments: dict[str, Any], required: tuple[str, ...], estimate_scale: bool
    ) -> Fit:
        given = self._as_problem()._replace(**arguments)
        problem, options, names, *_ = check(given, required=required, match=self._matcher())
        problem = problem._replace(X=None)
        own = ready_for(problem, self._stream)
        ndims = own.status.ndim, batch_ndims(problem)
        estimate = run(stream.estimate, (own, problem), ndims, options, estimate_scale)
        nobs = self.nobs.reshape(estimate.nobs.shape)
        return reported(Fit(estimate._replace(nobs=nobs), self._axis, names))

    def _matcher(self) -> Matcher:
        return Matcher(self._names, self._stream.status.shape, "the summary")

    def _kept(self, names: Names) -> Names:
        """A scan's carry must keep its structure, so it takes on no terms."""
        return self._names if isinstance(self._stream.status, jax.core.Tracer) else names

    def _matched(self, match: Matcher) -> "Summary":
        """With its problems and columns in the order of another's."""
        own, p = self._stream, self._as_problem().X.shape[-1]
        for i, axis in enumerate(self._names.axes(own.status.shape)):
            places = Labelled(np.arange(own.status.shape[i]), None, (axis,))
            order = match("other", places, before=own.status.ndim - 1 - i).values
            if order is not places.values:
                own = jax.tree.map(lambda x, i=i, order=order: x.take(order, i), own)
        places = Labelled(np.arange(p), None, (Axis(self.terms, "columns"),))
        if (order := match("other", places, TERMS).values) is not places.values:
            own = run(stream.with_columns, (own,), own.status.ndim, tuple(order.tolist()))
        return dataclasses.replace(self, _stream=own)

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

    def _check_columns(self, other: Problem, name: str) -> None:
        if other.X.shape[-1] != (p := self._stream.triangle.shape[-1] - 2):
            raise ValueError(f"The summary has {p} columns, but {name} has {other.X.shape[-1]}.")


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
    given = Problem(X, y, weights, where, noise)
    problem, options, names, *_ = _check(given, forget, nan_policy, axis, Matcher())
    result = run_problem(stream.summarize, problem, options)
    return Summary(result, noise is not None, options.axis, names)


def _check(given: Problem, forget: Any, nan_policy: str, axis: int, match: Matcher) -> Call:
    values = (item := read("forget", forget)).filled()
    values = values if isinstance(values, jax.Array) else np.asarray(values)
    if not isinstance(values, jax.core.Tracer) and not ((values > 0) & (values <= 1)).all():
        raise ValueError(f"forget must lie in (0, 1], such as 0.99, but it is {values}.")
    call = check(given._replace(scale=item), nan_policy, axis, ("y",), match=match)
    refuse_correlated(call.problem, "A Summary")
    return call._replace(problem=call.problem._replace(tally=None))
