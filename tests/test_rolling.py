import jax
import jax.numpy as jnp
import numpy as np
import pytest
from statsmodels.regression.rolling import RollingOLS

import jaxest
from jaxest import Status
from tests.references import (
    assert_close,
    assert_derivatives,
    like_plain_wls,
    line,
    normal,
    plain_wls,
)


def test_against_statsmodels(rng):
    X, y = line(normal(rng, 250)), normal(rng, 250)
    y[rng.random(250) < 0.2] = np.nan
    fit = jaxest.rolling(X, y, window=10, min_nobs=7, nan_policy="omit")
    peer = RollingOLS(y, X, 10, min_nobs=7, expanding=True).fit()
    assert_close(fit.coef, peer.params, nan=True)
    assert_close(fit.stderr, peer.bse, nan=True)


def test_a_row_that_has_left_leaves_no_trace():
    x = np.arange(100.0)
    y = np.stack([3 + 2 * x] * 2)
    x[0], y[1, 30] = 1e8, np.nan
    with pytest.warns(jaxest.EstimationWarning, match="20 of 200 problems.* NONFINITE"):
        fit = jaxest.rolling(line(x), y, window=20)
    assert (fit.status[:, :19] == Status.NO_DATA).all() and np.isnan(fit.coef[:, :19]).all()
    assert_close(fit.coef[0, 20:], [[3, 2]] * 80, 1e-11)
    assert_close(fit.coef[1, 50:], fit.coef[0, 50:])


@pytest.mark.parametrize(("window", "dtype"), [(5, "c16"), (50, "f8"), (250, "f8")])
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
        assert_close(fit.coef[t], expected if len(rows) >= 3 else np.nan, nan=len(rows) < 3)
        assert fit.nobs[t] == len(rows)


@pytest.mark.parametrize("window", [300, 600, 1100, 1500, 20_000])
def test_blocks_of_blocks_within_groups(rng, window):
    groups = np.repeat([0, 1, 2, 3], [25_013, 3, 700, 5000])
    X, y = line(normal(rng, len(groups))), normal(rng, len(groups))
    fit = jaxest.rolling(X, y, window=window, min_nobs=3, groups=groups)
    for t in [*range(25_005, 25_060), *range(25_700, 25_750), *rng.integers(len(y), size=50)]:
        rows = np.flatnonzero(groups[: t + 1] == groups[t])[-window:]
        if len(rows) >= 3:
            assert_close(fit.coef[t], np.linalg.lstsq(X[rows], y[rows])[0])


@pytest.mark.parametrize("xp", [np, jnp])
def test_a_window_of_any_length(rng, xp):
    """A common triangle comes in as the window grows, and then blocks."""
    X, y = line(normal(rng, 700, dtype="f4")), normal(rng, 2, 700, dtype="f4")
    for window in [*range(3, 60), *range(165, 200), 699, 700, 900] if xp is np else [200]:
        fit = jaxest.rolling(xp.asarray(X), y, window=window, min_nobs=3)
        ours = np.asarray(like_plain_wls(fit))[1]
        for t in [2, 699, *rng.integers(2, 700, 8)]:
            rows = slice(max(0, t + 1 - window), t + 1)
            expected = plain_wls(X[rows].astype(float), y[1, rows], np.ones(len(X[rows])))
            assert_close(ours[t], expected, 1e-4)


def test_a_traced_label_without_a_group(rng):
    X, y, groups = jnp.ones((6, 1)), jnp.arange(6.0), jnp.array([0, 2, 0, 3, 1, 1])

    @jax.jit
    def fit(groups, where):
        return jaxest.rolling(X, y, window=2, groups=groups, num_groups=2, where=where)

    assert (fit(groups, groups < 3).status == Status.INVALID_LABEL).all()
    assert_close(
        fit(groups, groups < 2).coef[:, 0], [np.nan, np.nan, 1, np.nan, np.nan, 4.5], 1e-6, nan=True
    )


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("window", "dtype", "second"), [(40, "f8", True), (200, "c16", False)])
def test_derivatives(rng, window, dtype, second):
    def ours(X, y, w):
        return like_plain_wls(jaxest.rolling(X, y, weights=w, window=window))[window:, kept]

    def reference(*arrays):
        stops = range(window + 1, n + 1)
        return np.array([plain_wls(*(a[t - window : t] for a in arrays)) for t in stops])[:, kept]

    n = window + 20
    kept = slice(-1 if second else None)  # r² has no second derivative in the intercept's column
    arrays = line(normal(rng, n, dtype=dtype)), normal(rng, n, dtype=dtype), rng.uniform(1, 2, n)
    assert_derivatives(ours, reference, arrays, rng, second)
