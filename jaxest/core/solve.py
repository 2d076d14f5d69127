"""The one solver behind every estimator."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxest.core import derivatives, exact
from jaxest.core.arrays import namespace
from jaxest.core.portable import drivers as portable
from jaxest.core.primitive import BatchedPrimitive
from jaxest.core.route import Route
from jaxest.core.types import Prior, Rows, Solution, member_shapes

Operands = tuple[Rows, Prior | None]
Members = dict[str, Any]


def solve(
    rows: Rows, prior: Prior | None = None, wanted: tuple[str, ...] = Solution._fields
) -> tuple[Solution, jax.Array | None]:
    """The solution and, under a prior given by its covariance, its `cov_tangent`.

    That is a matrix of zeros to add to FFᴴ. It carries the derivative of the posterior covariance
    in the prior's, which can point out of F's span when the prior is singular. From NumPy arrays it
    is None, and so are the members that are not `wanted`.
    """
    members = _solve((rows, prior), rows.y.ndim - 1, wanted)
    return _as_solution(members), members.get("cov_tangent")


def pseudo_inverse(A: jax.Array) -> jax.Array:
    """Differentiable at constant rank: the solutions for the columns of the identity."""
    n = A.shape[-2]
    identity = namespace(A).eye(n, dtype=A.dtype).reshape((1,) * (A.ndim - 2) + (n, n))
    return solve(Rows(A[..., None, :, :], identity), wanted=("coef",))[0].coef.mT


def _as_solution(members: Members) -> Solution:
    return Solution._make(map(members.get, Solution._fields))


def _implementation(
    operands: Operands, ndim: int, route: Route, wanted: tuple[str, ...]
) -> Members:
    given, prior = operands
    needed = {*wanted} if given.exact is None else {*wanted, "coef"}
    rows, names = exact.restore(given), tuple(sorted(needed & _names(prior)))
    prior = prior and Prior(prior.root, prior.flat, prior.mean)
    kernels = route.kernels("drivers")
    if not names:
        members = {}
    elif kernels is not None and kernels.suit(rows):
        members = kernels.solve(rows, prior, names)
    else:
        members = portable.solve(rows, prior, names, route)
    if "cov_tangent" in wanted:
        shape = _shapes(operands, ndim)["cov_tangent"]
        members["cov_tangent"] = namespace(*rows).zeros(shape.shape, shape.dtype)
    return members if given.exact is None else exact.rounded(members, _shapes(operands, ndim))


def _names(prior: Prior | None) -> set[str]:
    return set(Solution._fields) - ({"logdet"} if prior is None else {"centre", "spread"})


def _shapes(operands: Operands, ndim: int) -> Members:
    rows, prior = operands
    shapes = member_shapes(_names(prior), rows, prior)
    if prior is not None and prior.cov is not None:
        shapes["cov_tangent"] = shapes["factor"]
    return shapes


def _exact_rows(operands: Operands, ndim: int, route: Route) -> tuple[jax.Array, jax.Array]:
    """XF and the residuals, which cancel too much to be formed from a rounded design."""
    rows, dtype = exact.restore(operands[0]), operands[0].y.dtype
    members = _implementation((rows, operands[1]), ndim, route, ("coef", "factor"))
    residual = rows.y - jnp.einsum("...np,...p->...n", rows.X, members["coef"])
    return (rows.X @ members["factor"]).astype(dtype), residual.astype(dtype)


def _exact_rows_shapes(operands: Operands, ndim: int) -> tuple[Any, Any]:
    shapes, (n, p) = _shapes(operands, ndim), operands[0].X.shape[-2:]
    return (
        jax.ShapeDtypeStruct((*shapes["rank"].shape, n, p), shapes["coef"].dtype),
        jax.ShapeDtypeStruct((*shapes["rss"].shape, n), shapes["coef"].dtype),
    )


def _tangents(operands: Operands, d_operands: Operands, members: Members) -> Members:
    rows, prior = operands
    exact_rows = None if rows.exact is None else _solve_exact_rows(operands, rows.y.ndim - 1)
    solution, cov_tangent = _as_solution(members), members.get("cov_tangent")
    tangents = derivatives.tangents(rows, prior, *d_operands, solution, cov_tangent, exact_rows)
    return {name: tangents.get(name) for name in members}


_solve = BatchedPrimitive("jaxest_solve", _implementation, _shapes, _tangents, selective=True)
_solve_exact_rows = BatchedPrimitive("jaxest_exact_rows", _exact_rows, _exact_rows_shapes)
