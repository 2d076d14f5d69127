"""Errors that allow for correlated rows, and rows that fix their own fit."""

import dask.array
import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import xarray as xr

import jaxest
import jaxest.xarray
from jaxest import HAC, Cluster
from tests.references import assert_close, assert_each_close, failures_expected, normal


def statsmodels(X, y, w, kind):
    if isinstance(kind, HAC):
        return sm.WLS(y, X, w).fit(cov_type="HAC", cov_kwds={"maxlags": kind.lags}, use_t=True)
    labels = np.unique(kind.labels, return_inverse=True)[1]
    return sm.WLS(y, X, w).fit(cov_type="cluster", cov_kwds={"groups": labels}, use_t=True)


@pytest.mark.parametrize("kind", [5, 300, HAC(0), HAC(1), HAC(4), HAC(7), HAC(10)], ids=str)
@pytest.mark.parametrize("shared", [False, True])
def test_against_statsmodels(rng, kind, shared):
    X, y, w = normal(rng, 1 if shared else 3, 150, 3), normal(rng, 3, 150), rng.uniform(1, 3, 150)
    kind = kind if isinstance(kind, HAC) else Cluster(rng.integers(kind, size=150) * 7)
    for weights, fit in (
        (1, jaxest.lse(X, y, robust=kind)),
        (w, jaxest.wls(X, y, weights=w, robust=kind)),
    ):
        true = statsmodels(X[-1], y[-1], weights, kind)
        assert_close(fit.cov[-1], true.cov_params())
        assert_close(fit.contrast(np.eye(3)).pvalue[-1], true.pvalues)
        assert_close(fit.conf_int()[-1], true.conf_int())
        assert_close(fit.f_test(np.eye(3)[1:]).pvalue[-1], true.f_test(np.eye(3)[1:]).pvalue)


def test_a_panel_of_countries(reference_data):
    table = pd.read_csv(reference_data / "real/gapminder_unfiltered.csv")
    X = pd.DataFrame({"one": 1.0, "income": np.log(table["gdpPercap"]), "year": table["year"]})
    kind = Cluster(table["country"])
    fit = jaxest.lse(X, table["lifeExp"], robust=kind)
    assert_each_close(fit.stderr, statsmodels(X, table["lifeExp"], 1, kind).bse, 1e-8)
    with pytest.raises(ValueError, match="labels"):
        jaxest.lse(X, table["lifeExp"], robust=Cluster(table["country"][::-1]))


def test_gaps_and_faults(rng):
    X, y, labels = normal(rng, 40, 2), normal(rng, 4, 40), np.arange(40) // 5
    where = np.arange(40) < np.array([[40], [23], [5], [40]])
    y[1, 30], y[3, 0] = np.inf, np.nan
    with failures_expected():
        fit, serial = (jaxest.lse(X, y, where=where, robust=k) for k in (Cluster(labels), HAC(3)))
    assert fit.contrast([1, 0]).dof[:3].tolist() == [7, 4, 0] and np.isnan(fit.stderr[2:]).all()
    assert_close(fit.cov[1], statsmodels(X[:23], y[1, :23], 1, Cluster(labels[:23])).cov_params())
    assert_close(serial.cov[1], statsmodels(X[:23], y[1, :23], 1, HAC(3)).cov_params())
    masked = Cluster(np.ma.masked_array(labels, ~where[1]))
    assert_close(jaxest.lse(X, y[1], robust=masked).cov, fit.cov[1])


def test_complex_rows_and_lags_across_gaps(rng):
    X, y, kept = (
        normal(rng, 30, 2, dtype=complex),
        normal(rng, 30, dtype=complex),
        rng.random(30) > 0.3,
    )
    inverse, times = np.linalg.pinv(X[kept]), np.flatnonzero(kept)
    pulls = inverse * (y[kept] - X[kept] @ inverse @ y[kept])
    expected = pulls @ (1 - abs(times[:, None] - times) / 4).clip(0) @ pulls.conj().T
    assert_close(jaxest.lse(X, y, where=kept, robust=HAC(3)).cov, expected)


@pytest.mark.parametrize("clusters", [None, 6, 200])
def test_in_each_group(rng, clusters):
    groups = rng.permutation(np.arange(4).repeat([9, 14, 200, 230]))
    X, y, labels = normal(rng, 453, 2), normal(rng, 2, 453), rng.integers(clusters or 1, size=453)
    fit = jaxest.lse(X, y, groups=groups, robust=Cluster(labels) if clusters else HAC(10))
    for g, own in enumerate(groups == np.arange(4)[:, None]):
        true = statsmodels(X[own], y[1, own], 1, Cluster(labels[own]) if clusters else HAC(10))
        assert_close(fit.contrast(np.eye(2)).pvalue[1, g], true.pvalues)


def test_cubes_and_traces(rng):
    X, y, labels = normal(rng, 80, 2), normal(rng, 6, 80), np.arange(80) % 70
    expected = jaxest.lse(X, y, robust=Cluster(labels)).stderr
    cube = xr.DataArray(dask.array.from_array(y.T, (-1, 4)), dims=("time", "site"))
    kind = Cluster(xr.DataArray(labels, dims="time"))
    assert_close(jaxest.xarray.lse(X, cube, dim="time", robust=kind).stderr, expected)

    def total(t, kind):
        fits = [jaxest.lse(X * (1 + t * X), y, robust=own) for own in (kind, HAC(2))]
        return sum(fit.stderr.sum() for fit in fits), fits[0].status

    traced, kind = jax.jit(jax.value_and_grad(total, has_aux=True)), Cluster(labels, 70)
    (value, _), slope = traced(0.0, kind)
    assert_close(value, total(0.0, kind)[0], 1e-5)
    assert_close(slope, (total(1e-6, kind)[0] - total(-1e-6, kind)[0]) / 2e-6, 1e-4)
    assert (traced(0.0, Cluster(labels + 1, 70))[0][1] == jaxest.Status.INVALID_LABEL).all()
    with pytest.raises(ValueError, match=r"Cluster\(labels, count\)"):
        traced(0.0, Cluster(labels))


@pytest.mark.parametrize("kind", ["HC2", "HC3"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("groups", [None, np.zeros(30, int)])
def test_a_dummy_for_one_row_leaves_the_other_errors(rng, kind, dtype, groups):
    X = np.column_stack([np.ones(30), 50 + normal(rng, 30), np.arange(30) == 0]).astype(dtype)
    y = normal(rng, 30, dtype=dtype)
    errors = jaxest.lse(X, y, robust=kind, groups=groups).stderr.ravel()
    true = sm.OLS(y[1:].astype(float), X[1:, :2].astype(float)).fit(cov_type=kind)
    assert_each_close(errors[:2], true.bse, 1e-4 if dtype == "f4" else 1e-10)
    assert np.isinf(errors[2])


def test_refusals():
    with pytest.raises(ValueError, match="at least 0"):
        HAC(-1)
    for robust, message in (
        (HAC(4), "more rows than lags"),
        ("HAC", r"HAC\(lags\)"),
        (Cluster([1]), "4 rows"),
    ):
        with pytest.raises(ValueError, match=message):
            jaxest.lse(np.ones((4, 1)), np.ones(4), robust=robust)


def test_no_rows_and_no_problems():
    for robust in Cluster(np.zeros(0, int)), HAC(2):
        with failures_expected():
            assert (
                jaxest.lse(np.ones((0, 2)), np.ones(0), robust=robust).status
                == jaxest.Status.NO_DATA
            )
    assert jaxest.lse(np.ones((4, 1)), np.ones((0, 4))).moderate().stderr.shape == (0, 1)


def test_padding_beside_a_group_of_many_clusters(rng):
    groups = np.arange(3).repeat([100_000, 70, 100])
    X, y, labels = (
        normal(rng, len(groups), 2),
        normal(rng, len(groups)),
        -np.arange(len(groups)) // 2,
    )
    fit, own = jaxest.lse(X, y, groups=groups, robust=Cluster(labels)), groups == 1
    assert_close(fit.stderr[1], statsmodels(X[own], y[own], 1, Cluster(labels[own])).bse)
