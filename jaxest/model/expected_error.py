"""The error that a design will give, under the noise that is assumed or under another."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxest.core.arrays import finite, hermitian, hermitian_part, real_diagonal, trailing
from jaxest.core.batches import batch_shape
from jaxest.core.product import matmul
from jaxest.inference import members
from jaxest.inference.estimate import Estimate
from jaxest.inputs.problem import Options, Problem, in_precision
from jaxest.model.estimates import estimate
from jaxest.status import has_estimate


class Expected(NamedTuple):
    value: Array
    status: Array


def expected_error(problem: Problem, options: Options, trace: bool) -> Expected:
    if problem.true_noise is None:
        fit = estimate(problem, options)
        return Expected(
            (members.mean_squared_error if trace else members.covariance)(fit), fit.status
        )

    # The estimate is Hy + Aμ, so its error has the covariance HΣHᴴ + APAᴴ, and AP is `cov`.
    assumed, (n, p) = problem._replace(true_noise=None), problem.X.shape[-2:]
    batch = batch_shape(assumed, problem.X.ndim - 2)

    def linear_map(y: Array, mean: Array) -> tuple[Array, Estimate]:
        own = assumed._replace(y=y, prior_mean=None if problem.prior is None else mean)
        fit = estimate(own, options)
        return fit.coef, fit

    zeros = (jnp.zeros((*batch, size), options.dtype) for size in (n, p))
    _, transposed, fit = jax.vjp(linear_map, *zeros, has_aux=True)
    rows = jnp.broadcast_to(jnp.eye(p, dtype=options.dtype), (*batch, p, p))
    H, A = jax.vmap(transposed, -2, -2)(rows)
    cov, status = in_precision(problem.true_noise, options.dtype)._between(H)
    stated = members.covariance(fit)
    if problem.prior is not None:
        cov += matmul(finite(stated), hermitian(A))
    status = jnp.maximum(status, fit.status)
    cov = jnp.where(jnp.isinf(stated), jnp.inf, hermitian_part(cov))
    cov = jnp.where(trailing(has_estimate(status), cov), cov, jnp.nan)
    return Expected(real_diagonal(cov).sum(-1) if trace else cov, status)
