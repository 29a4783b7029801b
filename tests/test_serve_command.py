"""`clsched serve` as a process."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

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


several_cores = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="workers need a core each"
)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=several_cores)])
def test_sigterm_drains(tmp_path, workers):
    with process(save_adder(tmp_path / "add.onnx"), "--drain", 300, "--workers", workers) as (
        client,
        child,
        event,
    ):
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
            ([damaged, "--port", 0, "--workers", min(2, os.cpu_count())], {}, "cannot load"),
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


@several_cores
def test_workers_act_as_one_until_one_dies(tmp_path):
    def answers():
        return [client.infer("m", request_for()) for _ in range(40)]

    save_adder(tmp_path / "m/1/model.onnx")
    with process(tmp_path, "--workers", 2) as (client, child, _):
        save_adder(tmp_path / "m/2/model.onnx", 2)
        assert client.control("m", "load")[0] == 200
        (tmp_path / "m/2/model.onnx").write_text("damaged")
        assert "cannot load 'm'" in client.control("m", "load")[1]["error"]
        for _, content in answers():
            np.testing.assert_array_equal(first_output(content), X + 2)
        counts = [client.metric("clsched_requests_total", worker=number) for number in "01"]
        assert sum(counts) == 40 and all(counts)
        assert client.control("m", "unload")[0] == 200
        assert {status for status, _ in answers()} == {404}

        second = command(tmp_path, "--workers", 2, "--port", client.port)
        assert "in use" in subprocess.run(second, capture_output=True, text=True, cwd=ROOT).stderr

        children = Path(f"/proc/{child.pid}/task/{child.pid}/children").read_text().split()
        first, last = map(int, children[-2:])
        assert not os.sched_getaffinity(first) & os.sched_getaffinity(last)
        os.kill(last, signal.SIGKILL)
        assert "a worker ended unasked" in child.stderr.read()
        assert child.wait(120) == 1


@several_cores
def test_workers_do_not_outlive_their_parent(tmp_path):
    with process(save_adder(tmp_path / "add.onnx"), "--workers", 2) as (_, child, event):
        child.kill()
        assert event("stopped") and event("stopped")
