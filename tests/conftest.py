import jax
import pytest

from jaxest.kernels import ladder, route


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="module", params=["direct", "ladder"])
def each_start(request):
    """Run a module as it is, and with tiny calls kept from going straight to QR."""
    if request.param == "direct":
        yield
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ladder, "DIRECT", 0)
        jax.clear_caches()
        yield
    jax.clear_caches()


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
