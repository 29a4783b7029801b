"""One inference request, from its body to its reply."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import Executor

from clsched.serve.calls import Call, length_in
from clsched.serve.codec import JSON_LENGTH
from clsched.serve.replies import Refused, Reply
from clsched.serve.repository import Version

_QUICK_JSON_BYTES = 1 << 16
_QUICK_JSON_VALUES = 1 << 13


async def infer(
    version: Version, call: Call, headers: Mapping[bytes, bytes], json_thread: Executor
) -> Reply:
    """Long JSON takes its turn on one thread, which bounds the memory that it swells to."""
    codec, json_length = version.codec, length_in(headers, JSON_LENGTH)
    body = await call.body(headers)
    if (len(body) if json_length is None else json_length) <= _QUICK_JSON_BYTES:
        order, inputs = codec.decode(body, json_length)
    else:
        order, inputs = await asyncio.wrap_future(
            json_thread.submit(codec.decode, body, json_length)
        )
    if order.seconds is None:
        outputs = await version.engine.run(inputs, priority=order.priority)
    else:
        try:
            async with asyncio.timeout(order.seconds):
                outputs = await version.engine.run(inputs, priority=order.priority)
        except TimeoutError:
            raise Refused(504, f"the request's timeout of {order.seconds:g} s expired") from None
    for port, binary in order.outputs:
        if not binary and outputs[port.name].size > _QUICK_JSON_VALUES:
            return await asyncio.wrap_future(json_thread.submit(codec.encode, order, outputs))
    return codec.encode(order, outputs)
