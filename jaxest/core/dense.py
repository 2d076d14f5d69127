"""Batch-first matrix helpers that broadcast without copying what is shared."""

import functools

import jax.numpy as jnp
from jax import Array, lax


def hermitian(a: Array) -> Array:
    return jnp.conj(a.mT)


def hermitian_part(a: Array) -> Array:
    return a / 2 + hermitian(a) / 2


def real_diagonal(a: Array) -> Array:
    return jnp.real(jnp.diagonal(a, axis1=-2, axis2=-1))


def as_diagonal(v: Array) -> Array:
    return jnp.where(jnp.eye(v.shape[-1], dtype=bool), v[..., None], 0)


def upper_half(a: Array) -> Array:
    """The upper triangular U with U + Uᴴ = a."""
    return jnp.triu(a) - jnp.tril(jnp.triu(a)) / 2


def finite(a: Array) -> Array:
    return jnp.where(jnp.isfinite(a), a, 0)


def all_finite(a: Array, axis: int | tuple[int, ...]) -> Array:
    """On the CPU, a sum of floats vectorises where a reduction of booleans does not."""
    return jnp.real(lax.stop_gradient(a) * 0).sum(axis) == 0


def with_value(value: Array, expression: Array) -> Array:
    """`value`, with the derivatives of a less accurate `expression` for it."""
    return lax.stop_gradient(value) + (expression - lax.stop_gradient(expression))


def inner(a: Array, b: Array) -> Array:
    """Re aᴴb over the last axis."""
    return jnp.real(jnp.conj(a) * b).sum(-1)


def solve_lower(T: Array, b: Array) -> Array:
    """T⁻¹b, for a matrix b."""
    solve = functools.partial(lax.linalg.triangular_solve, left_side=True, lower=True)
    return jnp.vectorize(solve, signature="(n,n),(n,k)->(n,k)")(T, b)
