import functools

import jax
import numpy as np
import pytest

from jaxest import Precision
from jaxest.core import route
from jaxest.core.arrays import namespace
from jaxest.core.primitive import BatchedPrimitive
from jaxest.core.types import Rows
from jaxest.inputs import checks
from jaxest.model.wide import estimate


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def form(request, monkeypatch):
    """Force the LMMSE's "narrow" or "wide" form, or the wide one's square "roots"."""

    def is_wide(problem, _):
        return request.param != "narrow" and not isinstance(problem.prior, Precision | None)

    monkeypatch.setattr(checks, "is_wide", is_wide)
    if request.param == "roots":  # JAX does not see this patch in what it has traced already
        monkeypatch.setattr(estimate, "PER_ROW", 0)


def through_the_device(call):
    """`BatchedPrimitive.__call__`, with NumPy arrays sent to the default device and back."""

    def is_rows(node):
        return isinstance(node, Rows)

    @functools.partial(jax.jit, static_argnums=(0, 2, 3))
    def there(primitive, operands, ndim, wanted):
        results = call(primitive, operands, ndim)
        return {name: results[name] for name in results.keys() & wanted[0]} if wanted else results

    def send(primitive, operands, ndim, *wanted):
        if namespace(*jax.tree.leaves(operands)) is not np:
            return call(primitive, operands, ndim)
        operands = jax.tree.map(
            lambda a: a.gathered() if is_rows(a) else a, operands, is_leaf=is_rows
        )
        with jax.enable_x64(True):
            return jax.tree.map(np.array, there(primitive, operands, ndim, wanted))

    return send


@pytest.fixture(scope="module", params=["own route", "other route"])
def each_route(request):
    """Run a module again on the portable route or, if there is one, on the accelerator."""
    if request.param == "own route":
        yield
        return
    with pytest.MonkeyPatch.context() as patch:
        if jax.default_backend() == "cpu":
            patch.setenv("JAXEST_ROUTE", "portable")
            patch.setattr(route, "HOST", route.PORTABLE)  # the same code runs on NumPy arrays
        else:
            patch.setattr(
                BatchedPrimitive, "__call__", through_the_device(BatchedPrimitive.__call__)
            )
        jax.clear_caches()
        yield
    jax.clear_caches()
