import datetime
import json
import os
from pathlib import Path

import dask.array
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxest
from tests.references import assert_close, failures_expected

VERSION_1 = Path(__file__).with_name("saved_version_1")
TIMES = np.arange(24.0)
X = pd.DataFrame({"one": 1.0, "time": TIMES / 10, "wave": np.cos(TIMES)})
Y = pd.DataFrame(
    np.sin(np.outer([1, 2, 3, 5], TIMES**2)) + np.array([[0], [3], [-2], [9]]),
    pd.Index(list("abcd"), name="site"),
)
GROUPS = pd.Series(np.repeat(list("pqrs"), 6), name="plot")
LINE = Y.iloc[0] + np.repeat([0, 4, 1, -3], 6)
WIDE = np.cos(np.outer(TIMES[:3], np.arange(200)))


def written(params):
    return jaxest.Diagonal(jnp.exp(params["sizes"][0]))


# What the files of version 1 hold. They are never written again, so these must stay as they are.
RESULTS = {
    "fit": lambda: jaxest.lse(X, Y),
    "robust": lambda: jaxest.lse(X, LINE, groups=GROUPS, robust="HC3"),
    "moderated": lambda: jaxest.wls(X, Y, noise=jaxest.AR.estimate()).moderate(),
    "wide": lambda: jaxest.lmmse(WIDE, [1.0, 2, 4], noise=0.5, prior=2.0),
    "summary": lambda: jaxest.summarize(X, Y, forget=0.9),
    "tuned": lambda: jaxest.tune_prior(X, LINE, groups=GROUPS, varying=["one"], method="reml"),
    "each": lambda: jaxest.tune_prior(X, Y, pooled=False, varying=["one", "wave"]),
}
OTHERS = {
    "huber": lambda: jaxest.lse(X.astype("f4"), Y.astype("f4"), loss="huber", scale=2.0),
    "clusters": lambda: jaxest.lse(X, Y.T.to_numpy() * 1j, axis=0, robust=jaxest.Cluster(GROUPS)),
    "windows": lambda: jaxest.rolling(X, LINE, window=8),
    "lazy": lambda: jaxest.lmmse(X, dask.array.from_array(Y.to_numpy(), 2), noise=1.0, prior=1.0),
    "from JAX": lambda: jaxest.lse(X, jnp.asarray(Y.to_numpy())),
    "summary from JAX": lambda: jaxest.summarize(X, jnp.asarray(Y.to_numpy())),
    "given mean": lambda: jaxest.tune_prior(X, Y, prior="diagonal", prior_mean=0),
    "function": lambda: jaxest.tune_prior(
        X, Y, prior=written, init={"sizes": (np.zeros(1),)}, varying=[0]
    ),
}


def assert_alike(loaded, made, tolerance):
    assert type(loaded) is type(made)
    if isinstance(made, jaxest.Summary):
        loaded, made = (
            s.update(X.iloc[:5, ::-1], Y.iloc[:, :5].to_numpy()).lse() for s in (loaded, made)
        )
    if isinstance(made, jaxest.Tuned):
        pd.testing.assert_frame_equal(loaded.to_frame(), made.to_frame(), rtol=tolerance)
        for name in "prior", "params", "scale", "log_evidence", "prior_mean_cov":
            jax.tree.map(
                lambda a, b: np.testing.assert_allclose(a, b, tolerance),
                getattr(loaded, name),
                getattr(made, name),
            )
        loaded, made = loaded.fit, made.fit
    pd.testing.assert_frame_equal(
        loaded.to_frame(), made.to_frame(), check_dtype=False, rtol=tolerance
    )
    for name in "cov", "rss", "scale", "nobs", "dof", "rank", "cond", "r2", "log_evidence":
        assert hasattr(loaded, name) == hasattr(made, name)
        assert_close(
            getattr(loaded, name, 0), np.asarray(getattr(made, name, 0)), tolerance, nan=True
        )


@pytest.mark.parametrize("name", RESULTS | OTHERS)
def test_what_is_saved_loads(tmp_path, name):
    with failures_expected():
        made = (RESULTS | OTHERS)[name]()
        for _ in range(2):
            jaxest.save(path := tmp_path / "result", jaxest.load(path) if _ else made)
        assert_alike(jaxest.load(path), made, 1e-4 if "JAX" in name else 1e-12)
    assert os.listdir(tmp_path) == ["result"]


@pytest.mark.parametrize("name", RESULTS)
def test_version_1_loads(name):
    with failures_expected():
        assert_alike(jaxest.load(VERSION_1 / f"{name}.npz"), RESULTS[name](), 1e-6)


def test_a_loaded_prior_serves_new_groups():
    loaded, made = jaxest.load(VERSION_1 / "tuned.npz"), RESULTS["tuned"]()
    rows, labels = X.iloc[:2, ::-1], ["q", "new"]
    assert_close(
        loaded.fit.predict_var(rows, groups=labels), made.fit.predict_var(rows, groups=labels), 1e-6
    )
    assert_close(loaded.f_test(["time", "wave"]).pvalue, made.f_test(["time", "wave"]).pvalue, 1e-6)
    assert_close(
        jaxest.load(VERSION_1 / "moderated.npz").noise.coefs,
        RESULTS["moderated"]().noise.coefs,
        1e-6,
    )


@pytest.mark.parametrize(
    "labels",
    [
        [3, 1, 2**62, -5],
        pd.date_range("2020-03-28", periods=4, tz="Europe/Oslo"),
        pd.date_range("2020-01-01", periods=4, freq="ns"),
        pd.period_range("2020", periods=4, freq="Q"),
        pd.interval_range(0.0, 2, 4),
        pd.to_timedelta(range(4), "h"),
        pd.CategoricalIndex(list("wxyz")),
        pd.MultiIndex.from_product([["é", "b"], [1, 2]], names=["s", "k"]),
        [datetime.date(2020, 1, day) for day in range(1, 5)],
    ],
    ids=lambda labels: type(labels).__name__,
)
def test_labels_of_every_kind(tmp_path, labels):
    index = labels if isinstance(labels, pd.Index) else pd.Index(labels)
    groups = index.repeat(6).to_frame(index=False)
    for fit in jaxest.lse(X, Y.set_axis(index)), jaxest.lse(X, LINE, groups=groups):
        jaxest.save(tmp_path / "fit.npz", fit)
        loaded = jaxest.load(tmp_path / "fit.npz")
        assert list(loaded.to_frame().index) == list(fit.to_frame().index)
        assert loaded.to_frame().index.names == fit.to_frame().index.names
    assert_close(loaded.predict(X, groups=groups), fit.predict(X, groups=groups))


def test_a_file_that_is_damaged_foreign_or_newer(tmp_path):
    whole, path = (VERSION_1 / "fit.npz").read_bytes(), tmp_path / "file.npz"
    flipped = whole.replace(jaxest.load(VERSION_1 / "fit.npz").rss.tobytes(), bytes(32))
    np.savez(path, coef=np.ones(3))
    for content in b"", b"text", whole[:-30], whole[: len(whole) // 2], flipped, path.read_bytes():
        path.write_bytes(content)
        with pytest.raises(ValueError, match="cut short or damaged"):
            jaxest.load(path)
    np.savez(path, header=json.dumps({"format": "jaxest", "version": 2}))
    with pytest.raises(ValueError, match="version 2"):
        jaxest.load(path)


def test_a_save_that_fails_leaves_the_earlier_file(tmp_path, monkeypatch):
    jaxest.save(path := tmp_path / "fit.npz", fit := RESULTS["fit"]())
    before = path.read_bytes()
    with pytest.raises(TypeError, match="cannot store the frozenset"):
        jaxest.save(path, jaxest.lse(X, Y.set_axis([frozenset([k]) for k in range(4)])))
    with pytest.raises(TypeError, match="a path and then"):
        jaxest.save(fit, path)
    with pytest.raises(TypeError, match="outside"):
        jax.jit(lambda y: jaxest.save(path, jaxest.lse(np.ones((2, 1), "f4"), y))).trace(np.ones(2))

    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        jaxest.save(path, RESULTS["summary"]())
    assert path.read_bytes() == before and os.listdir(tmp_path) == ["fit.npz"]


@pytest.mark.parametrize(
    "index",
    [
        pd.Index(["a", None, "c", "d"]),
        pd.Index([1, np.nan, 3, 4]),
        pd.Index([2**53 + 1, None, 2**53 + 3, 5], "Int64"),
    ],
    ids=str,
)
def test_missing_labels(tmp_path, index):
    y = Y.set_axis(index)
    jaxest.save(path := tmp_path / "summary.npz", jaxest.summarize(X, y))
    assert_close(jaxest.load(path).update(X, y).lse().rss, 2 * jaxest.lse(X, y).rss)


def test_timestamps_survive_a_save_and_jit(tmp_path):
    design, y = np.column_stack([TIMES**0, 1.7e9 + 60 * TIMES]), jnp.asarray(TIMES + np.sin(TIMES))
    jaxest.save(path := tmp_path / "summary.npz", made := jaxest.summarize(design, y))
    path.chmod(0o600)
    jaxest.save(path, loaded := jaxest.load(path))
    assert (
        jax.tree.structure(loaded) == jax.tree.structure(made)
        and path.stat().st_mode & 0o777 == 0o600
    )
    slope = jax.jit(lambda summary: summary.lse().coef[1])(loaded)
    assert_close(slope, np.polyfit(60 * TIMES, y, 1)[0], 1e-5)
