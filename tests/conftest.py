import jax
import pytest

from jaxest.core import route


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="module", params=["own route", "accelerator route"])
def each_route(request):
    """Run a module on this device's route and, on a CPU, on the accelerators' as well."""
    if request.param == "own route":
        yield
        return
    if jax.default_backend() != "cpu":
        pytest.skip("the accelerator route is this device's own")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(route, "CPU", route.ACCELERATOR)
        jax.clear_caches()
        yield
    jax.clear_caches()
