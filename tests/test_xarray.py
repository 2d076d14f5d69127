import numpy as np
import pytest
import statsmodels.api as sm
import xarray as xr

import jaxest
from tests.references import assert_close, normal


@pytest.fixture
def cube(rng):
    coords = {"lat": [10, 20, 30], "time": np.arange(8.0), "lon": [1, 2, 3, 4]}
    y = xr.DataArray(normal(rng, 3, 8, 4), coords).assign_coords(area=("lat", [3, 2, 1]))
    return y.time ** xr.DataArray([0, 1], {"degree": [0, 1]}), y.where(rng.random(y.shape) > 0.1)


def test_against_polyfit(cube):
    X, y = cube
    result = jaxest.xarray.lse(X, y, dim="time", nan_policy="omit", cov=True)
    expected = y.polyfit("time", 1).polyfit_coefficients.sel(degree=[0, 1])
    assert_close(result.coef, expected.transpose(..., "degree"))
    assert result.cov.dims == ("lat", "lon", "degree", "degree_2") and "area" in result.coords
    lazy = jaxest.xarray.lse(X, y.chunk(lat=2), dim="time", nan_policy="omit", cov=True)
    assert lazy.stderr.chunks
    xr.testing.assert_allclose(lazy.compute(), result)


def test_arguments_line_up_by_name(cube, rng):
    X, y = cube
    w, var = xr.DataArray(rng.uniform(1, 2, (8, 3)), dims=("time", "lat")), y.lon * 1.0
    result = jaxest.xarray.lmmse(
        X.T, y.fillna(0), dim="time", weights=w, noise=1, prior=jaxest.Isotropic(var)
    )
    expected = jaxest.lmmse(
        X, y.fillna(0), axis=1, weights=w.values.T[..., None], noise=1, prior=jaxest.Isotropic(var)
    )
    assert_close(result.log_evidence, expected.log_evidence)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dim": "depth"}, "not among the dimensions"),
        ({"weights": np.ones((3, 8, 4))}, "without names"),
        ({"weights": xr.DataArray(np.ones(8), {"time": np.arange(8.0)[::-1]})}, "coordinates"),
    ],
)
def test_wrong_calls(cube, change, message):
    with pytest.raises(ValueError, match=message):
        jaxest.xarray.wls(*cube, **{"dim": "time", "weights": np.ones(8)} | change)


def test_a_frame_in_another_order_is_refused(cube):
    X, y = cube
    with pytest.raises(ValueError, match="pandas indexes"):
        jaxest.xarray.lse(X.to_pandas()[::-1], y, dim="time")


def test_tuned_prior(cube):
    X, y = cube
    result = jaxest.xarray.tune_prior(X, y, dim="time", nan_policy="omit", pooled=False)
    tuned = jaxest.tune_prior(X, y, axis=1, nan_policy="omit", pooled=False)
    assert_close(result.prior_cov, tuned.prior_cov)
    assert_close(result.coef, tuned.fit.coef)


def test_tests_and_contrasts(cube):
    X, y = cube
    contrasts, keywords = {"trend": {1: 1}, "end": [1, 7]}, {"dim": "time", "nan_policy": "omit"}
    result = jaxest.xarray.lse(X, y, contrasts=contrasts, **keywords)
    theirs = sm.OLS(y[1, :, 2].values, X.values, missing="drop").fit()
    pixel = result.isel(lat=1, lon=2)
    assert_close([pixel.t, pixel.pvalue], [theirs.tvalues, theirs.pvalues])
    assert_close(pixel.contrast_pvalue, [theirs.pvalues[1], theirs.t_test([1, 7]).pvalue])
    flags = dict(zip(result.status.flag_meanings.split(), result.status.flag_values, strict=True))
    assert flags["no_data"] == jaxest.Status.NO_DATA
    lazy = jaxest.xarray.lse(X, y.chunk(lat=2), contrasts=contrasts, **keywords)
    assert lazy.pvalue.chunks and lazy.contrast_t.chunks
    xr.testing.assert_allclose(lazy.compute(), result)


def test_shuffled_coordinates_of_the_batch(cube, rng):
    X, y = cube
    w, keywords = y.copy(data=rng.uniform(1, 2, y.shape)), {"dim": "time", "nan_policy": "omit"}
    results = (jaxest.xarray.wls(X, y, weights=a, **keywords) for a in (w, w[::-1].T))
    xr.testing.assert_allclose(*results)


def test_coordinates_that_are_named_like_results(cube):
    X, y = cube
    y = y.fillna(0).assign_coords(status=y.lat * 0, t=1)
    result = jaxest.xarray.lmmse(X, y, dim="time", noise=y.var(), prior=1)
    assert "flag_values" in result.status_value.attrs and result.t == 1 and result.t_value.ndim == 3
