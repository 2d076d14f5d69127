"""Whiten a few rows by their marginal covariance S = I + ZLLᴴZᴴ, without forming it."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxest.core import linalg
from jaxest.core.arrays import constant, hermitian, identity_like, joined, namespace, real_diagonal
from jaxest.core.batches import batch_shape
from jaxest.core.primitive import BatchedPrimitive
from jaxest.core.product import matmul
from jaxest.core.route import Route


def whiten(L: Array, Z: Array, J: Array) -> tuple[Array, Array, Array]:
    """WJ for a W with WᴴW = S⁻¹, then ZᴴS⁻¹[Z J], and log det S. They have no derivatives.

    Z and L are square.
    """
    operands = tuple(constant(a).astype(J.dtype, copy=False) for a in (L, Z, J))
    return _whiten(operands, J.ndim - 2)  # type: ignore[no-any-return]


def _implementation(operands: tuple[Array, Array, Array], ndim: int, route: Route) -> Any:
    (L, Z, J), kernels = operands, route.kernels("marginal", namespace(*operands))
    if kernels is not None and kernels.suit(*J.shape[-2:]):
        return kernels.run(operands)
    q, M = L.shape[-1], matmul(Z, L)
    U = linalg.qr(joined([hermitian(M), identity_like(M)], -2))[1]
    rows = hermitian(linalg.divide(hermitian(joined([Z, J], -1)), U))
    logdet = 2 * namespace(U).log(real_diagonal(U)).sum(-1)
    return rows[..., q:], matmul(hermitian(rows[..., :q]), rows), logdet


def _shapes(operands: Any, ndim: int) -> tuple[Any, ...]:
    batch, (q, width), dtype = (
        batch_shape(operands, ndim),
        operands[2].shape[-2:],
        operands[2].dtype,
    )
    return (
        jax.ShapeDtypeStruct((*batch, q, width), dtype),
        jax.ShapeDtypeStruct((*batch, q, q + width), dtype),
        jax.ShapeDtypeStruct(batch, np.finfo(dtype).dtype),
    )


_whiten = BatchedPrimitive("jaxest_marginal", _implementation, _shapes)
