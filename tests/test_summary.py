import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxest
from tests.references import assert_close, assert_matches, failures_expected, line, normal


def members(fit, *extra):
    return {name: getattr(fit, name) for name in ("coef", "cov", "rss", "nobs", *extra)}


@pytest.mark.parametrize(("shared", "dtype"), [(True, np.float64), (False, np.complex128)])
def test_updates_with_forgetting_are_a_weighted_fit(rng, shared, dtype):
    X, y = normal(rng, 1 if shared else 8, 10, 3, dtype=dtype), normal(rng, 8, 10, dtype=dtype)
    w = rng.uniform(1, 2, 10) * (np.arange(10) != 4)
    summary = jaxest.summarize(X[:, :0], y[:, :0])
    for rows in np.split(np.arange(10), 5):
        summary = summary.update(X[:, rows], y[:, rows], forget=0.9, weights=w[rows])
    at_once = jaxest.summarize(X, y, weights=w, forget=0.9)
    w *= 0.9 ** ((w > 0).sum() - np.cumsum(w > 0))
    assert_matches(summary.lse(), members(jaxest.wls(X, y, weights=w), "r2"))
    expected = members(jaxest.lmmse(X, y, weights=w, noise=2, prior=3), "log_evidence")
    for each in summary, at_once:
        assert_matches(each.lmmse(prior=3, noise=2), expected)


def test_merge_and_failures(rng):
    X, y = normal(rng, 4, 8, 2), normal(rng, 4, 8)
    y[1, 0], X[2, :, 1] = np.nan, 0
    first, second = (
        jaxest.summarize(X[:, rows], y[:, rows], noise=2) for rows in (slice(4), slice(4, 8))
    )
    with failures_expected():
        assert_matches(first.merge(second).lse(), members(jaxest.wls(X, y, noise=2), "status"))
    with pytest.raises(ValueError, match="2 columns"):
        first.update(X[..., :1], y)
    with pytest.raises(ValueError, match="noise= in every call"):
        first.update(X, y)
    with pytest.raises(ValueError, match="correlated"):
        first.update(X, y, noise=jaxest.AR([0.5], 1))
    with pytest.raises(ValueError, match=r"forget must lie in \(0, 1\]"):
        first.update(X, y, forget=99)


def test_a_million_updates_in_single_precision(rng):
    X = line(normal(rng, 1_000_000, dtype=np.float32))
    y = X[:, 1] * np.linspace(0, 5, len(X), dtype=np.float32) + normal(
        rng, len(X), dtype=np.float32
    )

    @jax.jit
    def track(X, y):
        start = jaxest.summarize(X[:0], y[:0])
        return jax.lax.scan(
            lambda s, row: (s.update(*row, forget=0.999), None), start, (X[:, None], y[:, None])
        )[0]

    direct = jaxest.wls(
        X[-50000:], y[-50000:], weights=float(np.float32(0.999)) ** np.arange(50000)[::-1]
    )
    summary = track(X, y)
    assert summary.nobs == len(X)
    assert_close(summary.lse().coef, direct.coef, 1e-5)


@pytest.mark.usefixtures("x64")
def test_gradient_from_fewer_rows_than_columns(rng):
    X, y = np.column_stack([np.ones(7), normal(rng, 7, 2)]), normal(rng, 8, 7)

    def recursive(X, y, forget):
        start, later = (
            jaxest.summarize(X[:2], y[:, :2], forget=forget),
            (X[None, 2:], y[None, :, 2:]),
        )
        summary = jax.lax.scan(lambda s, rows: (s.update(*rows, forget), None), start, later)[0]
        return summary.lmmse(prior=1)

    def direct(X, y, forget):
        return jaxest.lmmse(X, y, weights=forget ** jnp.arange(7)[::-1], noise=1, prior=1)

    def gradient(estimate):
        def loss(*arguments):
            fit = estimate(*arguments)
            return fit.coef.sum() + (fit.mse + fit.log_evidence).sum()

        return jax.jit(jax.grad(loss, (0, 1, 2)))(X, y, 0.9)

    for ours, expected in zip(gradient(recursive), gradient(direct), strict=True):
        assert_close(ours, expected)
