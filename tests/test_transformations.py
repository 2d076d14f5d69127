"""`grad` of a jitted `vmap`, which fails unless each rule is batched just as its function is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxest
from jaxest import AR, Dense, Factor, Isotropic, lmmse, lse, tune_prior, wls
from tests.references import assert_each_close, normal

pytestmark = pytest.mark.exhaustive

N, P = 8, 3
GROUPS, ONES = np.arange(N) % 2, np.ones(N)

# Each takes one design, many responses and a positive number.
CALLS = {
    "lmmse": lambda X, y, s: lmmse(X, y, noise=s, prior=Dense(s + np.eye(P)), prior_mean=s),
    "wide": lambda X, y, s: lmmse(jnp.tile(X, 100), y, noise=1.0, prior=s),
    "AR": lambda X, y, s: wls(X, y, noise=AR(s[None] / 4)),
    "AR with gaps": lambda X, y, s: wls(X, y, noise=AR(s[None] / 4), nan_policy="omit"),
    "AR estimate": lambda X, y, s: wls(X, y * s, noise=AR.estimate(1)),
    "dense": lambda X, y, s: wls(X, y, noise=Dense(np.eye(N) + s), nan_policy="omit"),
    "low rank": lambda X, y, s: wls(X, y, noise=Isotropic(s) + Factor(ONES[:, None])),
    "huber": lambda X, y, s: lse(X, y, loss="huber", scale=s),
    "groups": lambda X, y, s: wls(X, y[0], noise=s, groups=GROUPS),
    "summary": lambda X, y, s: jaxest.summarize(X, y).update(X, y, forget=s / 2).lse(),
    "rolling": lambda X, y, s: jaxest.rolling(X, y, window=5, weights=s * ONES),
    "pool": lambda X, y, s: tune_prior(X, y, noise=s).fit,
    "prior each": lambda X, y, s: tune_prior(X, y, noise=s, pooled=False).fit,
}


def total(name, *arguments):
    fit = CALLS[name](*arguments)
    drawn = fit.sample(jax.random.key(0)) if name in ("lmmse", "wide") else 0
    return (fit.coef + fit.stderr + drawn).sum()


def mapped_gradient(name, arguments, mapped):
    """In all arguments, with one of them mapped over two copies of itself along a last axis."""
    axes = [-1 if i == mapped else None for i in range(3)]
    sums = jax.jit(jax.vmap(lambda *a: total(name, *a), axes))

    def mean(*a):
        return sums(*(jnp.stack([x, x], -1) if i == mapped else x for i, x in enumerate(a))).mean()

    return jax.grad(mean, (0, 1, 2))(*arguments)


@pytest.fixture
def arguments(rng):
    return normal(rng, N, P), normal(rng, 16, N), np.array(1.5)


def test_the_gradient_is_that_without_vmap(arguments):
    expected = jax.jit(jax.grad(lambda *a: total("lmmse", *a), (0, 1, 2)))(*arguments)
    for found, own in zip(mapped_gradient("lmmse", arguments, 2), expected, strict=True):
        assert_each_close(found, own, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("mapped", range(3))
@pytest.mark.parametrize("name", CALLS)
def test_every_rule_can_be_traced(arguments, name, mapped):
    found = jax.eval_shape(lambda *a: mapped_gradient(name, a, mapped), *arguments)
    assert [a.shape for a in found] == [a.shape for a in arguments]
