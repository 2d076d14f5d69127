"""The matrix that takes a response to its estimate."""

import jax
import numpy as np
from jax import Array

from jaxest.core import linalg
from jaxest.core.arrays import finite, hermitian, namespace, or_nan, tangent_only
from jaxest.core.compress import whitened
from jaxest.core.product import matmul
from jaxest.core.types import Rows
from jaxest.covariance import is_correlated
from jaxest.inference import members
from jaxest.inputs.problem import Options, Problem
from jaxest.model import estimates
from jaxest.model.expected_error import Expected
from jaxest.model.rows import whitened_rows
from jaxest.status import has_estimate


def by_unit_responses(problem: Problem) -> bool:
    """Whether the gain is the estimates of n unit responses, which are an n×n matrix."""
    n, p = problem.X.shape[-2:]
    return is_correlated(problem.noise) or n <= max(32, 2 * p)


def gain(problem: Problem, options: Options) -> Expected:
    """The estimates of a basis of responses: CXᴴΣ⁻¹ would cancel under a weak prior."""
    xp, ndim, n = namespace(problem.X), problem.X.ndim - 2, problem.X.shape[-2]
    problem = jax.tree.map(lambda a: xp.expand_dims(a, ndim), problem)
    if by_unit_responses(problem):
        identity = xp.eye(max(n, 1), n, dtype=options.dtype)[(None,) * ndim]
        fit = estimates.estimate(problem._replace(y=identity), options)
        return Expected(fit.coef.mT[..., :n], fit.status.max(-1))

    # Responses outside the span of the design have the estimate 0.
    own = whitened_rows(problem, options)
    A, root, status = whitened(own.rows.X, own.rows)
    Q = linalg.qr(A)[0]
    rows = Rows(A, Q.mT[..., 0, :, :], mask=None if root is None else root > 0)
    fit = estimates.of_whitened(own._replace(rows=rows.flagged(status.max(-1))), problem, options)
    K: Array = matmul(finite(fit.coef).mT[..., None, :, :], hermitian(Q))
    if xp is not np:  # that span moves with the design
        outside = tangent_only(A - matmul(Q, matmul(hermitian(Q), A)))
        C = members.unmarked_covariance(fit.uncertainty, 1.0)
        K = K + tangent_only(matmul(C, hermitian(outside)))
    K, status = (K if root is None else K * root[..., None, :])[..., 0, :, :], fit.status.max(-1)
    return Expected(or_nan(K, has_estimate(status)), status)
