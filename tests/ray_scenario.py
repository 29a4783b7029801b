"""What test_ray.py runs in its namespaces: load on two replicas, one of which is killed."""

import itertools
import os
import signal
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pages
import pytest
import ray
import tritonclient.http as triton
from ray import serve
from ray.exceptions import RayActorError

import clsched
from served import ROOT, Client, begin, first_output, request_for, until
from support import assert_close, onnxruntime_outputs

IMAGE = np.load("image.npy")
IMAGES = [IMAGE + number for number in range(50)]
SCORES = [onnxruntime_outputs("model.onnx", {"image": image})["scores"] for image in IMAGES]


def replicas():
    """Only this namespace's processes are in /proc."""
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if (process / "cmdline").read_bytes().startswith(b"ray::ServeReplica"):
                found.add(int(process.name))
        except OSError:
            continue
    return found


def two_are_running():
    states = serve.status().applications["default"].deployments["clsched"].replica_states
    return states == {"RUNNING": 2}


def over_http(image):
    tensor = triton.InferInput("image", image.shape, "FP32").set_data_from_numpy(image)
    with triton.InferenceServerClient("127.0.0.1:8000", network_timeout=120) as client:
        return client.infer("model", [tensor]).as_numpy("scores")


def main():
    assert [name for _, name in socket.if_nameindex()] == ["lo"] and os.getpid() == 1
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    ray.init("local", num_cpus=4, include_dashboard=False, object_store_memory=100 << 20)
    page, names = ROOT / "docs/serving.md", {}
    (block,) = [block for block in pages.blocks(page) if block.run_by == "tests/test_ray.py"]
    exec(pages.compiled(page, block), names)
    assert_close(names["outputs"]["scores"], SCORES[0])

    def by_handle(image):
        return names["handle"].remote({"image": image}).result(timeout_s=120)["scores"]

    with pytest.raises(clsched.InputError, match="has the shape"):
        by_handle(IMAGE[0])
    with pytest.raises(triton.InferenceServerException, match=r"\[400\].*has the shape"):
        over_http(IMAGE[0])
    http = Client(8000)
    assert http.control("model", "unload")[0] == 403
    assert http.call("/v2/models/model", None, {"Origin": "https://site.example"})[0] == 403

    # Each replica has an engine of its own, which has run some of these and not all.
    for image in IMAGES:
        over_http(image)
    assert 0 < http.metric("clsched_batches_total") < len(IMAGES)

    stop, endings = threading.Event(), []

    def keep_asking(ask, first):
        for number in itertools.count(first):
            if stop.is_set():
                return
            try:
                assert_close(ask(IMAGES[number % 50]), SCORES[number % 50])
                endings.append("right")
            except RayActorError as error:
                endings.append(type(error).__name__)
            except triton.InferenceServerException as error:
                assert error.status() in ("500", "503"), error
                endings.append(f"HTTP {error.status()}")

    def await_answers(count):
        goal = endings.count("right") + count
        until(lambda: endings.count("right") >= goal or any(asker.done() for asker in askers))

    # These are certain to be under way on both replicas when one is killed.
    request = request_for(IMAGE)
    request["inputs"][0]["name"] = "image"
    held = [begin(http, "model", request=request) for _ in range(24)]
    with ThreadPoolExecutor(8) as pool:
        askers = [
            pool.submit(keep_asking, a, 6 * n) for n, a in enumerate([by_handle, over_http] * 4)
        ]
        try:
            await_answers(100)
            victim, survivor = replicas()
            os.kill(victim, signal.SIGKILL)
            await_answers(100)
        finally:
            stop.set()
    for asker in askers:
        asker.result()
    answers = [finish() for _, finish in held]
    print(Counter(endings), Counter(status for status, _ in answers))
    assert {status for status, _ in answers} == {200, 500}
    for content in (content for status, content in answers if status == 200):
        assert_close(np.float32(first_output(content)), SCORES[0])
    until(lambda: len(replicas() - {victim, survivor}) == 1 and two_are_running())
    for image, scores in zip(IMAGES, SCORES, strict=True):
        assert_close(by_handle(image), scores)
    serve.shutdown()


if __name__ == "__main__":
    main()
