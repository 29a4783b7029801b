"""/metrics. Nothing is registered globally, so that one app can mount several servers."""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import prometheus_client as prometheus
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from clsched.serve.replies import Reply
from clsched.serve.repository import Model

_BOUNDS = [*(float(f"{n}e{power}") for power in range(-4, 2) for n in (1, 2.5, 5)), math.inf]


class Metrics:
    """Plain numbers: only the event loop records, and locks would cost each request time."""

    def __init__(self, models: Mapping[str, Model]) -> None:
        self._models = models
        self._requests = Counter[tuple[str, int]]()
        self._buckets = defaultdict[str, list[int]](lambda: [0] * len(_BOUNDS))
        self._seconds = defaultdict[str, float](float)
        self._process = prometheus.ProcessCollector(registry=None)

    def record(self, model: str, status: int, seconds: float) -> None:
        """Clients can make up any number of names, so those share the empty one."""
        self._requests[model if model in self._models else "", status] += 1
        if status == 200:
            self._buckets[model][bisect.bisect_left(_BOUNDS, seconds)] += 1
            self._seconds[model] += seconds

    def collect(self) -> list[Metric]:
        return [*self._of_requests(), *self._of_engines(), *self._process.collect()]

    def _of_requests(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "clsched_requests", "Inference requests", labels=["model", "status"]
        )
        seconds = HistogramMetricFamily(
            "clsched_request_seconds", "From headers to a successful reply", labels=["model"]
        )
        for (model, status), count in self._requests.items():
            requests.add_metric([model, str(status)], count)
        for model, counts in self._buckets.items():
            buckets = zip(map(floatToGoString, _BOUNDS), itertools.accumulate(counts), strict=True)
            seconds.add_metric([model], list(buckets), self._seconds[model])
        yield from (requests, seconds)

    def _of_engines(self) -> Iterator[Metric]:
        labels = ["model", "version"]
        waiting = GaugeMetricFamily("clsched_waiting", "Requests not on a device", labels=labels)
        running = GaugeMetricFamily("clsched_running", "Requests on a device", labels=labels)
        batches = CounterMetricFamily(
            "clsched_batches", "Batches by their number of requests", labels=[*labels, "size"]
        )
        for model in self._models.values():
            for number, version in model.versions.items():
                stats = version.engine.stats()
                waiting.add_metric([model.name, number], stats.waiting)
                running.add_metric([model.name, number], stats.running)
                for size, count in stats.batches.items():
                    batches.add_metric([model.name, number, str(size)], count)
        yield from (waiting, running, batches)


def exposition(reports: Sequence[list[Metric]]) -> Reply:
    """Each worker's families as one text. If there are several, a label tells them apart."""
    merged: dict[str, Metric] = {}
    for worker, families in enumerate(reports):
        label = {"worker": str(worker)} if len(reports) > 1 else {}
        for family in families:
            whole = merged.setdefault(
                family.name, Metric(family.name, family.documentation, family.type)
            )
            whole.samples += [each._replace(labels=each.labels | label) for each in family.samples]
    text = prometheus.generate_latest(_Collected(merged.values()))
    return Reply(text, media_type=b"text/plain; version=0.0.4; charset=utf-8")


class _Collected(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families
