"""Loading ONNX files: however they are stored, and with the cause named when they are no good."""

import gc
import gzip
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node

from clsched import ModelError, spill
from clsched.onnx import load
from support import assert_close, normal, onnx_model, reference, run

X = {"x": np.arange(6, dtype=np.float32).reshape(2, 3)}
WEIGHTS = np.linspace(-1, 1, 3 * 500, dtype=np.float32).reshape(3, 500)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def product():
    return onnx_model(make_node("MatMul", ["x", "w"], ["y"]), X, constants={"w": WEIGHTS})


def with_external(location, **entries):
    model = product()
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return model


def written(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents if isinstance(contents, bytes) else contents.SerializeToString())
    return path


def linked(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return path


def assert_is_product(source):
    assert_close(reference(load(source), X)["y"], X["x"] @ WEIGHTS)


def test_paths_and_bytes(tmp_path):
    contents = product().SerializeToString()
    path = written(tmp_path / "modèle 1.onnx", contents)
    for source in (path, str(path), contents, bytearray(contents), memoryview(contents)):
        assert_close(run(source, X)["y"], X["x"] @ WEIGHTS)


def test_later_changes_to_the_source_do_not_reach_the_graph(tmp_path):
    data = written(tmp_path / "w", WEIGHTS.tobytes())
    contents = bytearray(product().SerializeToString())
    graphs = [load(written(tmp_path / "m.onnx", with_external("w"))), load(contents)]
    data.write_bytes(b"")
    contents[:] = bytes(len(contents))
    for graph in graphs:
        assert_close(reference(graph, X)["y"], X["x"] @ WEIGHTS)


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """The folder in which even small models are kept on disk, a few tensors to a file."""
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    monkeypatch.setattr(spill, "_KEPT_BYTES", 0)
    monkeypatch.setattr(spill, "_FILE_BYTES", 20_000)
    monkeypatch.setattr(spill, "_PIECE_BYTES", 1000)
    return folder


def mappings_in(folder):
    gc.collect()
    return Path("/proc/self/maps").read_text().count(str(folder))


@pytest.mark.parametrize(("external", "files"), [(False, 1), (True, 3)])
def test_weights_on_disk_are_private_and_go_with_the_graph(
    tmp_path, temporary, rng, external, files
):
    weights = {f"w{n}": normal(rng, 3, 501) for n in range(7)}
    nodes = [make_node("Sum", [*weights], ["w"]), make_node("MatMul", ["x", "w"], ["y"])]
    path = tmp_path / "m.onnx"
    model = onnx_model(nodes, X, constants=weights)
    onnx.save(model, path, save_as_external_data=external, location="m.data")
    graph = load(path, on_disk=True)
    for original in tmp_path.glob("m.*"):
        original.write_bytes(b"")
    assert_close(reference(graph, X)["y"], X["x"] @ sum(weights.values()))
    spill.release_pages()
    assert_close(reference(graph, X)["y"], X["x"] @ sum(weights.values()))
    assert (mappings_in(temporary), [*temporary.iterdir()]) == (files, [])
    del graph
    assert mappings_in(temporary) == 0


def test_a_model_loads_without_a_temporary_folder(tmp_path, temporary):
    temporary.rmdir()
    graph = load(written(tmp_path / "m.onnx", product()), on_disk=True)
    assert_close(reference(graph, X)["y"], X["x"] @ WEIGHTS)


def test_a_plain_model_loads_without_the_onnx_package(tmp_path):
    script = "import sys, clsched.onnx as o; o.load(sys.argv[1]); assert 'onnx' not in sys.modules"
    path = written(tmp_path / "m.onnx", product())
    subprocess.run([sys.executable, "-c", script, path], check=True)


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data_as_onnx_saves_it(tmp_path, rng, one_file, monkeypatch):
    addend = normal(rng, 500)
    nodes = [
        make_node("MatMul", ["x", "w"], ["p"]),
        make_node("Constant", [], ["c"], value=numpy_helper.from_array(addend, "c")),
        make_node("Add", ["p", "c"], ["y"]),
    ]
    onnx.save(
        onnx_model(nodes, X, constants={"w": WEIGHTS}),
        tmp_path / "m.onnx",
        save_as_external_data=True,
        all_tensors_to_one_file=one_file,
        convert_attribute=True,
    )
    assert (tmp_path / "m.onnx").stat().st_size < 1000
    monkeypatch.chdir(tmp_path)
    assert_close(run("m.onnx", X)["y"], X["x"] @ WEIGHTS + addend)


def test_external_data_in_a_subfolder_at_an_odd_offset(tmp_path):
    written(tmp_path / "data" / "w", b"abc" + WEIGHTS.tobytes() + b"more")
    path = written(tmp_path / "m.onnx", with_external("./data/w", offset=3))
    assert_close(run(path, X)["y"], X["x"] @ WEIGHTS)


def test_links_to_the_model_and_to_its_folder(tmp_path):
    written(tmp_path / "v3" / "w", WEIGHTS.tobytes())
    path = written(tmp_path / "v3" / "m.onnx", with_external("w"))
    assert_is_product(linked(tmp_path / "live" / "current.onnx", path))
    assert_is_product(linked(tmp_path / "latest", path.parent) / "m.onnx")


@pytest.mark.parametrize("shared", [(), ("m.onnx_data",), ("m.onnx",), ("m.onnx", "m.onnx_data")])
def test_hugging_faces_cache(tmp_path, shared):
    """Files are links to the repository's blobs, which may be links into a store for all."""
    repository = tmp_path / "hub" / "models--someone--model"
    snapshot = repository / "snapshots" / "0123abc" / "onnx"
    files = {"m.onnx": with_external("m.onnx_data"), "m.onnx_data": WEIGHTS.tobytes()}
    for number, (name, contents) in enumerate(files.items()):
        blob = repository / "blobs" / f"etag{number}"
        if name in shared:
            linked(blob, written(tmp_path / "hub" / "blobs" / f"a{number}" / "hash", contents))
        else:
            written(blob, contents)
        linked(snapshot / name, blob)
    assert_is_product(snapshot / "m.onnx")
    blob.unlink()
    linked(blob, written(tmp_path / "hub" / "other", WEIGHTS.tobytes()))
    with pytest.raises(ModelError, match="outside the model's folder"):
        load(snapshot / "m.onnx")


@pytest.mark.parametrize("location", ["../w", "{}/w", "link", "door/w", "door/../w", "../model2/w"])
def test_external_data_stays_within_the_folder(tmp_path, location):
    for outside in ("w", "model2/w"):
        written(tmp_path / outside, WEIGHTS.tobytes())
    linked(tmp_path / "model" / "link", tmp_path / "w")
    linked(tmp_path / "model" / "door", tmp_path / "model2")
    path = written(tmp_path / "model" / "m.onnx", with_external(location.format(tmp_path)))
    with pytest.raises(ModelError, match=r"tensor 'w'.*outside the model's folder"):
        load(path)


@pytest.mark.parametrize(
    "location, entries, cause",
    [
        ("absent", {}, "'absent': there is no such file"),
        ("", {}, "not a file"),
        ("pipe", {}, "not a file"),
        ("loop", {}, "tensor 'w'"),
        ("a\0b", {}, "tensor 'w'"),
        ("pointer", {}, "Git LFS pointer"),
        ("w", {"offset": 4}, "cut short"),
        ("w", {"length": 2**62}, "cut short"),
        ("w", {"length": 8}, "holds 8 bytes"),
        ("w", {"offset": -4}, "negative"),
        ("w", {"offset": "x"}, "damaged"),
    ],
)
def test_bad_external_data(tmp_path, location, entries, cause):
    written(tmp_path / "w", WEIGHTS.tobytes())
    written(tmp_path / "pointer", LFS_POINTER)
    linked(tmp_path / "loop", tmp_path / "loop")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ModelError, match=cause):
        load(written(tmp_path / "m.onnx", with_external(location, **entries)))


def test_a_small_file_cannot_be_read_into_many_tensors(tmp_path):
    written(tmp_path / "w", WEIGHTS.tobytes() + bytes(4))
    model = with_external("w")
    for name, offset in (("tied", 0), ("shifted", 4)):
        assert_is_product(written(tmp_path / "m.onnx", model))
        model.graph.initializer.append(with_external("w", offset=offset).graph.initializer[0])
        model.graph.initializer[-1].name = name
    with pytest.raises(ModelError, match="overlap"):
        load(written(tmp_path / "m.onnx", model))


def test_bytes_never_read_files(tmp_path, monkeypatch):
    monkeypatch.chdir(written(tmp_path / "w", WEIGHTS.tobytes()).parent)
    with pytest.raises(ModelError, match="load the model by its path"):
        load(with_external("w").SerializeToString())


@pytest.mark.parametrize(
    "contents, cause",
    [
        (b"", "empty"),
        (LFS_POINTER, "Git LFS pointer"),
        (LFS_POINTER.replace(b"\n", b"\r\n"), "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "HTML"),
        (b"PK\x03\x04\x00\x00", "PyTorch checkpoint"),
        (b'\x10\0\0\0\0\0\0\0{"a":{"dtype":1}}', "safetensors"),
        (gzip.compress(product().SerializeToString()), "gzip"),
        (product().SerializeToString()[:3000], "cut short"),
        (numpy_helper.from_array(WEIGHTS).SerializeToString(), "damaged or not ONNX"),
        (bytes(1000), "damaged or not ONNX"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_what_is_no_model_is_named(tmp_path, contents, cause):
    with pytest.raises(ModelError, match=cause):
        run(contents, X)
    with pytest.raises(ModelError, match=rf"m\.onnx: .*{cause}"):
        load(written(tmp_path / "m.onnx", contents))


def test_a_path_that_is_no_file(tmp_path):
    for path, cause in ((tmp_path, "not a file"), (tmp_path / "m.onnx", "no such file")):
        with pytest.raises(ModelError, match=cause):
            load(path)


def test_every_shorter_file_is_refused():
    contents = onnx_model(make_node("Relu", ["x"], ["y"]), X).SerializeToString()
    for length in range(len(contents)):
        with pytest.raises(ModelError):
            load(contents[:length])


def holding(tensor, code, sparse=False):
    output = helper.make_tensor_value_info("c", code, None)
    place = "sparse_initializer" if sparse else "initializer"
    graph = helper.make_graph([], "g", [], [output], **{place: [tensor]})
    return load(helper.make_model(graph).SerializeToString()).constants["c"].array()


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("code", sorted(set(TensorProto.DataType.values()) - {0, 8, 14, 15}))
def test_tensors_decode_as_in_the_onnx_package(rng, code, raw):
    dtype = helper.tensor_dtype_to_np_dtype(code)
    if dtype.kind in "iu":
        array = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (3, 5), dtype, True)
    else:
        array = rng.choice([0, 1, -1, 0.5, -2, 3], (3, 5)).astype(dtype)
    tensor = numpy_helper.from_array(array, "c")
    tensor = tensor if raw else helper.make_tensor("c", code, array.shape, array.ravel())
    got, want = holding(tensor, code), numpy_helper.to_array(tensor)
    assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes())


@pytest.mark.parametrize("places", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_tensors(places):
    values = numpy_helper.from_array(np.float32([7, 8]), "c")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(places)), [2, 3])
    assert holding(sparse, TensorProto.FLOAT, sparse=True).tolist() == [[0, 7, 0], [0, 0, 8]]
