"""Memory that the work-items of one tile share."""

from attrs import frozen

from clsched.codegen import Code
from clsched.extent import Extent, Sym, ceil_div, size_class, typical
from clsched.tensor import INT64, View

_ALIGNMENT = 64


@frozen
class Workspace:
    """Cast `start` to a pointer in `space`; `barrier` is the statement that publishes writes."""

    space: str
    start: str
    barrier: str
    local_bytes: int

    @staticmethod
    def of(code: Code, tiles: Extent, threads: int, nbytes: Extent, after: int = 0) -> Workspace:
        """In local memory, past its first `after` bytes, if it fits; or else in a buffer."""
        room = size_class(typical(nbytes)) if isinstance(nbytes, Sym) else nbytes
        if after + room <= min(code.device.local_bytes, 1 << 15) and nbytes <= room:
            barrier = "barrier(CLK_LOCAL_MEM_FENCE);" if threads > 1 else ""
            return Workspace("local", f"(scratch + {after})", barrier, after + room)
        words = ceil_div(nbytes, _ALIGNMENT) * (_ALIGNMENT // INT64.itemsize)
        start = f"({code.write(View.fresh(INT64, (tiles, words))).pointer}"
        start += f" + tile * {code.number(words)})"
        if threads == 1:
            return Workspace("global", start, "", after)
        # Without `volatile`, the pointer's `restrict` would let loads move across barriers.
        barrier = "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);"
        return Workspace("volatile global", start, barrier, after)


def team_size(code: Code, work: Extent, most: int = 256) -> int:
    """Work-items, a power of two, for a tile that can keep `work` of them busy."""
    if code.device.is_cpu:
        return 1
    return min(
        max(32, size_class(typical(work))), most, 1 << code.device.max_threads.bit_length() - 1
    )
