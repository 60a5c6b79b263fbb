"""Requests that run together."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx
import pytest
import torch

from benchmarks.serving_soak import begin
from diffusers_unified import streaming_stats
from diffusers_unified.serving import updates
from tests import tiny
from tests.marks import no_official_prompt, small_images
from tests.serving.served import (
    Gate,
    content_of,
    decoded,
    distance,
    error_of,
    image_of,
    image_part,
    serving,
    user,
    wait_for,
    without_tags,
)

pytestmark = [small_images, no_official_prompt]

DENSE = "sensenova-u1-dense"
SMALL = {"height": 32, "width": 32, "num_inference_steps": 3, "think": False, "system_prompt": "Draw."}


@pytest.fixture(scope="module")
def dense():
    return without_tags(tiny.load(DENSE))


@pytest.fixture(scope="module")
def served(dense):
    with serving(dense, {"queue": 4, "batch": 4}) as served:
        yield served


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as pool:
        yield pool


def mixed_requests(pipe):
    """Sixteen of (fields of a chat request, the pipeline's own result)."""
    for seed in range(16):
        text = f"a red fox {seed}" + " and a dog" * (seed % 3)
        photo = tiny.photo(seed=seed) if seed in (2, 3) else None
        content = [image_part(photo), {"type": "text", "text": text}] if photo else text
        if seed % 2:
            options = {"max_new_tokens": 3 + seed % 5, "temperature": seed % 3 / 2, "system_prompt": "Answer."}
            result = pipe.generate_text(text, photo, generator=tiny.seeded(seed), **options)
            expected = result.texts[0]
        else:
            options = SMALL | {"width": 32 * (1 + seed % 3), "num_inference_steps": 1 + seed % 5}
            options |= {"guidance_scale": 1.0 + seed % 4} | ({"think": True, "max_new_tokens": 3} if seed == 4 else {})
            expected = pipe(text, photo, generator=tiny.seeded(seed), **options).images[0]
            options["modalities"] = ["image"]
        yield {"messages": user(content), "seed": seed, **options}, expected


def assert_result(response, expected):
    if isinstance(expected, str):
        assert content_of(response) == expected
    else:
        assert distance(decoded(content_of(response)[0]), expected) <= 1


def test_a_seeded_result_is_the_pipelines_own_alone_and_among_fifteen_others(pipe, pool):
    requests = list(mixed_requests(without_tags(pipe)))
    with serving(pipe) as served:
        for fields, expected in requests[:5]:
            assert_result(served.chat(**fields), expected)
        with Gate(pipe.transformer) as gate:
            answers = [pool.submit(served.chat, **fields) for fields, _ in requests]
            wait_for(lambda: len(served.scheduler.waiting) + len(served.scheduler.running) == 16)
            gate.hold_at(3)
            assert len(served.scheduler.running) >= 15
        for answer, (_, expected) in zip(answers, requests, strict=True):
            assert_result(answer.result(), expected)


def test_requests_that_run_together_read_streamed_weights_once(pool):
    pipe = without_tags(tiny.load(DENSE, max_memory={"cpu": "300KB"}))
    with serving(pipe) as served:
        content_of(served.chat(max_tokens=10))
        one = served.metric("weight_bytes_read")
        assert one == streaming_stats(pipe).bytes_read > 0
        with Gate(pipe.transformer) as gate:
            answers = [pool.submit(served.chat, f"a fox {index}", max_tokens=10) for index in range(4)]
            wait_for(lambda: len(served.scheduler.waiting) + len(served.scheduler.running) == 4)
            gate.open()
            assert all(content_of(answer.result()) for answer in answers)
        assert served.metric("weight_bytes_read") - one <= 1.3 * one


def test_images_of_any_size_and_guidance_share_their_steps(served, dense, pool):
    with Gate(dense.transformer) as gate:
        answers = [pool.submit(served.generate, **SMALL)]
        gate.hold_at(1)
        answers += [pool.submit(served.generate, **SMALL | {"width": 32 * n}, guidance_scale=n) for n in (1, 2, 3)]
        wait_for(lambda: len(served.scheduler.waiting) == 3)
        gate.open()
        assert all(image_of(answer.result()) for answer in answers)
    assert len(gate.passes) == 2 + 3  # the first one's prefill, that of the others, and the steps


def test_a_chat_gets_many_tokens_for_each_slow_step_of_an_image(served, dense, pool, monkeypatch):
    clock = [0.0]
    stages = []

    def take_time(_, __, options):
        stages.append(options["batch"].stage.name[0])
        clock[0] += 10 if stages[-1] == "D" else 1

    monkeypatch.setattr("diffusers_unified.serving.scheduler.perf_counter", lambda: clock[0])
    with Gate(dense.transformer) as gate, dense.transformer.register_forward_pre_hook(take_time, with_kwargs=True):
        image = pool.submit(served.generate, **SMALL | {"num_inference_steps": 6})
        gate.hold_at(2)
        chat = pool.submit(served.chat, max_tokens=25)
        wait_for(lambda: served.scheduler.waiting)
        gate.open()
        assert chat.result().json()["usage"]["completion_tokens"] == 25 and image_of(image.result())
    assert "".join(stages) == "TD" + "TD" + "T" * 10 + "D" + "T" * 10 + "D" + "T" * 4 + "DD"


def test_a_request_waits_until_its_activations_fit(served, dense, pool, monkeypatch, caplog):
    with Gate(dense.transformer) as gate:
        answers = [pool.submit(served.generate, **SMALL)]
        gate.hold_at(1)
        monkeypatch.setattr(served.scheduler, "room", 2.5 * served.scheduler.running[0].job.activation_bytes())
        answers += [pool.submit(served.generate, **SMALL) for _ in range(2)]
        wait_for(lambda: len(served.scheduler.waiting) == 2)
        gate.hold_at(3)
        assert (len(served.scheduler.running), len(served.scheduler.waiting)) == (2, 1)
    assert all(image_of(answer.result()) for answer in answers)
    assert caplog.text.count("lower --max-memory") == 1


def test_a_full_queue_answers_429_while_the_model_is_busy(served, dense, pool):
    with Gate(dense.transformer) as gate:
        answers = [pool.submit(served.chat, max_tokens=2)]
        gate.hold_at(1)
        answers += [pool.submit(served.chat, max_tokens=2) for _ in range(4)]
        wait_for(lambda: len(served.scheduler.waiting) == 4)
        refused = served.chat(stream=True)
        assert error_of(refused, 429)["code"] == "queue_full" and refused.headers["Retry-After"] == "1"
        assert served.http.get("/v1/models").status_code == served.http.get("/health").status_code == 200
    assert [answer.result().status_code for answer in answers] == [200] * 5


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_within_a_step(served, dense, stream):
    fields = {"prompt": "a fox", **SMALL, "num_inference_steps": 100, "stream": stream}
    request = served.http.build_request("POST", "/v1/images/generations", json=fields)
    failures = served.metric("requests_failure_total")
    with Gate(dense.transformer) as gate:
        with begin(request):
            gate.hold_at(3)
            (ticket,) = served.scheduler.running
            with begin(request):
                wait_for(lambda: served.scheduler.waiting)
            wait_for(lambda: not served.scheduler.waiting)
        wait_for(lambda: ticket.is_cancelled)
        gate.open()
        served.wait_until_idle()
        assert len(gate.passes) == 3
    assert served.metric("requests_failure_total") == failures + 2


def test_a_stream_sends_comments_while_it_waits(served, dense, monkeypatch):
    monkeypatch.setattr(updates, "HEARTBEAT_SECONDS", 0.01)
    fields = {"prompt": "a fox", **SMALL, "stream": True}
    with Gate(dense.transformer) as gate, served.http.stream("POST", "/v1/images/generations", json=fields) as response:
        lines = filter(None, response.iter_lines())
        assert next(lines).startswith(":")
        gate.open()
        assert list(lines)[-1] == "data: [DONE]"


@pytest.mark.parametrize(
    ("error", "code", "may_retry"),
    [(torch.OutOfMemoryError("CUDA out of memory"), "out_of_memory", "false"), (KeyError("x"), "internal_error", None)],
)
def test_a_failure_in_a_shared_pass_leaves_the_others_unharmed(served, dense, pool, error, code, may_retry):
    expected = dense("a red circle", generator=tiny.seeded(3), **SMALL).images[0]

    def fail_if_large(_, __, options):
        if len(options["batch"].hidden) > 1000:
            raise error

    with Gate(dense.transformer) as gate, dense.transformer.register_forward_pre_hook(fail_if_large, with_kwargs=True):
        small = pool.submit(served.generate, seed=3, **SMALL)
        gate.hold_at(1)
        large = pool.submit(served.generate, **SMALL | {"height": 512, "width": 512})
        wait_for(lambda: served.scheduler.waiting)
        gate.open()
        assert error_of(large.result(), 500)["code"] == code
        assert large.result().headers.get("x-should-retry") == may_retry
        assert distance(image_of(small.result()), expected) <= 1


def test_draining_answers_what_is_queued_and_takes_no_more(dense, pool):
    with serving(dense, {"batch": 1}) as served, Gate(dense.transformer) as gate:
        answers = [pool.submit(served.chat, max_tokens=2) for _ in range(3)]
        wait_for(lambda: len(served.scheduler.waiting) + len(served.scheduler.running) == 3)
        served.server.drain()

        def refuses_connections():
            try:
                return served.http.get("/health") is None
            except httpx.TransportError as error:
                return isinstance(error, httpx.ConnectError)

        wait_for(refuses_connections)
        gate.open()
        assert [answer.result().status_code for answer in answers] == [200] * 3


def test_a_drain_that_runs_out_of_time_answers_503_in_the_middle_of_a_step(dense, pool):
    with serving(dense, {"batch": 1}, drain_seconds=0.01) as served, Gate(dense.transformer) as gate:
        answers = [pool.submit(served.chat) for _ in range(2)]
        gate.hold_at(1)
        wait_for(lambda: served.scheduler.waiting)
        served.server.drain()
        assert [error_of(answer.result(), 503)["code"] for answer in answers] == ["unavailable"] * 2


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_broken_device_stops_the_server_with_503(dense):
    def fail(*_):
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")

    with serving(dense) as served, dense.transformer.register_forward_pre_hook(fail):
        assert error_of(served.chat(), 503)["code"] == "unavailable"
        wait_for(lambda: not served.thread.is_alive())


def test_the_twentieth_turn_computes_only_its_new_tokens():
    pipe = without_tags(tiny.load(DENSE))
    pipe.enable_prefix_cache()
    messages = user([image_part(tiny.photo()), {"type": "text", "text": "what is this"}])
    with serving(pipe) as served:
        for turn in range(19):
            earlier = served.chat(messages=messages, max_tokens=2).json()
            messages += [earlier["choices"][0]["message"], *user(f"and {turn}")]
        with tiny.recorded(pipe.transformer) as passes:
            last = served.chat(messages=messages, max_tokens=2)
        pipe.disable_prefix_cache()
        assert content_of(last) == content_of(served.chat(messages=messages, max_tokens=2))
    usage = last.json()["usage"]
    computed = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
    # The earlier prompt ended with an empty thought, which the history leaves out.
    empty_thought = len(pipe.tokenizer.encode("<think>\n\n</think>\n\n"))
    new_tokens = usage["prompt_tokens"] - earlier["usage"]["prompt_tokens"] + empty_thought
    assert len(passes[0]) == computed <= new_tokens < usage["prompt_tokens"] / 10


def test_quick_tokens_wake_the_http_thread_seldom_and_all_arrive_in_order(monkeypatch):
    monkeypatch.setattr(updates, "_GATHERING_SECONDS", 600)

    async def stream():
        loop = mock.Mock(wraps=asyncio.get_running_loop())
        queue = updates.Updates(loop, is_live=True)
        reader = aiter(queue)
        first = asyncio.ensure_future(anext(reader))
        await asyncio.sleep(0)
        queue.report(0)
        received = [await first]
        second = asyncio.ensure_future(anext(reader))
        for token in range(1, 50):
            await asyncio.sleep(0)
            queue.report(token)
        queue.report(updates.Finished([], []))
        received += [await second, *[update async for update in reader]]
        return received, loop.call_soon_threadsafe.call_count

    with ThreadPoolExecutor(1) as thread:  # the browser's tests leave a loop running in this one
        received, wakings = thread.submit(asyncio.run, stream()).result()
    assert received == [*range(50), updates.Finished([], [])]
    assert wakings == 2
