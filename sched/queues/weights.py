"""Puts a plan's weights on the device."""

from collections import Counter
from collections.abc import Container, Iterator
from ctypes import byref, c_int, c_size_t, c_void_p

import numpy as np
import pyopencl as cl

from clsched.device import Device, api
from clsched.kernel import Launch
from clsched.queues.script import LARGE_BYTES, Binding, weights_of
from clsched.spill import release_pages
from clsched.tensor import Storage


class Recipe:
    """The order in which to make the weights that are missing, and to drop their sources."""

    def __init__(self, binding: Binding, present: Container[bytes | None]) -> None:
        self._binding = binding
        self._makers = binding.script.plan.weights
        self._order: dict[Storage, list[Storage]] = {}
        self.reused: set[Storage] = set()
        """Those that are present, and must stay until the rest are made."""
        for weight in binding.script.weights:
            self._add(weight, present)

    def peak_bytes(self) -> int:
        held = peak = 0
        for weight, spent in self._turns():
            held += self._binding.sizes(weight.nbytes)
            peak = max(peak, held)
            held -= sum(self._binding.sizes(source.nbytes) for source in spent)
        return peak

    def make(self, device: Device, queue: c_void_p, buffers: dict[Storage, cl.Buffer]) -> None:
        """Add the script's missing weights to `buffers`, which holds those reused. Blocks."""
        for weight, spent in self._turns():
            nbytes = self._binding.sizes(weight.nbytes)
            buffer = buffers[weight] = device.buffer(nbytes)
            maker = self._makers.get(weight)
            if isinstance(maker, Launch):
                self._launch(maker, device, queue, buffers)
            elif maker and nbytes:
                array = np.ascontiguousarray(maker(), weight.dtype)
                assert array.nbytes == nbytes
                region = (api.ZERO, c_size_t(nbytes), c_void_p(array.ctypes.data))
                status = api.blocking.clEnqueueWriteBuffer(
                    queue, api.handle(buffer), 1, *region, 0, None, None
                )
                api.check(status, "uploading weights")
                if nbytes >= LARGE_BYTES:
                    release_pages()
            for source in spent:
                buffers.pop(source).release()  # OpenCL keeps it until its readers have ended.
        api.finish(queue)
        release_pages()

    def _add(self, weight: Storage, present: Container[bytes | None]) -> None:
        if weight.key in present:
            self.reused.add(weight)
        elif weight not in self._order:
            maker = self._makers.get(weight)
            sources = set(weights_of([maker])) - {weight} if isinstance(maker, Launch) else set()
            for source in sources:
                self._add(source, present)
            self._order[weight] = [*sources]

    def _turns(self) -> Iterator[tuple[Storage, list[Storage]]]:
        """Each weight to make, with those that are of no more use after it."""
        readers = Counter(source for sources in self._order.values() for source in sources)
        readers.update([*self._binding.script.weights, *self.reused])
        for weight, sources in self._order.items():
            readers.subtract(sources)
            yield weight, [source for source in sources if not readers[source]]

    def _launch(
        self, launch: Launch, device: Device, queue: c_void_p, buffers: dict[Storage, cl.Buffer]
    ) -> None:
        sizes, stand_in = self._binding.sizes, device.buffer(0)
        kernel = self._binding.script.programs[launch.name].kernel(launch.name)
        try:
            for index, item in enumerate(launch.arguments):
                if isinstance(item, Storage):
                    api.set_argument(kernel, index, api.handle(buffers.get(item, stand_in)))
                else:
                    api.set_argument(kernel, index, c_int(sizes(item)))
            grid, group = c_size_t(sizes(launch.tiles) * launch.threads), c_size_t(launch.threads)
            status = api.blocking.clEnqueueNDRangeKernel(
                queue, kernel, 1, None, byref(grid), byref(group), 0, None, None
            )
            api.check(status, "packing weights")
        finally:
            api.quick.clReleaseKernel(kernel)
