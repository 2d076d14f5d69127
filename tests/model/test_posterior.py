"""The LMMSE in both of its forms: every prior with every noise, and the hard cases of each form."""

import itertools

import mpmath
import numpy as np
import pytest
import scipy.linalg

import jaxest
from jaxest import Dense, Diagonal, Factor, Isotropic, Precision, Status
from jaxest.core import route
from jaxest.inputs.problem import Problem, is_wide
from tests.model.models import (
    NOISES,
    PRIORS,
    H,
    arguments,
    ours,
    parameters,
    stacked_posterior,
    theirs,
)
from tests.references import (
    assert_close,
    assert_each_close,
    assert_matches,
    dense_gls,
    dense_lmmse,
    failures_expected,
    normal,
)

pytestmark = pytest.mark.usefixtures("each_route")
both_forms = pytest.mark.parametrize("form", ["narrow", "wide"], indirect=True)


def test_the_form_follows_the_cost():
    def wide(*shape, prior=Isotropic(np.ones(()))):  # noqa: B008
        return is_wide(Problem(np.broadcast_to(0.0, shape), prior=prior), False)

    assert wide(100, 384) and wide(128, 128) and wide(1000, 4, 40) and wide(4096, 4097)
    assert not (wide(5, 33) or wide(1000, 48, 48) or wide(3000, 600) or wide(10**6, 2, 8))
    assert not wide(100, 384, prior=Precision(np.eye(384)))


@pytest.mark.parametrize("form", ["narrow", "wide", "roots"], indirect=True)
@pytest.mark.parametrize("prior", PRIORS)
def test_values(rng, form, prior):
    for noise, dtype in itertools.product(NOISES, ["f4", "f8", "c8", "c16"]):
        n, p = rng.choice([[4, 12], [5, 6], [6, 6], [8, 5]])
        given = prior, noise, np.arange(n) != rng.choice([-1, 2]), *arguments(rng, n, p, dtype)
        # A singular matrix that was rounded is no longer the reference's.
        tolerance = (20_000 if prior == "singular dense" else 500) * np.finfo(dtype).eps
        actual = ours(*given)
        for name, expected in theirs(*given).items():
            assert np.finfo(actual[name].dtype) == np.finfo(dtype)
            floor = name == "rss"  # a close fit's is accurate beside the size of y
            assert_close(actual[name] + floor, expected + floor, tolerance)


def exact_posterior(X, y, var):
    """At unit noise, to 80 digits."""
    with mpmath.workdps(80):
        A, P = mpmath.matrix(X.tolist()), mpmath.diag(var.tolist())
        gain = P * A.T * (A * P * A.T + mpmath.eye(len(y))) ** -1
        coef, explained = gain * mpmath.matrix(y.tolist()), gain * A
        stderr = [mpmath.sqrt(P[j, j] * (1 - explained[j, j])) for j in range(len(var))]
    return np.array(coef.tolist(), float)[:, 0], np.array(stderr, float)


@pytest.mark.parametrize("case", ["intercept", "incomes", "tiers", "all", "determined"])
@both_forms
def test_columns_far_larger_than_others(rng, form, case):
    n, p = 8, 40
    X, y, var = normal(rng, n, p), normal(rng, n) + 3, np.full(p, 0.01)
    if case == "intercept":
        X[:, 0], var[0] = 1, 1e8
    elif case == "incomes":
        X[:, 7], var[:] = rng.lognormal(11, 1, n), 1
    elif case == "tiers":  # and a dummy that misses a heavy row
        X[0], X[:, 3], var[:4] = 1e6 * X[0], np.arange(n) == 5, [1e24, 1e16, 1e8, 1e12]
    elif case == "all":
        var[:] = 1e16
    else:  # the rows pin one coefficient down, though its column is like the others
        X[0, 1:], X[1:, 0], var[:] = 0, 0, 1e4
    X, y, var = (a.astype("f4") for a in (X, y, var))
    fit, (coef, stderr) = (
        jaxest.lmmse(X, y, noise=1, prior=Diagonal(var)),
        exact_posterior(X, y, var),
    )
    assert fit.ok
    assert_each_close(fit.stderr, stderr, 2e-5)
    assert_close(fit.coef * abs(X).max(0), coef * abs(X).max(0), 1e-4)


@both_forms
def test_more_flat_coefficients_than_rows(rng, form):
    X, y, var = normal(rng, 3, 4, 30), normal(rng, 4), np.ones((3, 30))
    X[1, 3, :9], var[:2, :9], var[2, :2] = X[1, 2, :9], np.inf, np.inf
    X[2, :, 1] = X[2, :, 0]
    with failures_expected():
        fit = jaxest.lmmse(X, y, noise=1, prior=Diagonal(var))
    assert (fit.status == Status.RANK_DEFICIENT).all() and fit.rank.tolist() == [25, 24, 29]
    for i in range(3):
        stack = np.vstack([X[i], np.diag(var[i] ** -0.5)])
        assert_close(fit.coef[i], np.linalg.pinv(stack, 1e-10)[:, :4] @ y)
        stderr = np.linalg.norm(np.linalg.pinv(stack, 1e-10), axis=1)
        assert_close(fit.stderr[i], np.where(np.isinf(var[i]), np.inf, stderr))


@both_forms
@pytest.mark.parametrize(("dtype", "size"), [("f4", 1e6), ("f8", 1e17)])
def test_units_do_not_change_the_rank_of_many_flat_columns(rng, form, dtype, size):
    X, y = normal(rng, 6, 20, dtype=dtype), normal(rng, 6, dtype=dtype)
    X[:, 3] *= size
    with failures_expected():
        fit = jaxest.lmmse(X, y, noise=1, prior=np.inf)
    assert fit.rank == 6 and np.isinf(fit.stderr).all() and np.isfinite(fit.predict_var(X)).all()
    assert_close(X @ fit.coef, y, 100 * np.finfo(dtype).eps)
    # The large column is all but free, so the others explain what lies outside it.
    outside = scipy.linalg.null_space(X[None, :, 3].astype(float)).T
    others = np.linalg.lstsq(outside @ np.delete(X, 3, 1), outside @ y)[0]
    assert_close(np.delete(fit.coef, 3), others, 100 * np.finfo(dtype).eps)


@both_forms
@pytest.mark.parametrize(("a", "b"), [(1e-25, 1e-16), (1e-22, 1e-16), (1e18, 10), (1e-9, 1e-18)])
def test_other_units_in_single_precision(rng, form, a, b):
    X, y = normal(rng, 5, 12, dtype="f4"), normal(rng, 5, dtype="f4")
    expected = dense_lmmse(X, y, np.eye(5), np.eye(12), np.zeros(12))["coef"]
    for prior in (b / a) ** 2, Diagonal(np.full(12, (b / a) ** 2, "f4")):
        assert_close(
            jaxest.lmmse(X * a, y * b, noise=b * b, prior=prior).coef * (a / b), expected, 1e-5
        )


@both_forms
def test_a_vague_common_mean_keeps_the_diagonal_beside_it(rng, form):
    X, y, U = (
        normal(rng, 30, 3, dtype="f4"),
        normal(rng, 30, dtype="f4"),
        np.full((3, 1), 1e4, "f4"),
    )
    fit = jaxest.lmmse(X, y, noise=1, prior=Isotropic(1.0) + Factor(U))
    expected = stacked_posterior(X, y, np.eye(30), np.hstack([np.eye(3), U]), 0, np.zeros(3))
    assert_matches(fit, {name: expected[name] for name in ("coef", "stderr")}, tolerance=1e-3)


def test_a_fine_smoothness_penalty_in_single_precision(rng):
    D = np.diff(np.eye(300), 2, axis=0)
    penalty, y = 129_600 * D.T @ D, np.sin(np.arange(300) / 30) + 0.3 * normal(rng, 300)
    X, prior = np.eye(300, dtype="f4"), Precision(penalty.astype("f4"))
    fit = jaxest.lmmse(X, y.astype("f4"), noise=1, prior=prior)
    coef = np.linalg.solve(np.eye(300) + penalty, y)
    logdet = np.linalg.slogdet(np.eye(300) + penalty)[1] - np.linalg.slogdet(129_600 * D @ D.T)[1]
    single = scipy.linalg.cho_solve(scipy.linalg.cho_factor(X + prior.matrix), y.astype("f4"))
    assert abs(fit.coef - coef).max() < 10 * abs(single - coef).max()
    if route.HOST.on_cpu:  # the rank of the penalty shows only in double precision
        expected = -(y @ (y - coef) + logdet + 298 * np.log(2 * np.pi)) / 2
        assert_matches(fit, {"coef": coef, "log_evidence": expected}, tolerance=1e-5)


def test_diagonal_plus_factor_on_a_long_series(rng):
    n = 200_000
    X, y, d, U = normal(rng, n, 2), normal(rng, 2, n), rng.uniform(1, 2, n), normal(rng, n, 3)
    y[0, ::7], d[5], U[5] = np.nan, np.inf, np.nan
    fit = jaxest.wls(X, y, noise=Factor(U) + Diagonal(d), nan_policy="omit")
    for i in range(2):
        kept = np.isfinite(y[i] + d)
        rows = np.column_stack([U, X, y[i]])[kept] / np.sqrt(d[kept, None])
        rows = np.vstack([rows, np.eye(3, 6)])
        coef, rss, *_ = np.linalg.lstsq(rows[:, :5], rows[:, 5])
        assert_matches(fit, {"coef": coef[3:], "rss": rss[0], "nobs": kept.sum()}, i)


def test_sums_of_covariances(rng):
    X, y, U = (normal(rng, *shape, dtype="f4") for shape in [(6, 2), (6,), (6, 1)])
    fit = jaxest.wls(X, y, noise=Isotropic(2.0) + Factor(U))
    assert fit.coef.dtype == np.float32
    assert_matches(fit, dense_gls(X, y, 2 * np.eye(6) + U @ U.T), tolerance=1e-5)
    K = np.linalg.pinv(X)
    actual = jaxest.error_cov(X, true_noise=Isotropic(2.0) + Factor(U))
    assert_close(actual, K @ (2 * np.eye(6) + U @ U.T) @ H(K), 1e-5)
    with failures_expected():
        fit = jaxest.wls(X, y, noise=Isotropic([1, 0, np.nan]) + Factor(U))
    assert fit.status.tolist() == [Status.OK, Status.INVALID_COVARIANCE, Status.NONFINITE]
    with pytest.raises(TypeError, match="Dense . Factor is not supported"):
        Dense(U @ U.T) + Factor(U)


@pytest.mark.parametrize("noise", NOISES)
def test_weights_beside_any_noise(rng, noise):
    X, y, w = normal(rng, 7, 2), normal(rng, 5, 7), rng.uniform(0.5, 2, (5, 7))
    given, S = (f(*parameters(np.random.default_rng(1), 7, "f8")) for f in NOISES[noise])
    for gap in False, True:
        w[1, 3], y[1, 3], w[2, 0], w[3, 0] = 1 - gap, np.nan if gap else 0, -1, np.nan
        with failures_expected():
            fit = jaxest.wls(X, y, weights=w, noise=given)
        assert fit.status.tolist() == [0, 0, Status.INVALID_COVARIANCE, Status.NONFINITE, 0]
        for i, kept in (0, w[0] > 0), (1, w[1] > 0):
            own = S[np.ix_(kept, kept)] / np.sqrt(np.outer(w[i, kept], w[i, kept]))
            assert_matches(fit, dense_gls(X[kept], y[i, kept], own), i)
            assert_close(
                fit.r2[i], 1 - fit.rss[i] / dense_gls(X[kept, :1] ** 0, y[i, kept], own)["rss"]
            )


@pytest.mark.parametrize("n", [32, 33])
@pytest.mark.parametrize("dtype", ["f4", "c16"])
def test_gain(rng, n, dtype):
    X, var = normal(rng, 3, n, 4, dtype=dtype), parameters(rng, n, dtype)[0]
    where, tolerance = np.arange(n) < [[n], [9], [2]], 100 * np.finfo(dtype).eps
    with failures_expected():
        plain = jaxest.gain(X, noise=Diagonal(var), where=where)
    vague = jaxest.gain(X, noise=Diagonal(var), prior=1e12, where=where)
    for i, root in enumerate(where / np.sqrt(var, dtype=float)):
        expected = np.linalg.pinv(root[:, None] * X[i], 1e-10) * root
        assert_close(plain[i], expected, tolerance)
        assert_close(vague[i], expected, tolerance + 1e-10)


def test_the_gain_of_a_very_weak_stream(rng):
    X = normal(rng, 16, 8, 4, dtype="c8") * np.float32([1e3, 1, 1e-6, 1])
    K, (wide,) = jaxest.gain(X, noise=0.1, prior=1), [X.astype(complex)]
    expected = np.linalg.solve(wide.conj().mT @ wide + 0.1 * np.eye(4), wide.conj().mT)
    assert_each_close(np.einsum("bpn,bnp->bp", K, X), np.einsum("bpn,bnp->bp", expected, X), 1e-4)
