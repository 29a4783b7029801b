"""Statistics, traces and logs."""

import itertools
import json

import anyio
import pytest
import structlog
from traffic import assert_adds_one, filled, jammed, model_of, output_of, plus_one

import clsched
from clsched.ops.custom import HostStep
from clsched.queues.timeline import queue_name
from support import engine_for

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


async def test_stats_count_each_request_once():
    async def slow(x):
        await anyio.sleep(0.02)
        return x + 1

    graph = model_of(lambda g, x: g.apply(HostStep(slow, batchable=True), x))
    async with engine_for(graph, max_batch=4) as engine:
        await engine.warmup(filled(0), tune=False)
        assert (engine.stats().completed, engine.stats().latency) == (0, {})
        with pytest.raises(clsched.InputError):
            await engine.run({})
        async with jammed(engine.device) as calls:
            for number in range(7):
                await calls.start(engine, filled(number))
            assert (engine.stats().waiting, engine.stats().running) == (7, 0)
            calls.scopes[0].cancel()
            await anyio.wait_all_tasks_blocked()
        stats = engine.stats()
    assert (stats.completed, stats.failed, stats.cancelled, stats.refused) == (6, 1, 1, 0)
    assert (stats.waiting, stats.running, stats.batches) == (0, 0, {2: 1, 4: 1})
    assert 0.02 <= stats.latency[0.5] <= stats.latency[0.9] <= stats.latency[0.99]


async def test_a_trace_has_a_lane_for_each_queue_and_an_arrow_for_each_wait(tmp_path):
    label = 'a "host"\nstep'

    def network(g, x):
        return g.apply(HostStep(lambda x: x), x.softmax(), name=label) + x.softmax(0)

    async with engine_for(model_of(network), queues=2) as engine:
        await engine.run(filled(0, 2))
        with engine.trace() as trace:
            async with anyio.create_task_group() as group:
                for number in range(6):
                    group.start_soon(engine.run, filled(number, 2))
        await engine.run(filled(0, 2))
        steps = (await engine.plan(filled(0, 2))).steps
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    metadata, slices, starts, ends = ([e for e in events if e["ph"] == ph] for ph in "MXsf")

    lanes = {e["tid"]: e["args"]["name"] for e in metadata if e["name"] == "thread_name"}
    assert len(slices) == 6 * len(steps)
    for event in slices:
        assert lanes[event["tid"]].startswith("host steps" if event["cat"] == "host" else "lane")
        assert event["ts"] >= 0 and event["dur"] > 0
    for queue in {step.queue for step in steps}:
        assert any(queue_name(queue) in lane for lane in lanes.values())
    assert sum(event["name"] == label for event in slices if event["cat"] == "host") == 6

    # Perfetto drops slices that overlap on a thread, and flows that lie in no slice.
    ordered = sorted(slices, key=lambda event: (event["tid"], event["ts"]))
    for a, b in itertools.pairwise(ordered):
        assert a["tid"] != b["tid"] or a["ts"] + a["dur"] <= b["ts"] + 0.002
    assert len(starts) == 6 * sum(len(step.waits) for step in steps) > 0
    for start, end in zip(starts, ends, strict=True):
        assert start["id"] == end["id"] and start["ts"] <= end["ts"]
        for flow in (start, end):
            on_lane = (e for e in slices if (e["pid"], e["tid"]) == (flow["pid"], flow["tid"]))
            assert any(e["ts"] <= flow["ts"] <= e["ts"] + e["dur"] for e in on_lane)


async def test_logs_name_the_model_and_the_request_as_the_trace_does():
    try:
        with structlog.testing.capture_logs() as lines:
            async with engine_for(plus_one(), name="mine") as engine:
                with engine.trace() as trace:
                    await assert_adds_one(engine)
    finally:
        structlog.reset_defaults()
    mine = {line["event"]: line for line in lines if line.get("model") == "mine"}
    assert {"loaded", "compiled"} < set(mine)
    ended = mine["request completed"]
    assert (ended["log_level"], (ended["request"],)) == ("debug", trace.batches[0].requests)


async def test_it_is_silent_until_structlog_is_configured():
    script = """
        import structlog
        from traffic import *

        async def main():
            async with Engine(plus_one()) as engine:
                await assert_adds_one(engine)

        anyio.run(main)
    """
    assert await anyio.to_thread.run_sync(output_of, script) == ""
