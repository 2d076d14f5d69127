"""The one solver behind every estimator."""

from typing import Any

import jax

from jaxest.core import derivatives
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
    rows, prior = operands
    xp, names = namespace(*rows), tuple(filter(_names(prior).__contains__, wanted))
    prior, kernels = (
        prior and Prior(prior.root, prior.flat, prior.mean),
        route.kernels("drivers", xp),
    )
    if not names:
        members = {}
    elif kernels is not None and kernels.suit(rows, prior):
        members = kernels.solve(rows, prior, names)
    else:
        members = portable.solve(rows, prior, names, route)
    if "cov_tangent" in wanted:
        shape = _shapes(operands, ndim)["cov_tangent"]
        members["cov_tangent"] = xp.zeros(shape.shape, shape.dtype)
    return members


def _names(prior: Prior | None) -> set[str]:
    return set(Solution._fields) - ({"logdet"} if prior is None else {"centre", "spread"})


def _shapes(operands: Operands, ndim: int) -> Members:
    rows, prior = operands
    shapes = member_shapes(_names(prior), rows, prior)
    if prior is not None and prior.cov is not None:
        shapes["cov_tangent"] = shapes["factor"]
    return shapes


def _tangents(operands: Operands, d_operands: Operands, members: Members) -> Members:
    (rows, prior), (d_rows, d_prior) = operands, d_operands
    # The kernels take y in single precision beside a design in double.
    rows, d_rows = (
        a._replace(y=None if a.y is None else a.y.astype(rows.dtype)) for a in (rows, d_rows)
    )  # type: ignore[arg-type]
    solution, cov_tangent = _as_solution(members), members.get("cov_tangent")
    tangents = derivatives.tangents(rows, prior, d_rows, d_prior, solution, cov_tangent)
    return {name: tangents.get(name) for name in members}


_solve = BatchedPrimitive("jaxest_solve", _implementation, _shapes, _tangents, selective=True)
