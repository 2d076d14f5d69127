"""Gram matrices under the marginal covariance S = I + XPXᴴ of a few whitened rows.

J holds a problem's columns, and X is the first of them, on whose coefficients P is the prior.
"""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxest.core.arrays import constant, hermitian, identity_like, namespace, real_diagonal
from jaxest.core.batches import batch_shape
from jaxest.core.primitive import BatchedPrimitive
from jaxest.core.product import matmul
from jaxest.core.roots import inverse_root
from jaxest.core.route import Route


def grams(P: Array, J: Array) -> tuple[Array, Array]:
    """JᴴS⁻¹J and log det S, which are not finite unless S is definite."""
    X = J[..., : P.shape[-1]]
    S = matmul(matmul(X, P), hermitian(X))
    inverse = inverse_root(S + identity_like(S))
    whitened = matmul(inverse, J)
    return matmul(hermitian(whitened), whitened), -2 * namespace(J).log(real_diagonal(inverse)).sum(
        -1
    )


def constant_grams(P: Array, J: Array) -> tuple[Array, Array]:
    """The same, faster, and without derivatives."""
    return _grams((constant(P).astype(J.dtype), constant(J)), J.ndim - 2)  # type: ignore[no-any-return]


def _implementation(operands: tuple[Array, Array], ndim: int, route: Route) -> Any:
    kernels = route.kernels("marginal", namespace(*operands))
    if kernels is not None and max(operands[1].shape[-2:]) <= kernels.WIDEST:
        return kernels.run(operands)
    return grams(*operands)


def _shapes(operands: Any, ndim: int) -> tuple[Any, Any]:
    batch, width, dtype = batch_shape(operands, ndim), operands[1].shape[-1], operands[1].dtype
    logdet = jax.ShapeDtypeStruct(batch, np.finfo(dtype).dtype)
    return jax.ShapeDtypeStruct((*batch, width, width), dtype), logdet


_grams = BatchedPrimitive("jaxest_marginal", _implementation, _shapes)
