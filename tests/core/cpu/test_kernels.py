"""The kernels at every tail, stride and way of sharing, on arrays that end at a guard page."""

import ctypes
import itertools
import math
import mmap
import os
import platform
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.signal
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxest import Status
from jaxest.core import autoregression, linalg, marginal
from jaxest.core.compress import compress
from jaxest.core.cpu import drivers, gradients, planning, target, threads
from jaxest.core.row_products import Products, Residuals
from jaxest.core.solve import solve
from jaxest.core.types import Prior, Reading, Rows
from tests.references import assert_close, definite, normal

pytestmark = pytest.mark.skipif(os.name != "posix", reason="guard pages need mprotect")
DTYPES = os.environ.get("JAXEST_TEST_DTYPES", "f4 f8 c8 c16").split()


def guarded_empty(shape, dtype, at_start=False):
    """Any access just beyond this array, or with `at_start` just before it, is a crash."""
    size, page = int(np.prod(shape)) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    inner = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    memory[:] = 255  # NaN
    for offset in 0, page + inner:
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), page, 0) == 0
        )
    return np.ndarray(shape, dtype, memory, page if at_start else page + inner - size)


def guarded(rng, array, scramble=True):
    """The same values, stored with the axes in any order, some reversed or with gaps."""
    axes, steps = np.arange(array.ndim), np.ones(array.ndim, int)
    if scramble and rng.random() < 0.6:
        axes, steps = rng.permutation(array.ndim), rng.choice([1, 1, 1, 1, 1, -1, 2], array.ndim)
    shape = [max(0, (array.shape[i] - 1) * abs(steps[i]) + 1) for i in axes]
    stored = guarded_empty(shape, array.dtype, scramble and rng.random() < 0.2)
    view = stored.transpose(np.argsort(axes))[(*(slice(None, None, s) for s in steps), ...)]
    view[...] = array
    return view


@pytest.fixture(autouse=True, scope="module")
def _guarded_results_and_threads():
    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setattr(threads, "np", SimpleNamespace(**vars(np) | {"empty": guarded_empty}))
        patch.setattr(planning, "WORTH_A_THREAD", 1)
        patch.setattr(drivers, "SPLIT_CYCLES", 0)
        yield
    drivers._job.cache_clear()


def expected(A, b, root=None, flat=None, mean=None):
    """By LAPACK in double precision, from whitened rows."""
    A, b, p = A.astype(complex), b.astype(complex), A.shape[1]
    if root is None:
        inverse = np.linalg.pinv(A, 1e-6)
        coef = inverse @ b
    else:
        inverse = root @ np.linalg.pinv(np.vstack([A @ root, np.diag(~flat)]), 1e-9)
        coef = mean + inverse @ np.r_[b - A @ mean, np.zeros(p)]
    return coef, np.linalg.norm(b - A @ coef), inverse @ inverse.conj().T


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_tail_of_batch_rows_and_columns(rng, dtype):
    L, height = target.lane_count(np.dtype(dtype)), target.block_rows(np.dtype(dtype))
    shapes = [(count, 2 * height + 1, 3) for count in range(1, 2 * L + 2)]
    shapes += [(L, n, p) for n, p in itertools.product(range(1, 2 * height + 2), (1, 2, 5))]
    shapes += [(L, 3 * p, p) for p in range(1, L + 3)] + [(L, n, 2) for n in (255, 256, 257, 769)]
    for (count, n, p), shared in itertools.product(shapes, (False, True)):
        X, y = (
            normal(rng, 1 if shared else count, n, p, dtype=dtype),
            normal(rng, count, n, dtype=dtype),
        )
        coef = solve(Rows(guarded(rng, X, False), guarded(rng, y, False)))[0].coef
        inverse = np.linalg.pinv(X.astype(complex))
        errors = abs(coef - (inverse @ y[..., None])[..., 0]).max(-1)
        bound = 50 * np.finfo(dtype).eps * np.linalg.cond(X) * abs(inverse).max((1, 2)) * n**0.5
        assert (errors < bound).all(), (count, n, p, shared)


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=150 if len(DTYPES) > 1 else 60)
@given(
    st.integers(0, 2**32),
    st.sampled_from([(), (3,), (19,), (70,), (600,), (2, 35), (17, 3), (9, 37), (2, 3, 18)]),
    st.one_of(st.integers(1, 40), st.sampled_from([300, 1100])),
    st.one_of(st.integers(1, 6), st.just(16)),
)
def test_any_arguments_sharing_and_strides(dtype, seed, batch, n, p):
    rng, real = np.random.default_rng(seed), np.finfo(dtype).dtype

    def some():
        return tuple(rng.choice([1, size]) for size in batch)

    omit, kind = rng.random() < 0.2, rng.choice(["none", "none", "diagonal", "dense"])
    single = np.complex64 if np.dtype(dtype).kind == "c" else np.float32
    X, y = (
        normal(rng, *some(), n, p, dtype=dtype),
        normal(rng, *batch, n, dtype=rng.choice([dtype, single])),
    )
    w = (
        rng.uniform(0.5, 2, (*some(), n)).astype(rng.choice([real, "f4"]))
        if rng.random() < 0.4
        else None
    )
    mask = rng.random((*some(), n)) < 0.8 if rng.random() < 0.4 else None
    X[..., 0] = np.where(
        rng.random((*X.shape[:-2], 1)) < rng.choice([0, 0.1, 1]), X[..., -1], X[..., 0]
    )
    y[rng.random(y.shape) < (0.1 if omit else 0.05 / n)] = np.nan
    prior = None
    if kind != "none":
        root = np.linalg.cholesky(definite(rng, *some(), p, dtype=dtype))
        prior = Prior(root, np.zeros(root.shape[:-1], bool), normal(rng, *some(), p, dtype=dtype))
        prior = prior._replace(root=abs(root[..., 0]).astype(real)) if kind == "diagonal" else prior

    def stored(arrays):
        return [None if a is None else guarded(rng, a) for a in arrays]

    rows = Rows(*stored([X, y, w, mask]), reading=Reading(omit))
    solution, triangles = solve(rows, prior and Prior(*stored(prior)))[0], compress(rows)

    indices = list(np.ndindex(batch))
    for index in [*indices[-3:], *(indices[i] for i in rng.integers(len(indices), size=12))]:

        def at(array, index=index):
            return array[
                tuple(min(i, size - 1) for i, size in zip(index, array.shape, strict=False))
            ]

        kept = (True if mask is None else at(mask)) & ~(omit & np.isnan(at(y)))
        roots = np.sqrt(np.ones(n) if w is None else at(w), dtype=float)[kept]
        A, b = roots[:, None] * at(X)[kept], roots * at(y)[kept]
        assert at(solution.nobs) == len(b)
        if np.isnan(b).any() or not (len(b) or prior):
            assert at(solution.status) == (Status.NONFINITE if len(b) else Status.NO_DATA)
            assert np.isnan(at(solution.coef)).all() and np.isnan(at(solution.rss))
            continue
        parts = [] if prior is None else [at(a) for a in prior[:3]]
        parts[:1] = [np.diag(parts[0])] if kind == "diagonal" else parts[:1]
        coef, residual, cov = expected(A, b, *parts)
        rank = p if prior else np.linalg.matrix_rank(A, rtol=1e-6)
        assert (at(solution.rank), at(solution.status)) == (rank, rank < p)
        condition = 1 + np.linalg.norm(A) * np.linalg.norm(cov) ** 0.5
        tolerance, F = 30 * np.finfo(dtype).eps * condition, at(solution.factor)[:, :rank]
        assert abs(at(solution.coef) - coef).max() <= tolerance * condition * (1 + abs(coef).max())
        assert abs(at(solution.residual_norm) - residual) <= tolerance * (1 + np.linalg.norm(b))
        assert_close(F @ F.conj().T, cov, tolerance)
        assert (
            abs(at(solution.log_weights) - 2 * np.log(roots).sum()) <= 4 * np.finfo(dtype).eps * n
        )
        if prior is None:
            deviations = b - roots * (roots @ b) / (roots @ roots)
            assert abs(
                at(solution.spread) - np.linalg.norm(deviations)
            ) <= tolerance * np.linalg.norm(b)
        T = np.column_stack([at(triangles.R), at(triangles.projection)])
        whole = np.column_stack([A, b])
        assert_close(T.conj().T @ T, whole.conj().T @ whole, 30 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", DTYPES[1::2])
@pytest.mark.parametrize(("count", "n", "p"), [(1, 1, 1), (9, 3, 5), (16, 16, 16), (35, 41, 3)])
def test_factorisations(rng, dtype, count, n, p):
    A, M = normal(rng, count, n, p, dtype=dtype), definite(rng, count, p, dtype=dtype)
    A[-1, :, 0], tolerance = A[-1, :, -1], 100 * np.finfo(dtype).eps
    R = linalg.cholesky(guarded(rng, M))
    assert_close(R, np.linalg.cholesky(M, upper=True), tolerance)
    assert_close(linalg.divide(guarded(rng, A), guarded(rng, R)) @ R, A, tolerance)

    Q, R = linalg.qr(guarded(rng, A))
    assert_close(Q @ R, A, tolerance)
    assert not np.tril(R, -1).any()
    assert_close(Q.conj().mT @ Q, np.eye(p) * (R != 0), tolerance)

    values, V = linalg.svd(guarded(rng, R))
    assert_close(np.sort(values), np.linalg.svdvals(R)[:, ::-1], tolerance)
    assert_close(V * values[:, None] ** 2 @ V.conj().mT, R.conj().mT @ R, tolerance)

    T = R + linalg.absorption(guarded(rng, R), guarded(rng, M))
    assert_close(T.conj().mT @ T, R.conj().mT @ R + M @ M, tolerance)


@pytest.mark.parametrize("dtype", DTYPES[1::2])
@pytest.mark.parametrize(("count", "q", "width"), [(1, 1, 1), (35, 3, 7), (9, 16, 17), (2, 65, 4)])
def test_marginal_whitening(rng, dtype, count, q, width):
    shapes = (1, q, q), (count, q, q), (count, q, width)
    L, Z, J = (normal(rng, *shape, dtype=dtype) for shape in shapes)
    S, both = np.eye(q) + Z @ L @ (Z @ L).conj().mT, np.concatenate([Z, J], -1)
    rows, gram, logdet = marginal.whiten(*(guarded(rng, a) for a in (L, Z, J)))
    assert_close(rows.conj().mT @ rows, J.conj().mT @ np.linalg.solve(S, J))
    assert_close(gram, Z.conj().mT @ np.linalg.solve(S, both))
    assert_close(logdet, np.linalg.slogdet(S)[1])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("batch", "count", "n"), [(1, 1, 3), (1, 37, 300), (19, 2, 17), (3, 8, 9)])
def test_rows_by_index(rng, dtype, batch, count, n):
    X, y = normal(rng, 1, 50, 2, dtype=dtype), normal(rng, batch, 50, dtype=dtype)
    w, mask = rng.uniform(1, 2, (batch, 50)).astype("f4"), rng.random((1, 50)) < 0.9
    index = np.where(rng.random((count, n)) < 0.2, -1, rng.choice([0, 49, *range(50)], (count, n)))
    rows = Rows(*(guarded(rng, a) for a in (X, y, w, mask))).taken(guarded(rng, index.astype("i4")))
    T = compress(rows, with_ones=True).square()
    A = np.dstack([X.repeat(batch, 0), np.ones_like(y), y])[:, index]
    gram = np.einsum(
        "...n,...ni,...nj->...ij", (index >= 0) * (w * mask)[:, index].astype(float), A.conj(), A
    )
    assert_close(T.conj().mT @ T, gram, 30 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", DTYPES[1::2])
@pytest.mark.parametrize(("count", "n", "order"), [(1, 1, 1), (9, 16, 2), (35, 41, 3)])
def test_the_filter_through_gaps(rng, dtype, count, n, order):
    coefs, mask = normal(rng, count, order, dtype=dtype) / 8, rng.random((count, n)) < 0.8
    A, ar = normal(rng, count, n, 3, dtype=dtype), autoregression.process(coefs)
    whitened, logdet = autoregression.whiten(ar, guarded(rng, A), guarded(rng, mask))
    for i, kept in enumerate(mask):
        # The process from its impulse response, after a long run-in.
        responses = scipy.signal.lfilter([1], [1, *-coefs[i]], np.eye(n + 200), axis=0)[200:][kept]
        cov = responses @ responses.conj().T
        assert_close(whitened[i, kept], np.linalg.solve(np.linalg.cholesky(cov), A[i, kept]))
        assert not whitened[i, ~kept].any()
        assert abs(logdet[i] - np.linalg.slogdet(cov)[1]) < 1e-10


@pytest.mark.parametrize("dtype", DTYPES[1::2])
@pytest.mark.parametrize(("count", "n", "p"), [(8, 1, 1), (19, 16, 4), (35, 41, 3)])
def test_gradients(rng, dtype, count, n, p):
    X, y, coef, Z = (
        normal(rng, count, *s, dtype=dtype) for s in [(n, p), (n,), (p,), (p + 1,) * 2]
    )
    w, live = rng.integers(3, size=y.shape).astype(X.real.dtype), rng.random(count) < 0.8
    columns = np.concatenate([X, (y - np.vecdot(X.conj(), coef[:, None]))[..., None] / 2], -1)
    units = rng.uniform(1, 2, (count, p)).astype(w.dtype)
    columns[..., :p] *= units[:, None]
    both = (w * live[:, None])[..., None] * columns.conj() @ Z
    X[w == 0], y[~live] = np.nan, np.inf
    arrays = (guarded(rng, a) for a in (X, y, w, coef, np.full(count, 0.5, w.dtype), live, units))
    at = Residuals(Rows(*itertools.islice(arrays, 3)), *arrays)
    cotangents = Products(Z[:, :p, :p], Z[:, p, :p], Z[:, :p, p], Z[:, p, p])
    results = gradients.run(at, cotangents, ("dX", "dy"))
    assert_close(results["dX"], both[..., :p], 30 * np.finfo(dtype).eps)
    assert_close(results["dy"], both[..., p], 30 * np.finfo(dtype).eps)


def test_a_count_of_rows_past_single_precision():
    n = (1 << 24) + 3
    X, y = np.broadcast_to(np.float32(1), (1, n, 1)), np.broadcast_to(np.float32(2), (1, n))
    solution, _ = solve(Rows(X, y, mask=np.broadcast_to(True, y.shape)))
    assert solution.nobs == n and math.isclose(solution.coef[0, 0], 2, rel_tol=1e-6)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "features", "width", "dtype"),
    [("haswell", "+avx,+avx2,+fma", 32, "f4"), ("x86-64", "", 16, "c16")],
)
def test_narrower_vectors(name, features, width, dtype):
    if width >= target.VECTOR_BYTES:
        pytest.skip("this processor's own vectors are no wider")
    own = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "JAXEST_TEST_DTYPES": dtype}
    command = [sys.executable, "-m", "pytest", __file__, "-k", "every_tail or any_arguments"]
    assert f"vectors of {width} bytes" in subprocess.check_output(
        command, env=os.environ | own, text=True
    )
