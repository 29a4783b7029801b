from types import SimpleNamespace

import pyopencl as cl
import pytest

from clsched.device import facts


@pytest.mark.parametrize(
    ("kind", "reported_kb", "size", "sharers", "expected_kb"),
    [
        ("CPU", 256, "1280K", "00000000,00000001", 1280),
        ("CPU", 256, "2048K", "00000001,00000001", 1024),
        ("CPU", 512, "512K", "03", 512),
        ("CPU", 512, None, None, 512),
        ("CPU", 6144, None, None, 768),
        ("GPU", 256, "1280K", "1", 256),
    ],
)
def test_a_cores_cache(kind, reported_kb, size, sharers, expected_kb, tmp_path, monkeypatch):
    monkeypatch.setattr(facts, "_SECOND_LEVEL", tmp_path)
    if size:
        (tmp_path / "size").write_text(f"{size}\n")
        (tmp_path / "shared_cpu_map").write_text(f"{sharers}\n")
    device = SimpleNamespace(
        type=getattr(cl.device_type, kind),
        global_mem_cache_size=reported_kb << 10,
        max_compute_units=8,
    )
    assert facts._cache_bytes(device) == expected_kb << 10
