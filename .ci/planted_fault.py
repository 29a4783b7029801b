"""Runs a faulty kernel, to show that the check with Oclgrind can fail."""

import asyncio
import sys

import numpy as np

import clsched
from clsched.builder import GraphBuilder
from clsched.ops.custom import Kernel

TARGETS = {"Invalid write": "i + 4096", "data race": "0"}


async def main(fault):
    source = f"""
    kernel void faulty(global const float* x, global float* y, int count) {{
        const int i = get_global_id(0);
        if (i < count) y[{TARGETS[fault]}] = x[i];
    }}"""
    g = GraphBuilder()
    g.output("y", g.apply(Kernel(source, "faulty"), g.input("x", (8,))))
    async with clsched.Engine(g.build(), device="Oclgrind") as engine:
        await engine.run({"x": np.arange(8, dtype=np.float32)})


asyncio.run(main(sys.argv[1]))
