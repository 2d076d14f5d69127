"""Every entry point on the one engine: nothing compiles for NumPy, and nothing hangs."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import dask.array
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import jaxest
from jaxest import AR, Dense, Diagonal, Factor, Precision
from jaxest.cli import main
from tests.references import assert_close, definite, line, normal


@pytest.fixture
def compilations():
    events = []

    def listener(name, *_, **__):
        if "backend_compile" in name or "jaxpr_to_mlir" in name:
            events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listener)
    jax.jit(lambda: 1)()
    assert events
    events.clear()
    yield events
    jax.monitoring.unregister_event_duration_listener(listener)


def read_all(fit):
    p = fit.coef.shape[-1]
    names = [name for name, value in vars(jaxest.Fit).items() if isinstance(value, property)]
    values = [getattr(fit, name, None) for name in names if name[0] != "_" and name != "groups"]
    values += [fit.predict(np.eye(p)), fit.predict_var(np.eye(p)), fit.conf_int()]
    values += [fit.contrast(np.ones(p)), fit.f_test(np.eye(p))]
    leaves = jax.tree.leaves(values)
    assert not any(isinstance(leaf, jax.Array) for leaf in leaves)
    assert np.isfinite(np.asarray(fit.stderr)[..., -1, :]).all()
    return dask.compute(*leaves)


def test_numpy_calls_compile_nothing(rng, compilations, tmp_path, monkeypatch):
    X, y, labels = normal(rng, 43, 3), normal(rng, 9, 43), np.arange(43) % 4
    S, P, where = definite(rng, 43), definite(rng, 3), rng.random((9, 43)) < 0.9
    kinds = [Dense, Factor, Precision, lambda M: Diagonal(np.diag(M)), lambda _: AR([0.5, 0.2], 1)]
    summary = jaxest.summarize(X, y).update(X, y, forget=0.9).merge(jaxest.summarize(X, y))
    grouped = jaxest.lse(pd.DataFrame(X), pd.Series(y[0]), groups=labels, robust="HC3")
    for fit in [
        jaxest.lse(X, y, robust="HC1"),
        jaxest.lse(X, dask.array.from_array(y, (4, -1))),
        jaxest.wls(X, y, noise=AR(np.full((9, 1), 0.5))),
        *(jaxest.lmmse(X, y, noise=kind(S), prior=kind(P), where=where) for kind in kinds),
        jaxest.lmmse(np.tile(X, 50), y, noise=Diagonal(y**2) + Factor(X), prior=1),
        grouped,
        summary.lse(),
        summary.lmmse(prior=1),
        jaxest.rolling(X, y, window=20),
        jaxest.rolling(X, y[0], window=5, groups=labels),
    ]:
        read_all(fit)
    grouped.predict_var(X, groups=labels)
    jaxest.mse(X, noise=Dense(S), prior=1)
    jaxest.gain(X, prior=1), jaxest.leave_one_out(X, y[0], groups=labels)
    jaxest.xarray.lse(X, xr.DataArray(y, dims=("site", "time")), dim="time")
    monkeypatch.chdir(tmp_path)
    np.save("X", X), np.save("y", y)
    assert not main(["fit", "X.npy", "y.npy", "--out", "results", "--cov"])
    assert not compilations


def test_numpy_tuning_compiles_nothing(rng, compilations):
    X, y = normal(rng, 30, 8, 3), normal(rng, 30, 8)
    table = jaxest.tune_prior(X.reshape(-1, 3), y.ravel(), groups=np.arange(240) // 2, varying=[0])
    table.fit.predict_var(X[0], groups=np.arange(8) * 50)
    for prior, pooled in ("full", True), ("isotropic", False), ("diagonal", False):
        tuned = jaxest.tune_prior(X, y, prior=prior, pooled=pooled, varying=[2, 1])
        tuned.to_frame(), tuned.fit.cov
    table.f_test(np.eye(3))
    assert not compilations


def test_a_loop_over_lengths(rng, compilations):
    X, y = normal(rng, 1000, 250, 3), normal(rng, 1000, 250)
    for n in range(50, 250):
        coef = jaxest.lse(X[:, :n], y[:, :n]).coef
        assert_close(coef[n], np.linalg.lstsq(X[n, :n], y[n, :n])[0])
    assert not compilations


SIDE_BY_SIDE = """
import multiprocessing, warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
import dask.array, jax, numpy as np, jaxest

rng = np.random.default_rng(0)
X, beta = np.tile(rng.normal(size=(40, 100, 24)), (100, 1, 1)), np.arange(24.0)
y, where = X @ beta, rng.random((1000, 40)) < 0.9
S = np.eye(40) + rng.uniform(0, 0.5, (1000, 1, 1))

def fit(_):
    return np.allclose(jaxest.lse(X, y).coef, beta)

def errors(X, S):
    return jaxest.mse(X, noise=jaxest.Dense(S), true_noise=jaxest.Dense(2 * S))

if __name__ == "__main__":
    warnings.simplefilter("ignore")  # Python and JAX both warn of any fork beside threads
    assert fit(0)
    methods = {"fork", "spawn"}.intersection(multiprocessing.get_all_start_methods())
    contexts = map(multiprocessing.get_context, methods)
    for pool in ThreadPoolExecutor(4), *(ProcessPoolExecutor(2, each) for each in contexts):
        with pool:
            assert all(pool.map(fit, range(4)))
    design = X[0, :40, :3]
    blocks = dask.array.from_array(np.tile(design @ beta[:3], (1000, 1)), (100, -1))
    lazy = jaxest.wls(design, blocks, noise=jaxest.Dense(S), where=where)
    for scheduler in "threads", "processes":
        assert np.allclose(lazy.compute(scheduler=scheduler, num_workers=2).coef, beta[:3])
    expected = 2 * np.linalg.inv(design.T @ np.linalg.inv(S) @ design).trace(axis1=1, axis2=2)
    with ThreadPoolExecutor(2) as pool:
        assert np.allclose(list(pool.map(errors, [design] * 4, [S] * 4)), expected)
    both = jax.jit(lambda X, S: errors(X, S) + errors(X, S[::-1])[::-1])
    assert np.allclose(both(design, S), 2 * expected, 1e-4)
"""


def test_threads_pools_and_fits_side_by_side_all_finish(tmp_path):
    (script := tmp_path / "script.py").write_text(SIDE_BY_SIDE)
    subprocess.run([sys.executable, script], check=True, timeout=200)


def total(fit):
    return (
        fit.coef.sum() + fit.stderr.sum() + fit.f_test(jnp.eye(fit.coef.shape[-1])).statistic.sum()
    )


PROGRAMS = {
    "matrices": lambda X, y: total(
        jaxest.lmmse(
            X, y, noise=Dense(X @ X.mT + jnp.eye(70)), prior=Precision(X.mT @ X), where=y > 0
        )
    ),
    "many columns": lambda X, y: total(jaxest.wls(jnp.tile(X, 90), y, weights=y, robust="HC0")),
    "wide": lambda X, y: jaxest.lmmse(
        jnp.tile(X.mT, 2), y[..., :3], noise=1, prior=Diagonal(jnp.tile(y, 2))
    ).mse.sum(),
    "streams": lambda X, y: (
        total(jaxest.summarize(X, y).update(X, y).lse()) + jaxest.rolling(X, y, window=9).coef.sum()
    ),
    "pools": lambda X, y: jax.vmap(jaxest.tune_prior)(X, y).prior_cov.sum(),
    "a prior each": lambda X, y: jaxest.tune_prior(X, y, pooled=False, varying=[0, 1]).params.sum(),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_cpu_program_calls_lapack_on_a_batch(name):
    """Two such calls at once can wait for each other for ever."""
    shapes = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(2, 5, 70, 3), (2, 5, 70)])
    program = jax.jit(jax.value_and_grad(PROGRAMS[name], (0, 1))).trace(*shapes)
    text = program.lower(lowering_platforms=("cpu",)).as_text()
    assert "custom_call" in text and "stablehlo.cholesky" not in text
    for shape in re.findall(
        r"(?:@lapack_|stablehlo.triangular_solve).* : \(tensor<([\dx]+)x", text
    ):
        assert set(shape.split("x")[:-2]) <= {"1"}


@pytest.mark.parametrize("groups", [None, np.arange(600) % 2])
def test_a_double_design_beside_jax_predicts_to_single_precision(rng, groups):
    k = np.arange(600.0)
    X, y = line(1.7e9 + k), (k / 100 + normal(rng, 600) / 10).astype("f4")
    fit, expected = (
        jaxest.lse(X, jnp.asarray(y), groups=groups),
        jaxest.lse(line(k), y, groups=groups),
    )
    for method in jaxest.Fit.predict, jaxest.Fit.predict_var:
        for rows in X, X.astype(int):
            ours = method(fit, rows, groups=groups)
            assert ours.dtype == fit.coef.dtype == np.float32
            assert_close(ours, method(expected, line(k), groups=groups), 1e-6)
    if groups is None:
        assert_close(fit.predict(X), np.polyval(np.polyfit(k, y, 1), k), 1e-6)
        exact = jnp.array([[1, 1.7e9]])
        assert_close(jaxest.lse(X, y).predict(exact), expected.coef[:1], 1e-5)


def test_imports_have_no_circle():
    root, imports = Path(jaxest.__file__).parent, {}
    for path in root.rglob("*.py"):
        name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        nodes = ast.walk(ast.parse(path.read_text("utf-8")))
        imports[name] = {
            target
            for node in nodes
            if isinstance(node, ast.ImportFrom)
            for target in (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
        }
    assert "jaxest.fit" in graphlib.TopologicalSorter(imports).static_order()
