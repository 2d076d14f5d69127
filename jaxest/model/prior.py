"""A covariance in the role of prior: coordinates in which it is standard normal, or flat."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxest.core.dense import as_diagonal, finite, hermitian, hermitian_part, real_diagonal
from jaxest.core.product import matmul
from jaxest.core.roots import semidefinite_root
from jaxest.core.sums import trailing
from jaxest.core.types import Prior
from jaxest.covariance import AR, Covariance, Dense, Diagonal, Factor, Isotropic, Precision
from jaxest.model import autoregression
from jaxest.model.noise import variance_status
from jaxest.status import Status, flag


class Standardised(NamedTuple):
    prior: Prior
    status: Array
    logdet: Array | float = 0.0  # zero, with the derivative of the prior's normalising constant


def standardise(
    covariance: Covariance, p: int, dtype: jnp.dtype, square: bool = True
) -> Standardised:
    """Unless it must be `square`, the root of a `Factor` is the factor, and has no `cov`."""
    if isinstance(covariance, Isotropic | Diagonal):
        var = jnp.asarray(covariance.var, jnp.finfo(dtype).dtype)
        if isinstance(covariance, Isotropic):
            var = jnp.broadcast_to(var[..., None], (*var.shape, p))
        return _diagonal(var)
    if isinstance(covariance, Dense):
        return _dense(jnp.asarray(covariance.matrix), dtype)
    if isinstance(covariance, Factor):
        return _factor(jnp.asarray(covariance.L, dtype), square)
    if isinstance(covariance, AR):
        ar, var = (
            autoregression.process(jnp.asarray(covariance.coefs, dtype)),
            jnp.asarray(covariance.var, jnp.finfo(dtype).dtype),
        )
        L = autoregression.colour(ar, jnp.expand_dims(jnp.eye(p, dtype=dtype), range(var.ndim)))
        prior, status, _ = _dense(var[..., None, None] * matmul(L, hermitian(L)), dtype)
        return Standardised(prior, jnp.maximum(status, ar.status))
    assert isinstance(covariance, Precision)
    return _precision(jnp.asarray(covariance.matrix), dtype)


def as_matrix(covariance: Covariance, p: int, dtype: jnp.dtype) -> Array:
    """A proper prior's covariance matrix, differentiably."""
    if isinstance(covariance, Precision):
        return jnp.linalg.inv(hermitian_part(jnp.asarray(covariance.matrix, dtype)))
    prior, status, _ = standardise(covariance, p, dtype)
    assert prior.cov is not None
    matrix = as_diagonal(prior.cov).astype(dtype) if prior.is_diagonal else prior.cov
    return jnp.where(
        trailing((status == Status.OK.value) & ~prior.flat.any(-1), matrix), matrix, jnp.nan
    )


def relative_to(prior: Prior, variance: Array) -> Prior:
    """The prior that gives the same estimate at unit noise as this one does at that variance."""

    def times(a: Array | None, factor: Array) -> Array | None:
        return None if a is None else a * trailing(factor, a)

    sd = jnp.sqrt(lax.stop_gradient(variance))
    columns = jnp.where(prior.flat, 1, 1 / sd[..., None])
    return prior._replace(
        root=prior.root * (columns if prior.is_diagonal else columns[..., None, :]),
        whitener=times(prior.whitener, sd),
        cov=times(prior.cov, 1 / variance),
        precision=times(prior.precision, variance),
    )


def _diagonal(var: Array) -> Standardised:
    flat = var == jnp.inf
    var = jnp.where(flat, 0, var)
    status = variance_status(var, var >= 0).max(-1)
    var = jnp.where(var >= 0, var, 0)
    sd = jnp.sqrt(lax.stop_gradient(var))
    whitener = jnp.where(sd > jnp.finfo(sd.dtype).tiny ** 0.45, 1 / sd, 0)
    return Standardised(Prior(jnp.where(flat, 1, sd), flat, whitener=whitener, cov=var), status)


def _dense(matrix: Array, dtype: jnp.dtype) -> Standardised:
    flat = real_diagonal(matrix) == jnp.inf
    matrix = jnp.where(flat[..., None] | flat[..., None, :], 0, matrix)
    roots = semidefinite_root(matrix)
    root = (roots.root + as_diagonal(flat)).astype(dtype)
    cov = hermitian_part(finite(matrix)).astype(dtype)
    return Standardised(
        Prior(root, flat, whitener=roots.whitener.astype(dtype), cov=cov), roots.status
    )


def _factor(L: Array, square: bool) -> Standardised:
    *_, p, k = L.shape
    status, L = flag(~jnp.isfinite(L).all((-2, -1)), Status.NONFINITE), finite(L)
    flat = jnp.zeros(L.shape[:-1], bool)
    if not square:
        return Standardised(Prior(L, flat), status)
    root, cov = lax.stop_gradient(L), matmul(L, hermitian(L))
    if k > p:
        root = hermitian(jnp.linalg.qr(hermitian(root), mode="r"))
    root = jnp.pad(root, [*[(0, 0)] * (L.ndim - 1), (0, max(0, p - k))])
    return Standardised(
        Prior(root, flat, whitener=semidefinite_root(cov).whitener, cov=cov), status
    )


def _precision(matrix: Array, dtype: jnp.dtype) -> Standardised:
    roots = semidefinite_root(matrix)
    basis, precision = roots.basis.astype(dtype), hermitian_part(finite(matrix)).astype(dtype)
    # The log pseudo-determinant, less its value. Its first derivative is exact at constant rank,
    # and the higher ones while the null space stays put.
    proper = jnp.where(roots.null[..., None, :], 0, basis)
    proper -= matmul(basis - proper, matmul(hermitian(basis - proper), proper))
    change = matmul(hermitian(proper), matmul(precision - lax.stop_gradient(precision), proper))
    logdet = jnp.linalg.slogdet(jnp.eye(basis.shape[-1], dtype=dtype) + change)[1]
    return Standardised(Prior(basis, roots.null, precision=precision), roots.status, -logdet)
