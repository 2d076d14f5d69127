"""Suites for the methods that learn the noise, from NumPy."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

import jaxest
from bench.data import Draw
from bench.peers import numpy_by_hand
from bench.workloads import in_r, nilearn, ours, peer
from jaxest.benchmark.answers import Answer
from jaxest.benchmark.measure import Case, direct

LIMMA = """
suppressMessages(library(limma))
given <- commandArgs(TRUE)
numbers <- array(readBin(given[1], "double", 1e9), c(6, as.integer(given[2]), 2))
y <- t(numbers[, , 1])
w <- t(numbers[, , 2])
fit <- function() eBayes(lmFit(y, cbind(1, rep(0:1, 3)), weights = w))
time <- median(replicate(3, system.time(fit())[["elapsed"]]))
cat(sprintf("%.17g", c(fit()$p.value[1:100, 2], time)))
"""


def _filtered(X: np.ndarray, Y: np.ndarray, fit: Any) -> Answer:
    """At jaxest's coefficients, by normal equations. The tests check those against nlme."""
    a, lagged = (
        fit(Y).noise.coefs,
        np.pad(X[1:], [(0, 1), (0, 0)]) + np.pad(X[:-1], [(1, 0), (0, 0)]),
    )
    terms = X, -lagged, np.pad(X[1:-1], [(1, 1), (0, 0)])
    powers, parts = a ** np.arange(3), []
    for own in np.array_split(np.arange(len(a)), 1 + len(a) // 2000):
        gram = np.tensordot(powers[own], [X.T @ term for term in terms], 1)
        moment = np.einsum("bk,kpb->bp", powers[own], [term.T @ Y[:, own] for term in terms])
        parts.append(np.linalg.solve(gram, moment[..., None])[..., 0])
    return Answer(np.concatenate(parts), 1e-8)


def autoregressive(draw: Draw) -> Iterator[Case]:
    """Voxels of 200 scans, time first, each with an AR(1) coefficient to estimate."""
    from scipy.signal import lfilter

    count = draw.scaled(100_000)
    for p in 12, 24, 40:
        X = draw.normal((200, p), float)
        X[:, 0] = 1
        Y = X @ draw.normal((p, count), float) + lfilter(
            [1], [1, -0.4], draw.normal((200, count), float), 0
        )
        fit = functools.partial(jaxest.wls, X, axis=0, noise=jaxest.AR.estimate())
        expected = functools.partial(_filtered, X, Y, fit)
        contenders = [ours(fit, Y), peer("nilearn AR(1)", functools.partial(nilearn, X, Y, "ar1"))]
        yield Case(f"{count}×200×{p}", count, contenders, expected, {"nilearn AR(1)": 5}, Y.nbytes)


def genes(draw: Draw) -> Iterator[Case]:
    """Moderated p-values from three samples in each of two groups, with weights per gene."""
    from scipy import special, stats
    from scipy.optimize import brentq

    count, X = max(100, draw.scaled(20_000)), np.column_stack([np.ones(6), np.arange(6) % 2])
    w = draw.rng.uniform(0.5, 2, (count, 6))
    y = draw.normal((count, 6), float) * (4 / draw.rng.chisquare(4, (count, 1)) / w) ** 0.5

    def by_formula() -> Answer:
        cov = np.linalg.inv(X.T @ (w[..., None] * X))
        coef = np.matvec(cov, (w * y) @ X)
        scales = (w * (y - coef @ X.T) ** 2).sum(1) / 4
        logs = np.log(scales) - special.digamma(2) + np.log(2)
        excess = logs.var(ddof=1) - special.polygamma(1, 2)
        half = brentq(lambda x: special.polygamma(1, x) - excess, 1e-3, 1e9)
        prior = np.exp(logs.mean() + special.digamma(half)) / half
        t = coef[:, 1] / np.sqrt(cov[:, 1, 1] * (2 * scales + half * prior) / (2 + half))
        return Answer(2 * stats.t.sf(abs(t), 4 + 2 * half), 1e-8)

    contenders = [
        ours(lambda: jaxest.wls(X, y, weights=w).moderate().contrast(np.eye(2)).pvalue[:, 1]),
        peer("limma", lambda: in_r(LIMMA, np.stack([y, w]), count)),
    ]
    yield Case(f"{count}×6×2", count, contenders, by_formula, {"limma": 10})


def _reweighted(X: np.ndarray, y: np.ndarray) -> Answer:
    w = np.ones_like(y)
    for _ in range(60):
        coef = numpy_by_hand(X, y, w)
        sizes = abs(y - np.matvec(X, coef))
        w = np.minimum(1, 1.345 / 0.6744897501960817 * np.median(sizes, 1, keepdims=True) / sizes)
    return Answer(coef, 1e-6)


def _sandwich(X: np.ndarray, y: np.ndarray, name: str) -> Answer:
    """For 100 rows and four columns."""
    inverse, lags = np.linalg.pinv(X), np.subtract.outer(range(100), range(100))
    slack = 1 - np.vecdot(X, inverse.mT) if name == "HC3" else 1
    pulls = inverse * ((y - np.matvec(X, np.matvec(inverse, y))) / slack)[:, None]
    weights = {
        "HC1": np.eye(100) * 100 / 96,
        "HC3": np.eye(100),
        "cluster": np.kron(np.eye(10), np.ones((10, 10))) * 10 / 9 * 99 / 96,
        "HAC": (1 - abs(lags) / 5).clip(0),
    }
    return Answer(np.vecdot(pulls @ weights[name], pulls) ** 0.5, 1e-9)


def huber(draw: Draw) -> Iterator[Case]:
    """Huber's estimate, with a tenth of the rows far off."""
    count = max(50, draw.scaled(20_000))
    for shape, note in ((count, 100, 4), ""), ((100, 4), ", one design"):
        X = draw.normal(shape, float)
        X[..., 0] = 1
        y = (
            X.sum(-1)
            + draw.normal((count, 100), float)
            - 20 * (draw.rng.random((count, 100)) < 0.1)
        )

        def loop(X: Any = X, y: Any = y) -> np.ndarray:
            from statsmodels.api import RLM

            return np.array([RLM(y[i], X if X.ndim == 2 else X[i]).fit().params for i in range(50)])

        contenders = [
            ours(functools.partial(jaxest.lse, X, y, loss="huber")),
            peer("RLM", direct(loop), 50 / count),
        ]
        yield Case(
            f"{count}×100×4{note}",
            count,
            contenders,
            functools.partial(_reweighted, X, y),
            {"RLM": 200},
        )


def robust(draw: Draw) -> Iterator[Case]:
    """Robust errors beside plain ones."""
    count, labels = draw.scaled(50_000), np.arange(100) // 10
    kinds = {"HC1": "HC1", "HC3": "HC3", "cluster": jaxest.Cluster(labels), "HAC": jaxest.HAC(4)}
    for shape, note in ((count, 100, 4), ""), ((100, 4), ", one design"):
        X, y = draw.normal(shape, float), draw.normal((count, 100), float)

        def errors(kind: Any, X: Any = X, y: Any = y) -> np.ndarray:
            return jaxest.lse(X, y, robust=kind).stderr

        for name, kind in kinds.items():
            expected = functools.partial(_sandwich, X, y, name)
            contenders = [ours(errors, kind), peer("plain", direct(errors, None))]
            yield Case(
                f"{count}×100×4, {name}{note}",
                count,
                contenders,
                expected,
                {"plain": 1 / 3},
            )


SUITES = (autoregressive, genes, huber, robust)
