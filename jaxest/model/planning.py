"""The error that a design will give, under the noise that is assumed or under another."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxest.core.arrays import finite, hermitian, hermitian_part, real_diagonal, trailing
from jaxest.core.batches import batch_shape
from jaxest.core.product import matmul
from jaxest.core.roots import whitening
from jaxest.covariance import AR, Covariance, Diagonal, Isotropic, Precision
from jaxest.fit import Fit
from jaxest.inference import members
from jaxest.inputs.problem import Options, Problem, in_precision
from jaxest.model import autoregression, estimates
from jaxest.model.noise import variance_status
from jaxest.model.prior import standardise
from jaxest.status import Status, flag, has_estimate


class Expected(NamedTuple):
    value: Array
    status: Array


def expected_error(problem: Problem, options: Options, trace: bool) -> Expected:
    def estimate(problem: Problem) -> Fit:
        if problem.prior is None:
            return estimates.least_squares(problem, options, estimate_scale=False)
        return estimates.posterior(problem, options)

    if problem.true_noise is None:
        fit = estimate(problem)
        return Expected(
            (members.mean_squared_error if trace else members.covariance)(fit), fit.status
        )

    # The estimate is Hy + Aμ, so its error has the covariance HΣHᴴ + APAᴴ, and AP is `cov`.
    assumed, (n, p) = problem._replace(true_noise=None), problem.X.shape[-2:]
    batch = batch_shape(assumed, problem.X.ndim - 2)

    def linear_map(y: Array, mean: Array) -> tuple[Array, Fit]:
        fit = estimate(assumed._replace(y=y, prior_mean=None if problem.prior is None else mean))
        return fit.coef, fit

    zeros = (jnp.zeros((*batch, size), options.dtype) for size in (n, p))
    _, transposed, fit = jax.vjp(linear_map, *zeros, has_aux=True)
    rows = jnp.broadcast_to(jnp.eye(p, dtype=options.dtype), (*batch, p, p))
    H, A = jax.vmap(transposed, -2, -2)(rows)
    cov, status = _through(H, in_precision(problem.true_noise, options.dtype))
    stated = members.covariance(fit)
    if problem.prior is not None:
        cov += matmul(finite(stated), hermitian(A))
    status = jnp.maximum(status, fit.status)
    cov = jnp.where(jnp.isinf(stated), jnp.inf, hermitian_part(cov))
    cov = jnp.where(trailing(has_estimate(status), cov), cov, jnp.nan)
    return Expected(real_diagonal(cov).sum(-1) if trace else cov, status)


def _through(H: Array, noise: Covariance) -> tuple[Array, Array]:
    """HΣHᴴ, and the status of Σ, which may be singular here."""
    real = jnp.finfo(H.dtype).dtype
    if isinstance(noise, Isotropic | Diagonal):
        var = jnp.asarray(noise.var, real)
        var = var[..., None] if isinstance(noise, Isotropic) else var
        var = jnp.where((H != 0).any(-2) | jnp.isfinite(var), var, 0)  # an excluded row's is free
        return matmul(H * finite(var)[..., None, :], hermitian(H)), variance_status(
            var, var >= 0
        ).max(-1)
    if isinstance(noise, AR):
        ar, var = (
            autoregression.process(jnp.asarray(noise.coefs, H.dtype)),
            jnp.asarray(noise.var, real),
        )
        columns = H.mT * jnp.ones_like(ar.variances[..., :1, None])
        root = jax.vjp(lambda z: autoregression.colour(ar, z), columns)[1](columns)[0].mT
        status = jnp.maximum(ar.status, variance_status(var, var >= 0))
        return finite(var)[..., None, None] * matmul(root, hermitian(root)), status
    if isinstance(noise, Precision):
        inverse, status = whitening(jnp.asarray(noise.matrix))
        root = matmul(inverse, hermitian(H))
        return matmul(hermitian(root), root).astype(H.dtype), status
    prior, status, _ = standardise(noise, H.shape[-1], H.dtype, square=False)
    status = jnp.maximum(status, flag(prior.flat.any(-1), Status.NONFINITE))
    if prior.cov is None:
        root = matmul(H, prior.root)
        return matmul(root, hermitian(root)), status
    return matmul(matmul(H, prior.cov), hermitian(H)), status
