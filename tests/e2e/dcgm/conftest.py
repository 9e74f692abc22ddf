import os

import pytest

from stack import Stack


@pytest.fixture
def stack(tmp_path):
    assert os.environ.get("E2E_ISOLATED") == "yes", "run these tests with 'tests/e2e/run dcgm'"
    stack = Stack(tmp_path)
    yield stack
    stack.stop()


@pytest.fixture(params=["embedded", "nv-hostengine"])
def alone(request, stack):
    """Starts an agent with DCGM as its only source."""

    def start(*args, **variables):
        engine = () if request.param == "embedded" else stack.start_engine()
        return stack.serve("--dcgm-only", *engine, *args, **variables)

    return start
