import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from statsmodels.regression.rolling import RollingOLS

import jaxest
from jaxest import Status
from tests.references import assert_close, line, normal


def test_against_statsmodels(rng, monkeypatch):
    monkeypatch.setattr(sys.modules["jaxest.rolling"], "STRETCH", 1)  # several pieces
    X, y = line(normal(rng, 250)), normal(rng, 250)
    y[rng.random(250) < 0.2] = np.nan
    fit = jaxest.rolling(X, y, window=10, min_nobs=7, nan_policy="omit")
    peer = RollingOLS(y, X, 10, min_nobs=7, expanding=True).fit()
    assert_close(fit.coef, peer.params)
    assert_close(fit.stderr, peer.bse)


def test_a_row_that_has_left_leaves_no_trace():
    x = np.arange(100.0)
    y = np.stack([3 + 2 * x] * 2)
    x[0], y[1, 30] = 1e8, np.nan
    with pytest.warns(jaxest.EstimationWarning, match="20 of 200 problems.* NONFINITE"):
        fit = jaxest.rolling(line(x), y, window=20)
    assert (fit.status[:, :19] == Status.NO_DATA).all() and np.isnan(fit.coef[:, :19]).all()
    assert_close(fit.coef[0, 20:], [[3, 2]] * 80, 1e-11)
    assert_close(fit.coef[1, 50:], fit.coef[0, 50:])


@pytest.mark.parametrize(("window", "dtype"), [(5, np.complex128), (150, np.float64)])
def test_groups_and_weights_against_a_loop(rng, window, dtype):
    X, y, w = (
        normal(rng, 700, 2, dtype=dtype),
        normal(rng, 700, dtype=dtype),
        rng.uniform(1, 2, 700),
    )
    groups = rng.choice(list("abcd"), 700, p=[0.6, 0.3, 0.09, 0.01])
    fit = jaxest.rolling(X, y, window=window, min_nobs=3, weights=w, groups=groups)
    for t in range(700):
        rows = np.flatnonzero(groups[: t + 1] == groups[t])[-window:]
        root = np.sqrt(w[rows])
        expected = np.linalg.lstsq(root[:, None] * X[rows], root * y[rows])[0]
        assert_close(fit.coef[t], expected if len(rows) >= 3 else np.nan)
        assert fit.nobs[t] == len(rows)


@pytest.mark.usefixtures("x64")
def test_gradient(rng):
    X, y, lags = line(normal(rng, 12)), normal(rng, 12), np.subtract.outer(range(12), range(12))

    def gradient(estimate):
        def loss(X, y):
            fit = estimate(X, y)
            return (fit.coef + fit.stderr + fit.r2[:, None])[4:].sum()

        return jnp.column_stack(jax.jit(jax.grad(loss, (0, 1)))(X, y))

    expected = gradient(lambda X, y: jaxest.lse(X, y, where=(lags >= 0) & (lags < 5)))
    assert_close(gradient(lambda X, y: jaxest.rolling(X, y, window=5)), expected)
