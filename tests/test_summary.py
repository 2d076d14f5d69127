import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import jaxest
from tests.references import (
    assert_close,
    assert_derivatives,
    assert_matches,
    dense_lmmse,
    failures_expected,
    like_plain_wls,
    line,
    normal,
    plain_wls,
)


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
    assert_matches(summary.lse(scale=2), members(jaxest.wls(X, y, weights=w, scale=2), "r2"))
    fit, dof = summary.lse(), (0.9 ** np.arange(9)).sum() - 3
    assert_close(fit.dof, dof)
    assert_close(fit.scale, fit.rss / dof)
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
        assert_matches(
            first.merge(second).lse(), members(jaxest.wls(X, y, noise=2), "status"), nan=True
        )
    with pytest.raises(ValueError, match="2 columns"):
        first.update(X[..., :1], y)
    with pytest.raises(ValueError, match="noise= in every call"):
        first.update(X, y)
    with pytest.raises(ValueError, match="correlated"):
        first.update(X, y, noise=jaxest.AR([0.5], 1))
    with pytest.raises(ValueError, match=r"forget must lie in \(0, 1\]"):
        first.update(X, y, forget=99)


@pytest.mark.exhaustive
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


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_dummy_trap_is_found_after_many_updates(rng, dtype):
    d = rng.integers(0, 2, (1000, 8, 10)).astype(dtype)
    X, y = np.stack([d * 0 + 1, d, 1 - d], -1), normal(rng, 1000, 8, 10, dtype=dtype)
    summary = merged = jaxest.summarize(X[0], y[0])
    for i in range(1, 1000):
        summary = summary.update(X[i], y[i])
        merged = jaxest.summarize(X[i], y[i]).merge(merged)
    expected = [np.linalg.lstsq(X[:, k].reshape(-1, 3), y[:, k].ravel(), 1e-5)[0] for k in range(8)]
    for each in summary, merged:
        with pytest.warns(jaxest.EstimationWarning, match="8 RANK_DEFICIENT"):
            fit = each.lse()
        assert (fit.rank == 2).all()
        assert_close(fit.coef, expected, 200 * np.finfo(dtype).eps)


@pytest.mark.parametrize("differentiated", [False, True])
def test_rounding_does_not_build_up_in_a_long_scan(rng, differentiated):
    count = 100_000 if differentiated else 1_000_000
    X = line(normal(rng, count, dtype=np.float32))
    y = 288 + 2 * X[:, 1] + normal(rng, count, dtype=np.float32) / 10

    def track(X, y):
        start = jaxest.summarize(X[:0], y[:0])
        summary = jax.lax.scan(
            lambda s, row: (s.update(*row), None), start, (X[:, None], y[:, None])
        )[0]
        return summary.lse().coef, summary.lse().scale

    def with_tangent(X, y):
        return jax.jvp(lambda y: track(X, y), (y,), (y,))[0]

    coef, scale = jax.jit(with_tangent if differentiated else track)(X, y)
    expected, rss, *_ = np.linalg.lstsq(X.astype(float), y.astype(float))
    assert_close(coef, expected, 4 * np.finfo("f4").eps)
    assert_close(scale, rss[0] / (count - 2), 1e-4)


@pytest.mark.parametrize("xp", [np, jnp])
def test_more_rows_than_32_bits_can_count(rng, xp):
    y = normal(rng, 1050)
    summary = jaxest.summarize(xp.ones((1050, 1)), xp.asarray(y))
    for _ in range(22):
        summary = summary.merge(summary)
    fit, count = summary.lse(), 1050 * 2**22
    assert summary.nobs == fit.nobs == (count if xp is np else 2**31 - 1)
    assert_close(fit.scale, y.var(), 1e-5)
    assert_close(fit.stderr, y.std() / count**0.5, 1e-5)
    evidence = summary.lmmse(prior=1).log_evidence
    assert_close(evidence, -count / 2 * (np.log(2 * np.pi) + y.var()), 1e-5)


def test_intervals_cover_under_forgetting(rng):
    X, noise = line(normal(rng, 5000)), normal(rng, 1000, 5000)
    fit = jaxest.summarize(X, X @ [1, 2] + noise, forget=0.98).lse()
    assert_close(fit.dof, 48)
    lower, upper = np.moveaxis(fit.conf_int(), -1, 0)
    assert (((lower < [1, 2]) & (upper > [1, 2])).mean(0) >= 0.93).all()


@pytest.mark.parametrize("xp", [np, jnp])
def test_a_fraction_of_a_degree_of_freedom(xp):
    fit = jaxest.summarize(xp.ones((2, 1)), xp.array([0.0, 3]), forget=0.5).lse()
    assert_close([fit.dof, fit.scale], [0.5, 6], 1e-6)
    assert_close(fit.contrast([1]).pvalue, 2 * scipy.stats.t.sf(1, 0.5), 1e-5)
    assert_close(fit.conf_int(0.5)[0, 1], 2 + 2 * scipy.stats.t.isf(0.25, 0.5), 1e-5)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_rows_whose_squares_leave_the_range(rng, size):
    X, y = normal(rng, 12, 2, dtype="f4"), normal(rng, 12, dtype="f4")
    summary = jaxest.summarize(size * X[:5], size * y[:5]).update(size * X[5:], size * y[5:])
    assert_close(summary.lse().coef, np.linalg.lstsq(X, y)[0], 1e-5)


def test_a_double_design_keeps_its_digits_beside_jax(rng):
    X, y = line(1.7e9 + np.arange(60.0)), np.arange(60, dtype="f4") / 4
    on_jax = jaxest.summarize(X[:30], jnp.asarray(y[:30]))
    on_numpy = jaxest.summarize(X[30:], y[30:])
    for summary in (
        on_jax.update(X[30:], y[30:]),
        on_jax.merge(on_numpy),
        on_numpy.update(X[:30], jnp.asarray(y[:30])),
    ):
        assert_close(summary.lse().predict(X), y, 1e-6)
    assert_close(on_numpy.lse(scale=jnp.ones(())).predict(X), y, 1e-6)


@pytest.mark.usefixtures("x64")
def test_gradient_from_fewer_rows_than_columns(rng):
    def ours(X, y, forget):
        start = jaxest.summarize(X[:2], y[:, :2], forget=forget)
        later = X[None, 2:], y[None, :, 2:]
        fit = jax.lax.scan(lambda s, rows: (s.update(*rows, forget), None), start, later)[0].lmmse(
            prior=1
        )
        return jnp.column_stack([fit.coef, fit.mse, fit.log_evidence])

    def reference(X, y, forget):
        noise = np.diag(forget ** -np.arange(7.0)[::-1])
        fits = (dense_lmmse(X, row, noise, np.eye(3), np.zeros(3)) for row in y)
        return np.array([[*f["coef"], np.trace(f["cov"]), f["log_evidence"]] for f in fits])

    X = np.column_stack([np.ones(7), normal(rng, 7, 2)])
    assert_derivatives(ours, reference, (X, normal(rng, 8, 7), 0.9), rng, second=False)


@pytest.mark.usefixtures("x64")
def test_derivatives_through_a_merge(rng):
    def ours(X, y, w):
        first, second = (
            jaxest.summarize(X[s], y[s], weights=w[s]) for s in (slice(5), slice(5, None))
        )
        return like_plain_wls(first.merge(second).lse())

    assert_derivatives(
        ours, plain_wls, (normal(rng, 12, 2), normal(rng, 12), rng.uniform(1, 2, 12)), rng
    )
