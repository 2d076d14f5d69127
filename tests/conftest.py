import jax
import pytest

from jaxest import Precision
from jaxest.core import route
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


@pytest.fixture(scope="module", params=["own route", "portable route"])
def each_route(request):
    """Run a module on this device's route and, on a CPU, on the portable one as well."""
    if request.param == "own route":
        yield
        return
    if jax.default_backend() != "cpu":
        pytest.skip("the portable route is this device's own")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXEST_ROUTE", "portable")
        patch.setattr(route, "HOST", route.PORTABLE)  # the same code runs on NumPy arrays
        jax.clear_caches()
        yield
    jax.clear_caches()
