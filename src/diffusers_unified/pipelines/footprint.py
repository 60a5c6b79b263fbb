"""The memory that a unified model's call needs beside the weights, from its arguments alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..engine.admission import Footprint
from ..engine.conversation import Conversation
from ..engine.noise import LatentFormat
from ..engine.request import Request
from ..engine.sizes import Size
from ..memory.forecast import Workload, activation_bytes, cached_bytes_per_token
from ..models.unified import UnifiedModel

_BYTES_PER_TOKEN = 3  # of UTF-8, in Chinese or in code; English has more
_TEMPLATE_TOKENS = 32
_FLOAT32 = 4


@dataclass(frozen=True)
class Prompts:
    """A call's prompts, measured without the tokenizer.

    Attributes:
        distinct: Equal prompts share their keys and values.
        least_tokens: Of the shortest. A word is at least one token.
        tokens: Of the longest, with its images; an estimate.
    """

    distinct: int
    least_tokens: int
    tokens: int

    @classmethod
    def of(cls, request: Request, image_tokens: Sequence[int]) -> "Prompts":
        words = []
        tokens = []
        for conversation in set(request.conversations):
            text = _text_of(conversation, request.system)
            in_images = sum(image_tokens[image.index] for image in conversation.images)
            words.append(len(text.split()))
            tokens.append(len(text.encode()) // _BYTES_PER_TOKEN + in_images + _TEMPLATE_TOKENS)
        return cls(len(tokens), min(words), max(tokens))


@dataclass(frozen=True, kw_only=True)
class CallFootprint:
    """
    Attributes:
        new_tokens: The most that a text or a thought may have.
        branches: The most guidance branches of a step.
        least_branches: Fewer, if a callback may turn guidance off.
        head_width: The values that the diffusion head holds for each token at its peak.
        returns_pixels: Whether the latents are decoded.
    """

    model: UnifiedModel
    prompts: Prompts
    new_tokens: int
    workload: Callable[[Size], Workload]
    latent_format: LatentFormat
    head_width: int
    branches: int = 1
    least_branches: int = 1
    returns_pixels: bool = True

    def __call__(self, count: int, size: Size | None) -> Footprint:
        config = self.model.config
        itemsize = self.model.dtype.itemsize
        per_token = cached_bytes_per_token(config, itemsize)
        distinct = min(count, self.prompts.distinct)
        least_tokens = min(self.prompts.least_tokens, config.max_position_embeddings)
        tokens = min(self.prompts.tokens, config.max_position_embeddings)
        new_tokens = min(self.new_tokens, config.max_position_embeddings - tokens)

        prefill = activation_bytes(config, itemsize, Workload(prefix_tokens=distinct * self.branches * tokens))
        # Decoding grows a cache by a quarter at a time, and each text has its logits.
        decoding = count * (per_token * (new_tokens + (tokens + new_tokens) // 4) + 2 * _FLOAT32 * config.vocab_size)
        least = per_token * distinct * least_tokens
        expected = prefill + (self.branches * decoding if self.new_tokens else 0)
        if size is None:
            return Footprint(least, expected)
        denoising = self._denoising(count, distinct, size)
        return Footprint(least + denoising.least, expected + denoising.expected)

    def _denoising(self, count: int, distinct: int, size: Size) -> Footprint:
        config = self.model.config
        itemsize = self.model.dtype.itemsize
        workload = self.workload(size)
        per_token = cached_bytes_per_token(config, itemsize)
        pixels = count * size.height * size.width
        latents = _FLOAT32 * self.latent_format.channels * pixels // self.latent_format.downscale**2
        images = _FLOAT32 * 3 * pixels if self.returns_pixels else 0
        decoding = workload.decoding_bytes if self.returns_pixels else 0

        # The noise is held three times over. The layers, the head and the decoding have their peaks in turn.
        rows = count * self.least_branches * workload.image_tokens
        in_layers = 3 * latents + rows * self._least_values_per_token * itemsize
        in_head = max((3 + 2 * self.least_branches) * latents, 3 * latents + rows * self.head_width * itemsize)
        least = per_token * distinct * workload.image_tokens + max(in_layers, in_head, 2 * images)

        step = replace(workload, image_tokens=count * workload.image_tokens, branches=self.branches, prefix_tokens=0)
        shared_caches = per_token * (count - distinct) * self.branches * workload.image_tokens
        in_layers = activation_bytes(config, itemsize, step) - shared_caches
        in_head = step.step_tokens * self.head_width * itemsize
        return Footprint(least, in_layers + in_head + (7 + 3 * self.branches) * latents + 3 * images + decoding)

    @property
    def _least_values_per_token(self) -> int:
        """The embedded image, a layer's input, its sum with attention and the norm of that, and the MLP's tensors."""
        config = self.model.config
        is_dense = not getattr(config, "num_experts", 0) and not getattr(config, "gen_num_experts", 0)
        in_mlp = 2 * getattr(config, "intermediate_size", 0) if is_dense else 2 * config.hidden_size
        return 4 * config.hidden_size + in_mlp


def _text_of(conversation: Conversation, default_system: str) -> str:
    texts = [default_system if conversation.system is None else conversation.system]
    for turn in conversation.turns:
        texts += [part for part in turn.parts if isinstance(part, str)]
    return " ".join(texts)
