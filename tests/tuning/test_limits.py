"""Degenerate and extreme data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxest
from jaxest import tune_prior
from tests.references import assert_close, failures_expected, normal
from tests.tuning.references import simulate, table


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("sizes", [(1, 4), (8, 12)])
@pytest.mark.parametrize("factor", [1, 7.3])
def test_a_dependent_common_column_changes_nothing(rng, dtype, sizes, factor):
    X, y, groups = table(rng, 60, sizes, 3, 1)
    X[:, 2] = groups % 2
    X, y = np.column_stack([X, factor * (1 - X[:, 2])]).astype(dtype), y.astype(dtype)
    arguments, tolerance = (
        {"groups": groups, "varying": [0], "method": "reml"},
        1e-4 if dtype == "f4" else 1e-6,
    )
    with pytest.warns(jaxest.EstimationWarning, match="undetermined"):
        tuned = tune_prior(X, y, **arguments)
    plain = tune_prior(X[:, :3], y, **arguments)
    assert tuned.converged and np.isinf(tuned.fit.stderr[0]).tolist() == [True, False, True, True]
    for name in "params", "scale", "log_evidence":
        assert_close(getattr(tuned, name), getattr(plain, name), tolerance)
    for name in "predict", "predict_var":
        expected = getattr(plain.fit, name)(X[:, :3], groups=groups)
        assert_close(getattr(tuned.fit, name)(X, groups=groups), expected, tolerance)
    ours, expected = tuned.contrast([0, 0, 1, -factor]), plain.contrast([0, 0, 1])
    assert_close([*ours, ours.dof], [*expected, expected.dof], 10 * tolerance)
    assert np.isinf(tuned.contrast([0, 0, 1, 0]).stderr)


@pytest.mark.parametrize("prior", ["isotropic", "diagonal"])
def test_dependent_columns_without_a_prior(rng, prior):
    X, y, _ = simulate(rng, np.eye(4), 3, 15)
    more = np.concatenate([X, 3 * X[..., :1] - X[..., 1:2]], -1)
    tuned, plain = (tune_prior(A, y, pooled=False, varying=[2, 3], prior=prior) for A in (more, X))
    assert_close(tuned.params, plain.params, 1e-6)
    assert_close(tuned.log_evidence, plain.log_evidence)
    assert_close(tuned.fit.predict(more), plain.fit.predict(X), 1e-6)


@pytest.mark.parametrize("p", [2, 16, 17, 40])
@pytest.mark.parametrize("prior", ["full", "diagonal", "isotropic"])
def test_a_prior_that_is_like_noise_is_undetermined(rng, p, prior):
    y = 2 * normal(rng, 300, p)
    with pytest.warns(jaxest.EstimationWarning, match="undetermined"):
        assert not tune_prior(np.eye(p), y, prior=prior).determined
    assert tune_prior(np.eye(p), y, prior=prior, noise=1).determined
    if prior != "full":
        with pytest.warns(jaxest.EstimationWarning, match="undetermined"):
            assert not tune_prior(np.eye(p), y[0], prior=prior).determined


@pytest.mark.parametrize("p", [4, 18])
def test_a_full_prior_needs_as_many_products_as_entries(rng, p):
    """Each design has one row, so it shows one number."""
    needed = p * (p + 1) // 2
    for count in needed - 1, 2 * needed:
        with failures_expected():
            tuned = tune_prior(
                normal(rng, count, 1, p), normal(rng, count, 1), noise=1, max_steps=1
            )
        assert tuned.determined == (count > needed)


@pytest.mark.parametrize("ratio", [1e9, 1e14, 1e18])
@pytest.mark.parametrize("rank", [1, 2])
def test_a_nearly_singular_prior_far_above_the_noise(rng, ratio, rank):
    root = normal(rng, 3, rank) * ratio**0.5
    X, y, beta = simulate(rng, root)
    tuned = tune_prior(X, y)
    assert tuned.converged and abs(tuned.scale - 1) < 0.15
    assert_close(tuned.prior_cov, np.cov(beta.T, bias=True), 1e-4)
    assert abs(((tuned.fit.coef - beta) / tuned.fit.stderr).std() - 1) < 0.2


@pytest.mark.parametrize("rank", [0, 1, 3])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_data_without_noise(rng, rank, dtype):
    X, _, beta = simulate(rng, normal(rng, 3, rank))
    with failures_expected():
        tuned = tune_prior(X.astype(dtype), (X * beta[:, None]).sum(-1).astype(dtype))
    tolerance = np.finfo(dtype).eps ** 0.5
    assert (
        tuned.scale < tolerance**3 and abs(tuned.prior_cov - np.cov(beta.T, bias=True)).max() < 1e-3
    )
    assert_close(tuned.fit.coef, beta, tolerance)


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("prior", ["isotropic", "diagonal"])
@pytest.mark.parametrize("value", [0, 5])
def test_a_constant_response(rng, pooled, prior, value):
    X, y, _ = simulate(rng, np.eye(3), 8)
    tuned = tune_prior(X, 0 * y + value, pooled=pooled, prior=prior, varying=[1, 2])
    assert tuned.converged.all() and (tuned.scale < 1e-25).all() and (tuned.params < 1e-25).all()
    assert abs(tuned.fit.coef - [value, 0, 0]).max() < 1e-12 and tuned.fit.stderr.max() < 1e-12
    assert not pooled or tuned.contrast([0, 1, 0]).pvalue == 1


@pytest.mark.parametrize("pooled", [True, False])
def test_designs_that_show_nothing(rng, pooled):
    y = normal(rng, 5, 4)
    with pytest.warns(jaxest.EstimationWarning, match="undetermined"):
        tuned = tune_prior(np.zeros((4, 2)), y, pooled=pooled)
    assert (tuned.prior_cov == 0).all() and (tuned.fit.coef == 0).all()
    assert_close(tuned.scale, (y**2).mean(None if pooled else 1))


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("unit", [1e-25, 1e-19, 1e-15, 1e25])
def test_single_precision_in_extreme_units(rng, pooled, unit):
    X, y, _ = simulate(rng, np.eye(3), 40, 12, np.float32)
    plain = tune_prior(X, y, pooled=pooled)
    if unit == 1e-15:
        tuned = tune_prior(X, y * unit, pooled=pooled)
        assert_close(tuned.scale / unit**2, plain.scale, 1e-5)
    else:
        with pytest.warns(jaxest.EstimationWarning, match="beyond the range of float32"):
            tuned = tune_prior(X, y * unit, pooled=pooled)
        assert not tuned.converged.all()
    assert_close(tuned.fit.coef / unit, plain.fit.coef, 1e-5)
    assert_close(tuned.fit.stderr / unit, plain.fit.stderr, 1e-5)


@pytest.mark.parametrize("xp", [np, jnp])
@pytest.mark.parametrize("scale", [1e-40, 1e-60])
def test_a_stated_scale_beyond_single_precision(xp, scale):
    with failures_expected():
        fit = jaxest.lse(xp.ones((4, 1), "f4"), xp.ones(4, "f4"), scale=scale)
    assert not fit.ok and np.isnan(fit.stderr).all()


@pytest.mark.parametrize("method", ["ml", "reml"])
@pytest.mark.parametrize("count", [2, 6])
def test_a_mean_that_fits_every_group_leaves_the_prior_open(rng, method, count):
    groups = np.arange(count).repeat(20)
    X, y = np.eye(count)[groups], 3 * normal(rng, count)[groups] + normal(rng, len(groups))
    X[:, 0] = 1
    with pytest.warns(jaxest.EstimationWarning, match="undetermined"):
        assert not tune_prior(X, y, groups=groups, varying=[0], method=method).determined
    assert tune_prior(X[:, :-1], y, groups=groups, varying=[0], method=method).determined


def test_a_sample_of_a_large_pool_does_not_pass_for_it(rng):
    X = np.linalg.qr(normal(rng, 1000, 3, 3))[0]
    with pytest.warns(jaxest.EstimationWarning, match="undetermined"):
        assert not tune_prior(X, 2 * normal(rng, 1000, 3)).determined


def test_a_function_from_far_off_and_as_it_changes(rng):
    (X, y, _), units = simulate(rng, np.eye(3), 40), np.ones(3)

    def prior(params):
        return jaxest.Diagonal(jnp.exp(params) * units)

    best = tune_prior(X, y, prior="diagonal")
    for units[:] in [1, 1, 1], [1e-12, 1e-12, 1e-12], [1, 1e-10, 1]:
        tuned = tune_prior(X, y, prior=prior, init=np.zeros(3))
        assert tuned.converged
        assert_close(np.exp(tuned.params) * units, best.params, 1e-5)


def test_a_function_that_can_be_invalid(rng):
    X, y = normal(rng, 40, 6, 3), normal(rng, 40, 6)
    with failures_expected():
        assert np.isfinite(
            tune_prior(X, y, prior=jaxest.Diagonal, init=np.ones(3)).conf_int()
        ).all()
    with pytest.raises(ValueError, match="semidefinite"):
        tune_prior(X, y, prior=jaxest.Diagonal, init=-np.ones(3))


@pytest.mark.exhaustive
def test_a_function_that_closes_over_a_traced_value(rng):
    X, y, _ = simulate(rng, np.eye(3), 40)

    def evidence(s, y):
        prior = lambda x: jaxest.Diagonal(jnp.exp(x) * s ** jnp.arange(3))  # noqa: E731
        return tune_prior(X.astype(y.dtype), y, prior=prior, init=0.0).log_evidence

    expected = (evidence(0.801, y) - evidence(0.799, y)) / 0.002
    assert_close(jax.grad(evidence)(0.8, jnp.asarray(y)), expected, 1e-3)
    with pytest.raises(TypeError, match="pass y as a JAX array"):
        jax.grad(evidence)(0.8, y)
