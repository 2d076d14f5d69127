"""QR and the SVD of a whole batch at once, at sizes that cuSOLVER takes one matrix at a time."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest.core.arrays import abs2, as_diagonal, conj, hermitian, identity_like, joined, pad_end
from jaxest.core.rank import SWEEPS
from jaxest.core.sums import length

QR_ROWS, SVD_ROWS = 128, 32  # the most that its batched routines take


def qr(A: Array) -> tuple[Array, Array]:
    """The reflections are found in a batch. Their product is I − VTVᴴ, where T⁻¹ is known."""
    (n, p), (packed, taus) = A.shape[-2:], jnp.linalg.qr(A, mode="raw")
    identity, packed, reflects = jnp.eye(n, min(n, p), dtype=A.dtype), packed.mT, taus != 0
    V = jnp.where(reflects[..., None, :], jnp.tril(packed[..., :n], -1) + identity, 0)
    inverse = jnp.triu(hermitian(V) @ V, 1) + as_diagonal(1 / jnp.where(reflects, taus, 1))
    top = lax.linalg.triangular_solve(inverse, hermitian(V[..., :p, :]), left_side=True)
    return identity - V @ top, jnp.triu(packed[..., :p, :])


def svd(A: Array) -> tuple[Array, Array, Array]:
    """U, the values and Vᴴ by one-sided Jacobi, which turns half of the columns against the rest.

    The pairs change as in a round-robin tournament, so a sweep leaves the columns in their order.
    """
    (n, p), info = A.shape[-2:], np.finfo(A.dtype)
    half, peak = -(-p // 2), abs(A).max((-2, -1), keepdims=True).clip(min=info.tiny)
    columns = joined([A.mT / peak, identity_like(A[..., :p, :])], -1)  # each with its part of V
    seats = np.r_[:half, 2 * half - 1 : half - 1 : -1]
    moved = np.empty_like(seats)
    moved[seats] = np.r_[0, np.roll(seats[1:], 1)]

    def rotate(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, b = jnp.split(state[0], 2, -2)
        aa, bb = abs2(a[..., :n]).sum(-1), abs2(b[..., :n]).sum(-1)
        ab = (conj(a[..., :n]) * b[..., :n]).sum(-1)
        turn = (jnp.minimum(aa, bb) > info.tiny**0.5) & (abs2(ab) > aa * bb * (n * info.eps**2))
        gap = (aa - bb) / 2
        tan = jnp.where(turn, ab / (gap + jnp.copysign(jnp.hypot(gap, abs(ab)), gap)), 0)[..., None]
        # As small changes: a GPU's roots are approximate, and a cosine's bias would add up.
        secant = jnp.sqrt(1 + abs2(tan))
        sin, loss = tan / secant, abs2(tan) / (secant * (1 + secant))
        turned = jnp.concatenate([a + (conj(sin) * b - loss * a), b - (sin * a + loss * b)], -2)
        return turned[..., moved, :], state[1] | turn.any()

    def sweep(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        columns, turned = lax.fori_loop(0, 2 * half - 1, rotate, (state[0], False))
        return columns, turned, state[2] + 1

    start = pad_end(columns, -2, p % 2), jnp.array(True), jnp.array(0)
    columns = lax.while_loop(lambda state: state[1] & (state[2] < SWEEPS), sweep, start)[0]
    values = length(columns[..., :p, :n])
    order = jnp.argsort(-values)[..., None]
    columns, values = (jnp.take_along_axis(a, order, -2) for a in (columns, values[..., None]))
    U = columns[..., :n] / jnp.where(values > 0, values, 1)
    return U.mT, (values * peak)[..., 0], conj(columns[..., n:])
