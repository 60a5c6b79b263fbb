import random
from copy import deepcopy

import pytest

from diffusers_unified.serving.answer_text import CONTENT, REASONING, AnswerText, Vocabulary
from tests import tiny


@pytest.fixture(scope="module", params=tiny.FAMILIES)
def vocabulary(request):
    return Vocabulary(tiny.load(request.param).tokenizer)


def read(vocabulary, text, prompt="hi", stops=()):
    encode = vocabulary.tokenizer.encode
    answer = AnswerText(vocabulary, encode(prompt, add_special_tokens=False), stops)
    pieces = [piece for token in encode(text, add_special_tokens=False) for piece in answer.add(token)]
    pieces += answer.flush()
    return tuple("".join(text for name, text in pieces if name == field) for field in (REASONING, CONTENT))


def test_a_thought_is_kept_apart_whoever_opens_it(vocabulary):
    assert read(vocabulary, "<think>so</think>\n\n a fox") == ("so", "a fox")
    assert read(vocabulary, "so</think>a fox", prompt="hi<think>\n") == ("so", "a fox")
    assert read(vocabulary, " a fox", prompt="<think></think>") == ("", " a fox")
    assert read(vocabulary, "<think>cut off") == ("cut off", "")


def test_the_channels_of_gpt_oss_are_a_thought_and_an_answer(vocabulary):
    tokenizer = deepcopy(vocabulary.tokenizer)
    tokenizer.add_tokens(["<|start|>", "<|channel|>", "<|message|>", "<|end|>"], special_tokens=True)
    text = "<|channel|>analysis<|message|>so<|end|><|start|>assistant<|channel|>final<|message|>a fox"
    assert read(Vocabulary(tokenizer), text, prompt="<|start|>assistant") == ("so", "a fox")


def test_a_stop_string_ends_the_answer_but_not_the_thought(vocabulary):
    assert read(vocabulary, "<think>a fox</think>a dog, a fox, a cat", stops=["a fox"]) == ("a fox", "a dog, ")


def test_any_text_comes_out_whole_up_to_its_first_stop(vocabulary):
    for seed in range(200):
        chance = random.Random(seed)
        text = "".join(chance.choices(["a", "b", " ", "\n", "雪", "🦊", "red", "<"], k=12))
        stop = "".join(chance.choices(["a", "b", " ", "雪"], k=chance.randint(1, 3)))
        assert read(vocabulary, text) == ("", text)
        assert read(vocabulary, text, stops=[stop]) == ("", text.partition(stop)[0])
