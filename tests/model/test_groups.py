import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxest
from jaxest import Status
from tests.references import (
    assert_close,
    assert_derivatives,
    assert_matches,
    failures_expected,
    like_plain_wls,
    line,
    normal,
    plain_wls,
)


def test_gapminder(reference_data):
    table = pd.read_csv(reference_data / "real/gapminder_unfiltered.csv").sample(
        frac=1, random_state=0
    )
    X = table[["year"]].assign(one=1)
    with pytest.warns(jaxest.EstimationWarning, match="RANK_DEFICIENT"):
        fit = jaxest.lse(X, table["lifeExp"], groups=table["country"])
    assert fit.groups.tolist() == sorted(set(table["country"]))
    predicted = fit.predict(X, groups=table["country"])
    for i, country in enumerate(fit.groups):
        rows = (table["country"] == country).to_numpy()
        coef = np.linalg.lstsq(X[rows], table["lifeExp"][rows])[0]
        assert_close(fit.coef[i], coef, 1e-9)
        assert_close(predicted[rows], X[rows] @ coef, 1e-9)
        assert fit.status[i] == (Status.RANK_DEFICIENT if rows.sum() == 1 else Status.OK)


@pytest.mark.parametrize(
    "labels",
    [
        [7, -3, 7, -3],
        [10**15, 0, 10**15, 0],
        np.array([120, -120, 120, -120], np.int8),
        [2.5, 1.5, 2.5, 1.5],
        list("baba"),
        pd.Series(list("baba"), dtype=pd.CategoricalDtype(["z", "b", "a"])),
        pd.Series([2, 1, 2, 1], dtype="Int64"),
        pl.Series(list("baba"), dtype=pl.Categorical),
        np.array(["2020-02", "2020-01"] * 2, "M8[M]"),
    ],
)
def test_any_labels(labels):
    X = pl.DataFrame({"one": [1, 1, 1, 1]})
    fit = jaxest.lse(X, pl.Series([1, 10, 3, None]), groups=labels, nan_policy="omit")
    assert_close(fit.coef[:, 0], [10, 2])
    assert fit.groups.tolist() == np.asarray(labels)[[1, 0]].tolist()
    assert_close(fit.predict(X, groups=labels), [2, 10, 2, 10])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"groups": ["a", None, "a"]}, "missing labels"),
        ({"groups": [1, np.nan, 1]}, "missing labels"),
        ({"groups": pd.Series(["a", None, "a"], dtype="string")}, "missing labels"),
        ({"groups": [1, "1", 1]}, "mixed types"),
        ({"groups": [1, 2]}, "each of the 3 rows"),
        ({"groups": [0, 1, 2], "num_groups": 2}, "0 to 1"),
        ({"num_groups": 2}, "needs groups="),
        ({"groups": [0, 0, 0], "noise": jaxest.Dense(np.eye(3))}, "correlated"),
        ({"groups": [0, 0, 1], "noise": jaxest.Isotropic([1, 2, 3])}, "2 groups"),
    ],
)
def test_wrong_calls(arguments, message):
    with pytest.raises(ValueError, match=message):
        jaxest.wls(np.ones((3, 1)), [1, 2, 3], **{"noise": 1} | arguments)


def uneven_table(rng):
    groups = rng.permutation(np.repeat(np.arange(7), [3000, 1, 5, 0, 40, 700, 9]))
    X, y, w = (
        line(normal(rng, len(groups))),
        normal(rng, len(groups)),
        rng.uniform(1, 2, len(groups)),
    )
    y[np.flatnonzero(groups == 5)[-1]] = np.nan
    return X, y, w, groups, groups == np.arange(7)[:, None]


def members(fit, *extra):
    return {name: getattr(fit, name) for name in ("coef", "stderr", "status", "nobs", *extra)}


def test_uneven_groups_are_masked_fits(rng):
    X, y, w, groups, where = uneven_table(rng)
    prior = {"noise": 2, "prior": jaxest.Isotropic(np.arange(7.0)), "weights": w}
    with failures_expected():
        expected = jaxest.lmmse(X, y, where=where, **prior)
        assert_matches(
            jaxest.lmmse(X, y, groups=groups, num_groups=7, **prior),
            members(expected, "log_evidence"),
            nan=True,
        )
        robust = jaxest.wls(X, y, weights=w, groups=groups, num_groups=7, robust="HC1")
        assert_matches(
            robust, members(jaxest.wls(X, y, weights=w, where=where, robust="HC1"), "r2"), nan=True
        )


def test_a_double_design_beside_traced_labels_alone(rng):
    k, y, groups = np.arange(40), normal(rng, 40), np.arange(40) % 2

    @jax.jit
    def slopes(groups):
        rows, labels = (line(1.7e9 + k), y), {"groups": groups, "num_groups": 2}
        return jaxest.lse(*rows, **labels).coef[1, 1], jaxest.rolling(
            *rows, window=20, **labels
        ).coef[-1, 1]

    assert_close(slopes(groups), np.polyfit(k[1::2], y[1::2], 1)[0], 1e-5)


def test_dates_match_in_any_unit():
    X, days = np.ones((3, 1)), np.array(["2020-01-01", "2020-01-01", "2020-01-02"], "M8[D]")
    for fitted, asked in ("ns", "us"), ("us", "D"), ("D", "ns"):
        fit = jaxest.lse(X, [1, 2, 3], groups=days.astype(f"M8[{fitted}]"))
        assert_close(fit.predict(X, groups=days.astype(f"M8[{asked}]")), [1.5, 1.5, 3])


def test_a_table_past_the_limit_is_refused_at_once():
    y = np.broadcast_to(1.0, 2_000_000_001)
    with pytest.raises(ValueError, match="at most 2000000000 rows"):
        jaxest.lse(y[:, None], y, groups=np.broadcast_to(0, y.shape))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("traced", [False, True])
def test_derivatives_beside_groups_that_fail(rng, traced):
    groups = rng.permutation(np.repeat(np.arange(6), [60, 5, 9, 1, 0, 4]))
    X, y, w = line(normal(rng, 79)), normal(rng, 79), rng.uniform(1, 2, 79)
    y[np.flatnonzero(groups == 5)[-1]] = np.nan
    kept = slice(None if traced else -1)  # r² has no second derivative in the intercept's column

    def ours(X, y, w):
        labels = jnp.where(w > 0, groups, 0) if traced else groups
        return like_plain_wls(jaxest.wls(X, y, weights=w, groups=labels, num_groups=6))[:3, kept]

    def reference(*arrays):
        return np.array([plain_wls(*(a[groups == k] for a in arrays)) for k in range(3)])[:, kept]

    assert_derivatives(ours, reference, (X, y, w), rng, second=not traced)


@pytest.mark.parametrize("robust", [None, "HC0"])
def test_a_label_without_a_group(robust):
    X, y, groups = np.ones((6, 1)), np.arange(6.0), np.array([0, 2, 0, -1, 1, 1])

    def fit(groups, where):
        return jaxest.lse(X, y, groups=groups, num_groups=2, where=where, robust=robust)

    compiled, padding = jax.jit(fit), (groups < 0) | (groups > 1)
    for where in groups < 2, groups >= 0:
        assert (compiled(groups, where).status == Status.INVALID_LABEL).all()
        with pytest.raises(ValueError, match="0 to 1.*where="):
            fit(groups, where)
    for each in fit, compiled:
        assert_close(each(groups, ~padding).coef[:, 0], [1, 4.5], 1e-6)
        assert_close(
            each(groups, ~padding).stderr[:, 0],
            np.array([1, 0.5]) / (2**0.5 if robust else 1),
            1e-6,
        )


def test_rows_do_not_each_copy_their_group(rng):
    X, y, groups = normal(rng, 40_000, 30), normal(rng, 40_000), rng.integers(0, 50, 40_000)

    def variances(X):
        fit = jaxest.lse(X, y, groups=groups, robust="HC0")
        return fit.predict_var(X, groups=groups)

    tracemalloc.start()
    result, peak = variances(X), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * X.nbytes
    own, inverse = X[groups == 7], np.linalg.pinv(X[groups == 7])
    residuals = y[groups == 7] - own @ inverse @ y[groups == 7]
    assert_close(result[groups == 7], ((own @ inverse * residuals) ** 2).sum(1))
    plan = jax.jit(variances).lower(X).compile().memory_analysis()
    assert plan.temp_size_in_bytes < 4 * X.nbytes


def test_memory_follows_the_rows_not_the_largest_group():
    X, groups = line(np.arange(200_000) % 7.0), np.maximum(0, np.arange(200_000) // 10 - 10_000)
    solve = (
        jax.jit(lambda X: jaxest.lse(X, X[:, 1] * groups, groups=groups).coef).lower(X).compile()
    )
    assert solve.memory_analysis().temp_size_in_bytes < 10 * X.nbytes
    assert_close(solve(X)[:, 1], np.arange(10_000), 1e-5)


def test_robust_errors_of_small_groups(rng):
    groups = rng.permutation(np.repeat(np.arange(12), [3] * 11 + [30]))
    X, y = normal(rng, 63, 2), normal(rng, 63)
    expected = jaxest.lse(X, y, where=groups == np.arange(12)[:, None], robust="HC0")
    assert_close(jaxest.lse(X, y, groups=groups, robust="HC0").cov, expected.cov)
