"""The kernels beside caches, threads, other processes and XLA."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxest
from tests.references import assert_close, normal

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="about the CPU's kernels")

# The smallest function that goes through the kernels' compiler, and that uses the algebra's source.
COMPILES = """
import ctypes, sys
from numba import types
from jaxest.core import rank
from jaxest.core.cpu import compiler

def cutoff(x):
    return rank.CUTOFF + x

address = compiler.compiled(cutoff, getattr(types, sys.argv[1])(types.int64), sys.argv[1])
result = ctypes.c_int64 if sys.argv[1] == "int64" else ctypes.c_double
print(int(ctypes.CFUNCTYPE(result, ctypes.c_int64)(address)(0)), compiler._loaded[0].cache_hits)
"""


def python(*arguments, cwd=None, **environment):
    command, given = [sys.executable, *arguments], os.environ | environment
    return subprocess.check_output(command, cwd=cwd, env=given, text=True, timeout=200).split()


@pytest.fixture
def installed(tmp_path):
    """A copy of the package beside that script, with nowhere else to cache."""
    ignored = shutil.ignore_patterns("*.nb?")
    shutil.copytree(Path(jaxest.__file__).parent, tmp_path / "jaxest", ignore=ignored)
    (tmp_path / "script.py").write_text(COMPILES)
    nowhere = dict.fromkeys(
        ["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(tmp_path / "script.py")
    )
    return lambda kind="int64": python("script.py", kind, cwd=tmp_path, **nowhere)


@pytest.mark.exhaustive
def test_the_cache_survives_a_crowd_an_upgrade_and_damage(installed, tmp_path):
    with ThreadPoolExecutor() as pool:
        assert {value for value, _ in pool.map(installed, ["int64", "float64", "int64"])} == {"16"}
    assert installed() == ["16", "1"]
    for path in tmp_path.glob("__pycache__/*.nbc"):
        path.write_bytes(path.read_bytes()[:100])
    assert installed("float64") == ["16", "0"]
    source = tmp_path / "jaxest/core/rank.py"
    source.write_text(source.read_text().replace("CUTOFF = 16", "CUTOFF = 160"))
    assert installed() == ["160", "0"]


def test_no_folder_is_writable(installed, tmp_path):
    (tmp_path / "__pycache__").touch()
    assert installed() == ["16", "0"]


def test_only_the_cpu_route_loads_numba():
    script = """
import sys, jax, jaxest
fit, X = jax.jit(lambda X: jaxest.lse(X, X[..., 0]).coef), jax.numpy.ones((9, 5, 2))
fit.trace(X).lower(lowering_platforms=("cuda",))
print("call @jaxest(" in jax.export.export(fit)(X).mlir_module(), "numba" in sys.modules)
print("call @jaxest(" in fit.lower(X).as_text(), "numba" in sys.modules)
"""
    assert python("-c", script) == ["False", "False", "True", "True"]


def test_jax_reuses_a_program_from_its_compilation_cache(tmp_path):
    script = """
import jax, jaxest, numpy as np
hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append("cache_hits" in name))
X = np.float32([[1, 0], [1, 1], [1, 2]])
coef = jax.jit(lambda X: jaxest.lse(X, 3 * X[:, 1]).coef)(X)
print(round(coef.tolist()[1], 4), any(hits))
"""
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert [python("-c", script, **cache) for _ in range(2)] == [["3.0", "False"], ["3.0", "True"]]


def test_an_unknown_interface_gets_the_portable_route(tmp_path):
    script = """
import jax, jaxest
from jaxest.core.cpu import ffi
ffi.MAJOR = 99  # XLA is then the one that has moved on
program = jax.jit(lambda X: jaxest.lse(X, 3 * X[:, 1]).coef).lower(X := jax.numpy.eye(3, 2))
print("call @jaxest(" in program.as_text(), *program.compile()(X).tolist())
"""
    assert python("-c", script, NUMBA_CACHE_DIR=str(tmp_path)) == ["False", "0.0", "3.0"]


def plan(function, *shapes):
    arguments = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
    return jax.jit(function).lower(*arguments).compile().memory_analysis()


def test_members_that_are_not_read_are_not_written():
    memory = plan(lambda X, y: jaxest.lse(X, y).rss, (100_000, 10, 8), (100_000, 10))
    assert memory.temp_size_in_bytes < 2 * memory.output_size_in_bytes


def test_a_time_first_cube_is_read_where_it_lies(rng):
    def trends(X, cube, weights):
        return jaxest.wls(X, cube, weights=weights, axis=0, nan_policy="omit").coef

    memory = plan(trends, (100, 2), (100, 200, 300), (100, 200, 300))
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 20
    X, cube, w = normal(rng, 9, 2), normal(rng, 9, 5, 7), rng.uniform(1, 2, (9, 1, 7))
    expected = np.linalg.lstsq(w[:, 0, 3:4] ** 0.5 * X, w[:, 0, 3] ** 0.5 * cube[:, 4, 3])[0]
    assert_close(jax.jit(trends)(X, cube, w)[4, 3], expected, 1e-5)
