"""Every kind of prior and noise as a function of a real vector and a matrix, with its reference."""

import numpy as np
import scipy.linalg

import jaxest
from jaxest import AR, Dense, Diagonal, Factor, Isotropic, Precision
from tests.references import normal


def H(a):
    return a.conj().T


def first(v, value):
    return np.where(np.arange(len(v)) == 0, value, 1).astype(v.dtype)


def definite(v, M):
    return M @ H(M) / len(M) + v * np.eye(len(v), dtype=v.dtype)


def ar_matrix(v, M):
    a, lags = M[0, 0] / 4, np.subtract.outer(range(len(v)), range(len(v)))
    return v[0] / (1 - abs(a) ** 2) * np.where(lags >= 0, a, a.conj()) ** abs(lags)


# A covariance, and its matrix.
NOISES = {
    "isotropic": (lambda v, M: Isotropic(v[0]), lambda v, M: v[0] * np.eye(len(v))),
    "diagonal": (lambda v, M: Diagonal(v), lambda v, M: np.diag(v)),
    "dense": (lambda v, M: Dense(definite(v, M)), definite),
    "factor": (lambda v, M: Factor(definite(v, M)), lambda v, M: definite(v, M) @ definite(v, M)),
    "precision": (
        lambda v, M: Precision(definite(v, M)),
        lambda v, M: np.linalg.inv(definite(v, M)),
    ),
    "ar": (lambda v, M: AR(M[0, :1] / 4, v[0]), ar_matrix),
    "low rank": (
        lambda v, M: Diagonal(v) + Factor(M[:, :2]),
        lambda v, M: np.diag(v) + M[:, :2] @ H(M[:, :2]),
    ),
}


def without_first(v, M):
    return definite(v, M) * first(v, 0) * first(v, 0)[:, None]


def flat_first(root):
    return scipy.linalg.block_diag(1, root), 1


def differences(v):
    return np.diff(np.eye(len(v), dtype=v.dtype), axis=0)


def smooth_root(v, M):
    root = np.linalg.pinv(np.sqrt(v[1:, None]) * differences(v))
    return np.column_stack([np.full(len(v), len(v) ** -0.5), root]), 1


# A covariance, and a root of it with the number of leading columns that are flat.
PRIORS = {
    **{
        name: (given, lambda v, M, matrix=matrix: (np.linalg.cholesky(matrix(v, M)), 0))
        for name, (given, matrix) in NOISES.items()
    },
    "vague": (
        lambda v, M: Diagonal(v * first(v, 1e10)),
        lambda v, M: (np.diag(v * first(v, 1e10)) ** 0.5, 0),
    ),
    "singular diagonal": (
        lambda v, M: Diagonal(v * first(v, 0)),
        lambda v, M: (np.diag(v**0.5)[:, 1:], 0),
    ),
    "flat diagonal": (
        lambda v, M: Diagonal(v + (first(v, np.inf) - 1)),
        lambda v, M: flat_first(np.diag(v[1:] ** 0.5)),
    ),
    "singular dense": (lambda v, M: Dense(M[:, :2] @ H(M[:, :2])), lambda v, M: (M[:, :2], 0)),
    "flat dense": (
        lambda v, M: Dense(without_first(v, M) + np.diag(first(v, np.inf) - 1)),
        lambda v, M: flat_first(np.linalg.cholesky(definite(v, M)[1:, 1:])),
    ),
    "flat low rank": (
        lambda v, M: Diagonal(v + (first(v, np.inf) - 1)) + Factor(M[:, :2]),
        lambda v, M: flat_first(np.linalg.cholesky(np.diag(v[1:]) + M[1:, :2] @ H(M[1:, :2]))),
    ),
    "narrow factor": (lambda v, M: Factor(M[:, :3]), lambda v, M: (M[:, :3], 0)),
    "flat precision": (
        lambda v, M: Precision(differences(v).T * v[1:] @ differences(v)),
        smooth_root,
    ),
}


def parameters(rng, size, dtype):
    return rng.uniform(0.5, 2, size).astype(np.finfo(dtype).dtype), normal(
        rng, size, size, dtype=dtype
    )


def widened(*arrays):
    return [a.astype(np.result_type(a, float)) for a in arrays]


def stacked_posterior(X, y, noise, root, flat, mean):
    """By LAPACK's QR of the whitened rows stacked on the prior's."""
    (n, _), k, lower = X.shape, root.shape[1], np.linalg.cholesky(noise)
    white = np.linalg.inv(lower)
    Q, R = np.linalg.qr(np.vstack([white @ X @ root, np.eye(k)[flat:]]))
    inverse = scipy.linalg.solve_triangular(R, np.eye(k))
    to_z, factor = inverse @ H(Q[:n]) @ white, root @ inverse
    z = to_z @ (y - X @ mean)
    coef, parts = mean + root @ z, 1 if np.iscomplexobj(X) else 2
    rss = np.sum(abs(white @ (y - X @ coef)) ** 2)
    logdet = 2 * np.log(abs(np.r_[np.diag(R), np.diag(lower)])).sum()
    deviance = rss + np.sum(abs(z[flat:]) ** 2) + logdet + (n - flat) * np.log(parts * np.pi)
    return {
        "coef": coef,
        "cov": factor @ H(factor),
        "stderr": np.linalg.norm(factor, axis=1),
        "rss": rss,
        "log_evidence": -deviance / parts,
        "gain": root @ to_z,
    }


def arguments(rng, n, p, dtype):
    X, y, mean = (normal(rng, *shape, dtype=dtype) for shape in [(n, p), (n,), (p,)])
    w = parameters(rng, n, dtype)[0]
    return X, y, mean, w, *parameters(rng, n, dtype), *parameters(rng, p, dtype)


def ours(prior, noise, kept, X, y, mean, w, *rest):
    keywords = {"noise": NOISES[noise][0](*rest[:2]), "prior": PRIORS[prior][0](*rest[2:])}
    keywords |= {} if kept.all() else {"weights": w, "where": kept}
    fit = jaxest.lmmse(X, y, prior_mean=mean, **keywords)
    names = "coef", "cov", "stderr", "rss", "log_evidence"
    return {k: getattr(fit, k) for k in names} | {"gain": jaxest.gain(X, **keywords)[:, kept]}


def theirs(prior, noise, kept, *arrays):
    X, y, mean, w, *rest = widened(*arrays)
    S = NOISES[noise][1](*rest[:2])
    S = S if kept.all() else (S / np.sqrt(np.outer(w, w)))[np.ix_(kept, kept)]
    return stacked_posterior(X[kept], y[kept], S, *PRIORS[prior][1](*rest[2:]), mean)
