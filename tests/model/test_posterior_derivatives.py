"""Derivatives of the LMMSE and its gain in both forms, against differences of LAPACK's QR."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxest
from jaxest import Diagonal, Factor
from tests.model.models import (
    NOISES,
    PRIORS,
    H,
    arguments,
    ours,
    stacked_posterior,
    theirs,
)
from tests.references import (
    assert_close,
    assert_derivatives,
    dense_lmmse,
    normal,
)


def derivative_cases():
    """Each prior in each form, as the noises, the gaps and the types take turns."""
    noises, forms = itertools.cycle(NOISES), ["narrow", "wide", "roots"]
    for i, (prior, form) in enumerate(itertools.product(PRIORS, forms)):
        case = prior, next(noises), form, ["f8", "c16"][i % 2], i % 5 < 2
        quick = (prior, form) == ("flat diagonal", "wide")
        if "precision" not in prior or form == "narrow":
            yield pytest.param(*case, marks=[] if quick else [pytest.mark.exhaustive])


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("prior", "noise", "form", "dtype", "gaps"), list(derivative_cases()), indirect=["form"]
)
def test_derivatives_in_every_argument(rng, prior, noise, form, dtype, gaps):
    def flat(function, xp):
        def values(*arrays):
            members = function(prior, noise, np.arange(5) != (2 if gaps else -1), *arrays)
            return xp.concatenate([xp.ravel(value) for value in members.values()])

        return values

    given = arguments(rng, 5, 7 if form == "roots" else 6, dtype)
    assert_derivatives(flat(ours, jnp), flat(theirs, np), given, rng, second=False)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("prior", ["isotropic", "flat diagonal", "singular dense", "flat dense"])
@pytest.mark.parametrize("form", ["wide"], indirect=True)
def test_second_derivatives_with_more_columns_than_rows(rng, form, prior):
    def flat(function, xp):
        def values(*arrays):
            members = function(prior, "isotropic", np.ones(3, bool), *arrays)
            return xp.concatenate(
                [xp.ravel(members[k]) for k in ("coef", "stderr", "log_evidence")]
            )

        return values

    assert_derivatives(flat(ours, jnp), flat(theirs, np), arguments(rng, 3, 5, "f8"), rng)


@pytest.mark.parametrize("form", ["wide"], indirect=True)
def test_the_derivative_in_a_scalar_noise_under_a_factor(rng, form):
    p = 33
    X, y = normal(rng, 5, p, dtype="f4"), normal(rng, 5, dtype="f4")

    def own(noise):
        fit = jaxest.lmmse(X, y, noise=noise, prior=Factor(np.eye(p, dtype="f4")))
        return fit.coef, fit.log_evidence

    def dense(noise):
        fit = dense_lmmse(X, y, noise * jnp.eye(5), np.eye(p), np.zeros(p), jnp)
        return fit["coef"], fit["log_evidence"]

    for pair in zip(*(jax.jit(jax.jacfwd(f))(0.5) for f in (own, dense)), strict=True):
        assert_close(*pair, 1e-4)


def test_errors_whose_squares_underflow():
    fit = jaxest.lmmse(1e30 * jnp.eye(2), jnp.ones(2), noise=1, prior=1)
    assert_close(fit.stderr, [1e-30, 1e-30], 1e-6)


@pytest.mark.exhaustive
def test_a_vague_intercept_beside_plain_problems_under_vmap(rng):
    X, y, var = (
        normal(rng, 3, 20, 100, dtype="f4"),
        normal(rng, 3, 20, dtype="f4"),
        np.ones((3, 100)),
    )
    X[..., 0], var[1, 0], y[2, 0] = 1, 1e8, np.nan

    def loss(log_var, X, y):
        fit = jaxest.lmmse(X, y, noise=1, prior=Diagonal(jnp.exp(log_var)))
        return jnp.where(fit.ok, fit.log_evidence, 0), fit.coef

    gradient, coef = jax.jit(jax.vmap(jax.grad(loss, has_aux=True)))(np.log(var), X, y)
    for i in range(2):
        expected = stacked_posterior(
            X[i], y[i], np.eye(20), np.diag(var[i] ** 0.5), 0, np.zeros(100)
        )
        assert_close(coef[i], expected["coef"], 1e-5)
        slopes = ((expected["coef"] ** 2 + expected["stderr"] ** 2) / var[i] - 1) / 2
        assert_close(gradient[i], slopes, 1e-5)
    assert not gradient[2].any()


@pytest.mark.parametrize("form", ["wide"], indirect=True)
def test_the_error_under_a_factor_of_few_columns(rng, form):
    X, L = normal(rng, 5, 40), normal(rng, 40, 3)
    cov = dense_lmmse(X, np.zeros(5), np.eye(5), L @ L.T, np.zeros(40))["cov"]
    assert_close(jaxest.mse(X, prior=Factor(L)), np.trace(cov))
    assert_close(jaxest.error_cov(X, prior=Factor(L), true_noise=1), cov)
    assert jaxest.mse(X, prior=Factor(L[:, :0])) == 0


@pytest.mark.usefixtures("x64")
@pytest.mark.exhaustive
def test_the_derivative_of_a_long_gain(rng):
    def theirs(X, w, noise):
        return np.linalg.solve(H(X) * w @ X + noise * np.eye(2), H(X) * w)

    arguments = normal(rng, 33, 2, dtype=complex), rng.uniform(1, 2, 33), np.float64(2)
    assert_derivatives(
        lambda X, w, noise: jaxest.gain(X, weights=w, noise=noise, prior=1), theirs, arguments, rng
    )
