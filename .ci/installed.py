"""Checks the installed clsched: it has each file of the source tree, and its command runs a model.

Usage: installed.py SOURCE_TREE
"""

import subprocess
import sys
from importlib.metadata import files
from pathlib import Path

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

tracked = subprocess.check_output(
    ["git", "-C", sys.argv[1], "ls-files", "sched", "kernels"], text=True
)
wanted = {str(Path("clsched", path.removeprefix("sched/"))) for path in tracked.splitlines()}
installed = {str(path) for path in files("clsched")}
assert "clsched/py.typed" in wanted
assert wanted <= installed, f"not installed: {sorted(wanted - installed)}"
assert any(path.endswith("licenses/LICENSE") for path in installed)

model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 21]>
    small (float[batch, 3, 9, 9] x, float[4, 3, 3, 3] w) => (float[batch, 4, 7, 7] y) {
        edges = Conv(x, w)
        y = Softmax<axis = 1>(edges)
    }
""")
rng = np.random.default_rng(0)
inputs = {"x": rng.random((2, 3, 9, 9), np.float32), "w": rng.random((4, 3, 3, 3), np.float32)}
onnx.save(model, "small.onnx")
np.savez("in.npz", **inputs)
subprocess.run(["clsched", "run", "small.onnx", "in.npz", "-o", "y.npy", "--force"], check=True)
(expected,) = ReferenceEvaluator(model).run(None, inputs)
np.testing.assert_allclose(np.load("y.npy"), expected, rtol=1e-4, strict=True)
