import dask.array
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import statsmodels.api as sm
import xarray as xr

import jaxest
import jaxest.xarray
from jaxest.model import huber
from tests.references import assert_close, assert_each_close, failures_expected, line, normal


def with_outliers(rng, *shape):
    X = normal(rng, *shape, 3)
    X[..., 0] = 1
    return X, X.sum(-1) + normal(rng, *shape) - 20 * (rng.random(shape) < 0.1)


def rlm(X, y):
    return sm.RLM(y, X).fit(conv="coefs", tol=1e-13, maxiter=2000)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("kind", ["plain", "one design", "weights and gaps"])
def test_against_statsmodels(rng, dtype, kind):
    X, y = (a.astype(dtype) for a in with_outliers(rng, 100, 41))
    w = rng.uniform(0.5, 2, y.shape) * (rng.random(y.shape) > 0.2) if "gaps" in kind else y**0
    if "gaps" in kind:
        fit = jaxest.wls(X, np.where(w > 0, y, np.nan), weights=w.astype(dtype), loss="huber")
    else:
        X = X[:1] if kind == "one design" else X
        fit = jaxest.lse(X, y, loss="huber")
    tolerance = 1e-6 if dtype == "f8" else 2e-4
    for i in range(0, 100, 9):
        root, kept = np.sqrt(w[i], dtype=float), w[i] > 0
        true = rlm((root[:, None] * X[i % len(X)])[kept], (root * y[i])[kept])
        assert_close(fit.coef[i], true.params, tolerance)
        assert_close(fit.cov[i], true.cov_params(), tolerance)
        assert_each_close(
            [fit.scale[i], fit.rss[i]], [true.scale**2, true.resid @ true.resid], tolerance
        )
    assert np.array_equal(fit.contrast([0, 1, 0]).dof, fit.dof)


def test_a_stated_scale_is_kept(rng):
    X, y = with_outliers(rng, 50)
    best = scipy.optimize.least_squares(
        lambda b: y - X @ b,
        np.ones(3),
        loss="huber",
        f_scale=2 * 1.345,
        ftol=1e-15,
        xtol=1e-15,
        gtol=1e-15,
    )
    for fit in jaxest.lse(X, y, loss="huber", scale=4), jaxest.wls(X, y, loss="huber", noise=4):
        assert_close(fit.coef, best.x, 1e-6)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_an_outlier_of_any_size_pulls_alike(rng, dtype):
    X, y = line(np.arange(2000, 2040)).astype(dtype), np.tile(normal(rng, 40), (3, 1)).astype(dtype)
    y[:, 5] = 100, 1e9, 1e18
    fit = jaxest.lse(X, y, loss="huber")
    for values in fit.coef, fit.stderr, fit.contrast([0, 1]).pvalue:
        assert_close(values, values[[0, 0, 0]], 1e-6 if dtype == "f8" else 1e-2)


def test_degenerate_problems(rng, monkeypatch):
    X, y = line(np.arange(21.0)), normal(rng, 6, 21)
    y[0], y[1], y[2], y[3, 0] = 0, 3, 1 + 2 * X[:, 1], np.nan
    y[2, [4, 9]] = 90
    where = np.arange(21) < np.array([[21]] * 4 + [[2], [0]])
    with failures_expected():
        fit = jaxest.lse(X, y, where=where, loss="huber")
        assert fit.status.tolist() == [0, 0, 0, 3, 0, 2] and np.isnan(fit.stderr[2:]).all()
        assert_close(fit.coef[:3], [[0, 0], [3, 0], [1, 2]], 1e-12)
        assert fit.contrast([0, 1]).pvalue[:2].round(9).tolist() == [1, 1]

        twice = jaxest.lse(X[:, [0, 1, 1]], y[4], loss="huber")
        assert twice.status == 1 and np.isinf(twice.stderr[1:]).all()
        assert_close(twice.stderr[0], rlm(X, y[4]).bse[0], 1e-6)
        monkeypatch.setattr(huber, "MOST_STEPS", 2)
        stopped = jaxest.lse(X, y[2], loss="huber")
    assert stopped.status == jaxest.Status.NOT_CONVERGED and np.isnan(stopped.coef).all()


def test_groups_and_cubes(rng):
    X, y = with_outliers(rng, 400)
    groups, scales = rng.permutation(np.arange(4).repeat([9, 20, 31, 340])), np.arange(1.0, 5)
    fit = jaxest.lse(X, np.stack([y, -y]), groups=groups, loss="huber")
    stated = jaxest.lse(X, y, groups=groups, loss="huber", scale=scales)
    for g in range(4):
        own = X[groups == g], y[groups == g]
        assert_close(fit.coef[:, g], [[1], [-1]] * rlm(*own).params, 1e-6)
        assert_close(fit.stderr[1, g], rlm(*own).bse, 1e-6)
        assert_close(stated.coef[g], jaxest.lse(*own, loss="huber", scale=scales[g]).coef, 1e-7)
    cube = xr.DataArray(dask.array.from_array(y.reshape(40, 10), (-1, 4)), dims=("time", "site"))
    result = jaxest.xarray.lse(X[:40], cube, dim="time", loss="huber", nan_policy="omit")
    assert_close(
        result.pvalue,
        jaxest.lse(X[:40], y.reshape(40, 10), axis=0, loss="huber").contrast(np.eye(3)).pvalue,
        1e-6,
    )


@pytest.mark.parametrize("stated", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_derivatives(x64, rng, stated):
    (X, y), w = with_outliers(rng, 4, 30), rng.uniform(1, 2, (4, 30)) * (np.arange(30) > 0)
    dX, dy, dw = normal(rng, 4, 30, 3), normal(rng, 4, 30), w * normal(rng, 4, 30)
    y[0, 3] = np.nan

    def total(t):
        scale = 2 + t if stated else None
        fit = jaxest.wls(X + t * dX, y + t * dy, weights=w + t * dw, scale=scale, loss="huber")
        xp = jnp if isinstance(t, jax.Array) else np
        return xp.stack([a[1:].sum() for a in (fit.coef, fit.stderr, fit.scale)])

    with failures_expected():
        expected = total(0.0), (total(1e-4) - total(-1e-4)) / 2e-4
    assert_each_close(jax.jit(lambda t: (total(t), jax.jacrev(total)(t)))(0.0), expected, 1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loss": "l1"}, "'squared', 'huber'"),
        ({"robust": "HC1"}, "robust="),
        ({"noise": jaxest.AR([0.5])}, "correlated noise"),
        ({"y": np.ones(4, complex)}, "complex"),
    ],
)
def test_refusals(arguments, message):
    given = {"X": np.ones((4, 1)), "y": np.ones(4), "weights": np.ones(4), "loss": "huber"}
    with pytest.raises(ValueError, match=message):
        jaxest.wls(**given | arguments)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("groups", "size", "mean"), [(3, 2, 1), (2, 4, 1), (3, 3, 1), (3, 3, 20), (2, 50, 0.4)]
)
def test_counts_with_ties(rng, dtype, groups, size, mean):
    """Where the level falls to 0, the search still ends, and gives no error."""
    X, y = np.eye(groups, dtype=dtype).repeat(size, 0), rng.poisson(mean, (500, groups * size))
    fit = jaxest.lse(X, y.astype(dtype), loss="huber")
    pvalues = fit.contrast([1, -1, 0][:groups]).pvalue
    assert (pvalues[fit.rss > 1e-6] < 1e-6).mean() < 0.005


def test_a_level_that_crawls_to_0_reaches_its_limit():
    fit = jaxest.lse(np.eye(3).repeat(3, 0), [19.0, 26, 19, 14, 22, 22, 20, 17, 28], loss="huber")
    assert_close(fit.coef, [19, 22, 20], 1e-9)
    assert fit.ok and np.isnan(fit.stderr).all()


def test_lines_through_three_points(rng):
    X, y = line(rng.uniform(0, 10, (2000, 3))), normal(rng, 2000, 3)
    with failures_expected():
        fit = jaxest.lse(X, y, loss="huber")
    assert fit.ok.mean() > 0.995 and not (fit.stderr < 1e-3 * jaxest.lse(X, y).stderr).any()
