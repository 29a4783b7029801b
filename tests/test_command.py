"""The command's devices, bench, tune and explain, and what all of its parts share."""

import json
import subprocess
import sys
from importlib.metadata import version
from xml.etree import ElementTree

import numpy as np
import pytest
from command import clsched, fails, saved
from onnx.helper import make_node

from clsched import Engine, Span, TensorSpec, open_device
from clsched.cli.generate import generate_inputs
from clsched.cli.options import Refusal
from clsched.cli.text import duration
from clsched.cli.timeline import draw
from support import normal, onnx_model

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def dense(tmp_path, rng):
    nodes = [make_node("MatMul", ["x", "w"], ["h"], "dense"), make_node("Relu", ["h"], ["y"], "on")]
    model = onnx_model(
        nodes, {"x": normal(rng, 2, 64)}, None, {"w": normal(rng, 64, 64)}, varying=[0]
    )
    return saved(model, tmp_path / "dense.onnx")


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "clsched", "run", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "--output" in result.stdout and "typer" in imported
    assert not imported & {"numpy", "pyopencl", "rich", "asyncio", "structlog", "pydantic"}


def test_an_error_is_one_line_and_a_status(tmp_path):
    command = [sys.executable, "-m", "clsched", "bench", tmp_path / "absent.onnx"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == f"Error: cannot load {command[-1]}: there is no such file\n"


def test_verbose_adds_the_traceback_and_version_is_the_packages(tmp_path):
    def output(*arguments):
        result = subprocess.run([sys.executable, "-m", "clsched", *arguments], capture_output=True)
        return (result.stdout + result.stderr).decode()

    assert "Traceback" in output("--verbose", "run", "m.onnx", "-o", tmp_path / "out.csv")
    assert output("--version") == f"clsched {version('clsched')}\n"


def test_a_fault_says_how_to_see_its_traceback(dense, monkeypatch):
    monkeypatch.setattr(Engine, "explain", None)
    assert "--verbose" in fails("explain", dense)


def test_devices(monkeypatch):
    name = open_device().name
    assert any(
        d["name"] == name and not d["problem"] for d in json.loads(clsched("devices", "--json"))
    )
    assert f"The default is {name}" in clsched("devices")
    monkeypatch.setenv("CLSCHED_DEVICE", "an abacus")
    assert "no OpenCL device matches 'an abacus'" in fails("devices")


def test_the_engine_refuses_a_setting(dense):
    assert "queues must be at most" in fails("bench", dense, "--queues", 1000)


def test_bench(dense):
    options = "--seconds", 0.1, "--batch", 3, "--clients", 1, "--clients", 4, "--max-batch", 1
    report = json.loads(clsched("bench", dense, *options, "--json"))
    assert report["shapes"] == {"x": [3, 64]}
    assert [each["clients"] for each in report["rounds"]] == [1, 4]
    for each in report["rounds"]:
        assert 0 < each["p50_seconds"] <= each["p90_seconds"] <= each["p99_seconds"]
        assert each["requests"] >= each["clients"] and each["requests_per_batch"] == 1
        assert each["requests"] / each["requests_per_second"] >= 0.1
    assert "Requests/s" in clsched("bench", dense, *options)


def test_tuning_is_kept_for_the_next_run(dense, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CLSCHED_CACHE", str(tmp_path / "cache"))
    assert "Made " in clsched("tune", dense, "--max-batch", 1)
    assert "100%" in capsys.readouterr().err
    assert "Nothing was left to tune" in clsched("tune", dense, "--max-batch", 1)


def test_explain_shows_fusion_memory_and_batching(dense):
    printed = clsched("explain", dense)
    assert "dense + on" in printed and "16.4 kB of weights" in printed
    assert "up to 32 rows" in printed and "x: float32[d0_2, 64]" in printed


def test_explain_takes_an_output_without_a_type(tmp_path, rng):
    model = onnx_model(make_node("Neg", ["x"], ["y"]), {"x": normal(rng, 4)})
    model.graph.output[0].ClearField("type")
    assert "y: ?[...]" in clsched("explain", saved(model, tmp_path / "m.onnx"))


def test_explain_says_why_requests_are_not_batched(tmp_path, rng):
    node = make_node("Softmax", ["x"], ["y"], "across_rows", axis=0)
    model = saved(onnx_model(node, {"x": normal(rng, 2, 4)}, varying=[0]), tmp_path / "m.onnx")
    batching = clsched("explain", model).splitlines()[-1]
    assert batching.startswith("Batching  none") and "across_rows" in batching


def test_the_timeline_has_a_bar_for_each_step_of_each_plan(tmp_path, rng):
    name = "</title><script>\x1b[31m[bold]"
    nodes = [
        make_node("NonZero", ["x"], ["places"], "find"),
        make_node("Neg", ["places"], ["y"], name),
    ]
    model = saved(onnx_model(nodes, {"x": normal(rng, 8)}), tmp_path / "m.onnx")
    picture = tmp_path / "timeline.svg"
    report = json.loads(clsched("explain", model, "--timeline", picture, "--json"))
    titles = [title.text for title in ElementTree.parse(picture).iter(f"{SVG}title")]
    assert len(report["plans"]) == 2
    assert len(titles) == len(report["spans"]) == sum(len(p["steps"]) for p in report["plans"])
    shown = r"</title><script>\x1b[31m[bold]"
    assert any(title.startswith(shown) for title in titles)
    assert shown in clsched("explain", model)
    assert "--force" in fails("explain", model, "--timeline", picture)


def test_bars_stand_where_their_steps_ran():
    steps = [
        ("host", "host", (), 0, 4),
        ("host", "host", (), 1, 2),
        ("launch", "compute 10", (), 0, 5),
        ("upload", "compute 2", (0,), 4, 5),
        ("launch", "compute 2", (1, 2), 5, 10),
    ]
    spans = [
        Span(n, kind, f"step {n}", "", queue, 0, waits, 7 + start / 1e3, 7 + end / 1e3)
        for n, (kind, queue, waits, start, end) in enumerate(steps)
    ]
    svg = ElementTree.fromstring(draw(spans, "title", "inputs"))
    bars = [bar for bar in svg.iter(f"{SVG}rect") if len(bar)]
    ticks = {text.text: float(text.get("x")) for text in svg.iter(f"{SVG}text")}
    assert [float(bar.get("x")) for bar in bars[2:4]] == [ticks["0"], ticks["4 ms"]]
    assert float(bars[0].get("width")) == pytest.approx(ticks["4 ms"] - ticks["0"], abs=1)
    rows = [float(bar.get("y")) for bar in bars]
    assert rows[0] < rows[1] < rows[3] == rows[4] < rows[2]


@pytest.mark.parametrize(
    ("seconds", "shown"), [(0, "0 µs"), (999.7e-6, "1 ms"), (0.01234, "12.3 ms"), (4000, "4,000 s")]
)
def test_durations(seconds, shown):
    assert duration(seconds) == shown


SPECS = [
    TensorSpec("ids", np.int64, ("rows", "length")),
    TensorSpec("state", np.float16, (2, "batch_size", "length")),
    TensorSpec("image", np.float32, (None, 3, None, None)),
    TensorSpec("rate", np.float32, ()),
]


@pytest.mark.parametrize(
    ("given", "batch", "sizes", "shapes"),
    [
        ({}, None, [], [(1, 128), (2, 1, 128), (1, 3, 224, 224), ()]),
        ({}, 4, ["length=7", "image=2x3x5x6"], [(4, 7), (2, 4, 7), (2, 3, 5, 6), ()]),
        ({"ids": np.zeros((5, 9))}, None, ["image=[1, 3, 5, 6]"], [(2, 1, 9), (1, 3, 5, 6), ()]),
    ],
)
def test_generated_shapes(given, batch, sizes, shapes):
    made = generate_inputs(SPECS, given, batch, sizes)
    assert [array.shape for array in made.values()] == shapes
    assert all(made[spec.name].dtype == spec.dtype for spec in SPECS if spec.name not in given)


@pytest.mark.parametrize(
    ("spec", "batch", "sizes", "message"),
    [
        (SPECS[0], None, ["lenght=4"], "varying extents .'rows', 'length'"),
        (SPECS[0], None, ["length=-4"], "--size takes"),
        (SPECS[0], None, ["length=99999999999"], "more than"),
        (SPECS[0], 4, ["rows=2"], "--batch 4 has no effect"),
        (TensorSpec("x", np.float32, (1, 3)), 4, [], "--batch 4 has no effect"),
        (TensorSpec("x", np.float32, None), None, [], "--size x="),
    ],
)
def test_sizes_that_fit_nothing(spec, batch, sizes, message):
    with pytest.raises(Refusal, match=message):
        generate_inputs([spec], {}, batch, sizes)


def test_an_error_says_which_inputs_were_made_up(dense):
    message = fails("explain", dense, "--size", "x=1,5")
    assert "has the shape (1, 5)" in message and "generated: x: float32[1, 5]" in message
