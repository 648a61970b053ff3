"""Prometheus metrics for this process's requests and for the shared store. Their names and labels are public."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kernelpost_store import StoreMetrics

_LATENCY_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "kernelpost_http_requests", "Requests answered.", ["call", "status"], registry=registry
        )
        self._latency = Histogram(
            "kernelpost_http_request_seconds",
            "Time to answer, waits included.",
            ["call"],
            buckets=_LATENCY_BUCKETS_S,
            registry=registry,
        )

    def record_request(self, route_label: str, status: int, seconds: float) -> None:
        self._requests.labels(route_label, status).inc()
        self._latency.labels(route_label).observe(seconds)

    def render_text(self, metrics: StoreMetrics | None) -> bytes:
        """Return all metrics in Prometheus's text format. `metrics` is None while Redis is unreachable."""
        return generate_latest(self._registry) + generate_latest(_StoreCollector(metrics))


class _StoreCollector(Collector):
    """Exposes one snapshot of the store's metrics."""

    def __init__(self, metrics: StoreMetrics | None) -> None:
        self._metrics = metrics

    def collect(self) -> Iterator[Metric]:
        metrics = self._metrics
        yield GaugeMetricFamily("kernelpost_redis_up", "Whether Redis answers.", float(metrics is not None))
        if metrics is None:
            return
        yield GaugeMetricFamily("kernelpost_workers", "Workers that are alive.", metrics.live_worker_count)
        yield GaugeMetricFamily("kernelpost_jobs_queued", "Jobs that wait for a worker.", metrics.queued_job_count)
        yield GaugeMetricFamily("kernelpost_jobs_running", "Jobs that a worker has.", metrics.running_job_count)
        yield GaugeMetricFamily("kernelpost_stored_bytes", "Bytes stored or reserved.", metrics.stored_bytes)
        yield GaugeMetricFamily("kernelpost_budget_bytes", "The storage budget.", metrics.budget_bytes)
        yield CounterMetricFamily("kernelpost_job_retries", "Starts after a lost worker.", metrics.retry_count)
        yield CounterMetricFamily("kernelpost_job_queue_seconds", "Time spent queued.", metrics.queue_seconds)
        yield CounterMetricFamily("kernelpost_job_run_seconds", "Time spent running.", metrics.run_seconds)

        ended = CounterMetricFamily("kernelpost_jobs_ended", "Jobs by their last status.", labels=["status"])
        for status, count in metrics.ended_job_counts.items():
            ended.add_metric([status], count)
        yield ended

        label_names = ["queue", "target", "device"]
        workers = GaugeMetricFamily("kernelpost_queue_workers", "Workers that serve the queue.", labels=label_names)
        queued = GaugeMetricFamily("kernelpost_queue_jobs", "Jobs in the queue.", labels=label_names)
        wait = GaugeMetricFamily(
            "kernelpost_queue_wait_seconds", "How long the next job has waited.", labels=label_names
        )
        for pool in metrics.pools:
            labels = [pool.queue, pool.device.target, pool.device.name] if pool.device else [pool.queue, "cuda", ""]
            workers.add_metric(labels, pool.live_worker_count)
            queued.add_metric(labels, pool.queued_job_count)
            wait.add_metric(labels, pool.front_wait_s)
        yield from (workers, queued, wait)
