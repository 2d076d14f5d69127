"""Factorisations of batches of matrices. Only the divisions have derivatives."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxest.core.arrays import identity_like, namespace, total
from jaxest.core.batches import batch_shape
from jaxest.core.portable import library, reduction
from jaxest.core.primitive import BatchedPrimitive
from jaxest.core.product import matmul
from jaxest.core.route import Route


def cholesky(matrix: Array) -> Array:
    """The upper R with RᴴR = matrix. Unless that is definite, R has NaN or 0 on its diagonal."""
    return _cholesky((matrix,), matrix.ndim - 2)[0]


def divide(B: Array, R: Array) -> Array:
    """BR⁻¹, for an upper triangular R with a real diagonal."""
    return _divide((B, R), B.ndim - 2)[0]


def upper_inverse(R: Array) -> Array:
    return divide(identity_like(R), R)


def qr(A: Array) -> tuple[Array, Array]:
    """A = QR at any shape and rank, with a square R whose diagonal is not negative.

    The columns of Q are orthonormal, except that they may be zero where R's diagonal is.
    """
    return _qr((A,), A.ndim - 2)


def svd(A: Array) -> tuple[Array, Array]:
    """The singular values of a square matrix, in any order, and its right singular vectors."""
    return _svd((A,), A.ndim - 2)


def eigh(matrix: Array) -> tuple[Array, Array]:
    """The eigenvalues of a Hermitian matrix, from the least up, and its eigenvectors."""
    return _eigh((matrix,), matrix.ndim - 2)


def absorption(T: Array, A: Array) -> Array:
    """The change of a square triangle when it absorbs the rows of A, which is as large."""
    return _absorption((A, T), A.ndim - 2)[0]


def _result_shapes(name: str, operands: Any, ndim: int) -> tuple[Any, ...]:
    (n, p), dtype = operands[0].shape[-2:], operands[0].dtype
    matrix, square, values = ((n, p), dtype), ((p, p), dtype), ((p,), np.finfo(dtype).dtype)
    results = {"qr": [matrix, square], "svd": [values, square], "eigh": [values, square]}.get(
        name, [matrix]
    )
    batch = batch_shape(operands, ndim)
    return tuple(jax.ShapeDtypeStruct(batch + shape, dtype) for shape, dtype in results)


def _quotient_tangent(operands: Any, d_operands: Any, result: tuple[Array]) -> tuple[Array]:
    dB, dR = d_operands
    terms = [dB, None if dR is None else -matmul(result[0], dR)]
    return (matmul(total(t for t in terms if t is not None), upper_inverse(operands[1])),)


def _operation(name: str, portable: Callable[..., Any], tangents: Any = None) -> BatchedPrimitive:
    def implementation(operands: tuple[Array, ...], ndim: int, route: Route) -> tuple[Array, ...]:
        shapes, kernels = (
            _result_shapes(name, operands, ndim),
            route.kernels("factorisations", namespace(*operands)),
        )
        if kernels is not None and kernels.suit(
            name, shapes[0].shape[:ndim], operands[0].shape[-2:]
        ):
            return tuple(kernels.run(name, operands, shapes))
        return tuple(jax.tree.leaves(portable(*operands)))

    shapes = functools.partial(_result_shapes, name)
    return BatchedPrimitive(f"jaxest_{name}", implementation, shapes, tangents)


_cholesky = _operation("cholesky", library.cholesky)
_divide = _operation("divide", library.divide, _quotient_tangent)
_qr = _operation("qr", reduction.orthogonal_factors)
_eigh = _operation("eigh", library.eigh)
_absorption = _operation("absorption", reduction.absorption)
_svd = _operation("svd", lambda A: library.svd(A)[1:])
