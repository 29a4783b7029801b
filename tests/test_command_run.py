"""`clsched run`: files as people save them go in, and none of theirs is harmed."""

import errno
import io
import json
import os
from pathlib import Path

import numpy as np
import pytest
from command import clsched, fails, saved
from onnx import TensorProto
from onnx.helper import make_node

from clsched import Engine
from clsched.cli import arrays
from support import onnx_model

A = np.float32([[1, 2, 3], [4, 5, 6.5]])
B = np.float32([[10, 20, 30]])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """add.onnx gives a + b and -a, and one.onnx gives -a."""
    monkeypatch.chdir(tmp_path)
    add, negate = make_node("Add", ["a", "b"], ["sum"]), make_node("Neg", ["a"], ["file"])
    saved(onnx_model([add, negate], {"a": A, "b": B}, ["sum", "file"]), Path("add.onnx"))
    saved(onnx_model(negate, {"a": A}), Path("one.onnx"))
    np.save("a.npy", A)
    np.save("b.npy", B)
    return tmp_path


def result(*arguments):
    return json.loads(clsched("run", *arguments, "--json"))


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def npz(*unnamed, **named):
    np.savez_compressed(file := io.BytesIO(), *unnamed, **named)
    return file.getvalue()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_outputs_in_each_format():
    printed = clsched("run", "add.onnx", "a=a.npy", "b=b.npy", "-o", "out.npz")
    assert printed == "sum: float32[2, 3]\nfile: float32[2, 3]\n"
    with np.load("out.npz") as out:
        np.testing.assert_array_equal([out["sum"], out["file"]], [A + B, -A], strict=True)
    clsched("run", "one.onnx", "a.npy", "-o", "OUT.NPY")
    np.testing.assert_array_equal(np.load("OUT.NPY"), -A, strict=True)
    clsched("run", "one.onnx", "a.npy", "-o", "out.json")
    assert json.loads(Path("out.json").read_text()) == {"file": (-A).tolist()}
    assert "-6.5" in clsched("run", "one.onnx", "a.npy")


def test_bfloat16_is_saved_as_numbers():
    node = make_node("Cast", ["a"], ["y"], to=TensorProto.BFLOAT16)
    clsched("run", saved(onnx_model(node, {"a": A}), Path("m.onnx")), "a.npy", "-o", "y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), A, strict=True)


@pytest.mark.parametrize(
    ("argument", "data"),
    [
        ("a=in", npy(A.astype(">f8"))),
        ("in", npy(np.asfortranarray(A))),
        ("in", npz(A)),
        ("in", npz(a=A)),
        ("a=in", npz(anything=A)),
        ("a=in", npz(labels=B, a=A)),
        ("in", b"[[1, 2, 3], [4, 5, 6.5]]"),
        ("in", '{"a": [[1, 2, 3],\r\n [4, 5, 65e-1]]}'.encode("utf-8-sig")),
        ("a=in", '{"a": [[1, 2, 3], [4, 5, 6.5]], "id": "first"}'.encode("utf-16")),
        ("a=~/in", npy(A)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_forms_of_one_input(argument, data, folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    Path("in").write_bytes(data)
    assert result("one.onnx", argument) == {"file": (-A).tolist()}


def test_files_mix_and_names_may_hold_equals_signs():
    model = onnx_model(make_node("Sub", ["k", "k=1/x:0"], ["y"]), {"k": A, "k=1/x:0": B})
    np.savez("day=1.npz", k=A)
    assert (
        result(saved(model, Path("m.onnx")), "k=1/x:0=b.npy", "day=1.npz")["y"] == (A - B).tolist()
    )


def test_wide_integers_stay_exact():
    Path("in").write_text(f"[{2**62 + 1}]")
    model = onnx_model(make_node("Neg", ["a"], ["y"]), {"a": np.int64([0])})
    assert result(saved(model, Path("m.onnx")), "in") == {"y": [-(2**62) - 1]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "it is empty"),
        (npy(A)[:-4], "EOF"),
        (npy(A)[:20], "EOF"),
        (npy(A) + npy(A), "more follows its first array"),
        (npy({"a": A}), "pickled Python objects"),
        (npz(a=A)[:-30], "cut short"),
        (npz(b=A), "holds 'b', but the model takes 'a'"),
        (npz(a=A, labels=B), "Pick its arrays with NAME=in"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\x89PNG\r\n\x1a\n", "not .npy, .npz or JSON"),
        (b"1,2,3\n4,5,6\n", "line 1 column 2"),
        (b"[[1, 2, 3], [4, 5]]", "rows differ"),
        (b'{"a": [[1, 2, 3], [4, null, 6]]}', "'a' has null at [1, 1]"),
        (b'[[1, 2, 3], [4, 5, "6,5"]]', '"6,5" at [1, 2]'),
        (b'{"a": [1], "a": [2]}', "'a' more than once"),
        (b"[1e999]", "too large"),
        (b"[9007199254740993, 0.0]", "cannot be exact"),
        (b"[" * 100_000, "nested too deeply"),
        (b"[" * 100 + b"]" * 100, "depth"),
        (b"[1, 2, 3]", "has the shape (3,)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_cause(data, message):
    Path("in").write_bytes(data)
    assert message in fails("run", "one.onnx", "in")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a=a.npy", "Missing are b: float32[1, 3]"),
        ("a.npy b.npy", "as NAME=a.npy"),
        ("a=a.npy B=b.npy", "no input 'B'. It takes 'a', 'b'"),
        ("a=a.npy a=b.npy", "given twice"),
        ("a= a.npy", "with no space"),
        ("a=absent.npy", "absent.npy: No such file"),
        ("a=.", "Is a directory"),
        ("a=a.npy b=b.npy -o out.npy", "2 outputs"),
        ("a=a.npy b=b.npy -o out.csv", "must end in"),
        ("a=a.npy b=b.npy -o absent/out.npz", "no folder"),
    ],
)
def test_a_bad_argument_is_refused_with_the_cause(arguments, message, folder):
    before = contents(folder)
    assert message in fails("run", "add.onnx", *arguments.split())
    assert contents(folder) == before


def test_a_file_is_replaced_only_by_force_and_keeps_its_links_and_mode():
    Path("link.npy").symlink_to("b.npy")
    Path("b.npy").chmod(0o600)
    assert "--force" in fails("run", "one.onnx", "a.npy", "-o", "link.npy")
    np.testing.assert_array_equal(np.load("b.npy"), B)
    clsched("run", "one.onnx", "a.npy", "-o", "link.npy", "--force")
    np.testing.assert_array_equal(np.load("b.npy"), -A)
    assert Path("link.npy").is_symlink() and Path("b.npy").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("source", ["a.npy", "one.onnx"])
def test_not_even_force_replaces_what_was_read(source):
    Path("link.npy").symlink_to(source)
    assert "reads it" in fails("run", "one.onnx", "a=./a.npy", "-o", "link.npy", "--force")


def test_a_full_disk_leaves_the_old_file(folder, monkeypatch):
    def write(file, outputs):
        file.write(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = contents(folder)
    monkeypatch.setitem(arrays.WRITERS, ".npy", write)
    message = fails("run", "one.onnx", "a.npy", "-o", "b.npy", "--force")
    assert "cannot write b.npy: No space" in message
    assert contents(folder) == before


def test_a_file_that_appears_meanwhile_is_kept(monkeypatch):
    async def run(engine, inputs, run=Engine.run):
        Path("out.npz").write_text("theirs")  # noqa: ASYNC240
        return await run(engine, inputs)

    monkeypatch.setattr(Engine, "run", run)
    assert "meanwhile" in fails("run", "one.onnx", "a.npy", "-o", "out.npz")
    assert Path("out.npz").read_text() == "theirs"
