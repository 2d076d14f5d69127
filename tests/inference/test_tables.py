"""Results as tables, against statsmodels, and the shapes of panel data."""

import pickle

import dask.array
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.stats
import statsmodels.api as sm
import xarray as xr
from statsmodels.stats.multitest import multipletests

import jaxest
from jaxest import Status
from tests.references import assert_close, failures_expected, line, normal

COLUMNS = ["estimate", "stderr", "t", "pvalue", "lower", "upper", "status", "qvalue"]


@pytest.fixture
def genes(rng):
    X = pd.DataFrame({"one": 1.0, "dose": normal(rng, 8)})
    y = pd.DataFrame(normal(rng, 20, 8), pd.Index([f"g{i}" for i in range(20)], name="gene"))
    y.loc["g3", 0] = np.nan
    with failures_expected():
        return X, y, jaxest.lse(X, y)


def test_a_table_of_genes(genes):
    X, y, fit = genes
    table, theirs = fit.to_frame(0.9), sm.OLS(y.loc["g7"], X).fit()
    assert list(table) == COLUMNS and table.index.names == ["gene", "term"]
    expected = [theirs.params, theirs.bse, theirs.tvalues, theirs.pvalues, theirs.conf_int(0.1)]
    assert_close(table.loc["g7"].iloc[:, :6], np.column_stack(expected))
    dose = table.xs("dose", level="term")
    assert_close(
        dose["qvalue"].drop("g3"), multipletests(dose["pvalue"].dropna(), method="fdr_bh")[1]
    )
    assert dose.loc["g3", "status"] == Status.NONFINITE and np.isnan(dose.loc["g3", "qvalue"])

    pd.testing.assert_frame_equal(
        pickle.loads(pickle.dumps(fit.contrast("dose"))).to_frame(0.9), dose
    )
    assert fit.contrast(["dose", "one"]).to_frame().index[1] == ("g0", "one")
    joint = fit.f_test("dose").to_frame()
    assert_close(joint[["pvalue", "qvalue"]], dose[["pvalue", "qvalue"]], nan=True)
    assert joint.index.equals(y.index) and (joint["df_num"].drop("g3") == 1).all()


def test_the_index_follows_the_batch(rng):
    X, y = line(normal(rng, 6)), normal(rng, 6, 2, 3)
    assert jaxest.lse(X, y[:, 0, 0]).to_frame().index.equals(pd.Index([0, 1], name="term"))
    assert len(jaxest.lse(X, y[:, 0, 0]).contrast([0, 1]).to_frame()) == 1
    assert jaxest.lse(X, y, axis=0).to_frame().index.names == ["problem_0", "problem_1", "term"]
    cube = xr.DataArray(dask.array.from_array(y), {"lon": [7, 8, 9]}, ("time", "lat", "lon"))
    table = jaxest.lse(X, cube, axis=0).to_frame()
    assert table.index.names == ["lat", "lon", "term"]
    assert_close(table.loc[(1, 8), "estimate"], np.linalg.lstsq(X, y[:, 1, 1])[0])
    days = pd.date_range("2020", periods=6, name="day")
    windows = jaxest.rolling(pd.DataFrame(X, days, ["one", "x"]), y[:, 0, 0], window=4).to_frame()
    assert_close(windows.loc[days[-1], "estimate"], np.linalg.lstsq(X[2:], y[2:, 0, 0])[0])
    assert jaxest.lse(X, y[:, 0, :0], axis=0).to_frame().shape == (0, 8)


@pytest.mark.parametrize("dtype", ["f8", "c8"])
def test_a_table_has_the_intervals_of_conf_int(rng, dtype):
    X, y = line(np.arange(2000, 2009.0)).astype(dtype), normal(rng, 2, 9, dtype=dtype)
    y[0] = 0.1  # whose slope is only rounding
    fit = jaxest.lse(X, y)
    table = fit.to_frame()[["lower", "upper"]].to_numpy()
    assert_close(table[2:], fit.conf_int()[1], 1e-6)
    assert table[1, 0].real <= 0 <= table[1, 1].real
    with pytest.raises(TypeError, match="to_frame needs values"):
        jax.eval_shape(lambda y: jaxest.lse(X, y).to_frame(), y)


def test_a_fit_with_terms_prints_as_a_table(genes):
    lines = repr(jaxest.lse({"one": 1, "x": [0, 1, 2, 3]}, [1, 3, 2, 5])).splitlines()
    assert lines[1].split() == COLUMNS[:4] and lines[3].split() == [
        "x",
        "1.1",
        "0.5196",
        "2.117",
        "0.1685",
    ]
    lines = repr(genes[2]).splitlines()
    assert lines[1].split() == ["one", "dose"] and lines[5].split() == ["g3", "nan", "nan"]
    assert "OK=19" in lines[0] and lines[-1] == "…"


@pytest.fixture
def panel(rng):
    table = pd.DataFrame(
        {"country": rng.choice(list("cab"), 90), "era": rng.choice([1990, 2020], 90)}
    )
    return table.assign(one=1.0, x=normal(rng, 90), gdp=normal(rng, 90), life=normal(rng, 90))


def test_groups_of_several_columns(panel):
    X, keys = panel[["one", "x"]], panel[["country", "era"]]
    expected = panel.groupby(list(keys)).apply(lambda g: sm.OLS(g["gdp"], g[list(X)]).fit().params)
    others = [keys["country"], keys["era"]], pl.from_pandas(keys), pd.MultiIndex.from_frame(keys)
    for groups in keys, *others:
        fit = jaxest.lse(X, panel["gdp"], groups=groups)
        pd.testing.assert_frame_equal(
            fit.to_frame()["estimate"].unstack(), expected, check_names=False
        )
        assert fit.to_frame().index.names == ["country", "era", "term"]
    assert_close(fit.predict(X[:1], groups=[("b", 2020)]), [expected.loc["b", 2020] @ X.loc[0]])
    scales = panel.groupby(list(keys))["gdp"].var()
    assert_close(jaxest.lse(X, panel["gdp"], groups=keys, scale=scales[::-1]).scale, scales)


@pytest.mark.parametrize(
    "convert", [lambda a: a, lambda a: jnp.asarray(a.to_numpy())], ids=["NumPy", "JAX"]
)
def test_several_responses_with_groups(panel, convert):
    X, Y, keywords = (
        panel[["one", "x"]],
        panel[["gdp", "life"]],
        {"groups": panel["country"], "axis": 0},
    )
    fit, own = jaxest.lse(X, convert(Y), robust="HC1", **keywords), panel["country"] == "b"
    theirs = sm.OLS(Y["life"][own], X[own]).fit(cov_type="HC1")
    assert_close(fit.coef[1, 1], theirs.params, 1e-5)
    assert_close(fit.stderr[1, 1], theirs.bse, 1e-5)
    assert_close(
        np.asarray(fit.predict(X, groups=panel["country"]))[own, 1], theirs.fittedvalues, 1e-5
    )
    if isinstance(fit.coef, np.ndarray):
        assert_close(fit.to_frame().loc[("life", "b"), "stderr"], theirs.bse)
        left_out = jaxest.leave_one_out(X, Y, **keywords).residual
        assert_close(left_out[own, 1], theirs.get_influence().resid_press)
        last = np.flatnonzero(own)[-1]
        assert_close(jaxest.rolling(X, Y, window=None, **keywords).coef[1, last], theirs.params)
        scale = pd.Series({"c": 3, "a": 1, "b": 2})
        assert jaxest.lse(X, Y, scale=scale, **keywords).scale.tolist() == [[1, 2, 3]] * 2
        with pytest.raises(ValueError, match="one response"):
            jaxest.tune_prior(X, Y, **keywords)


def test_large_groups_with_several_responses(rng):
    X, y, labels = (
        line(normal(rng, 3000)),
        normal(rng, 2, 3, 3000),
        rng.geometric(0.5, 3000).clip(max=4),
    )
    y[0, 1, ::5] = np.nan
    fit = jaxest.lse(X, y, groups=labels, nan_policy="omit")
    for i, j, g in np.ndindex(2, 3, 4):
        own = (labels == g + 1) & np.isfinite(y[i, j])
        assert_close(fit.coef[i, j, g], np.linalg.lstsq(X[own], y[i, j, own])[0])


def test_an_expanding_window(rng):
    X, y = line(normal(rng, 300)), normal(rng, 300)
    fit = jaxest.rolling(X, y, window=None)
    assert fit.status[0] == Status.NO_DATA
    assert_close(fit.coef[1:], [np.linalg.lstsq(X[:t], y[:t])[0] for t in range(2, 301)], 1e-9)


def test_min_nobs(rng):
    X, y, where = line(normal(rng, 6)), normal(rng, 3, 6), np.arange(6) < [[3], [4], [6]]
    for convert in np.asarray, jnp.asarray:
        keywords = {"where": convert(where), "min_nobs": 4}
        with failures_expected():
            fits = [
                jaxest.lse(convert(X), convert(y), **keywords),
                jaxest.lmmse(X, y, noise=1, prior=1, **keywords),
            ]
        for fit in fits:
            assert fit.status.tolist() == [Status.NO_DATA, 0, 0] and fit.nobs.tolist() == [3, 4, 6]
            assert np.isnan(fit.coef[0]).all() and np.isnan(fit.stderr).sum() == 2
        assert np.isnan(fits[1].log_evidence).tolist() == [True, False, False]


def test_p_values_of_a_large_batch(rng):
    y, where = normal(rng, 3, 4001, 9), rng.random((3, 4001, 9)) < np.r_[[1] * 4, [0.5] * 5]
    fit = jaxest.lse(line(np.arange(9.0)), y, where=where)
    test = fit.contrast([0, 1])
    assert_close(test.pvalue, 2 * scipy.stats.t.sf(abs(test.t), where.sum(-1) - 2))
    assert_close(fit.f_test([0, 1]).pvalue, test.pvalue)
