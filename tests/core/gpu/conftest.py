"""These tests take minutes, so they run only beside JAX's CUDA plugin. They need no card."""

import functools
import importlib.util
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxest.core import route

collect_ignore_glob = [] if importlib.util.find_spec("jax_cuda13_plugin") else ["test_*.py"]


def launch_plainly(task, inputs):
    """The kernel's arithmetic, an operation at a time, on the whole batch at once."""
    from jaxest.core.gpu import kernel

    def store(name, array):
        array = array.T if name in task.transposed else array
        rows = np.broadcast_to(array, (task.problems, array.shape[1]))
        number = lambda k: jax.numpy.asarray(rows[:, k])  # noqa: E731
        return SimpleNamespace(ref=array, is_shared=False, number=number)

    def read(runs, dtype):
        return [[s.number(start + k).astype(dtype) for k in range(n)] for s, start, n in runs]

    outputs = {name: np.empty(out.shape, out.dtype) for name, out in task.outputs().items()}
    with pytest.MonkeyPatch.context() as patch, jax.disable_jit():
        patch.setattr(kernel, "read", read)
        patch.setattr(kernel, "write", lambda s, values: np.copyto(s.ref.T, values, "unsafe"))
        arrays = {name: np.asarray(array) for name, array in inputs.items()} | outputs
        kernel.fit(task, {name: store(name, array) for name, array in arrays.items()})
    return outputs


@pytest.fixture
def on_the_kernel(request, monkeypatch):
    """Send NumPy calls to the GPU's drivers, whose kernel runs in the way that is asked for."""
    from jax.experimental.pallas import mosaic_gpu

    from jaxest.core.gpu import drivers, kernel

    calls = []

    def through_jax(function):
        def call(*operands):
            calls.append(function)
            assert drivers.suit(*operands[:-1])
            with jax.default_matmul_precision("highest"):
                results = function(*jax.device_put(operands[:-1]), operands[-1])
            return jax.tree.map(np.array, results)

        return call

    adapter = SimpleNamespace(
        suit=drivers.suit, solve=through_jax(drivers.solve), triangle=through_jax(drivers.triangle)
    )
    host = SimpleNamespace(
        kernels=lambda name, xp: adapter if name == "drivers" else None,
        widen=route.CPU.widen,
        chunk_bytes=route.CPU.chunk_bytes,
    )
    monkeypatch.setattr(route, "HOST", host)
    monkeypatch.setattr(drivers, "FEWEST", 128)
    if request.param == "plain JAX":
        monkeypatch.setattr(kernel, "launch", launch_plainly)
    elif request.param == "interpreter":
        from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

        interpreted = functools.partial(mosaic_gpu.kernel, interpret=InterpretGPUParams())
        monkeypatch.setattr(mosaic_gpu, "kernel", interpreted)
    elif not route.choose("cuda", jax.devices(), False).has_mosaic:
        pytest.skip("no card that Mosaic supports")
    jax.config.update("jax_enable_x64", True)  # in the interpreter's threads too
    yield
    jax.config.update("jax_enable_x64", False)
    assert calls
