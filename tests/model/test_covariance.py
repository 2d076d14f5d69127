"""Every covariance type, in both of its roles, against the dense formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxest
from jaxest import AR, Dense, Diagonal, Factor, Isotropic, Precision, Status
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

pytestmark = pytest.mark.usefixtures("each_route")
KINDS = ["isotropic", "diagonal", "dense", "factor", "precision", "ar"]


def covariance(kind, rng, batch, size, dtype):
    """A covariance of that kind, and its matrices."""
    if kind in ("isotropic", "diagonal"):
        var = rng.uniform(0.5, 2, (*batch, 1 if kind == "isotropic" else size))
        return Isotropic(var[..., 0]) if kind == "isotropic" else Diagonal(var), var[
            ..., None
        ] * np.eye(size)
    if kind == "ar":
        roots = (
            0.6 * np.exp(2j * np.pi * rng.random((*batch, 2)))
            if dtype == np.complex128
            else np.array([0.7, -0.4])
        )
        coefs = np.stack([roots.sum(-1), -roots.prod(-1)], axis=-1)
        response = [np.zeros(batch), np.ones(batch)]
        for _ in range(200 + size):
            response.append(coefs[..., 0] * response[-1] + coefs[..., 1] * response[-2])
        lags = np.subtract.outer(range(size), range(-200, size)).clip(-1)
        L = np.stack(response, axis=-1)[..., lags + 1]
        return AR(coefs, 2.0), 2 * L @ L.conj().mT
    if kind == "factor":
        L = normal(rng, *batch, size, size + 2, dtype=dtype)
        return Factor(L), L @ L.conj().mT
    matrix = definite(rng, *batch, size, dtype=dtype)
    return Dense(matrix) if kind == "dense" else Precision(np.linalg.inv(matrix)), matrix


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("kind", KINDS)
def test_dense_equivalence(rng, kind, dtype):
    """Complex data gets a covariance and gaps per problem, real data a shared covariance."""
    count, n, p = 16, 7, 2
    batch = (count,) if dtype == np.complex128 else ()
    X, y, mean = (normal(rng, *shape, dtype=dtype) for shape in [(n, p), (count, n), (count, p)])
    (noise, S), (prior, P) = (covariance(kind, rng, batch, size, dtype) for size in (n, p))
    kept = rng.permuted(np.broadcast_to(np.arange(n) < 5, (*batch, n)), axis=-1)
    y = np.where(kept, y, np.nan)
    gls = jaxest.wls(X, y, noise=noise, where=kept)
    posterior = jaxest.lmmse(X, y, noise=noise, prior=prior, prior_mean=mean, where=kept)
    for i in range(count):
        own = i if batch else ()
        rows = X[kept[own]], y[i, kept[own]], S[own][np.ix_(kept[own], kept[own])]
        assert_matches(gls, dense_gls(*rows), i)
        about_mean = dense_gls(np.ones((5, 1)), *rows[1:])["rss"]
        assert_close(gls.r2[i], 1 - gls.rss[i] / about_mean)
        assert_matches(posterior, dense_lmmse(*rows, P[own], mean[i]), i)


@pytest.mark.parametrize("kind", ["diagonal", "dense", "factor"])
def test_singular_prior(rng, kind):
    X, y, mean = normal(rng, 16, 2, 4), normal(rng, 16, 2), normal(rng, 4)
    L = (
        np.diag([1.0, 0, 2, 0])
        if kind == "diagonal"
        else normal(rng, 4, 2) * [[1e-3], [1], [1e3], [1]]
    )
    prior = {"diagonal": Diagonal(np.diag(L @ L.T)), "dense": Dense(L @ L.T), "factor": Factor(L)}[
        kind
    ]
    fit = jaxest.lmmse(X, y, noise=0.3, prior=prior, prior_mean=mean)
    for i in range(16):
        assert_matches(fit, dense_lmmse(X[i], y[i], 0.3 * np.eye(2), L @ L.T, mean), i, 1e-7)


@pytest.mark.parametrize("kind", ["diagonal", "dense", "precision"])
def test_flat_direction_is_integrated_against_unit_density(rng, kind):
    X, y, mean = normal(rng, 16, 6, 3), normal(rng, 16, 6), normal(rng, 3)
    P, flat = np.diag([0, 1.0, 2]), np.eye(3)[0]
    if kind == "precision":
        rotation = np.linalg.qr(normal(rng, 3, 3))[0]
        P, flat = rotation @ P @ rotation.T, rotation[:, 0]
        prior = Precision(np.linalg.pinv(P, rtol=1e-10, hermitian=True))
    else:
        prior = Diagonal([np.inf, 1, 2]) if kind == "diagonal" else Dense(np.diag([np.inf, 1, 2]))
    fit = jaxest.lmmse(X, y, noise=0.3, prior=prior, prior_mean=mean)
    for i in range(16):
        expected = dense_lmmse(X[i], y[i], 0.3 * np.eye(6), P + 1e7 * np.outer(flat, flat), mean)
        assert_close(fit.coef[i], expected["coef"], 1e-5)
        assert_close(
            fit.log_evidence[i], expected["log_evidence"] + np.log(2 * np.pi * 1e7) / 2, 1e-6
        )


@pytest.mark.parametrize("form", ["narrow", "wide"], indirect=True)
def test_improper_posterior_and_no_rows(rng, form):
    X, y = normal(rng, 3, 6, 3), normal(rng, 3, 6)
    X[..., 1] = X[..., 0]
    var = np.array([[np.inf, np.inf, 2], [1, 4, 2], [np.inf, 1, 1]])
    where = np.array([[True], [False], [False]]).repeat(6, axis=1)
    with failures_expected():
        fit = jaxest.lmmse(X, y, noise=1, prior=Diagonal(var), prior_mean=[0, 0, 3], where=where)
    assert fit.status.tolist() == [Status.RANK_DEFICIENT, Status.OK, Status.NO_DATA]
    merged = jaxest.lmmse(
        X[0, :, 1:], y[0], noise=1, prior=Diagonal([np.inf, 2]), prior_mean=[0, 3]
    )
    assert_close(fit.coef[0], merged.coef[[0, 0, 1]] / [2, 2, 1])
    assert_close(fit.stderr[0], [np.inf, np.inf, merged.stderr[1]])
    assert_matches(fit, {"coef": [0, 0, 3], "cov": np.diag(var[1]), "log_evidence": 0}, 1)


@pytest.mark.parametrize("form", ["narrow", "wide"], indirect=True)
def test_a_proper_prior_is_never_deficient(form):
    for noise in 1e-10, 1e-40:
        fit = jaxest.lmmse([[1, 1]], [3], noise=noise, prior=1)
        assert_matches(fit, {"coef": [1.5, 1.5], "cov": [[0.5, -0.5], [-0.5, 0.5]]}, (), 1e-9)
        assert fit.ok


@pytest.mark.parametrize("form", ["narrow", "wide"], indirect=True)
def test_invalid_matrices_fail_alone(form):
    matrices = [np.eye(2), [[1, 2], [2, 1]], [[1, 0.5], [0, 1]], [[1, np.nan], [np.nan, 1]]]
    matrices += [[[1e-20, 2e-10], [2e-10, 1]], [[1, 1e-12], [0, 1]], np.ones((2, 2))]
    bad, nan = Status.INVALID_COVARIANCE, Status.NONFINITE
    with failures_expected():
        as_prior = jaxest.lmmse(np.eye(2), [1, 2], noise=1, prior=Dense(matrices))
        as_noise = jaxest.wls(np.eye(2), [1, 2], noise=Dense(matrices))
        scalars = jaxest.wls(np.eye(2), [1, 2], noise=Isotropic([1, 0, -1, np.nan]))
    assert as_prior.status.tolist() == [0, bad, bad, nan, bad, 0, 0]
    assert as_noise.status.tolist() == [0, bad, bad, nan, bad, 0, bad]
    assert scalars.status.tolist() == [0, bad, bad, nan]
    for fit in as_prior, as_noise, scalars:
        np.testing.assert_array_equal(np.isnan(fit.coef).all(1), ~fit.ok)
        np.testing.assert_array_equal(np.isnan(fit.mse), ~fit.ok)


@pytest.mark.parametrize(
    ("kind", "dtype"), [("diagonal", "f8"), ("dense", "c16"), ("factor", "f8")]
)
@pytest.mark.parametrize("form", ["wide"], indirect=True)
def test_far_more_coefficients_than_rows(rng, form, kind, dtype):
    n, p = 4, 40
    X, y, mean, new = (normal(rng, *s, dtype=dtype) for s in [(n, p), (3, n), (p,), (2, p)])
    prior, P = covariance(kind, rng, (), p, dtype)
    var = np.array([0.5, 1, np.inf, 2])
    fit = jaxest.lmmse(X, y, noise=Diagonal(var), prior=prior, prior_mean=mean)
    expected = dense_lmmse(X[[0, 1, 3]], y[2, [0, 1, 3]], np.diag([0.5, 1, 2]), P, mean)
    assert_matches(fit, expected | {"stderr": np.sqrt(np.diag(expected["cov"]).real), "nobs": 3}, 2)
    assert_close(fit.predict_var(new)[2], np.diag(new @ expected["cov"] @ new.conj().T).real)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("n", [6, 20, 70])
def test_singular_noise_is_found(rng, dtype, n):
    U, X = normal(rng, 40, n, n - 1, dtype=dtype), normal(rng, n, 1, dtype=dtype)
    centring = (np.eye(n) - 1 / n).astype(dtype)
    with failures_expected():
        for noise in Dense(U @ U.mT), Factor(U), Dense(centring), Precision(centring):
            assert (jaxest.wls(X, X[:, 0], noise=noise).status == Status.INVALID_COVARIANCE).all()
    barely = np.ones((n, n), dtype) + 100 * np.finfo(dtype).eps * np.eye(n, dtype=dtype)
    assert jaxest.wls(X, X[:, 0], noise=Dense(barely)).ok


def test_wide_problem_forms_no_square_matrix():
    X = jax.ShapeDtypeStruct((10, 20_000), jnp.float32)

    def estimate(X):
        fit = jaxest.lmmse(X, X[:, 0], noise=1, prior=Diagonal(X[0] ** 2))
        return fit.coef, fit.stderr, fit.log_evidence

    assert jax.jit(estimate).lower(X).compile().memory_analysis().temp_size_in_bytes < 50e6


def test_jit_tells_the_types_apart():
    identity = jax.jit(lambda covariance: covariance)
    for kind in Dense, Precision, Factor, Diagonal, Isotropic:
        assert type(identity(kind(np.eye(2)))) is kind


def test_autoregressive_noise_on_a_long_series(rng):
    n, coefs = 100_000, np.array([[0.5, 0.2], [-0.9, 0], [1.0, 0], [0.5, 0.6]])
    X, y = normal(rng, n, 2), normal(rng, n)
    with failures_expected():
        fit = jaxest.wls(X, y, noise=AR(coefs))
    assert fit.status.tolist() == [Status.OK] * 2 + [Status.INVALID_COVARIANCE] * 2
    A = np.column_stack([X, y])
    A = np.vstack([np.sqrt(1 - 0.81) * A[0], A[1:] + 0.9 * A[:-1]])
    coef, rss, *_ = np.linalg.lstsq(A[:, :2], A[:, 2])
    assert_matches(fit, {"coef": coef, "scale": rss[0] / (n - 2)}, 1)


def test_one_design_under_many_autoregressive_filters(rng):
    X, y = line(normal(rng, 30, dtype=complex)), normal(rng, 16, 30)
    noise, S = covariance("ar", rng, (16,), 30, np.complex128)
    fit = jaxest.wls(X, y, noise=noise)
    for i in range(16):
        about_mean = dense_gls(X[:, :1], y[i], S[i])["rss"]
        assert_matches(
            fit, dense_gls(X, y[i], S[i]) | {"dof": 28, "r2": 1 - fit.rss[i] / about_mean}, i
        )


def test_many_problems_with_matrices_of_their_own(rng):
    """Large enough for jaxlib to spread each factorisation over its threads."""
    count, n, p = 4000, 16, 8
    X, y, S, P = (
        normal(rng, count, n, p),
        normal(rng, count, n),
        definite(rng, count, n),
        definite(rng, count, p),
    )
    fit = jaxest.lmmse(jnp.asarray(X), y, noise=Dense(S), prior=Dense(P))
    assert_matches(fit, dense_lmmse(X[-1], y[-1], S[-1], P[-1], np.zeros(p)), -1, 1e-4)
