"""Independent answers: LAPACK, mpmath and the textbook's dense formulas."""

import contextlib
import warnings

import mpmath
import numpy as np
import scipy.linalg

import jaxest


@contextlib.contextmanager
def failures_expected():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jaxest.EstimationWarning)
        yield


def assert_close(actual, expected, tolerance=1e-10):
    """Relative to the largest finite entry of the expected value."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    size = np.max(abs(expected), initial=0, where=np.isfinite(expected))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * (size or 1))


def normal(rng, *shape, dtype=np.float64):
    values = rng.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = (values + 1j * rng.standard_normal(shape)) / np.sqrt(2)
    return values.astype(dtype)


def definite(rng, *shape, dtype=np.float64):
    root = normal(rng, *shape, 2 * shape[-1], dtype=dtype)
    return root @ root.conj().mT / (2 * shape[-1])


def line(x):
    return np.stack([np.ones_like(x), x], axis=-1)


def gels(X, y):
    """Householder QR in the data's precision: the estimate, rss and the diagonal of (XᴴX)⁻¹."""
    p = X.shape[1]
    factored, solution, _ = scipy.linalg.get_lapack_funcs("gels", (X, y))(X, y)
    inverse = scipy.linalg.solve_triangular(factored[:p], np.eye(p, dtype=X.dtype))
    return solution[:p], np.sum(abs(solution[p:]) ** 2), np.sum(abs(inverse) ** 2, axis=1)


def exact(X, y):
    """The same, to 60 digits."""
    with mpmath.workdps(60):
        A, b = mpmath.matrix(X.tolist()), mpmath.matrix(y.tolist())
        inverse = (A.H * A) ** -1
        coef = inverse * (A.H * b)
        rss = mpmath.norm(b - A * coef) ** 2
    kind = complex if X.dtype.kind == "c" else float
    diagonal = [float(mpmath.re(inverse[i, i])) for i in range(X.shape[1])]
    return np.array([kind(value) for value in coef]), float(rss), np.array(diagonal)


def dense_gls(X, y, noise, xp=np):
    left = xp.linalg.solve(noise, X).conj().T
    cov = xp.linalg.inv(left @ X)
    coef = cov @ left @ y
    r = y - X @ coef
    return {"coef": coef, "cov": cov, "rss": (r.conj() @ xp.linalg.solve(noise, r)).real}


def dense_lmmse(X, y, noise, prior, mean, xp=np):
    S = X @ prior @ X.conj().T + noise
    gain, e = xp.linalg.solve(S, X @ prior).conj().T, y - X @ mean
    coef = mean + gain @ e
    r = y - X @ coef
    deviance = xp.linalg.slogdet(S)[1] + (e.conj() @ xp.linalg.solve(S, e)).real
    if xp.iscomplexobj(S):
        evidence = -deviance - len(y) * np.log(np.pi)
    else:
        evidence = -(deviance + len(y) * np.log(2 * np.pi)) / 2
    return {
        "coef": coef,
        "cov": prior - gain @ X @ prior,
        "rss": (r.conj() @ xp.linalg.solve(noise, r)).real,
        "log_evidence": evidence,
    }


def assert_matches(fit, expected, index=(), tolerance=1e-10):
    for name, value in expected.items():
        assert_close(getattr(fit, name)[index], value, tolerance)
