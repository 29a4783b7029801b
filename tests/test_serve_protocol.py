"""The protocol, as tritonclient and other clients speak it."""

import gzip
import json
import zlib
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from served import X, first_output, request_for, running, save, save_adder
from support import assert_close, normal, onnx_model, onnxruntime_outputs

serve = pytest.importorskip("clsched.serve", exc_type=ModuleNotFoundError)
triton = pytest.importorskip("tritonclient.http")

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
EXTREMES = {
    "bool": np.array([True, False, True]),
    **{name: np.array([np.iinfo(name).min, np.iinfo(name).max, 1], name) for name in INTEGERS},
    **{
        name: np.array([np.finfo(name).max, 0.1, -0.0, np.nan, -np.inf], name)
        for name in ("float16", "float32", "float64")
    },
    "bfloat16": np.array([1.5, -3e38], ml_dtypes.bfloat16),
}
ODD_NAME = 'a "b" é%'


def network():
    rng = np.random.default_rng(0)
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["rows"]),
        helper.make_node("MatMul", ["x", "w"], ["product"]),
        helper.make_node("Add", ["rows", "product"], ["sum"]),
    ]
    constants = {"table": normal(rng, 10, 16), "w": normal(rng, 3, 16)}
    inputs = {"x": X, "ids": np.array([1, 2])}
    return onnx_model(nodes, inputs, ["sum", "rows"], constants, varying=(0,))


def echo(arrays):
    nodes = [helper.make_node("Identity", [name], [f"{name}_"]) for name in arrays]
    return onnx_model(nodes, arrays, [f"{name}_" for name in arrays], varying=(0,))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    files = [
        save_adder(folder / "add.onnx"),
        save_adder(folder / f"{ODD_NAME}.onnx", 2),
        save(folder / "network.onnx", network()),
        save(folder / "echo.onnx", echo(EXTREMES)),
        save(folder / "scalar.onnx", echo({"x": np.array(1, np.float32)})),
        *(save(folder / f"{n}.onnx", echo({"x": EXTREMES[n]})) for n in EXTREMES),
    ]
    with running(serve.Server(files)) as client:
        yield client


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address, concurrency=8, network_timeout=120) as client:
        yield client


def tensors(arrays, binary=True):
    return [
        triton.InferInput(name, a.shape, triton.np_to_triton_dtype(a.dtype)).set_data_from_numpy(
            a, binary or a.dtype == ml_dtypes.bfloat16
        )
        for name, a in arrays.items()
    ]


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("add") and client.is_model_ready("add", "1")
    assert not client.is_model_ready("add", "2") and not client.is_model_ready("absent")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.get_model_metadata("add") == {
        "name": "add",
        "versions": ["1"],
        "platform": "onnx_onnxv1",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}],
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1, 3]}],
    }
    config = client.get_model_config("network", "1")
    assert config["input"][1] == {"name": "ids", "data_type": "TYPE_INT64", "dims": [-1]}


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("rows", [0, 2, 100_000])
def test_inference_agrees_with_onnx_runtime(client, rng, rows, binary, compression):
    rows = rows if binary else min(rows, 3000)
    inputs = {"ids": rng.integers(10, size=rows), "x": normal(rng, rows, 3)}
    wanted = [triton.InferRequestedOutput("rows", not binary)] * (rows <= 3000)
    result = client.infer(
        "network",
        tensors(inputs, binary),
        outputs=[*wanted, triton.InferRequestedOutput("sum", binary)],
        request_id="naïve-7",
        priority=1,
        timeout=10**9,
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    expected, response = onnxruntime_outputs(network(), inputs), result.get_response()
    assert [output["name"] for output in response["outputs"]] == ["rows"] * len(wanted) + ["sum"]
    assert ("data" in result.get_output("sum")) != binary
    assert (response["id"], response["model_version"]) == ("naïve-7", "1")
    for output in response["outputs"]:
        assert_close(result.as_numpy(output["name"]), expected[output["name"]])


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [True, False])
def test_every_datatype_comes_back_exactly(client, binary_in, binary_out):
    wanted = [triton.InferRequestedOutput(f"{name}_", binary_out) for name in EXTREMES]
    result = client.infer("echo", tensors(EXTREMES, binary_in), outputs=wanted)
    for name, array in EXTREMES.items():
        got = result.as_numpy(f"{name}_")
        assert (got.dtype, repr(got.tolist())) == (array.dtype, repr(array.tolist()))


def test_binary_data_at_every_alignment(client, rng):
    x = normal(rng, 100_000, 3)
    for padding in range(4):
        result = client.infer("add", tensors({"x": x}), request_id="-" * (padding + 1))
        assert_close(result.as_numpy("y"), x + 1)


def test_concurrent_requests_get_their_own_answers(server):
    def call(number):
        with triton.InferenceServerClient(server.address, network_timeout=120) as client:
            return client.infer("add", tensors({"x": X + number})).as_numpy("y")

    with ThreadPoolExecutor(16) as pool:
        for number, y in enumerate(pool.map(call, range(200))):
            assert_close(y, X + number + 1)


def test_one_bad_request_fails_alone(client):
    def start(index):
        return client.async_infer("network", tensors({"x": X, "ids": np.array([0, index])}))

    good, bad = start(3), start(10)
    with pytest.raises(triton.InferenceServerException, match=r"\[400\].*10"):
        bad.get_result()
    assert good.get_result().as_numpy("sum").shape == (2, 16)


def test_what_is_not_supported_is_refused(client):
    inputs = tensors({"x": X})
    for options, cause in [
        ({"outputs": [triton.InferRequestedOutput("y", class_count=2)]}, "classification"),
        ({"sequence_id": 4}, "sequences"),
    ]:
        with pytest.raises(triton.InferenceServerException, match=rf"\[400\].*{cause}"):
            client.infer("add", inputs, **options)
    with pytest.raises(triton.InferenceServerException, match=r"\[400\].*no parameters"):
        client.load_model("add", config="{}")
    with pytest.raises(triton.InferenceServerException, match=r"\[404\].*no endpoint"):
        client.get_inference_statistics("add")


def test_a_model_with_an_odd_name(client, server):
    assert_close(client.infer(ODD_NAME, tensors({"x": X})).as_numpy("y"), X + 2)
    assert server.metric("clsched_requests_total", model=ODD_NAME, status="200") == 1
    assert server.metric("clsched_request_seconds_count", model=ODD_NAME) == 1
    assert server.metric("clsched_request_seconds_bucket", model=ODD_NAME, le="+Inf") == 1
    assert server.metric("clsched_request_seconds_bucket", model=ODD_NAME, le="0.0001") == 0
    assert server.metric("clsched_batches_total", model=ODD_NAME, size="1") == 1


def test_made_up_names_make_no_metrics(server):
    assert server.infer("made-up", request_for())[0] == 404
    assert b"made-up" not in server.call("/metrics")[1]
    assert server.metric("clsched_requests_total", model="", status="404") >= 1


def changed(**fields):
    return {"inputs": [request_for()["inputs"][0] | fields]}


TEXT = json.dumps(request_for())
SAME_REQUESTS = {
    "nested": (changed(data=X.tolist()), {}),
    "integers": (changed(data=list(range(6))), {}),
    "whole floats": (changed(shape=[2.0, 3.0]) | {"parameters": {"timeout": 1e9}}, {}),
    "nulls": (changed(parameters=None) | {"id": None, "outputs": None, "parameters": None}, {}),
    "unknown fields": (request_for(model_name="add", parameters={"content_type": "np"}), {}),
    "BOM": (TEXT.encode("utf-8-sig"), {}),
    "UTF-16": (TEXT.encode("utf-16"), {}),
    "indented": (json.dumps(request_for(), indent=2).replace("\n", "\r\n").encode(), {}),
    "curl -d": (TEXT.encode(), {"Content-Type": "application/x-www-form-urlencoded"}),
    "chunked": ([letter.encode() for letter in TEXT], {}),
    "deflate": (zlib.compress(TEXT.encode()), {"Content-Encoding": "Deflate"}),
    "chunked gzip": (
        [bytes([byte]) for byte in gzip.compress(TEXT.encode())],
        {"Content-Encoding": "gzip"},
    ),
    "only JSON": (TEXT.encode(), {"Inference-Header-Content-Length": len(TEXT)}),
}


@pytest.mark.parametrize("form", SAME_REQUESTS)
def test_forms_of_one_request(server, form):
    status, content = server.infer("add", *SAME_REQUESTS[form])
    assert status == 200, content
    np.testing.assert_array_equal(first_output(content), X + 1)


def test_raw_binary_request(server):
    status, body = server.infer("add", X.tobytes(), {"Inference-Header-Content-Length": 0})
    assert status == 200 and body.endswith((X + 1).tobytes())
    assert json.loads(body[: -X.nbytes])["outputs"][0]["shape"] == [2, 3]


@pytest.mark.parametrize("data", [2.5, [2.5]])
def test_scalar(server, data):
    tensor = server.infer("scalar", changed(shape=[], data=data))[1]["outputs"][0]
    assert (tensor["shape"], tensor["data"]) == ([], [2.5])


def binary(size, data, **fields):
    text = json.dumps(changed(data=None, parameters={"binary_data_size": size}, **fields)).encode()
    return text + data, {"Inference-Header-Content-Length": len(text)}


BAD_REQUESTS = {
    "not valid JSON": (b"", {}),
    "line 1 column": (TEXT[:-2].encode(), {}),
    "nested too deeply": (b"[" * 100_000, {}),
    "Expected `object`": (b"[]", {}),
    "missing required field `inputs`": ({"instances": [[1, 2, 3]]}, {}),
    "missing input 'x'": ({"inputs": []}, {}),
    "unknown input 'z'": (changed(name="z"), {}),
    "input 'x' is listed twice": ({"inputs": request_for()["inputs"] * 2}, {}),
    "unknown output 'z'": (request_for(outputs=[{"name": "z"}]), {}),
    "output 'y' is listed twice": (request_for(outputs=[{"name": "y"}] * 2), {}),
    "must be FP32, not 'FP64'": (changed(datatype="FP64"), {}),
    "must be FP32, not 'float32'": (changed(datatype="float32"), {}),
    "has the shape (3, 2)": (changed(shape=[3, 2]), {}),
    "shape[0]": (changed(shape=[-1, 3]), {}),
    "too large a shape": (changed(shape=[0, 2**62, 2**62], data=[]), {}),
    "has 6 values": (changed(shape=[10**9, 3]), {}),
    "not nested like": (changed(data=X.T.tolist()), {}),
    "its shape [2, 3]": (changed(data=[[0, 1, 2, 3], [4, 5]]), {}),
    "its value '1.5'": (changed(data=["1.5"] * 6), {}),
    "its value null": (changed(data=[None] * 6), {}),
    "either data or": (changed(data=None), {}),
    "parameters.priority": (request_for(parameters={"priority": -1}), {}),
    "parameters.timeout": (request_for(parameters={"timeout": 0.5}), {}),
    "surrogate": (request_for(id="\ud800"), {}),
    "has 20 bytes": binary(20, X.tobytes()[:20]),
    "but 23 follow": binary(24, X.tobytes()[:23]),
    "but 25 follow": binary(24, X.tobytes() + b"\n"),
    "need the header": (binary(24, X.tobytes())[0], {}),
    "more than the body's length": (TEXT.encode(), {"Inference-Header-Content-Length": 999}),
    "a number of bytes": (TEXT.encode(), {"Inference-Header-Content-Length": -1}),
    "not gzip": (TEXT.encode(), {"Content-Encoding": "gzip"}),
    "cut short": (gzip.compress(TEXT.encode())[:-4], {"Content-Encoding": "gzip"}),
    "goes on after": (gzip.compress(TEXT.encode()) * 2, {"Content-Encoding": "gzip"}),
}


@pytest.mark.parametrize("cause", BAD_REQUESTS)
def test_bad_request_gets_its_cause(server, cause):
    status, content = server.infer("add", *BAD_REQUESTS[cause])
    assert status == 400 and cause in content["error"], content


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("int8", 128),
        ("uint8", -1),
        ("int64", 2**63),
        ("int64", 1.5),
        ("int64", 2.0**53),
        ("int32", float("nan")),
        ("int32", True),
        ("bool", 2),
        ("bool", "false"),
        ("float16", 70_000),
        ("float32", 1e39),
        ("float64", 10**400),
    ],
    ids=lambda value: str(value)[:8],
)
def test_no_value_is_changed_to_fit(server, dtype, value):
    datatype = triton.np_to_triton_dtype(np.dtype(dtype))
    status, content = server.infer(dtype, changed(datatype=datatype, shape=[2], data=[1, value]))
    assert status == 400 and "cannot hold its value" in content["error"]


def test_whole_floats_are_integers_and_bits_are_bools(server):
    for model, datatype, data in [("int64", "INT64", [3.0, 2**60 + 1]), ("bool", "BOOL", [0, 1])]:
        content = server.infer(model, changed(datatype=datatype, shape=[2], data=data))[1]
        assert content["outputs"][0]["data"] == data
    status, content = server.infer("bool", *binary(2, b"\1\2", datatype="BOOL", shape=[2]))
    assert status == 400 and "0 or 1" in content["error"]


def test_other_errors_are_json_too(server):
    assert server.call("/v2/models/add/infer") == (405, {"error": "Method Not Allowed"})
    assert "no endpoint" in server.call("/v1/models/add:predict", b"")[1]["error"]
    assert server.infer("add", b"", {"Content-Encoding": "br"})[0] == 415
