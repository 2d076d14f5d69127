"""What XLA and Mosaic compile for an H100 and an A100. These are counts, and not timings."""

import math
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


def counts(card, name, p, dtype, gradient=False):
    result = program(card, name, p, dtype, gradient)
    run, memory, text = launches(result), result.memory_analysis(), result.as_text()
    assert "callback" not in text
    # cuSOLVER takes these one problem at a time. Branches for rare data count too.
    for call, limit in ("orgqr", 128), ("gesvd", 32):
        for shape in re.findall(rf'{call}\w*", operand_layout_constraints={{\w+\[(.*?)\]', text):
            *batch, rows, _ = map(int, shape.split(","))
            assert rows <= limit or math.prod(batch) == 1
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
    ("card", "name", "p", "dtype", "gradient", "kernels", "reads"),
    [
        ("H100", "lse", 4, "f4", True, 1, 3),
        ("H100", "dense", 4, "f4", True, 1, 5),
        ("A100", "lse", 4, "f4", True, 0, 3),
        ("A100", "wls", 4, "f4", False, 0, 3),
        ("H100", "wls", 13, "f4", False, 0, 3),
        ("H100", "wls", 40, "f4", False, 0, 3),
        ("A100", "dense", 16, "c8", False, 0, 4),  # the conjugate is a second copy
        ("H100", "lse", 16, "f8", False, 0, 11),
        ("A100", "one design, weights", 16, "f4", False, 0, 0),
    ],
)
def test_reads_of_X(card, name, p, dtype, gradient, kernels, reads):
    found = counts(card, name, p, dtype, gradient)
    assert found.kernels == kernels and found.reads <= reads and found.launches <= 90


@pytest.mark.parametrize(("card", "gradient"), [("H100", False), ("A100", True)])
@pytest.mark.parametrize("name", list(CALLS)[5:])
def test_the_other_calls_compile(name, card, gradient):
    found = counts(card, name, 3, "f4", gradient)
    assert bool(found.kernels) == (card == "H100" and name != "one design")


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
