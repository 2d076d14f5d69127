"""Mixed models and meta-analyses with published answers."""

import json

import numpy as np
import pandas as pd
import pytest

import jaxest
from tests.references import assert_close, assert_each_close, line


def assert_printed(value, printed, tolerance):
    """Equal to within the printed digits, or the relative tolerance."""
    for actual, text in zip(np.ravel(value), np.ravel(printed), strict=True):
        unit = 10.0 ** -len(text.partition(".")[2])
        assert abs(actual - float(text)) <= max(0.51 * unit, tolerance * abs(float(text))), text


@pytest.mark.parametrize(
    "data", ["sleepstudy", "Dyestuff", "Dyestuff2", "Orthodont", "Rail", "dietox"]
)
def test_mixed_models(reference_data, data):
    cases = json.loads((reference_data / "mixed/published.json").read_text())["fits"]
    cases = [case for case in cases if case["data"] == f"{data}.csv"]
    assert cases
    for case in cases:
        table = pd.read_csv(reference_data / "mixed" / case["data"])
        table = table.query(case["subset"]) if "subset" in case else table
        q = len(case["random"].split("+"))
        tuned = jaxest.tune_prior(
            X := table.assign(Intercept=1.0)[case["beta_names"]],
            table[case["fixed"].split()[0]],
            groups=table[case["group"]],
            prior=case["covariance"],
            varying=range(q),
            method=case["method"].lower(),
        )
        assert tuned.converged and tuned.determined
        assert_close(-2 * tuned.log_evidence, case["our_refit"]["deviance"], 1e-10)
        P, sd = tuned.prior_cov[:q, :q], np.sqrt(np.diag(tuned.prior_cov)[:q])
        ours = {
            "deviance": (-2 * tuned.log_evidence, 1e-7),
            "loglik": (tuned.log_evidence, 1e-6),
            "beta": (tuned.prior_mean, 1e-5),
            "beta_se": (np.sqrt(np.diag(tuned.prior_mean_cov)), 1e-3),
            "re_sd": (sd, 1e-3),
            "re_var": (sd**2, 1e-3),
            "re_cov": (P, 1e-3),
            "re_corr": (P[0, -1] / (sd[0] * sd[-1] or 1), 2e-3),
            "resid_var": (tuned.scale, 1e-3),
            "resid_sd": (np.sqrt(tuned.scale), 1e-3),
        }
        for source in case["published"]:
            for name, printed in source["values"].items():
                if name == "first_group_cond_cov":
                    first = X[table[case["group"]] == tuned.fit.groups[0]]
                    given_mean = jaxest.error_cov(
                        first.to_numpy(), noise=tuned.scale, prior=tuned.prior
                    )
                    assert_printed(given_mean, printed, 1e-3)
                elif name == "first_group_intercept_blup":
                    assert_printed(tuned.fit.coef[0, 0] - tuned.prior_mean[0], printed, 1e-3)
                else:
                    assert_printed(ours[name][0], printed, ours[name][1])


@pytest.fixture
def published(reference_data):
    examples = json.loads((reference_data / "gls/published.json").read_text())["examples"]
    return {
        e["id"]: (pd.read_csv(reference_data / "gls" / e["data"]), e["published"]) for e in examples
    }


def test_meta_analysis(published):
    table, values = published["bcg_ML"]
    y, noise = table[["log_or"]].to_numpy(), jaxest.Isotropic(table["var_log_or"])
    tuned = jaxest.tune_prior(np.ones((1, 1)), y, noise=noise)
    assert_printed([np.exp(tuned.prior_mean[0]), tuned.params[0, 0]], list(values.values()), 0)

    values = published["bcg_latitude_ML"][1]
    tuned = jaxest.tune_prior(line(table[["ablat"]].to_numpy(float)), y, noise=noise, varying=[0])
    ours = [*tuned.prior_mean, *np.sqrt(np.diag(tuned.prior_mean_cov)), tuned.prior_cov[0, 0]]
    expected = np.array([*values["beta"], *values["beta_se"], values["tau2"]], float)
    assert_each_close(ours, expected, atol=2e-4, rtol=0)


def test_meta_analysis_of_two_outcomes(published):
    table, values = published["berkey1998_ML"]
    noise = jaxest.Dense(table[["v1i", "v2i"]].to_numpy().reshape(5, 2, 2))
    tuned = jaxest.tune_prior(np.eye(2)[::-1], table["yi"].to_numpy().reshape(5, 2), noise=noise)
    P = tuned.prior_cov
    assert_printed(tuned.prior_mean, values["beta"], 0)
    assert_printed(np.sqrt(np.diag(tuned.prior_mean_cov)), values["beta_se"], 0)
    assert_printed(np.diag(P), values["tau2"], 0)
    assert_printed(P[0, 1] / np.sqrt(P[0, 0] * P[1, 1]), values["rho"], 0)


def test_generalised_least_squares(published):
    table, values = published["longley_ar1"]
    X, y = table[["GNP", "POP"]].assign(one=1.0).to_numpy(), table["TOTEMP"].to_numpy()
    r = y - X @ np.linalg.lstsq(X, y)[0]
    rho = np.corrcoef(r[1:], r[:-1])[0, 1]
    fit = jaxest.wls(X, y, noise=jaxest.AR([rho]))
    assert_each_close(
        [fit.coef, fit.stderr], np.array([values["beta"], values["beta_se"]], float), 1e-8
    )
    assert_printed(np.sqrt(fit.scale / (1 - rho**2)), values["resid_sd"], 1e-10)

    table, values = published["bcg_wls"]
    fit = jaxest.wls(np.ones((13, 1)), table["log_rr"], noise=jaxest.Diagonal(table["var_log_rr"]))
    assert_printed([fit.coef[0], fit.rss], list(values.values()), 0)


def test_prior_with_a_flat_intercept(published):
    table, values = published["theil_textile_prior"]
    X, y = table[["lincome", "lprice"]].assign(one=1.0), table["lconsump"]
    prior = jaxest.Dense([[0.0225, -0.01, 0], [-0.01, 0.0225, 0], [0, 0, np.inf]])
    fit = jaxest.lmmse(X, y, noise=jaxest.lse(X, y).scale, prior=prior, prior_mean=[1, -0.7, 0])
    assert_printed([fit.coef, fit.stderr], [values["beta"], values["beta_se"]], 2e-6)
