"""Simulated pools, and the mixed model by dense formulas."""

from types import SimpleNamespace

import numpy as np

from tests.references import normal

COUNT, N, P = 200, 6, 3


def simulate(rng, root, count=COUNT, n=N, dtype=np.float64):
    X = normal(rng, count, n, len(root), dtype=dtype)
    X[..., 0] = 1
    beta = 2 + normal(rng, count, root.shape[1], dtype=dtype) @ root.T
    return (
        X,
        (np.einsum("bnp,bp->bn", X, beta) + normal(rng, count, n, dtype=dtype)).astype(dtype),
        beta,
    )


def dense_evidence(X, y, prior, mean, scale):
    """Summed over the batch, with the slope in the prior."""
    S = X @ prior @ X.conj().mT + scale * np.eye(y.shape[-1])
    e = (y - X @ mean)[..., None]
    pull = X.conj().mT @ np.linalg.solve(S, e)
    slope = pull @ pull.conj().mT - X.conj().mT @ np.linalg.solve(S, X)
    parts = 1 if np.iscomplexobj(S) else 2
    terms = (
        np.linalg.slogdet(parts * np.pi * S)[1]
        + (e.conj().mT @ np.linalg.solve(S, e)).real[..., 0, 0]
    )
    return -terms.sum() / parts, slope.reshape(-1, *prior.shape).mean(0)


def dense_mixed(X, y, groups, prior, scale, learned=slice(None), mean=0):
    """The learned mean and its covariance, the REML evidence, and the groups' posteriors."""
    S = (groups[:, None] == groups) * (X @ prior @ X.conj().T) + np.diag(scale * np.ones(len(y)))
    inverse, p, mean = np.linalg.inv(S), X.shape[1], mean * np.ones(X.shape[1], X.dtype)
    M, parts = np.zeros((p, p), X.dtype), 1 if np.iscomplexobj(X) else 2
    information = (X.conj().T @ inverse @ X)[learned, learned]
    M[learned, learned] = np.linalg.inv(information)
    mean = mean + M @ X.conj().T @ inverse @ (y - X @ mean)
    e = y - X @ mean
    logdet = (
        np.linalg.slogdet(parts * np.pi * S)[1]
        + np.linalg.slogdet(information / (parts * np.pi))[1]
    )
    coef, cov = [], []
    for own in np.unique(groups)[:, None] == groups:
        gain = prior @ X[own].conj().T @ inverse[np.ix_(own, own)]
        A = np.eye(p) - gain @ X[own]
        coef.append(mean + gain @ e[own])
        cov.append(A @ prior + A @ M @ A.conj().T)
    evidence = -(logdet + (e.conj() @ inverse @ e).real) / parts
    return SimpleNamespace(
        mean=mean, M=M, evidence=evidence, coef=np.array(coef), cov=np.array(cov)
    )


def table(rng, count, sizes, p, q, dtype=float):
    """A shuffled table, whose first q coefficients vary."""
    groups = rng.permutation(np.arange(count).repeat(rng.integers(*sizes, count)))
    X = normal(rng, len(groups), p, dtype=dtype)
    X[:, 0] = 1
    own = (X[:, :q] * normal(rng, count, q, dtype=dtype)[groups]).sum(1)
    return X, own + X @ normal(rng, p) + normal(rng, len(X), dtype=dtype), groups
