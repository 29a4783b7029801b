"""What OpenCL C cannot say to NVIDIA's compiler, written into the PTX that it returns."""

import re

_HOPPER_ONLY = "//sm_90a "
_RESIDENT = re.compile(r"//resident (\d+)")
_ENTRY = re.compile(r"(?=\.entry )")
_GROUP_SIZE = re.compile(r"^\.reqntid .*$", re.MULTILINE)


def finished(binary: bytes) -> bytes:
    """A program's PTX with the marks of kernels/ptx.cl and wgmma.cl acted on.

    If that differs from `binary`, the program must be built again from it.
    """
    text = binary.decode()
    if _HOPPER_ONLY in text:
        text = re.sub(r"\.target sm_90\b", ".target sm_90a", text.replace(_HOPPER_ONLY, ""))
    return "".join(map(_bound_registers, _ENTRY.split(text))).encode()


def _bound_registers(entry: str) -> str:
    if mark := _RESIDENT.search(entry):
        return _GROUP_SIZE.sub(rf"\g<0>\n.minnctapersm {mark[1]}", entry.replace(mark[0], ""))
    return entry
