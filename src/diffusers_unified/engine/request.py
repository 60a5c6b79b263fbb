"""The inputs that every task has, read and checked: the prompts, their images and the system prompt."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from PIL import Image

from .arguments import one_of, warn
from .conversation import Conversation, check_text, parse_prompts
from .image_input import as_image_list, load_image
from .params import GenerationParams, Task, Think


@dataclass(frozen=True, kw_only=True)
class InputRules:
    """What a family takes."""

    think_modes: tuple[Think, ...] = (False,)
    max_images: int = 0  # in one prompt
    composites_transparency: bool = True  # on white; otherwise the model sees the colours under it


@dataclass(frozen=True)
class Request:
    task: Task
    conversations: list[Conversation]
    images: list[Image.Image]  # of all conversations
    think: Think
    system: str
    negative_prompt: str

    @property
    def aspect(self) -> float:
        """Height / width of the first image, which an edit keeps."""
        references = self.conversations[0].images
        if not references:
            return 1.0
        first = self.images[references[0].index]
        return first.height / first.width

    def each(self) -> list["Request"]:
        """A request for each conversation."""
        return [replace(self, conversations=[conversation]) for conversation in self.conversations]

    def warn_outside(self, vocabulary: str) -> None:
        """For a model that knows only the words of `vocabulary`."""
        known = set(vocabulary.split())
        texts = [conversation.user_text for conversation in self.conversations]
        words = dict.fromkeys(split_words(" ".join([*texts, self.negative_prompt])))
        unknown = [repr(word) for word in words if word not in known]
        if unknown:
            listed = sorted({word.lower() for word in known if word.isalpha()})
            warn(
                f"{', '.join(unknown[:8])}: outside the vocabulary of this toy model, so expect nonsense. "
                f"It knows only: {' '.join(listed)}"
            )


def read_request(
    params: GenerationParams,
    think: Think,
    rules: InputRules,
    family_name: str,
    default_system_prompt: Callable[[Task, Think], str],
) -> Request:
    """`default_system_prompt` may download, so it is called only if a conversation needs it."""
    one_of(think, "think", rules.think_modes)
    given_images = as_image_list(params.image)
    conversations, images_in_messages = parse_prompts(params.prompt, len(given_images))
    counts = {len(conversation.images) for conversation in conversations}
    if max(counts) > rules.max_images:
        raise ValueError(f"A prompt has {max(counts)} images, but {family_name} takes at most {rules.max_images}.")
    if params.task is not Task.TEXT and 0 in counts and len(counts) > 1:
        raise ValueError("Some prompts have images and some have none. Make one call to edit and one to draw.")

    system = params.system_prompt
    have_system_message = [conversation.system is not None for conversation in conversations]
    if system is not None and any(have_system_message):
        raise ValueError("There is both a `system_prompt` and a system message. Remove one of them.")
    if system is None:
        system = "" if all(have_system_message) else default_system_prompt(params.task, think)
    negative_prompt = "" if params.negative_prompt is None else params.negative_prompt
    return Request(
        task=params.task,
        conversations=conversations,
        images=[load_image(source, rules.composites_transparency) for source in given_images + images_in_messages],
        think=think,
        system=check_text(system, "`system_prompt`"),
        negative_prompt=check_text(negative_prompt, "`negative_prompt`"),
    )


def split_words(text: str) -> list[str]:
    return re.findall(r"\w+|[^\w\s]", text)
