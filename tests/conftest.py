"""Fixtures for every test. The plain helpers are in support.py."""

import os
import random
from collections import defaultdict

import numpy as np
import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_addoption(parser):
    parser.addoption("--one-case", action="store_true", help="run one seeded case of each test")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--one-case"):
        return
    cases = defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    kept = {random.Random(test).choice(each) for test, each in cases.items()}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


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
