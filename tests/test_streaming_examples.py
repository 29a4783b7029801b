"""examples/video_pipeline.py and examples/three_models.py, as a user runs them."""

import json
import re
import subprocess
import sys

import numpy as np
from traffic import PATIENCE

from examples import three_models, video_pipeline


def printed(example, argument):
    command = [sys.executable, example.__file__, str(argument)]
    return subprocess.check_output(command, text=True, timeout=2 * PATIENCE)


def test_the_video_pipeline_follows_the_ball():
    centres = re.findall(r"row (\S+), column (\S+)", printed(video_pipeline, 30))
    truth = [video_pipeline.ball_at(number) for number in range(30)]
    np.testing.assert_allclose(np.array(centres, float), truth, atol=1)


def test_three_models_are_served_and_the_flood_is_batched(tmp_path):
    text = printed(three_models, tmp_path / "trace.json")
    names, requests, batches = zip(*re.findall(r"(\w+): (\d+) \w+ in (\d+)", text), strict=True)
    assert (names, requests) == (("photos", "search", "fraud"), ("1600", "400", "50"))
    assert int(batches[0]) < 1600
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["args"]["model"] for event in events if event["ph"] == "X"} == set(names)
