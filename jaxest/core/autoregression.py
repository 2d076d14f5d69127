"""Whiten and colour stationary autoregressive noise, in time linear in the number of rows."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxest.core import route
from jaxest.core.arrays import abs2, conj, finite, joined, namespace, pad_end, scan, total
from jaxest.status import Status, flag


class Process(NamedTuple):
    """At unit innovation variance. Up to the order, row t is predicted from the t rows before."""

    predictors: Array  # (..., order + 1, order)
    variances: Array  # (..., order + 1): of the prediction errors
    status: Array

    def steps(self, n: int) -> Array:
        return namespace(self.variances).arange(n).clip(max=self.predictors.shape[-1])  # type: ignore[no-any-return]


def process(coefs: Array) -> Process:
    """The Levinson recursion, backwards. The process is stationary if each |reflection| < 1."""
    xp, order, current = namespace(coefs), coefs.shape[-1], finite(coefs)
    status = flag(~xp.isfinite(coefs).all(-1), Status.NONFINITE)
    predictors, variances = [current], [xp.ones(coefs.shape[:-1], coefs.real.dtype)]
    for _ in range(order):
        stationary = abs2(current[..., -1:]) < 1
        status = xp.maximum(status, flag(~stationary[..., 0], Status.INVALID_COVARIANCE))
        reflection, rest = xp.where(stationary, current[..., -1:], 0), current[..., :-1]
        current = (rest + reflection * conj(rest[..., ::-1])) / (1 - abs2(reflection))
        predictors.append(pad_end(current, -1, order - current.shape[-1]))
        variances.append(variances[-1] / (1 - abs2(reflection[..., 0])))
    valid = (status == Status.OK.value)[..., None]
    table = xp.where(valid[..., None], xp.stack(predictors[::-1], axis=-2), 0)
    return Process(table, xp.where(valid, xp.stack(variances[::-1], axis=-1), 1), status)


def whiten(ar: Process, columns: Array, mask: Array | None) -> tuple[Array, Array]:
    """The standardised innovations of (..., n, k) columns, and the covariance's log determinant."""
    xp, n, order = namespace(columns), columns.shape[-2], ar.predictors.shape[-1]
    if mask is not None:
        run = _through_gaps if xp is jnp else route.CPU.kernels("kalman", xp).run
        innovations, logdet = run(ar, columns, mask)
        return innovations, logdet

    def filtered(step: int, rows: slice) -> Array:
        errors = columns[..., rows, :]
        for j in range(step):
            lagged = columns[..., rows.start - j - 1 : rows.stop - j - 1, :]
            errors = errors - ar.predictors[..., step, j, None, None] * lagged
        return errors * ar.variances[..., step, None, None] ** -0.5

    parts = [filtered(t, slice(t, t + 1 if t < order else n)) for t in range(min(n, order + 1))]
    return joined(parts, -2), xp.log(ar.variances[..., : min(n, order)]).sum(-1)


def _advance(state: Array, newest: Array) -> Array:
    return joined([newest[..., None, :], state[..., :-1, :]], -2)


def _predict(ar: Process, step: Array, state: Array) -> Array:
    return total(
        ar.predictors[..., step, j, None] * state[..., j, :] for j in range(state.shape[-2])
    )


def _through_gaps(ar: Process, columns: Array, mask: Array) -> tuple[Array, Array]:
    """A Kalman filter whose state is the last few values, known or not."""

    def step(carry: tuple[Array, Array], row: tuple[Array, ...]) -> tuple[Any, Any]:
        (state, cov), (t, observed, values) = carry, row
        with_state, predicted = _predict(ar, t, cov), _predict(ar, t, state)
        var = (with_state * conj(ar.predictors[..., t, :])).sum(-1).real + ar.variances[..., t]
        first = joined([var[..., None].astype(cov.dtype), with_state[..., :-1]], -1)
        cov = _advance(joined([conj(with_state)[..., None], cov[..., :-1]], -1), first)
        gain = jnp.where(observed[..., None], conj(first) / var[..., None], 0)
        error, var = (
            jnp.where(observed[..., None], values - predicted, 0),
            jnp.where(observed, var, 1),
        )
        state = _advance(state, predicted) + gain[..., None] * error[..., None, :]
        cov = cov - gain[..., None] * first[..., None, :]
        return (state, cov), (error * lax.rsqrt(var)[..., None], jnp.log(var))

    cov = jnp.zeros_like(ar.predictors[..., 1:, :] * mask[..., :1, None])
    rows = ar.steps(mask.shape[-1]), jnp.moveaxis(mask, -1, 0), jnp.moveaxis(columns, -2, 0)
    start = jnp.zeros_like(columns[..., :1, :] * cov[..., :1]), cov
    innovations, logs = lax.scan(step, start, rows)[1]
    return jnp.moveaxis(innovations, 0, -2), logs.sum(0)


def colour(ar: Process, innovations: Array) -> Array:
    """The inverse of `whiten`: the Cholesky factor of the covariance, times (..., n, k)."""
    xp = namespace(innovations)

    def step(state: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        value = _predict(ar, row[0], state) + xp.sqrt(ar.variances[..., row[0], None]) * row[1]
        return _advance(state, value), value

    state = xp.zeros_like(innovations[..., :1, :] * ar.predictors[..., 1:, :1])
    rows = ar.steps(innovations.shape[-2]), xp.moveaxis(innovations, -2, 0)
    return xp.moveaxis(scan(step, state, rows), 0, -2)  # type: ignore[no-any-return]
