"""The demo, as a user runs it."""

import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError

SCRIPT = Path(__file__).parents[1] / "examples" / "classify.py"


def demo(*arguments):
    return subprocess.run([sys.executable, SCRIPT, *arguments], capture_output=True, text=True)


@pytest.mark.download
def test_it_recognises_the_cat():
    try:
        hf_hub_download("microsoft/resnet-50", "config.json")
    except LocalEntryNotFoundError:
        pytest.skip("huggingface.co cannot be reached")
    result = demo()
    assert result.returncode == 0, result.stderr
    credit, *labels = result.stdout.splitlines()
    assert "CC0" in credit and len(labels) == 5
    assert all("cat" in line for line in labels[:3])
    assert sum(float(line.split("%")[0]) for line in labels[:3]) > 90


def test_a_file_that_is_no_photograph():
    result = demo(__file__)
    assert result.returncode == 1
    assert result.stderr.startswith("Cannot read the photograph")
