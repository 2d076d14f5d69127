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
from tests.references import assert_close, line, normal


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
