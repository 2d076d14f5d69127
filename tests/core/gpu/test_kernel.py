"""The GPU's kernel against the contract, on a card if there is one, and on the CPU in any case."""

from types import SimpleNamespace

import numpy as np
import pytest

import jaxest
from jaxest import Dense, Diagonal, Status
from tests.core.test_accuracy import assert_as_accurate_as_qr, conditions, responses, with_spectrum
from tests.references import (
    assert_close,
    assert_matches,
    definite,
    dense_gls,
    dense_lmmse,
    failures_expected,
    line,
    normal,
)

# Mosaic's interpreter is too slow for the whole contract.
arithmetic = pytest.mark.parametrize("on_the_kernel", ["plain JAX", "card"], indirect=True)
transfers = pytest.mark.parametrize("on_the_kernel", ["interpreter", "card"], indirect=True)
pytestmark = pytest.mark.usefixtures("on_the_kernel")


@arithmetic
@pytest.mark.parametrize(
    ("dtype", "n", "p"),
    [
        *[("f4", 30, 4), ("f4", 256, 3), ("f4", 41, 12), ("f8", 30, 7), ("f8", 5, 1)],
        *[("c8", 13, 3), ("f4", 601, 2), ("c8", 257, 2)],
    ],
)
def test_every_condition_in_one_batch(rng, dtype, n, p):
    X = np.concatenate([with_spectrum(rng, 30, n, p, k, dtype) for k in conditions(dtype)] * 2)
    y = responses(rng, X, np.repeat([0.01, 1000 * np.finfo(dtype).eps], 360)[:, None])
    fit = jaxest.lse(X, y, scale=1)
    for start in range(0, len(X), 30):
        assert_as_accurate_as_qr(fit, X, y, slice(start, start + 30))


@arithmetic
@pytest.mark.parametrize("dtype", ["f4", "f8", "c8"])
def test_posteriors_against_qr_of_the_stacked_rows(rng, dtype):
    strengths = np.geomspace(1e-3, 0.001 / np.finfo(dtype).eps, 6).repeat(32)
    X = (strengths[:, None, None] * with_spectrum(rng, 192, 10, 4, 10, dtype)).astype(dtype)
    y = responses(rng, X, 1)
    for kept in 10, 2:
        fit = jaxest.lmmse(X, y, noise=1, prior=1, where=np.arange(10) < kept)
        A = np.concatenate([X[:, :kept], np.tile(np.eye(4, dtype=dtype), (192, 1, 1))], axis=1)
        rss, b = fit.rss + (abs(fit.coef) ** 2).sum(1), np.pad(y[:, :kept], ((0, 0), (0, 4)))
        stacked = SimpleNamespace(coef=fit.coef, rss=rss, stderr=fit.stderr, ok=fit.ok)
        for start in range(0, 192, 32):
            assert_as_accurate_as_qr(stacked, A, b, slice(start, start + 32))


@arithmetic
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("n", [6, 256])
def test_constant_columns_are_found(rng, dtype, n):
    X = line(rng.uniform(0.1, 1000, (256, 1)).repeat(n, 1)).astype(dtype)
    y, first = normal(rng, 256, n, dtype=dtype) + 3, X[:, 0].astype(float)
    with failures_expected():
        fit = jaxest.lse(X, y)
    assert (fit.status == Status.RANK_DEFICIENT).all() and (fit.rank == 1).all()
    expected = y.mean(1, float, keepdims=True) * first / (first**2).sum(1, keepdims=True)
    assert_close(fit.coef, expected, 20 * np.finfo(dtype).eps)


@pytest.mark.parametrize("on_the_kernel", ["plain JAX", "interpreter", "card"], indirect=True)
def test_each_status_in_its_own_problem(rng):
    X, y, w = normal(rng, 131, 9, 2), normal(rng, 131, 9), rng.uniform(1, 2, (131, 9))
    X[0, :, 0], w[1], y[2, 8], X[3, 0, 1], w[4, 4], w[5, 4] = (
        X[0, :, 1],
        0,
        np.nan,
        np.inf,
        -1,
        np.nan,
    )
    X[6, 4], y[6, 4], w[6, 4] = np.inf, np.nan, -0.0
    sizes = np.r_[np.ones(129), 1e25, 1e-25]  # whose squares leave the range
    arrays = [a.astype("f4") for a in (X * sizes[:, None, None], y * sizes[:, None], w)]
    with failures_expected():
        fit = jaxest.wls(*arrays[:2], weights=arrays[2])
    assert fit.status.tolist() == [1, 2, 3, 3, 4, 3] + [0] * 125
    assert np.isnan(fit.coef[1:6]).all() and np.isnan(fit.stderr[1:6]).all()
    for i in 0, *range(6, 131):
        root, kept = np.sqrt(w[i, w[i] > 0]), w[i] > 0
        expected = np.linalg.lstsq(root[:, None] * X[i, kept], root * y[i, kept], 1e-6)[0]
        assert_close(fit.coef[i], expected, 1e-4)
        assert fit.nobs[i] == kept.sum()


@pytest.mark.parametrize("on_the_kernel", ["card"], indirect=True)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_longest_problems(rng, dtype, monkeypatch):
    from jaxest.core.gpu.drivers import LONGEST

    for name in "CHUNK_BYTES", "COPY_BYTES":  # a chunk would have too few problems for the kernel
        monkeypatch.setattr(f"jaxest.host.chunks.{name}", 1 << 40)
    X = with_spectrum(rng, 128, LONGEST, 2, 100, dtype)
    X[64:] = line(rng.uniform(0.1, 1000, (64, 1)))
    y = responses(rng, X, 0.01)
    with failures_expected():
        fit = jaxest.lse(*(np.concatenate([a] * (LONGEST // 128)) for a in (X, y)), scale=1)
    assert_as_accurate_as_qr(fit, X, y, slice(64))
    assert (fit.rank[64:128] == 1).all()


@transfers
def test_runs_of_rows_merge(rng, monkeypatch):
    monkeypatch.setattr("jaxest.core.gpu.kernel.RUN", 8)
    X, y, w = normal(rng, 129, 23, 1), normal(rng, 129, 23), rng.uniform(1, 2, (129, 23))
    w[:, 3], w[0, 20] = 0, -1
    with failures_expected():
        fit = jaxest.wls(X, y, weights=w, scale=1)
    assert fit.status[0] == Status.INVALID_COVARIANCE
    for i in range(1, 129):
        kept = w[i] > 0
        assert_matches(fit, dense_gls(X[i, kept], y[i, kept], np.diag(1 / w[i, kept])), i)


@transfers
def test_a_time_first_cube_with_gaps(rng):
    X, cube, where = normal(rng, 11, 3), normal(rng, 11, 13, 10), rng.random((11, 13, 10)) < 0.95
    cube[rng.random(cube.shape) < 0.05] = np.nan
    fit = jaxest.lse(X, cube, where=where, axis=0, nan_policy="omit", scale=1)
    for i, j in np.ndindex(13, 10):
        y = cube[kept := where[:, i, j] & ~np.isnan(cube[:, i, j]), i, j]
        assert_matches(fit, dense_gls(X[kept], y, np.eye(len(y))), (i, j))
        assert_close(fit.r2[i, j], 1 - fit.rss[i, j] / (y.var() * len(y)))


@transfers
@pytest.mark.parametrize(("dtype", "dense"), [("c8", True), ("f8", False)])
def test_priors(rng, dtype, dense):
    X, y, mean = (normal(rng, *shape, dtype=dtype) for shape in [(130, 5, 2), (130, 5), (130, 2)])
    P, w = definite(rng, 130, 2, dtype=dtype) if dense else np.diag([2.0, 0]), np.arange(1.0, 6)
    where, prior = (
        np.arange(5) != rng.integers(5, size=(130, 1)),
        Dense(P) if dense else Diagonal([2, 0]),
    )
    fit = jaxest.lmmse(
        X, y, noise=0.5, weights=w.astype("f4"), where=where, prior=prior, prior_mean=mean
    )
    for i, kept in enumerate(where):
        expected = dense_lmmse(
            X[i, kept], y[i, kept], np.diag(0.5 / w[kept]), P[i] if dense else P, mean[i]
        )
        assert_matches(fit, expected, i, 1000 * np.finfo(dtype).eps)


@pytest.mark.parametrize("on_the_kernel", ["plain JAX", "interpreter", "card"], indirect=True)
def test_triangles(rng):
    X, y, w = normal(rng, 128, 7, 2), normal(rng, 128, 7), rng.uniform(1, 2, (128, 7))
    fit = jaxest.summarize(X, y, weights=w).lmmse(prior=1)
    for i in range(128):
        assert_matches(fit, dense_lmmse(X[i], y[i], np.diag(1 / w[i]), np.eye(2), np.zeros(2)), i)
