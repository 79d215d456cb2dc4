"""What `/metrics` reports, in Prometheus's format."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from mcsd_jax.engine.answer import Answer

_TOKENS_PER_CALL = (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 12)
_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "mcsd_requests", "Completion requests that have ended.", ["status"], registry=registry
        )
        self.waiting = Gauge(
            "mcsd_waiting", "Answers and scores that are in the queue.", registry=registry
        )
        self.running = Gauge("mcsd_running", "Answers that have a slot.", registry=registry)
        self.first_token = Histogram(
            "mcsd_first_token_seconds",
            "From joining the queue to a first token.",
            buckets=_SECONDS,
            registry=registry,
        )
        self._tokens_per_call = Histogram(
            "mcsd_tokens_per_call",
            "An answer's tokens per target call.",
            buckets=_TOKENS_PER_CALL,
            registry=registry,
        )
        self._calls = Counter(
            "mcsd_target_calls", "Calls of the target, summed over answers.", registry=registry
        )
        self._tokens = Counter(
            "mcsd_tokens", "Tokens of the answers that have ended.", ["kind"], registry=registry
        )

    def count(self, answer: Answer, prompt_tokens: int) -> None:
        self._tokens_per_call.observe(answer.tokens_per_call)
        self._calls.inc(int(answer.stats.rounds))
        counts = {
            "prompt": prompt_tokens,
            "cached": answer.cached_tokens,
            "generated": len(answer.tokens),
        }
        for kind, count in counts.items():
            self._tokens.labels(kind).inc(count)
