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


def pytest_report_header():
    from jaxest.core.cpu import target

    return f"JAX {jax.__version__} on {target.NAME}, with vectors of {target.VECTOR_BYTES} bytes"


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
