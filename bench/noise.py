"""Suites for the methods that learn the noise, from NumPy."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

import jaxest
from bench.data import Draw, reference
from bench.measure import Case, direct
from bench.workloads import in_r, nilearn, ours, peer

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


def autoregressive(draw: Draw) -> Iterator[Case]:
    """Voxels of 200 scans, time first, each with an AR(1) coefficient to estimate."""
    from scipy.signal import lfilter

    count, lags = draw.scaled(100_000), abs(np.subtract.outer(range(200), range(200)))
    for p in 12, 24, 40:
        X = draw.normal((200, p), float)
        X[:, 0] = 1
        Y = X @ draw.normal((p, count), float) + lfilter(
            [1], [1, -0.4], draw.normal((200, count), float), 0
        )
        fit = functools.partial(jaxest.wls, X, axis=0, noise=jaxest.AR.estimate())
        roots = np.linalg.cholesky(fit(Y[:, :10]).noise.coefs[..., None] ** lags)
        expected = reference(
            np.linalg.solve(roots, X), np.linalg.solve(roots, Y.T[:10, :, None])[..., 0]
        )
        contenders = [ours(fit, Y), peer("nilearn AR(1)", functools.partial(nilearn, X, Y, "ar1"))]
        yield Case(
            f"{count}×200×{p}", count, contenders, expected, 1e-8, {"nilearn AR(1)": 5}, Y.nbytes
        )


def genes(draw: Draw) -> Iterator[Case]:
    """Moderated p-values from three samples in each of two groups, with weights per gene."""
    from scipy import special, stats
    from scipy.optimize import brentq

    count, X = max(100, draw.scaled(20_000)), np.column_stack([np.ones(6), np.arange(6) % 2])
    w = draw.rng.uniform(0.5, 2, (count, 6))
    y = draw.normal((count, 6), float) * (4 / draw.rng.chisquare(4, (count, 1)) / w) ** 0.5

    def by_formula() -> np.ndarray:
        cov = np.linalg.inv(X.T @ (w[..., None] * X))
        coef = np.matvec(cov, (w * y) @ X)
        scales = (w * (y - coef @ X.T) ** 2).sum(1) / 4
        logs = np.log(scales) - special.digamma(2) + np.log(2)
        excess = logs.var(ddof=1) - special.polygamma(1, 2)
        half = brentq(lambda x: special.polygamma(1, x) - excess, 1e-3, 1e9)
        prior = np.exp(logs.mean() + special.digamma(half)) / half
        t = coef[:, 1] / np.sqrt(cov[:, 1, 1] * (2 * scales + half * prior) / (2 + half))
        return 2 * stats.t.sf(abs(t), 4 + 2 * half)[:100]

    contenders = [
        ours(lambda: jaxest.wls(X, y, weights=w).moderate().contrast(np.eye(2)).pvalue[:, 1]),
        peer("limma", lambda: in_r(LIMMA, np.stack([y, w]), count)),
    ]
    yield Case(f"{count}×6×2", count, contenders, by_formula, 1e-8, {"limma": 10})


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
        yield Case(f"{count}×100×4{note}", count, contenders, loop, 1e-6, {"RLM": 200})


def robust(draw: Draw) -> Iterator[Case]:
    """Robust errors beside plain ones."""
    from statsmodels.api import OLS

    count, labels = draw.scaled(50_000), np.arange(100) // 10
    kinds = {
        "HC1": ("HC1", None),
        "HC3": ("HC3", None),
        "cluster": (jaxest.Cluster(labels), {"groups": labels}),
        "HAC": (jaxest.HAC(4), {"maxlags": 4}),
    }
    for shape, note in ((count, 100, 4), ""), ((100, 4), ", one design"):
        X, y = draw.normal(shape, float), draw.normal((count, 100), float)

        def errors(kind: Any, X: Any = X, y: Any = y) -> np.ndarray:
            return jaxest.lse(X, y, robust=kind).stderr

        for name, (kind, settings) in kinds.items():
            expected = (
                OLS(y[0], X if X.ndim == 2 else X[0]).fit(cov_type=name, cov_kwds=settings).bse
            )
            contenders = [ours(errors, kind), peer("plain", direct(errors, None))]
            yield Case(
                f"{count}×100×4, {name}{note}",
                count,
                contenders,
                expected[None],
                1e-9,
                {"plain": 1 / 3},
            )


SUITES = (autoregressive, genes, huber, robust)
