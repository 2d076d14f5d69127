"""Replace a problem's n weighted rows by p + 1 plain ones with the same Gram matrix.

The result is a triangle, whatever the rank. Its derivative is not triangular, so treat it as rows.
That derivative is always exact to first order, and to every order where [X y] has full rank.
Under differentiation the triangle may be another with the same Gram matrix, so never mix the two.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxest.core import householder, qr, small
from jaxest.core.batches import batch_shape, map_chunks
from jaxest.core.dense import all_finite, finite, hermitian
from jaxest.core.primitive import BatchedPrimitive
from jaxest.core.product import matmul, matvec
from jaxest.core.projection import design_batch
from jaxest.core.route import Route
from jaxest.core.selection import Selection
from jaxest.core.sums import length, trailing
from jaxest.core.types import Rows, used, weighted
from jaxest.status import Status, flag


def compress(rows: Rows) -> Rows:
    """One triangle per problem. Faults become its status, or NaN in its response."""
    X, y, status = _triangle(rows)
    return Rows(X, y, status=status)


def compress_shared(rows: Rows) -> Rows:
    """`compress`, but a shared design stays shared. Its derivative then needs X of full rank."""
    if design_batch(rows, None, rows.y.ndim - 1) is None:
        return compress(rows)
    X, root, status = whitened(rows.X, rows)
    y = used(root, rows.y)
    live, y = all_finite(y, -1)[..., None], weighted(root, finite(y))
    Q, R = factorise(X)
    c = matvec(hermitian(Q), y)
    response = jnp.concatenate([c, length(y - matvec(Q, c))[..., None]], axis=-1)
    R = jnp.concatenate([R, jnp.zeros_like(R[..., :1, :])], axis=-2)
    return Rows(R, jnp.where(live, response, jnp.nan), status=status)


def root_weights(rows: Rows) -> tuple[Array | None, Array]:
    """√w, differentiably and with 0 for a faulty weight, and each row's status from its weight."""
    w = rows.weight(rows.X.dtype)
    if w is None:
        return None, jnp.zeros((1,) * rows.y.ndim, jnp.int8)
    status = jnp.maximum(
        flag(w < 0, Status.INVALID_COVARIANCE), flag(~jnp.isfinite(w), Status.NONFINITE)
    )
    positive = (w > 0) & jnp.isfinite(w)
    return jnp.where(positive, jnp.sqrt(jnp.where(positive, w, 1)), 0), status


def whitened(A: Array, rows: Rows) -> tuple[Array, Array | None, Array]:
    """√w A with zeros for faulty values, √w, and the status."""
    root, status = root_weights(rows)
    column = None if root is None else root[..., None]
    A = used(column, A)
    status = jnp.maximum(status.max(-1), flag(~all_finite(A, (-2, -1)), Status.NONFINITE))
    status = status if rows.status is None else jnp.maximum(status, rows.status)
    return weighted(column, finite(A)), root, status


def factorise(A: Array) -> tuple[Array, Array]:
    """A = QR with a square R, differentiable at any rank."""
    return _factorise(A, A.ndim - 2)


def _factorise_implementation(A: Array, ndim: int, route: Route) -> tuple[Array, Array]:
    Q, R = qr.orthogonal_factors(route.widen(A).reshape(-1, *A.shape[ndim:]), A.dtype, route)
    return Q.reshape(A.shape).astype(A.dtype), R.reshape(A.shape[:ndim] + R.shape[1:]).astype(
        A.dtype
    )


def _factorise_shapes(A: Any, ndim: int) -> tuple[Any, Any]:
    square = (*A.shape[:ndim], A.shape[-1], A.shape[-1])
    return jax.ShapeDtypeStruct(A.shape, A.dtype), jax.ShapeDtypeStruct(square, A.dtype)


def _factorise_tangents(A: Array, dA: Array, result: tuple[Array, Array]) -> tuple[Array, Array]:
    """Q does not turn within its own span: keeping R triangular would need R⁻¹ at first order."""
    Q, R = result
    dR, sizes = matmul(hermitian(Q), dA), lax.stop_gradient(length(R.mT))
    sizes = jnp.where(sizes > 0, sizes, 1)[..., None, :]
    return matmul((dA - matmul(Q, dR)) / sizes, jnp.linalg.pinv(R / sizes)), dR


@jax.custom_jvp
def _triangle(rows: Rows) -> tuple[Array, Array, Array]:
    """By projection where designs are shared, and otherwise in chunks and without Q."""
    ndim = rows.y.ndim - 1
    if design_batch(rows, None, ndim) is None:
        T, status = _chunked(rows, ndim)
        return T[..., :-1], T[..., -1], status
    X, y, *_, status = compress_shared(rows)
    batch = batch_shape(rows, ndim)
    return jax.tree.map(lambda x: jnp.broadcast_to(x, batch + x.shape[ndim:]), (X, y, status))


@_triangle.defjvp
def _triangle_jvp(primals: Any, tangents: Any) -> Any:
    def whole(rows: Rows) -> tuple[Array, Array, Array]:
        A, _, status = whitened(householder.augmented(rows), rows)
        T = factorise(jnp.where(trailing(status, A) == Status.OK.value, A, 0))[1]
        return T[..., :-1], T[..., -1], status

    return jax.jvp(whole, primals, tangents)


def _chunked_implementation(rows: Rows, ndim: int, route: Route) -> tuple[Array, Array]:
    batch, (n, p) = batch_shape(rows, ndim), rows.X.shape[-2:]

    def chunk(start: Array, count: int) -> tuple[Array, Array]:
        problems = Selection(rows, batch, start, count)
        if count >= small.LANES and p < qr.NARROW:
            T, negative, nonfinite = _narrow(problems.rows(), route)
        else:
            T, _, negative, nonfinite = householder.triangle_of(problems, route)
        status = householder.faults(problems.rows(), None, jnp.ones(count), negative, nonfinite)
        return jnp.where(trailing(status, T) == Status.OK, T, 0).astype(rows.X.dtype), status

    T, status = map_chunks(chunk, math.prod(batch), route.chunk_bytes // (8 * (n + p) * (p + 1)))
    return T.reshape(batch + T.shape[1:]), status.reshape(batch)


def _narrow(rows: Rows, route: Route) -> tuple[Array, Array, Array]:
    """The triangles, whether a weight is negative, and whether a value is not finite."""
    dtype = route.working_dtype(rows.X)
    w, columns = rows.weight(dtype), [*jnp.unstack(rows.X, axis=-1), rows.y]
    root = None if w is None or rows.weights is None else jnp.sqrt(w)
    columns = [weighted(root, used(w, column.astype(dtype))) for column in columns]
    T = qr.narrow_triangle([*jnp.broadcast_arrays(*columns)], route)
    negative = jnp.zeros(1, bool) if w is None or root is None else (w < 0).any(-1)
    return T, negative, ~all_finite(T, (1, 2))


def _chunked_shapes(rows: Rows, ndim: int) -> tuple[Any, Any]:
    batch, size = batch_shape(rows, ndim), rows.X.shape[-1] + 1
    return jax.ShapeDtypeStruct((*batch, size, size), rows.X.dtype), jax.ShapeDtypeStruct(
        batch, jnp.int8
    )


_factorise = BatchedPrimitive(
    "jaxest_qr", _factorise_implementation, _factorise_shapes, _factorise_tangents
)
_chunked = BatchedPrimitive("jaxest_triangle", _chunked_implementation, _chunked_shapes)
