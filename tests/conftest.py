import jax
import pytest

from jaxest.core import route


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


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
