"""Who may call, the limits, and requests that do not run to their end."""

import gzip
import json
import select
import tracemalloc

import numpy as np
import pytest

import clsched
from served import (
    X,
    answer,
    begin,
    counting,
    first_output,
    request_for,
    running,
    save_adder,
    save_counter,
    until,
)

serve = pytest.importorskip("clsched.serve", exc_type=ModuleNotFoundError)

TEXT = json.dumps(request_for()).encode()
GZIP = {"Content-Encoding": "gzip"}


@pytest.fixture
def add(tmp_path):
    return save_adder(tmp_path / "add.onnx")


@pytest.fixture
def count(tmp_path):
    return save_counter(tmp_path / "count.onnx")


def test_token_guards_all_but_health(add):
    with running(serve.Server(add, token="s3cret")) as client:
        for wrong in ({}, *({"Authorization": v} for v in ("Bearer s3cre", "s3cret", "Bearer é"))):
            assert client.infer("add", TEXT, wrong)[0] == 401
        for path in ("/v2", "/metrics", "/v2/models/add", "/v2/models/absent/ready"):
            assert client.call(path)[0] == 401
        assert client.control("add", "unload")[0] == 401
        assert client.call("/v2/repository/index", b"")[0] == 401
        assert client.call("/v2/health/live")[0] == client.call("/v2/health/ready")[0] == 200
        behind_a_proxy = {"Authorization": "bearer s3cret", "Host": "models.example"}
        assert client.infer("add", TEXT, behind_a_proxy)[0] == 200


@pytest.mark.parametrize("token", ["", " ", "a\n"])
def test_blank_token_does_not_open_the_server(add, token):
    with pytest.raises(ValueError, match="token"):
        serve.Server(add, token=token)


def test_web_pages_cannot_call_loopback(add):
    with running(serve.Server(add)) as client:
        for origin in ("https://site.example", "null", "http://localhost:3000"):
            page = {"Origin": origin, "Content-Type": "text/plain"}
            assert client.infer("add", TEXT, page)[0] == 403
            assert client.call("/v2/repository/models/add/unload", b"", page)[0] == 403
        assert client.call("/v2/repository/models/add/unload")[0] == 405  # As by <img src>.
        for rebound in ("site.example:8000", "localhost.site.example", "127.0.0.1.site.example"):
            status, content = client.call("/v2/models/add", None, {"Host": rebound})
            assert status == 403 and "--allow-host" in content["error"]
        for host in ("localhost:8000", "LOCALHOST.", "[::1]:8000", "0.0.0.0:8000"):
            assert client.infer("add", TEXT, {"Host": host})[0] == 200


def test_named_pages_and_hosts_can_call(add):
    server = serve.Server(add, allow_origins=["https://App.example/"], allow_hosts=["box:8000"])
    page = {"Origin": "https://app.example", "Host": "box"}
    with running(server) as client:
        asking = {**page, "Access-Control-Request-Method": "POST"}
        for request in [(None, asking, "OPTIONS"), (TEXT, page)]:
            connection = client.send("/v2/models/add/infer", *request)
            response = connection.getresponse()
            assert response.status == 200
            assert response.getheader("Access-Control-Allow-Origin") == page["Origin"]
            connection.close()
        assert client.infer("add", TEXT, {"Origin": "https://other.example"})[0] == 403


def test_body_limit_is_exact_however_the_body_comes(add):
    with running(serve.Server(add, max_body=1000)) as client:
        for size, status in [(1000, 200), (1001, 413)]:
            body = TEXT.ljust(size)
            assert client.infer("add", body)[0] == status
            assert client.infer("add", [body[:600], body[600:]])[0] == status
            assert client.infer("add", gzip.compress(body), GZIP)[0] == status
        unsent = client.send("/v2/models/add/infer", None, {"Content-Length": 10**12}, "POST")
        status, content = answer(unsent)
        assert status == 413 and "1000 bytes" in content["error"]
        assert client.call("/v2/repository/index", b" " * 70_000)[0] == 413


def test_large_bodies_are_never_held(add):
    piece = bytes(1 << 16)
    packed = gzip.compress(piece * 2000)
    with running(serve.Server(add, max_body=1 << 20)) as client:
        tracemalloc.start()
        try:
            assert client.infer("add", packed, GZIP)[0] == 413
            assert client.infer("add", [piece] * 2000)[0] == 413
            assert tracemalloc.get_traced_memory()[1] < 10 << 20
        finally:
            tracemalloc.stop()


def test_json_has_a_lower_limit(add):
    with running(serve.Server(add)) as client:
        status, content = client.infer("add", TEXT.ljust((32 << 20) + 1))
        assert status == 413 and "binary" in content["error"]
        status, content = client.infer("add", b"[" + b"[]," * 1_000_000)
        assert status == 413 and "flat" in content["error"]


def test_all_bodies_together_are_bounded(add):
    with running(serve.Server(add, max_body=1000)) as client:
        begun = [begin(client, "add", 1000) for _ in range(16)]
        until(lambda: client.infer("add", TEXT)[0] == 503)
        assert [finish()[0] for _, finish in begun] == [200] * 16
        assert client.infer("add", TEXT)[0] == 200


def test_stalled_body_is_given_up(add, monkeypatch):
    with running(serve.Server(add)) as client:
        connection, _ = begin(client, "add")
        monkeypatch.setattr("clsched.serve.calls.PAUSE_SECONDS", 0)
        assert answer(connection)[0] == 408


def test_timeout_is_in_microseconds(count):
    with running(serve.Server(count)) as client:
        status, content = client.infer("count", counting(parameters={"timeout": 50_000}))
        assert status == 504 and "0.05 s" in content["error"]
        content = client.infer("count", counting(3, parameters={"timeout": 2**63 - 1}))[1]
        np.testing.assert_array_equal(first_output(content), X + 3)


def test_overload_is_refused_and_leaving_cancels(count):
    """Nothing but its cancellation ends one of these requests."""
    with running(serve.Server(count, max_waiting=2)) as client:
        crowd = [client.send("/v2/models/count/infer", counting()) for _ in range(20)]
        answered = select.select([each.sock for each in crowd], [], [], 120)[0]
        response = next(each for each in crowd if each.sock in answered).getresponse()
        assert (response.status, response.getheader("Retry-After")) == (429, "1")
        response.close()
        for connection in crowd:
            connection.close()
        until(lambda: client.metric("clsched_requests_total") == 20)
        assert client.metric("clsched_requests_total", status="499") >= 2
        until(lambda: client.metric("clsched_waiting") + client.metric("clsched_running") == 0)
        assert client.infer("count", counting(1))[0] == 200


def test_lower_levels_are_more_urgent(add, monkeypatch):
    priorities, run = [], clsched.Engine.run

    def recording(engine, inputs, priority):
        priorities.append(priority)
        return run(engine, inputs, priority=priority)

    monkeypatch.setattr(clsched.Engine, "run", recording)
    with running(serve.Server(add)) as client:
        for level in (1, 0, 2, 3, 2**63 - 1):
            assert client.infer("add", request_for(parameters={"priority": level}))[0] == 200
    assert priorities[:4] == [1, 0, 0, -1] and priorities[4] < -1


def test_faults_keep_their_details_from_clients(add, monkeypatch):
    with running(serve.Server(add)) as client:
        with monkeypatch.context() as patch:
            patch.setattr(clsched.Engine, "run", lambda *_, **__: {}["private"])
            status, content = client.infer("add", TEXT)
        assert status == 500 and "private" not in content["error"]
        assert client.infer("add", TEXT)[0] == 200


def test_not_ready_without_a_device(add, monkeypatch):
    with running(serve.Server(add)) as client, monkeypatch.context() as patch:
        patch.setattr(clsched.open_device(), "failure", "the device was lost")
        assert client.call("/v2/health/ready")[0] == client.call("/v2/models/add/ready")[0] == 400
        status, content = client.infer("add", TEXT)
        assert status == 503 and "lost" in content["error"]
        assert client.call("/v2/repository/index", {"ready": True}) == (200, [])
