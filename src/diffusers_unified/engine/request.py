"""The inputs that every task has, read and checked: the prompts, their images and the system prompt."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from PIL import Image

from .arguments import one_of, warn
from .conversation import Conversation, ImageRef, check_text, parse_prompts, split_batch
from .image_input import as_image_list, load_image
from .input_room import admit_inputs
from .masks import load_masks
from .params import GenerationParams, Task, Think
from .repainting import StartImage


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
    images: list[Image.Image]  # that the model is shown, of all conversations
    think: Think
    system: str
    negative_prompt: str  # unless a conversation has its own
    starts: list[StartImage] = field(default_factory=list)  # in image to image, one for each conversation

    @property
    def negative_text(self) -> str:
        """All the negative prompts together."""
        texts = [self.negative_prompt, *(conversation.negative_prompt for conversation in self.conversations)]
        return " ".join(filter(None, texts))

    @property
    def aspect(self) -> float:
        """Height / width of the first image, which an edit keeps."""
        if self.starts:
            return self.starts[0].image.height / self.starts[0].image.width
        references = self.conversations[0].images
        if not references:
            return 1.0
        first = self.images[references[0].index]
        return first.height / first.width

    def each(self) -> list["Request"]:
        """A request for each conversation."""
        requests = []
        for index, conversation in enumerate(self.conversations):
            requests.append(replace(self, conversations=[conversation], starts=self.starts[index : index + 1]))
        return requests

    def warn_outside(self, vocabulary: str) -> None:
        """For a model that knows only the words of `vocabulary`."""
        known = set(vocabulary.split())
        texts = [conversation.user_text for conversation in self.conversations]
        words = dict.fromkeys(split_words(" ".join([*texts, self.negative_text])))
        unknown = [repr(word) for word in words if word not in known]
        if unknown:
            listed = sorted({word.lower() for word in known if word.isalpha()})
            warn(
                f"{', '.join(unknown[:8])}: outside the vocabulary of this toy model, so expect nonsense. "
                f"Name a real model with -m or in from_pretrained. The toy knows only: {' '.join(listed)}"
            )


def read_request(
    params: GenerationParams,
    think: Think,
    can_edit: bool,
    rules: InputRules,
    family_name: str,
    default_system_prompt: Callable[[Task, Think], str],
) -> Request:
    """`default_system_prompt` may download, so it is called only if a conversation needs it."""
    one_of(think, "think", rules.think_modes)
    shows_images = _shows_images(params, can_edit)
    conversations, sources = _read_conversations(params, shows_images)
    counts = {len(conversation.images) for conversation in conversations}
    if shows_images and max(counts) > rules.max_images:
        raise ValueError(f"A prompt has {max(counts)} images, but {family_name} takes at most {rules.max_images}.")
    if params.task is not Task.TEXT and 0 in counts and len(counts) > 1:
        raise ValueError("Some prompts have images and some have none. Make one call to edit and one for the rest.")

    system = params.system_prompt
    have_system_message = [conversation.system is not None for conversation in conversations]
    if system is not None and any(have_system_message):
        raise ValueError("There is both a `system_prompt` and a system message. Remove one of them.")
    if system is None:
        system = "" if all(have_system_message) else default_system_prompt(params.task, think)
    system = check_text(system, "`system_prompt`")
    conversations, negative_prompt = _read_negative_prompts(params.negative_prompt, conversations)

    admit_inputs(sources)
    images = [load_image(source, rules.composites_transparency) for source in sources]
    starts = _read_starts(params, conversations, images) if params.starts_from_image else []
    if not shows_images:
        conversations = [_without_image(conversation) for conversation in conversations]
        images = []
    return Request(params.task, conversations, images, think, system, negative_prompt, starts)


def _shows_images(params: GenerationParams, can_edit: bool) -> bool:
    """Whether the input images are part of the prompt, or only what the denoising starts from."""
    one_of(params.edit, "edit", (None, True, False))
    if params.edit is None:
        return can_edit or not params.starts_from_image
    if not params.edit and not params.starts_from_image:
        raise ValueError("With edit=False the model is not shown the image. Also give `strength` or `mask_image`.")
    return params.edit


def _read_conversations(params: GenerationParams, shows_images: bool) -> tuple[list[Conversation], list[object]]:
    """And all the images that they refer to."""
    prompts = split_batch(params.prompt)
    given = as_image_list(params.image)
    is_nested = any(isinstance(entry, list | tuple) for entry in given)
    may_be_pairs = params.starts_from_image and len(given) == len(prompts) > 1
    if not is_nested and not (may_be_pairs and not shows_images):
        if may_be_pairs:
            warn(
                "Every prompt sees all the images of a flat list, and starts from the first. "
                "For an image for each prompt, pass image=[[first], [second]]."
            )
        conversations, in_messages = parse_prompts(prompts, len(given))
        return conversations, given + in_messages

    if len(given) != len(prompts):
        raise ValueError(f"`image` has {len(given)} lists for {len(prompts)} prompt(s). Give a list for each prompt.")
    conversations = []
    sources: list[object] = []
    for prompt, entry in zip(prompts, given, strict=True):
        of_prompt = as_image_list(entry)
        (conversation,), in_messages = parse_prompts([prompt], len(of_prompt))
        conversations.append(conversation.map_images(partial(_renumber, len(sources))))
        sources += of_prompt + in_messages
    return conversations, sources


def _renumber(offset: int, image: ImageRef) -> ImageRef:
    return replace(image, index=offset + image.index)


def _read_negative_prompts(given: object, conversations: list[Conversation]) -> tuple[list[Conversation], str]:
    """A list has one for each conversation, and a string is shared."""
    if not isinstance(given, list | tuple):
        return conversations, check_text("" if given is None else given, "`negative_prompt`")
    if len(given) != len(conversations):
        raise ValueError(
            f"`negative_prompt` has {len(given)} texts for {len(conversations)} prompt(s). Give one for each."
        )
    with_negatives = []
    for conversation, text in zip(conversations, given, strict=True):
        with_negatives.append(replace(conversation, negative_prompt=check_text(text, "`negative_prompt`")))
    return with_negatives, ""


def _read_starts(
    params: GenerationParams, conversations: list[Conversation], images: list[Image.Image]
) -> list[StartImage]:
    """Each conversation starts from its first image."""
    if not images:
        raise ValueError("`strength` and `mask_image` need an image to start from. Pass it as `image`.")
    firsts = [images[conversation.images[0].index] for conversation in conversations]
    if params.mask_image is None:
        return [StartImage(image) for image in firsts]
    masks = load_masks(params.mask_image, len(conversations))
    starts = []
    for image, mask in zip(firsts, masks, strict=True):
        starts.append(StartImage.masked(image, mask, params.height, params.width))
    return starts


def _without_image(conversation: Conversation) -> Conversation:
    if len(conversation.images) > 1 or conversation.images[0].inline:
        raise ValueError(
            "The model is not shown the image, so a prompt can have only one, and no <image> placeholder. "
            "To show it images, pass edit=True."
        )
    return conversation.map_images(lambda _: None)


def split_words(text: str) -> list[str]:
    return re.findall(r"\w+|[^\w\s]", text)
