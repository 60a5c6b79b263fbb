"""A short form of `benchmarks.serving_soak`."""

import gc
import threading

import pytest

from benchmarks.serving_soak import mixed_cases, soak
from diffusers_unified import UnifiedPipeline
from diffusers_unified.engine.job import Job
from diffusers_unified.serving.ticket import Ticket
from tests.ranks import slow
from tests.serving.served import serving, wait_for


def alive(kinds):
    gc.collect()
    return sum(issubclass(type(thing), kinds) for thing in gc.get_objects())


@pytest.mark.parametrize("requests", [100, pytest.param(2000, marks=slow)])
def test_mixed_requests_are_answered_rightly_and_leave_nothing_behind(requests):
    pipe = UnifiedPipeline.from_pretrained()
    pipe.set_progress_bar_config(disable=True)
    cases = mixed_cases(pipe, 12)
    pipe.enable_prefix_cache("1MiB")
    jobs, threads = alive((Job, Ticket)), threading.active_count()
    with serving(pipe) as served:
        outcomes = soak(str(served.client.base_url), cases, range(requests), clients=32)
        assert outcomes == {"right": requests * 0.8, "refused": requests / 10, "cut off": requests / 10}
        served.wait_until_idle()
        wait_for(lambda: alive((Job, Ticket)) <= jobs)
        assert threading.active_count() <= threads + 6  # the scheduler, HTTP and its four workers
