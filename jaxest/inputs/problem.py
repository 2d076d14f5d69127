"""A batch of problems as one pytree."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxest.core.arrays import finite, namespace, with_value
from jaxest.core.exact import from_words, words_of
from jaxest.core.types import Reading, Rows
from jaxest.core.x64 import in_double
from jaxest.covariance import AR, Covariance, Diagonal, Isotropic, Precision, is_correlated
from jaxest.host.dispatch import run


class Census(NamedTuple):
    """What compressed rows no longer show."""

    nobs: Array
    logdet: Array  # of the noise covariance that they were whitened by
    status: Array


class Problem(NamedTuple):
    """A batch of problems, with the row axis last in `y`, `weights` and `where`."""

    X: Any
    y: Any = None
    weights: Any = None
    where: Any = None
    noise: Any = None
    prior: Any = None
    prior_mean: Any = None
    scale: Any = None
    exact: Any = None  # see `Rows`
    true_noise: Any = None
    census: Any = None  # set where X and y are compressed, along with
    constant: Any = None  # what a column of ones became


class Options(NamedTuple):
    """What a call's compiled code depends on, beside the shapes."""

    dtype: np.dtype
    omit_nan: bool
    axis: int  # counted from the end
    exact_in_kernel: bool = False  # the design reaches `kernels.solve` untouched


CORE_AXES = Problem(
    X=2, y=1, weights=1, where=1, prior_mean=1, scale=0, exact=3, census=0, constant=1
)


def batch_ndims(problem: Problem) -> Problem:
    """The same tree, with the number of batch axes in place of each array."""

    def count(value: Any, core: int) -> Any:
        if isinstance(value, Covariance):
            return map_fields(value, lambda name, array: array.ndim - value.core_axes[name])
        if isinstance(value, Census):
            return Census._make(array.ndim for array in value)
        return None if value is None else max(0, value.ndim - core)

    return Problem(*map(count, problem, CORE_AXES))


def rows_of(problem: Problem, options: Options) -> Rows:
    """The problem's rows in the call's precision."""
    xp, real = namespace(*problem), np.finfo(options.dtype).dtype

    def cast(array: Any, dtype: np.dtype) -> Any:
        # The kernel widens single precision as it reads, which saves NumPy a copy.
        stays = xp is np and array.dtype == (np.complex64 if dtype.kind == "c" else np.float32)
        return array if stays else xp.asarray(array, dtype)

    X, weights = xp.asarray(problem.X, options.dtype), problem.weights
    y = xp.zeros((1,) * (X.ndim - 2) + X.shape[-2:-1], real) if problem.y is None else problem.y
    weights = None if weights is None else cast(weights, real)
    reading = Reading(options.omit_nan, options.axis if problem.census is None else -1)
    y, mask = cast(y, options.dtype), problem.where
    return Rows(X, y, weights, mask, problem.exact, None, problem.constant, reading)


def in_precision(covariance: Any, dtype: np.dtype) -> Any:
    """With floating arrays. Single precision stays as it is: it sets what counts as rounding."""

    def cast(_: str, array: Array) -> Array:
        single = array.dtype in (np.float32, np.complex64)
        return (
            array
            if single
            else array.astype(dtype if array.dtype.kind == "c" else np.finfo(dtype).dtype)
        )

    return None if covariance is None else map_fields(covariance, cast)


def map_fields(covariance: Any, function: Any) -> Any:
    fields = {name: getattr(covariance, name) for name in covariance.core_axes}
    return dataclasses.replace(
        covariance, **{name: function(name, v) for name, v in fields.items() if v is not None}
    )


def is_wide(n: int, p: int, prior: Covariance | None) -> bool:
    """Whether the LMMSE takes the n×n form."""
    return p > max(32, 4 * n) and prior is not None and not isinstance(prior, Precision)


def batch_of(problem: Problem) -> tuple[int, ...]:
    pairs = zip(jax.tree.leaves(problem), jax.tree.leaves(batch_ndims(problem)), strict=True)
    return np.broadcast_shapes(*(leaf.shape[:count] for leaf, count in pairs))


def run_problem(
    function: Callable[..., Any],
    problem: Problem,
    options: Options,
    *static: Any,
    traced: bool = False,
) -> Any:
    """`function(problem, options, *static)`, on the caller's kind of arrays."""
    n, p = problem.X.shape[-2:]
    traced = traced or is_wide(n, p, problem.prior) or problem.true_noise is not None
    traced = traced or isinstance(problem.noise, AR) or isinstance(problem.prior, AR)
    work = 0
    if (
        is_correlated(problem.noise)
        or problem.true_noise is not None
        or is_wide(n, p, problem.prior)
    ):
        gaps = problem.where is not None or options.omit_nan
        own = gaps or any(jax.tree.leaves((batch_ndims(problem).noise, batch_ndims(problem).prior)))
        work = own * n * (p if isinstance(problem.noise, AR | Isotropic | Diagonal) else n + p)
        if isinstance(problem.noise, AR) and not gaps and problem.X.ndim == 2:
            work = min(work, 2 * p * p)  # see `noise._through_lags`
    return run(
        unrounded,
        (problem,),
        (batch_ndims(problem),),
        function,
        options,
        *static,
        work=work,
        traced=traced,
    )


def unrounded(problem: Problem, function: Callable[..., Any], options: Options, *args: Any) -> Any:
    """Call `function` in double precision if only that keeps the design exact."""
    if problem.exact is None or options.exact_in_kernel:
        return function(problem, options, *args)

    def call() -> Any:
        result = function(
            restored(problem), options._replace(dtype=np.promote_types(options.dtype, float)), *args
        )
        return keeping_digits(result) if isinstance(result, Problem) else result

    return in_double(call, like=options.dtype)


def keeping_digits(problem: Problem) -> Problem:
    """So that a design in double precision outlives its rounding."""
    return problem._replace(exact=words_of(lax.stop_gradient(problem.X)))


def restored(problem: Problem) -> Problem:
    """With the design in double precision. Only for use where x64 is on."""
    if problem.exact is None:
        return problem
    return problem._replace(X=with_value(from_words(problem.exact), finite(problem.X)), exact=None)
