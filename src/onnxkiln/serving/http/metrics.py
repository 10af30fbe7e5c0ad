"""The Prometheus metrics. With several workers, any one of them reports the sum of all."""

from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector, mark_process_dead

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Metrics:
    """Labels hold only names of models that exist, so that requests cannot multiply them."""

    def __init__(self, shared_folder: Path | None) -> None:
        self._shared_folder = shared_folder
        self._registry = CollectorRegistry()
        own = None if shared_folder else self._registry
        if shared_folder:
            MultiProcessCollector(self._registry, str(shared_folder))  # type: ignore[no-untyped-call]
        self.requests = Counter(
            "onnxkiln_requests",
            "Inference requests, by the HTTP status of their answer.",
            ["model", "status"],
            registry=own,
        )
        self.latency = Histogram(
            "onnxkiln_request_latency_seconds",
            "From a request's arrival until its answer was ready to send, if it succeeded.",
            ["model"],
            buckets=_SECONDS,
            registry=own,
        )
        self.batch_size = Histogram(
            "onnxkiln_batch_size",
            "Requests that ran together.",
            ["model"],
            buckets=_SIZES,
            registry=own,
        )
        self.queue_depth = Gauge(
            "onnxkiln_queue_depth",
            "Requests that wait for a batch or for their model to load.",
            ["model", "version"],
            multiprocess_mode="livesum",
            registry=own,
        )

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def close(self, process: int) -> None:
        if self._shared_folder:
            mark_process_dead(process, str(self._shared_folder))  # type: ignore[no-untyped-call]
