"""Arguments of diffusers' pipelines that a unified model has no use for, and what to use in their place."""

from collections.abc import Mapping

_NO_EMBEDDINGS = "The transformer reads the text itself, with no text encoder. Use `{}`."
_NO_IP_ADAPTER = "There is no IP-Adapter. Pass reference images as `image`, and mention them in the prompt."
_NO_NEGATIVE_IMAGE = "There is no IP-Adapter. Use `image` for references, and `negative_prompt` for what to avoid."
_ONLY_IN_CALL = "It belongs to image to image. Call the pipeline itself, as in pipe(prompt, image, strength=0.6)."

_ADVICE = {
    "prompt_2": "There is no second text encoder. Put all the text in `prompt`.",
    "negative_prompt_2": "There is no second text encoder. Put all the text in `negative_prompt`.",
    "true_cfg_scale": "Use `guidance_scale`.",
    "guidance_rescale": "Use `guidance_norm`.",
    "prompt_embeds": _NO_EMBEDDINGS.format("prompt"),
    "pooled_prompt_embeds": _NO_EMBEDDINGS.format("prompt"),
    "negative_prompt_embeds": _NO_EMBEDDINGS.format("negative_prompt"),
    "negative_pooled_prompt_embeds": _NO_EMBEDDINGS.format("negative_prompt"),
    "ip_adapter_image": _NO_IP_ADAPTER,
    "ip_adapter_image_embeds": _NO_IP_ADAPTER,
    "negative_ip_adapter_image": _NO_NEGATIVE_IMAGE,
    "negative_ip_adapter_image_embeds": _NO_NEGATIVE_IMAGE,
    "joint_attention_kwargs": "Use `attention_kwargs`.",
    "cross_attention_kwargs": "Use `attention_kwargs`.",
    "max_sequence_length": "A prompt is never cut off or padded. Remove it, and shorten `prompt` if need be.",
    "masked_image_latents": "Use `image` and `mask_image`.",
    "padding_mask_crop": "Crop `image` and `mask_image` to the region, and paste the result back.",
    "callback": "Use `callback_on_step_end`.",
    "callback_steps": "Use `callback_on_step_end`.",
    "strength": _ONLY_IN_CALL,
    "mask_image": _ONLY_IN_CALL,
}


def refuse_foreign_arguments(keywords: Mapping[str, float | None]) -> dict[str, float | None]:
    """Returns the other keywords. None asks for nothing, so it is allowed."""
    for name, value in keywords.items():
        if name in _ADVICE and value is not None:
            raise TypeError(f"This call takes no `{name}`. {_ADVICE[name]}")
    return {name: value for name, value in keywords.items() if name not in _ADVICE}
