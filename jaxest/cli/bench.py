"""Time the estimators on this device, beside the solvers that JAX has."""

import argparse
import functools
import itertools
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxest
from jaxest.benchmark import answers, measure, peers
from jaxest.benchmark.measure import Case, Contender, Record, jitted, with_gradients
from jaxest.core.portable.batched import SVD_ROWS

SHAPES = (32, 4), (100, 8), (200, 16)
KINDS = "lse", "wls", "lmmse", "gradient"
ELEMENTS = {"cpu": 5_000_000}  # in a case's input; an accelerator gets more
SECONDS = 45  # after which no further case starts
LOOPED = 2000  # problems that `lstsq` is timed on, where it takes them one by one
LINE = "{:<28}{:>11}{:>10}{:>10}{:>14}{:>8}"
NOISE = 0.25  # the LMMSE's variance, beside a prior of 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shape", type=_shape, metavar="B,n,p", help="with n ≥ p; by default three shapes"
    )
    parser.add_argument(
        "--dtype", choices=["float32", "float64", "complex64", "complex128"], default="float32"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results there too")


def _shape(text: str) -> tuple[int, ...]:
    sizes = tuple(int(size) if size.strip().isdecimal() else 0 for size in text.split(","))
    if len(sizes) != 3 or min(sizes) < 1 or sizes[1] < sizes[2]:
        raise argparse.ArgumentTypeError(f"{text!r} is not three positive numbers B,n,p with n ≥ p")
    return sizes


def run(arguments: argparse.Namespace) -> None:
    start, machine, dtype = time.monotonic(), measure.machine(), np.dtype(arguments.dtype)
    elements = ELEMENTS.get(jax.default_backend(), 50_000_000)
    shapes = (
        [arguments.shape] if arguments.shape else [(elements // (n * p), n, p) for n, p in SHAPES]
    )
    record: Record = {"machine": machine, "results": []}
    device = machine["processor"] if machine["device"] == "cpu" else machine["device"]
    rate = machine["copy_bytes_per_second"] / 1e9
    print(f"{device} copies {rate:.0f} GB/s. Under jit, in {dtype}:")
    print(LINE.format("", "problems/s", "bandwidth", "vs lstsq", "vs normal eq.", "error"))
    for shape, kind in itertools.product(shapes, KINDS):
        if arguments.json:
            arguments.json.write_text(json.dumps(record, indent=1))
        if not arguments.shape and time.monotonic() - start > SECONDS:
            print("The other shapes are left out, for time. Pass one as --shape.")
            break
        record["results"].append(result := measure.run_case(kind, _case(kind, shape, dtype), 0.15))
        print(_rows(result), flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(record, indent=1))
    own = [
        c for result in record["results"] for c in result["contenders"] if c["group"] == "jaxest"
    ]
    if not all(contender["accurate"] for contender in own):
        raise ValueError("An answer is less accurate than QR on this device.")


@functools.lru_cache(1)
def _data(shape: tuple[int, ...], dtype: np.dtype) -> tuple[np.ndarray, ...]:
    rng, real = np.random.default_rng(0), np.finfo(dtype).dtype

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal((*shape, 1 + (dtype.kind == "c")), real).view(dtype)[..., 0]  # type: ignore[call-overload,no-any-return]

    X = normal(*shape)
    y = np.matvec(X, normal(len(X), shape[2])) + NOISE**0.5 * normal(*shape[:2])
    return X, y, rng.uniform(0.1, 1, y.shape).astype(real)


def _case(kind: str, shape: tuple[int, ...], dtype: np.dtype) -> Case:
    X, y, w = _data(shape, dtype)
    arrays, rows = (X, y, w) if kind == "wls" else (X, y), shape[1] + shape[2] * (kind == "lmmse")
    is_batched = jax.default_backend() != "cpu" and rows <= SVD_ROWS  # a part would leave it idle
    count = len(X) if is_batched else min(len(X), LOOPED)
    ridge = NOISE * np.eye(shape[2], dtype=dtype) if kind == "lmmse" else None
    prior_rows = None if ridge is None else np.sqrt(ridge)

    def ours(X: Any, y: Any, w: Any = None) -> Any:
        if kind == "lmmse":
            return jaxest.lmmse(X, y, noise=NOISE, prior=1.0).coef
        return (jaxest.lse(X, y) if w is None else jaxest.wls(X, y, weights=w)).coef

    def lstsq(X: Any, y: Any, w: Any = None) -> Any:
        if w is not None:
            X, y = jnp.sqrt(w)[..., None] * X, jnp.sqrt(w) * y
        if prior_rows is not None:
            X = jnp.concatenate([X, jnp.tile(prior_rows, (len(X), 1, 1))], 1)
            y = jnp.pad(y, [(0, 0), (0, shape[2])])
        return peers.jax_lstsq(X, y)

    solvers: list[Callable[..., Any]] = [
        ours,
        lstsq,
        functools.partial(peers.jax_by_hand, ridge=ridge),
    ]
    if kind == "gradient":
        solvers = list(map(with_gradients, [ours, lstsq, peers.jax_by_hand_with_rule]))
    contenders = [
        Contender("jaxest", "jaxest", jitted(solvers[0], *arrays)),
        Contender(
            "lstsq", "lstsq", jitted(solvers[1], *(a[:count] for a in arrays)), count / len(X)
        ),
        Contender("normal equations", "by hand", jitted(solvers[2], *arrays)),
    ]
    if jax.default_backend() != "cpu":
        contenders.append(
            Contender("portable", "jaxest", _on_the_portable_route(solvers[0], arrays))
        )
    expected = (
        answers.gradient(X, y)
        if kind == "gradient"
        else answers.least_squares(X, y, w if kind == "wls" else None, prior_rows)
    )
    label, size = "×".join(map(str, shape)), sum(a.nbytes for a in arrays)
    return Case(label, len(X), contenders, expected, {}, size, {"dtype": dtype.name})


def _on_the_portable_route(solver: Any, arrays: Any) -> Callable[[], Callable[[], Any]]:
    def prepare() -> Callable[[], Any]:
        own, before = jax.device_put(arrays), os.environ.get("JAXEST_ROUTE", "")
        os.environ["JAXEST_ROUTE"] = "portable"
        try:
            compiled = jax.jit(lambda *a: solver(*a)).lower(*own).compile()
        finally:
            os.environ["JAXEST_ROUTE"] = before
        return functools.partial(compiled, *own)

    return prepare


def _rows(result: Record) -> str:
    ours, lstsq, by_hand, *others = result["contenders"]

    def row(own: Record, name: str) -> str:
        seconds = own["seconds"]
        first, second = (
            f"{c['seconds'] / seconds:.1f}×" if "seconds" in c else "-" for c in (lstsq, by_hand)
        )
        share = ours["bandwidth_share"] * ours["seconds"] / seconds
        rate, error = f"{result['problems'] / seconds:.2e}", f"{own['error']:.0e}"
        return LINE.format(
            name, rate, f"{share:.0%}", first, second, error if own["accurate"] else "WRONG"
        )

    rows = [row(ours, f"{result['case']} {result['suite']}")]
    return "\n".join(rows + [row(own, "  on the portable route") for own in others])
