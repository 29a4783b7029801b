"""The manual is true: its code runs, its links lead somewhere, and it leaves nothing out."""

import functools
import inspect
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pages
import pytest
import typer.main
from onnx.helper import make_node
from pages import MARKDOWN, PAGES, ROOT, blocks

import clsched
from clsched.cli import application
from support import normal, onnx_model

OPTIONAL = {
    "starlette": "clsched[ .]serve",
    "fastapi": "fastapi",
    "tritonclient": "tritonclient",
    "torch": "import torch",
}
"""Packages that a machine may lack, and what shows that a page needs each."""

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def classifier(rng):
    nodes = [
        make_node("Conv", ["image", "kernel"], ["edges"], "conv", strides=[8, 8]),
        make_node("Relu", ["edges"], ["features"], "relu"),
        make_node("ReduceMean", ["features", "axes"], ["pooled"], "pool", keepdims=0),
        make_node("MatMul", ["pooled", "classes"], ["scores"], "classify"),
    ]
    weights = {"kernel": normal(rng, 16, 3, 1, 1), "axes": [2, 3], "classes": normal(rng, 16, 10)}
    model = onnx_model(nodes, {"image": normal(rng, 1, 3, 224, 224)}, None, weights, varying=[0])
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    del model.graph.value_info[:]
    return model


def runnable(page):
    own = [block for block in blocks(page) if not block.run_by]
    commands = [c for block in own for c in block.commands() if not pages.SET_UP.match(c)]
    return [block.text for block in own if block.language == "python"] + commands


@pytest.mark.parametrize("page", list(filter(runnable, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, rng):
    for package, sign in OPTIONAL.items():
        if re.search(sign, "\n".join(runnable(page))):
            pytest.importorskip(package)
    for name in ("model.onnx", "other.onnx"):
        onnx.save(classifier(rng), tmp_path / name)
    np.save(tmp_path / "image.npy", normal(rng, 1, 3, 224, 224))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tools := tmp_path / "bin").mkdir()
    for name, arguments in {"python": "", "clsched": "-m clsched"}.items():
        script = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n'
        (tools / name).write_text(script)
        (tools / name).chmod(0o755)
    path = os.pathsep.join([str(tools), str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [sys.executable, pages.__file__, page]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PATH": path}, check=True, timeout=900)


@each_page
def test_no_block_escapes(page):
    for block in blocks(page):
        assert block.language in ("python", "sh", "text"), f"line {block.line}"
        if block.run_by:
            assert page.name in (ROOT / block.run_by).read_text()


@functools.cache
def benchmark_help(module):
    command = [sys.executable, "-m", module, "--help"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout


@each_page
def test_set_up_commands_name_what_exists(page):
    text = page.read_text()
    commands = [c for block in blocks(page) for c in block.commands()]
    commands += re.findall(r"`([^`\n]+)`", text)
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for command in commands:
        if target := re.match(r"make ([a-z-]+)", command):
            assert target[1] in targets, command
        if extras := re.search(r"pip install .*\[([\w,]+)\]", command):
            assert set(extras[1].split(",")) <= set(project["optional-dependencies"]), command
        if module := re.search(r"python3? -m (benchmarks[\w.]*)", command):
            known = re.findall(r"--[\w-]+", benchmark_help(module[1]))
            assert set(re.findall(r"--[\w-]+", command)) <= set(known), command
        for path in re.findall(r"(?<![\w/])(?:examples|tests|benchmarks|\.ci)/[\w./]+", command):
            assert (ROOT / path).exists(), command


def anchors(page):
    tokens = MARKDOWN.parse(page.read_text())
    titles = [tokens[n + 1].content for n, t in enumerate(tokens) if t.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    inline = [child for token in MARKDOWN.parse(page.read_text()) for child in token.children or ()]
    addresses = [token.attrs.get("href") or token.attrs.get("src") for token in inline]
    return [address for address in addresses if address and "://" not in address]


@each_page
def test_links_lead_somewhere(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_links_to_every_page():
    wanted = {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")}
    assert wanted <= set(links(ROOT / "README.md"))


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_every_example_is_linked_and_has_a_test(example):
    assert any(link.endswith(f"examples/{example.name}") for page in PAGES for link in links(page))
    named = re.compile(rf"\b{example.stem}\.py|examples(\.| import .*)\b{example.stem}\b")
    assert any(named.search(test.read_text()) for test in ROOT.glob("tests/test_*.py"))


def words_in_code(page):
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", (ROOT / page).read_text()))))


def test_the_manual_has_every_public_name():
    members = [name for name in vars(clsched.Engine) if not name.startswith("_")]
    names = [*clsched.__all__, *members, *inspect.signature(clsched.Engine).parameters]
    assert not set(names) - words_in_code("docs/interface.md")
    assert not set(clsched.ops.__all__) - words_in_code("docs/graphs.md")


def test_the_manual_has_every_option_of_the_command():
    for name, command in typer.main.get_command(application()).commands.items():
        text = (ROOT / "docs" / ("serving.md" if name == "serve" else "command.md")).read_text()
        assert f"clsched {name}" in text
        options = {o for parameter in command.params for o in parameter.opts if o[:2] == "--"}
        assert not options - set(re.findall(r"--[\w-]+", text))
