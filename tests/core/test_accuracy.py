"""The contract: within 10× of Householder QR in the same precision, or within 100 ulp."""

import json
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxest
from jaxest import Status
from tests.references import (
    assert_close,
    assert_each_close,
    exact,
    failures_expected,
    gels,
    line,
    normal,
)

pytestmark = pytest.mark.usefixtures("each_route")


def with_spectrum(rng, count, n, p, kappa, dtype):
    wide = np.result_type(dtype, float)
    U, V = (np.linalg.qr(normal(rng, count, k, p, dtype=wide))[0] for k in (n, p))
    return (U * np.geomspace(1, 1 / kappa, p) @ V).astype(dtype)


def responses(rng, X, noise):
    mean = np.einsum("bnp,bp->bn", X, normal(rng, len(X), X.shape[-1], dtype=X.dtype))
    return (mean + noise * normal(rng, *mean.shape, dtype=X.dtype)).astype(X.dtype)


def extended(X, y):
    """Gram-Schmidt with 64-bit mantissas, for batches too large for mpmath."""
    A = np.column_stack([X, y]).astype(np.result_type(X, np.longdouble))
    p = X.shape[1]
    T = np.eye(p + 1, dtype=A.dtype)
    for k in range(p):
        size = np.sqrt(np.sum(abs(A[:, k]) ** 2))
        A[:, k], T[:, k] = A[:, k] / size, T[:, k] / size
        parts = A[:, k].conj() @ A[:, k + 1 :]
        A[:, k + 1 :] -= np.outer(A[:, k], parts)
        T[:, k + 1 :] -= np.outer(T[:, k], parts)
    return -T[:p, p], np.sum(abs(A[:, p]) ** 2), np.sum(abs(T[:p, :p]) ** 2, axis=1)


def assert_as_accurate_as_qr(fit, X, y, part=slice(None), truth=extended):
    X = np.broadcast_to(X, (*y.shape, X.shape[-1]))
    ours = fit.coef[part], fit.rss[part], fit.stderr[part] ** 2
    theirs, true = (zip(*map(f, X[part], y[part]), strict=True) for f in (gels, truth))
    for name, *values in zip(("coef", "rss", "variance"), ours, theirs, true, strict=True):
        a, b, c = (np.reshape(v, (len(v), -1)).astype(complex) for v in values)
        our_error, qr_error = (
            np.quantile(np.linalg.norm(v - c, axis=1) / np.linalg.norm(c, axis=1), 0.9)
            for v in (a, b)
        )
        assert our_error <= max(10 * qr_error, 100 * np.finfo(X.dtype).eps), (name, part)
    assert fit.ok[part].all()


def joined(fits):
    fits = list(fits)
    names = "coef", "rss", "stderr", "ok"
    return SimpleNamespace(**{k: np.concatenate([getattr(fit, k) for fit in fits]) for k in names})


def conditions(dtype):
    return [1, 4, 8, *np.geomspace(30, 0.01 / np.finfo(dtype).eps, 9, dtype=float)]


@pytest.mark.parametrize(
    ("dtype", "n", "p"),
    [
        ("f4", 30, 4),
        ("f8", 30, 4),
        ("c8", 12, 3),
        ("c16", 12, 3),
        ("f8", 900, 2),
        ("c16", 1100, 2),
        ("f8", 60, 11),
        ("f4", 60, 18),
        ("f4", 70, 22),
        ("c16", 40, 11),
    ],
)
def test_every_condition_in_one_batch(rng, dtype, n, p):
    groups = [with_spectrum(rng, 30, n, p, kappa, dtype) for kappa in conditions(dtype)] * 2
    singular = normal(rng, 30, n, p, dtype=dtype)
    singular[..., -1] = singular[..., 0]
    X = np.concatenate([*groups, singular])
    noise = np.repeat([0.01] * 12 + [1000 * np.finfo(dtype).eps] * 12 + [1], 30)
    y = responses(rng, X, noise[:, None])
    with failures_expected():
        fit = jaxest.lse(X, y, scale=1)
    for start in range(0, len(X) - 30, 30):
        assert_as_accurate_as_qr(fit, X, y, slice(start, start + 30))
    assert (fit.rank[-30:] == p - 1).all() and (fit.status[-30:] == Status.RANK_DEFICIENT).all()
    expected = np.linalg.pinv(singular, rtol=1e-5) @ y[-30:, :, None]
    assert_close(fit.coef[-30:], expected[..., 0], 200 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("masked", [False, True])
def test_one_design(rng, dtype, masked):
    """Over several designs: one design's rounding is a single draw, for us and for `gels` alike."""
    for kappa in conditions(dtype):
        X = with_spectrum(rng, 5, 30, 4, kappa, dtype).repeat(16, axis=0)
        for noise in 0.01, 1000 * np.finfo(dtype).eps:
            y, where = responses(rng, X, noise), np.ones((16, 30), bool) if masked else None
            fits = [jaxest.lse(X[i], y[i : i + 16], scale=1, where=where) for i in range(0, 80, 16)]
            assert_as_accurate_as_qr(joined(fits), X, y)


@pytest.mark.parametrize(("dtype", "n", "p"), [("f4", 200, 40), ("f8", 2101, 21)])
def test_wide_designs_with_a_common_mean(rng, dtype, n, p):
    """Beside an intercept, these are the worst case of a Gram matrix."""
    for inflation in 0, 3, 6, 12, 25, 50:
        X = normal(rng, 12, n, p, dtype=dtype) + (inflation / 2 / p) ** 0.5
        X[..., 0] = 1
        y = X.sum(-1) + responses(rng, X, 0.01)
        assert_as_accurate_as_qr(jaxest.lse(X, y, scale=1), X, y)


@pytest.mark.parametrize(("dtype", "p"), [("f4", 12), ("c16", 6)])
def test_few_long_problems_with_gaps(rng, dtype, p):
    X = normal(rng, 2, 200_003, p, dtype=dtype)
    y, kept = responses(rng, X, 0.01), rng.random(200_003) < 0.9
    fit = jaxest.lse(X, np.where(kept, y, np.nan), scale=1, where=kept)
    assert_as_accurate_as_qr(fit, X[:, kept], y[:, kept])
    assert (fit.nobs == kept.sum()).all()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("masked", [False, True])
def test_one_long_design(rng, dtype, masked):
    n = 10_001
    where = np.ones((16, n), bool) if masked else None
    for kappa in 1, 3, 300, 0.01 / np.finfo(dtype).eps:
        X = with_spectrum(rng, 16, n, 3, kappa, dtype).repeat(16, axis=0)
        y = responses(rng, X, 1e-3 / n**0.5)
        fit = joined(
            jaxest.lse(X[i], y[i : i + 16], scale=1, where=where) for i in range(0, 256, 16)
        )
        assert_as_accurate_as_qr(fit, X, y, slice(None, None, 16))
    with failures_expected():
        assert (jaxest.lse(X[0][:, [0, 1, 0]], y[:16], scale=1, where=where).rank == 2).all()


@pytest.mark.parametrize(("n", "p"), [(120, 2), (500, 2), (1000, 2), (1000, 11)])
def test_like_terms_that_round_alike(rng, n, p):
    for offset in 0, 1, 1.4, 1.9, 2.5:
        X = normal(rng, 32, n, p)
        X[..., 0], X[..., 1] = 0.1 + rng.random((32, 1)), X[..., 1] + offset
        y = responses(rng, X, 0.01)
        assert_as_accurate_as_qr(jaxest.lse(X, y, scale=1), X, y)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_level_of_long_flat_series(rng, dtype, weighted):
    n = 200_001
    X, level = line(normal(rng, n, dtype=dtype)), rng.uniform(1, 2, (16, 1)).astype(dtype)
    weights = np.full((16, n) if weighted else n, 0.3, dtype)
    coef = jaxest.wls(X, level.repeat(n, axis=1), weights=weights).coef
    assert_close(coef, level * [1, 0], 50 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_calendar_years_against_mpmath(rng, dtype):
    X = line(rng.uniform(1990, 2030, (20, 25))).astype(dtype)
    y = responses(rng, X, 0.5)
    assert_as_accurate_as_qr(jaxest.lse(X, y, scale=1), X, y, truth=exact)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_rank_is_judged_alike_on_many_rows(rng, dtype):
    n = 300_001
    dummy = rng.random(n) < 0.3
    trap = np.column_stack([np.ones(n), dummy, ~dummy])
    X = np.stack([trap, with_spectrum(rng, 1, n, 3, 0.01 / np.finfo(dtype).eps, dtype)[0]]).astype(
        dtype
    )
    y = responses(rng, X, 1e-3)
    with failures_expected():
        assert jaxest.lse(X, y).rank.tolist() == [2, 3]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_ten_million_rows(rng, dtype):
    X = line(rng.uniform(1990, 2030, (1, 10_000_000))).astype(dtype)
    y = responses(rng, X, 0.5)
    assert_as_accurate_as_qr(jaxest.lse(X, y, scale=1), X, y)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("n", [6, 24, 1000, 40_000])
def test_constant_columns_and_dummy_traps_are_found(rng, dtype, n):
    count = 50 if n <= 1000 else 5
    constants = line(np.r_[101.37, rng.uniform(0.1, 1000, count - 1)][:, None].repeat(n, 1))
    levels = rng.permuted(np.tile(np.arange(n) % 4, (count, 1)), axis=1)
    traps = np.concatenate([np.ones((count, n, 1)), np.eye(4)[levels]], axis=-1)
    y = normal(rng, count, n, dtype=dtype) + 3

    def through_constant(X, y):
        first = X[:, 0].astype(float)
        return y.mean(1, float, keepdims=True) * first / (first**2).sum(1, keepdims=True)

    def through_means(X, y):
        means = (X[..., 1:] * y[..., None]).sum(1, np.longdouble) / X[..., 1:].sum(1)
        shared = means.sum(1, keepdims=True) / 5
        return np.hstack([shared, means - shared]).astype(float)

    for X, shortest in (
        (constants.astype(dtype), through_constant),
        (traps.astype(dtype), through_means),
    ):
        with failures_expected():
            fits = jaxest.lse(X, y), jaxest.lse(X[0], y), jaxest.lse(X[0], y[0])
        for fit in fits:
            assert (fit.status == Status.RANK_DEFICIENT).all() and (
                fit.rank == X.shape[-1] - 1
            ).all()
        assert_close(fits[0].coef, shortest(X, y), 20 * np.finfo(dtype).eps)
        assert_close(fits[1].coef, shortest(X[:1], y), 20 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("dtype", "size"), [("f4", 1e4), ("f8", 1e9)])
def test_separate_dependences_among_columns_of_any_size(rng, dtype, size):
    a, b, c, y = normal(rng, 4, 50, dtype=dtype)
    with failures_expected():
        fit = jaxest.lse(np.column_stack([a * size, b / size, c, 2 * a * size, 4 * b / size]), y)
    shares = np.array([1 / 5 / size, size / 17, 1, 2 / 5 / size, 4 * size / 17])
    expected = np.linalg.lstsq(np.column_stack([a, b, c]), y)[0][[0, 1, 2, 0, 1]]
    assert_close(fit.coef / shares, expected, 30 * np.finfo(dtype).eps)
    assert np.isfinite(fit.stderr).tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8"])
@pytest.mark.parametrize(("n", "kept"), [(2, 2), (30, 2), (30, 30)])
@pytest.mark.parametrize("form", ["narrow", "wide"], indirect=True)
def test_posteriors_against_qr_of_the_stacked_rows(rng, form, dtype, n, kept):
    p, where = 4, rng.permutation(n) < kept
    for strength in np.geomspace(1e-3, 0.001 / np.finfo(dtype).eps, 6).tolist():
        X = strength * with_spectrum(rng, 32, max(n, p), p, 10, dtype)[:, :n]
        y = responses(rng, X, 1)
        fit = jaxest.lmmse(X, y, noise=1, prior=1, where=where)
        A = np.concatenate([X[:, where], np.tile(np.eye(p, dtype=dtype), (32, 1, 1))], axis=1)
        b = np.pad(y[:, where], ((0, 0), (0, p)))
        rss = fit.rss + (abs(fit.coef) ** 2).sum(1)
        stacked = SimpleNamespace(coef=fit.coef, rss=rss, stderr=fit.stderr, ok=fit.ok)
        assert_as_accurate_as_qr(stacked, A, b)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("n", "p", "width"), [(1000, 200, 0.01), (1000, 96, 0.03), (200, 60, 0.1)])
@pytest.mark.parametrize("form", ["narrow", "roots"], indirect=True)
def test_many_columns_that_are_only_rounding(rng, form, dtype, n, p, width):
    """Smooth bumps, whose later columns lie in the span of the earlier ones."""
    t = np.linspace(0, 1, n)
    X = (10 * np.exp(-((t[:, None] - np.linspace(0, 1, p)) ** 2) / width)).astype(dtype)
    y = (10 * np.sin(6 * t) + normal(rng, 3, n)).astype(dtype)
    A, b = np.vstack([X, np.eye(p, dtype=dtype)]), np.pad(y, ((0, 0), (0, p)))
    fit = jaxest.lmmse(X, y, noise=1, prior=1)
    rss = fit.rss + (fit.coef**2).sum(1)
    stacked = SimpleNamespace(coef=fit.coef, rss=rss, stderr=fit.stderr, ok=fit.ok)
    assert_as_accurate_as_qr(stacked, A, b, slice(1))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_real_weights(reference_data, dtype):
    """Diffusion MRI, whose weights span eight orders of magnitude."""
    with np.load(reference_data / "real/dmri_small_64D.npz") as file:
        data = dict(file)
    signal, g = data["signal"].reshape(-1, 65)[::4].astype(dtype), np.nan_to_num(data["bvecs"])
    i, j = np.triu_indices(3)
    X = np.column_stack([np.ones(65), -data["bvals"][:, None] * g[:, i] * g[:, j]]).astype(dtype)
    y, root = np.log(signal.clip(1)), np.exp2(np.frexp(signal)[1]).astype(dtype) * (signal > 0)
    fit = jaxest.wls(X, y, weights=root**2, scale=1)
    assert_as_accurate_as_qr(fit, root[..., None] * X, root * y)


@pytest.mark.parametrize(("dtype", "n", "p"), [("f4", 700, 3), ("c16", 12, 3)])
def test_under_jit(rng, dtype, n, p):
    """XLA's products and its threads, which flush subnormal numbers, round unlike NumPy's."""

    @jax.jit
    def fit(X, y):
        fit = jaxest.lse(X, y, scale=1)
        return fit.coef, fit.rss, fit.stderr, fit.ok, fit.rank

    with jax.enable_x64(True):
        for kappa in conditions(dtype):
            X = with_spectrum(rng, 20, n, p, kappa, dtype)
            y = responses(rng, X, 1000 * np.finfo(dtype).eps)
            coef, rss, stderr, ok, _ = map(np.asarray, fit(X, y))
            assert_as_accurate_as_qr(
                SimpleNamespace(coef=coef, rss=rss, stderr=stderr, ok=ok), X, y
            )
        tiny = float(np.finfo(dtype).tiny) ** 0.6
        assert_close(fit(X * tiny, y * tiny)[0], coef, 0.05)
        X[..., 0], X[..., 1] = 1, rng.uniform(0.1, 1000, (20, 1))
        assert (fit(X, y)[-1] == p - 1).all()


@pytest.mark.parametrize("p", [256, 257])
def test_both_sides_of_the_widest_kernel(rng, p):
    X, y = normal(rng, 2, 300, p), normal(rng, 2, 300)
    X[1, :, 0] = X[1, :, 1]
    with failures_expected():
        fit = jaxest.lse(X, y)
    assert_close(fit.coef, np.vecdot(np.linalg.pinv(X, 1e-10), y[:, None]))
    assert fit.rank.tolist() == [p, p - 1] and np.isinf(fit.stderr).sum() == 2


@pytest.mark.parametrize(("dtype", "size"), [("f4", 1e25), ("f8", 1e200)])
@pytest.mark.parametrize("shared", [False, True])
def test_data_whose_squares_leave_the_range(rng, dtype, size, shared):
    X = normal(rng, 1 if shared else 16, 10, 2, dtype=dtype)
    y = responses(rng, np.broadcast_to(X, (16, 10, 2)), 0.1)
    plain = jaxest.lse(X, y)
    for a, b in (size, size), (1 / size, 1 / size), (1, size), (1, 1 / size), (1 / size, 1):
        fit = jaxest.lse(X * a, y * b)
        assert_close(fit.coef * (a / b), plain.coef, 100 * np.finfo(dtype).eps)
        assert_close(fit.stderr * (a / b), plain.stderr, 1000 * np.finfo(dtype).eps)
        assert_close(fit.r2, plain.r2, 100 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("dtype", "size"), [("f4", 1e25), ("f8", 1e200)])
def test_columns_whose_ratio_leaves_the_range(rng, dtype, size):
    X, y = normal(rng, 16, 40, 3, dtype=dtype), normal(rng, 16, 40, dtype=dtype)
    for variance in None, 1:
        prior = jaxest.Diagonal(np.array([np.inf, variance or np.inf, np.inf], dtype))
        cov = np.linalg.inv(X.mT.astype(float) @ X + np.diag(1 / prior.var))
        for units in np.array([[size, 1, 1 / size], [1 / size, 1, size]], dtype):
            if variance is None:
                fit = jaxest.lse(X * units, y, scale=1)
            else:
                fit = jaxest.lmmse(X * units, y, noise=1, prior=prior)
            tolerance = 100 * np.finfo(dtype).eps
            assert_close(fit.coef * units, np.matvec(cov, np.vecmat(y, X)), tolerance)
            assert_close(fit.stderr * units, cov.diagonal(0, 1, 2) ** 0.5, tolerance)


@pytest.mark.parametrize(("dtype", "a", "b"), [("f4", 1e-11, 1e-29), ("f8", 1e-140, 1e-200)])
def test_products_that_underflow_are_not_a_zero_response(rng, dtype, a, b):
    X = normal(rng, 16, 10, 2, dtype=dtype)
    y = responses(rng, X, 0.1)
    scaled = jaxest.lse(X * a, y * b).coef * (a / b)
    assert_close(scaled, jaxest.lse(X, y).coef, 100 * np.finfo(dtype).eps)


def test_a_deficient_design_with_columns_of_any_size(rng):
    a, b, y = normal(rng, 3, 20)
    with failures_expected():
        fit = jaxest.lse(np.column_stack([1e9 * a, 1e-9 * b, 2e9 * a]), y)
    coef, rss, variances = gels(np.column_stack([a, b]), y)
    assert_each_close(fit.coef, [coef[0] / 5e9, coef[1] * 1e9, coef[0] / 2.5e9], 1e-12)
    assert_close(fit.stderr, [np.inf, 1e9 * np.sqrt(rss / 18 * variances[1]), np.inf])


NIST = "Norris Pontius NoInt1 NoInt2 Filip Longley Wampler1 Wampler2 Wampler3 Wampler4 Wampler5"


@pytest.mark.parametrize("name", NIST.split())
@pytest.mark.parametrize("copies", [1, 16], ids=["alone", "in a batch"])
def test_nist(reference_data, name, copies):
    case = json.loads((reference_data / "nist/certified.json").read_text())[name]
    x, y, model = np.array(case["x"], float), np.array(case["y"], float), case["model"]
    X = x[:, None] ** np.arange(1, model["degree"] + 1) if x.ndim == 1 else x
    X = np.column_stack([np.ones(len(y)), X]) if model["intercept"] else X

    def digits(value, certified):
        certified = np.array(certified, float)
        error = np.max(abs(value - certified) / np.where(certified == 0, 1, abs(certified)))
        return -np.log10(max(error, 1e-15))

    fit, (coef, rss, variances) = jaxest.lse(np.stack([X] * copies), y), gels(X, y)
    assert fit.ok.all()
    assert digits(fit.coef, case["coefficients"]) >= digits(coef, case["coefficients"]) - 1
    stderr = np.sqrt(variances * rss / fit.dof[0])
    assert digits(fit.stderr, case["coefficient_sd"]) >= digits(stderr, case["coefficient_sd"]) - 1
