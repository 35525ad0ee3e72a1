"""What /metrics tells Prometheus."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from fatsimd.server.engine import Engine, Job
from fatsimd.server.served import Served

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_TOKENS = {
    "prompt": "Tokens of prompts that were run",
    "cached": "Tokens of prompts that came from the prefix cache",
    "generated": "Tokens that were generated",
    "guessed": "Tokens that were guessed ahead",
    "guessed_right": "Guessed tokens that were right",
}


class Metrics:
    def __init__(self, served: Served, engine: Engine, places: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "fatsimd_requests", "Requests for answers; 499 if the client left", ["status"], registry=registry
        )
        self._tokens = [Counter(f"fatsimd_{key}_tokens", _TOKENS[key], registry=registry) for key in _TOKENS]
        self._first_token, self._duration = (
            Histogram(f"fatsimd_{name}_seconds", text, registry=registry, buckets=_SECONDS)
            for name, text in (("first_token", "Time to the first token"), ("request", "Time to the end"))
        )
        gauges: dict[str, tuple[str, Callable[[], int]]] = {
            "slots": ("Answers that can run together", lambda: served.settings.slots),
            "answers_running": ("Answers that have a slot", lambda: len(engine.scheduler.running)),
            "answers_waiting": ("Answers that wait for a slot", lambda: len(engine.scheduler.waiting)),
            "answers_open": ("Answers between a request's first byte and its response's last", places),
            "kv_cache_bytes": ("Memory of the KV cache", lambda: engine.scheduler.cache_bytes),
            "kv_cache_limit_bytes": ("The most memory for the KV cache", lambda: served.kv_bytes),
        }
        for name, (text, read) in gauges.items():
            Gauge(f"fatsimd_{name}", text, registry=registry).set_function(read)

    def count(self, job: Job, start: float, end: float) -> None:
        """Once the job has ended, in any way."""
        self._duration.observe(end - start)
        if job.first_token is not None:
            self._first_token.observe(job.first_token - start)
        for answer in job.answers:
            usage = answer.usage
            amounts = (
                usage.prefill.tokens,
                usage.cached_tokens,
                answer.generated,
                usage.drafted,
                usage.accepted,
            )
            for counter, amount in zip(self._tokens, amounts, strict=True):
                counter.inc(amount)
