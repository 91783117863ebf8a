"""The server's figures, for /metrics and the log."""

import time

import mlx.core as mx
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from .._decode.request import Request
from .._errors import log

SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
SPEEDS = (2, 5, 10, 15, 20, 30, 45, 65, 100, 150, 250)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"mlxspec_{name}", text, labels, registry=self.registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"mlxspec_{name}", text, registry=self.registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"mlxspec_{name}", text, buckets=buckets, registry=self.registry)

        self.requests = counter("requests", "Requests, by how they ended.", "outcome")
        self.tokens = counter("tokens", "Tokens: prompt, cached, written, drafted and accepted.", "kind")
        self.rounds = counter("rounds", "Rounds, counted once for each reply in them.")
        self.waiting = gauge("waiting_requests", "Requests in the queue.")
        self.running = gauge("running_requests", "Requests in prefill or decoding.")
        self.cache_bytes = gauge("prompt_cache_bytes", "Memory held by the prompt cache.")
        self.cache_entries = gauge("prompt_cache_entries", "Sequences in the prompt cache.")
        self.memory = gauge("mlx_memory_bytes", "Memory in MLX arrays.")
        self.memory.set_function(mx.get_active_memory)
        self.first_token = histogram("first_token_seconds", "From a request's arrival to its first token.", SECONDS)
        self.speed = histogram("reply_tokens_per_second", "The speed of each reply after its first token.", SPEEDS)

    @staticmethod
    def read(metric: Counter | Gauge, **labels: str) -> float:
        samples = (sample for family in metric.collect() for sample in family.samples if sample.labels == labels)
        return next((sample.value for sample in samples), 0.0)

    def record(self, request: Request) -> None:
        """Count a request that has ended, and log one line about it."""
        reply = request.reply
        stats = request.stats
        outcome = "failed" if request.error else request.finish_reason
        self.requests.labels(outcome).inc()
        self.rounds.inc(stats.rounds)
        counts = {
            "prompt": len(request.prompt),
            "cached": request.cached_tokens,
            "written": len(reply.tokens),
            "drafted": stats.drafted,
            "accepted": stats.accepted,
        }
        for kind, count in counts.items():
            self.tokens.labels(kind).inc(count)
        waited = (reply.first_at or time.perf_counter()) - request.arrived_at
        if reply.first_at:
            self.first_token.observe(waited)
        if reply.tokens_per_second:
            self.speed.observe(reply.tokens_per_second)

        drafting = "no draft tokens"
        if stats.drafted:
            rate = stats.accepted / stats.drafted
            drafting = f"{request.method} acceptance {rate:.0%} ({stats.accepted} of {stats.drafted})"
        log.info(
            f"{outcome}: prompt of {len(request.prompt)} tokens ({request.cached_tokens} cached) in {waited:.2f} s; "
            f"{len(reply.tokens)} tokens at {reply.tokens_per_second:.1f} tokens/s; {drafting}"
        )
