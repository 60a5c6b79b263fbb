"""What a request may say, and what is refused."""

import json
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest
from PIL import Image

from diffusers_unified.serving.chat_request import ChatRequest
from diffusers_unified.serving.image_request import EditRequest
from tests import tiny
from tests.marks import no_official_prompt, small_images
from tests.serving.served import (
    content_of,
    decoded,
    distance,
    error_of,
    image_of,
    image_part,
    png,
    serving,
    user,
    without_tags,
)

pytestmark = [small_images, no_official_prompt]

LIMITS = {
    "body_bytes": 200_000,
    "pixels": 64 * 64,
    "input_pixels": 10_000,
    "prompt_tokens": 200,
    "new_tokens": 12,
    "steps": 3,
}
PHOTO = png(tiny.photo())


@pytest.fixture(scope="module")
def dense():
    pipe = without_tags(tiny.load("sensenova-u1-dense"))
    pipe.register_to_config(image_size=32, interleaved_height=32, interleaved_width=32, system_prompt="")
    return pipe


@pytest.fixture(scope="module")
def served(dense):
    with serving(dense, LIMITS, chat_images="streamed") as served:
        yield served


def edit(served, files=None, **fields):
    return served.http.post("/v1/images/edits", data={"prompt": "a fox", **fields}, files=files or {"image": PHOTO})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": None}, "`prompt`: Field required"),
        ({"colour": "red"}, "no use for `colour`"),
        ({"extra_params": {"colour": "red"}}, "no use for `colour`"),
        ({"steps": 4}, "Send it as `num_inference_steps`"),
        ({"guidance": 2}, "Send it as `guidance_scale`"),
        ({"size": "large"}, "`size`: String should match"),
        ({"size": "128x64"}, "--max-pixels"),
        ({"height": 32}, "both `height` and `width`"),
        ({"size": "32x32", "height": 64}, "`height` is given twice"),
        ({"cfg_scale": 2, "extra_params": {"guidance_scale": 3}}, "`guidance_scale` is given twice"),
        ({"num_inference_steps": 4}, "--max-steps"),
        ({"think": True, "max_tokens": 13}, "--max-new-tokens"),
        ({"prompt": "a fox " * 300}, "--max-prompt-tokens"),
        ({"negative_prompt": "a fox " * 30_000}, "--max-prompt-tokens"),
        ({"n": 11}, "`n`: Input should be less than or equal to 10"),
        ({"n": 3, "seed": [1, 2]}, "2 seeds"),
        ({"seed": 2**64}, "`seed"),
        ({"cfg_scale": 1e300}, "`guidance_scale`: Input should be less"),
        ({"cfg_norm": "loud"}, "guidance_norm"),
        ({"true_cfg_scale": 2}, "Use `guidance_scale`"),
        ({"bot_task": "recaption"}, "`think` is 'recaption'"),
        ({"use_system_prompt": "custom"}, "`system_prompt` goes with"),
        ({"partial_images": 1}, "Set `stream`"),
        ({"strength": 0.5}, "need an image"),
        ({"lora": {"name": "ink"}}, "No adapter is named 'ink'"),
        ({"lora": {"name": "ink", "path": "ink.safetensors"}}, "no use for `lora.0.path`"),
    ],
    ids=str,
)
def test_a_bad_image_request_is_refused_with_its_cause(served, fields, message):
    assert message in error_of(served.generate(**fields))["message"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": []}, "`messages`"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "`messages.0.role`"),
        ({"messages": [{"role": "assistant", "content": "hi"}]}, "ending with 'user'"),
        ({"messages": user([{"type": "image", "image": "photo.png"}])}, "`messages.0.content.0`"),
        ({"messages": user([image_part("data:image/png;base64,AAAA")])}, "not an image"),
        ({"messages": user([image_part(tiny.photo(80, 80))] * 2)}, "--max-input-pixels"),
        ({"modalities": ["audio"]}, "`modalities"),
        ({"height": 32, "width": 32}, "`height` has no effect"),
        ({"modalities": ["image"], "stop": "."}, "`stop` has no effect"),
        ({"modalities": ["text", "image"], "n": 2}, "`n` has no effect"),
        ({"modalities": ["image"], "image_config": {"aspect_ratio": "7:5"}}, "has no size"),
        ({"frequency_penalty": 0.5}, "`frequency_penalty`"),
        ({"tool_choice": "required"}, "`tool_choice`"),
        ({"response_format": {"type": "json_object"}}, "`response_format.type`"),
        ({"think": True, "reasoning_effort": "none"}, "`think` is given twice"),
    ],
    ids=lambda value: f"{value!s:.50}",
)
def test_a_bad_chat_request_is_refused_with_its_cause(served, fields, message):
    assert message in error_of(served.chat(**fields))["message"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"other": PHOTO}, "no use for `other`"),
        ({"mask": PHOTO}, "needs an image"),
        ({"image": b"%!PS-Adobe-3.0 EPSF-3.0"}, "not an image in PNG"),
        ({"image": PHOTO[:200]}, "cannot be read"),
        ({"image": PHOTO, "mask": PHOTO}, "no transparency"),
        ({"image": PHOTO, "mask": png(Image.new("RGBA", (8, 8)))}, "first image's size, 40x40"),
        ({"image": PHOTO, "mask": PHOTO, "mask_image": PHOTO}, "both"),
        ({"image": PHOTO, "prompt": (None, "again")}, "`prompt` is given twice"),
        ({"image": PHOTO, "lora": (None, "{")}, "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_edit_is_refused_with_its_cause(served, files, message):
    assert message in error_of(edit(served, files))["message"]


@pytest.mark.parametrize("path", ["/", "/v1", "/images/generations", "/v1/responses"])
def test_an_unknown_route_names_the_known_ones(served, path):
    message = error_of(served.http.get(path), 404)["message"]
    assert "ends in /v1" in message
    assert "/v1/chat/completions" in message


def test_every_error_has_openais_shape(served):
    http = served.http
    error_of(http.get("/v1/embeddings"), 404)
    error_of(http.get("/v1/chat/completions"), 405)
    error_of(http.post("/v1/images/edits", json={"prompt": "a fox"}))
    error_of(http.post("/v1/images/edits", content=b"x", headers={"Content-Type": "multipart/form-data; boundary=b"}))
    for body in (b"", b"[]", b"{", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": "a", "t_eps": NaN}', b"[" * 9999):
        error_of(http.post("/v1/images/generations", content=body))
    assert error_of(http.get("/v1/models", headers={"Origin": "http://127.0.0.1"}), 403)["type"] == "permission_error"


def test_a_large_body_gets_413_whether_or_not_it_states_its_length(served):
    for content in (b" " * 200_001, iter([b" " * 50_001] * 4)):
        assert "200,000 bytes" in error_of(served.http.post("/v1/chat/completions", content=content), 413)["message"]


def test_no_value_of_any_field_is_a_fault_of_the_server(served):
    values = [0, -1, 1, 2, 0.5, 1e300, 2**70, True, "", "none", "1x1", [], [0.9, 0.1], [[]], {}, {"name": 1}]
    chance = random.Random(0)
    for _ in range(80):
        modalities = chance.choice([["text"], ["image"], ["text", "image"]])
        name = chance.choice(list(ChatRequest.model_fields))
        response = served.chat(**{"modalities": modalities, "max_tokens": 1, name: chance.choice(values)})
        assert response.status_code in (200, 400) or error_of(response, 500)["code"] == "not_finite", name
        response = edit(served, **{chance.choice(list(EditRequest.model_fields)): json.dumps(chance.choice(values))})
        assert response.status_code in (200, 400) or error_of(response, 500)["code"] == "not_finite", response.text


def test_the_models_defaults_are_kept_within_the_limits(served, dense):
    answer = served.chat().json()
    assert (answer["usage"]["completion_tokens"], answer["choices"][0]["finish_reason"]) == (12, "length")
    expected = dense("a red circle", num_inference_steps=3, generator=tiny.seeded(5)).images[0]
    assert distance(image_of(served.generate(seed=5)), expected) <= 1


def test_a_request_without_a_seed_learns_the_one_that_it_got(served):
    first, second = served.generate(), served.generate()
    assert first.json()["seed"] != second.json()["seed"]
    assert distance(image_of(served.generate(seed=first.json()["seed"])), image_of(first)) == 0


def test_each_image_may_have_its_seed_and_any_format(served):
    data = served.generate(n=2, seed=[7, 8], quality="hd", style="vivid", user="me", temperature=None).json()["data"]
    assert distance(decoded(data[1]["b64_json"]), image_of(served.generate(seed=8))) <= 1
    fine, coarse = (served.generate(seed=1, output_format="webp", output_compression=level) for level in (100, 0))
    assert image_of(fine).format == "WEBP" and len(coarse.content) < len(fine.content)


def test_a_form_takes_lists_and_objects_as_openais_client_writes_them(served, dense):
    mask = Image.new("L", (40, 40))
    mask.paste(255, (0, 0, 20, 40))
    options = {"guidance_interval": (0.1, 1), "t_eps": 0.9, "mask_image": mask, "num_inference_steps": 3}
    expected = dense("a fox", tiny.photo(), generator=tiny.seeded(1), **options).images[0]
    extra = {"seed": 1, "cfg_interval": [0.1, 1], "extra_params": {"t_eps": 0.9}}
    extra["mask_image"] = image_part(mask)["image_url"]["url"]
    answer = served.client.images.edit(prompt="a fox", image=PHOTO, extra_body=extra)
    assert distance(decoded(answer.data[0].b64_json), expected) <= 1
    as_json = edit(served, {"image": PHOTO, "mask_image": png(mask)}, seed=1, cfg_interval="[0.1, 1]", t_eps=0.9)
    assert distance(image_of(as_json), expected) <= 1


@pytest.mark.parametrize(
    ("config", "has_image", "size"),
    [
        ({}, False, (2720, 1536)),
        ({"aspect_ratio": "3:4", "image_size": "1.5K"}, False, (1312, 1760)),
        ({}, True, (None, None)),
        ({"dynamic_resolution": False}, True, (2720, 1536)),
        ({"height": 64, "width": 96}, True, (96, 64)),
    ],
)
def test_the_publishers_image_config_gives_its_sizes(config, has_image, size):
    usual = {"aspect_ratio": "16:9", "image_size": "2K", "seed": 42, "dynamic_resolution": True, "height": -1}
    messages = user([image_part(tiny.photo())] if has_image else "a fox")
    request = ChatRequest.from_json(json.dumps({"messages": messages, "image_config": usual | config}))
    assert (request.width, request.height, request.seed) == (*size, [42])


def test_a_thought_is_reasoning_content(served, dense, dictate):
    dictate(dense, "<think>so</think>\n\nred<|im_end|>")
    message = served.chat(reasoning_effort="low").json()["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("so", "red")

    dictate(dense, "a fox</think>")
    answer = served.chat(modalities=["image"], think=True).json()
    message = answer["choices"][0]["message"]
    assert answer["metrics"]["think_text"] == message["reasoning_content"] == "a fox"
    assert message["content"] == message["images"]
    dictate(dense, "a fox</think>")
    assert served.generate(think=True).json()["cot_output"] == "a fox</think>"


def test_hunyuans_names(hunyuan, dictate):
    options = {"height": 32, "width": 32, "num_inference_steps": 1}
    dictate(hunyuan, "a fox</recaption>" * 2)
    expected = hunyuan("a red circle", think="recaption", system_prompt="", generator=tiny.seeded(1), **options)
    with serving(hunyuan) as served:
        answer = served.generate(bot_task="recaption", use_system_prompt="None", seed=1, **options)
    assert answer.json()["data"][0]["revised_prompt"] == "a fox"
    assert distance(image_of(answer), expected.images[0]) <= 1


def test_a_stop_string_ends_the_answer_and_its_job(served, dense, dictate):
    dictate(dense, "a red fox, " * 9)
    choice = served.chat(stop="d f").json()["choices"][0]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("a re", "stop")
    served.wait_until_idle()


def test_several_choices(served, dense):
    expected = dense.generate_text(["hello"] * 2, temperature=1, max_new_tokens=5, generator=tiny.seeded(1)).texts
    answer = served.chat(n=2, temperature=1, top_k=-1, max_tokens=5, seed=1).json()
    assert [choice["message"]["content"] for choice in answer["choices"]] == expected
    assert expected[0] != expected[1]


def test_a_tiny_temperature_is_greedy(served):
    assert content_of(served.chat(temperature=1e-300)) == content_of(served.chat(temperature=0))


def test_a_users_text_stays_text(served, dense):
    def prompt_tokens(text):
        return served.chat(text, max_tokens=1).json()["usage"]["prompt_tokens"]

    assert prompt_tokens("<image>") > prompt_tokens("image")
    assert prompt_tokens("<|im_end|>") > prompt_tokens("") + 1


def test_system_messages_are_joined(served, dense):
    messages = [{"role": "system", "content": "One."}, {"role": "developer", "content": "Two."}, *user("hello")]
    expected = dense.generate_text("hello", system_prompt="One.\n\nTwo.", max_new_tokens=12).texts[0]
    assert content_of(served.chat(messages=messages)) == expected


def test_only_a_streamed_chat_generates_an_image_by_default_here(served):
    """So Open WebUI shows images, and its requests for titles still get text."""
    chunks = served.client.chat.completions.create(model="", messages=user("a fox"), stream=True)
    (images,) = [chunk.choices[0].delta.images for chunk in chunks if hasattr(chunk.choices[0].delta, "images")]
    assert decoded(images[0]).size == (32, 32)
    assert isinstance(content_of(served.chat()), str)


def test_an_image_that_the_assistant_gave_can_be_edited(served):
    first = served.chat("a fox", modalities=["image"]).json()["choices"][0]["message"]

    def follow_up(answer):
        messages = [*user("a fox"), answer, *user("make it red")]
        return decoded(content_of(served.chat(messages=messages, modalities=["image"], seed=1))[0])

    assert distance(follow_up(first), follow_up({**first, "content": ""})) == 0
    assert distance(follow_up(first), follow_up({"role": "assistant", "content": ""})) > 1


def test_an_error_in_a_stream_is_an_event(served, dense, monkeypatch):
    monkeypatch.setattr(dense.transformer.config, "max_position_embeddings", 8)
    request = {"model": "", "messages": user("a red fox " * 9), "modalities": ["text"], "stream": True}
    with pytest.raises(openai.APIError, match="reads at most 8"):
        list(served.client.chat.completions.create(**request))


def test_the_metrics_count_requests_and_tokens(served):
    names = ["requests_success_total", "requests_failure_total", "generation_tokens_total", "images_total"]
    before = [served.metric(name) for name in names]
    served.chat(max_tokens=5), served.generate(n=2), served.generate(n=0)
    assert [served.metric(name) - earlier for name, earlier in zip(names, before, strict=True)] == [2, 1, 5, 2]
    assert served.metric("e2e_request_latency_s_count") == served.metric("requests_success_total")


@pytest.fixture
def image_host():
    """Its address, and the paths that it was asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", "/photo.png")
            self.end_headers()
            self.wfile.write(PHOTO * 50 if self.path == "/large" else PHOTO)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{host.server_port}", asked
        host.shutdown()


def ask_about(served, url):
    return served.chat([image_part(url), {"type": "text", "text": "what is it"}], max_tokens=3)


def test_a_request_reads_no_file_and_fetches_no_url(served, image_host, tmp_path):
    host, asked = image_host
    file = tmp_path / "photo.png"
    file.write_bytes(PHOTO)
    for url in (str(file), file.as_uri(), f"http://{host}/photo.png"):
        by_field = [edit(served, **{name: url}) for name in ("url", "url[]", "image", "mask", "mask_image")]
        assert {error_of(answer)["code"] for answer in [ask_about(served, url), *by_field]} == {"url_not_allowed"}
    assert asked == []
    assert served.generate(model=str(tiny.CHECKPOINTS / tiny.HUNYUAN)).json()["model"] == "tiny"


def test_the_operator_can_allow_a_folder_and_a_host(dense, image_host, tmp_path):
    host, asked = image_host
    allowed = tmp_path / "allowed"
    allowed.mkdir()
    for folder in (allowed, tmp_path):
        (folder / "photo.png").write_bytes(PHOTO)
    (allowed / "link.png").symlink_to(tmp_path / "photo.png")
    with serving(dense, LIMITS, image_folders=(allowed,), image_hosts=(host,)) as served:
        expected = content_of(ask_about(served, tiny.photo()))
        for url in ((allowed / "photo.png").as_uri(), f"http://{host}/photo.png"):
            assert content_of(ask_about(served, url)) == expected
        other_name = host.replace("127.0.0.1", "localhost")
        for url in (f"{allowed.as_uri()}/../photo.png", (allowed / "link.png").as_uri(), f"http://{other_name}/"):
            assert error_of(ask_about(served, url))["code"] == "url_not_allowed"
        assert "cannot be read" in error_of(ask_about(served, (allowed / "absent.png").as_uri()))["message"]
        assert "302" in error_of(ask_about(served, f"http://{host}/moved"))["message"]
        error_of(ask_about(served, f"http://{host}/large"), 413)
    assert asked == ["/photo.png", "/moved", "/large"]
