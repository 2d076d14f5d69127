"""Tests, intervals, robust errors and draws, against statsmodels, mpmath and simulation."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.stats
import statsmodels.api as sm

import jaxest
from jaxest import AR, Dense, Diagonal, Factor, Precision
from jaxest.inference import tails
from tests.references import (
    assert_close,
    assert_each_close,
    definite,
    failures_expected,
    line,
    normal,
)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_against_statsmodels(rng, convert):
    X, y, w = sm.add_constant(normal(rng, 15, 2)), normal(rng, 15), rng.uniform(0.5, 2, 15)
    C = normal(rng, 2, 3)
    fit, peer = jaxest.wls(X, convert(y), weights=w), sm.WLS(y, X, w).fit()
    ours, theirs = fit.contrast(C), peer.t_test(C)
    assert_close(ours, [theirs.effect, theirs.sd, theirs.tvalue, theirs.pvalue])
    assert_close(fit.contrast(C[1]), np.array(ours)[:, 1])
    joint = peer.f_test(C)
    for rows in C, np.vstack([C, C[0] - C[1]]):
        assert_close(fit.f_test(rows), [joint.fvalue, joint.pvalue, 2, 12])
    assert_close(fit.conf_int(0.9), peer.conf_int(0.1))
    assert_close(fit.predict_var(C), peer.get_prediction(C).var_pred_mean)
    assert_close(fit.r2, peer.rsquared)


def test_a_known_scale_gives_normal_tests(rng):
    fit = jaxest.lmmse(normal(rng, 6, 2), normal(rng, 6), noise=1, prior=1)
    assert_close(
        fit.contrast(np.eye(2)).pvalue, 2 * scipy.stats.norm.sf(abs(fit.coef) / fit.stderr)
    )
    wald = fit.coef @ np.linalg.solve(fit.cov, fit.coef)
    assert_close(fit.f_test(np.eye(2)).pvalue, scipy.stats.chi2.sf(wald, 2))


@pytest.mark.parametrize("kind", ["HC0", "HC1", "HC2", "HC3"])
def test_robust_errors(rng, kind):
    X, y, w = normal(rng, 12, 2), normal(rng, 12), rng.uniform(0.5, 2, 12)
    expected = sm.WLS(y[1:], X[1:], w[1:]).fit(cov_type=kind).cov_params()
    X[0], w[0] = np.nan, 0
    assert_close(jaxest.wls(X, y, weights=w, robust=kind).cov, expected)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_tails_keep_their_relative_accuracy(convert):
    cases = [
        (0, 5),
        (1e-9, 5),
        (2, 1),
        (1e100, 3),
        (1e14, 20),
        (300, 200),
        (36, 10**5),
        (1.7, 10**6),
    ]
    t, dof = map(np.array, zip(*cases, strict=True))
    for count in 1, 4:
        with mpmath.workdps(40):
            expected = [
                float(
                    mpmath.betainc(
                        v / 2, count / 2, 0, v / (v + count * mpmath.mpf(x) ** 2), regularized=True
                    )
                )
                if v < 1000
                else scipy.stats.f.sf(x**2, count, v)
                for x, v in cases
            ]
        assert_each_close(tails.pvalue(convert(t), count, convert(dof)), expected, 1e-8, 1e-305)
    assert_each_close(
        tails.pvalue(convert(37.0), 1, None), float(mpmath.erfc(37 / mpmath.sqrt(2))), 1e-10
    )
    for level in 0.2, 0.95, 1 - 1e-9:
        critical = tails.critical_value(level, convert(dof), t)
        assert_each_close(critical, scipy.stats.t.isf((1 - level) / 2, dof), 1e-8)


def test_estimable_contrast_of_a_deficient_design(rng):
    group, y = np.arange(12) % 3, normal(rng, 12)
    with failures_expected():
        fit = jaxest.lse(np.column_stack([np.ones(12), np.eye(3)[group]]), y)
    full_rank = jaxest.lse(np.eye(3)[group], y)
    assert_close(fit.contrast([0, 1, -1, 0]), full_rank.contrast([1, -1, 0]))
    assert_close(
        fit.f_test([[0, 1, -1, 0], [0, 0, 1, -1]]), full_rank.f_test([[1, -1, 0], [0, 1, -1]])
    )
    assert np.isinf(fit.contrast([0, 1, 0, 0]).stderr) and np.isnan(
        fit.f_test(np.eye(4)[:2]).pvalue
    )


@pytest.mark.usefixtures("each_route")
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("call", ["one design", "a design each", "weights", "robust"])
def test_rounding_is_never_significant(rng, dtype, call):
    X, y = line(np.arange(2000, 2024, dtype=dtype)), rng.uniform(-300, 300, (1000, 1)).astype(dtype)
    y = y.repeat(24, axis=1)
    y[0], y[1] = 0, 3 + (X[:, 1] - 2000) / 64
    if call == "weights":
        fit = jaxest.wls(X, y, weights=rng.uniform(0.1, 1, y.shape).astype(dtype))
    else:
        designs = np.tile(X, (1000, 1, 1)) if call == "a design each" else X
        fit = jaxest.lse(designs, y, robust="HC1" if call == "robust" else None)
    slope, flat = fit.contrast([0, 1]), np.arange(1000) != 1
    assert not slope.t[flat].any() and (slope.pvalue[flat] == 1).all() and slope.pvalue[1] < 1e-30
    assert_close(slope.stderr, fit.stderr[:, 1], 1e-6)
    assert (
        not (fit.f_test([[0, 1]]).pvalue[flat] < 1).any() and fit.f_test([[0, 1]]).pvalue[1] < 1e-30
    )
    lower, upper = fit.conf_int()[:, 1].T
    np.testing.assert_array_equal((lower <= 0) & (upper >= 0), flat)


def test_contrast_for_every_gene(reference_data):
    with np.load(reference_data / "real/tissue_gene_expression.npz") as file:
        data = dict(file)
    c = np.array([0, 1, -1, 0, 0, 0, 0])
    ours = jaxest.lse(data["design"], data["expression"], axis=0).contrast(c)
    theirs = [sm.OLS(y, data["design"]).fit().t_test(c).pvalue for y in data["expression"].T]
    assert_each_close(ours.pvalue, theirs, 1e-8)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_intervals_cover(rng, dtype):
    X = normal(rng, 5, 2, dtype=dtype)
    fit = jaxest.lse(X, 3 * normal(rng, 40000, 5, dtype=dtype))
    lower, upper = np.moveaxis(fit.conf_int(), -1, 0)
    shares = [
        (fit.contrast([1, -2]).pvalue > 0.05).mean(),
        (fit.f_test(np.eye(2)).pvalue > 0.05).mean(),
    ]
    shares += [
        ((part(lower) < 0) & (part(upper) > 0)).mean()
        for part in (np.real, np.imag)[: 1 + (dtype == np.complex128)]
    ]
    assert_close(shares, 0.95, 0.004)


@pytest.mark.parametrize(
    ("p", "dtype"), [(3, np.complex128), pytest.param(90, np.float64, marks=pytest.mark.exhaustive)]
)
def test_draws_follow_the_posterior(rng, p, dtype):
    var = np.r_[np.inf, 0, np.ones(p - 2)]
    fit = jaxest.lmmse(
        normal(rng, 2, 4, p, dtype=dtype), normal(rng, 4), noise=1, prior=Diagonal(var)
    )
    errors = (fit.sample(jax.random.key(0), 40000) - fit.coef)[:, 1]
    assert_close(errors.T @ errors.conj() / len(errors), fit.cov[1], 0.03)


@pytest.mark.parametrize("kind", ["diagonal", "dense", "factor", "precision", "ar"])
def test_error_under_another_noise(rng, kind):
    X, var, S = normal(rng, 6, 2), rng.uniform(0.5, 2, 6), definite(rng, 6)
    true_noise, S = {
        "diagonal": (Diagonal(var[::-1]), np.diag(var[::-1])),
        "dense": (Dense(S), S),
        "factor": (Factor(S), S @ S),
        "precision": (Precision(S), np.linalg.inv(S)),
        "ar": (AR([0.5], 0.75), 0.5 ** abs(np.subtract.outer(range(6), range(6)))),
    }[kind]
    prior = 2 if kind in ("dense", "ar") else None
    H = np.linalg.solve(X.T / var @ X + np.eye(2) / (prior or np.inf), X.T / var)
    bias = np.eye(2) - H @ X
    expected = H @ S @ H.T + (prior or 0) * bias @ bias.T
    assert_close(
        jaxest.error_cov(X, noise=Diagonal(var), prior=prior, true_noise=true_noise), expected
    )


@pytest.mark.usefixtures("x64")
@pytest.mark.exhaustive
def test_inference_is_differentiable(rng):
    X, y, dX = normal(rng, 8, 2), normal(rng, 8), normal(rng, 8, 2)

    def results(t):
        robust = jaxest.lse(X + t * dX, y, robust="HC3")
        posterior = jaxest.lmmse(X + t * dX, y, noise=1, prior=Diagonal(jnp.array([1, 2]) + t))
        values = (
            robust.contrast([1, 1]).pvalue,
            robust.conf_int(),
            posterior.f_test(np.eye(2)).pvalue,
        )
        return jnp.concatenate([x.ravel() for x in (*values, posterior.sample(jax.random.key(0)))])

    both = jax.jit(lambda t: (results(t), jax.jacrev(results)(t)))
    assert_close(both(0.0)[1], (both(1e-6)[0] - both(-1e-6)[0]) / 2e-6, 1e-7)
