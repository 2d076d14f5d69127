"""Problems whose rows are compressed to a triangle. The estimators take them like any other."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest.core.arrays import joined, trailing
from jaxest.core.compress import compress_shared
from jaxest.core.types import Rows
from jaxest.covariance import Isotropic
from jaxest.inputs.problem import Census, Options, Problem
from jaxest.model.noise import variance_status, whitened_rows


def reduce(problem: Problem, options: Options) -> Problem:
    """Whiten and compress, keeping a shared design shared."""
    whitened = whitened_rows(problem, options)
    nobs, logdet = whitened.counted()
    reduced = as_problem(
        compress_shared(whitened.rows._replace(constant=None)), nobs, logdet, with_constant=False
    )
    return at_unit_variance(
        reduced._replace(noise=None if whitened.variance is None else Isotropic(whitened.variance)),
        options,
    )


def with_ones(rows: Rows) -> Rows:
    """R² needs the column of ones compressed along with the design."""
    ones = jnp.ones_like(rows.X[..., 0]) if rows.constant is None else rows.constant
    return rows._replace(X=joined([rows.X, ones[..., None]], -1), constant=None)


def as_problem(rows: Rows, nobs: Array, logdet: Array, with_constant: bool) -> Problem:
    X, constant = (rows.X[..., :-1], rows.X[..., -1]) if with_constant else (rows.X, None)
    assert rows.status is not None
    return Problem(X, rows.y, constant=constant, census=Census(nobs, logdet, rows.status))


def scaled(reduced: Problem, factor: Array) -> Problem:
    """With every row multiplied by a factor per problem."""
    X, y, constant = jax.tree.map(
        lambda x: x * trailing(factor, x), (reduced.X, reduced.y, reduced.constant)
    )
    return reduced._replace(X=X, y=y, constant=constant)


def at_unit_variance(reduced: Problem, options: Options) -> Problem:
    """With its isotropic noise, if it has any, folded into the rows."""
    if reduced.noise is None:
        return reduced
    variance = reduced.noise.var.astype(np.finfo(options.dtype).dtype)
    nobs, logdet, status = reduced.census
    status = jnp.maximum(status, variance_status(variance, variance > 0))
    variance = jnp.where((variance > 0) & jnp.isfinite(variance), variance, 1)
    census = Census(nobs, logdet + nobs * jnp.log(variance), status)
    return scaled(reduced, 1 / jnp.sqrt(variance))._replace(census=census, noise=None)
