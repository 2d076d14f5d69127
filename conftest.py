"""Shared by the tests and by the examples in the docstrings."""

import gc
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import settings

import jaxest

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
jax.config.update("jax_num_cpu_devices", 4)  # for the tests of sharding

# Most of the suite's time is XLA's compiler, so by default it does the least, in subprocesses too.
# JAX_DISABLE_MOST_OPTIMIZATIONS=0 compiles as users do.
if os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1") == "1":
    jax.config.update("jax_disable_most_optimizations", True)
    flags = [os.environ.get("XLA_FLAGS", ""), "--xla_cpu_parallel_codegen_split_count=1"]
    os.environ["XLA_FLAGS"] = " ".join(flags)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # in xdist's workers, idle threads would spin
gc.set_threshold(100_000)  # tracing makes objects by the million


def pytest_report_header():
    from jaxest.core.cpu import target

    return f"JAX {jax.__version__} on {target.NAME}, with vectors of {target.VECTOR_BYTES} bytes"


@pytest.fixture(autouse=True, scope="session")
def _kernels_compiled_once(request):
    """In a long run, xdist's workers each compile a share, and find the rest in Numba's cache."""
    if len(request.session.items) > 300 and (name := os.environ.get("PYTEST_XDIST_WORKER")):
        from jaxest.core.cpu import factorisations, fit, job

        kernels = [(module.KERNEL, char) for module in (fit, factorisations) for char in "fdDF"]
        for kernel, char in kernels[int(name[2:]) :: int(os.environ["PYTEST_XDIST_WORKER_COUNT"])]:
            job.machine_code(kernel, np.dtype(char))


@pytest.fixture(autouse=True)
def _docstring_names(doctest_namespace):
    doctest_namespace.update(np=np, jaxest=jaxest)


@pytest.fixture(autouse=True)
def _release_compiled_code():
    """Every compiled kernel holds memory maps, and Linux aborts a process at 65,530 of them."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def reference_data(pytestconfig):
    folder = os.environ.get("JAXEST_REFERENCE_DATA")
    if not folder:
        pytest.skip("JAXEST_REFERENCE_DATA is unset")
    return pytestconfig.invocation_params.dir / folder
