"""Cases drawn at random over everything that a call can vary, against normal equations by hand."""

import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.linalg import toeplitz

import jaxest
from bench import peers
from bench.core import case
from bench.data import Draw
from jaxest.benchmark.answers import Answer, least_squares
from jaxest.benchmark.measure import Case, Contender, direct, jitted, with_gradients
from jaxest.benchmark.peers import jax_by_hand

INTERFACES = ("NumPy", "eager", "jit", "vmap", "grad", "groups", "xarray", "command")
LAG_ONE = 0.5  # the correlation of neighbours, in noise and in priors
BY_HAND_SCRIPT = """
import numpy as np
X, y = np.load("X.npy"), np.load("y.npy")
left = X.conj().mT
coef = np.linalg.solve(left @ X, left @ y.T).T if X.ndim == 2 else (
    np.linalg.solve(left @ X, left @ y[..., None])[..., 0])
np.save("out/coef.npy", coef)
"""


@dataclass(frozen=True)
class Setting:
    count: int
    n: int
    p: int
    dtype: str
    interface: str
    noise: str  # "white", "weights", "gaps", "AR" or "Dense"
    prior: str  # "flat", "Isotropic", "Diagonal" or "Dense"
    shared: bool
    calendar: bool

    @classmethod
    def drawn(cls, draw: Draw) -> "Setting":
        def pick(*options: Any) -> Any:
            return options[draw.rng.integers(len(options))]

        interface = pick(*INTERFACES)
        p = draw.integer(1, 12 if interface == "groups" else min(500, int(draw.elements**0.5) // 8))
        n = draw.integer(2 * p, min(10**6, draw.elements // p))
        noise = pick("white", "white", "weights", "gaps", "AR" if n > 1000 else pick("AR", "Dense"))
        prior = pick("flat", pick("Isotropic", "Diagonal", "Dense"))
        if interface == "command":
            noise, prior = "white", "flat"
        if interface == "groups" and noise in ("AR", "Dense"):
            noise = "white"
        shared = interface != "groups" and n * p * p < draw.elements and pick(True, False)
        most = max(1, draw.elements // (n * (3 if shared else p + 1) + 2 * p * p))
        # The larger of two draws, since a log-uniform batch is mostly too small to time.
        count = max(draw.integer(1, most), draw.integer(1, most))
        dtype = pick("f4", "f8") if interface == "groups" else pick(*["f4", "f8"] * 2, "c8", "c16")
        calendar = p > 1 and n > 10 and pick(True, False, False, False)
        return cls(count, n, p, dtype, interface, noise, prior, shared, calendar)

    def __str__(self) -> str:
        words = [self.interface, "shared" * self.shared, "calendar" * self.calendar]
        words += [self.noise * (self.noise != "white"), f"P={self.prior}" * (self.prior != "flat")]
        return " ".join(filter(None, words))


class Model(NamedTuple):
    """The covariances of a setting, as jaxest takes them and as a peer would have them ready."""

    noise: Any
    prior: Any
    whitener: Any  # a matrix, or the coefficient of an AR(1) filter
    ridge: np.ndarray | None

    @classmethod
    def of(cls, setting: Setting) -> "Model":
        def banded(size: int) -> np.ndarray:
            return toeplitz(LAG_ONE ** np.arange(size)).astype(setting.dtype)

        real = np.finfo(setting.dtype).dtype
        noise: Any = None
        whitener: Any = None
        if setting.noise == "AR":
            noise, whitener = jaxest.AR(np.array([LAG_ONE], real), 1.0), LAG_ONE
        if setting.noise == "Dense":
            noise = jaxest.Dense(banded(setting.n))
            whitener = np.linalg.inv(np.linalg.cholesky(noise.matrix))
        variances = np.linspace(1, 3, setting.p, dtype=real)
        prior, P = {
            "flat": (None, None),
            "Isotropic": (2.0, 2 * np.eye(setting.p)),
            "Diagonal": (jaxest.Diagonal(variances), np.diag(variances)),
            "Dense": (jaxest.Dense(banded(setting.p)), banded(setting.p)),
        }[setting.prior]
        ridge = None if P is None else np.linalg.inv(P).astype(setting.dtype)
        return cls(noise, prior, whitener, ridge)

    def fit(self, X: Any, y: Any, rows: Any, library: Any = jaxest, **keywords: Any) -> Any:
        if rows is not None:
            keywords["where" if rows.dtype == bool else "weights"] = rows
        if self.prior is not None:
            return library.lmmse(X, y, noise=self.noise or 1.0, prior=self.prior, **keywords)
        if self.noise is not None or "weights" in keywords:
            return library.wls(X, y, noise=self.noise, **keywords)
        return library.lse(X, y, **keywords)

    def coef(self, X: Any, y: Any, rows: Any) -> Any:
        return self.fit(X, y, rows).coef

    def whitened(self, A: np.ndarray) -> np.ndarray:
        if isinstance(self.whitener, float):
            first = A[..., :1, :] * np.sqrt(1 - LAG_ONE**2)
            return np.concatenate([first, A[..., 1:, :] - LAG_ONE * A[..., :-1, :]], axis=-2)
        return A if self.whitener is None else self.whitener @ A

    def expected(self, X: np.ndarray, y: np.ndarray, w: Any, gradient: bool) -> Answer:
        """The coefficients, or the gradient in y of half their squared norm."""
        own, double = X.dtype, np.promote_types(X.dtype, float)
        X, y = X.astype(double), y.astype(double)
        root = None if self.ridge is None else np.linalg.cholesky(self.ridge, upper=True)
        answer = least_squares(self.whitened(X), self.whitened(y[..., None])[..., 0], w, root, own)
        if not gradient:
            return answer

        def pulled(coef: Any) -> np.ndarray:
            _, pull = jax.vjp(lambda y: jax_by_hand(X, y, w, self.ridge, self.whitener), y)
            return np.asarray(pull(coef.astype(double).conj())[0])

        # An error in one coefficient, at its bound, is as large as this in the gradient.
        size = np.linalg.norm(answer.values * answer.sizes, axis=1) + answer.rest
        rest = np.linalg.norm(pulled(size[:, None] / answer.sizes), axis=1)
        return Answer(
            pulled(answer.values), np.maximum(10 * answer.bound, 1e-7).clip(max=0.1), rest=rest
        )


def _labelled(model: Model, X: np.ndarray, y: np.ndarray, rows: Any) -> Callable[[], Any]:
    import xarray as xr

    design = xr.DataArray(X, dims=("pixel", "time", "term")[-X.ndim :])
    y, rows = (None if a is None else xr.DataArray(a, dims=("pixel", "time")) for a in (y, rows))
    return lambda: model.fit(design, y, rows, jaxest.xarray, dim="time").coef.values


def _on_files(folder: str, *arguments: str) -> Callable[[], Callable[[], np.ndarray]]:
    def call() -> np.ndarray:
        command = [sys.executable, *arguments]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        return np.load(Path(folder, "out", "coef.npy"))

    return lambda: call


def _contenders(
    setting: Setting, model: Model, arrays: tuple[Any, ...], w: Any, draw: Draw, folder: str
) -> tuple[Callable[[], Callable[[], Any]], list[Contender]]:
    """jaxest, and the peers that start from the same kind of input."""
    X, y, rows = arrays
    extras = w, model.ridge, model.whitener
    match setting.interface:
        case "NumPy":
            return direct(model.fit, *arrays), peers.by_hand(X, y, *extras, from_numpy=True)
        case "xarray":
            ours = functools.partial(_labelled, model, *arrays)
            return ours, peers.by_hand(X, y, *extras, from_numpy=True)
        case "eager":
            return direct(model.fit, *jax.device_put(arrays)), peers.by_hand(X, y, *extras)
        case "jit":
            return jitted(model.coef, *arrays), peers.by_hand(X, y, *extras)
        case "vmap":
            mapped = jax.vmap(model.coef, (None if setting.shared else 0, 0, 0))
            return jitted(mapped, *arrays), peers.by_hand(X, y, *extras)
        case "grad":
            peer = jitted(with_gradients(jax_by_hand), X, y, *extras)
            return jitted(with_gradients(model.coef), *arrays), [peers.named("JAX", peer)]
        case "groups":
            order = draw.rng.permutation(y.size)
            X, y, rows, w = jax.tree.map(
                lambda a: a.reshape(-1, *a.shape[2:])[order], (X, y, rows, w)
            )
            groups = order // setting.n
            peer = direct(peers.bincount_by_hand, X, y, groups, w, model.ridge)
            ours = functools.partial(model.fit, X, y, rows, groups=groups)
            return lambda: ours, [peers.named("NumPy", peer)]
    np.save(Path(folder, "X.npy"), X)
    np.save(Path(folder, "y.npy"), y)
    command = "-m", "jaxest", "fit", "X.npy", "y.npy", "--out=out", "--overwrite"
    script = _on_files(folder, "-c", BY_HAND_SCRIPT)
    return _on_files(folder, *command), [peers.named("NumPy", script)]


def case_of(setting: Setting, draw: Draw, folder: str) -> Case:
    count, n, p = setting.count, setting.n, setting.p
    X = draw.normal((n, p) if setting.shared else (count, n, p), setting.dtype)
    if setting.calendar:
        X[..., 0], X[..., 1] = 1, 2000 + 10 * X[..., 1]
    y, rows = draw.responses(X, count), None
    if setting.noise in ("weights", "gaps"):
        rows = draw.rng.uniform(0.1, 1, y.shape).astype(np.finfo(X.dtype).dtype)
        rows[:, : p + 2] = 1
        rows = rows if setting.noise == "weights" else rows > 0.2
    w = None if rows is None else rows.astype(np.finfo(X.dtype).dtype)

    model = Model.of(setting)
    ours, others = _contenders(setting, model, (X, y, rows), w, draw, folder)
    return case(
        (X, y) if rows is None else (X, y, rows),
        [Contender("jaxest", "jaxest", ours), *others],
        model.expected(X, y, w, setting.interface == "grad"),
        {"by hand": 1},
        str(setting),
    )


def sweep(draw: Draw) -> Iterator[Case]:
    """Estimator, shape, precision, covariances, sharing, conditioning and interface, at random."""
    for setting in [Setting.drawn(draw) for _ in range(8 * draw.cases)]:
        with tempfile.TemporaryDirectory() as folder:
            yield case_of(setting, draw, folder)
