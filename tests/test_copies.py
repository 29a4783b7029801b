"""Copies on the host that several threads share."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from clsched.queues import copies, hands


@pytest.fixture(scope="module", params=[hands.NewHand, hands.PythonHand], ids=["own", "python"])
def copier(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(copies, "_THREADS", 4)
        patch.setattr(copies, "_MOST_HANDS", 4)
        patch.setattr(hands, "NewHand", request.param)
        yield copies.Copier(None)


SIZES = [
    [1],
    [0, 5, 0],
    [19_267_585],
    [602_112] * 32,
    [3 << 20, 7, 0, 9 << 20, 70_001],
    [301] * 1500,
]
each_size = pytest.mark.parametrize("sizes", SIZES, ids=lambda sizes: f"{len(sizes)}-{sum(sizes)}")


def parts_of(rng, sizes):
    return [rng.integers(1, 256, size, np.uint8) for size in sizes]


@each_size
def test_each_byte_is_sent_once_and_only_after_it_is_staged(copier, rng, sizes):
    sources, total = [parts_of(rng, sizes), parts_of(rng, sizes[::-1])], sum(sizes)
    stagings = np.zeros((2, total), np.uint8)
    copying = copier.start([*zip(stagings, sources, strict=True)], in_chunks=True)
    for number, (staging, parts) in enumerate(zip(stagings, sources, strict=True)):
        device = np.zeros_like(staging)

        def send(start, stop, device=device, staging=staging):
            assert start < stop
            device[start:stop] += staging[start:stop]

        copying.follow(number * total, (number + 1) * total, send)
        assert np.array_equal(device, np.concatenate(parts))


@each_size
def test_targets_are_filled_and_no_further(copier, rng, sizes):
    sources = [parts_of(rng, sizes), parts_of(rng, sizes[::-1])]
    targets = np.zeros((2, sum(sizes) + 3), np.uint8)
    copier.fill([*zip(targets, sources, strict=True)])
    for target, parts in zip(targets.copy(), sources, strict=True):
        assert np.array_equal(target, np.concatenate([*parts, [0, 0, 0]]))


def test_a_target_that_is_too_small_is_refused(copier):
    with pytest.raises(ValueError, match="larger"):
        copier.fill([(np.zeros(7, np.uint8), [np.ones(1), np.ones(0)])])


def test_many_callers_share_the_threads_while_signals_strike_them(copier):
    def caller(seed):
        rng = np.random.default_rng(seed)
        pool, wrong = rng.integers(1, 256, 3 << 20, np.uint8), 0
        for _ in range(100):
            parts = np.split(pool, np.sort(rng.integers(pool.size, size=rng.integers(9))))[1:]
            target = np.zeros(sum(map(len, parts)), np.uint8)
            copier.fill([(target, parts)])
            wrong += not np.array_equal(target, pool[pool.size - target.size :])
            for thread in threading.enumerate():
                if thread.name == "clsched copies" and thread.is_alive():
                    signal.pthread_kill(thread.ident, signal.SIGUSR1)
        return wrong

    before = signal.signal(signal.SIGUSR1, lambda *_: None)
    try:
        with ThreadPoolExecutor(3) as callers:
            assert sum(callers.map(caller, range(3))) == 0
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # Which drops those that are pending.
        signal.signal(signal.SIGUSR1, before)


@each_size
@pytest.mark.parametrize("odd", [np.ones((30, 5)).T, np.ones((), ml_dtypes.bfloat16)])
def test_copies_of_any_array_are_its_own(copier, rng, sizes, odd):
    arrays = [*parts_of(rng, sizes), odd]
    for made, array in zip(copier.copies(arrays), arrays, strict=True):
        assert np.array_equal(made, array) and made.dtype == array.dtype
        assert made.flags.carray and not np.shares_memory(made, array)
