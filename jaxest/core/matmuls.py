"""Matrix products for the library to run: in real arithmetic, and with no long sequential sum."""

import jax.numpy as jnp
from jax import Array, lax

from jaxest.core.sums import BLOCK, FEW, SHORT, total


def as_reals(a: Array) -> Array:
    """A complex column becomes two real ones. On the CPU, real products are twice as fast."""
    if not jnp.iscomplexobj(a):
        return a
    parts = jnp.where(jnp.arange(2) == 0, a.real[..., None], a.imag[..., None])
    return parts.reshape(*a.shape[:-1], -1)


def complex_cross(parts: Array) -> Array:
    """aᴴb, from the product of `as_reals(a)` transposed and `as_reals(b)`."""
    even, odd = parts[..., ::2, :], parts[..., 1::2, :]
    return lax.complex(even[..., ::2] + odd[..., 1::2], even[..., 1::2] - odd[..., ::2])


def times(a: Array, b: Array) -> Array:
    """a @ b for a small b, by real products."""
    if not jnp.iscomplexobj(b):
        return a @ b
    if jnp.iscomplexobj(a):
        a, b = as_reals(a), jnp.stack([b, 1j * b], axis=-2).reshape(*b.shape[:-2], -1, b.shape[-1])
    parts = a @ as_reals(b)
    return lax.complex(parts[..., ::2], parts[..., 1::2])


def long_times(a: Array, b: Array, short: int = SHORT) -> Array:
    """`times`, summed by blocks unless the rows are few."""
    n = a.shape[-1]
    if n <= short:
        return times(a, b)
    # Many blocks share one batched product. It needs a transposed copy, which a few do not repay.
    batched = n - n % BLOCK if n > FEW * BLOCK else 0
    parts = [
        times(a[..., start : start + BLOCK], b[..., start : start + BLOCK, :])
        for start in range(batched, n, BLOCK)
    ]
    if batched:
        left = a[..., :batched].reshape(*a.shape[:-1], -1, BLOCK).swapaxes(-2, -3)
        right = b[..., :batched, :].reshape(*b.shape[:-2], -1, BLOCK, b.shape[-1])
        parts.append(times(left, right).sum(-3))
    return total(parts)


def blocked_square(a: Array, blocks: int) -> Array:
    """aᵀa for real matrices whose rows divide into that many blocks."""
    flat = a.reshape(-1, a.shape[-2] // blocks, a.shape[-1])  # two batch axes would cost a copy
    return (flat.mT @ flat).reshape(*a.shape[:-2], blocks, *a.shape[-1:] * 2).sum(-3)


def square(a: Array) -> Array:
    """aᴴa, summed by blocks of rows."""
    parts, (blocks, rest) = as_reals(a), divmod(a.shape[-2], max(BLOCK, 4 * a.shape[-1]))
    pieces = (parts[..., :rest, :], 1), (parts[..., rest:, :], blocks)
    gram = total(blocked_square(rows, count) for rows, count in pieces if rows.size)
    return complex_cross(gram) if jnp.iscomplexobj(a) else gram
