"""Replace a problem's n weighted rows by the few plain ones of its `Triangle`.

The derivative of a triangle is Qᴴ dA, which is not triangular, so treat it as rows. It is exact to
first order at any rank. It is exact to every order while columns of [X y] that depend on each other
stay so. Under differentiation the triangle may be another with the same Gram matrix, so never mix
the two.
"""

import functools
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
from jaxest.core.types import (
    Rows,
    Triangle,
    design_batch,
    member_shapes,
    shares_designs,
    used,
    weighted,
)
from jaxest.status import Status, flag


def compress(rows: Rows, with_ones: bool = False, shared: bool = False) -> Triangle:
    """One triangle per problem. A problem with a fault gets zeros, and a status.

    If `shared`, a design that several responses have stays one, and a response with a fault gets
    NaN. The derivative then needs a design of full rank.
    """
    with_ones = with_ones or rows.constant is not None
    rows = rows._replace(reading=rows.reading._replace(with_ones=with_ones))
    shared = shared and shares_designs(rows)
    return (_compressed if namespace(*rows) is np else _differentiable)(shared, rows)  # type: ignore[no-any-return]


def square_triangle(A: Array) -> Array:
    """That of the rows [X 1 y]."""
    return compress(Rows(A[..., :-2], A[..., -1], constant=A[..., -2])).square()


def whitened(A: Array, rows: Rows) -> tuple[Array, Array | None, Array]:
    """Differentiably: √w A with zeros for faulty values, √w, and each row's status."""
    xp, w, root = namespace(A), rows.weight(), None
    status = xp.zeros((), np.int8)
    if w is not None:
        status = xp.maximum(
            flag(w < 0, Status.INVALID_COVARIANCE), flag(~xp.isfinite(w), Status.NONFINITE)
        )
        positive = (w > 0) & xp.isfinite(w)
        root = xp.where(positive, xp.sqrt(xp.where(positive, w, 1)), 0)
    column = None if root is None else root[..., None]
    A = used(column, A)
    clean = finite(A)
    faulty = xp.zeros(A.shape[:-1], bool) if clean is A else ~all_finite(A, -1)
    status = xp.maximum(status, flag(faulty, Status.NONFINITE))
    status = status if rows.status is None else xp.maximum(status, rows.status[..., None])
    return weighted(column, clean), root, status


def _compressed(shared: bool, rows: Rows) -> Triangle:
    names = tuple(_shapes(rows, rows.y.ndim - 1)) if rows.reading.with_ones else _WITHOUT_ONES
    triangle = Triangle(**_triangle(rows, rows.y.ndim - 1, names))
    xp, own = namespace(triangle.R), [] if shared else [triangle.projection[..., None]]
    complete = xp is np and (shared or triangle.nobs.shape == triangle.projection.shape[:-1])
    if (
        complete
        and not triangle.row_status.any()
        and all(np.isfinite(a).all() for a in triangle[:2])
    ):
        return triangle
    valid = functools.reduce(xp.logical_and, [all_finite(a, (-2, -1)) for a in (triangle.R, *own)])
    return _without_faults(
        triangle, xp.maximum(triangle.row_status, flag(~valid, Status.NONFINITE))
    )


def _without_faults(triangle: Triangle, status: Array) -> Triangle:
    xp, valid = namespace(status), status == Status.OK.value
    R, projection, constant = jax.tree.map(
        lambda a: xp.where(trailing(valid, a), a, 0),
        (triangle.R, triangle.projection, triangle.constant),
    )
    # Through `valid`, vmap batches these alike here and in the derivative rule, as JAX needs.
    nobs, logs = (xp.where(valid, a, a) for a in (triangle.nobs, triangle.log_weights))
    return Triangle(R, projection, nobs, logs, status, constant)


_differentiable = jax.custom_jvp(_compressed, nondiff_argnums=(0,))


@_differentiable.defjvp
def _compressed_jvp(shared: bool, primals: Any, tangents: Any) -> Any:
    return jax.jvp(functools.partial(_by_factorising, shared), primals, tangents)


def _by_factorising(shared: bool, rows: Rows) -> Triangle:
    p, X, y = rows.X.shape[-1], rows.design(), rows.y.astype(rows.dtype)
    A, root, status = whitened(X if shared else joined([X, y[..., None]], -1), rows)
    status = jnp.broadcast_to(
        status.max(-1), design_batch(rows) if shared else batch_shape(rows, y.ndim - 1)
    )
    Q, T = _factorise(
        jnp.where(trailing(status, A) == Status.OK.value, A, 0),
        p if rows.reading.with_ones else None,
    )
    if shared:
        y = used(root, y)
        live, y = all_finite(y, -1)[..., None], weighted(root, finite(y))
        c = matvec(hermitian(Q), y)
        rest = length(y - matvec(Q, c))[..., None].astype(c.dtype)
        T, projection = pad_end(T, -2, 1), jnp.where(live, joined([c, rest], -1), np.nan)
    else:
        projection = T[..., -1]
    constant = T[..., p] if rows.reading.with_ones else None
    triangle = Triangle(
        T[..., :p], projection, rows.nobs(), rows.log_weights().sum(-1), status, constant
    )
    return _without_faults(triangle, status)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _factorise(A: Array, ones: int | None) -> tuple[Array, Array]:
    """A = QR. `ones` is the column of ones, if there is one, which an intercept repeats."""
    return linalg.qr(A)


@_factorise.defjvp
def _factorise_jvp(ones: int | None, primals: Any, tangents: Any) -> Any:
    """Q does not turn within its own span: keeping R triangular would need R⁻¹ at first order."""
    (Q, R), (dA,) = _factorise(*primals, ones), tangents
    dR, sizes = matmul(hermitian(Q), dA), lax.stop_gradient(length(R.mT))
    sizes = jnp.where(sizes > 0, sizes, 1)[..., None, :]
    if ones is not None:  # made tiny, so that Q follows the intercept where the two part
        sizes = sizes.at[..., ones].divide(np.finfo(R.dtype).eps ** 0.5)
    return (Q, R), (matmul((dA - matmul(Q, dR)) / sizes, pseudo_inverse(R / sizes)), dR)


def _implementation(rows: Rows, ndim: int, route: Route, wanted: tuple[str, ...]) -> Any:
    kernels = route.kernels("drivers", namespace(*rows))
    if kernels is not None and kernels.suit(rows):
        return kernels.triangle(rows, wanted)
    return portable.triangle(rows, wanted, route)


_WITHOUT_ONES = Triangle._fields[:-1]


def _shapes(rows: Rows, ndim: int) -> dict[str, Any]:
    return member_shapes(Triangle._fields if rows.reading.with_ones else _WITHOUT_ONES, rows, None)


_triangle = BatchedPrimitive("jaxest_triangle", _implementation, _shapes, selective=True)
