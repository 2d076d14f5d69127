"""Square roots of covariance matrices, with a status in place of jitter."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest.core import linalg
from jaxest.core.arrays import (
    abs2,
    as_diagonal,
    branch,
    finite,
    hermitian,
    hermitian_part,
    identity_like,
    inner,
    joined,
    namespace,
    real_diagonal,
    total,
    trailing,
    upper_half,
)
from jaxest.core.batches import batch_shape
from jaxest.core.compress import compress
from jaxest.core.primitive import BatchedPrimitive
from jaxest.core.product import matmul
from jaxest.core.rank import PIVOT_FLOOR
from jaxest.core.route import Route
from jaxest.core.sums import length
from jaxest.core.types import Rows
from jaxest.status import Status, flag

GAP = 32  # a ratio of eigenvalues


def _unit_diagonal(matrix: Array, route: Route) -> tuple[Array, Array, Array]:
    """The Hermitian part scaled to a unit diagonal, the scales, and the faults seen on the way."""
    xp, eps, matrix = namespace(matrix), np.finfo(matrix.dtype).eps, route.widen(matrix)
    diagonal = real_diagonal(matrix)
    scale = xp.sqrt(xp.where(diagonal > 0, diagonal, 1))
    scaled = matrix / scale[..., None] / scale[..., None, :]
    invalid = (abs(scaled - hermitian(scaled)) > eps**0.5) | (diagonal <= 0)[..., None] & (
        matrix != 0
    )
    status = xp.maximum(
        flag(~xp.isfinite(matrix), Status.NONFINITE), flag(invalid, Status.INVALID_COVARIANCE)
    ).max((-2, -1))
    return hermitian_part(finite(scaled)), scale, status


def _or_identity(status: Array, matrix: Array) -> Array:
    valid = trailing(status == Status.OK.value, matrix)
    return namespace(matrix).where(valid, matrix, identity_like(matrix))


class Whitening(NamedTuple):
    """W = T⁻¹ for the lower T with TTᴴ = M; the identity where the status is not OK."""

    matrix: Array
    status: Array

    @property
    def logdet(self) -> Array:
        """Of M."""
        return -2 * namespace(self.matrix).log(real_diagonal(self.matrix)).sum(-1)


def whitening(matrix: Array) -> Whitening:
    """Of a definite matrix."""
    return _of_matrix((matrix, None), matrix.ndim - 2)


def whitening_of_factor(L: Array) -> Whitening:
    """Of LLᴴ, which is not formed."""
    return _of_factor((None, L), L.ndim - 2)


def whitening_beside_identity(A: Array, zeros: Array | None = None) -> Whitening:
    """Of I + AAᴴ + zeros, where the last carry only a derivative."""
    return _beside_identity((zeros, A), A.ndim - 2)


def _from_matrix(operands: Any, ndim: int, route: Route) -> Whitening:
    matrix, (W, status) = operands[0], _definite_shapes(operands, ndim)
    kernels = route.kernels("factorisations", namespace(matrix))
    if kernels is not None and kernels.suit("whitening", status.shape, W.shape[-2:]):
        return Whitening(*kernels.run("whitening", [matrix], [W, status]))
    scaled, scale, status = _unit_diagonal(matrix, route)
    R, least = (
        linalg.cholesky(scaled) * scale[..., None, :],
        PIVOT_FLOOR * np.finfo(matrix.dtype).eps,
    )
    return _from_triangle(R, least**0.5, status, matrix.dtype)


def _from_factor(operands: Any, ndim: int, route: Route) -> Whitening:
    L = operands[1]
    R, status = _triangle(hermitian(route.widen(L)))
    return _from_triangle(R, PIVOT_FLOOR * np.finfo(L.dtype).eps, status, L.dtype)


def _from_factor_and_identity(operands: Any, ndim: int, route: Route) -> Whitening:
    xp, A, shape = (
        namespace(operands[1]),
        operands[1],
        _definite_shapes(operands, ndim).matrix.shape,
    )
    R, status = _triangle(joined([hermitian(A), xp.eye(shape[-1], dtype=A.dtype)], -2))
    W, status = _from_triangle(R, 0, status, A.dtype)
    return Whitening(xp.broadcast_to(W, shape), xp.broadcast_to(status, shape[:-2]))


def _triangle(A: Array) -> tuple[Array, Array]:
    y = namespace(A).zeros((1,) * (A.ndim - 2) + A.shape[-2:-1], A.dtype)
    triangle = compress(Rows(A, y))
    return triangle.R[..., :-1, :], triangle.row_status


def _from_triangle(R: Array, least: Any, status: Array, dtype: np.dtype) -> Whitening:
    """With unit columns, R must have no singular value below the `least`.

    Its pivots do not show that, but the rows of its inverse do.
    """
    xp = namespace(R)
    # From WRᴴ = I, since that is the inverse whose product with the matrix's root is accurate.
    W = linalg.upper_inverse(hermitian(R)[..., ::-1, ::-1])[..., ::-1, ::-1]
    definite = (length(W * length(R.mT)[..., None, :]) * least < 1).all(-1)
    status = xp.where(status > 0, status, flag(~definite, Status.INVALID_COVARIANCE))
    return Whitening(_or_identity(status, W).astype(dtype), status)


def _definite_shapes(operands: tuple[Any, Any], ndim: int) -> Any:
    batch, given = batch_shape(operands, ndim), jax.tree.leaves(operands)[0]
    n = given.shape[-2]
    array: type = jax.ShapeDtypeStruct
    return Whitening(array((*batch, n, n), given.dtype), array(batch, jnp.int8))


def _definite_tangents(operands: Any, d_operands: Any, result: Whitening) -> Any:
    (_, factor), (d_matrix, d_factor), (W, status) = operands, d_operands, result
    valid, halves = (status == Status.OK.value)[..., None, None], []
    if d_factor is not None:
        seen = matmul(W, finite(factor))
        halves.append(matmul(W, matmul(jnp.where(valid, d_factor, 0), hermitian(seen))))
    if d_matrix is not None:
        halves.append(matmul(matmul(W, jnp.where(valid, d_matrix, 0)), hermitian(W)) / 2)
    half = total(halves)
    change = -matmul(hermitian(upper_half(half + hermitian(half))), W)
    return Whitening._make([jnp.where(valid, change, 0), None])


class Semidefinite(NamedTuple):
    """M = root @ rootᴴ. Constant under differentiation; the identity where the status is not OK."""

    root: Array
    whitener: Array  # a generalised inverse of root, without the directions that are nearly null
    basis: Array  # B with BᴴMB = I, but for the columns that `null` marks
    null: Array  # these columns of basis are an orthonormal basis of M's null space
    status: Array


def semidefinite_root(matrix: Array) -> Semidefinite:
    return _semidefinite_root(matrix, matrix.ndim - 2)


def semidefinite_status(matrix: Array) -> Array:
    """That of `semidefinite_root`, for the cost of one Cholesky factorisation."""
    return _semidefinite_status(matrix, matrix.ndim - 2)


def _status(matrix: Array, ndim: int, route: Route) -> Array:
    """Eigenvalues may be negative by what rounding the entries can do."""
    xp, p, (scaled, _, status) = namespace(matrix), matrix.shape[-1], _unit_diagonal(matrix, route)
    rounding = (
        PIVOT_FLOOR * p * float(np.finfo(matrix.dtype).eps) * abs(scaled).sum(-1).max(-1).clip(1)
    )
    R = linalg.cholesky(scaled + rounding[..., None, None] * identity_like(scaled))
    indefinite = flag(~(real_diagonal(R) > 0).all(-1), Status.INVALID_COVARIANCE)
    return xp.where(status > 0, status, indefinite)  # type: ignore[no-any-return]


def _semidefinite(matrix: Array, ndim: int, route: Route) -> Semidefinite:
    xp, p, eps = namespace(matrix), matrix.shape[-1], float(np.finfo(matrix.dtype).eps)
    scaled, scale, status = _unit_diagonal(matrix, route)
    # A zero on the diagonal splits off exactly, and need not fail the Cholesky factorisation.
    zero = real_diagonal(scaled) == 0
    outside, ones = zero[..., None] | zero[..., None, :], as_diagonal(zero.astype(scaled.dtype))
    R = linalg.cholesky(scaled + ones)
    inverse = linalg.upper_inverse(R)
    regular = abs2(inverse).sum((-2, -1)) < p * eps**-0.5
    by_cholesky = hermitian(R), hermitian(inverse), inverse / scale[..., None], zero, status

    def by_eigenvalues() -> Any:
        # A diagonal of 2p puts the split-off coordinates above all the others.
        values, V = linalg.svd(scaled + 2 * p * ones)
        # The singular values are the eigenvalues, but for the sign that these quotients show. From
        # the matrix as it was given, they are also the more accurate of the small ones.
        unscaled, split = V / scale[..., None], values > 1.5 * p
        quotients = inner(unscaled.mT, (hermitian_part(finite(route.widen(matrix))) @ unscaled).mT)
        largest = xp.where(split, 1, values).max(-1, keepdims=True)
        cutoff, signed = (
            PIVOT_FLOOR * eps * largest,
            xp.where(split | (quotients > values / 2), 1, -1),
        )
        values = xp.where(values < cutoff, quotients, signed.astype(values.dtype) * values)
        # Null directions leave a gap above them. Where the values fall steadily past the matrix's
        # rounding, as a fine smoothness penalty's do, only those that it visibly disturbs are null.
        steady = ((values > cutoff) & (values < GAP * cutoff)).any(-1, keepdims=True)
        own_rounding = min(PIVOT_FLOOR * float(np.finfo(values.dtype).eps), eps / 16) * largest
        disturbed = own_rounding - values.min(-1, keepdims=True).clip(max=0)
        null = split | (values <= xp.where(steady, xp.minimum(cutoff, disturbed), cutoff))
        root = xp.sqrt(xp.maximum(values, 0))

        V = xp.where(zero[..., None] == split[..., None, :], V, 0)

        def with_values(values: Array) -> Array:
            return (V * values[..., None, :]) @ hermitian(V)

        order = xp.argsort(~null, axis=-1, stable=True)
        basis = xp.take_along_axis(V / scale[..., None], order[..., None, :], -1)
        null, sizes = (xp.take_along_axis(a, order, -1) for a in (null, root))
        basis = xp.where(null[..., None, :], linalg.qr(basis)[0], basis / sizes[..., None, :])
        whitener = with_values(xp.where(values > eps**0.5, 1 / root, 0))
        results = with_values(root), whitener, basis, null, _status(matrix, ndim, route)
        return jax.tree.map(lambda a, b: xp.where(trailing(regular, a), a, b), by_cholesky, results)

    root, whitener, basis, null, status = branch(regular.all(), lambda: by_cholesky, by_eigenvalues)
    root = xp.where(outside, 0, root) * scale[..., None]
    whitener = xp.where(outside, 0, whitener) / scale[..., None, :]
    root, whitener, basis = (
        _or_identity(status, a).astype(matrix.dtype) for a in (root, whitener, basis)
    )
    return Semidefinite(
        root, whitener, basis, null & (status == Status.OK.value)[..., None], status
    )


def _semidefinite_shapes(matrix: Any, ndim: int) -> Any:
    array: type = jax.ShapeDtypeStruct
    square = array(matrix.shape, matrix.dtype)
    null, status = array(matrix.shape[:-1], bool), array(matrix.shape[:-2], jnp.int8)
    return Semidefinite(square, square, square, null, status)


_of_matrix, _of_factor, _beside_identity = (
    BatchedPrimitive(f"jaxest_whitening{f.__name__}", f, _definite_shapes, _definite_tangents)
    for f in (_from_matrix, _from_factor, _from_factor_and_identity)
)
_semidefinite_status = BatchedPrimitive(
    "jaxest_root_status", _status, lambda *given: _semidefinite_shapes(*given).status
)
_semidefinite_root = BatchedPrimitive("jaxest_root", _semidefinite, _semidefinite_shapes)
