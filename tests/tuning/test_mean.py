"""Tests of the learned mean."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import patsy
import pytest
import scipy.stats

import jaxest
from jaxest import tune_prior
from tests.references import assert_close, assert_each_close, normal
from tests.tuning.references import table

CASES = json.loads(Path(__file__).with_name("lmertest.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["data"])
def test_against_lmertest(reference_data, case):
    data = pd.read_csv(reference_data / "mixed" / f"{case['data']}.csv")
    data = data[np.arange(1, len(data) + 1) ** 2 % case["every"] > 1] if case["every"] else data
    y, X = patsy.dmatrices(case["fixed"], data, return_type="dataframe")
    X = X.iloc[:, [0, 2, 1, 3]] if case["data"] == "Orthodont" else X  # as R orders them
    tuned = tune_prior(
        X,
        y,
        groups=data[case["group"]],
        varying=range(case["varying"]),
        prior=case["prior"],
        method="reml" if case["reml"] else "ml",
    )
    frame = tuned.to_frame()
    for name in "estimate", "stderr", "dof":
        assert_each_close(frame[name], case[name], 2e-5)
    assert_each_close(np.log(frame["pvalue"]), np.log(case["pvalue"]), 1e-4)
    half = scipy.stats.t.isf(0.05, case["dof"]) * case["stderr"]
    assert_close(tuned.conf_int(0.9), np.c_[case["estimate"] - half, case["estimate"] + half], 1e-5)
    joint = tuned.f_test(list(X.columns[-3:]))
    assert_each_close([joint.statistic, joint.df_denom], case["joint"][:2], 2e-5)
    assert_close(np.log(joint.pvalue), np.log(case["joint"][2]), 1e-4)


@pytest.mark.exhaustive
def test_false_positives_with_ten_groups(rng):
    groups = np.arange(10).repeat(np.arange(3, 13))
    X, pvalues = np.column_stack([groups**0, groups % 2, normal(rng, len(groups))]), []
    for _ in range(400):
        y = normal(rng, 10)[groups] + normal(rng, len(groups))
        test = tune_prior(X, y, groups=groups, varying=[0], method="reml").contrast(np.eye(3)[1:])
        pvalues.append(test.pvalue)
    assert all(0.025 < rate < 0.075 for rate in (np.array(pvalues) < 0.05).mean(0))
    assert all(scipy.stats.kstest(own, "uniform").pvalue > 0.01 for own in np.transpose(pvalues))


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("prior", ["full", "function"])
def test_a_balanced_design_has_the_exact_test(rng, dtype, prior):
    """It is that of the groups' means."""
    y = 2 * normal(rng, 7, 1, dtype=dtype) + normal(rng, 7, 5, dtype=dtype)
    own = (
        {"prior": lambda x: jaxest.Isotropic(jnp.exp(x)), "init": 0.0}
        if prior == "function"
        else {}
    )
    test = tune_prior(np.ones((5, 1)), y, method="reml", **own).contrast([1])
    exact = jaxest.lse(np.ones((7, 1)), y.mean(1)).contrast([1])
    assert test.dof == pytest.approx(6 if dtype is float else 12, 1e-5)
    assert_each_close(test, exact, 1e-5)


def test_a_common_coefficient_has_the_error_of_the_mean(rng):
    X, y, groups = table(rng, 30, (10, 11), 2, 1)
    tuned = tune_prior(X, y - X[:, 1] * np.linalg.lstsq(X, y)[0][1], groups=groups, varying=[0])
    test = tuned.fit.contrast([0, 1])
    assert_close(test.stderr**2, np.full(30, tuned.prior_mean_cov[1, 1]))
    assert (test.pvalue > 0.01).all()


@pytest.mark.exhaustive
def test_tests_under_jit_and_vmap(rng):
    X, y = normal(rng, 2, 12, 5, 2), normal(rng, 2, 12, 5) + 2 * normal(rng, 2, 12, 1)
    X[..., 0] = 1

    def tune(X, y):
        return tune_prior(X, y, varying=[0], method="reml")

    def tests(tuned):
        return tuned.contrast([0, 1]).pvalue, tuned.f_test(np.eye(2)).df_denom, tuned.conf_int()

    found = jax.jit(lambda X, y: tests(jax.vmap(tune)(X, y)))(X, y)
    for i in range(2):
        for ours, expected in zip(found, tests(tune(X[i], y[i])), strict=True):
            assert_close(ours[i], expected, 1e-4)


def test_tables(rng):
    X, y, groups = table(rng, 12, (9, 12), 3, 1)
    X = pd.DataFrame(X, columns=["one", "a", "b"])
    tuned = tune_prior(X, y, groups=groups, varying=["one"], prior_mean=1)
    frame = tuned.to_frame()
    assert list(frame.index) == ["one", "a", "b"] and np.isnan(frame.loc["one", "pvalue"])
    assert_close(frame["prior_var"], np.diag(tuned.prior_cov))
    assert_close(frame.loc["b", "pvalue"], tuned.contrast("b").pvalue)
    assert tune_prior(X, y, groups=groups, prior_mean=1).to_frame()["pvalue"].isna().all()

    each = tune_prior(X, y, groups=groups, pooled=False)
    assert_close(each.to_frame().loc[3, "estimate"], each.fit.coef[3])
    assert (each.to_frame().loc[3, "prior_var"] == each.params[3]).all()
    with pytest.raises(ValueError, match=r"use tuned\.fit"):
        each.contrast("a")
