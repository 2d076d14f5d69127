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
    namespace,
    or_nan,
    real_diagonal,
    trailing,
    upper_half,
)
from jaxest.core.batches import batch_shape
from jaxest.core.primitive import BatchedPrimitive
from jaxest.core.product import matmul
from jaxest.core.route import Route
from jaxest.core.sums import length
from jaxest.status import Status, flag

ROUNDING = 8  # in ε: pivots and eigenvalues this small are indistinguishable from zero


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


def whitening(matrix: Array | None, factor: Array | None = None) -> Whitening:
    """Of a definite matrix. Its value comes from `factor`, if that is given."""
    given = matrix if factor is None else factor
    assert given is not None
    return _whitening((matrix, factor), given.ndim - 2)


def inverse_root(matrix: Array) -> Array:
    """The whitening matrix of the Hermitian part, or NaN unless that is definite."""
    if matrix.size == 0:
        return matrix
    inverse, status = whitening(hermitian_part(matrix))
    return or_nan(inverse, status == Status.OK.value)


def _definite(operands: tuple[Any, Any], ndim: int, route: Route) -> Whitening:
    matrix, factor = operands
    xp, (expected, _) = namespace(*operands), _definite_shapes(operands, ndim)
    eps = np.finfo(expected.dtype).eps
    if factor is None:
        scaled, scale, status = _unit_diagonal(matrix, route)
        R = linalg.cholesky(scaled)
        definite = real_diagonal(R) ** 2 > ROUNDING * eps
        R = R * scale[..., None, :]
    else:
        status = flag(~xp.isfinite(factor).all((-2, -1)), Status.NONFINITE)
        factor = finite(route.widen(factor))
        R = linalg.qr(hermitian(factor))[1]
        definite = real_diagonal(R) > (0 if matrix is not None else ROUNDING * eps * length(factor))
    status = xp.where(status > 0, status, flag(~definite.all(-1), Status.INVALID_COVARIANCE))
    inverse = hermitian(linalg.upper_inverse(_or_identity(status, R))).astype(expected.dtype)
    return Whitening(
        xp.broadcast_to(inverse, expected.shape), xp.broadcast_to(status, expected.shape[:-2])
    )


def _definite_shapes(operands: tuple[Any, Any], ndim: int) -> Any:
    batch, given = batch_shape(operands, ndim), jax.tree.leaves(operands)[0]
    n = given.shape[-2]
    array: type = jax.ShapeDtypeStruct
    return Whitening(array((*batch, n, n), given.dtype), array(batch, jnp.int8))


def _definite_tangents(operands: Any, d_operands: Any, result: Whitening) -> Any:
    (matrix, factor), (d_matrix, d_factor), (W, status) = operands, d_operands, result
    valid = (status == Status.OK.value)[..., None, None]
    if matrix is None:
        half = matmul(
            matmul(W, jnp.where(valid, d_factor, 0)), hermitian(matmul(W, finite(factor)))
        )
    elif d_matrix is not None:
        half = matmul(matmul(W, jnp.where(valid, d_matrix, 0)), hermitian(W)) / 2
    else:
        return Whitening._make([None, None])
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


def _semidefinite(matrix: Array, ndim: int, route: Route) -> Semidefinite:
    xp, p, eps = namespace(matrix), matrix.shape[-1], float(np.finfo(matrix.dtype).eps)
    scaled, scale, status = _unit_diagonal(matrix, route)
    # A zero on the diagonal splits off exactly, and need not fail the Cholesky factorisation.
    zero = real_diagonal(scaled) == 0
    outside, ones = zero[..., None] | zero[..., None, :], as_diagonal(zero.astype(scaled.dtype))
    R = linalg.cholesky(scaled + ones)
    inverse = linalg.upper_inverse(R)
    regular = abs2(inverse).sum((-2, -1)) < p * eps**-0.5
    by_cholesky = hermitian(R), hermitian(inverse), inverse / scale[..., None], zero, regular

    def by_eigenvalues() -> Any:
        # A diagonal of 2p puts the split-off coordinates above all the others.
        shifted = scaled + 2 * p * ones
        values, V = linalg.svd(shifted)
        # The singular values are the eigenvalues, but for the sign that these quotients show.
        quotients, split = inner(V.mT, (shifted @ V).mT), values > 1.5 * p
        values = xp.where(quotients > values / 2, values, -values)
        largest = xp.where(split, 1, values).max(-1, keepdims=True)
        null = split | (values <= ROUNDING * eps * largest)
        root = xp.sqrt(xp.maximum(values, 0))

        V = xp.where(zero[..., None] == split[..., None, :], V, 0)

        def with_values(values: Array) -> Array:
            return (V * values[..., None, :]) @ hermitian(V)

        order = xp.argsort(~null, axis=-1, stable=True)
        basis = xp.take_along_axis(V / scale[..., None], order[..., None, :], -1)
        null, sizes = (xp.take_along_axis(a, order, -1) for a in (null, root))
        basis = xp.where(null[..., None, :], linalg.qr(basis)[0], basis / sizes[..., None, :])
        whitener = with_values(xp.where(values > eps**0.5, 1 / root, 0))
        valid = (values >= -ROUNDING * p * eps * largest).all(-1)
        results = with_values(root), whitener, basis, null, valid
        return jax.tree.map(lambda a, b: xp.where(trailing(regular, a), a, b), by_cholesky, results)

    root, whitener, basis, null, valid = branch(regular.all(), lambda: by_cholesky, by_eigenvalues)
    status = xp.where(status > 0, status, flag(~valid, Status.INVALID_COVARIANCE))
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


_whitening = BatchedPrimitive("jaxest_whitening", _definite, _definite_shapes, _definite_tangents)
_semidefinite_root = BatchedPrimitive("jaxest_root", _semidefinite, _semidefinite_shapes)
