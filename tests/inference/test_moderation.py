import json
from pathlib import Path

import dask.array
import jax
import numpy as np
import pytest

import jaxest
from tests.references import assert_close, assert_each_close, failures_expected, normal

GENES = json.loads((Path(__file__).parents[1] / "model/learned_noise.json").read_text())["genes"]


@pytest.mark.parametrize("case", GENES, ids=lambda case: str(case["each"]))
def test_against_limma(reference_data, case):
    with np.load(reference_data / "real/tissue_gene_expression.npz") as file:
        data = dict(file)
    tissue = np.unique(data["tissue"], return_inverse=True)[1]
    kept = np.tril(tissue[:, None] == tissue).sum(1) <= case["each"]
    X, y = np.eye(7)[tissue[kept]], data["expression"][kept].T
    if case["gaps"]:  # unequal degrees of freedom, and a variance of zero
        y[np.outer(np.arange(1, 501), np.arange(1, len(X) + 1) ** 2) % 11 == 3], y[1] = np.nan, 5
    with failures_expected():
        fit = jaxest.lse(X, y, nan_policy="omit").moderate()
    assert_each_close(fit.scale[:8], case["scale"], 1e-7)
    assert_each_close(fit.dof[:8], case["dof"], 1e-7)
    pvalues = fit.contrast([-1, 1, 0, 0, 0, 0, 0]).pvalue
    assert_each_close(pvalues[[0, *range(2, 8)]], case["pvalue"], 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_the_level_holds_and_the_power_grows(rng, dtype):
    X, levels = np.eye(2, dtype=dtype).repeat(2, 0), (6 / rng.chisquare(6, (20_000, 1))) ** 0.5
    y = (levels * normal(rng, 20_000, 4, dtype=dtype)).astype(dtype)
    y[:2000, :2] += 4
    plain, moderated = jaxest.lse(X, y), jaxest.lse(X, y).moderate()
    before, after = (fit.contrast([1, -1]).pvalue for fit in (plain, moderated))
    assert 0.045 < (after[2000:] < 0.05).mean() < 0.055 and moderated.stderr.dtype == y.real.dtype
    assert (after[:2000] < 0.01).mean() > 1.5 * (before[:2000] < 0.01).mean()


def test_failed_perfect_and_lone_problems(rng):
    X, y = np.ones((4, 1)), normal(rng, 40, 4) * np.exp(normal(rng, 40, 1))
    clean = jaxest.lse(X, y[2:]).moderate()
    y[0], y[1, 1:] = np.nan, np.nan
    with failures_expected():
        fit = jaxest.lse(X, y, nan_policy="omit").moderate()
    assert np.isnan(fit.scale[0]) and fit.dof[0] == 0
    assert_close(fit.stderr[2:], clean.stderr)
    assert_close(fit.dof[1], clean.dof[0] - 3)  # one row has only the prior's
    assert np.isfinite(fit.conf_int()[1:]).all()

    y[:30] = 7
    assert (jaxest.lse(X, y).moderate().stderr > 1e-6).all()
    assert_close(jaxest.lse(X, y[-1]).moderate().stderr, jaxest.lse(X, y[-1]).stderr)
    alike = jaxest.lse(X, y[[-1] * 5]).moderate()
    assert (alike.dof == 15).all()
    assert_close(alike.scale, np.full(5, y[-1].var(ddof=1)))


@pytest.mark.exhaustive
def test_every_interface(rng):
    X, y, w = np.ones((4, 1)), normal(rng, 30, 4) * np.exp(normal(rng, 30, 1)), rng.uniform(1, 2, 4)

    def errors(y):
        return jaxest.wls(X, y, weights=w).moderate().stderr

    expected, change = errors(y), normal(rng, 30, 4)
    assert_close(errors(dask.array.from_array(y, (7, 4))).compute(), expected)
    assert_close(errors(1e-20 * y.astype("f4")) * 1e20, expected, 1e-5)
    table = jaxest.wls(
        X.repeat(30, 0), y.ravel(), weights=np.tile(w, 30), groups=np.arange(120) // 4
    )
    assert_close(table.moderate().stderr, expected)
    assert_close(jaxest.wls(X, y, weights=w, noise=3, scale="estimate").moderate().stderr, expected)
    value, slope = jax.jit(jax.value_and_grad(lambda t: errors(y + t * change).sum()))(0.0)
    difference = (errors(y + 1e-6 * change) - errors(y - 1e-6 * change)).sum() / 2e-6
    assert_each_close([value, slope], [expected.sum(), difference], 1e-4)


@pytest.mark.parametrize("arguments", [{"scale": 1}, {"robust": "HC1"}, {"loss": "huber"}])
def test_refusals(rng, arguments):
    with pytest.raises(ValueError, match="moderate needs"):
        jaxest.lse(np.ones((5, 1)), normal(rng, 3, 5), **arguments).moderate()
