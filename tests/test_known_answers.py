"""The textbook example, faults reported against other libraries, and real data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxest
from jaxest import Diagonal, Status
from tests.references import assert_close, failures_expected, gels, line, normal


def test_textbook_example():
    random = np.random.RandomState(0)
    X, beta = random.randn(100, 5), random.randn(5)
    y, var = X @ beta + random.randn(100), random.rand(100)
    fits = [
        jaxest.lse(X, y, scale=1),
        jaxest.wls(X, y, noise=Diagonal(var)),
        jaxest.lmmse(X, y, noise=1, prior=1),
    ]
    expected = [
        [0.28112907, -0.04586861, 1.07739255, -0.23475256, -0.26426292],
        [-0.91576449, -0.37058909, 0.52712642, -0.55818078, -1.12919081],
        [0.27745110, -0.04729909, 1.06616798, -0.23237614, -0.26157790],
    ]
    mses = [0.0519019294, 0.0120856567, 0.0513501077]
    assert_close([fit.coef for fit in fits], expected, 1e-8)
    assert_close([fit.mse for fit in fits], mses, 2e-9)
    before = [jaxest.mse(X), jaxest.mse(X, noise=Diagonal(var)), jaxest.mse(X, prior=1)]
    assert_close(before, mses, 2e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_singular_design_gets_the_minimum_norm_solution(dtype):
    with pytest.warns(jaxest.EstimationWarning, match="1 RANK_DEFICIENT"):
        fit = jaxest.lse(np.arange(1, 10, dtype=dtype).reshape(3, 3), np.array([1, 4, 7], dtype))
    assert_close(fit.coef, [5 / 6, 1 / 3, -1 / 6], 100 * np.finfo(dtype).eps)
    assert (fit.rank, fit.status) == (2, Status.RANK_DEFICIENT)
    assert np.isinf(fit.stderr).all()


def test_zero_design():
    with failures_expected():
        fit = jaxest.lse(np.zeros((2, 1)), [1, 1])
    assert (fit.coef, fit.rank, fit.status) == (0, 0, Status.RANK_DEFICIENT)
    assert_close(fit.rss, 2)


def test_long_single_precision_line():
    t = np.arange(10000, dtype=np.float32)
    fit = jaxest.lse(line(t), 2020 * (1 + t))
    assert (fit.rank, fit.coef.dtype) == (2, np.float32)
    assert_close(fit.coef, [2020, 2020], 1e-3)


def test_timestamps_are_not_rounded_when_x64_is_off():
    k = np.arange(30.0)
    X, y = line(4e9 + 200 * k), 5 + 400 * k
    fit = jaxest.lse(X, y)
    assert (fit.rank, fit.coef.dtype) == (2, np.float64)
    assert_close(fit.coef[1], 2, 1e-8)

    def slope(y):
        return jaxest.lse(X, y).coef[1]

    for call in (slope, jax.jit(slope), lambda y: jax.vmap(slope)(jnp.tile(y, (9, 1)))):
        assert_close(call(jnp.asarray(y)), 2, 1e-6)
    assert_close(jax.grad(slope)(jnp.asarray(y)), (k - k.mean()) / (200 * 30 * k.var()), 1e-5)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    "estimate",
    [
        lambda X, y: jaxest.wls(X, y, noise=jaxest.AR([0.5])).coef,
        lambda X, y: jaxest.lse(X, y, groups=np.zeros(30, int)).coef[0],
        lambda X, y: jaxest.rolling(X, y, window=20).coef[-1],
        lambda X, y: jaxest.summarize(X[:15], y[:15]).update(X[15:], y[15:]).lse().coef,
    ],
)
def test_timestamps_are_not_rounded_on_the_way_to_the_solve(estimate):
    k = np.arange(30.0)
    assert_close(jax.jit(lambda y: estimate(line(4e9 + 200 * k), y))(5 + 400 * k)[1], 2, 1e-5)


def test_no_reduced_precision_product():
    y = jnp.full((4096, 64), 1 + 2.0**-12)
    assert_close(jaxest.lse(jnp.eye(64), y).coef, y, 1e-6)


def test_a_million_rows(rng):
    x = jnp.asarray(normal(rng, 1_000_000, 1, dtype=np.float32))
    solve = jax.jit(lambda x: jaxest.lse(x, 3 * x[:, 0]).coef).lower(x).compile()
    assert_close(solve(x), 3, 1e-6)
    assert solve.memory_analysis().temp_size_in_bytes < 4 * x.nbytes


def test_complex_design():
    fit = jaxest.lse([[1], [1j]], [1, 3j])
    assert_close([fit.coef[0], fit.rss, fit.stderr[0]], [2, 2, 1])
    assert fit.stderr.dtype == fit.rss.dtype == np.float64


def assert_is_the_line_through_four_points(fit, index=()):
    assert_close(fit.coef[index], [1.1, 1.1])
    assert_close([fit.dof[index], fit.scale[index]], [2, 1.35])
    assert_close(fit.stderr[index], [0.972111, 0.519615], 1e-6)


def test_omitted_and_weightless_rows_count_nowhere():
    x, y = np.arange(5.0), np.array([1, 3, 2, 5, np.nan])
    assert_is_the_line_through_four_points(jaxest.lse(line(x), y, nan_policy="omit"))
    x[-1], w = np.nan, np.array([1.0, 1, 1, 1, 0])
    assert_is_the_line_through_four_points(jaxest.wls(line(x), y, weights=w))

    def loss(X, y, w):
        fit = jaxest.wls(X, y, weights=w)
        return fit.coef.sum() + fit.stderr.sum()

    for gradient in jax.jit(jax.grad(loss, (0, 1, 2)))(line(x), y, w):
        assert np.isfinite(gradient).all() and not gradient[-1].any() and gradient[:-1].any()


def test_an_empty_series_fails_alone():
    y = np.array([[1, 3, 2, 5, np.nan], [np.nan] * 5])
    with pytest.warns(jaxest.EstimationWarning, match="1 of 2 problems.* 1 NO_DATA"):
        fit = jaxest.lse(line(np.arange(5.0)), y, nan_policy="omit")
    assert_is_the_line_through_four_points(fit, 0)
    assert fit.status.tolist() == [Status.OK, Status.NO_DATA]
    assert np.isnan(fit.coef[1]).all() and np.isnan(fit.stderr[1]).all()


def test_known_variances_are_not_rescaled():
    fit = jaxest.wls(np.ones((2, 1)), [0, 5], noise=Diagonal([1, 4]))
    assert_close([fit.coef[0], fit.cov[0, 0]], [1, 0.8])


def test_negative_weight():
    with pytest.warns(jaxest.EstimationWarning, match="negative weight"):
        fit = jaxest.wls(np.ones((3, 1)), [1, 2, 3], weights=[1, -1, 1])
    assert fit.status == Status.INVALID_COVARIANCE and np.isnan(fit.coef).all()


def test_fewer_rows_than_coefficients():
    fit = jaxest.lmmse([[1, 1]], [3], noise=1, prior=1)
    assert_close(fit.coef, [1, 1])
    assert_close(fit.cov, [[2 / 3, -1 / 3], [-1 / 3, 2 / 3]])
    assert_close(fit.log_evidence, -2.968245, 1e-6)


def test_vmap_factors_a_shared_design_once(rng):
    X, y = normal(rng, 100, 40, dtype=np.float32), normal(rng, 65536, 100, dtype=np.float32)
    solve = jax.jit(jax.vmap(lambda X, y: jaxest.lse(X, y).coef, (None, 0))).lower(X, y).compile()
    assert solve.memory_analysis().temp_size_in_bytes < 1.5 * y.nbytes
    assert_close(solve(X, y)[-50:], np.linalg.lstsq(X.astype(float), y[-50:].T)[0].T, 1e-5)


def test_many_weight_vectors_on_one_design(rng):
    X, y = normal(rng, 288, 97), normal(rng, 10000, 288)
    w = rng.uniform(0.5, 2, y.shape) * (rng.random(y.shape) > 0.1)
    y[w == 0] = np.nan
    with jax.enable_x64(True):
        solve = (
            jax.jit(lambda *a: jaxest.wls(a[0], a[1], weights=a[2]).coef).lower(X, y, w).compile()
        )
        coef = np.asarray(solve(X, y, w))
    if jax.default_backend() == "cpu":
        assert solve.memory_analysis().temp_size_in_bytes < y.nbytes + w.nbytes
    for i in (0, 5000, 9999):
        kept, root = w[i] > 0, np.sqrt(w[i][w[i] > 0])
        assert_close(coef[i], np.linalg.lstsq(root[:, None] * X[kept], root * y[i, kept])[0])


def test_ten_million_problems():
    if jax.default_backend() == "cpu":
        pytest.skip("needs an accelerator's memory and speed")
    X = jnp.tile(jnp.eye(10), (10_000_000, 1, 1))
    coef = jax.jit(lambda X: jaxest.lse(X, jnp.ones(X.shape[:2])).coef)(X)
    assert abs(coef - 1).max() < 1e-6


@pytest.mark.parametrize("dtype", [np.float64, np.complex64])
def test_stated_mse_is_the_empirical_one(rng, dtype):
    count, n, p = 40000, 12, 3
    X, var = normal(rng, n, p, dtype=dtype), rng.uniform(0.2, 3, n).astype(np.float32)
    beta, noise = normal(rng, count, p, dtype=dtype), normal(rng, count, n, dtype=dtype)
    white, coloured = beta @ X.T + 2 * noise, beta @ X.T + np.sqrt(var) * noise
    for fit in (
        jaxest.lse(X, white),
        jaxest.wls(X, coloured, noise=Diagonal(var)),
        jaxest.lmmse(X, coloured, noise=Diagonal(var), prior=1),
    ):
        assert_close(fit.mse.mean(), (abs(fit.coef - beta) ** 2).sum(1).mean(), 0.02)


def test_diffusion_tensor_of_every_voxel(reference_data):
    with np.load(reference_data / "real/dmri_small_64D.npz") as file:
        data = dict(file)
    signal, g = data["signal"].astype(float), np.nan_to_num(data["bvecs"])
    i, j = np.triu_indices(3)
    X = np.column_stack([np.ones(65), -data["bvals"][:, None] * g[:, i] * g[:, j] * (2 - (i == j))])
    with np.errstate(divide="ignore"):
        y = np.log(signal)
    fit = jaxest.wls(X, y, weights=signal**2)
    assert fit.ok.all() and (65 - fit.nobs).sum() == 4
    for voxel in np.ndindex(10, 10, 10):
        kept = signal[voxel] > 0
        A, b = signal[voxel][kept, None] * X[kept], signal[voxel][kept] * y[voxel][kept]
        coef, rss, *_ = np.linalg.lstsq(A, b)
        assert_close(fit.coef[voxel][1:], coef[1:], 1e-9)
        assert_close(
            fit.stderr[voxel], np.sqrt(np.diag(np.linalg.inv(A.T @ A)) * rss / (len(b) - 7)), 1e-8
        )


def test_sea_temperature_trend_of_every_pixel(reference_data):
    with np.load(reference_data / "real/alboran_sst.npz") as file:
        data = dict(file)
    sst, X = data["sst_celsius"], line(data["days_since_2017_01_01"])
    with pytest.warns(jaxest.EstimationWarning, match="NO_DATA"):
        fit = jaxest.lse(X, sst, axis=0, nan_policy="omit")
    count = np.isfinite(sst).sum(0)
    expected = np.select(
        [count == 0, count == 1], [Status.NO_DATA, Status.RANK_DEFICIENT], Status.OK
    )
    np.testing.assert_array_equal(fit.status, expected)
    assert np.isnan(fit.coef[count == 0]).all() and fit.predict(X).shape == sst.shape
    errors = []
    for i, j in np.argwhere(count > 0):
        kept = np.isfinite(sst[:, i, j])
        A, y = X[kept].astype(sst.dtype), sst[kept, i, j]
        coef = np.linalg.lstsq(A.astype(float), y)[0]
        by_qr = gels(A, y)[0] if len(y) > 1 else coef.astype(sst.dtype)
        errors.append([abs(c - coef).max() / abs(coef).max() for c in (fit.coef[i, j], by_qr)])
    for share in 0.5, 0.9, 1:
        ours, theirs = np.quantile(errors, share, axis=0)
        assert ours < 2 * theirs
