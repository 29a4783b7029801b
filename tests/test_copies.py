"""Copies on the host that several threads share."""

import numpy as np
import pytest

from clsched.queues import copies


@pytest.fixture
def copier(monkeypatch):
    monkeypatch.setattr(copies, "_THREADS", 4)
    return copies.Copier(None)


SIZES = [[1], [0, 5, 0], [19_267_585], [602_112] * 32, [3 << 20, 7, 0, 9 << 20, 70_001]]


@pytest.mark.parametrize("sizes", SIZES)
def test_each_byte_is_sent_once_and_only_after_it_is_staged(copier, rng, sizes):
    parts = [rng.integers(1, 256, size, np.uint8) for size in sizes]
    staging, device = np.zeros((2, sum(sizes)), np.uint8)

    def send(start, stop):
        assert start < stop
        device[start:stop] += staging[start:stop]

    copier.stage(parts, staging, send)
    assert np.array_equal(device, np.concatenate(parts))


@pytest.mark.parametrize("sizes", SIZES)
def test_targets_are_filled_from_any_source(copier, rng, sizes):
    sources = [rng.integers(1, 256, size, np.uint8) for size in sizes]
    sources.append(rng.standard_normal((300, 50)).T)
    targets = [np.zeros(source.shape, source.dtype) for source in sources]
    copier.copy([*zip(targets, sources, strict=True)])
    assert all(map(np.array_equal, targets, sources))
