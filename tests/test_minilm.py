"""all-MiniLM-L6-v2 as it is published, and the example that searches with it."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import anyio
import numpy as np
import pytest

from clsched.onnx import load
from support import (
    DEVICES,
    assert_close,
    engine_for,
    launches,
    onnxruntime_outputs,
    plan_for,
    run,
)

hub = pytest.importorskip("huggingface_hub")
tokenizers = pytest.importorskip("tokenizers")

SCRIPT = Path(__file__).parents[1] / "examples" / "semantic_search.py"
LINES = [
    "The café on the corner bakes its croissants before dawn.",
    "Interest rates rose again, so mortgages cost more.",
    "A striker scored twice in the second half.",
    "Restart the router if pages will not load.",
]


def downloaded(name):
    try:
        return hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", name)
    except hub.errors.LocalEntryNotFoundError:
        pytest.skip("huggingface.co cannot be reached")


def encoded(length):
    tokenizer = tokenizers.Tokenizer.from_file(downloaded("tokenizer.json"))
    tokenizer.enable_padding(length=length)
    ids = np.array([tokens.ids for tokens in tokenizer.encode_batch(LINES)])
    return {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}


@pytest.mark.download
def test_it_matches_and_a_new_length_builds_nothing():
    path = downloaded("onnx/model.onnx")

    async def main():
        async with engine_for(path, max_batch=1) as engine:
            work = set()
            for inputs in map(encoded, (23, 17, 32, 29)):
                assert_close(await engine.run(inputs), onnxruntime_outputs(path, inputs), 1e-4)
                work.add((engine.stats().compiled, engine.stats().programs_built))
            assert len(work) == 1

    anyio.run(main)


@pytest.mark.download
def test_fp16_with_a_sample_that_is_all_padding():
    path, inputs = downloaded("onnx/model.onnx"), encoded(20)
    inputs["attention_mask"][2] = 0
    assert_close(run(path, inputs, precision="fp16"), onnxruntime_outputs(path, inputs), 1e-2)


@pytest.mark.download
def test_a_layer_is_seven_launches():
    graph = load(downloaded("onnx/model.onnx"))
    plan = plan_for(graph, encoded(128), DEVICES["hopper"], precision="fp16", queues=1)
    assert Counter(launch.family for launch in launches(plan)) == {
        "map": 1,
        "loop_gather": 1,
        "normalize": 1 + 6 * 2,
        "products_tensor_cores": 6 * 4,
        "attention_tensor_cores": 6,
    }


@pytest.mark.download
def test_the_quantised_file():
    path, inputs = downloaded("onnx/model_quantized.onnx"), encoded(20)
    got, want = (
        (outputs["last_hidden_state"] * inputs["attention_mask"][..., None]).sum(1)
        for outputs in (run(path, inputs), onnxruntime_outputs(path, inputs))
    )
    norms = np.linalg.norm(got, axis=1) * np.linalg.norm(want, axis=1)
    assert ((got * want).sum(1) / norms).min() >= 0.99


def search(path, contents, *arguments):
    path.write_bytes(contents)
    command = [sys.executable, "-X", "utf8", SCRIPT, path, *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8")


@pytest.mark.download
def test_the_example_finds_meanings(tmp_path):
    """The file is as Windows saves it, and its last line is longer than the model's window."""
    downloaded("onnx/model.onnx")
    long = "The sea was calm. " * 52 + "Astronomers found a planet around a distant star."
    text = "\r\n\r\n".join([*LINES, long]).encode("utf-8-sig")
    queries = "where to get breakfast", "my internet is down", "space telescopes"
    result = search(tmp_path / "notes.txt", text, *queries, "--top", "1")
    assert result.returncode == 0, result.stderr
    found = [line.split(maxsplit=1)[1] for line in result.stdout.splitlines()[1::2]]
    assert found == [f"1: {LINES[0]}", f"7: {LINES[3]}", f"9: {long}"]


@pytest.mark.parametrize(
    ("contents", "message"),
    [(LINES[0].encode("cp1252"), "--encoding"), (b"a\0b\0", "NUL"), (b" \n\n", "no text")],
)
def test_the_example_names_what_it_cannot_read(tmp_path, contents, message):
    result = search(tmp_path / "notes.txt", contents, "query")
    assert result.returncode == 1
    assert message in result.stderr and "Traceback" not in result.stderr
