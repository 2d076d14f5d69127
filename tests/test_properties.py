"""Identities that hold for any data."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxest
from tests.references import assert_close, assert_matches, failures_expected, line, normal

COUNT, N, P = 16, 12, 3


@st.composite
def problems(draw):
    """Weighted problems, some of them ill-conditioned."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    X = normal(rng, COUNT, N, P)
    X[..., 0] = 1
    X[..., 1] += draw(st.sampled_from([0, 3, 2000])) * (
        rng.random((COUNT, 1)) < draw(st.floats(0, 1))
    )
    return rng, X, normal(rng, COUNT, N), rng.uniform(0.1, 10, (COUNT, N))


def members(fit, names=("coef", "stderr", "rss", "dof")):
    return {name: getattr(fit, name) for name in names}


@given(problems(), st.lists(st.floats(-100, 100), min_size=P, max_size=P))
def test_scaling_columns(problem, exponents):
    _, X, y, w = problem
    scales = 10.0 ** np.array(exponents)
    plain, scaled = jaxest.wls(X, y, weights=w), jaxest.wls(X * scales, y, weights=w)
    assert_close(scaled.coef * scales, plain.coef)
    assert_close(scaled.stderr * scales, plain.stderr)
    assert_close(scaled.cond, plain.cond)


@given(problems(), st.permutations(range(N)))
def test_permuting_rows(problem, order):
    _, X, y, w = problem
    permuted = jaxest.wls(X[:, order], y[:, order], weights=w[:, order])
    assert_matches(permuted, members(jaxest.wls(X, y, weights=w)))


@given(problems(), st.sampled_from([np.nan, np.inf, 1e300, -1.0]), st.booleans())
def test_masking_is_deleting(problem, garbage, shared):
    rng, X, y, w = problem
    X, kept = X[0] if shared else X, rng.permutation(N) < 8
    deleted = jaxest.wls(X[..., kept, :], y[:, kept], weights=w[:, kept])
    X[..., ~kept, 1:] = y[:, ~kept] = w[:, ~kept] = garbage
    assert_matches(
        jaxest.wls(X, y, weights=w, where=kept), members(deleted, ("coef", "stderr", "r2"))
    )


@given(problems())
def test_a_batch_is_a_loop(problem):
    rng, X, y, w = problem
    X[1, :, 2], y[2, 0], w[3, 5], w[4], X[5, 0, 0] = X[1, :, 0], np.nan, -1, 0, np.inf
    with failures_expected():
        batch = jaxest.wls(X, y, weights=w)
        for i in range(COUNT):
            single = jaxest.wls(X[i], y[i], weights=w[i])
            expected = members(single, ("coef", "stderr", "rss", "status"))
            assert_matches(batch, expected, i, 1e-9, nan=2 <= i <= 5)
    assert batch.status[:7].tolist() == [0, 1, 3, 4, 2, 3, 0]


@pytest.mark.parametrize(
    "prior",
    [
        jaxest.Diagonal([np.inf, 0.0, 2.0]),
        jaxest.Factor([[1.0, 0], [2, 1], [-1, 3]]),
        jaxest.Precision([[1.0, -1, 0], [-1, 1, 0], [0, 0, 4]]),
    ],
    ids=lambda prior: type(prior).__name__,
)
@given(problems())
def test_a_posterior_and_its_draws_do_not_depend_on_the_batch(prior, problem):
    _, X, y, w = problem
    settings = {"noise": 0.5, "prior": prior, "prior_mean": [1.0, 0, -2]}
    batch = jaxest.lmmse(X, y, weights=w, **settings)
    for i in range(0, COUNT, 5):
        single = jaxest.lmmse(X[i], y[i], weights=w[i], **settings)
        assert_matches(batch, members(single, ("coef", "cov", "rss", "log_evidence")), i, 1e-8)
        alone = jax.tree.map(lambda x, i=i: x[i if len(x) > 1 else 0], batch)
        assert_close(*(fit.sample(jax.random.key(0)) for fit in (alone, single)), 1e-7)


@given(problems())
def test_a_flat_prior_is_wls(problem):
    _, X, y, w = problem
    flat = jaxest.lmmse(X, y, noise=jaxest.Diagonal(1 / w), prior=np.inf)
    assert_matches(flat, members(jaxest.wls(X, y, weights=w, scale=1)))


@pytest.mark.parametrize(
    ("designs", "responses", "weights"),
    [((3, 1), (3, 9), (3, 1)), ((2,), (9, 1), ()), ((3, 1), (2,), (3, 2)), ((), (), (5, 4))],
)
def test_broadcasting(rng, designs, responses, weights):
    X, y, w = normal(rng, *designs, 6, 2), normal(rng, *responses, 6), rng.random((*weights, 6))
    batch = np.broadcast_shapes(designs, responses, weights)
    root = np.broadcast_to(np.sqrt(w), (*batch, 6))[..., None]
    inverse = np.linalg.pinv(root * X)
    with jax.enable_x64(True):
        for convert in np.asarray, jax.numpy.asarray:
            fit = jaxest.wls(convert(X), y, weights=w, scale=1)
            assert_close(fit.coef, (inverse @ (root * y[..., None]))[..., 0])
            assert_close(fit.cov, inverse @ inverse.mT)
            assert fit.nobs.shape == fit.cond.shape == batch


@pytest.mark.parametrize("p", [3, 22])
def test_one_design_with_few_responses(rng, p):
    X, y = normal(rng, 1500, p) + 5, normal(rng, 3, 1500)
    assert_close(jaxest.lse(X, y).coef, np.linalg.lstsq(X, y.T)[0].T)


def test_one_design_and_mask_under_many_priors(rng):
    X, y, kept = line(rng.uniform(1990, 2030, 12)), normal(rng, 20, 12), np.arange(12) > 2
    var = 10.0 ** rng.uniform(0, 6, 20)
    fit = jaxest.lmmse(X, y, noise=1, prior=jaxest.Isotropic(var), where=kept)
    for i in range(20):
        stacked = np.vstack([X[kept], np.eye(2) / np.sqrt(var[i])]), np.r_[y[i, kept], 0, 0]
        assert_close(fit.coef[i], np.linalg.lstsq(*stacked)[0], 1e-9)
