"""What /metrics shows. Each server has a registry of its own, so that one app can mount several."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from clsched.serve.replies import Reply
from clsched.serve.repository import Model

_BUCKETS = [step * 10.0**power for power in range(-4, 2) for step in (1, 2.5, 5)]


class Metrics(Collector):
    def __init__(self, models: Mapping[str, Model]) -> None:
        self._models = models
        registry = self._registry = prometheus.CollectorRegistry()
        requests = prometheus.Counter(
            "clsched_requests", "Inference requests", ["model", "status"], registry=registry
        )
        seconds = prometheus.Histogram(
            "clsched_request_seconds",
            "From a successful request's headers to its reply",
            ["model"],
            registry=registry,
            buckets=[round(bound, 6) for bound in _BUCKETS],
        )
        self._requests = functools.cache(requests.labels)
        self._seconds = functools.cache(seconds.labels)
        registry.register(self)
        prometheus.ProcessCollector(registry=registry)

    def record(self, model: str, status: int, seconds: float) -> None:
        """Clients can make up any number of names, so those share the empty one."""
        self._requests(model if model in self._models else "", status).inc()
        if status == 200:
            self._seconds(model).observe(seconds)

    def families(self) -> list[Metric]:
        return list(self._registry.collect())

    def collect(self) -> Iterator[Metric]:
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
