"""The contract: within 10× of Householder QR in the same precision, or within 100 ulp."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import jaxest
from jaxest import Status
from tests.references import assert_close, exact, failures_expected, gels, line, normal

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
def test_wide_designs_at_the_edge_of_one_pass(rng, dtype, n, p):
    """An intercept beside columns with a common mean is the worst case of a Gram matrix."""
    for inflation in 0, 3, 6, 12, 25, 50:
        X = normal(rng, 12, n, p, dtype=dtype) + (inflation / 2 / p) ** 0.5
        X[..., 0] = 1
        y = X.sum(-1) + responses(rng, X, 0.01)
        assert_as_accurate_as_qr(jaxest.lse(X, y, scale=1), X, y)


@pytest.mark.parametrize(("dtype", "p"), [("f4", 12), ("c16", 6)])
def test_rows_that_take_several_stretches(rng, dtype, p):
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
    np.testing.assert_allclose(fit.coef, [coef[0] / 5e9, coef[1] * 1e9, coef[0] / 2.5e9], 1e-12)
    assert_close(fit.stderr, [np.inf, 1e9 * np.sqrt(rss / 18 * variances[1]), np.inf])


NIST = "Norris Pontius NoInt1 NoInt2 Filip Longley Wampler1 Wampler2 Wampler3 Wampler4 Wampler5"


@pytest.mark.parametrize("name", NIST.split())
@pytest.mark.parametrize("copies", [1, 16], ids=["straight to QR", "up the ladder"])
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
