"""Conversations about images, in which the image changes. A question is always about the latest one."""

import random
from dataclasses import dataclass, replace

from . import language
from .language import Question
from .scenes import Scene, random_scene
from .views import View, random_view


@dataclass(frozen=True)
class Exchange:
    question: Question
    view: View | None = None  # the latest image
    attached: bool = False  # whether the image comes with this question
    image_last: bool = False  # after the question's text, as many clients of a server send it
    think: bool = False
    alternatives: tuple[Question, ...] = ()  # also taught in this place, but left out of the history

    def messages(self) -> list[dict[str, object]]:
        """The question and its answer. An image is a placeholder for one of the call's images."""
        content = [{"type": "text", "text": self.question.text}]
        if self.attached:
            content.insert(int(self.image_last), {"type": "image"})
        return [{"role": "user", "content": content}, {"role": "assistant", "content": self.question.answer}]


def random_chat(rng: random.Random) -> list[Exchange]:
    """Never with a held-out shape."""
    chat = [Exchange(language.small_talk(rng))] if rng.random() < 0.15 else []
    image_last = rng.random() < 0.15
    scene = None
    for _ in range(rng.choices([1, 2, 3, 4], [0.35, 0.5, 0.12, 0.03])[0]):
        scene = _next_scene(rng, scene)
        view = random_view(rng, scene)
        for index in range(rng.choice([1, 1, 1, 1, 2, 2, 3, 5])):
            question = language.question(rng, scene)
            if index == 0 and chat:
                question = _ask_again(rng, scene, chat[-1].question) or question
            if rng.random() < 0.01:
                question = Question(rng.choice(language.GREETINGS), language.INTRODUCTION)
            can_fork = (index == 0 and not image_last) or (rng.random() < 0.25 and index > 0)
            alternatives = _about_each_shape(rng, scene) if can_fork else ()
            chat.append(Exchange(question, view, index == 0, image_last, alternatives=alternatives))
    return [replace(exchange, think=rng.random() < 0.06) for exchange in chat]


def _next_scene(rng: random.Random, last: Scene | None) -> Scene:
    """Often an edit of the last one, which is the hardest to tell from it."""
    while True:
        if last and rng.random() < 0.4:
            _, scene = language.edit(rng, last)
        else:
            scene = random_scene(rng, single_share=0.15)
        if not scene.held_out:
            return scene


def _about_each_shape(rng: random.Random, scene: Scene) -> tuple[Question, ...]:
    """Questions that name a colour or a form. Side by side, they teach far sooner that this word picks the shape."""
    if len(scene.shapes) < 2:
        return ()
    questions = []
    for shape in scene.shapes:
        tried = [language.question_about(rng, scene, shape) for _ in range(8)]
        naming = [question for question in tried if shape.colour in question.text or shape.form in question.text]
        questions += list({question.answer: question for question in naming}.values())
    return tuple(questions)


def _ask_again(rng: random.Random, scene: Scene, last: Question) -> Question | None:
    """The same words about a new image, so that copying the last answer does not pay."""
    for _ in range(10):
        question = language.question(rng, scene)
        if question.text.lower().rstrip("?.") == last.text.lower().rstrip("?."):
            return question
    return None
