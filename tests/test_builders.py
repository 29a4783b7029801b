"""Building programs in other processes, as is done for NVIDIA."""

import threading

import pytest

from clsched.device import builders, open_device, programs
from support import check, normal


@pytest.fixture
def answers(monkeypatch, tmp_path):
    """What the builder answered. This process builds nothing until that one has taken a share."""
    device, seen, taken = open_device(), [], threading.Event()
    if not device.programs._stores:
        pytest.skip("this driver's binaries are not used")
    binary, compiled = builders.Builder.binary, device.programs.compiled

    def watched(self, *arguments, **options):
        taken.set()
        seen.append(None)
        seen[-1] = binary(self, *arguments, **options)
        return seen[-1]

    def held_back(*arguments, **options):
        assert taken.wait(120)
        return compiled(*arguments, **options)

    # An earlier test's builder keeps its seat until its process has ended.
    monkeypatch.setattr(builders, "folder", lambda name: tmp_path / name)
    monkeypatch.setattr(builders.Builder, "binary", watched)
    monkeypatch.setattr(device.programs, "compiled", held_back)
    monkeypatch.setattr(device.programs, "_builds_serially", True)
    monkeypatch.setattr(programs, "_shares", lambda launches: [[launch] for launch in launches])
    monkeypatch.setattr(programs, "_BODIES_A_BUILDER", 1)
    monkeypatch.setattr(programs, "most_builders", lambda device: 1)
    return seen


def new_kernels(scale):
    return lambda g, x: [(x * (scale + n)).map("tanh") for n in range(3)]


def test_a_program_from_another_process_runs(rng, answers):
    check(new_kernels(1.0625), normal(rng, 7, 37), queues=1)
    assert answers and all(answers)


def test_what_a_builder_fails_at_is_built_here(rng, answers, monkeypatch):
    monkeypatch.setattr(builders.pickle, "dump", lambda request, pipe: pipe.write(b"damaged\n" * 9))
    check(new_kernels(1.3125), normal(rng, 7, 39), queues=1)
    assert answers and not any(answers)
