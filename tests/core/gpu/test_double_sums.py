"""The whole contract on the portable route as CUDA has it, with sums in double precision."""

import pytest

from jaxest.core import route
from tests.core.test_accuracy import *  # noqa: F403


@pytest.fixture
def each_route(monkeypatch):
    monkeypatch.setattr(route, "HOST", route.CUDA)
