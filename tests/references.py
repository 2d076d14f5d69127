"""Independent answers: LAPACK, mpmath and the textbook's dense formulas."""

import contextlib
import warnings

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import scipy.linalg

import jaxest


@contextlib.contextmanager
def failures_expected():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jaxest.EstimationWarning)
        yield


def assert_close(actual, expected, tolerance=1e-10, nan=False):
    """Relative to the largest finite entry that is expected. NaN fails unless it is allowed."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    size = np.max(abs(expected), initial=0, where=np.isfinite(expected))
    np.testing.assert_allclose(
        actual, expected, rtol=0, atol=tolerance * (size or 1), equal_nan=nan
    )


def assert_each_close(actual, expected, rtol, atol=0):
    """Relative to each entry. NaN fails."""
    np.testing.assert_allclose(actual, expected, rtol, atol, equal_nan=False)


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


def assert_matches(fit, expected, index=(), tolerance=1e-10, nan=False):
    for name, value in expected.items():
        assert_close(getattr(fit, name)[index], value, tolerance, nan)


def plain_wls(X, y, w):
    """The estimate, its standard errors and r², by NumPy."""
    root = np.sqrt(w)
    inverse = np.linalg.pinv(root[:, None] * X)
    coef = inverse @ (root * y)
    rss, spread = (w @ abs(y - fitted) ** 2 for fitted in (X @ coef, np.average(y, weights=w)))
    variances = (abs(inverse) ** 2).sum(1) * rss / (len(y) - len(coef))
    return np.concatenate([coef, np.sqrt(variances), [1 - rss / spread]])


def like_plain_wls(fit):
    return jnp.concatenate([fit.coef, fit.stderr, fit.r2[..., None]], -1)


def assert_derivatives(ours, reference, arguments, rng, second=True):
    """Forward, reverse and second derivatives along a line, against differences of NumPy code."""
    moves = [normal(rng, *np.shape(x), dtype=np.result_type(x)) / 8 for x in arguments]
    mix = normal(rng, *reference(*arguments).shape, dtype=complex)

    def along(function):
        return lambda t: (
            mix * function(*(x + t * move for x, move in zip(arguments, moves, strict=True)))
        ).real.sum()

    step, slope = 2e-3, jax.value_and_grad(along(ours))
    values = np.array([along(reference)(k * step) for k in range(-2, 3)])
    first = values @ [1, -8, 0, 8, -1] / (12 * step)
    if not second:
        assert_close(jax.jit(slope)(0.0), [values[2], first], 1e-7)
        return
    curvature = values @ [-1, 16, -30, 16, -1] / (12 * step**2)
    (value, reverse), (forward, bend) = jax.jit(lambda t: jax.jvp(slope, (t,), (1.0,)))(0.0)
    assert_close([value, reverse, forward], [values[2], first, first], 1e-7)
    assert_close(bend, curvature, 1e-5)
