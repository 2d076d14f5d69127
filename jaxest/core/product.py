"""A batched matrix product that is fast for many small matrices, and copies nothing shared.

It is a primitive so that its form is chosen after `vmap` and transposition have settled the shapes.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from jaxest.core.arrays import hermitian, namespace, total
from jaxest.core.batches import batch_shape
from jaxest.core.primitive import BatchedPrimitive
from jaxest.core.route import Route, cores
from jaxest.core.sums import row_sums

UNROLLED = 16  # terms of a product that are written out
WRITTEN_OUT = 4  # in a small matrix on a GPU, where more take longer to compile than a reduction
RECOMPUTED = 3  # terms of a sum that cost less to repeat than to store
LARGE = 1024  # entries of a product, past which the CPU's library is faster than those terms
FUSED = 64  # entries of a product that one loop over a long axis sums
NARROW, UNTHREADED = 256, 200_000  # multiplications for a row, and for a block of them


def matmul(a: Array, b: Array) -> Array:
    """(..., i, k) times (..., k, j)."""
    xp, ndim = namespace(a, b), max(a.ndim, b.ndim)
    dtype = xp.result_type(a, b)
    a, b = (xp.asarray(x, dtype).reshape((1,) * (ndim - x.ndim) + x.shape) for x in (a, b))
    return _on_host(a, b) if xp is np else _product((a, b), ndim - 2)


def matvec(a: Array, v: Array) -> Array:
    return matmul(a, v[..., None])[..., 0]


def times(rows: Array, matrix: Array) -> Array:
    """rows @ matrix, where a matrix with one axis fewer is diagonal."""
    return rows * matrix[..., None, :] if matrix.ndim < rows.ndim else matmul(rows, matrix)


def weighted_cross(a: Array, weight: Array | None, b: Array) -> Array:
    """aᴴ diag(weight) b, with no copy of rows that only the weights tell apart."""
    if weight is None:
        return matmul(hermitian(a), b)
    if weight.size > max(a.size, b.size):
        products = jnp.conj(a)[..., None] * b[..., None, :]
        return jnp.einsum("...n,...nij->...ij", weight, products, precision="highest")
    return matmul(hermitian(a), weight[..., None] * b)


def _implementation(operands: tuple[Array, Array], ndim: int, route: Route) -> Array:
    a, b = operands
    batch, (i, k), j = batch_shape(operands, ndim), a.shape[-2:], b.shape[-1]
    reuse = math.prod(batch) // min(math.prod(x.shape[:ndim]) for x in operands)
    # On a GPU, a short sum fuses at no cost, where a product would be tuned as it compiles.
    if reuse < UNROLLED or k <= (1 if route.on_cpu else UNROLLED):
        if not route.on_cpu and WRITTEN_OUT < k <= UNROLLED and j > 1 and i <= UNROLLED:
            return (a[..., None] * b[..., None, :, :]).sum(-2)
        if 0 < k <= (RECOMPUTED if route.on_cpu and i * j > LARGE else UNROLLED):
            product = total(a[..., m, None] * b[..., m, None, :] for m in range(k))
            # XLA would recompute these sums for each entry of an outer product that they feed.
            return _stored(product) if route.on_cpu and k > RECOMPUTED and j == 1 else product
        if k > 0 and 0 < i * j * reuse <= FUSED:

            def terms(block: tuple[Array, Array]) -> list[Array]:
                return [block[0][..., r] * block[1][..., c] for r in range(i) for c in range(j)]

            return jnp.stack(row_sums(terms, (a.mT, b), ndim), -1).reshape(*batch, i, j)
    return jnp.einsum("...ik,...kj->...ij", a, b)


def _stored(value: Array) -> Array:
    """Make XLA store a value, by passing it through a loop that never runs, nor copies."""
    never = lax.optimization_barrier(jnp.array(False))
    return lax.while_loop(lambda s: s[0], lambda s: (~s[0], -s[1]), (never, value))[1]


def _on_host(a: Any, b: Any) -> Any:
    """Where one side is shared, one large product replaces NumPy's many small ones."""
    if math.prod(b.shape[:-2]) == 1 and a.flags.c_contiguous:
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return _tall(rows, b.reshape(b.shape[-2:])).reshape(*a.shape[:-1], b.shape[-1])
    if math.prod(a.shape[:-2]) == 1 and b.shape[-1] == 1:
        return _on_host(np.ascontiguousarray(b.mT), a.mT).mT
    if a.ndim > 2 and a.shape[-3] == b.shape[-1] == 1:  # several vectors for each matrix
        return (b[..., 0] @ a[..., 0, :, :].mT)[..., None]
    return a @ b


def _tall(rows: Any, matrix: Any) -> Any:
    """In blocks that are too small for BLAS to use its threads, unless those are of use.

    After a product they spin, on the cores that the kernels or other chunks need.
    """
    height = UNTHREADED // max(matrix.size, 1)
    if not 8 <= height < len(rows) or (matrix.size > NARROW and cores() > 1):
        return rows @ matrix
    result = np.empty((len(rows), matrix.shape[1]), rows.dtype)
    (count, rest), matrix = divmod(len(rows), height), np.ascontiguousarray(matrix)
    np.matmul(rows[:rest], matrix, out=result[:rest])
    blocks, parts = (a[rest:].reshape(count, height, a.shape[1]) for a in (rows, result))
    np.matmul(blocks, matrix, out=parts)
    return result


def _shape(operands: Any, ndim: int) -> jax.ShapeDtypeStruct:
    a, b = operands
    return jax.ShapeDtypeStruct((*batch_shape(operands, ndim), a.shape[-2], b.shape[-1]), a.dtype)


def _tangent(operands: Any, d_operands: Any, _: Array) -> Array:
    (a, b), (da, db) = operands, d_operands
    return total(matmul(x, y) for x, y in ((da, b), (a, db)) if x is not None and y is not None)


def _transpose(cotangents: list[Any], a: Any, b: Any, **_: Any) -> list[Any]:
    (cotangent,) = cotangents
    if type(cotangent) is ad.Zero:
        return [None, None]
    if ad.is_undefined_primal(a):
        return [_summed_product(cotangent, b.mT, a.aval.shape), None]
    return [None, _summed_product(a.mT, cotangent, b.aval.shape)]


def _summed_product(a: Array, b: Array, shape: tuple[int, ...]) -> Array:
    """a @ b summed over the batch axes that `shape` shares, as one contraction."""
    batch = batch_shape((a, b), len(shape) - 2)
    if batch == shape[:-2]:
        return matmul(a, b)
    axes = [*range(len(batch))]
    kept = [axis for axis in axes if shape[axis] == batch[axis]]
    i, k, j = range(len(batch), len(batch) + 3)
    return jnp.einsum(
        a, [*axes, i, k], b, [*axes, k, j], [*kept, i, j], precision="highest"
    ).reshape(shape)


_product = BatchedPrimitive("jaxest_matmul", _implementation, _shape, _tangent)
ad.primitive_transposes[_product.primitive] = _transpose
