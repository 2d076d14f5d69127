"""The array library's own factorisations, with one behaviour for NumPy and JAX.

On the CPU they go one matrix at a time. NumPy raises for a whole batch if one matrix fails, and
jaxlib's batched calls can deadlock when two of them run side by side. On a GPU they never do:
where cuSOLVER would, `batched` stands in.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest.core.arrays import conj, finite, hermitian, namespace, pad_end
from jaxest.core.portable import batched

SUBSTITUTED = 32  # columns at a time


def _for_each(
    in_numpy: Callable[..., Any],
    in_jax: Callable[..., Any],
    *matrices: Array,
    on_cuda: Callable[..., Any] | None = None,
) -> Any:
    xp, batch = namespace(*matrices), np.broadcast_shapes(*(a.shape[:-2] for a in matrices))
    count = math.prod(batch)
    flat = [
        xp.broadcast_to(a, batch + a.shape[-2:]).reshape(count, *a.shape[-2:]) for a in matrices
    ]
    if xp is np:
        # An empty batch still needs the shapes of its results.
        each = [
            in_numpy(*(a[i] if count else np.ones(a.shape[1:], a.dtype) for a in flat))
            for i in range(max(count, 1))
        ]
        results = jax.tree.map(
            lambda *parts: np.stack(parts)[:count] if count != 1 else parts[0][None], *each
        )
    elif count == 1:
        results = in_jax(*flat)
    else:
        results = lax.platform_dependent(
            *flat,
            cpu=lambda *flat: lax.map(lambda one: in_jax(*one), flat),
            cuda=on_cuda or in_jax,
            default=in_jax,
        )
    return jax.tree.map(lambda a: a.reshape(batch + a.shape[1:]), results)


def cholesky(matrix: Array) -> Array:
    def in_numpy(matrix: np.ndarray) -> np.ndarray:
        try:
            return np.linalg.cholesky(matrix)
        except np.linalg.LinAlgError:
            return np.full_like(matrix, np.nan)

    in_jax = functools.partial(lax.linalg.cholesky, symmetrize_input=False)
    return hermitian(_for_each(in_numpy, in_jax, matrix))


def divide(B: Array, R: Array) -> Array:
    """BR⁻¹, by substitution."""

    def in_numpy(B: np.ndarray, R: np.ndarray) -> np.ndarray:
        # SciPy's solver has a pool of threads of its own, and it and NumPy's stall each other.
        Z = np.array(B.T, order="C")
        for start in range(0, len(R), SUBSTITUTED):
            own = slice(start, start + SUBSTITUTED)
            if start:
                Z[own] -= R[:start, own].T @ Z[:start]
            for j in range(len(R))[own]:
                Z[j] -= R[start:j, j] @ Z[start:j]
                Z[j] /= R[j, j].real
        return Z.T

    def in_jax(B: Array, R: Array) -> Array:
        """Transposed, B is in the column order that the libraries want, and is not copied."""
        return lax.linalg.triangular_solve(R.mT, B.mT, left_side=True, lower=True).mT

    return _for_each(in_numpy, in_jax, B, R)


def qr(A: Array) -> tuple[Array, Array]:
    """By Householder reflections, with a square R whose diagonal is not negative."""
    Q, R = _for_each(
        lambda A: tuple(np.linalg.qr(A)),
        lambda A: tuple(jnp.linalg.qr(A)),
        A,
        on_cuda=batched.qr if A.shape[-2] > batched.QR_ROWS else None,
    )
    xp, missing = namespace(A), A.shape[-1] - R.shape[-2]
    signs = xp.where(R.diagonal(axis1=-2, axis2=-1).real < 0, -1, 1).astype(A.dtype)
    return pad_end(Q * signs[..., None, :], -1, missing), pad_end(R * signs[..., None], -2, missing)


def svd(A: Array) -> tuple[Array, Array, Array]:
    """U, the singular values from the largest down, and V, for at least as many rows as columns.

    NaN and inf count as zeros. A column of U means nothing where its value is only rounding.
    """
    U, values, Vh = _for_each(
        lambda A: tuple(np.linalg.svd(A, full_matrices=False)),
        lambda A: tuple(jnp.linalg.svd(A, full_matrices=False)),
        finite(A),
        on_cuda=batched.svd if max(A.shape[-2:]) > batched.SVD_ROWS else None,
    )
    return U, values, conj(Vh.mT)


def eigh(matrix: Array) -> tuple[Array, Array]:
    return _for_each(
        lambda a: tuple(np.linalg.eigh(a)), lambda a: tuple(jnp.linalg.eigh(a)), matrix
    )  # type: ignore[no-any-return]
