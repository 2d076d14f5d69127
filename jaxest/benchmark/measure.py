"""Time the contenders of a case side by side, and check their answers."""

import functools
import gc
import importlib.metadata
import platform
import statistics
import time
import tracemalloc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxest.core.route import cores

Record = dict[str, Any]
ROUNDS = 3
PACKAGES = (
    *(
        "jaxest",
        "jax",
        "numba",
        "numpy",
        "scipy",
        "lineax",
        "torch",
        "cupy-cuda13x",
        "scikit-learn",
    ),
    *("statsmodels", "polars", "polars-ols", "xarray", "dipy", "nilearn"),
)


@dataclass
class Contender:
    """`prepare` does what is not timed, such as moving data, and returns the call that is."""

    name: str
    group: str  # "jaxest", or the class of peer that a target names
    prepare: Callable[[], Callable[[], Any]]
    share: float = 1.0  # of the batch that a slow peer runs on; its time is scaled up
    checked: bool = True  # false for a yardstick that solves nothing


@dataclass
class Case:
    label: str
    problems: int
    contenders: Sequence[Contender]
    expected: Any  # an `Answer` from an independent method, or a call for one
    targets: dict[str, float]  # the least ratio of each group's best time to jaxest's
    input_bytes: int = 0
    facts: Record = field(default_factory=dict)


def jitted(function: Callable[..., Any], *arrays: Any) -> Callable[[], Callable[[], Any]]:
    def prepare() -> Callable[[], Any]:
        return functools.partial(jax.jit(lambda *a: function(*a)), *jax.device_put(arrays))

    return prepare


def with_gradients(solver: Callable[..., Any]) -> Callable[..., Any]:
    """The gradients in y and X, then the value, of half the coefficients' squared norm."""

    def call(X: Any, y: Any, *rest: Any) -> Any:
        def loss(X: Any, y: Any) -> Any:
            coef = solver(X, y, *rest)
            return jnp.real(coef * coef.conj()).sum() / 2

        value, (dX, dy) = jax.value_and_grad(loss, (0, 1))(X, y)
        return dy, dX, value

    return call


def direct(function: Callable[..., Any], *arguments: Any) -> Callable[[], Callable[[], Any]]:
    return lambda: functools.partial(function, *arguments)


def seconds(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def warm_times(call: Callable[[], Any], budget: float) -> list[float]:
    times = [seconds(call)[0]]
    while sum(times) < budget:
        times.append(seconds(call)[0])
    return times


def peak_bytes(call: Any) -> tuple[int, int]:
    """The most memory that a call holds beyond its inputs, and the size of its outputs."""
    if hasattr(getattr(call, "func", None), "lower"):
        plan = call.func.lower(*call.args).compile().memory_analysis()
        return plan.temp_size_in_bytes + plan.output_size_in_bytes, plan.output_size_in_bytes
    tracemalloc.start()
    result = call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak, sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(result))


def first_call(contender: Contender, case: Case) -> tuple[Record, Callable[[], Any] | None]:
    """The record of a checked first call, and the call if it is to be timed again."""
    record: Record = {"name": contender.name, "group": contender.group}
    try:
        call = contender.prepare()
        first, result = seconds(call)
    except Exception as error:
        if contender.group == "jaxest":
            raise
        # A peer that is missing or out of memory must not end the run.
        reason = f"{type(error).__name__}: {str(error).partition('\n')[0][:80]}"
        return record | {"skipped": reason}, None
    if self_timed := isinstance(result, SelfTimed):
        first, result = result.seconds, result.answer
    answer = result[0] if isinstance(result, tuple) else getattr(result, "coef", result)
    case.expected = case.expected() if callable(case.expected) else case.expected
    error_size, accurate = case.expected.errors(answer) if contender.checked else (0.0, True)
    record |= dict.fromkeys(["seconds", "first_seconds"], first / contender.share)
    record |= {
        "compile_seconds": 0.0,
        "error": error_size,
        "accurate": accurate,
    }
    return record, None if self_timed else call


def timed(case: Case, budget: float) -> list[Record]:
    """The contenders take turns, so that a machine whose speed drifts treats them alike."""
    gc.collect()
    records, calls = zip(*(first_call(c, case) for c in case.contenders), strict=True)
    rounds: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, medians in zip(calls, rounds, strict=True):
            if call is not None and sum(medians) < 10 * budget:
                time.sleep(budget / 4)  # the last contender's threads spin for a moment
                medians.append(statistics.median(warm_times(call, budget / ROUNDS)))
    for contender, record, medians in zip(case.contenders, records, rounds, strict=True):
        if medians:
            record["seconds"] = statistics.median(medians) / contender.share
            record["compile_seconds"] = max(0.0, record["first_seconds"] - record["seconds"])
    if case.input_bytes:
        peak, outputs = peak_bytes(calls[0])
        moved = case.input_bytes + outputs
        records[0]["memory"] = (case.input_bytes + peak) / moved
        records[0]["bandwidth_share"] = moved / records[0]["seconds"] / copy_bandwidth()
    return list(records)


@dataclass
class SelfTimed:
    """The answer of a peer in another process, with the time that it measured itself."""

    answer: Any
    seconds: float


def run_case(suite: str, case: Case, budget: float) -> Record:
    with jax.enable_x64(
        case.facts.get("dtype") not in ("float32", "complex64")
    ):  # as users have it
        records = timed(case, budget)
    jax.clear_caches()  # compiled kernels hold memory maps, of which a process has only so many
    ours = records[0]
    best: dict[str, float] = {}
    for record in records[1:]:
        if "seconds" in record:
            record["ratio"] = record["seconds"] / ours["seconds"]
            best[record["group"]] = min(record["ratio"], best.get(record["group"], np.inf))
    return {
        "suite": suite,
        "case": case.label,
        "problems": case.problems,
        "problems_per_second": case.problems / ours["seconds"],
        "ratios": best,
        "targets": case.targets,
        "contenders": records,
        **case.facts,
    }


@functools.cache
def copy_bandwidth() -> float:
    """Bytes read plus written per second, by a pass in place over an array far past the cache."""
    on_cpu = jax.default_backend() == "cpu"
    state = [jnp.zeros((1 << 26) if on_cpu else (1 << 29), jnp.float32)]
    step = jax.jit(lambda x: x + 1, donate_argnums=0)

    def call() -> jax.Array:
        state[0] = step(state[0])
        return state[0]

    seconds(call)
    return 2 * state[0].nbytes / statistics.median(warm_times(call, 0.2))


def machine() -> Record:
    installed = {d.name.lower(): d.version for d in importlib.metadata.distributions()}
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return {
        "device": jax.devices()[0].device_kind,
        "processor": names[0] if names else platform.processor(),
        "cores": cores(),
        "copy_bytes_per_second": copy_bandwidth(),
        "python": platform.python_version(),
        "versions": {name: installed[name] for name in PACKAGES if name in installed},
    }
