"""Helpers that take NumPy and JAX arrays alike, with any batch axes first.

Code that serves both asks for the arrays' `namespace`. It never writes `+=`, which NumPy would do
in place, and it casts integers before they meet floats, which NumPy would widen.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def namespace(*arrays: Any) -> Any:
    """`jax.numpy` if any of the arrays is JAX's, and otherwise `numpy`."""
    for array in arrays:
        if not isinstance(array, np.ndarray) and isinstance(array, jax.Array):
            return jnp
    return np


def constant[T](a: T) -> T:
    """`a`, with no derivative."""
    return lax.stop_gradient(a) if isinstance(a, jax.Array) else a


def branch[T](condition: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    if isinstance(condition, jax.Array):
        return lax.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


def loop[T](start: Array, stop: int, body: Callable[[Array, T], T], state: T) -> T:
    if isinstance(start, jax.Array):
        return lax.fori_loop(start, stop, body, state)  # type: ignore[no-any-return]
    return functools.reduce(lambda state, i: body(i, state), range(start, stop), state)  # type: ignore[arg-type]


def repeat[T](condition: Callable[[T], Any], body: Callable[[T], T], state: T, xp: Any) -> T:
    """`lax.while_loop`."""
    if xp is jnp:
        return lax.while_loop(condition, body, state)
    while condition(state):
        state = body(state)
    return state


def for_each[T](function: Callable[[Any], T], items: Any) -> T:
    """`jax.vmap`. On NumPy arrays it is a loop."""
    if namespace(*(leaves := jax.tree.leaves(items))) is jnp:
        return jax.vmap(function)(items)
    results = [function(jax.tree.map(lambda x, i=i: x[i], items)) for i in range(len(leaves[0]))]
    return jax.tree.map(lambda *parts: np.stack(parts), *results)  # type: ignore[no-any-return]


def scan[T](step: Callable[[T, Any], tuple[T, Array]], state: T, rows: tuple[Array, ...]) -> Array:
    """The stacked outputs of `lax.scan`."""
    if namespace(*rows) is jnp:
        return lax.scan(step, state, rows)[1]
    outputs = []
    for row in zip(*rows, strict=True):
        state, output = step(state, row)
        outputs.append(output)
    return np.stack(outputs)  # type: ignore[return-value]


def total(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def trailing(value: Array, like: Array) -> Array:
    """`value` with axes of length 1 appended, to line up with the leading axes of `like`."""
    return value.reshape(value.shape + (1,) * (like.ndim - value.ndim))


def or_nan(value: Array, valid: Array) -> Array:
    """NaN where `valid`, which lines up with the leading axes, is false."""
    xp = namespace(value, valid)
    lined_up = xp is np and valid.shape == value.shape[: valid.ndim]
    if lined_up and (valid.all() or np.isnan(value[~valid]).all()):
        return value
    return xp.where(trailing(valid, value), value, xp.nan)


def finite(a: Array) -> Array:
    """With zeros for NaN and inf."""
    xp = namespace(a)
    is_finite = xp.isfinite(a)
    return a if xp is np and is_finite.all() else xp.where(is_finite, a, 0)


def where_finite(operation: Callable[..., Array], a: Array, other: Array) -> Array:
    """`operation(a, other)`, with NaN and inf in `a` kept out of the derivative in `other`."""
    xp = namespace(a, other)
    if xp is np:
        return operation(a, other)
    return xp.where(xp.isfinite(a), operation(finite(a), other), a)


def extreme_or_one(size: Array) -> Array:
    """A size to scale by, or 1 where it is 0 or leaves squares well within the range."""
    info = np.finfo(size.dtype)
    extreme = (size > 0) & (size < info.tiny**0.25) | (size > info.max**0.25)
    return namespace(size).where(extreme, size.clip(info.tiny, 1 / info.tiny), 1)


def all_finite(a: Array, axis: int | tuple[int, ...]) -> Array:
    """On the CPU, a sum of floats vectorises where a reduction of booleans does not."""
    if namespace(a) is np and np.isfinite(a).all():  # NumPy is slow to reduce short axes
        return np.ones(np.delete(a.shape, axis), bool)  # type: ignore[return-value]
    return (constant(a) * 0).real.sum(axis) == 0


def variation(a: Array) -> Array:
    """Zeros with the derivatives of `a`."""
    return a - constant(a)


def with_value(value: Array, expression: Array) -> Array:
    """`value`, with the derivatives of a less accurate `expression` for it."""
    return constant(value) + variation(expression)


@jax.custom_jvp
def tangent_only(a: Array) -> Array:
    """Zeros with the derivatives of `a`, whose value need not be computed."""
    return jnp.where(False, a, 0)  # unlike `zeros_like`, batched by vmap as the derivative is


tangent_only.defjvp(lambda primals, tangents: (tangent_only(*primals), tangents[0]))


def is_complex(a: Any) -> bool:
    return bool(a.dtype.kind == "c")


def abs2(a: Array) -> Array:
    return a.real**2 + a.imag**2 if is_complex(a) else a * a


def conj(a: Array) -> Array:
    return a.conj() if is_complex(a) else a


def inner(a: Array, b: Array) -> Array:
    """Re aᴴb over the last axis."""
    return (conj(a) * b).real.sum(-1)


def hermitian(a: Array) -> Array:
    return conj(a.mT)


def hermitian_part(a: Array) -> Array:
    return a / 2 + hermitian(a) / 2


def real_diagonal(a: Array) -> Array:
    return a.diagonal(axis1=-2, axis2=-1).real


def as_diagonal(v: Array) -> Array:
    xp = namespace(v)
    return xp.where(xp.eye(v.shape[-1], dtype=bool), v[..., None], xp.zeros((), v.dtype))


def identity_like(a: Array) -> Array:
    xp = namespace(a)
    return xp.broadcast_to(xp.eye(a.shape[-1], dtype=a.dtype), a.shape)


def upper_half(a: Array) -> Array:
    """The upper triangular U with U + Uᴴ = a."""
    return jnp.triu(a) - jnp.tril(jnp.triu(a)) / 2


def pad_end(a: Array, axis: int, count: int) -> Array:
    """With that many zeros appended along an axis."""
    widths = [(0, max(count, 0) * (i == axis % a.ndim)) for i in range(a.ndim)]
    return namespace(a).pad(a, widths) if count > 0 else a


def runs(a: Array, starts: Any, length: int, axis: int) -> Any:
    """The slices of that length from each start, along a new axis. `axis` counts from the end.

    From a NumPy array and a `range`, the result is a view.
    """
    if namespace(a, starts) is jnp:
        if isinstance(starts, range):
            starts = starts.start + starts.step * jnp.arange(len(starts))
        cut = functools.partial(lax.dynamic_slice_in_dim, a, slice_size=length, axis=axis)
        return jax.vmap(cut, 0, axis - 1)(starts)
    every = np.moveaxis(np.lib.stride_tricks.sliding_window_view(a, length, axis), -1, axis)
    chosen = slice(starts.start, starts.stop, starts.step) if isinstance(starts, range) else starts
    return every[(..., chosen) + (slice(None),) * -axis]


def joined(parts: Iterable[Array], axis: int) -> Array:
    """Concatenated along an axis, counted from the end, and broadcast along the others."""
    parts = list(parts)
    xp, after = namespace(*parts), -axis - 1
    head = np.broadcast_shapes(*{part.shape[:axis] for part in parts})
    tail = np.broadcast_shapes(*{part.shape[part.ndim - after :] for part in parts})
    return xp.concatenate([xp.broadcast_to(a, (*head, a.shape[axis], *tail)) for a in parts], axis)
