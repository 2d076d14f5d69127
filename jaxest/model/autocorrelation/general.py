"""The restricted likelihood of any design and order, from the engine's fit of the filtered rows."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxest.core import autoregression
from jaxest.core.arrays import constant, finite, namespace, trailing
from jaxest.core.product import matmul, matvec
from jaxest.core.solve import solve
from jaxest.core.sums import length
from jaxest.core.types import Rows, used
from jaxest.core.x64 import in_double
from jaxest.covariance import noise, prior
from jaxest.inference.estimate import Estimate
from jaxest.inference.members import ROUNDING
from jaxest.model.autocorrelation import search, spectral
from jaxest.status import Status, flag, has_estimate


class _Data(NamedTuple):
    """The likelihood is the same in any basis of the design, and about any fit."""

    Q: Array  # orthonormal, and zero beyond the rank
    residuals: Array  # of unit length
    mask: Any
    variances: Array  # of a prior that is flat within the rank
    dof: Array


def learn(plain: Estimate, rows: Rows, order: int, one_design: bool) -> tuple[Array, Array]:
    """The coefficients and a status, from the least squares fit of those rows."""
    too_few = plain.dof <= order
    # A perfect fit shows no noise, and gets coefficients of 0.
    skip = (
        ~has_estimate(plain.status) | too_few | (plain.residual_norm <= ROUNDING * plain.rounding)
    )
    fit = plain.coef, plain.uncertainty.root(None), plain.rank, plain.dof
    coefs, done = in_double(
        functools.partial(_learn, order, one_design),
        rows,
        jax.tree.map(constant, fit),
        skip,
        like=rows.dtype,
    )
    return coefs, namespace(done).maximum(
        flag(too_few, Status.NO_DATA), flag(~done, Status.NOT_CONVERGED)
    )


def _learn(order: int, one_design: bool, rows: Rows, fit: Any, skip: Array) -> tuple[Array, Array]:
    xp, (coef, F, rank, dof) = namespace(skip), fit
    rows = rows.masked() if rows.weights is None else noise.by_weights(rows)[0].rows
    mask, X = rows.mask, finite(rows.X)
    X = X if mask is None else used(mask[..., None], X)
    residuals = used(mask, finite(rows.y)) - matvec(X, finite(coef))
    size = length(constant(residuals))[..., None]
    # A problem that is skipped gets a stand-in, so that it leaks no NaN into a gradient.
    other = used(mask, xp.cos(np.arange(X.shape[-2]) ** 2.0) + 0 * size)
    residuals = xp.where(trailing(skip, size), other, residuals / xp.where(size > 0, size, 1))
    variances = xp.where(np.arange(X.shape[-1]) < rank[..., None], np.inf, 1.0)
    data = _Data(matmul(X, F), residuals, mask, variances, xp.maximum(dof, 1))

    fixed, deviance = jax.tree.map(constant, data), functools.partial(_deviance, order)
    if one_design:
        design = spectral.Design.of(fixed.Q, rank)
        point, done = spectral.best_point(design, design.lags_of(fixed.residuals)[1], skip)
    else:
        start = search.start_from(search.burg(fixed.residuals, order))
        start = start if mask is None else search.best_start(deviance, start, fixed)
        point, done = search.minimum(deviance, start, fixed, skip)
    point = point if xp is np else point + search.change(deviance, point, data, done & ~skip)
    return search.coefs_at(point, order), done


def _deviance(order: int, points: Array, data: _Data) -> Array:
    xp, data = namespace(points), jax.tree.map(lambda a: a[None], data)
    process = autoregression.process(search.coefs_at(points, order))
    rows, _, logdet, _ = noise.by_filter(
        Rows(data.Q, data.residuals, mask=data.mask), process, True
    )
    flat = prior.from_variances(data.variances).prior
    solution, _ = solve(rows._replace(constant=None), flat, ("misfit", "logdet"))
    misfit = xp.where(solution.misfit > 0, solution.misfit, 1)
    value = xp.log(misfit) + (solution.logdet + logdet) / data.dof
    return xp.where(solution.misfit > 0, value, np.nan)
