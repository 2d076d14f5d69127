"""A checked problem as whitened rows, and those rows compressed to a problem like any other."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxest.core.arrays import namespace, trailing, where_finite
from jaxest.core.batches import batch_shape
from jaxest.core.compress import compress
from jaxest.core.types import Reading, Rows, Triangle
from jaxest.covariance import is_correlated
from jaxest.covariance.noise import Whitened, variance_status, with_weights
from jaxest.inputs.problem import Options, Problem, Tally, in_precision


def whitened_rows(problem: Problem, options: Options, may_compress: bool = False) -> Whitened:
    """With `may_compress`, the result may have fewer rows with the same Gram matrix."""
    rows, noise = _rows_of(problem, options), in_precision(problem.noise, options.dtype)
    xp, tally = namespace(rows.X), problem.tally
    if tally is not None:
        mask = xp.broadcast_to((tally.nobs > 0)[..., None], (*tally.nobs.shape, rows.y.shape[-1]))
        rows = rows._replace(mask=mask, status=tally.status, reading=Reading())
    elif (
        rows.y.shape[-1] == 0
    ):  # the kernels need a row to work on: an excluded one stands for none
        shape = (*batch_shape(problem, rows.y.ndim - 1), 1)
        X, y = xp.zeros((*shape, rows.X.shape[-1]), rows.dtype), xp.zeros(shape, rows.dtype)
        return Whitened(Rows(X, y, mask=xp.zeros(shape, bool)))
    if is_correlated(noise) and rows.weights is not None:
        whitened = with_weights(rows, noise)
    else:
        whitened = Whitened(rows) if noise is None else noise._whiten(rows, may_compress)
    return whitened if tally is None else whitened._replace(logdet=tally.logdet, nobs=tally.nobs)


def _rows_of(problem: Problem, options: Options) -> Rows:
    xp, real = namespace(problem.X), np.finfo(options.dtype).dtype

    def cast(array: Any, dtype: np.dtype) -> Any:
        # The kernel widens single precision as it reads, which saves a copy.
        stays = array.dtype == (np.complex64 if dtype.kind == "c" else np.float32)
        return array if stays else xp.asarray(array, dtype)

    X, weights = xp.asarray(problem.X, options.dtype), problem.weights
    y = xp.zeros((1,) * (X.ndim - 2) + X.shape[-2:-1], real) if problem.y is None else problem.y
    return Rows(
        X,
        cast(y, options.dtype),
        None if weights is None else cast(weights, real),
        problem.where,
        constant=problem.constant,
        reading=Reading(options.omit_nan, options.axis),
    )


def as_problem(triangle: Triangle, logdet: Array | float = 0.0) -> Problem:
    """`logdet` is that of the covariance that the rows were whitened by, beside their weights."""
    tally = Tally(triangle.nobs, logdet - triangle.log_weights, triangle.row_status)
    return Problem(triangle.R, triangle.projection, constant=triangle.constant, tally=tally)


def compressed(problem: Problem, options: Options) -> Problem:
    """Whitened and compressed, at unit variance. A shared design stays shared."""
    rows, variance, logdet, _ = whitened_rows(problem, options)
    triangle = compress(rows._replace(constant=None), shared=True)
    return at_unit_variance(as_problem(triangle, logdet), variance)


def at_unit_variance(problem: Problem, variance: Array | None) -> Problem:
    """A compressed problem, with an isotropic noise variance folded into its rows."""
    if variance is None:
        return problem
    xp, (nobs, logdet, status) = namespace(variance), problem.tally
    variance = variance.astype(logdet.dtype)
    status = xp.maximum(status, variance_status(variance, variance > 0))
    variance = xp.where((variance > 0) & xp.isfinite(variance), variance, 1)
    X, y, constant = jax.tree.map(
        lambda x: where_finite(xp.multiply, x, trailing(variance**-0.5, x)),
        (problem.X, problem.y, problem.constant),
    )
    tally = Tally(nobs, logdet + nobs.astype(logdet.dtype) * xp.log(variance), status)
    return Problem(X, y, constant=constant, tally=tally)
