"""The unified models through transformers' `generate`, `forward` and `Trainer`. The reference is `generate_text`."""

import copy
import json
from functools import cache
from unittest import mock

import peft
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy
from transformers import AutoModelForImageTextToText, AutoProcessor, DynamicCache

from diffusers_unified import chunked_lm_loss, enable_sparse_attention, streaming_stats
from tests import tiny
from tests.marks import thumbnail_vae

pytestmark = thumbnail_vae

SYSTEM = {"role": "system", "content": "Answer."}
GREEDY = {"max_new_tokens": 5, "do_sample": False}
CASES = tiny.ROOT / "tests" / "data" / "cases"
TEXT_CASES = [file.parent.name for file in sorted(CASES.glob("*/case.json")) if "generate_text" in file.read_text()]
BUDGETS = {"sensenova": "1MB", "hunyuan": "1500KB"}


def chat(text, *images):
    content = [{"type": "image", "image": image} for image in images]
    return [SYSTEM, {"role": "user", "content": [*content, {"type": "text", "text": text}]}]


CHATS = [chat("name a red dog"), chat("compare", tiny.photo(64, 32), tiny.photo(seed=1)), chat("why", tiny.photo())]


def load_model(path, **options):
    return AutoModelForImageTextToText.from_pretrained(path, dtype=torch.float32, **options)


@cache
def model_of(name):
    return load_model(tiny.CHECKPOINTS / name)


@cache
def processor_of(name):
    small = {"min_pixels": 32**2, "max_pixels": 64**2} if name == tiny.SENSENOVA else {"system_prompt": ""}
    return AutoProcessor.from_pretrained(tiny.CHECKPOINTS / name, **small)


@cache
def answers_of(name):
    return tiny.load(name).generate_text(CHATS, **GREEDY).token_ids


def encode(processor, chats, **options):
    options = {"add_generation_prompt": True, "padding": True, **options}
    return processor.apply_chat_template(chats, tokenize=True, return_dict=True, return_tensors="pt", **options)


def answer(model, inputs, **options):
    rows = model.generate(**inputs, **GREEDY | options)[:, inputs["input_ids"].shape[1] :].tolist()
    stop = model.generation_config.eos_token_id
    return [row[: row.index(stop)] if stop in row else row for row in rows]


@pytest.mark.parametrize("streamed", [False, True], ids=["resident", "streamed"])
@pytest.mark.parametrize("case_name", TEXT_CASES)
def test_generate_gives_the_tokens_of_the_publishers_code(case_name, streamed):
    case = json.loads((CASES / case_name / "case.json").read_text())
    arguments = case["arguments"]
    path = tiny.CHECKPOINTS / case["checkpoint"]
    model = load_model(path, max_memory={"cpu": BUDGETS[case_name.split("-")[0]]} if streamed else None)
    messages = chat(arguments["prompt"], *(CASES / case_name / file for file in arguments.get("image", [])))
    messages[0] = {"role": "system", "content": arguments.get("system_prompt", "")}
    inputs = encode(AutoProcessor.from_pretrained(path), messages, think=arguments.get("think", False))
    assert answer(model, inputs, max_new_tokens=arguments["max_new_tokens"]) == case["expect"]["token_ids"]
    assert (streaming_stats(model).bytes_read > 0) == streamed


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_with_images_gives_the_pipelines_answers(name, side):
    inputs = encode(processor_of(name), CHATS, padding_side=side)
    assert not inputs["attention_mask"].all()
    assert answer(model_of(name), inputs) == answers_of(name)


def test_the_pipelines_transformer_reads_images_also_when_offloaded(name, pipe):
    pipe.enable_sequential_cpu_offload(device="cpu")
    assert answer(pipe.transformer, encode(processor_of(name), CHATS[2])) == answers_of(name)[2:]


def test_beams_and_speculation_agree_with_search_that_has_no_cache(name):
    model = model_of(name)
    inputs = encode(
        processor_of(name), [CHATS[0], chat("why")] if name == tiny.HUNYUAN else CHATS[::2], padding_side="left"
    )
    beams = {"num_beams": 3, "num_return_sequences": 2}
    assert answer(model, inputs, **beams) == answer(model, inputs, **beams, use_cache=False)

    single = encode(processor_of(name), CHATS[0])
    draft = copy.deepcopy(model)
    draft.get_output_embeddings().weight.data[::2] = 0  # so that some of its guesses are rejected
    for options in ({"assistant_model": draft}, {"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 4}):
        assert answer(model, single, **options) == answers_of(name)[:1]


def test_streamers_logits_processors_and_stopping_criteria(name):
    model = model_of(name)
    inputs = encode(processor_of(name), CHATS[0])
    right = answers_of(name)[0]
    streamer = mock.Mock()
    stop = transformers.MaxLengthCriteria(inputs["input_ids"].shape[1] + 2)
    assert answer(model, inputs, streamer=streamer, stopping_criteria=[stop]) == [right[:2]]
    assert [call.args[0].item() for call in streamer.put.call_args_list[1:]] == right[:2]
    streamer.end.assert_called_once()
    ban = transformers.SuppressTokensLogitsProcessor(right[:1])
    assert right[0] not in answer(model, inputs, logits_processor=[ban])[0]


def test_a_cache_goes_on_from_where_it_stopped(name):
    model = model_of(name)
    inputs = encode(processor_of(name), CHATS[2])
    past = DynamicCache()
    first = model.generate(**inputs, past_key_values=past, max_new_tokens=2, do_sample=False)
    both = model.generate(first, past_key_values=copy.deepcopy(past), max_new_tokens=3, do_sample=False)
    assert both[:, inputs["input_ids"].shape[1] :].tolist() == answers_of(name)[2:]
    assert past.get_seq_length() == first.shape[1] - 1


@pytest.mark.parametrize("seed", range(3))
def test_logits_do_not_depend_on_padding_or_on_how_a_text_is_cut(name, seed):
    model = model_of(name)
    generator = tiny.seeded(seed)
    input_ids = torch.randint(300, (3, 9), generator=generator)
    mask = torch.rand(3, 9, generator=generator) > 0.3
    past = DynamicCache()
    parts = [model(input_ids[:, end - 3 : end], mask[:, :end], past_key_values=past).logits for end in (3, 6, 9)]
    for ids, is_token, logits in zip(input_ids, mask, torch.cat(parts, dim=1), strict=True):
        alone = model(ids[is_token][None], output_hidden_states=True)
        tiny.assert_same(logits[is_token], alone.logits[0])
        tiny.assert_same(model.get_output_embeddings()(alone.hidden_states[-1]), alone.logits)
    assert torch.autograd.grad(parts[-1].sum() + parts[0].sum(), model.get_input_embeddings().weight)[0].any()


def examples(name, chats):
    conversations = [[*messages, {"role": "assistant", "content": "a red dog"}] for messages in chats]
    inputs = encode(processor_of(name), conversations, add_generation_prompt=False, return_assistant_tokens_mask=True)
    inputs["labels"] = inputs["input_ids"].where(inputs.pop("assistant_masks") == 1, -100)
    return inputs


def test_the_loss_is_that_of_the_tokens_that_generate_scores(name):
    model = model_of(name)
    inputs = encode(processor_of(name), CHATS[2])
    output = model.generate(**inputs, **GREEDY, return_dict_in_generate=True, output_logits=True)
    start = inputs["input_ids"].shape[1]
    labels = output.sequences.clone()
    labels[:, :start] = -100
    inputs["input_ids"] = output.sequences
    inputs["attention_mask"] = torch.ones_like(labels)
    inputs["mm_token_type_ids"] = torch.nn.functional.pad(inputs["mm_token_type_ids"], (0, len(output.logits)))
    tiny.assert_same(model(**inputs, labels=labels).loss, cross_entropy(torch.cat(output.logits), labels[0, start:]))


def test_trainer_takes_the_step_of_sgd_and_its_checkpoint_loads(name, tmp_path):
    model = load_model(tiny.CHECKPOINTS / name)
    by_hand = copy.deepcopy(model)
    inputs = examples(name, CHATS[::2])
    cross_entropy(by_hand(**inputs).logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten()).backward()
    assert by_hand.get_input_embeddings().weight.grad.abs().max() > 1e-2
    torch.optim.SGD(by_hand.parameters(), lr=0.1).step()

    settings = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "use_cpu": True}
    arguments = transformers.TrainingArguments(tmp_path, report_to="none", gradient_checkpointing=True, **settings)
    processor = processor_of(name)
    trainer = transformers.Trainer(model, arguments, lambda _: inputs, [{}], processing_class=processor)
    trainer.train()
    tiny.assert_same(model.state_dict(), by_hand.state_dict())

    saved = tmp_path / "checkpoint-1"
    reloaded = load_model(saved)
    tiny.assert_same(reloaded.state_dict(), model.state_dict(), atol=0)
    streamed = load_model(saved, max_memory={"cpu": BUDGETS[name.split("-")[0]]})
    right = answer(model.eval(), encode(processor, CHATS[2]))
    assert answer(streamed, encode(AutoProcessor.from_pretrained(saved), CHATS[2])) == right


def test_a_peft_adapter_trains_on_a_streamed_model_and_loads_by_its_folder(name, tmp_path):
    model = load_model(tiny.CHECKPOINTS / name, max_memory={"cpu": BUDGETS[name.split("-")[0]]})
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["o_proj"], task_type="CAUSAL_LM"))
    inputs = examples(name, CHATS[:1])
    before = adapted(**inputs).loss
    before.backward()
    torch.optim.SGD([weight for weight in adapted.parameters() if weight.requires_grad], lr=0.05).step()
    after = adapted(**inputs).loss
    assert after < before
    adapted.save_pretrained(tmp_path)
    reloaded = load_model(tmp_path)
    tiny.assert_same(reloaded(**inputs).loss, after)
    question = encode(processor_of(name), CHATS[0])
    assert answer(adapted, question) == answer(reloaded, question)


@pytest.mark.parametrize("options", [{"dtype": torch.bfloat16}, {"quantization_config": "int8"}], ids=str)
def test_other_precisions_give_the_pipelines_answer(name, options):
    model = AutoModelForImageTextToText.from_pretrained(tiny.CHECKPOINTS / name, **{"dtype": torch.float32, **options})
    inputs = encode(processor_of(name), CHATS[0])
    assert answer(model, inputs) == tiny.load(name, **options).generate_text(CHATS[0], **GREEDY).token_ids


def test_sparse_attention_sees_these_passes(name, pipe):
    input_ids = torch.randint(300, (1, 400), generator=tiny.seeded())
    with torch.no_grad():
        dense = pipe.transformer(input_ids).logits
        enable_sparse_attention(pipe, "a-shape", min_length=64, sink=64, window=64)
        tiny.assert_different(pipe.transformer(input_ids).logits, dense)


def test_a_saved_pipeline_opens_from_the_hub_with_its_sampling_defaults(name, pipe, tmp_path, hub):
    pipe.register_to_config(system_prompt="", text_sampling={"do_sample": True, "temperature": 0.5})
    pipe.save_pretrained(tmp_path)
    hub.publish("owner/text-" + name, tmp_path)
    model = load_model("owner/text-" + name, subfolder="transformer")
    inputs = encode(AutoProcessor.from_pretrained("owner/text-" + name, subfolder="transformer"), CHATS[2])
    assert answer(model, inputs) == answers_of(name)[2:]
    assert (model.generation_config.do_sample, model.generation_config.temperature) == (True, 0.5)


def test_transformers_pipeline(name, pipe, tmp_path):
    pipe.register_to_config(system_prompt="")
    pipe.save_pretrained(tmp_path)
    asker = transformers.pipeline("image-text-to-text", model=str(tmp_path), dtype=torch.float32)
    right = processor_of(name).batch_decode(answers_of(name)[1:], skip_special_tokens=True)
    found = asker(text=CHATS[1:], max_new_tokens=5, return_full_text=False, batch_size=2)
    assert [outputs[0]["generated_text"] for outputs in found] == right


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cache_implementation": "static"}, "cache_implementation"),
        ({"past_key_values": DynamicCache([(torch.ones(1, 1, 1, 2),) * 2])}, "not filled by a unified model"),
        ({"output_attentions": True, "return_dict_in_generate": True}, "output_attentions"),
        ({"mm_token_type_ids": None}, "mm_token_type_ids"),
        ({"pixel_values": None}, "pixel_values"),
        ({"prefill_chunk_size": 1}, "prefill_chunk_size"),
        ({"max_new_tokenz": 1}, "max_new_tokenz"),
    ],
)
def test_what_generate_cannot_do_is_refused_by_name(options, cause):
    inputs = encode(processor_of(tiny.SENSENOVA), chat("why", tiny.photo(64, 64)))
    with pytest.raises((TypeError, ValueError), match=cause):
        model_of(tiny.SENSENOVA).generate(**{**inputs, **GREEDY, **options})


def test_the_chunked_loss_is_refused():
    input_ids = torch.tensor([[5, 6, 7, 8]])
    with pytest.raises(ValueError, match="Call the model with `labels`"):
        chunked_lm_loss(model_of(tiny.SENSENOVA), input_ids=input_ids, labels=input_ids)


def test_packed_positions_are_refused():
    model = model_of(tiny.SENSENOVA)
    input_ids = torch.tensor([[5, 6, 7, 8]])
    tiny.assert_same(model(input_ids, position_ids=torch.arange(4)[None]).logits, model(input_ids).logits)
    with pytest.raises(ValueError, match="position_ids"):
        model(input_ids, position_ids=torch.tensor([[0, 1, 0, 1]]))


def test_a_keyword_changes_the_config_or_is_refused():
    model = load_model(tiny.CHECKPOINTS / tiny.SENSENOVA, max_position_embeddings=3)
    with pytest.raises(ValueError, match="at most 3"):
        model(torch.tensor([[5, 6, 7, 8]]))
    for options in ({"max_memroy": 1}, {"attn_implementation": "flash_attention_2"}):
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            load_model(tiny.CHECKPOINTS / tiny.SENSENOVA, **options)
