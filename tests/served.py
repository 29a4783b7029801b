"""Servers for the tests, on loopback: in a thread, or as the real command."""

import asyncio
import contextlib
import http.client
import json
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
from onnx import helper

from support import onnx_model

ROOT = Path(__file__).parents[1]
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def save(path, model):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def save_adder(path, number=1):
    """y = x + number, for x of shape (any, 3)."""
    node = helper.make_node("Add", ["x", "c"], ["y"])
    constants = {"c": np.full(3, number, np.float32)}
    return save(path, onnx_model(node, {"x": X}, constants=constants, varying=(0,)))


def request_for(x=X, **fields):
    tensor = {"name": "x", "shape": list(x.shape), "datatype": "FP32", "data": x.ravel().tolist()}
    return {"inputs": [tensor], **fields}


def first_output(content):
    tensor = content["outputs"][0]
    return np.reshape(tensor["data"], tensor["shape"])


def until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


class Client:
    def __init__(self, port):
        self.port = port
        self.address = f"127.0.0.1:{port}"

    def send(self, path, body=None, headers=None, method=None):
        """The connection, with the request sent."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers or {})
        return connection

    def call(self, *request, **options):
        return answer(self.send(*request, **options))

    def infer(self, model, body, headers=None):
        return self.call(f"/v2/models/{model}/infer", body, headers)

    def control(self, model, verb):
        return self.call(f"/v2/repository/models/{model}/{verb}", b"")

    def metric(self, name, **labels):
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.call("/metrics")[1].decode())
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


def answer(connection):
    """The status, and the body: parsed if it is JSON."""
    with contextlib.closing(connection):
        response = connection.getresponse()
        body = response.read()
    is_json = response.getheader("content-type") == "application/json"
    return response.status, json.loads(body) if is_json and body else body


@contextlib.contextmanager
def running(app):
    import uvicorn

    web = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="on", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = Client(listener.getsockname()[1])
        thread = threading.Thread(target=lambda: asyncio.run(web.serve([listener])), daemon=True)
        thread.start()
        until(lambda: web.started or not thread.is_alive())
        assert web.started
        try:
            yield client
        finally:
            web.should_exit = True
            thread.join(120)
            assert not thread.is_alive()


def command(*arguments):
    return [sys.executable, "-m", "clsched", "serve", *map(str, arguments)]


@contextlib.contextmanager
def process(*arguments, env=None):
    """A client, the process, and a function that reads its log up to an event."""
    with subprocess.Popen(
        command(*arguments, "--port", 0), stderr=subprocess.PIPE, text=True, cwd=ROOT, env=env
    ) as child:

        def event(name):
            for line in child.stderr:
                if line.startswith("{") and (entry := json.loads(line))["event"] == name:
                    return entry
            raise AssertionError(f"the server ended without logging {name!r}")

        try:
            url = event("listening")["url"]
            assert url.startswith("http://127.0.0.1:")
            yield Client(int(url.rpartition(":")[2])), child, event
        finally:
            child.kill()


def save_counter(path):
    """Adds 1 to x, `trips` times. With enough of them it runs until it is cancelled."""
    value = helper.make_tensor_value_info
    body = helper.make_graph(
        [helper.make_node("Add", ["a", "one"], ["b"]), helper.make_node("Identity", ["c"], ["d"])],
        "body",
        [value("i", 7, []), value("c", 9, []), value("a", 1, [2, 3])],
        [value("d", 9, []), value("b", 1, [2, 3])],
    )
    node = helper.make_node("Loop", ["trips", "", "x"], ["y"], body=body)
    inputs = {"x": X, "trips": np.array(1)}
    return save(path, onnx_model(node, inputs, constants={"one": np.float32(1)}))


def counting(trips=10**12, **fields):
    request = request_for(**fields)
    request["inputs"].append({"name": "trips", "shape": [], "datatype": "INT64", "data": [trips]})
    return request


def begin(client, model, size=0, request=None):
    """A request whose body the server is waiting for, and a function that ends it."""
    body = json.dumps(request or request_for()).encode().ljust(size)
    headers = {"Content-Length": len(body), "Expect": "100-continue"}
    connection = client.send(f"/v2/models/{model}/infer", None, headers, "POST")
    assert connection.sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.send(body[:-1])

    def finish():
        connection.send(body[-1:])
        return answer(connection)

    return connection, finish
