"""Replace a problem's n weighted rows by the p + 1 plain ones of its `Triangle`.

The derivative of the result is not triangular, so treat it as rows. That derivative is always exact
to first order, and to every order where [X y] has full rank. Under differentiation the triangle may
be another with the same Gram matrix, so never mix the two.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest.core import linalg
from jaxest.core.arrays import all_finite, finite, hermitian, joined, namespace, pad_end, trailing
from jaxest.core.batches import batch_shape
from jaxest.core.portable import drivers as portable
from jaxest.core.primitive import BatchedPrimitive
from jaxest.core.product import matmul, matvec
from jaxest.core.route import Route
from jaxest.core.solve import pseudo_inverse
from jaxest.core.sums import length
from jaxest.core.types import Rows, Triangle, design_batch, member_shapes, used, weighted
from jaxest.status import Status, flag


def compress(rows: Rows) -> Rows:
    """One triangle per problem. A problem with a fault gets zeros, and a status."""
    X, y, status = _compressed(rows) if namespace(*rows) is np else _differentiable(rows)
    return Rows(X, y, status=status)


def compress_shared(rows: Rows) -> Rows:
    """`compress`, but a shared design stays shared, and a response with a fault becomes NaN.

    The derivative then needs X of full rank.
    """
    if design_batch(rows) == batch_shape(rows, rows.y.ndim - 1):
        return compress(rows)
    X, root, status = whitened(rows.X, rows)
    y = used(root, rows.y)
    live, y = all_finite(y, -1)[..., None], weighted(root, finite(y))
    Q, R = factorise(X)
    c = matvec(hermitian(Q), y)
    response = joined([c, length(y - matvec(Q, c))[..., None]], -1)
    return Rows(pad_end(R, -2, 1), namespace(y).where(live, response, np.nan), status=status)


def augmented(rows: Rows) -> Array:
    """[X y]."""
    return joined([rows.X, rows.y[..., None]], -1)


def root_weights(rows: Rows) -> tuple[Array | None, Array]:
    """√w, differentiably and with 0 for a faulty weight, and each row's status from its weight."""
    xp, w = namespace(*rows), rows.weight()
    if w is None:
        return None, xp.zeros((1,) * rows.y.ndim, np.int8)
    status = xp.maximum(
        flag(w < 0, Status.INVALID_COVARIANCE), flag(~xp.isfinite(w), Status.NONFINITE)
    )
    positive = (w > 0) & xp.isfinite(w)
    return xp.where(positive, xp.sqrt(xp.where(positive, w, 1)), 0), status


def whitened(A: Array, rows: Rows) -> tuple[Array, Array | None, Array]:
    """√w A with zeros for faulty values, √w, and the status."""
    xp, (root, status) = namespace(A), root_weights(rows)
    column = None if root is None else root[..., None]
    A = used(column, A)
    status = xp.maximum(status.max(-1), flag(~all_finite(A, (-2, -1)), Status.NONFINITE))
    status = status if rows.status is None else xp.maximum(status, rows.status)
    return weighted(column, finite(A)), root, status


def factorise(A: Array) -> tuple[Array, Array]:
    """A = QR with a square R, differentiable at any rank."""
    return linalg.qr(A) if namespace(A) is np else _factorise(A)


@jax.custom_jvp
def _factorise(A: Array) -> tuple[Array, Array]:
    return linalg.qr(A)


@_factorise.defjvp
def _factorise_jvp(primals: Any, tangents: Any) -> Any:
    """Q does not turn within its own span: keeping R triangular would need R⁻¹ at first order."""
    (Q, R), (dA,) = _factorise(*primals), tangents
    dR, sizes = matmul(hermitian(Q), dA), lax.stop_gradient(length(R.mT))
    sizes = jnp.where(sizes > 0, sizes, 1)[..., None, :]
    return (Q, R), (matmul((dA - matmul(Q, dR)) / sizes, pseudo_inverse(R / sizes)), dR)


def _compressed(rows: Rows) -> tuple[Array, Array, Array]:
    names = "R", "projection", "row_status"
    R, y, status = map(_triangle(rows, rows.y.ndim - 1, names).get, names)
    xp, nonfinite = namespace(y), ~(all_finite(R, (-2, -1)) & all_finite(y, -1))
    status = xp.maximum(status, flag(nonfinite, Status.NONFINITE))
    R, y = (xp.where(trailing(status, a) == Status.OK.value, a, 0) for a in (R, y))
    return R, y, status


_differentiable = jax.custom_jvp(_compressed)


@_differentiable.defjvp
def _compressed_jvp(primals: Any, tangents: Any) -> Any:
    def whole(rows: Rows) -> tuple[Array, Array, Array]:
        A, _, status = whitened(augmented(rows), rows)
        T = factorise(jnp.where(trailing(status, A) == Status.OK.value, A, 0))[1]
        return T[..., :-1], T[..., -1], status

    return jax.jvp(whole, primals, tangents)


def _implementation(rows: Rows, ndim: int, route: Route, wanted: tuple[str, ...]) -> Any:
    kernels = route.kernels("drivers")
    if kernels is not None and kernels.suit(rows):
        return kernels.triangle(rows, wanted)
    return portable.triangle(rows, wanted, route)


_triangle = BatchedPrimitive(
    "jaxest_triangle",
    _implementation,
    lambda rows, ndim: member_shapes(Triangle._fields, rows, None),
    selective=True,
)
