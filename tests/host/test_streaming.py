"""Arrays that are large, stored or lazy."""

import io
import time
import tracemalloc

import chex
import dask.array
import distributed
import h5py
import numpy as np
import pytest
import zarr

import jaxest
from jaxest.host import chunks
from tests.references import assert_close, failures_expected, line, normal


@pytest.mark.parametrize("storage", ["memory map", "zarr", "hdf5"])
def test_a_stored_cube_is_never_held_whole(rng, tmp_path, monkeypatch, storage):
    monkeypatch.setattr(chunks, "BLOCK_BYTES", 1 << 20)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1 << 20)
    X, cube = line(np.arange(400.0)), normal(rng, 400, 96, 100)
    with h5py.File(tmp_path / "cube.h5", "w") as file:
        if storage == "memory map":
            np.save(tmp_path / "cube.npy", cube)
            stored = np.load(tmp_path / "cube.npy", mmap_mode="r")
        elif storage == "zarr":
            stored = zarr.create_array(tmp_path / "cube.zarr", data=cube, chunks=(100, 16, 20))
        else:
            stored = file.create_dataset("cube", data=cube, dtype=">f8")
        jaxest.lse(X, stored, axis=0)
        tracemalloc.start()
        fit = jaxest.lse(X, stored, axis=0)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < cube.nbytes / 4
    assert_close(fit.coef, np.einsum("pn,nij->ijp", np.linalg.pinv(X), cube))
    assert_close(fit.stderr, jaxest.lse(X, cube, axis=0).stderr)


def test_neighbouring_batch_sizes_share_their_code(rng, monkeypatch):
    chex.clear_trace_counter()
    monkeypatch.setattr(
        jaxest.model.estimates,
        "estimate",
        chex.assert_max_traces(jaxest.model.estimates.estimate, n=2),
    )
    X = normal(rng, 1040, 4, 1)
    for count in range(1015, 1035):
        assert_close(jaxest.lse(X[:count], 2 * X[:count, :, 0]).coef, np.full((count, 1), 2))


@pytest.mark.parametrize("terminal", [True, False])
def test_long_work_shows_progress_in_a_terminal(monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr(chunks, "PATIENCE", 0)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1)
    y = np.arange(10.0)
    assert_close(chunks.in_chunks(lambda leaves, _: leaves[0], [y], 1, 0), y)
    assert ("1/5" in screen.getvalue()) == terminal


def test_a_call_past_the_limits_is_refused_before_it_allocates():
    with pytest.raises(ValueError, match="limit is 4096"):
        jaxest.lse(np.broadcast_to(1.0, (10**6, 10**5)), np.ones(10**6))
    with pytest.raises(ValueError, match="at most 16384 rows"):
        jaxest.wls(np.ones((10**5, 1)), np.ones(10**5), noise=jaxest.Factor(np.ones((10**5, 1))))


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
@pytest.mark.exhaustive
def test_a_dask_worker_can_die(rng):
    X, y = normal(rng, 6, 2), normal(rng, 640, 6)
    slow = dask.array.from_array(y, (32, 6)).map_blocks(
        lambda block: time.sleep(0.1) or block, meta=y[:0]
    )
    fit = jaxest.lse(X, slow)
    assert isinstance(fit.coef, dask.array.Array)
    settings = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with distributed.LocalCluster(**settings) as cluster, distributed.Client(cluster) as client:
        coef, stderr = client.persist([fit.coef, fit.stderr])
        next(distributed.as_completed(distributed.futures_of(coef)))
        cluster.workers[0].process.process._process.kill()
        assert not all(future.done() for future in distributed.futures_of(stderr))
        coef, stderr = dask.compute(coef, stderr)
    expected = jaxest.lse(X, y)
    assert_close([coef, stderr], [expected.coef, expected.stderr])
    assert_close(fit.compute(scheduler="threads").contrast([1, 1]), expected.contrast([1, 1]))


def on_a_table(function, X, y, **keywords):
    return function(np.tile(X, (len(y), 1)), y.ravel(), groups=np.arange(y.size) // 3, **keywords)


LAZY = {
    "lse": lambda X, y: jaxest.lse(X, y, robust="HC3"),
    "wls": lambda X, y: jaxest.wls(X, y, noise=jaxest.AR([0.5])),
    "isotropic": lambda X, y: jaxest.lmmse(X, y, noise=2.0, prior=1.0),
    "dense": lambda X, y: jaxest.lmmse(X, y, noise=2.0, prior=jaxest.Dense(np.eye(6) + 1)),
    "precision": lambda X, y: jaxest.lmmse(X, y, noise=2.0, prior=jaxest.Precision(np.eye(6))),
    "wide": lambda X, y: jaxest.lmmse(np.tile(X, 60), y, noise=2.0, prior=1.0),
    "groups": lambda X, y: on_a_table(jaxest.lmmse, X, y, noise=2.0, prior=1.0),
    "summary": lambda X, y: jaxest.summarize(X, y).lmmse(prior=1.0),
    "windows": lambda X, y: jaxest.rolling(X, y, window=8),
    "pooled": lambda X, y: jaxest.tune_prior(X, y, varying=[1, 0]).fit,
    "each": lambda X, y: jaxest.tune_prior(X, y, pooled=False).fit,
    "short groups": lambda X, y: on_a_table(jaxest.tune_prior, X, y, varying=[0]).fit,
}


@pytest.mark.parametrize("name", LAZY)
def test_each_lazy_member_is_that_from_numpy(rng, name):
    X, y = rng.normal(size=(12, 6)), rng.normal(size=(40, 12))
    with failures_expected():
        lazy, eager = (LAZY[name](X, a) for a in (dask.array.from_array(y, (15, 12)), y))
        computed = lazy.compute()
    for member in "coef", "stderr", "nobs", "rank", "dof", "cond", "rss":
        for fit in lazy, computed:
            assert_close(np.asarray(getattr(fit, member)), getattr(eager, member), 1e-6, nan=True)


@pytest.mark.parametrize(
    "keywords",
    [
        {"loss": "huber"},
        {"noise": jaxest.AR.estimate()},
        {"robust": jaxest.HAC(3)},
        {"robust": "HC2"},
    ],
    ids=str,
)
def test_chunks_side_by_side(rng, monkeypatch, keywords):
    X, y = normal(rng, 200, 6), normal(rng, 200, 7, 301)
    keywords = {"weights": None if "noise" in keywords else np.ones(200), "axis": 0} | keywords
    some = jaxest.wls(X, y[:, 6, -3:], **keywords).stderr
    for size in 1 << 22, 1 << 18:
        monkeypatch.setattr(chunks, "THREAD_BYTES", size)
        assert_close(jaxest.wls(X, y, **keywords).stderr[6, -3:], some, 1e-7)
