import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxest
from tests.references import assert_close, failures_expected, line, normal


def test_scale_is_estimated_stated_or_one(rng):
    X, y, var = normal(rng, 9, 2), normal(rng, 9), rng.uniform(1, 2, 9)
    noise, unit = jaxest.Diagonal(var), np.linalg.inv(X.T / var @ X)
    estimated = jaxest.wls(X, y, weights=1 / var)
    assert_close(estimated.scale, np.sum((y - X @ estimated.coef) ** 2 / var) / 7)
    for fit, scale in [
        (estimated, estimated.scale),
        (jaxest.wls(X, y, noise=noise, scale="estimate"), estimated.scale),
        (jaxest.wls(X, y, noise=noise), 1),
        (jaxest.wls(X, y, noise=noise, scale=3), 3),
    ]:
        assert_close(fit.scale, scale)
        assert_close(fit.cov, scale * unit)
    assert_close(jaxest.wls(X, y, noise=4, scale="estimate").cov, jaxest.lse(X, y).cov)


def test_no_degrees_of_freedom():
    fit = jaxest.lse(np.eye(2), [1, 2])
    assert fit.ok and fit.dof == 0 and np.isnan(fit.scale) and np.isnan(fit.stderr).all()


def test_condition_estimate(rng):
    X = normal(rng, 16, 12, 3) + 10.0 ** rng.uniform(-1, 9, (16, 1, 1))
    ratio = jaxest.lse(X, X[..., 0]).cond / np.linalg.cond(
        X / np.linalg.norm(X, axis=1, keepdims=True)
    )
    assert (abs(np.log(ratio)) <= np.log(3) / 2 + 1e-3).all()


def test_prediction_variance_far_from_the_origin(rng):
    t = np.arange(-5, 6, dtype=np.float32)
    fit = jaxest.lse(line(2020 + t), normal(rng, 11, dtype=np.float32), scale=1)
    assert_close(fit.predict_var(line(2020 + t)), 1 / 11 + t**2 / 110, 1e-3)


def test_fit_is_a_small_immutable_pytree(rng):
    X, y = normal(rng, 500, 2), jnp.asarray(normal(rng, 20, 500))
    fit = jax.jit(jaxest.lse)(X, y)
    assert sum(leaf.size for leaf in jax.tree.leaves(fit)) < 10 * 20
    assert repr(fit) == "Fit(batch=(20,), p=2, float32, OK=20)"
    assert_close(jax.jit(lambda fit: fit.stderr)(fit), fit.stderr, 1e-6)
    assert_close(jax.vmap(jaxest.lse, (None, 0))(X, y).stderr, fit.stderr, 1e-6)
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.coef = None


def test_raise_if_failed():
    jaxest.lse(np.eye(2), [1, 2]).raise_if_failed()
    with failures_expected(), pytest.raises(jaxest.EstimationError, match="1 NONFINITE"):
        jaxest.lse(np.eye(2), [1, np.nan]).raise_if_failed()
    with pytest.raises(TypeError, match="fit.ok"):
        jax.eval_shape(lambda y: jaxest.lse(np.eye(2), y).raise_if_failed(), jnp.ones(2))
