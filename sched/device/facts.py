"""What the compiler is told about a device."""

import platform
from pathlib import Path

import pyopencl as cl

from clsched.kernel import DeviceInfo

_CLANG_PLATFORMS = ("Intel(R) OpenCL", "Portable Computing Language")
_SECOND_LEVEL = Path("/sys/devices/system/cpu/cpu0/cache/index2")
_NVIDIA_LOCAL_KB = {80: 163, 90: 227}
"""A static `local` array can fill the SM's shared memory, although the driver reports 48 KB."""


def is_cpu(device: cl.Device) -> bool:
    """Oclgrind claims every type. It is given the kernels of a GPU, which have more to check."""
    return bool(device.type & cl.device_type.CPU) and not device.type & cl.device_type.GPU


def describe(device: cl.Device, *, portable: bool) -> DeviceInfo:
    cpu, extensions = is_cpu(device), device.extensions.split()
    ptx, local_bytes = 0, device.local_mem_size
    if "cl_nv_device_attribute_query" in extensions and not portable:
        capability = 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv
        if capability >= 80:
            ptx, local_bytes = capability, _NVIDIA_LOCAL_KB.get(capability, 99) << 10
    clang = cpu and device.platform.name in _CLANG_PLATFORMS
    width = min(16, max(4, device.native_vector_width_float)) if cpu else 4
    return DeviceInfo(
        name=device.name.strip(),
        kind="cpu" if cpu else "gpu",
        compute_units=device.max_compute_units,
        max_threads=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_bytes=local_bytes,
        vector_width=width,
        cache_bytes=_cache_bytes(device),
        fp64="cl_khr_fp64" in extensions,
        image_texels=device.image_max_buffer_size if device.image_support else 0,
        prefetch=clang,
        pairs=clang and width == 8 and platform.machine() in ("x86_64", "AMD64"),
        ptx=ptx,
        concurrent_writes=cpu or bool(ptx),
    )


def _cache_bytes(device: cl.Device) -> int:
    """For one core. PoCL reports the shared last level, and Intel's runtime a core's own cache."""
    reported = device.global_mem_cache_size or DeviceInfo().cache_bytes
    if not is_cpu(device):
        return reported
    if reported > 2 << 20:
        reported = max(256 << 10, min(reported // device.max_compute_units, 1 << 20))
    # For a Xeon with 1.25 MB, Intel's runtime says 256 kB.
    return max(reported, _second_level_share())


def _second_level_share() -> int:
    """The bytes of that cache for each thread that shares it, or 0 if Linux does not say."""
    try:
        kilobytes = int((_SECOND_LEVEL / "size").read_text().rstrip("K\n"))
        threads = int((_SECOND_LEVEL / "shared_cpu_map").read_text().replace(",", ""), 16)
    except OSError:
        return 0
    return (kilobytes << 10) // max(threads.bit_count(), 1)
