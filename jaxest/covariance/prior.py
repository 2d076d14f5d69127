"""A covariance in the role of prior: coordinates in which it is standard normal, or flat."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest.core import linalg
from jaxest.core.arrays import (
    as_diagonal,
    constant,
    finite,
    hermitian,
    hermitian_part,
    joined,
    namespace,
    pad_end,
    real_diagonal,
    tangent_only,
    trailing,
)
from jaxest.core.product import matmul
from jaxest.core.roots import semidefinite_root, whitening
from jaxest.core.types import Prior
from jaxest.covariance.noise import variance_status
from jaxest.status import Status, flag


class Standardised(NamedTuple):
    prior: Prior
    status: Array
    logdet: Array | float = 0.0  # zero, with the derivative of the prior's normalising constant


class Root(NamedTuple):
    """β = μ + Lz as in `Prior`, but with any number of columns, and with L's own derivative."""

    L: Array  # (..., p, k), or (..., p) if it is diagonal
    flat: Array  # (..., k)
    zeros: Array | None = None  # to add to LLᴴ, with the derivative that leaves a singular L's span

    @property
    def is_diagonal(self) -> bool:
        return self.L.ndim == self.flat.ndim

    @classmethod
    def of(cls, prior: Prior) -> "Root":
        root, flat, _, whitener, cov, _ = prior
        if namespace(root) is np:
            return cls(root, flat)
        assert cov is not None and whitener is not None
        if prior.is_diagonal:
            moves = whitener > 0
            L = jnp.where(moves, jnp.sqrt(jnp.where(moves, cov, 1)), root)
            return cls(L, flat, tangent_only(jnp.where(moves, 0, cov)))
        L = root + tangent_only(matmul(cov, hermitian(whitener))) / 2
        proper = jnp.where(flat[..., None, :], 0, L)
        return cls(L, flat, tangent_only(cov - matmul(proper, hermitian(proper))))

    def relative_to(self, variance: Array) -> "Root":
        scales = namespace(variance).where(self.flat, 1, variance[..., None] ** -0.5)
        return Root(
            self.L * (scales if self.is_diagonal else scales[..., None, :]),
            self.flat,
            None if self.zeros is None else self.zeros / trailing(variance, self.zeros),
        )


def relative_to(prior: Prior, variance: Array) -> Prior:
    """The prior that gives the same estimate at unit noise as this one does at that variance."""

    def times(a: Array | None, factor: Array) -> Array | None:
        return None if a is None else a * trailing(factor, a)

    xp = namespace(variance)
    sd = xp.sqrt(constant(variance))
    columns = xp.where(prior.flat, 1, 1 / sd[..., None])
    return prior._replace(
        root=prior.root * (columns if prior.is_diagonal else columns[..., None, :]),
        whitener=times(prior.whitener, sd),
        cov=times(prior.cov, 1 / variance),
        precision=times(prior.precision, variance),
    )


def from_variances(var: Array) -> Standardised:
    xp, flat = namespace(var), var == np.inf
    var = xp.where(flat, 0, var)
    status = variance_status(var, var >= 0).max(-1)
    var = xp.where(var >= 0, var, 0)
    sd = xp.sqrt(constant(var))
    whitener = xp.where(sd > np.finfo(sd.dtype).tiny ** 0.45, 1 / sd, 0)
    return Standardised(Prior(xp.where(flat, 1, sd), flat, whitener=whitener, cov=var), status)


def from_matrix(matrix: Array, dtype: np.dtype) -> Standardised:
    flat = real_diagonal(matrix) == np.inf
    matrix = namespace(matrix).where(flat[..., None] | flat[..., None, :], 0, matrix)
    roots = semidefinite_root(matrix)
    root = (roots.root + as_diagonal(flat)).astype(dtype)
    cov = hermitian_part(finite(matrix)).astype(dtype)
    return Standardised(
        Prior(root, flat, whitener=roots.whitener.astype(dtype), cov=cov), roots.status
    )


def factor_as_root(L: Array) -> tuple[Root, Array]:
    xp, L = namespace(L), pad_end(L, -1, 1 - L.shape[-1])
    status = flag(~xp.isfinite(L).all((-2, -1)), Status.NONFINITE)
    return Root(finite(L), xp.zeros(L[..., 0, :].shape, bool)), status


def from_factor(L: Array) -> Standardised:
    (L, *_), status = factor_as_root(L)
    xp, (p, k) = namespace(L), L.shape[-2:]
    flat = xp.zeros(L.shape[:-1], bool)
    root = hermitian(linalg.qr(hermitian(L))[1]) if k > p else pad_end(constant(L), -1, p - k)
    if xp is np:  # the rest serves derivatives
        return Standardised(Prior(root, flat), status)
    cov = matmul(L, hermitian(L))
    return Standardised(
        Prior(root, flat, whitener=semidefinite_root(cov).whitener, cov=cov), status
    )


def from_sum(var: Array, L: Array) -> Standardised:
    """diag(var) + LLᴴ, from the roots of its parts: the sum can round the first away."""
    xp, (own, status, _) = namespace(var), from_variances(var)
    L = xp.where(own.flat[..., None], 0, L)
    whole, others, _ = from_factor(constant(joined([as_diagonal(own.root).astype(L.dtype), L], -1)))
    whole = whole._replace(flat=own.flat)
    if whole.whitener is not None and own.cov is not None:
        cov = as_diagonal(own.cov) + matmul(finite(L), hermitian(finite(L)))
        whole = whole._replace(cov=cov, whitener=whole.whitener * ~own.flat[..., None, :])
    return Standardised(whole, xp.maximum(status, others))


def from_precision(matrix: Array, dtype: np.dtype) -> Standardised:
    roots = semidefinite_root(matrix)
    basis, precision = roots.basis.astype(dtype), hermitian_part(finite(matrix)).astype(dtype)
    prior = Prior(basis, roots.null, precision=precision)
    if namespace(matrix) is np:
        return Standardised(prior, roots.status)
    # The log pseudo-determinant, less its value. Its first derivative is exact at constant rank,
    # and the higher ones while the null space stays put.
    proper = jnp.where(roots.null[..., None, :], 0, basis)
    proper -= matmul(basis - proper, matmul(hermitian(basis - proper), proper))
    change = matmul(hermitian(proper), matmul(precision - constant(precision), proper))
    logdet = whitening(jnp.eye(basis.shape[-1], dtype=dtype) + change).logdet
    return Standardised(prior, roots.status, -logdet)
