"""The program that a process of builders.py runs: sources in, binaries out."""

import pickle
import sys

import pyopencl as cl

from clsched.device.programs import Programs
from clsched.device.workers import Workers


def serve(name: str) -> None:
    device = next(d for p in cl.get_platforms() for d in p.get_devices() if d.name == name)
    programs = Programs(cl.Context([device]), device, "", Workers())
    binary = b""
    while True:
        pickle.dump(binary, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        source, finishes = pickle.load(sys.stdin.buffer)
        binary = programs.compiled(source, finishes=finishes)[1]


if __name__ == "__main__":
    serve(sys.argv[1])
