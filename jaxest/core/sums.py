"""Sums over rows that read their input once."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest.core.arrays import abs2, conj, namespace, total

# Like terms, such as an intercept's, round alike, so a sum's error grows in step with its length.
SHORT = 512  # rows that are summed in one sequence
BLOCK = 256  # more go in blocks of at most this many
UNROLLED = 20  # terms of a short sum that are written out
FEW = 8  # blocks whose sums are added up without a reduction


def column_sum(a: Array) -> Array:
    """The sum over the first axis. Written out, it fuses and vectorises where a reduction won't."""
    return total(list(a)) if len(a) <= UNROLLED else a.sum(0)


def _sum_together(terms: Sequence[Array]) -> list[Array]:
    """Sum each array over its last axis, in one loop that shares the work of forming them."""
    if len(terms) == 1:
        # XLA would store the terms of a lone sum and hand them to a library.
        first, second = _sum_together([terms[0], terms[0] * 0])
        return [first + second]
    zeros, axis = [np.zeros((), term.dtype) for term in terms], terms[0].ndim - 1
    return lax.reduce(list(terms), zeros, lambda a, b: list(map(lax.add, a, b)), (axis,))


def row_sums(terms: Callable[[Any], Sequence[Array]], rows: Any, axis: int) -> list[Array]:
    """Sum each of `terms(rows)` over the row axis.

    `terms` sees a long row axis as two, (blocks, block length). Blocks keep long sums accurate,
    and let one tall problem use every core.
    """
    n = jax.tree.leaves(rows)[0].shape[axis]

    def part(start: int, blocks: int, length: int) -> list[Array]:
        def cut(x: Array) -> Array:
            x = lax.slice_in_dim(x, start, start + blocks * length, axis=axis)
            return (
                x
                if blocks == 1
                else x.reshape(*x.shape[:axis], blocks, length, *x.shape[axis + 1 :])
            )

        values = terms(jax.tree.map(cut, rows))
        shape = np.broadcast_shapes(*{value.shape for value in values})
        sums = _sum_together(
            [v if v.shape == shape else jnp.broadcast_to(v, shape) for v in values]
        )
        if blocks == 1:
            return sums
        stack = jnp.stack(sums)  # complex if any is
        totals = total(jnp.unstack(stack, axis=-1)) if blocks <= FEW else stack.sum(-1)
        return [
            t if jnp.iscomplexobj(s) else jnp.real(t) for s, t in zip(sums, totals, strict=True)
        ]

    if n <= SHORT:
        return part(0, 1, n)
    blocks, rest = divmod(n, length := n // -(-n // BLOCK))
    sums = part(0, blocks, length)
    return list(map(lax.add, sums, part(n - rest, 1, rest))) if rest else sums


def _middle(values: Array, kept: Any) -> Array:
    xp, n = namespace(values), values.shape[-1]
    if n == 0:
        return xp.zeros((*values.shape[:-1], 2), values.dtype)
    if kept is None:
        return xp.sort(values, -1)[..., [(n - 1) // 2, n // 2]]
    ordered, count = xp.sort(xp.where(kept, values, np.inf), -1), kept.sum(-1, keepdims=True)
    places = xp.broadcast_to(
        (count - np.array([1, 0], np.int8)).clip(0) // 2, (*ordered.shape[:-1], 2)
    )
    return xp.where(count > 0, xp.take_along_axis(ordered, places, -1), 0)


def median(values: Array, kept: Any) -> Array:
    """Over the last axis, of those that are kept or, for None, of all. It is 0 if none is."""
    pair = _middle(values, kept)
    return pair[..., 0] / 2 + pair[..., 1] / 2


def length(x: Array) -> Array:
    """The 2-norm over the last axis, safe from overflow and underflow, with derivative 0 at 0."""
    if isinstance(x, jax.Array):
        return _traced_length(x)
    # NumPy sums a long axis in pairs, but is slow to sum a short one.
    squares = abs2(x).sum(-1) if x.shape[-1] > 64 else np.einsum("...i,...i", conj(x), x).real
    size, info = np.asarray(np.sqrt(squares)), np.finfo(x.dtype)
    outside = np.isinf(squares) | (squares < info.tiny / info.eps**2)
    if outside.any() and (values := x[outside]).any():
        size[outside] = np.hypot.reduce(abs(values), axis=-1, initial=0)
    return size


@jax.custom_jvp
def _traced_length(x: Array) -> Array:
    info = jnp.finfo(x.dtype)
    stretch = 2.0 ** (info.maxexp * 5 // 8)

    def squares(x: Array, factor: float) -> Array:
        # Without the minimum, XLA may square the factor first, which overflows.
        parts = (x.real, x.imag) if jnp.iscomplexobj(x) else (x,)
        return total(abs2(jnp.minimum(abs(part) * factor, info.max)) for part in parts)

    plain, enlarged, reduced = row_sums(
        lambda x: [abs2(x), squares(x, stretch), squares(x, 1 / stretch)], x, x.ndim - 1
    )
    large, small = jnp.isinf(plain), plain < 1 / stretch
    root = jnp.sqrt(jnp.where(large, reduced, jnp.where(small, enlarged, plain)))
    return jnp.where(large, root * stretch, jnp.where(small, root / stretch, root))


@_traced_length.defjvp
def _length_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    size = length(x)
    direction = x / jnp.where(size > 0, size, 1)[..., None].astype(x.dtype)
    return size, jnp.real(jnp.conj(direction) * dx).sum(-1)
