"""AR noise whose coefficients are estimated."""

import json
from pathlib import Path

import dask.array
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.signal
import scipy.stats
import xarray as xr

import jaxest
import jaxest.xarray
from jaxest import AR, Status
from jaxest.model.autocorrelation import search
from tests.references import (
    assert_close,
    assert_each_close,
    dense_gls,
    failures_expected,
    line,
    normal,
)

TRENDS = json.loads(Path(__file__).with_name("learned_noise.json").read_text())["trends"]
MEMBERS = "coef", "stderr", "cov", "rss", "scale", "r2", "nobs", "rank", "status"


def coloured(innovations, *coefs):
    return scipy.signal.lfilter([1], [1, *-np.array(coefs)], innovations)


def fit_ar(X, y, order=1, **keywords):
    return jaxest.wls(X, y, noise=AR.estimate(order), **keywords)


@pytest.mark.parametrize("case", TRENDS, ids=lambda case: str(case["true"]))
def test_against_nlme(case):
    t = np.arange(1, 91)
    e, x = (scipy.stats.norm.ppf(((t + k) ** 2 * 7919 % 10007 + 0.5) / 10007) for k in (300, 900))
    w = 1.0 + t % 3 if case["weighted"] else None
    y = 0.02 * t + coloured(e, *case["true"]) / np.sqrt(1 if w is None else w)
    where = t**2 % 7 != 2 if case["gaps"] else None
    fit = fit_ar(np.column_stack([t**0, t, x]), y, len(case["true"]), weights=w, where=where)
    assert_close(fit.noise.coefs, case["noise"], 2e-5)
    assert_close(fit.coef, case["coef"], 2e-5)
    assert_each_close(fit.stderr, case["stderr"], 1e-4)
    assert_each_close(fit.contrast(np.eye(3)).pvalue, case["pvalue"], 1e-3)


@pytest.mark.parametrize("gaps", [0, 0.3])
def test_a_trend_test_holds_its_level(rng, gaps):
    y = coloured(normal(rng, 4000, 150), 0.6)[:, 30:]
    where = rng.random(y.shape) >= gaps if gaps else None
    X = line(np.arange(120.0))
    assert 0.03 < (fit_ar(X, y, where=where).contrast([0, 1]).pvalue < 0.05).mean() < 0.08
    assert (jaxest.lse(X, y, where=where).contrast([0, 1]).pvalue < 0.05).mean() > 0.15


def test_complex_noise_against_the_dense_likelihood(rng):
    X, y = normal(rng, 60, 2, dtype=complex), coloured(normal(rng, 60, dtype=complex), 0.3 + 0.6j)

    def deviance(parts):
        a = complex(*parts)
        inverse = np.linalg.inv(scipy.linalg.toeplitz(a ** np.arange(60)))
        information = X.conj().T @ inverse @ X
        r = y - X @ np.linalg.solve(information, X.conj().T @ inverse @ y)
        logdets = np.linalg.slogdet(information)[1] - np.linalg.slogdet(inverse)[1]
        return 58 * np.log((r.conj() @ inverse @ r).real) + logdets

    best = scipy.optimize.minimize(deviance, [0.3, 0.6], method="Nelder-Mead", tol=1e-9).x
    assert_close(fit_ar(X, y).noise.coefs, [complex(*best)], 1e-6)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("deficient", [False, True])
def test_one_design_is_like_a_design_each(rng, dtype, deficient):
    """And both are like a fit with the coefficients stated."""
    X = np.column_stack([line(np.arange(50.0)), normal(rng, 50, 3)]).astype(dtype)
    X[:, 4] = 2 * X[:, 3] if deficient else X[:, 4]
    y = np.array([3 + coloured(normal(rng, 50), a) for a in np.linspace(-0.95, 1, 200)], dtype)
    y[0], y[1, 7], y[2] = 5, np.nan, 0
    tolerance = 1e-7 if dtype == "f8" else 3e-3
    with failures_expected():
        shared, each = fit_ar(X, y), fit_ar(np.tile(X, (200, 1, 1)), y)
        stated = jaxest.wls(X, y[3:], noise=AR(shared.noise.coefs[3:]))
    assert shared.status.tolist() == each.status.tolist() == [deficient, 3, *[deficient] * 198]
    assert_close(shared.noise.coefs, each.noise.coefs, 100 * tolerance, nan=True)
    assert not shared.noise.coefs[[0, 2]].any() and shared.contrast([0, 1, 0, 0, 0]).pvalue[0] == 1
    assert abs(shared.noise.coefs[3:]).max() == pytest.approx(0.999)
    for name in *MEMBERS, "cond":
        for ours, theirs in zip(getattr(shared, name)[3:], getattr(stated, name), strict=True):
            assert np.array_equal(np.isinf(ours), np.isinf(theirs)), name
            assert_close(*(np.where(np.isinf(a), 0, a) for a in (ours, theirs)), tolerance)
    assert_close(
        shared.f_test(np.eye(5)[1:3]).statistic[3:],
        stated.f_test(np.eye(5)[1:3]).statistic,
        tolerance,
    )


def test_each_problem_fails_alone(rng, monkeypatch):
    X, y = line(np.arange(30.0)), coloured(normal(rng, 5, 30), 0.5)
    where = np.arange(30) < np.array([[30], [0], [4], [30], [12]])
    y[3, 0] = np.inf
    with failures_expected():
        fit = fit_ar(X, y, 2, where=where)
        assert fit.status.tolist() == [0, 2, 2, 3, 0] and np.isnan(fit.noise.coefs[1:4]).all()
        assert_close(fit.coef[4], fit_ar(X[:12], y[4, :12], 2).coef, 1e-7)
        monkeypatch.setattr(search, "MOST_STEPS", 1)
        for stopped in fit_ar(X, y[0]), fit_ar(X, y[0], 2):
            assert stopped.status == Status.NOT_CONVERGED and np.isnan(stopped.stderr).all()


def test_cubes_groups_and_robust_errors(rng):
    X, y = line(np.arange(40.0)), coloured(normal(rng, 6, 40), 0.5)
    fit = fit_ar(X, y)
    cube = xr.DataArray(dask.array.from_array(y.T, (-1, 4)), dims=("time", "site"))
    result = jaxest.xarray.wls(X, cube, dim="time", noise=AR.estimate()).compute()
    assert_close(result.noise_coefs, fit.noise.coefs)
    assert_close(result.stderr, fit.stderr)

    groups, times = np.tile(np.arange(6), 40), np.arange(40).repeat(6)
    kept = times < 10 + 6 * groups
    table = fit_ar(X[times[kept]], y.T.ravel()[kept], groups=groups[kept])
    assert_close(table.stderr, fit_ar(X, y, where=kept.reshape(40, 6).T).stderr, 1e-6)

    expected = jaxest.wls(X, y, noise=AR(fit.noise.coefs), robust="HC3").stderr
    assert_close(fit_ar(X, y, robust="HC3").stderr, expected, 1e-6)


@pytest.mark.parametrize(
    ("order", "gaps"), [(1, False), pytest.param(2, True, marks=pytest.mark.exhaustive)]
)
def test_derivative_through_the_optimum(rng, order, gaps):
    X, y = line(np.linspace(0, 1, 40)), coloured(normal(rng, 9, 40), 0.5)
    dX, dy, where = (
        normal(rng, 40, 2) / 9,
        normal(rng, 9, 40),
        rng.random((9, 40)) > 0.1 if gaps else None,
    )
    y[0], y[1] = np.nan, 0
    dy[1] = 0

    def total(t):
        fit = fit_ar(X + t * dX, y + t * dy, order, where=where)
        xp = jnp if isinstance(t, jax.Array) else np
        return xp.stack([a[2:].sum() for a in (fit.coef, fit.stderr, fit.noise.coefs)])

    with failures_expected():
        expected = total(0.0), (total(1e-3) - total(-1e-3)) / 2e-3
    assert_each_close(
        jax.jit(lambda t: (total(t), jax.jacrev(total)(t)))(0.0), expected, 1e-3, 2e-5
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X, y: AR.estimate(0), "from 1 to 20"),
        (lambda X, y: fit_ar(X, y, scale=1), "stated scale"),
        (lambda X, y: fit_ar(X, y, loss="huber"), "huber.*AR.estimate"),
        (lambda X, y: jaxest.lmmse(X, y, noise=AR.estimate(), prior=1), "Only wls"),
        (lambda X, y: jaxest.tune_prior(X, y, noise=AR.estimate()), "Only wls"),
        (lambda X, y: jaxest.rolling(X, y, window=5, noise=AR.estimate()), "Only wls"),
        (lambda X, y: jaxest.summarize(X, y, noise=AR.estimate()), "Only wls"),
        (lambda X, y: jaxest.lse(X, y).noise, "AR.estimate"),
        (
            lambda X, y: jax.jit(lambda g: fit_ar(X, y, groups=g, num_groups=2))(np.arange(9) % 2),
            "traced",
        ),
    ],
)
def test_refusals(rng, call, message):
    with pytest.raises((ValueError, TypeError, AttributeError), match=message):
        call(normal(rng, 9, 2), normal(rng, 9))


def test_derivative_in_a_shared_trend_under_stated_filters(x64, rng):
    X, dX, y = line(np.linspace(0, 1, 40)), normal(rng, 40, 2), normal(rng, 9, 40)
    coefs = np.linspace(-0.8, 0.8, 9)[:, None]

    def dense(t):
        noises = (scipy.linalg.toeplitz(a ** np.arange(40)) for a in coefs)
        return sum(dense_gls(X + t * dX, *own)["coef"].sum() for own in zip(y, noises, strict=True))

    slope = jax.jit(jax.grad(lambda t: jaxest.wls(X + t * dX, y, noise=AR(coefs)).coef.sum()))(0.0)
    assert_close(slope, (dense(1e-6) - dense(-1e-6)) / 2e-6, 1e-6)


@pytest.mark.parametrize(("spacing", "true"), [(8, 0.95), (16, 0.98), (3, -0.8), (2, 0.6)])
def test_rows_that_are_far_apart(rng, spacing, true):
    """They are a process of their own, whose coefficient is a power of the true one."""
    X, y = line(np.arange(60.0 * spacing)), coloured(normal(rng, 40, 60 * spacing), true)
    fit = fit_ar(X, y, where=np.arange(len(X)) % spacing == 0)
    compact = fit_ar(X[::spacing], y[:, ::spacing])
    inside = (compact.noise.coefs[:, 0] * true > 0.05) & (compact.noise.coefs[:, 0] < 0.97)
    assert inside.mean() > 0.8 and (fit.noise.coefs[inside] * true > 0).all()
    assert_close(fit.noise.coefs[inside] ** spacing, compact.noise.coefs[inside], 1e-5)
    assert_close(fit.stderr[inside], compact.stderr[inside], 1e-5)


def test_high_orders_on_short_and_smooth_series(rng):
    assert fit_ar(line(np.arange(20.0)), normal(rng, 10, 20).cumsum(1), 8).ok.all()
    smooth = np.sin(np.arange(60) / 3) + 1e-3 * normal(rng, 10, 60)
    assert fit_ar(line(np.arange(60.0)), smooth, 6).ok.all()


def test_perfect_fits_on_one_design(rng):
    """Whether rounding passes for noise depends on the design, so this tries many."""
    for _ in range(30):
        X = np.column_stack([line(np.arange(500.0)), normal(rng, 500, 3)])
        fit = fit_ar(X, np.stack([X @ [5, 0, 0, 0, 0], X @ normal(rng, 5), normal(rng, 500)]))
        assert fit.ok.all() and not fit.noise.coefs[:2].any()
