"""Square roots of covariance matrices, with a status in place of jitter."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxest.core.batches import batch_shape
from jaxest.core.dense import (
    as_diagonal,
    finite,
    hermitian,
    hermitian_part,
    real_diagonal,
    solve_lower,
    upper_half,
)
from jaxest.core.primitive import BatchedPrimitive
from jaxest.core.product import matmul
from jaxest.core.route import Route
from jaxest.core.sums import abs2, length
from jaxest.status import Status, flag

ROUNDING = 8  # in ε: pivots and eigenvalues this small are indistinguishable from zero


def _unit_diagonal(matrix: Array, route: Route) -> tuple[Array, Array, Array]:
    """The Hermitian part scaled to a unit diagonal, the scales, and the faults seen on the way."""
    eps, matrix = jnp.finfo(matrix.dtype).eps, route.widen(matrix)
    diagonal = real_diagonal(matrix)
    scale = jnp.sqrt(jnp.where(diagonal > 0, diagonal, 1))
    scaled = matrix / scale[..., None] / scale[..., None, :]
    invalid = abs(scaled - hermitian(scaled)) > eps**0.5
    invalid |= (diagonal <= 0)[..., None] & (matrix != 0)
    status = jnp.maximum(
        flag(~jnp.isfinite(matrix), Status.NONFINITE), flag(invalid, Status.INVALID_COVARIANCE)
    ).max((-2, -1))
    return hermitian_part(finite(scaled)), scale, status


def _or_identity(status: Array, matrix: Array, dtype: jnp.dtype) -> Array:
    identity = jnp.eye(matrix.shape[-1])
    return jnp.where((status == Status.OK)[..., None, None], matrix, identity).astype(dtype)


class Whitening(NamedTuple):
    """W = T⁻¹ for the lower T with TTᴴ = M; the identity where the status is not OK.

    It is a matrix, and not a substitution, because on a CPU with few cores jaxlib can deadlock
    when batched triangular solves run side by side.
    """

    matrix: Array
    status: Array

    @property
    def logdet(self) -> Array:
        """Of M."""
        return -2 * jnp.log(real_diagonal(self.matrix)).sum(-1)


def whitening(matrix: Array | None, factor: Array | None = None) -> Whitening:
    """Of a definite matrix. Its value comes from `factor`, if that is given."""
    given = matrix if factor is None else factor
    assert given is not None
    return _whitening((matrix, factor), given.ndim - 2)


def _definite(operands: tuple[Any, Any], ndim: int, route: Route) -> Whitening:
    matrix, factor = operands
    expected, _ = _definite_shapes(operands, ndim)
    n, eps = expected.shape[-1], jnp.finfo(expected.dtype).eps
    if factor is None:
        scaled, scale, status = _unit_diagonal(matrix, route)
        lower = lax.linalg.cholesky(scaled, symmetrize_input=False)
        definite = real_diagonal(lower) ** 2 > ROUNDING * eps
        lower *= scale[..., None]
    else:
        status = flag(~jnp.isfinite(factor).all((-2, -1)), Status.NONFINITE)
        factor = jnp.pad(
            route.widen(factor), [*[(0, 0)] * (ndim + 1), (0, max(0, n - factor.shape[-1]))]
        )
        lower = hermitian(jnp.linalg.qr(hermitian(finite(factor)), mode="r"))
        lower *= jnp.sign(real_diagonal(lower))[..., None, :]
        definite = real_diagonal(lower) > (
            0 if matrix is not None else ROUNDING * eps * length(factor)
        )
    status = jnp.where(status > 0, status, flag(~definite.all(-1), Status.INVALID_COVARIANCE))
    inverse = solve_lower(_or_identity(status, lower, lower.dtype), jnp.eye(n, dtype=lower.dtype))
    inverse = jnp.broadcast_to(inverse.astype(expected.dtype), expected.shape)
    return Whitening(inverse, jnp.broadcast_to(status, expected.shape[:-2]))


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
    p, eps = matrix.shape[-1], float(jnp.finfo(matrix.dtype).eps)
    scaled, scale, status = _unit_diagonal(matrix, route)
    # A zero on the diagonal splits off exactly, and need not spoil the Cholesky factorisation.
    zero = real_diagonal(scaled) == 0
    outside = zero[..., None] | zero[..., None, :]
    scaled += as_diagonal(zero.astype(scaled.dtype))
    identity = jnp.broadcast_to(jnp.eye(p, dtype=scaled.dtype), scaled.shape)
    lower = lax.linalg.cholesky(scaled, symmetrize_input=False)
    inverse = solve_lower(lower, identity)
    regular = abs2(inverse).sum((-2, -1)) < p * eps**-0.5
    by_cholesky = lower, inverse, hermitian(inverse) / scale[..., None], zero, regular

    def by_eigenvalues() -> tuple[Array, ...]:
        # The diagonal of 2p puts the split-off coordinates last, apart from the others.
        values, V = jnp.linalg.eigh(scaled + as_diagonal(zero * 2.0 * p), symmetrize_input=False)
        split = jnp.arange(p) >= p - zero.sum(-1, keepdims=True)
        largest = jnp.where(split, 1, values).max(-1, keepdims=True)
        null = split | (values <= ROUNDING * eps * largest)
        root = jnp.sqrt(jnp.maximum(values, 0))

        def with_values(values: Array) -> Array:
            return (V * values[..., None, :]) @ hermitian(V)

        V = jnp.where(zero[..., None] == split[..., None, :], V, 0)
        basis = V / scale[..., None]
        order = jnp.argsort(~null, axis=-1)
        basis, null = (
            jnp.take_along_axis(basis, order[..., None, :], -1),
            jnp.take_along_axis(null, order, -1),
        )
        sizes = jnp.take_along_axis(root, order, -1)
        basis = jnp.where(null[..., None, :], jnp.linalg.qr(basis)[0], basis / sizes[..., None, :])
        whitener = with_values(jnp.where(values > eps**0.5, 1 / root, 0))
        valid = (values >= -ROUNDING * p * eps * largest).all(-1)
        results = with_values(root), whitener, basis, null, valid
        return jax.tree.map(lambda a, b: jnp.where(regular.T, a.T, b.T).T, by_cholesky, results)

    root, whitener, basis, null, valid = lax.cond(
        regular.all(), lambda: by_cholesky, by_eigenvalues
    )
    status = jnp.where(status > 0, status, flag(~valid, Status.INVALID_COVARIANCE))
    root = jnp.where(outside, 0, root) * scale[..., None]
    whitener = jnp.where(outside, 0, whitener) / scale[..., None, :]
    matrices = [_or_identity(status, a, matrix.dtype) for a in (root, whitener, basis)]
    return Semidefinite(*matrices, null & (status == Status.OK)[..., None], status)  # type: ignore[call-arg]


def _semidefinite_shapes(matrix: Any, ndim: int) -> Any:
    array: type = jax.ShapeDtypeStruct
    square = array(matrix.shape, matrix.dtype)
    null, status = array(matrix.shape[:-1], bool), array(matrix.shape[:-2], jnp.int8)
    return Semidefinite(square, square, square, null, status)


_whitening = BatchedPrimitive("jaxest_cholesky", _definite, _definite_shapes, _definite_tangents)
_semidefinite_root = BatchedPrimitive("jaxest_root", _semidefinite, _semidefinite_shapes)
