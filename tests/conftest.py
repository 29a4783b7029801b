"""Fixtures for every test. The plain helpers are in support.py."""

import os

import numpy as np
import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep tuning choices and programs out of the user's cache, and theirs out of the tests."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CLSCHED_CACHE", str(folder))
        yield folder


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    """A test marked `anyio` runs on both."""
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
