"""Wrong calls, and data as users hold it."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxest
from jaxest import Dense, Diagonal, Status, lmmse, lse, wls
from tests.references import assert_close, failures_expected, line

X, y = line(np.arange(5.0)), np.array([1.0, 3, 2, 5, 4])
COEF = np.linalg.lstsq(X, y)[0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lse(X[:, 1], y), ValueError, r"X\[\.\.\., None\]"),
        (lambda: lse(X, y[:, None]), ValueError, r"y\[:, 0\]"),
        (lambda: lse(X, np.ones((5, 3))), ValueError, "axis=0"),
        (lambda: lse(X, y[:4]), ValueError, r"5 rows.*\(4,\)"),
        (lambda: lse(X, 1.0), ValueError, "5 rows"),
        (lambda: lse(X, None), TypeError, "y is required"),
        (lambda: lse(X, y, axis=1), ValueError, "axis=1 is out of range"),
        (lambda: lse(np.ones((2, 5, 2)), np.ones((3, 5))), ValueError, r"X \(2,\), y \(3,\)"),
        (lambda: lse(X, [[1, 2], [3]]), ValueError, "ragged"),
        (lambda: lse(X, list("abcde")), TypeError, "y must be an array of numbers"),
        (lambda: lse(X.astype("M8[D]"), y), TypeError, "timedelta64"),
        (lambda: lse(X, y, where=y), TypeError, "where must be boolean"),
        (lambda: lse(X, y, nan_policy="drop"), ValueError, "'propagate', 'omit'"),
        (lambda: lse(X, y, scale="auto"), ValueError, '"estimate"'),
        (lambda: lse(pd.DataFrame(X), pd.Series(y)[::-1]), ValueError, "different pandas indexes"),
        (lambda: lse(pd.DataFrame(X), pd.DataFrame(X)[::-1], axis=0), ValueError, "pandas indexes"),
        (
            lambda: wls(X, pd.Series(y), noise=Diagonal(pd.Series(y)[::-1])),
            ValueError,
            "pandas indexes",
        ),
        (lambda: lse(pd.DataFrame(X).assign(site="a"), y), TypeError, "not numbers: site"),
        (
            lambda: wls(X, np.eye(5), axis=0, noise=Diagonal(np.ones((5, 5)))),
            ValueError,
            "rows last",
        ),
        (lambda: wls(X, y, noise=jaxest.AR(0.5)), ValueError, r"AR\(\[0.5\]\)"),
        (lambda: wls(X, y), ValueError, "neither"),
        (lambda: wls(X, y, weights=[1]), ValueError, "never broadcasts"),
        (lambda: wls(X, y, weights=1j * y), TypeError, "weights must be real"),
        (lambda: wls(X, y, noise=y), TypeError, r"Diagonal\(var\), Dense\(matrix\)"),
        (lambda: wls(X, y, noise=Dense(y)), ValueError, r"\(\.\.\., 5, 5\)"),
        (lambda: lmmse(X, y, noise=1, prior=Diagonal(y)), ValueError, "2 columns"),
        (lambda: lmmse(X, y, noise=1, prior=1, prior_mean=y), ValueError, "prior_mean"),
        (lambda: lse([X] * 3, np.ones((3, 5, 3))), ValueError, r"X\[:, None\] with axis=1"),
        (lambda: lse(X, y).predict([1, 2]), ValueError, r"X\[None\]"),
        (lambda: lse(X, y).log_evidence, AttributeError, "lmmse"),
        (lambda: jax.jit(lambda y: lse(X, y[:4]))(y), ValueError, "5 rows"),
    ],
)
def test_a_wrong_call_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        lambda a: a.astype(">f8"),
        lambda a: a.astype(np.longdouble),
        lambda a: a.astype(np.int64),
        lambda a: np.repeat(a, 2, axis=0)[::2],
        lambda a: a[::-1].copy()[::-1],
        lambda a: a.tolist(),
        lambda a: (pd.DataFrame if a.ndim == 2 else pd.Series)(a).astype("Int64"),
        np.ma.asarray,
    ],
)
def test_data_as_users_hold_it(convert):
    fit = lse(convert(X), convert(y))
    assert type(fit.coef) is np.ndarray and fit.coef.dtype == np.float64
    assert_close(fit.coef, COEF)
    assert_close(fit.predict(convert(X)), X @ COEF)
    assert_close(lse(convert(X), jnp.asarray(y)).coef, COEF, 1e-6)


def test_masked_and_missing_entries():
    expected, hidden = np.linalg.lstsq(X[1:], y[1:])[0], np.arange(5) == 0
    assert_close(lse(X, np.ma.array(y, mask=hidden)).coef, expected)
    assert_close(lse(np.ma.masked_equal(X, 0), y).coef, expected)
    assert_close(
        lse(X, pd.Series(y, dtype="Float64").mask(hidden), nan_policy="omit").coef, expected
    )
    assert_close(wls(X, y, weights=np.where(hidden, np.nan, 1), nan_policy="omit").coef, expected)
    with failures_expected():
        assert lse(X, np.where(hidden, np.inf, y), nan_policy="omit").status == Status.NONFINITE


@pytest.mark.parametrize(
    ("X_type", "y_type", "expected"),
    [
        ("f4", "f4", "f4"),
        ("f2", "f2", "f4"),
        ("f4", "i2", "f4"),
        ("i8", "f4", "f8"),
        ("f4", "c8", "c8"),
    ],
)
def test_precision_follows_the_arrays(X_type, y_type, expected):
    fit = lmmse(X.astype(X_type), y.astype(y_type), noise=0.1, prior=1e9, prior_mean=0.5)
    assert fit.coef.dtype == expected and fit.log_evidence.dtype == np.finfo(expected).dtype
    assert_close(fit.coef, COEF, 1e-5)


def test_jax_in_gives_jax_out():
    fit = lse(jnp.asarray(X, jnp.bfloat16), y)
    assert isinstance(fit.stderr, jax.Array) and fit.coef.dtype == np.float32
    assert_close(fit.coef, COEF, 1e-6)


def test_numpy_call_inside_jit_keeps_double_precision():
    def slope(shift):
        coef = lse(line(4e9 + np.arange(5.0)), y).coef
        assert type(coef) is np.ndarray
        return coef[1] + shift

    assert_close(jax.jit(slope)(0.0), COEF[1], 1e-5)


def test_row_axis(rng):
    cube, w = rng.random((3, 5, 4)), rng.random(5)
    fit = wls(X, cube, weights=w, where=cube > -1, axis=1)
    last = wls(X, np.moveaxis(cube, 1, -1), weights=w, where=np.ones((3, 4, 5), bool))
    assert_close(fit.coef, last.coef)
    assert_close(fit.predict(X[:2]), np.moveaxis(last.coef @ X[:2].T, -1, 1))


def test_empty_batches_and_no_rows():
    empty = lse(np.ones((0, 5, 2)), np.ones((0, 5)))
    assert (empty.coef.shape, empty.cov.shape, empty.predict(X).shape) == (
        (0, 2),
        (0, 2, 2),
        (0, 5),
    )
    assert lmmse(X, jnp.ones((3, 0, 5)), noise=1, prior=1).stderr.shape == (3, 0, 2)
    with failures_expected():
        assert lse(X[:0], y[:0]).status == Status.NO_DATA
    prior = lmmse(X[:0], y[:0], noise=1, prior=4, prior_mean=[1, 2])
    assert_close([*prior.coef, *prior.stderr, prior.log_evidence], [1, 2, 2, 2, 0])


def test_warning_points_at_the_caller():
    with pytest.warns(jaxest.EstimationWarning) as caught:
        lse(X, np.full(5, np.nan))
    assert [warning.filename for warning in caught] == [__file__]
