"""`leave_one_out` against a fit without each row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm

import jaxest
from jaxest import AR, Diagonal, Status
from tests.model.models import NOISES, PRIORS, parameters, stacked_posterior
from tests.references import (
    assert_close,
    assert_derivatives,
    assert_each_close,
    failures_expected,
    line,
    normal,
)


def by_refitting(X, y, S, root=None, flat=0, mean=0, estimate_scale=False):
    """The residuals and their variances. Each row's noise is predicted from the others' too."""
    (n, p), results = X.shape, []
    prior = (np.eye(p), p) if root is None else (root, flat)
    for i in range(n):
        rest = np.arange(n) != i
        others = S[np.ix_(rest, rest)]
        fit = stacked_posterior(X[rest], y[rest], others, *prior, mean + np.zeros(p))
        shares = np.linalg.solve(others, S[rest, i]).conj()
        x, own = X[i] - shares @ X[rest], S[i, i] - shares @ S[rest, i]
        scale = fit["rss"] / (n - 1 - p) if estimate_scale else 1
        variance = scale * (own + x @ fit["cov"] @ x.conj()).real
        results.append([y[i] - shares @ y[rest] - x @ fit["coef"], variance])
    residual, variance = np.transpose(results)
    return residual, variance.real


def test_against_statsmodels(rng):
    X, y = line(normal(rng, 12)), normal(rng, 12)
    ours, theirs = jaxest.leave_one_out(X, y), sm.OLS(y, X).fit().get_influence()
    assert_close(ours.leverage, theirs.hat_matrix_diag)
    assert_close(ours.residual, theirs.resid_press)
    assert_close(ours.residual / np.sqrt(ours.variance), theirs.resid_studentized_external)


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("dtype", ["f8", "c16"])
@pytest.mark.parametrize("form", ["narrow", "wide"], indirect=True)
def test_every_noise_and_prior(rng, form, noise, dtype):
    for prior, p in [(None, 3), *((prior, rng.choice([4, 11])) for prior in PRIORS)]:
        X, y, mean = (normal(rng, *shape, dtype=dtype) for shape in [(8, p), (8, 2), (p,)])
        (w, M), own = parameters(rng, 8, dtype), parameters(rng, p, dtype)
        y[3, 1], keywords = np.nan, {"noise": NOISES[noise][0](w, M), "weights": w[::-1]}
        keywords |= {"prior": PRIORS[prior][0](*own), "prior_mean": mean} if prior else {}
        result = jaxest.leave_one_out(X, y, axis=0, nan_policy="omit", **keywords)
        kept = np.arange(8) != 3
        S = (NOISES[noise][1](w, M) / np.sqrt(np.outer(w, w))[::-1, ::-1])[np.ix_(kept, kept)]
        belief = (*PRIORS[prior][1](*own), mean) if prior else ()
        residual, variance = by_refitting(X[kept], y[kept, 1], S, *belief)
        assert_close(result.residual[kept, 1], residual, 1e-9)
        assert_close(result.variance[kept, 1], variance, 1e-9)
        assert_close(result.leverage[kept, 1], 1 - 1 / (variance * np.diag(np.linalg.inv(S))), 1e-9)
        assert result.leverage[3, 1] == 0 and np.isnan(
            result.residual[3, 1] + result.variance[3, 1]
        )


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_far_rows_outliers_and_failures_in_single_precision(rng, convert):
    X, y = normal(rng, 5, 12, 3, dtype="f4"), normal(rng, 5, 12, dtype="f4")
    X[0, 4, 1], X[0, 9, 2], y[1, 2], X[2, :, 2], y[3, 0] = 1e5, 1e4, 1e7, np.arange(12) == 6, np.nan
    with failures_expected():
        leverage, residual, variance, status = jaxest.leave_one_out(convert(X), convert(y))
    for i in 0, 1, 4:
        expected = by_refitting(X[i].astype(float), y[i], np.eye(12), estimate_scale=True)
        assert_each_close(residual[i], expected[0], 1e-4)
        assert_each_close(variance[i], expected[1], 1e-4)
    assert leverage[2, 6] == 1 and np.isnan(residual[2, 6]) and variance[2, 6] == np.inf
    assert np.isfinite(residual[2]).sum() == 11
    assert status.tolist() == [0, 0, 0, Status.NONFINITE, 0] and np.isnan(leverage[3]).all()


@pytest.mark.parametrize("form", ["narrow", "wide"], indirect=True)
def test_a_ridge_that_all_but_interpolates(rng, form):
    p = 20
    X, y = normal(rng, 8, p, dtype="f4"), normal(rng, 8, dtype="f4")
    result = jaxest.leave_one_out(X, y, noise=1e-9, prior=1)
    residual, variance = by_refitting(X.astype(float), y, 1e-9 * np.eye(8), np.eye(p))
    assert_close(result.residual, residual, 1e-5)
    assert_each_close(result.variance, variance, 1e-5)


def test_a_tiny_leverage_keeps_its_digits():
    x = np.float32([1e-5, 1, 2, 3])
    assert_each_close(jaxest.leave_one_out(x[:, None], x[::-1]).leverage, x**2 / 14, 1e-6)


@pytest.mark.parametrize("traced", [False, True])
def test_a_long_table(rng, traced):
    X, y, labels = line(normal(rng, 21)), normal(rng, 21), rng.permutation(21) % 3
    X[[0, 1], 1], w = 1e3, rng.uniform(0.5, 2, 21)

    def call(labels):
        return jaxest.leave_one_out(X, y, weights=w, groups=labels, num_groups=3)

    result = (jax.jit(call) if traced else call)(labels)
    for own in labels == np.arange(3)[:, None]:
        expected = by_refitting(X[own], y[own], np.diag(1 / w[own]), estimate_scale=True)
        assert_each_close(result.residual[own], expected[0], 1e-4 if traced else 1e-9)
        assert_each_close(result.variance[own], expected[1], 1e-4 if traced else 1e-9)
    assert result.status.shape == (3,)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("p", [2, pytest.param(90, marks=pytest.mark.exhaustive)])
def test_derivatives(rng, p):
    far = np.where(np.arange(6) == 2, 300, 1)[:, None]

    def ours(X, y, var):
        result = jaxest.leave_one_out(far * X, y, noise=var[0], prior=Diagonal(var))
        return jnp.stack([result.residual, jnp.sqrt(result.variance)])

    def theirs(X, y, var):
        residual, variance = by_refitting(far * X, y, var[0] * np.eye(6), np.diag(var**0.5))
        return np.stack([residual, np.sqrt(variance)])

    arguments = normal(rng, 6, p), normal(rng, 6), rng.uniform(1, 2, p)
    assert_derivatives(ours, theirs, arguments, rng, second=False)


def test_too_many_correlated_rows_are_refused():
    X = np.ones((20_000, 1))
    with pytest.raises(ValueError, match="gain forms an n×n matrix"):
        jaxest.gain(X, noise=AR([0.5], 1))
    with pytest.raises(ValueError, match="leave_one_out forms an n×n matrix"):
        jaxest.leave_one_out(X, X[:, 0], noise=AR([0.5]))
