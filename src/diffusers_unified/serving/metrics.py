"""What /metrics shows. Where vLLM-Omni has a metric, ours has its name after the prefix."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from .scheduler import Scheduler

_SECONDS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000)


class Metrics:
    def __init__(self, scheduler: Scheduler) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter = partial(Counter, namespace="diffusers_unified", registry=self.registry)
        gauge = partial(Gauge, namespace="diffusers_unified", registry=self.registry)
        histogram = partial(Histogram, namespace="diffusers_unified", registry=self.registry, buckets=_SECONDS)

        gauge("num_requests_running", "Requests in the batch").set_function(lambda: len(scheduler.running))
        gauge("num_requests_waiting", "Requests in the queue").set_function(lambda: len(scheduler.waiting))
        gauge("weight_bytes_read", "Streamed weights read since loading").set_function(scheduler.backend.bytes_read)
        self.successes = counter("requests_success", "Requests that were answered")
        self.failures = counter("requests_failure", "Requests that were refused, failed or were cut off", ["status"])
        self.latency = histogram("e2e_request_latency_s", "From a request's arrival to its result")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of the prompts of texts and thoughts")
        self.cached_tokens = counter("prompt_tokens_cached", "Those of them that were not computed again")
        self.generated_tokens = counter("generation_tokens", "Tokens decoded")
        self.images = counter("images", "Images generated")
