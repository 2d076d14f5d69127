"""Simulate many problems, and set each estimator's stated error beside its real one."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxest

ROWS = 12
PRIOR_MEAN = np.array([1, 0, -1], np.float32)
PRIOR_ROOT = np.array([[0.5, 0, 0], [0.3, 0.2, 0], [0, 0.1, 0.1]], np.float32)
VARIANCES = np.geomspace(0.25, 4, ROWS, dtype=np.float32)


def simulate(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X = rng.standard_normal((count, ROWS, 3), np.float32)
    beta = PRIOR_MEAN + rng.standard_normal((count, 3), np.float32) @ PRIOR_ROOT.T
    noise = np.sqrt(VARIANCES) * rng.standard_normal((count, ROWS), np.float32)
    return X, np.einsum("bnp,bp->bn", X, beta) + noise, beta


def main(count: int) -> None:
    X, y, beta = simulate(count)
    X, y = jax.device_put((X, y))
    noise = jaxest.Diagonal(VARIANCES)
    print(f"{count:,} problems of {ROWS}×3 in float32, on {jax.devices()[0].device_kind}")
    print(f"{'':<20}{'problems/s':>12}{'stated MSE':>12}{'actual MSE':>12}", flush=True)

    def report(name: str, estimator: Callable[..., jaxest.Fit], **arguments: Any) -> None:
        solve = functools.partial(_estimate, estimator, X, y, arguments)
        coef, stated = jax.block_until_ready(solve())
        start = time.perf_counter()
        jax.block_until_ready(solve())
        rate = count / (time.perf_counter() - start)
        actual = np.mean((np.asarray(coef) - beta) ** 2, dtype=float) * 3
        stated = np.mean(np.asarray(stated), dtype=float)
        print(f"{name:<20}{rate:>12,.0f}{stated:>12.4f}{actual:>12.4f}", flush=True)

    report("LSE", jaxest.lse, scale=VARIANCES.mean())
    report("WLS", jaxest.wls, noise=noise)
    report(
        "LMMSE, true prior",
        jaxest.lmmse,
        noise=noise,
        prior=jaxest.Factor(PRIOR_ROOT),
        prior_mean=PRIOR_MEAN,
    )
    sample = min(count, 20_000)
    tuned = jaxest.tune_prior(X[:sample], y[:sample], noise=noise)
    report(
        "LMMSE, tuned prior",
        jaxest.lmmse,
        noise=noise,
        prior=tuned.prior,
        prior_mean=tuned.prior_mean,
    )
    print(f"The prior was tuned on {sample:,} of the problems. Rates exclude compilation.")


@functools.partial(jax.jit, static_argnums=0)
def _estimate(
    estimator: Callable[..., jaxest.Fit], X: Any, y: Any, arguments: Any
) -> tuple[Any, Any]:
    fit = estimator(X, y, **arguments)
    return fit.coef, fit.mse
