"""Copies on the host that several threads share."""

import threading

import ml_dtypes
import numpy as np
import pytest

from clsched.queues import copies, gather


@pytest.fixture(params=["gathered", "one by one"])
def copier(request, monkeypatch):
    monkeypatch.setattr(copies, "_THREADS", 4)
    if request.param == "one by one":
        monkeypatch.setattr(gather, "_libc", None)
    return copies.Copier(None)


SIZES = [
    [1],
    [0, 5, 0],
    [19_267_585],
    [602_112] * 32,
    [3 << 20, 7, 0, 9 << 20, 70_001],
    [301] * 1500,  # More than one system call takes.
]
each_size = pytest.mark.parametrize("sizes", SIZES, ids=lambda sizes: f"{len(sizes)}-{sum(sizes)}")


def parts_of(rng, sizes):
    return [rng.integers(1, 256, size, np.uint8) for size in sizes]


@each_size
def test_each_byte_is_sent_once_and_only_after_it_is_staged(copier, rng, sizes):
    parts = parts_of(rng, sizes)
    staging, device = np.zeros((2, sum(sizes)), np.uint8)

    def send(start, stop):
        assert start < stop
        device[start:stop] += staging[start:stop]

    copier.stage((staging, parts), send)
    assert np.array_equal(device, np.concatenate(parts))


@each_size
def test_a_failed_send_leaves_no_thread_writing(copier, rng, sizes):
    parts, staging = parts_of(rng, sizes), np.zeros(sum(sizes), np.uint8)
    with pytest.raises(ZeroDivisionError):
        copier.stage((staging, parts), lambda start, stop: 1 / 0)
    assert np.array_equal(staging[-9:], np.concatenate(parts)[-9:]) and staging.all()


@each_size
def test_targets_are_filled_when_that_is_reported_and_no_further(copier, rng, sizes):
    sources = [parts_of(rng, sizes), parts_of(rng, sizes[::-1])]
    targets, seen, filled = np.zeros((2, sum(sizes) + 3), np.uint8), [], threading.Event()
    copier.start(
        [*zip(targets, sources, strict=True)], lambda: (seen.append(targets.copy()), filled.set())
    )
    assert filled.wait(60)
    for target, parts in zip(seen[0], sources, strict=True):
        assert np.array_equal(target, np.concatenate([*parts, [0, 0, 0]]))


@each_size
@pytest.mark.parametrize("odd", [np.ones((30, 5)).T, np.ones((), ml_dtypes.bfloat16)])
def test_copies_of_any_array_are_its_own(copier, rng, sizes, odd):
    arrays = [*parts_of(rng, sizes), odd]
    for made, array in zip(copier.copies(arrays, alone=True), arrays, strict=True):
        assert np.array_equal(made, array) and made.dtype == array.dtype
        assert made.flags.carray and not np.shares_memory(made, array)
