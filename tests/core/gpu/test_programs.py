"""What XLA and Mosaic compile for an H100 and an A100. These are counts, and not timings."""

import math
import operator
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxest
from jaxest.core.gpu import drivers
from tests.core.gpu.compiler import compiled, devices, launches, traffic

COUNT, N = 20_003, 100


def dense(X):
    return jaxest.Dense(np.eye(X.shape[-1], dtype=X.dtype) + 1)


def as_table(X, y):
    return X.reshape(-1, X.shape[-1]), y.ravel()


CALLS = {
    "lse": lambda X, y, w: jaxest.lse(X, y),
    "wls": lambda X, y, w: jaxest.wls(X, y, weights=w),
    "gaps": lambda X, y, w: jaxest.wls(X, y, weights=w, nan_policy="omit"),
    "diagonal": lambda X, y, w: jaxest.lmmse(X, y, noise=0.1, prior=2.0, weights=w),
    "dense": lambda X, y, w: jaxest.lmmse(X, y, noise=0.1, prior=dense(X), weights=w),
    "one design": lambda X, y, w: jaxest.lse(X, y),
    "one design, weights": lambda X, y, w: jaxest.wls(X, y, weights=w),
    "one design, cube": lambda X, y, w: jaxest.lse(X, y, axis=0, nan_policy="omit"),
    "autoregressive": lambda X, y, w: jaxest.wls(X, y, noise=jaxest.AR([0.5])),
    "groups": lambda X, y, w: jaxest.lse(
        *as_table(X, y), groups=w.ravel().astype(int), num_groups=COUNT
    ),
    "windows": lambda X, y, w: jaxest.rolling(*as_table(X, y), window=100),
    "summary": lambda X, y, w: jaxest.summarize(X, y).lse(),
    "low rank": lambda X, y, w: jaxest.wls(X, y, noise=jaxest.Diagonal(w) + jaxest.Factor(X[0])),
    "wide": lambda X, y, w: jaxest.lmmse(X.mT, y[:, : X.shape[-1]], noise=0.1, prior=1.0),
    "tuner": lambda X, y, w: jaxest.tune_prior(X, y).fit,
}


class Counts(NamedTuple):
    kernels: int  # Mosaic's
    launches: int
    reads: int  # of arrays that are at least as large as a design per problem
    traffic: float  # over the bytes of the inputs and the outputs
    scratch: float  # likewise


def program(card, name, p, dtype, gradient=False):
    def loss(*arrays):
        fit = CALLS[name](*arrays)
        return jnp.where(fit.ok, abs(fit.coef).sum(-1) + fit.rss, 0).sum()

    X, y = (
        (N, p) if "one design" in name else (COUNT, N, p),
        (N, COUNT) if "cube" in name else (COUNT, N),
    )
    with jax.enable_x64(dtype in ("f8", "c16")):
        function = jax.grad(loss, (0, 1)) if gradient else CALLS[name]
        return compiled(card, function, (X, dtype), (y, dtype), (y, np.finfo(dtype).dtype))


def library_loops(text):
    """The shapes that cuSOLVER would take one problem at a time, in any branch."""
    found = []
    for call, limit in ("orgqr", 128), ("gesvd", 32):
        for shape in re.findall(rf'{call}\w*", operand_layout_constraints={{\w+\[(.*?)\]', text):
            *batch, rows, _ = map(int, shape.split(","))
            found += [shape] * (rows > limit and math.prod(batch) > 1)
    return found


def counts(card, name, p, dtype, gradient=False):
    result = program(card, name, p, dtype, gradient)
    run, memory, text = launches(result), result.memory_analysis(), result.as_text()
    assert "callback" not in text and not library_loops(text)
    necessary = memory.argument_size_in_bytes + memory.output_size_in_bytes
    return Counts(
        sum("mosaic" in launch.target for launch in run),
        len(run),
        sum(
            size >= COUNT * N * p * np.dtype(dtype).itemsize
            for launch in run
            for size in launch.reads
        ),
        round(traffic(run) / necessary, 2),
        round(memory.temp_size_in_bytes / necessary, 2),
    )


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8"])
@pytest.mark.parametrize("name", ["gaps", "diagonal", "dense"])
def test_the_widest_kernel_reads_X_once_and_does_not_spill(monkeypatch, capfd, name, dtype):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    p = drivers.WIDEST[np.dtype(dtype).char][["gaps", "diagonal", "dense"].index(name)]
    found, split = counts("H100", name, p, dtype), dtype == "c8"
    assert found.kernels == 1 and found.launches <= 30 and found.reads == 1 + split
    assert found.traffic <= 1.1 + 2 * split and found.scratch <= 0.2 + split
    assert set(re.findall(r"(\d+) bytes spill", "".join(capfd.readouterr()))) == {"0"}


def test_loads_are_coalesced(monkeypatch, capfd):
    """No thread reads its own problem: each number that it loads goes to shared memory."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")
    found, code = counts("H100", "lse", 4, "f4"), "".join(capfd.readouterr())
    loaded = re.findall(r"ld\.global\S*\s+(%\w+), \[(%\w+)", code)
    stored = re.findall(r"st\.shared\S*\s+\[.*?\], (%\w+)", code)
    assert len(loaded) == 40 and {value for value, _ in loaded} <= set(stored)
    assert len({address for _, address in loaded}) <= 4
    assert found.launches <= 6 and found.traffic <= 1.05


def test_one_design_with_weights_is_not_copied():
    found = counts("H100", "one design, weights", 12, "f4")
    assert found.kernels == 1 and found.traffic <= 1.1 and found.scratch <= 0.5


@pytest.mark.parametrize(
    ("card", "name", "p", "dtype", "gradient", "reads"),
    [
        ("H100", "wls", 13, "f4", False, 2),
        ("H100", "wls", 40, "f4", False, 2),
        ("A100", "dense", 16, "c8", False, 3),
        ("H100", "wls", 16, "f8", False, 4),
        ("H100", "wls", 16, "c16", False, 4),
        ("A100", "wls", 16, "f8", True, 6),
        ("A100", "one design, weights", 16, "f4", False, 0),
    ],
)
def test_wider_problems_take_few_passes(card, name, p, dtype, gradient, reads):
    found = counts(card, name, p, dtype, gradient)
    assert found.kernels == 0 and found.reads <= reads and found.launches <= 110


def test_no_branch_of_a_wide_problem_loops_in_the_library():
    def whole(X, y):
        return jaxest.lse(X, y), jaxest.lmmse(X, y, noise=1, prior=dense(X))

    text = compiled("A100", whole, ((2000, 200, 64), "f4"), ((2000, 200), "f4")).as_text()
    assert "geqrf" in text and not library_loops(text)


# For four columns in float32: the call, the card, and whether it is the gradient.
BOUNDS = {
    ("lse", "H100", False): Counts(1, 7, 1, 1.2, 0.1),
    ("lse", "H100", True): Counts(1, 17, 3, 2.6, 0.2),
    ("lse", "A100", False): Counts(0, 48, 1, 4.0, 4.4),
    ("lse", "A100", True): Counts(0, 52, 3, 3.9, 2.3),
    ("gaps", "H100", False): Counts(1, 7, 1, 1.2, 0.1),
    ("gaps", "H100", True): Counts(1, 18, 4, 3.3, 0.3),
    ("gaps", "A100", False): Counts(0, 52, 3, 12, 3.9),
    ("gaps", "A100", True): Counts(0, 56, 5, 8, 2.3),
    ("dense", "H100", False): Counts(1, 26, 1, 1.2, 0.1),
    ("dense", "H100", True): Counts(1, 43, 5, 4.1, 0.2),
    ("dense", "A100", False): Counts(0, 95, 2, 12, 3.8),
    ("dense", "A100", True): Counts(0, 102, 6, 10, 2.2),
    ("one design", "H100", False): Counts(0, 45, 0, 7, 2.2),
    ("one design", "H100", True): Counts(0, 57, 0, 7, 1.2),
    ("one design", "A100", False): Counts(0, 44, 0, 7, 2.2),
    ("one design", "A100", True): Counts(0, 58, 0, 7, 1.2),
    ("one design, weights", "H100", False): Counts(1, 7, 0, 1.2, 0.3),
    ("one design, weights", "H100", True): Counts(1, 26, 0, 5.0, 0.9),
    ("one design, weights", "A100", False): Counts(0, 53, 0, 13, 11),
    ("one design, weights", "A100", True): Counts(0, 65, 0, 13, 8),
    ("one design, cube", "H100", False): Counts(1, 9, 0, 3.0, 1.2),
    ("one design, cube", "H100", True): Counts(1, 27, 0, 7, 1.3),
    ("one design, cube", "A100", False): Counts(0, 55, 0, 22, 19),
    ("one design, cube", "A100", True): Counts(0, 65, 0, 17, 12),
    ("autoregressive", "H100", False): Counts(1, 10, 2, 3.3, 1.2),
    ("autoregressive", "H100", True): Counts(1, 21, 6, 6, 1.2),
    ("autoregressive", "A100", False): Counts(0, 50, 2, 7, 6),
    ("autoregressive", "A100", True): Counts(0, 57, 6, 7, 2.9),
    ("groups", "H100", False): Counts(3, 164, 2, 13, 2.5),
    ("groups", "H100", True): Counts(1, 288, 29, 47, 9),
    ("groups", "A100", False): Counts(0, 247, 14, 34, 13),
    ("groups", "A100", True): Counts(0, 327, 29, 48, 9),
    ("windows", "H100", False): Counts(2, 45, 14, 16, 6),
    ("windows", "H100", True): Counts(1, 84, 61, 171, 28),
    ("windows", "A100", False): Counts(0, 193, 103, 91, 15),
    ("windows", "A100", True): Counts(0, 201, 135, 361, 61),
    ("summary", "H100", False): Counts(2, 22, 1, 1.5, 0.2),
    ("summary", "H100", True): Counts(1, 45, 14, 14, 4.1),
    ("summary", "A100", False): Counts(0, 81, 2, 18, 6),
    ("summary", "A100", True): Counts(0, 80, 14, 15, 4.1),
    ("tuner", "H100", False): Counts(2, 198, 1, 10, 1.2),
    ("tuner", "H100", True): Counts(1, 414, 25, 43, 7),
    ("tuner", "A100", False): Counts(0, 276, 1, 16, 4.2),
    ("tuner", "A100", True): Counts(0, 493, 24, 46, 7),
    ("low rank", "H100", False): Counts(2, 38, 10, 14, 2.6),
    ("low rank", "H100", True): Counts(2, 74, 25, 19, 3.0),
    ("low rank", "A100", False): Counts(0, 94, 13, 23, 5.0),
    ("low rank", "A100", True): Counts(0, 127, 27, 24, 4.6),
    ("wide", "H100", False): Counts(0, 46, 5, 6, 3.3),
    ("wide", "H100", True): Counts(0, 69, 9, 7, 3.7),
    ("wide", "A100", False): Counts(0, 46, 5, 6, 3.9),
    ("wide", "A100", True): Counts(0, 68, 9, 7, 4.1),
}


@pytest.mark.parametrize(("name", "card", "gradient"), BOUNDS)
def test_each_kind_of_call(monkeypatch, capfd, name, card, gradient):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    found, bounds = counts(card, name, 4, "f4", gradient), BOUNDS[name, card, gradient]
    assert found.kernels == bounds.kernels and all(map(operator.le, found, bounds)), found
    assert set(re.findall(r"(\d+) bytes spill", "".join(capfd.readouterr()))) <= {"0"}


@pytest.mark.parametrize("mode", ["Auto", "Explicit", "shard_map"])
def test_a_batch_on_two_cards(mode):
    def coef(X, y):
        return jaxest.lse(X, y).coef

    kind = jax.sharding.AxisType["Explicit" if mode == "Explicit" else "Auto"]
    mesh, spread = jax.sharding.Mesh(devices("H100"), "b", axis_types=(kind,)), jax.P("b")
    each = jax.shard_map(coef, mesh=mesh, in_specs=spread, out_specs=spread)
    shapes, there = [((4096, 9, 2), "f4"), ((4096, 9), "f4")], jax.NamedSharding(mesh, spread)
    text = compiled("H100", each if mode == "shard_map" else coef, *shapes, there=there).as_text()
    assert "mosaic" in text and (mode == "Auto" or "all-gather" not in text)


def test_the_portable_route_can_be_forced(monkeypatch):
    monkeypatch.setenv("JAXEST_ROUTE", "portable")
    assert counts("H100", "lse", 2, "f4").kernels == 0
