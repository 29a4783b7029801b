"""Triton's folders, and loading and unloading while requests go on."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import clsched
from served import X, begin, first_output, request_for, running, save_adder, until

serve = pytest.importorskip("clsched.serve", exc_type=ModuleNotFoundError)
triton = pytest.importorskip("tritonclient.http")

CONFIG = """# As people write them.
name: "m"
platform: "onnxruntime_onnx"
max_batch_size : 8 # [1, 8]
batch_input # none
[ ]
input [ { name: "x" data_type: TYPE_FP32 format: FORMAT_NONE dims: [ 3 ] } ]
output: [ { name: 'y', data_type: TYPE_FP32, dims: 3, label_filename: "labels.txt" } ]
instance_group [ { count: 2 kind: KIND_GPU gpus: [ 0, 1 ] }, { kind: KIND_CPU } ]
dynamic_batching { preferred_batch_size: [ 4, 8 ] max_queue_delay_microseconds: 100 }
optimization { execution_accelerators { gpu_execution_accelerator : [ {
  name : "tensorrt" parameters { key: "precision_mode" value: "FP16" } } ] } }
parameters: { key: "note" value: { string_value: "version_policy { all {} }" } }
model_warmup [ { name: "zeros" inputs { key: "x" value: { dims: [] zero_data: true } } } ]
# version_policy: { specific: { versions: [ 1 ] } }
"""


def lay_out(root, files):
    """A number stands for a model that adds it."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, int):
            save_adder(path, content)
        else:
            path.write_bytes(content.encode())
    return root


def added(answer):
    status, content = answer
    assert status == 200, content
    return (first_output(content) - X).flat[0]


def served(client):
    """What each version adds."""
    routes = [
        f"{r['name']}/versions/{r['version']}" for r in client.call("/v2/repository/index", b"")[1]
    ]
    return {r.replace("/versions", ""): added(client.infer(r, request_for())) for r in routes}


THREE = {"m/1/model.onnx": 1, "m/9/model.onnx": 9, "m/10/model.onnx": 10}
STRAYS = {
    "README.md": "",
    ".DS_Store": "",
    "export.onnx": 5,
    ".git/1/model.onnx": 5,
    "m/labels.txt": "",
    "m/011/model.onnx": 5,
    "m/11.bak/model.onnx": 5,
    "m/12": "",
    "m/10/._model.onnx": "",
    "m/10/older.onnx": 5,
    "tokenize/config.pbtxt": 'backend: "python"',
    "tokenize/1/model.py": "",
    "pipeline/config.pbtxt": 'platform: "ensemble" ensemble_scheduling { step [ {} ] }',
}
LAYOUTS = {
    "latest by number": (THREE | STRAYS | {"m/config.pbtxt": CONFIG}, {"m/10": 10}),
    "no config": (THREE | {"7/0/model.onnx": 7}, {"7/0": 7, "m/10": 10}),
    "from Windows": (
        THREE | {"m/config.pbtxt": "\ufeff" + CONFIG.replace("\n", "\r\n")},
        {"m/10": 10},
    ),
    "all": (
        THREE | {"m/config.pbtxt": CONFIG + "version_policy: { all: {}}"},
        {"m/1": 1, "m/9": 9, "m/10": 10},
    ),
    "latest two": (
        THREE | {"m/config.pbtxt": "version_policy { latest { num_versions: 2 } }"},
        {"m/9": 9, "m/10": 10},
    ),
    "specific": (
        THREE | {"m/config.pbtxt": "version_policy: { specific: { versions: [9,1]}}"},
        {"m/1": 1, "m/9": 9},
    ),
    "named file": (
        {
            "m/1/model.onnx": 1,
            "m/1/b.onnx": 2,
            "m/config.pbtxt": 'default_model_filename: "b.onnx"',
        },
        {"m/1": 2},
    ),
    "only file": ({"m/1/resnet.onnx": 3}, {"m/1": 3}),
    "folder of files": ({"m/1/model.onnx/model.onnx": 4, "m/1/model.onnx/w.bin": ""}, {"m/1": 4}),
    "loose files": ({"a.onnx": 1, "b.v2.onnx": 2, "._a.onnx": ""}, {"a/1": 1, "b.v2/1": 2}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_folders(tmp_path, layout):
    files, expected = LAYOUTS[layout]
    with running(serve.Server(lay_out(tmp_path, files))) as client:
        assert served(client) == expected
        name = list(expected)[-1]
        assert added(client.infer(name.split("/")[0], request_for())) == expected[name]


def test_one_models_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(lay_out(tmp_path, THREE) / "m")
    with running(serve.Server(".")) as client:
        assert served(client) == {"m/10": 10}


def test_reshape_in_the_config(tmp_path):
    config = """max_batch_size: 4
    input { name: "x" dims: [1, 3] reshape { shape: [3] } }
    output { name: "y" dims: [3, 1] reshape: { shape: [3] } }"""
    with running(serve.Server(lay_out(tmp_path, THREE | {"m/config.pbtxt": config}))) as client:
        assert client.call("/v2/models/m")[1]["inputs"][0]["shape"] == [-1, 1, 3]
        content = client.infer("m", request_for(X[:, None]))[1]
        np.testing.assert_array_equal(first_output(content), X[..., None] + 10)
        assert "not [-1, 1, 3]" in client.infer("m", request_for())[1]["error"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"notes.txt": ""}, "holds no ONNX model"),
        ({"m/config.pbtxt": "", "m/model.onnx": 1}, "has no version"),
        (THREE | {"m/11/model.onnx.part": ""}, "11/model.onnx does not exist"),
        (THREE | {"m/11/model.onnx": "<html>"}, "cannot load 'm'"),
        (THREE | {"m/config.pbtxt": "version_policy { specific { versions: 2 } }"}, "2/model.onnx"),
        (THREE | {"m/config.pbtxt": "input [ { name: "}, "config.pbtxt: 1:"),
        (THREE | {"m/config.pbtxt": "sequence_batching { }"}, "sequence_batching"),
        (THREE | {"m/config.pbtxt": "input { dims: 3 reshape { shape: 4 } }"}, "differ in size"),
    ],
)
def test_bad_folders(tmp_path, files, cause):
    with pytest.raises(clsched.ModelError, match=cause):
        asyncio.run(serve.Server(lay_out(tmp_path, files)).__aenter__())


def test_an_output_without_a_type(tmp_path):
    model = onnx.load(path := save_adder(tmp_path / "m.onnx"))
    model.graph.output[0].ClearField("type")
    onnx.save(model, path)
    with pytest.raises(clsched.ModelError, match="needs a declared type"):
        asyncio.run(serve.Server(path).__aenter__())


def test_two_models_of_one_name(tmp_path):
    files = [save_adder(tmp_path / folder / "model.onnx") for folder in "ab"]
    with pytest.raises(clsched.ModelError, match="both be named 'model'"):
        asyncio.run(serve.Server(files).__aenter__())


def test_unloading_waits_for_requests(tmp_path):
    path = save_adder(tmp_path / "m.onnx")
    save_adder(tmp_path / "not-given.onnx")
    with running(serve.Server(path)) as client, ThreadPoolExecutor() as pool:
        _, finish = begin(client, "m")
        unloading = pool.submit(client.control, "m", "unload")
        until(lambda: client.call("/v2/models/m/ready") == (400, {"name": "m", "ready": False}))
        assert client.infer("m", request_for()) == (404, {"error": "the model 'm' is not loaded"})
        assert not unloading.done()
        assert added(finish()) == 1 and unloading.result()[0] == 200
        with triton.InferenceServerClient(client.address, network_timeout=120) as real:
            assert real.get_model_repository_index()[0]["state"] == "UNAVAILABLE"
            real.load_model("m")
            assert real.is_model_ready("m") and added(client.infer("m", request_for())) == 1
            real.unload_model("m")
            assert not real.is_model_ready("m") and real.is_server_ready()
        assert client.control("not-given", "load")[0] == 404


def test_reloading_under_load_drops_nothing(tmp_path):
    stop, seen = threading.Event(), [[] for _ in range(4)]

    def keep_asking(answers):
        while not stop.is_set():
            status, content = client.infer("m", request_for())
            assert added((status, content)) == int(content["model_version"])
            answers.append(int(content["model_version"]))

    save_adder(tmp_path / "m/1/model.onnx")
    with running(serve.Server(tmp_path)) as client, ThreadPoolExecutor(4) as pool:
        askers = [pool.submit(keep_asking, answers) for answers in seen]
        try:
            for version in (2, 3, 4):
                save_adder(tmp_path / f"m/{version}/model.onnx", version)
                assert client.control("m", "load")[0] == 200
                until(lambda v=version: all(v in s for s in seen) or any(a.done() for a in askers))
            lay_out(tmp_path, {"m/5/model.onnx": "damaged"})
            assert client.control("m", "load")[0] == 400
            assert served(client) == {"m/4": 4}
        finally:
            stop.set()
    for asker, answers in zip(askers, seen, strict=True):
        asker.result()
        assert answers == sorted(answers)


def test_read_only(tmp_path):
    with running(serve.Server(save_adder(tmp_path / "m.onnx"), read_only=True)) as client:
        assert client.control("m", "unload")[0] == client.control("m", "load")[0] == 403
        assert served(client) == {"m/1": 1}


def test_mounted_without_its_lifespan(tmp_path):
    from starlette.applications import Starlette

    app = Starlette()
    app.mount("/ml", serve.Server(save_adder(tmp_path / "m.onnx")))
    with running(app) as client:
        status, content = client.call("/ml/v2/models/m/infer", request_for())
        assert status == 503 and "lifespan=server.lifespan" in content["error"]
