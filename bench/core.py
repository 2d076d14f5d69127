"""Suites for the estimators, against general-purpose solvers."""

import itertools
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxest
from bench import peers
from bench.data import Draw
from jaxest.benchmark import answers
from jaxest.benchmark.answers import Answer, least_squares
from jaxest.benchmark.measure import Case, Contender, direct, jitted, with_gradients
from jaxest.benchmark.peers import jax_by_hand, jax_by_hand_with_rule, jax_lstsq
from jaxest.core.route import cores

REAL = (np.float32, np.float64)


def lse(X: Any, y: Any) -> Any:
    return jaxest.lse(X, y).coef


def ours(function: Callable[..., Any], *arrays: Any) -> Contender:
    return Contender("jaxest", "jaxest", jitted(function, *arrays))


def case(
    inputs: tuple[np.ndarray, ...],
    contenders: list[Contender],
    expected: Any,
    targets: dict[str, float],
    note: str = "",
) -> Case:
    """A case named after its inputs, which start with X and y."""
    X, y, *_ = inputs
    count, (n, p) = y.size // X.shape[-2], X.shape[-2:]
    return Case(
        f"{count}×{n}×{p} {X.dtype} {note}".strip(),
        count,
        contenders,
        expected,
        targets,
        sum(array.nbytes for array in inputs),
        {"n": n, "p": p, "dtype": X.dtype.name},
    )


def against_all(X: np.ndarray, y: np.ndarray, targets: dict[str, float]) -> Case:
    contenders = [ours(lse, X, y), *peers.stock(X, y, share=0.1), *peers.by_hand(X, y)]
    return case((X, y), contenders, least_squares(X, y), targets)


def _targets(cpu: dict[str, float], gpu: dict[str, float]) -> dict[str, float]:
    return cpu if jax.default_backend() == "cpu" else gpu


def small(draw: Draw) -> Iterator[Case]:
    """A design per problem, p ≤ 8."""
    targets = _targets({"stock": 10, "by hand": 3.5}, {"stock": 10, "by hand": 2, "cuBLAS": 2})
    for shape in [draw.shape() for _ in range(2 * draw.cases)]:
        for dtype in REAL:
            yield against_all(*draw.problems(*shape, dtype), targets)


def medium(draw: Draw) -> Iterator[Case]:
    """A design per problem, p from 9 to 64."""
    for _ in range(draw.cases):
        p = draw.integer(9, 64)
        shape = draw.shape((p, p), (3 * p, 1000))
        for dtype in REAL:
            targets = _targets({"stock": 8, "by hand": 1.5}, {"stock": 2, "cuBLAS": 2})
            yield against_all(*draw.problems(*shape, dtype), targets)


def calendar(draw: Draw) -> Iterator[Case]:
    """An intercept and a calendar year among the columns."""
    for count, n, p in [draw.shape((2, 8)) for _ in range(draw.cases)]:
        for dtype in REAL:
            X = draw.normal((count, n, p), dtype)
            X[..., 0], X[..., 1] = 1, 2000 + 10 * X[..., 1]
            yield against_all(X, draw.responses(X, count), {"stock": 10, "by hand": 3.5})


def singular(draw: Draw) -> Iterator[Case]:
    """One problem in a hundred has a repeated column."""
    for shape in [draw.shape((2, 8)) for _ in range(draw.cases)]:
        for dtype in REAL:
            clean, y = draw.problems(*shape, dtype)
            X, chosen = clean.copy(), draw.rng.random(len(y)) < 0.01
            X[chosen, :, 0] = X[chosen, :, 1]
            contenders = [ours(lse, X, y), Contender("clean batch", "clean", jitted(lse, clean, y))]
            yield case((X, y), contenders, least_squares(X, y), {"clean": 1 / 1.3})


def shared(draw: Draw) -> Iterator[Case]:
    """One design and many responses."""
    for _, n, p in [draw.shape((2, 16), (20, 1000)) for _ in range(draw.cases)]:
        for dtype in REAL:
            X = draw.normal((n, p), dtype)
            y = draw.responses(X, draw.count(n + p))
            for members in ("coef",), ("coef", "rss"):
                contenders = [
                    ours(lambda X, y, m=members: attrgetter(*m)(jaxest.lse(X, y)), X, y),
                    Contender("lstsq", "lstsq", _lstsq(X, y, len(members), by_column=False)),
                    Contender("by column", "lstsq", _lstsq(X, y, len(members), by_column=True)),
                ]
                contenders.append(
                    Contender("read y", "one read", jitted(jnp.sum, y), checked=False)
                )
                targets = {"lstsq": 2, "one read": 0.5} if "rss" in members else {}
                result = case((X, y), contenders, least_squares(X, y), targets, "+".join(members))
                result.facts["variant"] = "+".join(members)
                yield result


def _lstsq(X: np.ndarray, y: np.ndarray, outputs: int, by_column: bool) -> Any:
    """Its coefficients come by column, and only the first are transposed, to be checked."""

    def call(X: Any, y: Any) -> Any:
        results = jnp.linalg.lstsq(X, y if by_column else y.T)
        return results[0][:, :100].T, results[:outputs]

    return jitted(call, X, np.ascontiguousarray(y.T) if by_column else y)


def weighted(draw: Draw) -> Iterator[Case]:
    """One design, with weights or gaps per problem."""
    for i, (_, n, p) in enumerate([draw.shape((2, 8), (20, 300)) for _ in range(draw.cases)]):
        for dtype in REAL:
            X = draw.normal((n, p), dtype)
            y = draw.responses(X, draw.count(2 * n + p * p))
            w = draw.rng.uniform(0.1, 1, y.shape).astype(dtype)
            if i % 2:
                per_row, w = w > 0.3, (w > 0.3).astype(dtype)
                first = ours(lambda X, y, kept: jaxest.lse(X, y, where=kept).coef, X, y, per_row)
            else:
                per_row, first = w, ours(lambda X, y, w: jaxest.wls(X, y, weights=w).coef, X, y, w)
            contenders, note = [first, *peers.by_hand(X, y, w)], "gaps" if i % 2 else "weights"
            yield case((X, y, per_row), contenders, least_squares(X, y, w), {"by hand": 1.5}, note)


def lmmse(draw: Draw) -> Iterator[Case]:
    """The LMMSE under a full prior, real and complex."""
    for n, p in (16, 4), (64, 8):
        for dtype in (*REAL, np.complex64, np.complex128):
            X, y = draw.problems(
                draw.count(n * (p + 1) * np.dtype(dtype).itemsize // 4), n, p, dtype
            )
            P = (0.5 ** abs(np.subtract.outer(range(p), range(p)))).astype(dtype)
            ridge = 0.01 * np.linalg.inv(P)

            def estimate(X: Any, y: Any, P: Any) -> Any:
                return jaxest.lmmse(X, y, noise=0.01, prior=jaxest.Dense(P)).coef

            contenders = [ours(estimate, X, y, P), *peers.by_hand(X, y, None, ridge)]
            expected = least_squares(X, y, prior_rows=np.linalg.cholesky(ridge, upper=True))
            yield case((X, y), contenders, expected, _targets({"by hand": 5}, {"by hand": 2}))


def numpy(draw: Draw) -> Iterator[Case]:
    """NumPy in and a whole `Fit` out, p ≤ 8."""
    for shape in [draw.shape() for _ in range(draw.cases)]:
        for dtype in REAL:
            X, y = draw.problems(*shape, dtype)
            contenders = [
                Contender("jaxest", "jaxest", direct(jaxest.lse, X, y)),
                Contender("NumPy by hand", "by hand", direct(peers.numpy_by_hand, X, y)),
            ]
            yield case((X, y), contenders, least_squares(X, y), {"by hand": 3})


def gradient(draw: Draw) -> Iterator[Case]:
    """Value and gradient in X and y, p ≤ 8."""
    for count, n, p in [draw.shape() for _ in range(draw.cases)]:
        for dtype in REAL:
            X, y = draw.problems(count // 2, n, p, dtype)
            solvers = {
                "vmap lstsq": jax_lstsq,
                "lineax QR": peers.lineax_qr,
                "JAX QR": peers.jax_qr,
            }
            if cores() <= 2:  # its two batched triangular solves deadlock jaxlib's thread pool
                del solvers["JAX QR"]
            contenders = [ours(with_gradients(lse), X, y)]
            contenders += [
                Contender(name, "stock", jitted(with_gradients(f), X, y))
                for name, f in solvers.items()
            ]
            contenders += [
                peers.named("JAX", jitted(with_gradients(jax_by_hand_with_rule), X, y)),
                peers.named("torch", peers.on_torch(peers.torch_gradients, X, y)),
            ]
            expected = answers.gradient(X, y)
            yield case((X, y), contenders, expected, {"stock": 8, "by hand": 2})


def single(draw: Draw) -> Iterator[Case]:
    """One tall problem, one large one and one tiny one, from NumPy and from JAX."""
    rows = max(2000, draw.scaled(1_000_000))
    shapes = {"tall": (rows, 10), "large": (rows // 400, rows // 2000), "tiny": (20, 3)}
    for (kind, shape), dtype in itertools.product(shapes.items(), REAL):
        X, y = (a[0] for a in draw.problems(1, *shape, dtype))
        arrays, expected = jax.device_put((X, y)), least_squares(X, y[None])
        calls = {
            "NumPy": [direct(f, X, y) for f in (jaxest.lse, np.linalg.lstsq)],
            "jit": [jitted(f, X, y) for f in (lse, jnp.linalg.lstsq)],
            "eager": [direct(f, *arrays) for f in (jaxest.lse, jnp.linalg.lstsq)],
        }
        for interface in "NumPy", "eager" if kind == "tiny" else "jit":
            contenders = list(map(Contender, *[["jaxest", "lstsq"]] * 2, calls[interface]))
            targets, variant = {"lstsq": 0.25 if kind == "tiny" else 1}, f"{kind} {interface}"
            result = case((X, y), contenders, expected, targets, variant)
            result.facts["variant"] = variant
            yield result


def batch(draw: Draw) -> Iterator[Case]:
    """Throughput from one problem to millions, at 16×3."""
    count = 1
    while count * 64 <= 8 * draw.elements:
        X, y = draw.problems(count, 16, 3, np.float32)
        contenders = [ours(lse, X, y), Contender("JAX QR", "stock", jitted(peers.jax_qr, X, y))]
        contenders.append(Contender("JAX by hand", "by hand", jitted(jax_by_hand, X, y)))
        yield case((X, y), contenders, least_squares(X, y), {})
        count *= 10


def conditioning(draw: Draw) -> Iterator[Case]:
    """Error and time against the condition number, at 40×5."""
    for dtype in REAL:
        U = np.linalg.qr(draw.normal((draw.count(4000), 40, 5), float))[0]
        V = np.linalg.qr(draw.normal((len(U), 5, 5), float))[0]
        for kappa in np.geomspace(1, 0.01 / np.finfo(dtype).eps, 2 * draw.cases, dtype=float):
            X = (U * np.geomspace(1, 1 / kappa, 5) @ V).astype(dtype)
            coef = draw.normal((len(X), 5), dtype)
            y = np.einsum("bnp,bp->bn", X, coef, dtype=np.longdouble).astype(dtype)
            contenders = [ours(lse, X, y), Contender("JAX QR", "stock", jitted(peers.jax_qr, X, y))]
            contenders.append(Contender("JAX by hand", "by hand", jitted(jax_by_hand, X, y)))
            result = case(
                (X, y),
                contenders,
                Answer(coef, (100 + 10 * kappa) * np.finfo(dtype).eps),
                {},
                f"κ={kappa:.0e}",
            )
            result.facts["condition"] = kappa
            yield result


SUITES = (
    small,
    calendar,
    singular,
    medium,
    shared,
    weighted,
    lmmse,
    numpy,
    gradient,
    single,
    batch,
    conditioning,
)
