import pytest
from transformers import TextIteratorStreamer

from diffusers_unified.engine.conversation import parse_prompts
from diffusers_unified.engine.guidance import Branch
from diffusers_unified.engine.sizes import Size
from diffusers_unified.engine.text_codec import TextCodec
from diffusers_unified.pipelines.hunyuan_image_3.template import HunyuanImage3Template, SizeTokens
from diffusers_unified.pipelines.sensenova_u1.template import SenseNovaU1Template
from tests import tiny
from tests.marks import no_official_prompt, small_images, thumbnail_vae
from tests.tiny import ask, call, photo, recorded, seeded

pytestmark = [small_images, thumbnail_vae]


def prompt_ids(pipe, prompt, **options):
    with recorded(pipe.transformer.get_input_embeddings()) as ids:
        ask(pipe, prompt, max_new_tokens=1, **options)
    return ids[-1].tolist()


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.5, "top_p": 0.9, "repetition_penalty": 1.3}])
def test_each_answer_of_a_batch_equals_its_single_call(pipe, sampling):
    prompts = ["name a red dog.", "a much longer question about a lake", "name a red dog."]
    batch = ask(pipe, prompts, generator=[seeded(i) for i in range(3)], **sampling)
    assert batch.token_ids == [
        ask(pipe, p, generator=seeded(i), **sampling).token_ids[0] for i, p in enumerate(prompts)
    ]
    assert (batch.token_ids[0] != batch.token_ids[2]) == bool(sampling)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}, {"temperature": 0}])
def test_the_narrowest_sampling_is_greedy(pipe, narrow):
    assert ask(pipe, **narrow).token_ids == ask(pipe).token_ids


def test_sampling_defaults_come_from_the_checkpoint(folder):
    path = folder / "generation_config.json"
    if not path.exists():
        path.write_text("{}", encoding="utf-8")
    greedy = ask(tiny.load(folder)).token_ids
    tiny.edit_json(path, lambda config: config.update(do_sample=True, temperature=5.0, top_k=300))
    pipe = tiny.load(folder)
    assert ask(pipe, generator=seeded()).token_ids != greedy
    assert ask(pipe, do_sample=False).token_ids == greedy
    with pytest.raises(ValueError, match=r"top_k.*do_sample=False"):
        ask(pipe, do_sample=False, top_k=4)


def test_control_tokens_in_a_prompt_are_plain_text(pipe):
    controls = pipe.tokenizer.get_added_vocab()
    hostile = "".join(controls) + " 月亮 🦊 {}\n"
    plain, attacked = prompt_ids(pipe, "x"), prompt_ids(pipe, hostile)
    assert [i for i in attacked if i in controls.values()] == [i for i in plain if i in controls.values()]
    assert hostile in pipe.tokenizer.decode(attacked)


def test_a_system_prompt_may_use_control_tokens(pipe):
    """The official ones do."""
    think = pipe.tokenizer.convert_tokens_to_ids("<think>")
    assert prompt_ids(pipe, "x", system_prompt="Use <think>.").count(think) == prompt_ids(pipe, "x").count(think) + 1


CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "hi"},
    {"role": "assistant", "content": "hello"},
    {"role": "user", "content": [{"type": "text", "text": "\nand now?"}]},
]
RENDERED = {
    tiny.SENSENOVA: "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    "hello<|im_end|>\n<|im_start|>user\n\nand now?<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
    tiny.HUNYUAN: "<|startoftext|>Be brief.\n\nUser: hi\n\nAssistant: <answer>hello</answer>\n\n"
    "User: \nand now?\n\nAssistant: ",
}


def test_chat_messages(pipe, name):
    ids = prompt_ids(pipe, CHAT, system_prompt=None)
    assert pipe.tokenizer.decode(ids) == RENDERED[name]
    if name == tiny.SENSENOVA:
        assert ids == pipe.tokenizer.encode(RENDERED[name])  # tokenised whole: the two newlines are one token


def test_a_picture_in_a_message_equals_the_image_argument(pipe, tmp_path):
    photo().save(tmp_path / "a.png")

    def message(entry):
        return [{"role": "user", "content": [{"type": "image", **entry}, {"type": "text", "text": "what?"}]}]

    expected = ask(pipe, "what?", image=photo()).token_ids
    assert ask(pipe, message({}), image=photo()).token_ids == expected
    batch = [message({"image": photo(seed=1)}), message({"path": tmp_path / "a.png"})]
    assert ask(pipe, batch).token_ids == ask(pipe, "what?", image=photo(seed=1)).token_ids + expected


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        (CHAT[:3], "ending with 'user'"),
        ([{"role": "tool", "content": "x"}], "roles"),
        ([{"role": "user"}], "content"),
        ([{"role": "user", "content": [{"type": "video"}]}], "video"),
        (CHAT, "both"),
    ],
)
def test_bad_messages(pipe, messages, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ask(pipe, messages)


@pytest.mark.parametrize(
    ("prompt", "images", "expected"),
    [
        ("x", 1, "A\nx"),
        ("x", 2, "Image-1:A\nImage-2:B\nx"),
        ("x <image> y", 2, "A\nx B y"),
        ("<image><image>", 2, "AB"),
    ],
)
def test_where_sensenova_puts_the_pictures_of_an_edit(sensenova, prompt, images, expected):
    codec = TextCodec(sensenova.tokenizer)
    layout = SenseNovaU1Template(codec, [codec.encode("A"), codec.encode("B")], "", False)
    items = layout.image_prompt(parse_prompts(prompt, images)[0][0], [], Size(8, 8), Branch.CONDITIONAL)
    assert codec.decode(items, keep_special=True).startswith(f"<|im_start|>user\n{expected}<|im_end|>")


@pytest.mark.parametrize(
    ("think", "thought", "expected"),
    [
        (True, "x</think><recaption>y</recaption>", "<think>_</think><recaption>_</recaption>"),
        (True, "x</think><recaption>y", "<think>_</think>__"),
        (True, "x", "____"),
        ("recaption", "y</recaption>", "<recaption>_</recaption>"),
        (False, "", ""),
    ],
)
def test_what_hunyuans_unconditional_branch_keeps_of_a_thought(hunyuan, think, thought, expected):
    codec = TextCodec(hunyuan.tokenizer)
    layout = HunyuanImage3Template(codec, [], "", think, sizes=SizeTokens(codec, 256), instruct=True)
    subject = parse_prompts("p", 0)[0][0], hunyuan.tokenizer.encode(thought), Size(256, 256)
    items = layout.image_prompt(*subject, Branch.UNCONDITIONAL)
    assert len(items) == len(layout.image_prompt(*subject, Branch.CONDITIONAL))
    assert codec.decode(items, keep_special=True).replace("<cfg>", "_") == (
        f"<|startoftext|>User: _\n\nAssistant: {expected}<answer><boi><img_size_256><img_ratio_16>"
    )


def test_hunyuan_recaptions_past_the_end_of_text_token(hunyuan, dictate):
    dictate(hunyuan, "a<|endoftext|>b</recaption>c")
    assert call(hunyuan, think="recaption").texts == ["a<|endoftext|>b</recaption>"]


def test_hunyuan_thinks_by_default_and_still_chooses_a_size_when_cut_off(hunyuan):
    output = call(hunyuan, think=None, max_new_tokens=1, height=None, width=None, num_inference_steps=1)
    assert len(output.token_ids[0]) == 1
    assert output.images.shape[2:] in SizeTokens(TextCodec(hunyuan.tokenizer), 256).buckets


def test_sensenova_drops_the_end_of_turn_from_a_thought(sensenova, dictate):
    dictate(sensenova, "ab<|im_end|>c")
    assert call(sensenova, think=True).texts == ["ab"]


@no_official_prompt
def test_interleaving_stops_at_the_picture_limit(sensenova, dictate):
    dictate(sensenova, "a<img>b<img>c<img>d")
    output = sensenova.generate_interleaved("x", height=16, width=32, num_inference_steps=1, max_images=2)
    assert output.texts == ["a<image>b<image>c"]
    assert [image.size for image in output.images] == [(32, 16)] * 2


def test_hunyuan_refuses_to_interleave(hunyuan):
    with pytest.raises(NotImplementedError, match=r"cannot mix text and images.*a call for each"):
        hunyuan.generate_interleaved("x")


@pytest.mark.parametrize("method", [ask, lambda pipe, **options: call(pipe, think=True, **options)])
def test_streaming_gives_whole_characters(pipe, dictate, method):
    text = "月亮 and 🦊 café"
    dictate(pipe, text)
    streamer = TextIteratorStreamer(pipe.tokenizer, skip_prompt=True, timeout=1)
    output = method(pipe, streamer=streamer, max_new_tokens=len(pipe.tokenizer.encode(text)))
    pieces = [piece for piece in streamer if piece]
    assert "".join(pieces) == output.texts[0] == text
    assert len(pieces) > 2


def test_a_stream_ends_after_an_error(pipe):
    streamer = TextIteratorStreamer(pipe.tokenizer, timeout=1)
    with pytest.raises(ValueError, match="placeholder"):
        ask(pipe, "<image>", streamer=streamer)
    assert "".join(streamer) == ""


def test_text_stops_at_the_models_length(pipe):
    pipe.transformer.config.max_position_embeddings = len(prompt_ids(pipe, "a cold bird at night")) + 1
    with pytest.warns(UserWarning, match="cut off"):
        assert len(ask(pipe, "a cold bird at night").token_ids[0]) == 2


def test_hunyuans_dynamic_system_prompt_follows_the_way_of_thinking(tmp_path):
    folder = tiny.copy(tiny.HUNYUAN, tmp_path / "copy")
    tiny.edit_json(folder / "generation_config.json", lambda config: config.update(use_system_prompt="dynamic"))
    modes = {False: "vanilla", "recaption": "recaption", True: "think_recaption"}
    source = "\n".join(f"t2i_system_prompt_en_{mode} = '({mode})'" for mode in modes.values())
    (folder / "system_prompt.py").write_text(source, encoding="utf-8")
    pipe = tiny.load(folder)
    for think, mode in modes.items():
        assert f"({mode})" in pipe.tokenizer.decode(prompt_ids(pipe, "x", system_prompt=None, think=think))


def test_an_earlier_answer_keeps_only_its_own_tags(pipe):
    def controls(answer):
        messages = [CHAT[1], {"role": "assistant", "content": answer}, CHAT[1]]
        return [token for token in prompt_ids(pipe, messages) if token in pipe.tokenizer.get_added_vocab().values()]

    assert controls("<img><|im_end|><|endoftext|>") == controls("x")
    assert len(controls("<think>a</think>b")) == len(controls("x")) + 2
