"""The one solver behind every estimator."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxest.core import derivatives, exact, ladder, projection
from jaxest.core.batches import batch_shape
from jaxest.core.primitive import BatchedPrimitive
from jaxest.core.route import Route
from jaxest.core.types import Prior, Rows, Solution

Operands = tuple[Rows, Prior | None]
Result = tuple[Solution, jax.Array | None]


def solve(rows: Rows, prior: Prior | None = None) -> Result:
    """The solution and, under a prior given by its covariance, the `drift`.

    The drift is a matrix of zeros to add to FFᴴ. It carries the derivative of the posterior
    covariance in the prior's, which can point out of F's span when the prior is singular.
    """
    return _solve((rows, prior), rows.y.ndim - 1)


def _implementation(operands: Operands, ndim: int, route: Route) -> Result:
    rows, prior = operands
    rows = exact.restore(rows)
    designs = projection.design_batch(rows, prior, ndim)
    has_drift = prior is not None and prior.cov is not None
    prior = prior and Prior(prior.root, prior.flat, prior.mean)
    if designs is None:
        solution = ladder.solve(rows, prior, ndim, route)
    else:
        solution = projection.solve(rows, prior, designs, route)
    return solution, jnp.zeros_like(solution.factor) if has_drift else None


def _shapes(operands: Operands, ndim: int) -> Result:
    rows, prior = operands
    batch = batch_shape(operands, ndim)
    designs = projection.design_batch(rows, prior, ndim) or batch
    p, dtype, real = rows.X.shape[-1], rows.X.dtype, jnp.finfo(rows.X.dtype).dtype
    array: type = jax.ShapeDtypeStruct
    matrix = array((*designs, p, p), dtype)
    solution = Solution(
        coef=array((*batch, p), dtype),
        shift=array((*batch, p), dtype),
        rss=array(batch, real),
        residual_norm=array(batch, real),
        misfit=array(batch, real),
        status=array(batch, jnp.int8),
        factor=matrix,
        logdet=array(designs, real),
        cond=array(designs, real),
        rank=array(designs, jnp.int32),
        nobs=array(designs, jnp.int32),
    )
    return solution, matrix if prior is not None and prior.cov is not None else None


def _exact_rows(operands: Operands, ndim: int, route: Route) -> tuple[jax.Array, jax.Array]:
    """XF and the residuals, which cancel too much to be formed from a rounded design."""
    rows, dtype = exact.restore(operands[0]), operands[0].y.dtype
    solution, _ = _implementation(
        (rows._replace(y=rows.y.astype(rows.X.dtype)), operands[1]), ndim, route
    )
    residual = rows.y - jnp.einsum("...np,...p->...n", rows.X, solution.coef)
    return (rows.X @ solution.factor).astype(dtype), residual.astype(dtype)


def _exact_rows_shapes(operands: Operands, ndim: int) -> tuple[Any, Any]:
    solution, (n, p) = _shapes(operands, ndim)[0], operands[0].X.shape[-2:]
    return (
        jax.ShapeDtypeStruct((*solution.rank.shape, n, p), solution.coef.dtype),
        jax.ShapeDtypeStruct((*solution.rss.shape, n), solution.coef.dtype),
    )


def _tangents(operands: Operands, d_operands: Operands, result: Result) -> Any:
    rows = operands[0]
    exact_rows = None if rows.exact is None else _solve_exact_rows(operands, rows.y.ndim - 1)
    return derivatives.tangents(*operands, *d_operands, *result, exact_rows)


_solve = BatchedPrimitive("jaxest_solve", _implementation, _shapes, _tangents)
_solve_exact_rows = BatchedPrimitive("jaxest_exact_rows", _exact_rows, _exact_rows_shapes)
