"""Whiten and colour stationary autoregressive noise, in time linear in the number of rows."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxest.core.arrays import abs2, finite, total
from jaxest.status import Status, flag


class Process(NamedTuple):
    """At unit innovation variance. Up to the order, row t is predicted from the t rows before."""

    predictors: Array  # (..., order + 1, order)
    variances: Array  # (..., order + 1): of the prediction errors
    status: Array

    def steps(self, n: int) -> Array:
        return jnp.minimum(jnp.arange(n), self.predictors.shape[-1])


def process(coefs: Array) -> Process:
    """The Levinson recursion, backwards. The process is stationary if each |reflection| < 1."""
    order, status = coefs.shape[-1], flag(~jnp.isfinite(coefs).all(-1), Status.NONFINITE)
    current = finite(coefs)
    predictors, variances = [current], [jnp.ones(coefs.shape[:-1], coefs.real.dtype)]
    for _ in range(order):
        stationary = abs2(current[..., -1:]) < 1
        status = jnp.maximum(status, flag(~stationary[..., 0], Status.INVALID_COVARIANCE))
        reflection, rest = jnp.where(stationary, current[..., -1:], 0), current[..., :-1]
        current = (rest + reflection * jnp.conj(rest[..., ::-1])) / (1 - abs2(reflection))
        predictors.append(
            jnp.pad(current, [(0, 0)] * (coefs.ndim - 1) + [(0, order - current.shape[-1])])
        )
        variances.append(variances[-1] / (1 - abs2(reflection[..., 0])))
    valid = (status == Status.OK.value)[..., None]
    table = jnp.where(valid[..., None], jnp.stack(predictors[::-1], axis=-2), 0)
    return Process(table, jnp.where(valid, jnp.stack(variances[::-1], axis=-1), 1), status)


def whitener(ar: Process, n: int, mask: Array | None) -> tuple[Callable[[Array], Array], Array]:
    """The map from columns (..., n, k) to standardised innovations, and the log determinant."""
    if mask is not None:
        return _through_gaps(ar, mask)
    steps, order = ar.steps(n), ar.predictors.shape[-1]

    def transform(columns: Array) -> Array:
        padded = jnp.pad(columns, [(0, 0)] * (columns.ndim - 2) + [(order, 0), (0, 0)])
        lags = (
            ar.predictors[..., steps, j, None] * padded[..., order - 1 - j :, :][..., :n, :]
            for j in range(order)
        )
        return (columns - total(lags)) * lax.rsqrt(ar.variances)[..., steps, None]

    return transform, jnp.log(ar.variances[..., : min(n, order)]).sum(-1)


def _advance(state: Array, newest: Array) -> Array:
    return jnp.concatenate([newest[..., None, :], state[..., :-1, :]], axis=-2)


def _predict(ar: Process, step: Array, state: Array) -> Array:
    return total(
        ar.predictors[..., step, j, None] * state[..., j, :] for j in range(state.shape[-2])
    )


def _through_gaps(ar: Process, mask: Array) -> tuple[Callable[[Array], Array], Array]:
    """A Kalman filter whose state is the last few values, known or not."""
    steps = ar.steps(mask.shape[-1])
    seen = jnp.moveaxis(mask, -1, 0)

    def covariances(cov: Array, row: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        step, observed = row
        with_state = _predict(ar, step, cov)
        var = (
            jnp.real((with_state * jnp.conj(ar.predictors[..., step, :])).sum(-1))
            + ar.variances[..., step]
        )
        first = jnp.concatenate([var[..., None], with_state[..., :-1]], axis=-1)
        cov = _advance(
            jnp.concatenate([jnp.conj(with_state)[..., None], cov[..., :-1]], axis=-1), first
        )
        gain = jnp.where(observed[..., None], jnp.conj(first) / var[..., None], 0)
        return cov - gain[..., None] * first[..., None, :], (gain, jnp.where(observed, var, 1))

    start = jnp.zeros_like(ar.predictors[..., 1:, :] * mask[..., :1, None])
    gains, variances = lax.scan(covariances, start, (steps, seen))[1]

    def transform(columns: Array) -> Array:
        def innovate(state: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
            step, observed, gain, var, values = row
            predicted = _predict(ar, step, state)
            error = jnp.where(observed[..., None], values - predicted, 0)
            state = _advance(state, predicted) + gain[..., None] * error[..., None, :]
            return state, error * lax.rsqrt(var)[..., None]

        state = jnp.zeros_like(columns[..., :1, :] * start[..., :1])
        rows = steps, seen, gains, variances, jnp.moveaxis(columns, -2, 0)
        return jnp.moveaxis(lax.scan(innovate, state, rows)[1], 0, -2)

    return transform, jnp.log(variances).sum(0)


def colour(ar: Process, innovations: Array) -> Array:
    """The inverse of the whitener: the Cholesky factor of the covariance, times (..., n, k)."""

    def step(state: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        value = _predict(ar, row[0], state) + jnp.sqrt(ar.variances[..., row[0], None]) * row[1]
        return _advance(state, value), value

    state = jnp.zeros_like(innovations[..., :1, :] * ar.predictors[..., 1:, :1])
    rows = ar.steps(innovations.shape[-2]), jnp.moveaxis(innovations, -2, 0)
    return jnp.moveaxis(lax.scan(step, state, rows)[1], 0, -2)
