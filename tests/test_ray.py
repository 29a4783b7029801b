"""Ray Serve, as serving.md shows it. Ray starts only where there is no network but loopback."""

import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec

import numpy as np
import pytest
from onnx import helper

from served import ROOT, save
from support import normal, onnx_model

# The namespace of processes also ends all of Ray's when the test ends, however it does.
ISOLATED = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


@pytest.mark.skipif(not find_spec("ray"), reason="needs the extra ray")
@pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="namespaces need Linux's root")
def test_losing_one_of_two_replicas_under_load(tmp_path, rng):
    nodes = [
        helper.make_node("ReduceMean", ["image", "axes"], ["means"], keepdims=0),
        helper.make_node("MatMul", ["means", "classes"], ["scores"]),
    ]
    image, constants = normal(rng, 1, 3, 8, 8), {"axes": [2, 3], "classes": normal(rng, 3, 10)}
    save(tmp_path / "model.onnx", onnx_model(nodes, {"image": image}, None, constants, varying=[0]))
    np.save(tmp_path / "image.npy", image)
    script = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable]
    with tempfile.TemporaryDirectory() as short:  # It holds sockets, whose paths must be short.
        env = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": short}
        command = [*ISOLATED, *script, ROOT / "tests/ray_scenario.py"]
        subprocess.run(command, cwd=tmp_path, env=env, check=True, timeout=600)
