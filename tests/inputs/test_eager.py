"""An eager call on JAX arrays is checked once per kind of call, and means the same."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxest
from jaxest import estimators
from tests.references import assert_close, normal


def test_new_values_are_not_checked_again_but_are_used(rng, monkeypatch):
    X, y = jnp.asarray(normal(rng, 6, 2)), jnp.asarray(normal(rng, 6, 3))
    calls, check = [], estimators.check
    monkeypatch.setattr(estimators, "check", lambda *a, **k: calls.append(1) or check(*a, **k))
    for var in 0.5, 4.0:
        fit = jaxest.lmmse(X, y, noise=1.0, prior=jaxest.Isotropic(var), axis=0, where=None)
        assert_close(fit.coef, np.linalg.solve(X.T @ X + np.eye(2) / var, X.T @ y).T, 1e-5)
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"nan_policy": "drop"}, ValueError, "nan_policy must be one of"),
        ({"axis": 1.0}, TypeError, "axis must be an integer"),
        ({"where": 1.0}, ValueError, "where must have the 6 rows"),
        ({"weights": 1.0}, TypeError, "lse.. got an unexpected keyword argument 'weights'"),
    ],
)
def test_a_wrong_call_still_names_its_cause(keywords, error, message):
    with pytest.raises(error, match=message):
        jaxest.lse(jnp.ones((6, 2)), jnp.ones(6), **keywords)
