"""`clsched serve` as a process."""

import os
import signal
import socket
import subprocess

import numpy as np
import pages
import pytest

import clsched
from served import (
    ROOT,
    X,
    answer,
    begin,
    command,
    counting,
    first_output,
    process,
    request_for,
    save_adder,
    save_counter,
)

pytest.importorskip("clsched.serve", exc_type=ModuleNotFoundError)


def test_sigterm_drains(tmp_path):
    with process(save_adder(tmp_path / "add.onnx"), "--drain", 300) as (client, child, event):
        _, finish = begin(client, "add")
        child.terminate()
        event("draining")
        np.testing.assert_array_equal(first_output(finish()[1]), X + 1)
        event("stopped")
        assert child.wait(120) == 0


def test_draining_has_an_end(tmp_path):
    with process(save_counter(tmp_path / "count.onnx"), "--drain", 0) as (client, child, _):
        endless = client.send("/v2/models/count/infer", counting())
        stalled, _ = begin(client, "count")
        assert client.infer("count", counting(1))[0] == 200
        child.send_signal(signal.SIGINT)
        for connection in (endless, stalled):
            assert answer(connection) == (
                503,
                {"error": "the server stopped before the request ended"},
            )
        assert child.wait(120) == 0


def test_token_limits_and_log(tmp_path):
    env, key = os.environ | {"CLSCHED_TOKEN": "s3cret"}, {"Authorization": "Bearer s3cret"}
    with process(save_adder(tmp_path / "add.onnx"), env=env) as (client, _, event):
        assert client.infer("add", request_for())[0] == event("refused")["status"] == 401
        x = np.ones((20_000, 3), np.float32)
        content = client.infer("add", request_for(x), key | {"Cookie": "a" * 60_000})[1]
        np.testing.assert_array_equal(first_output(content), x + 1)
        status, text = client.call("/v2", None, key | {"Cookie": "a" * 66_000})
        assert status == 400 and b"headers are over the limit" in text
        assert client.call("/v2", None, key | {"Connection": "close"})[0] == 200
        assert client.call("/v2", None, key, "HEAD")[0] == 200


def test_failures_to_start_are_one_message(tmp_path):
    model, damaged = save_adder(tmp_path / "add.onnx"), tmp_path / "damaged.onnx"
    damaged.write_text("<html>")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, env, cause in [
            ([damaged, "--port", 0], {}, "cannot load 'damaged'"),
            ([model, "--port", taken.getsockname()[1]], {}, "in use"),
            ([model, "--port", 0], {"CLSCHED_TOKEN": ""}, "token"),
        ]:
            ended = subprocess.run(
                command(*arguments),
                capture_output=True,
                text=True,
                cwd=ROOT,
                env=os.environ | env,
                timeout=120,
            )
            assert ended.returncode == 1 and "Traceback" not in ended.stderr
            assert cause in ended.stderr.splitlines()[-1]


def test_on_pocl_as_the_manual_shows(tmp_path):
    blocks = pages.blocks(ROOT / "docs/serving.md")
    (block,) = [block for block in blocks if block.run_by == "tests/test_serve_command.py"]
    _, _, model, *options = block.commands()[-1].split()
    if not any("Portable Computing Language" in device.platform for device in clsched.devices()):
        pytest.skip("needs PoCL")
    with process(save_adder(tmp_path / model), *options) as (client, _, _):
        np.testing.assert_array_equal(first_output(client.infer("model", request_for())[1]), X + 1)
