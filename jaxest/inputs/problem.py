"""A batch of problems as one pytree."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxest.covariance import (
    AR,
    Covariance,
    Dense,
    Diagonal,
    Factor,
    Isotropic,
    LowRank,
    Precision,
    is_correlated,
)
from jaxest.host.dispatch import run
from jaxest.host.precision import Precise


class Tally(NamedTuple):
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
    true_noise: Any = None
    tally: Any = None  # set where X and y are compressed, along with
    constant: Any = None  # what a column of ones became
    clusters: Any = None  # each row's, as a code

    def precise_members(self) -> tuple[str, ...]:
        return "X", "y", "constant"


class Options(NamedTuple):
    """What a call's compiled code depends on, beside the shapes."""

    dtype: np.dtype
    omit_nan: bool
    axis: int  # counted from the end
    wide: bool = False  # the LMMSE takes the n×n form. Chunks of a batch must agree on that.
    min_nobs: int = 0


CORE_AXES = Problem(
    X=2, y=1, weights=1, where=1, prior_mean=1, scale=0, tally=0, constant=1, clusters=1
)


def batch_ndims(problem: Problem) -> Problem:
    """The same tree, with the number of batch axes in place of each array."""

    def count(value: Any, core: int) -> Any:
        if value is None:
            return None
        if isinstance(value, Covariance):
            return map_fields(value, lambda name, array: array.ndim - value.core_axes[name])
        if isinstance(value, Tally):
            return Tally._make(array.ndim for array in value)
        ndim = max(0, value.ndim - core)
        return Precise(ndim, ndim) if isinstance(value, Precise) else ndim

    return Problem(*map(count, problem, CORE_AXES))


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


def is_wide(problem: Problem, omit_nan: bool) -> bool:
    """Whether the LMMSE costs less through n×n matrices than through the triangle of its columns.

    The costs are in nanoseconds, as measured on two cores. Up to 256 columns, the triangles of 32
    designs take as long as one.
    """
    (n, p), prior = problem.X.shape[-2:], problem.prior
    if isinstance(prior, Precision | None) or p < 16:
        return False
    responses = problem._replace(y=problem.y if omit_nan else None, prior_mean=None)
    designs = math.prod(batch_of(responses))
    each = p * p * (0.15 * n + (0.7 if isinstance(prior, Isotropic | Diagonal) else 1.6) * p)
    narrow = each * (-(-designs // 32) if p <= 256 else designs / 2)
    return bool(300_000 + designs * (600 + 0.08 * n * n * (p + n / 2)) < narrow)


def row_part(problem: Problem) -> Problem:
    """The arguments that have an entry per row."""
    noise = None if isinstance(problem.noise, Isotropic) else problem.noise
    return problem._replace(noise=noise, prior=None, prior_mean=None, scale=None)


def batch_of(problem: Problem) -> tuple[int, ...]:
    pairs = zip(jax.tree.leaves(problem), jax.tree.leaves(batch_ndims(problem)), strict=True)
    return np.broadcast_shapes(*(leaf.shape[:count] for leaf, count in pairs))


def run_problem(
    function: Callable[..., Any],
    problem: Problem,
    options: Options,
    *static: Any,
    work: int = 0,
    threaded: bool = False,
) -> Any:
    """`function(problem, options, *static)`, which needs that `work` beyond an estimate's."""
    n, p = problem.X.shape[-2:]
    ndims, own_work, work = batch_ndims(problem), work, 0
    traced, wide = problem.true_noise is not None, options.wide and problem.tally is None
    if traced or wide or is_correlated(problem.noise):
        gaps = problem.where is not None or options.omit_nan or problem.weights is not None
        own = gaps or any(jax.tree.leaves((ndims.noise, ndims.prior)))
        dense = isinstance(problem.noise, Dense | Factor | Precision)
        rank = problem.noise.L.shape[-1] if isinstance(problem.noise, LowRank) else 0
        work = own * n * (p + rank + n * dense) + wide * p
        if isinstance(problem.noise, AR) and not gaps and not wide and problem.X.ndim == 2:
            work = min(work, 2 * p * p)  # see `noise._through_lags`
    return run(
        function,
        (problem,),
        (ndims,),
        options,
        *static,
        work=work + own_work,
        traced=traced,
        threaded=threaded,
    )
