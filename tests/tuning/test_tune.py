import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from sklearn.linear_model import BayesianRidge

import jaxest
from jaxest import tune_prior
from jaxest.core import route
from tests.references import (
    assert_close,
    assert_each_close,
    assert_matches,
    dense_lmmse,
    failures_expected,
    normal,
)
from tests.tuning.references import COUNT, N, P, dense_evidence, dense_mixed, simulate, table


def assert_is_a_maximum(tuned, X, y):
    evidence, slope = dense_evidence(X, y, tuned.prior_cov, tuned.prior_mean, tuned.scale)
    assert tuned.converged and tuned.determined
    assert_close(tuned.log_evidence, evidence)
    assert_close(tuned.fit.log_evidence.sum(), evidence)
    assert np.linalg.eigvalsh(slope).max() < 1e-5 and abs(slope @ tuned.prior_cov).max() < 1e-5
    for change in 0.999, 1.001:
        assert (
            dense_evidence(X, y, tuned.prior_cov, tuned.prior_mean, change * tuned.scale)[0]
            < evidence
        )
        assert (
            dense_evidence(X, y, tuned.prior_cov, change * tuned.prior_mean, tuned.scale)[0]
            < evidence
        )


def test_zero_variance_is_an_optimum():
    tuned = tune_prior(np.ones((2, 1)), [[1, 3], [0, 4], [2, 2]])
    assert_close([tuned.prior_mean[0], tuned.scale], [2, 5 / 3])
    assert tuned.converged and tuned.prior_cov == 0


def test_optimum_of_any_rank_and_size(rng):
    for trial in range(40):
        root = normal(rng, P, trial % 4) * 10.0 ** rng.uniform(-2, 2, (P, 1))
        X, y, beta = simulate(rng, root)
        change = X * (
            rng.random((COUNT, 1, 1)) ** (trial % 3) - 1
        )  # unequally informative problems
        X, y = X + change, y + np.einsum("bnp,bp->bn", change, beta)
        assert_is_a_maximum(tune_prior(X, y), X, y)


def test_complex_data_with_fewer_rows_than_coefficients(rng):
    X, y, _ = simulate(rng, normal(rng, P, P, dtype=complex), 500, 2, np.complex128)
    assert_is_a_maximum(tune_prior(X, y), X, y)


def test_shared_design(rng):
    X = normal(rng, N, P)
    y = (2 + normal(rng, COUNT, P)) @ X.T + normal(rng, COUNT, N)
    y[3, 0] = np.nan
    with pytest.warns(jaxest.EstimationWarning, match="1 NONFINITE.*left out"):
        tuned = tune_prior(X, y)
    good = np.delete(y, 3, axis=0)
    evidence, slope = dense_evidence(X, good, tuned.prior_cov, tuned.prior_mean, tuned.scale)
    assert_close(tuned.log_evidence, evidence)
    assert tuned.excluded == 1 and abs(slope).max() < 1e-5 and not tuned.fit.ok[3]


@pytest.mark.parametrize("prior", ["diagonal", "full"])
def test_units_and_origin_do_not_matter(rng, prior):
    X, y, _ = simulate(rng, normal(rng, P, P))
    change = np.diag([1, 1e-6, 1e7])
    if prior == "full":
        change[0, 1] = 2020e-6
    plain, moved = tune_prior(X, y, prior=prior), tune_prior(X @ change, 1e9 * y, prior=prior)
    assert_close(change @ moved.prior_cov @ change.T / 1e18, plain.prior_cov, 1e-6)
    assert_close(moved.fit.coef @ change.T / 1e9, plain.fit.coef, 1e-6)


def test_weights_gaps_and_a_given_mean(rng):
    X, y, _ = simulate(rng, np.diag([1.0, 0, 1]))
    w = rng.uniform(0.5, 2, y.shape) * (rng.random(y.shape) > 0.15)
    tuned = tune_prior(
        X, np.where(w > 0, y, np.nan), weights=w, prior="isotropic", varying=[2, 0], prior_mean=2
    )

    def evidence(x):
        prior, mean = np.diag(np.exp(x[0]) * np.array([1, 0, 1])), np.array([2, x[1], 2])
        pieces = ((X[i, k], y[i, k], np.diag(np.exp(x[2]) / w[i, k])) for i, k in enumerate(w > 0))
        return sum(dense_lmmse(*piece, prior, mean)["log_evidence"] for piece in pieces)

    best = scipy.optimize.minimize(lambda x: -evidence(x) / COUNT, [0, 2, 0], tol=1e-7)
    assert_close([np.log(tuned.params), tuned.prior_mean[1], np.log(tuned.scale)], best.x, 1e-5)
    assert_close(tuned.log_evidence, -best.fun * COUNT)


@pytest.mark.exhaustive
def test_single_precision_reaches_the_true_prior_on_many_problems(rng):
    root = np.array([[1, 0], [0.5, 0.3]])
    X, y, beta = simulate(rng, root, 1_000_000, 4, np.float32)
    single, double = tune_prior(jnp.asarray(X), y), tune_prior(X.astype(float), y)
    assert single.converged and single.prior_cov.dtype == np.float32
    assert_close(single.prior_cov, double.prior_cov, 1e-6)
    assert_close(double.prior_cov, root @ root.T, 0.01)
    X, y, beta = simulate(rng, root, 5000, 4)
    tuned = jaxest.lmmse(X, y, noise=double.scale, prior=double.prior, prior_mean=double.prior_mean)
    best = jaxest.lmmse(X, y, noise=1, prior=jaxest.Factor(root), prior_mean=[2, 2])
    assert np.mean((tuned.coef - beta) ** 2) < 1.02 * np.mean((best.coef - beta) ** 2)


def test_each_problem_against_bayesian_ridge(rng):
    X = normal(rng, 32, 30, 4)
    y = np.einsum(
        "bnp,bp->bn", X, normal(rng, 32, 4) * np.geomspace(0.5, 1e4, 32)[:, None]
    ) + normal(rng, 32, 30)
    y[0] -= X[0] @ np.linalg.lstsq(X[0], y[0])[0]
    tuned = tune_prior(X, y, pooled=False)
    assert tuned.converged.all() and tuned.params[0] == 0
    assert_close(tuned.fit.log_evidence, tuned.log_evidence)
    for i in range(1, 32):
        zeros = dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0)
        peer = BayesianRidge(**zeros, fit_intercept=False, tol=1e-12, max_iter=3000).fit(X[i], y[i])
        assert_each_close(
            [tuned.params[i], tuned.scale[i]], [1 / peer.lambda_, 1 / peer.alpha_], 1e-6
        )
        assert_close(tuned.fit.coef[i], peer.coef_, 1e-7)


@pytest.mark.parametrize(("prior", "n"), [("isotropic", 3), ("diagonal", 12)])
def test_each_problem_against_a_brute_force_maximum(rng, prior, n):
    """The intercept has no prior, and the isotropic problems have fewer rows than columns."""
    X, y, _ = simulate(rng, np.eye(4), 16, n)
    tuned = tune_prior(X, y, pooled=False, prior=prior, varying=[1, 2, 3])
    assert tuned.converged.all() and np.isinf(tuned.prior_cov[:, 0, 0]).all()
    assert_close(tuned.fit.log_evidence, tuned.log_evidence, 1e-6)
    contrasts = np.linalg.qr(np.ones((n, 1)), mode="complete")[0][:, 1:].T
    for i in range(6):

        def loss(x, i=i):
            prior = np.diag(x[1:] ** 2 * np.ones(3))
            return (
                np.log(n) / 2
                - dense_evidence(
                    contrasts @ X[i, :, 1:], contrasts @ y[i], prior, np.zeros(3), x[0] ** 2
                )[0]
            )

        starts = rng.uniform(0.1, 3, (4, 2 if prior == "isotropic" else 4))
        best = min(scipy.optimize.minimize(loss, start).fun for start in starts)
        assert_close(tuned.log_evidence[i], -best, 1e-6)


def test_stable_spline_prior_on_an_impulse_response(rng):
    lags = np.arange(20)
    X = scipy.linalg.toeplitz(normal(rng, 60), np.zeros(20))
    y = X @ (0.7**lags * np.cos(lags / 2)) + 0.3 * normal(rng, 60)

    def kernel(params, xp=jnp):
        return xp.exp(params[0]) * (1 / (1 + xp.exp(-params[1]))) ** np.maximum.outer(lags, lags)

    tuned = tune_prior(X, y, prior=lambda params: jaxest.Dense(kernel(params)), init=np.zeros(2))
    best = scipy.optimize.minimize(
        lambda x: -dense_evidence(X, y, kernel(x, np), np.zeros(20), np.exp(x[2]))[0], np.zeros(3)
    )
    assert tuned.converged
    assert_close([*tuned.params, np.log(tuned.scale)], best.x, 1e-4)
    assert_matches(
        tuned.fit,
        dense_lmmse(X, y, tuned.scale * np.eye(60), tuned.prior_cov, np.zeros(20)),
        (),
        1e-8,
    )


def test_delay_profile_prior_on_a_radio_channel(rng):
    taps = np.exp(-2j * np.pi * np.outer(np.arange(16), np.arange(4)) / 16)
    channels = normal(rng, 4000, 4, dtype=complex) * np.exp(-np.arange(4) / 3) @ taps.T
    pilots = np.eye(16)[::2]
    y = channels @ pilots.T + 0.2 * normal(rng, 4000, 8, dtype=complex)

    def profile(params):  # the start has a zero that is no maximum
        return jaxest.Factor(taps * params["gain"] * jnp.exp(-np.arange(4) * params["decay"]))

    tuned = tune_prior(pilots, y, prior=profile, init={"gain": 0.0, "decay": 0.0}, prior_mean=0)
    assert tuned.converged and tuned.determined
    assert_close(
        [abs(tuned.params["gain"]), tuned.params["decay"], tuned.scale], [1, 1 / 3, 0.04], 0.03
    )
    with pytest.warns(jaxest.EstimationWarning, match="undetermined"):
        full = tune_prior(pilots, y, noise=0.04)
    assert not full.determined
    np.testing.assert_array_equal(np.isinf(np.diag(full.prior_mean_cov)), np.arange(16) % 2 == 1)


def test_what_the_designs_cannot_tell_apart(rng):
    X, y, _ = simulate(rng, np.eye(P))
    X[::2, :, 1] = X[1::2, :, 2] = 0  # no problem shows the covariance of these two
    with pytest.warns(jaxest.EstimationWarning, match="undetermined"):
        assert not tune_prior(X, y).determined
    assert tune_prior(X, y, prior="diagonal").determined


@pytest.mark.parametrize("method", ["ml", "reml"])
def test_a_full_set_of_dummies_changes_no_prediction(rng, method):
    for _ in range(6):
        d = rng.integers(2, size=(COUNT, N))
        X, y = (
            np.stack([d**0, d, 1 - d], -1) * 1.0,
            normal(rng, COUNT, 1) + d + normal(rng, COUNT, N),
        )
        with pytest.warns(jaxest.EstimationWarning, match="undetermined"):
            tuned = tune_prior(X, y, method=method)
        plain = tune_prior(X[..., :2], y, method=method)
        assert tuned.converged and abs(tuned.fit.coef).max() < 10
        assert_close(tuned.fit.predict(X), plain.fit.predict(X[..., :2]), 1e-5)
        assert_close(tuned.log_evidence, plain.log_evidence)


def test_an_isotropic_prior_on_columns_and_responses_of_any_size(rng):
    X = normal(rng, 32, 30, 4)
    y = X @ [1, 2, -3, 1] + 0.1 * normal(rng, 32, 30)
    X[np.arange(32), :, np.arange(32) % 4] *= np.geomspace(1, 1e20, 32)[:, None]
    if not route.choose(jax.default_backend(), (), False).on_cpu:
        # A library's SVD loses the smallest columns. The result must then say so.
        with failures_expected():
            tuned = tune_prior(X, y, pooled=False)
        held = tuned.converged
        assert held[:14].all()
        assert_close(tuned.log_evidence[held], tuned.fit.log_evidence[held], 1e-5)
        return
    tuned = tune_prior(X, y, pooled=False)
    assert tuned.converged.all() and (tuned.scale < 0.03).all()
    assert_close(tuned.log_evidence, tuned.fit.log_evidence, 1e-9)
    for change in 0.99, 1.01:
        other = jaxest.lmmse(
            X, y, noise=jaxest.Isotropic(tuned.scale), prior=jaxest.Isotropic(change * tuned.params)
        )
        assert (other.log_evidence < tuned.log_evidence).all()
    for size in 1e-100, 1e100:
        assert_each_close(
            tune_prior(X, size * y, pooled=False).params / size**2, tuned.params, 1e-8
        )


def test_a_run_that_does_not_converge_says_so(rng):
    X, y, _ = simulate(rng, np.eye(P))
    with pytest.warns(jaxest.EstimationWarning, match="did not converge"):
        assert not tune_prior(X, y, max_steps=1).converged
    with failures_expected():
        nothing = tune_prior(X, np.nan * y)
    assert not nothing.converged and np.isnan(nothing.prior_cov).all() and nothing.excluded == COUNT


def written(params):
    return jaxest.Diagonal(jnp.exp(params))


def more(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("layout", "arguments"),
    [
        ("batch", {}),
        more("table", {"varying": [1, 0], "method": "reml"}),
        more("batch", {"pooled": False, "varying": [0, 1]}),
        more("short", {"varying": [0], "prior": "isotropic", "prior_mean": 1.0}),
        more("shared", {"varying": [0, 1], "method": "reml", "prior": "diagonal"}),
        more("complex", {"varying": [0, 1], "method": "reml"}),
        more("batch", {"varying": [0, 1], "prior": written, "init": np.zeros(2), "noise": 1.0}),
        more("batch", {"pooled": False, "prior": "diagonal"}),
    ],
)
def test_derivative_in_the_data(rng, layout, arguments):
    """Under vmap and jit with x64 off, against differences in double precision."""
    X, y, _ = simulate(rng, np.eye(3) + 0.5, 16, 8, complex if layout == "complex" else float)
    if layout == "table":
        X, y, groups = table(rng, 30, (1, 7), 7, 2)
        arguments = arguments | {"groups": groups}
    elif layout == "short":
        X, y, _ = simulate(rng, np.eye(6, 1), 16, 3)
    X = X[0] if layout == "shared" else X
    dX, dy = (normal(rng, *a.shape, dtype=a.dtype) for a in (X, y))
    y.flat[0], mix = np.nan, normal(rng, X.shape[-1])

    def total(t):
        tuned = tune_prior(X + t * dX, y + t * dy, **arguments)
        xp, fit = np if isinstance(tuned.scale, np.ndarray) else jnp, tuned.fit
        parts = tuned.params, tuned.prior_mean, tuned.prior_mean_cov, tuned.scale
        parts += tuned.log_evidence, fit.coef * mix, fit.stderr * mix, fit.rss
        return xp.stack([xp.where(xp.isnan(part), 0, part).real.sum() for part in parts])

    with failures_expected():
        expected = [(total(t + 1e-3) - total(t - 1e-3)) / 2e-3 for t in (0, 0.1)]
    found = jax.jit(jax.vmap(jax.jacrev(total)))(jnp.array([0, 0.1]))
    assert_each_close(found, expected, rtol=1e-3, atol=2e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("pooled", [True, False])
def test_failed_problems_leave_the_gradient_of_the_others(rng, pooled):
    """They share a design, a stated noise and, in a pool, a prior."""
    X, y, _ = simulate(rng, np.eye(3) + 0.5, 16, 8)
    X, mean, dX = X[0], normal(rng, 16, 3), normal(rng, 8, 3)
    y[0, 0], y[1, 0], mean[2, 0] = np.nan, np.inf, np.nan

    def total(t, first):
        tuned = tune_prior(
            X + t * dX, y[first:], noise=1 + t, prior_mean=mean[first:], pooled=pooled
        )
        xp = np if isinstance(tuned.scale, np.ndarray) else jnp
        return xp.nansum(tuned.log_evidence) + tuned.fit.coef[3 - first :].sum()

    expected = (total(1e-4, 3) - total(-1e-4, 3)) / 2e-4
    assert_each_close(jax.jit(jax.grad(total), static_argnums=1)(0.0, 0), expected, rtol=1e-3)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("sizes", [(1, 6), (9, 14)])  # shorter than the common columns, and longer
@pytest.mark.parametrize("given", [None, 0.5])
def test_common_columns_against_the_dense_model(rng, dtype, sizes, given):
    X, y, groups = table(rng, 25, sizes, 8, 2, dtype)
    X, w, noise = X[:, ::-1], rng.uniform(0.5, 2, len(y)), rng.uniform(0.5, 2, 25)
    arguments = {"varying": [7, 6], "method": "reml", "prior_mean": given}
    arguments |= {} if given is None else {"noise": jaxest.Isotropic(noise)}
    tuned = tune_prior(X, y, groups=groups, weights=w, **arguments)
    variances = tuned.scale / w * (1 if given is None else noise[groups])
    means = (slice(None), 0) if given is None else (slice(6), given * (np.arange(8) >= 6))
    true = dense_mixed(X, y, groups, tuned.prior_cov, variances, *means)
    assert tuned.converged and tuned.determined
    for change in 0.99, 1.01:
        assert (
            dense_mixed(X, y, groups, change * tuned.prior_cov, variances, *means).evidence
            < true.evidence
        )

    # The same as a batch, whose gaps hold anything.
    index = np.array([np.resize(np.flatnonzero(groups == g), sizes[1] - 1) for g in range(25)])
    gaps = np.arange(sizes[1] - 1) >= np.bincount(groups)[:, None]
    batch = tune_prior(
        X[index], np.where(gaps, np.nan, y[index]), weights=w[index], nan_policy="omit", **arguments
    )
    for own in tuned, batch:
        assert_close(own.log_evidence, true.evidence)
        assert_close(own.prior_mean, true.mean, 1e-6)
        assert_close(own.prior_mean_cov, true.M, 1e-6)
        assert_close(own.fit.coef, true.coef, 1e-6)
        assert_close(own.fit.cov, true.cov, 1e-6)
        assert_close(own.fit.stderr**2, true.cov.diagonal(0, 1, 2).real, 1e-6)
        residuals = y - (X * true.coef[groups]).sum(1)
        assert_close(own.fit.rss, np.bincount(groups, abs(residuals) ** 2 / variances), 1e-6)


def test_faults_in_a_table_of_short_groups(rng):
    X, y, groups = table(rng, 40, (2, 5), 8, 1)
    w, first = np.ones(len(y)), np.unique(groups, return_index=True)[1]
    X[first[0], 5], y[first[1]], w[first[2]], w[groups == 3] = np.inf, np.nan, -1, 0
    with pytest.warns(jaxest.EstimationWarning, match="left out"):
        tuned = tune_prior(X, y, groups=groups, weights=w, varying=[0])
    clean = tune_prior(X[groups > 3], y[groups > 3], groups=groups[groups > 3], varying=[0])
    assert tuned.excluded == 4 and tuned.fit.status[:4].tolist() == [3, 3, 4, 0]
    assert_close(tuned.log_evidence, clean.log_evidence)
    assert_close(tuned.fit.coef[3:], [clean.prior_mean, *clean.fit.coef], 1e-7)


def test_memory_follows_the_table(rng):
    X, y, groups = table(rng, 2000, (2, 5), 150, 1)
    tune_prior(X[:500, :9], y[:500], groups=groups[:500] % 200, varying=[0])
    tracemalloc.start()
    tuned = tune_prior(X, y, groups=groups, varying=[0])
    assert np.isfinite(tuned.fit.stderr).all() and tuned.contrast(np.eye(150)).dof.min() > 1000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * X.nbytes  # a triangle per group would be 50 times the table


def test_a_group_that_was_not_seen_gets_the_prior(rng):
    X, y, groups = table(rng, 20, (3, 9), 3, 2)
    tuned = tune_prior(X, y, groups=groups, varying=[0, 1], min_nobs=2)
    rows, labels, fit = X[:3], [99, 4, -1], tuned.fit
    means, covs = (
        np.array([new, seen[4], new])
        for new, seen in [
            (tuned.prior_mean, fit.coef),
            (tuned.prior_cov + tuned.prior_mean_cov, fit.cov),
        ]
    )
    assert_close(fit.predict(rows, groups=labels), (rows * means).sum(1))
    assert_close(fit.predict_var(rows, groups=labels), np.einsum("mi,mij,mj->m", rows, covs, rows))
    with pytest.raises(ValueError, match="not among"):
        tune_prior(X, y, groups=groups % 3, pooled=False).fit.predict(rows, groups=labels)


def test_draws_have_the_errors_of_the_mean(rng):
    X, y, groups = table(rng, 6, (3, 9), 3, 1)
    fit = tune_prior(X[:, ::-1], y, groups=groups, varying=[2]).fit
    draws = fit.sample(jax.random.key(0), 20_000)
    assert_close(draws.mean(0), fit.coef, 0.02)
    assert_close(np.cov(draws[:, 1].T), fit.cov[1], 0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pooled": True}, "at least two problems"),
        ({"prior": "full"}, "cannot determine a full prior"),
        ({"prior": "dense"}, "'isotropic', 'diagonal', 'full'"),
        ({"prior": jaxest.Isotropic}, "init="),
        ({"prior": lambda x: jnp.eye(2), "init": 0.0}, r"Dense\(matrix\)"),
        ({"varying": [0, 2]}, "from 0 to 1"),
        ({"method": "REML"}, "'ml', 'reml'"),
    ],
)
def test_wrong_calls(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tune_prior(np.eye(2), np.ones(2), **arguments)
