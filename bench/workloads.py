"""Suites for whole jobs, from the user's own input type, against the tools of each field."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jaxest
from bench.data import Draw
from bench.peers import bincount_by_hand
from jaxest.benchmark.answers import Answer, least_squares
from jaxest.benchmark.measure import Case, Contender, SelfTimed, direct, jitted

LME4 = """
suppressMessages(library(lme4))
given <- commandArgs(TRUE)
d <- as.data.frame(matrix(readBin(given[1], "double", 1e9), ncol = as.integer(given[2])))
d$V2 <- factor(d$V2)
fit <- function() lmer(as.formula(given[3]), d, REML = FALSE, lmerControl(calc.derivs = FALSE))
time <- system.time(m <- fit())[["elapsed"]]
if (time < 3) time <- median(replicate(3, system.time(fit())[["elapsed"]]))
cat(sprintf("%.17g", c(deviance(m), time)))
"""
FIRST_CALL = """
import time, jax, jaxest, numpy as np
X = np.random.default_rng(0).standard_normal((1000, 50, 8), np.float32)
y, coef = X.sum(2), lambda X, y: jaxest.lse(X, y).coef
{before}
start = time.perf_counter()
result = np.asarray({call})
print(time.perf_counter() - start, *result[0])
"""


def ours(function: Callable[..., Any], *arguments: Any) -> Contender:
    return Contender("jaxest", "jaxest", direct(function, *arguments))


def peer(name: str, prepare: Callable[[], Callable[[], Any]], share: float = 1.0) -> Contender:
    return Contender(name, name, prepare, share)


def _mixed(draw: Draw, count: int) -> tuple[np.ndarray, np.ndarray]:
    X = draw.normal((count, 20, 3), float)
    X[..., 0] = 1
    beta = 1 + draw.normal((count, 3), float) @ np.array([[1, 0.3, 0], [0, 0.5, 0.2], [0, 0, 0.3]])
    return X, np.einsum("bnp,bp->bn", X, beta) + draw.normal((count, 20), float)


def _deviance(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    return -2 * jaxest.tune_prior(X, y).log_evidence[None]


def _gaussian_deviance(S: np.ndarray, e: np.ndarray) -> float:
    return np.linalg.slogdet(2 * np.pi * S)[1].sum() + (e * np.linalg.solve(S, e)).sum()


def _dense_deviance(X: np.ndarray, y: np.ndarray) -> Answer:
    """At jaxest's optimum, by the dense formula. lme4 is the check that it is the optimum."""
    X, y = np.broadcast_to(X, (*y.shape, 3)), y[..., None]
    tuned, total = jaxest.tune_prior(X, y[..., 0]), 0.0
    for i in range(0, len(y), 10_000):
        part = X[i : i + 10_000]
        S = part @ tuned.prior_cov @ part.mT + tuned.scale * np.eye(20)
        e = y[i : i + 10_000] - part @ tuned.prior_mean[:, None]
        total += _gaussian_deviance(S, e)
    return Answer(np.array([total]), 1e-8)


def in_r(script: str, numbers: np.ndarray, *arguments: Any) -> Callable[[], SelfTimed]:
    """The script gets a file of the numbers first. It prints its answer, and then its time."""

    @functools.cache
    def call() -> SelfTimed:
        with tempfile.TemporaryDirectory() as folder:
            numbers.tofile(path := Path(folder, "numbers"))
            command = ["Rscript", "-e", script.strip().replace("\n", ";"), path, *arguments]
            *answer, seconds = map(float, subprocess.check_output(list(map(str, command))).split())
        return SelfTimed(answer, seconds)

    return call


def _lme4(X: np.ndarray, y: np.ndarray, groups: np.ndarray, q: int) -> Callable[[], SelfTimed]:
    """For a table whose first column is the intercept, and whose first q columns vary."""
    terms = ["1", *(f"V{j + 2}" for j in range(1, X.shape[1]))]
    formula = f"V1 ~ {' + '.join(terms)} + ({' + '.join(terms[:q])} | V2)"

    return in_r(LME4, np.stack([y, groups, *X.T[1:]]), X.shape[1] + 1, formula)


def pooled(draw: Draw) -> Iterator[Case]:
    """A full prior from problems of 20×3, from NumPy."""
    X, y = _mixed(draw, count := draw.scaled(20_000))
    lme4 = functools.partial(_lme4, X.reshape(-1, 3), y.ravel(), np.arange(count).repeat(20), 3)
    contenders = [ours(_deviance, X, y), peer("lme4", lme4)]
    expected = functools.partial(_dense_deviance, X, y)  # later, so that the first call is first
    yield Case(f"{count}×20×3", count, contenders, expected, {"lme4": 500}, X.nbytes + y.nbytes)

    X, y = _mixed(draw, count := draw.scaled(1_000_000))
    for design, note in (X, ""), (X[0], ", one design"):
        expected = functools.partial(_dense_deviance, design, y)
        yield Case(
            f"{count}×20×3{note}",
            count,
            [ours(_deviance, design, y)],
            expected,
            {},
            design.nbytes + y.nbytes,
        )


def mixed(draw: Draw) -> Iterator[Case]:
    """Long tables: one the size of sleepstudy, and a random intercept beside common columns."""
    many = max(100, draw.scaled(2000))
    for count, n, p, q in (
        (18, 10, 2, 2),
        (many, 10, 51, 1),
        (many, 10, 201, 1),
        (many // 20, 400, 51, 1),
    ):
        X, groups = draw.normal((count * n, p), float), np.arange(count).repeat(n)
        X[:, 0] = 1
        own = (X[:, :q] * draw.normal((count, q), float)[groups]).sum(1)
        y = X.sum(1) + own + draw.normal((count * n,), float)
        tune = functools.partial(jaxest.tune_prior, X, y, groups=groups, varying=range(q))

        def dense(X: Any = X, y: Any = y, n: int = n, q: int = q, tune: Any = tune) -> Answer:
            tuned, Z = tune(), X[:, :q].reshape(-1, n, q)
            S = Z @ tuned.params @ Z.mT + tuned.scale * np.eye(n)
            e = (y - X @ tuned.prior_mean).reshape(-1, n, 1)
            return Answer(np.array([_gaussian_deviance(S, e)]), 1e-7)

        contenders = [
            ours(lambda tune=tune: -2 * tune().log_evidence[None]),
            peer("lme4", functools.partial(_lme4, X, y, groups, q)),
        ]
        targets = {"lme4": 5.0} if p > q else {}
        yield Case(f"{count}×{n}×{p}", count, contenders, dense, targets, X.nbytes + y.nbytes)


def ridge(draw: Draw) -> Iterator[Case]:
    """An isotropic prior and the posterior mean of each problem of 50×4, from NumPy."""
    X = draw.normal((count := draw.scaled(10_000), 50, 4), float)
    y = draw.responses(X, count) + draw.normal((count, 50), float)
    some = min(count, 300)

    def loop() -> np.ndarray:
        from sklearn.linear_model import BayesianRidge

        zeros = dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0)
        model = BayesianRidge(**zeros, fit_intercept=False)
        return np.array([model.fit(X[i], y[i]).coef_ for i in range(some)])

    def by_iteration() -> Answer:
        """MacKay's updates, as `BayesianRidge` has them."""
        values, vectors = np.linalg.eigh(X.mT @ X)
        along, ratio = np.vecmat(np.vecmat(y, X), vectors), np.ones((count, 1))
        for _ in range(1000):
            coef, dof = along / (values + ratio), (values / (values + ratio)).sum(1)
            rss = (y * y).sum(1) - (coef * (2 * along - values * coef)).sum(1)
            ratio = (dof / (coef**2).sum(1) * rss / (50 - dof))[:, None].clip(max=1e12)
        return Answer(np.matvec(vectors, coef), 1e-3, rest=0.1)

    contenders = [
        ours(lambda: jaxest.tune_prior(X, y, pooled=False).fit.coef),
        peer("BayesianRidge", lambda: loop, some / count),
    ]
    yield Case(f"{count}×50×4", count, contenders, by_iteration, {"BayesianRidge": 500})


def _polars_ols(X: np.ndarray, y: np.ndarray, groups: np.ndarray | None) -> Callable[[], Any]:
    import polars as pl
    import polars_ols

    table = pl.DataFrame({"y": y, "a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "g": groups})
    if groups is None:
        settings = polars_ols.RollingKwargs(window_size=100, min_periods=100)
        fit = polars_ols.compute_rolling_least_squares(
            "y", *"abc", mode="coefficients", rolling_kwargs=settings
        )
        return lambda: table.select(fit.alias("f")).unnest("f")[99:199]
    fit = polars_ols.compute_least_squares("y", *"abc", mode="coefficients")
    return lambda: table.group_by("g").agg(fit.first().alias("f")).sort("g")["f"].struct.unnest()


def table(draw: Draw) -> Iterator[Case]:
    """A long table in random order, with 100 rows per group and p = 3."""
    count = draw.scaled(100_000) * draw.growth
    groups, X = draw.rng.integers(count, size=100 * count), draw.normal((100 * count, 3), float)
    y = X.sum(1) + draw.normal((len(X),), float)
    contenders = [
        ours(lambda: jaxest.lse(X, y, groups=groups)),
        peer("polars-ols", lambda: _polars_ols(X, y, groups)),
        peer("bincount", direct(bincount_by_hand, X, y, groups)),
    ]
    expected = Answer(bincount_by_hand(X, y, groups), 1e-10)
    size = X.nbytes + y.nbytes + groups.nbytes
    yield Case(f"{len(X)} rows", count, contenders, expected, {"bincount": 1}, size)


def _in_windows(X: np.ndarray, y: np.ndarray, window: int) -> np.ndarray:
    """By normal equations, from running sums in extended precision."""
    products = X[..., None] * np.column_stack([X, y])[:, None]
    sums = np.pad(products.cumsum(0, np.longdouble), [(1, 0), (0, 0), (0, 0)])
    sums = (sums[window:] - sums[:-window]).astype(float)
    return np.linalg.solve(sums[..., :-1], sums[..., -1:])[..., 0]


def rolling(draw: Draw) -> Iterator[Case]:
    """A window of 100 rows with p = 3, one a hundred times as long, and a line in each window."""
    X = draw.normal((n := max(300, draw.scaled(1_000_000)), 3), float)
    y = X.sum(1) + draw.normal((n,), float)
    for window in 100, max(100, n // 100):
        contenders = [
            ours(lambda window=window: jaxest.rolling(X, y, window=window).coef[window - 1 :])
        ]
        contenders += [peer("polars-ols", lambda: _polars_ols(X, y, None))] * (window == 100)
        expected = Answer(_in_windows(X, y, window), 1e-10)
        yield Case(f"{n} rows, window {window}", n, contenders, expected, {"polars-ols": 5})

    def by_moments() -> Callable[[], Any]:
        import pandas as pd

        x, response = pd.Series(line[:, 1].copy()).rolling(100), pd.Series(y)
        return lambda: (x.cov(response) / x.var()).to_numpy()[99:]

    line = np.column_stack([np.ones(n), X[:, 0]])
    contenders = [
        ours(lambda: jaxest.rolling(line, y, window=100).coef[99:, 1]),
        peer("pandas", by_moments),
    ]
    expected = Answer(_in_windows(line, y, 100)[:, 1], 1e-10, rest=1)
    yield Case(f"{n} rows, one regressor", n, contenders, expected, {"pandas": 0.5})


def cube(draw: Draw) -> Iterator[Case]:
    """A line through each pixel of a labelled cube of 60 times, with 30% gaps."""
    import xarray as xr

    side = int((draw.scaled(90_000) * draw.growth) ** 0.5)
    values = draw.normal((60, side, side), float) + np.arange(60)[:, None, None]
    values[draw.rng.random(values.shape, np.float32) < 0.3] = np.nan
    y = xr.DataArray(values, {"time": np.arange(60.0)}, ("time", "lat", "lon"))
    X = np.vander(y.time.values, 2)
    contenders = [
        ours(
            lambda: jaxest.xarray.lse(X, y, dim="time", nan_policy="omit").coef.values.reshape(
                -1, 2
            )
        ),
        peer("polyfit", lambda: lambda: y.polyfit("time", 1).polyfit_coefficients.values[:, 0].T),
    ]
    expected = least_squares(X, series := values.reshape(60, -1).T, np.isfinite(series))
    yield Case(f"60×{side}×{side}", side**2, contenders, expected, {"polyfit": 100}, values.nbytes)


def tensor(draw: Draw) -> Iterator[Case]:
    """The two-pass weighted diffusion-tensor fit, 65 directions."""
    count = draw.scaled(200_000) * draw.growth
    g = draw.normal((65, 3), float)
    g *= (np.arange(65) > 0)[:, None] / np.linalg.norm(g, axis=1, keepdims=True)
    i, j = np.tril_indices(3)
    X = np.column_stack([-1000 * g[:, i] * g[:, j] * (2 - (i == j)), -np.ones(65)])
    signal = np.exp(X @ np.r_[1e-3 * (i == j), -6] + 0.05 * draw.normal((count, 65), float))

    def two_passes() -> np.ndarray:
        y = np.log(signal)
        return jaxest.wls(X, y, weights=np.exp(jaxest.lse(X, y).coef @ (2 * X.T))).coef

    def dipy() -> Callable[[], Any]:
        from dipy.reconst.dti import wls_fit_tensor

        return lambda: wls_fit_tensor(X, signal[: count // 10], return_lower_triangular=True)[0]

    y = np.log(signal)
    expected = least_squares(X, y, np.exp(2 * least_squares(X, y).values @ X.T))
    contenders = [ours(two_passes), peer("DIPY", dipy, 0.1)]
    yield Case(f"{count}×65×7", count, contenders, expected, {"DIPY": 20}, signal.nbytes)


def nilearn(X: np.ndarray, Y: np.ndarray, noise_model: str) -> Callable[[], Any]:
    from nilearn.glm.first_level import run_glm

    def call() -> np.ndarray:
        labels, results = run_glm(Y, X, noise_model=noise_model)
        return np.array(
            [
                results[label].theta[:, (labels[:k] == label).sum()]
                for k, label in enumerate(labels[:10])
            ]
        )

    return call


def glm(draw: Draw) -> Iterator[Case]:
    """Voxels of 200 scans and 12 regressors, time first."""
    count = draw.scaled(200_000) * draw.growth
    X = draw.normal((200, 12), float)
    Y = np.ascontiguousarray(draw.responses(X, count).T)

    expected, size = least_squares(X, Y.T), Y.nbytes
    contenders = [
        ours(lambda: jaxest.lse(X, Y, axis=0)),
        peer("nilearn", lambda: nilearn(X, Y, "ols")),
    ]
    yield Case(f"{count}×200×12", count, contenders, expected, {"nilearn": 3}, size)


def inference(draw: Draw) -> Iterator[Case]:
    """Coefficients, errors and p-values of problems of 50×4."""
    X = draw.normal((count := draw.scaled(100_000), 50, 4), float)
    y, some = draw.normal((count, 50), float), min(count, 500)

    def loop() -> np.ndarray:
        from statsmodels.api import OLS

        return np.array([OLS(y[i], X[i]).fit().pvalues for i in range(some)])

    def by_formula() -> Answer:
        from scipy.stats import t

        coef, _, _, rest = least_squares(X, y)
        errors = np.linalg.inv(X.mT @ X).diagonal(0, 1, 2) ** 0.5 * rest[:, None] / 46**0.5
        return Answer(2 * t.sf(abs(coef / errors), 46), 1e-10)

    contenders = [
        ours(lambda: jaxest.lse(X, y).contrast(np.eye(4)).pvalue),
        peer("statsmodels", lambda: loop, some / count),
    ]
    yield Case(f"{count}×50×4, NumPy", count, contenders, by_formula, {"statsmodels": 100})

    def with_errors(X: Any, y: Any) -> Any:
        fit = jaxest.lse(X, y)
        return fit.coef, fit.stderr

    y = draw.responses(X, count)
    contenders = [
        Contender("jaxest", "jaxest", jitted(with_errors, X, y)),
        peer("coef alone", jitted(lambda X, y: jaxest.lse(X, y).coef, X, y)),
    ]
    yield Case(
        f"{count}×50×4, errors under jit",
        count,
        contenders,
        least_squares(X, y),
        {"coef alone": 1 / 3},
    )


def capped(draw: Draw) -> Iterator[Case]:
    """`jaxest fit` on a file over four times its cap of 1 GiB, start-up included. Linux only."""
    if sys.platform != "linux":
        return
    import resource

    count, X = draw.scaled(550_000), draw.normal((1000, 3), float)
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "X.npy"), X)
        y = np.lib.format.open_memmap(Path(folder, "y.npy"), "w+", float, (count, 1000))
        block = draw.responses(X, 1000)
        for start in range(0, count, 1000):
            y[start : start + 1000] = block[: count - start]
        y.flush()
        # The limit counts all memory that a process can write to, and no mapped input.
        script = (
            f"import resource; resource.setrlimit({resource.RLIMIT_DATA}, (2**30, 2**30)); "
            "from jaxest.cli import main; raise SystemExit(main())"
        )
        command = [
            sys.executable,
            "-c",
            script,
            "fit",
            "X.npy",
            "y.npy",
            "--out=out",
            "--overwrite",
        ]

        def fit() -> np.ndarray:
            subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
            return np.load(Path(folder, "out", "coef.npy"))

        yield Case(
            f"{count}×1000×3, {y.nbytes / 2**30:.1f} GiB",
            count,
            [ours(fit)],
            Answer(np.resize(least_squares(X, block).values, (count, 3)), 1e-10),
            {},
        )


def first(draw: Draw) -> Iterator[Case]:
    """The first call at a shape, each in a new process that has imported jaxest."""

    def in_new_process(before: str, call: str, **environment: str) -> SelfTimed:
        script = FIRST_CALL.format(before=before, call=call)
        output = subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | environment
        )
        seconds, *coef = map(float, output.split())
        return SelfTimed([coef], seconds)

    loaded = "jax.jit(coef)(X[:9, :9, :2], y[:9, :9]).block_until_ready()"
    tuned = "[jaxest.tune_prior(X, y + X[..., ::-1, 0] / 1e4, varying=[0, 1]).prior_mean]"
    with tempfile.TemporaryDirectory() as cache:
        for label, before, call in [
            ("NumPy, on this machine", "", "coef(X, y)"),
            ("NumPy, in this process", "", "coef(X, y)"),
            ("NumPy, at this shape", "coef(X[:9, :9, :2], y[:9, :9])", "coef(X, y)"),
            ("jit, with the kernel loaded", loaded, "jax.jit(coef)(X, y)"),
            ("tune_prior, on this machine", "", tuned),
            ("tune_prior, in this process", "", tuned),
        ]:
            timed = functools.partial(in_new_process, before, call, NUMBA_CACHE_DIR=cache)
            yield Case(label, 1000, [ours(timed)], Answer(np.ones((1, 8)), 1e-5), {})


SUITES = (first, pooled, mixed, ridge, table, rolling, cube, tensor, glm, inference, capped)
