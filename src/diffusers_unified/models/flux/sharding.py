"""FLUX on several ranks.

diffusers' own context parallel needs an accelerator to start, and with uneven lengths reads sizes back in every block.
"""

from typing import NamedTuple, cast

import torch
from diffusers import FluxTransformer2DModel
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.embeddings import apply_rotary_emb
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.transformers.transformer_flux import FluxAttention, FluxAttnProcessor, FluxIPAdapterAttnProcessor
from torch import Tensor, nn

from ...layers.sharding_plan import Colwise, Cut, Heads, Rowwise, ShardingPlan
from ...parallel.ranks import Ranks
from ...parallel.sequence import Ulysses
from ...parallel.sharding import Shard, shard_weights


class _StreamLayers(NamedTuple):
    """The names of an attention module's layers for the image's tokens, or for the text's."""

    projections: tuple[str, str, str]
    fused_projection: str
    query_norm: str
    key_norm: str


_IMAGE = _StreamLayers(("to_q", "to_k", "to_v"), "to_qkv", "norm_q", "norm_k")
_TEXT = _StreamLayers(("add_q_proj", "add_k_proj", "add_v_proj"), "to_added_qkv", "norm_added_q", "norm_added_k")


def sharding_plan(model: FluxTransformer2DModel) -> ShardingPlan:
    """The modulation layers are over a quarter of the weights and give one token, so they are sharded too."""
    heads = model.config.num_attention_heads
    double = "transformer_blocks.*"
    single = "single_transformer_blocks.*"
    modulations = [f"{double}.norm1*.linear", f"{single}.norm.linear"]
    sums: dict[str, Cut] = {
        f"{double}.attn.to_out.0": Rowwise(),
        f"{double}.attn.to_add_out": Rowwise(),
        f"{double}.ff*.net.2": Rowwise(),
        f"{single}.proj_out": Rowwise((1, 4)),  # the attention's outputs, then the feed-forward network's
    }
    cuts: dict[str, Cut] = {}
    for name in _IMAGE.projections + _TEXT.projections:
        cuts[f"*.*.attn.{name}"] = Heads(heads)
    for name in [f"{double}.ff*.net.0.proj", f"{single}.proj_mlp", *modulations]:
        cuts[name] = Colwise()
    return ShardingPlan(heads, heads, cuts | sums, summed=list(sums), gathered=modulations)


class FluxTokenSplit:
    """The hooks of the transformer. Each rank takes a slice of the text and one of the image."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.group = ranks.sequence
        self.lengths: list[int] = []  # of each rank's text and image together
        self._image_lengths: list[int] = []

    def attach(self, model: nn.Module) -> None:
        model.register_forward_pre_hook(self._before, with_kwargs=True)
        model.register_forward_hook(self._after)

    def _before(self, _: nn.Module, arguments: tuple, options: dict[str, object]) -> tuple[tuple, dict[str, object]]:
        controls = [options.get("controlnet_block_samples"), options.get("controlnet_single_block_samples")]
        if arguments or any(samples is not None for samples in controls):
            raise ValueError("In sequence parallel, give the transformer keyword arguments only, and no ControlNet.")
        options = dict(options)
        text_lengths = self._keep_local_tokens(options, "encoder_hidden_states", "txt_ids")
        image_lengths = self._keep_local_tokens(options, "hidden_states", "img_ids")
        if 0 in image_lengths:
            count = sum(image_lengths)
            raise ValueError(f"The image has {count} token(s) for {self.group.size} ranks. Ask for a larger one.")
        self.lengths = [text + image for text, image in zip(text_lengths, image_lengths, strict=True)]
        self._image_lengths = image_lengths
        return (), options

    def _keep_local_tokens(self, options: dict[str, object], tokens_name: str, ids_name: str) -> list[int]:
        """Cut two of `options` down to this rank's tokens, and return every rank's count."""
        count = cast(Tensor, options[tokens_name]).shape[1]
        local = self.group.local_range(count)
        for name in (tokens_name, ids_name):
            options[name] = cast(Tensor, options[name])[..., local.start : local.stop, :]
        return self.group.lengths(count)

    def _after(
        self, _: nn.Module, __: tuple, output: tuple[Tensor] | Transformer2DModelOutput
    ) -> tuple[Tensor] | Transformer2DModelOutput:
        whole = self.group.gather(output[0], 1, self._image_lengths)
        return (whole,) if isinstance(output, tuple) else Transformer2DModelOutput(whole)


class ShardedAttnProcessor(nn.Module):
    """Attention with this rank's heads and tokens. It takes over the IP-Adapter of the one that it replaces."""

    _attention_backend = None  # where diffusers' `set_attention_backend` puts it

    def __init__(
        self, replaced: "FluxAttnProcessor | FluxIPAdapterAttnProcessor | ShardedAttnProcessor", tokens: FluxTokenSplit
    ) -> None:
        super().__init__()
        self.tokens = tokens
        self._attention_backend = replaced._attention_backend
        self.to_k_ip = getattr(replaced, "to_k_ip", ())
        self.to_v_ip = getattr(replaced, "to_v_ip", ())
        self.scale = getattr(replaced, "scale", ())

    def __call__(
        self,
        attn: FluxAttention,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
        ip_hidden_states: list[Tensor] | None = None,
    ) -> Tensor | tuple[Tensor, ...]:
        if attention_mask is not None:
            raise ValueError("FLUX takes no attention mask on several ranks. Remove it from joint_attention_kwargs.")
        image_qkv = _project_qkv(attn, hidden_states, _IMAGE)
        qkv = image_qkv
        if encoder_hidden_states is not None:
            text_qkv = _project_qkv(attn, encoder_hidden_states, _TEXT)
            qkv = [torch.cat(pair, dim=1) for pair in zip(text_qkv, image_qkv, strict=True)]
        queries, keys, values = qkv
        queries = apply_rotary_emb(queries, image_rotary_emb, sequence_dim=1)
        keys = apply_rotary_emb(keys, image_rotary_emb, sequence_dim=1)
        attended = self._attend_across_ranks(queries, keys, values).flatten(2)
        if encoder_hidden_states is None:
            return attended
        text_length = encoder_hidden_states.shape[1]
        image_output = attn.to_out[0](attended[:, text_length:])
        text_output = attn.to_add_out(attended[:, :text_length])
        if len(self.to_k_ip) == 0:
            return image_output, text_output
        return image_output, text_output, self._attend_to_image_prompts(image_qkv[0], ip_hidden_states)

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return dispatch_attention_fn(queries, keys, values, backend=self._attention_backend)

    def _attend_across_ranks(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """The tokens arrive rank by rank. Their order does not matter once they are rotated."""
        if self.tokens.group.size == 1:
            return self._attend(queries, keys, values)
        batch = len(queries)

        def fold(part: Tensor) -> Tensor:  # the exchange takes (tokens, heads, anything)
            return part.permute(1, 2, 0, 3).flatten(2)

        def unfold(part: Tensor) -> Tensor:
            return part.unflatten(2, (batch, -1)).permute(2, 0, 1, 3)

        def attend(_: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            return fold(self._attend(unfold(queries), unfold(keys), unfold(values)))

        ulysses = Ulysses(attend, self.tokens.group, self.tokens.lengths)
        return unfold(ulysses(0, fold(queries), fold(keys), fold(values)))

    def _attend_to_image_prompts(self, queries: Tensor, prompts: list[Tensor] | None) -> Tensor:
        if prompts is None:
            raise ValueError("An IP-Adapter is loaded. Pass `ip_adapter_image`, or call unload_ip_adapter().")
        group = self.tokens.ranks.tensor
        batch, _, heads, head_size = queries.shape
        by_rank = (batch, -1, group.size, heads, head_size)
        total = torch.zeros_like(queries)
        for prompt, scale, to_keys, to_values in zip(prompts, self.scale, self.to_k_ip, self.to_v_ip, strict=True):
            local_keys = to_keys(prompt).view(by_rank)[:, :, group.rank]
            local_values = to_values(prompt).view(by_rank)[:, :, group.rank]
            total += scale * self._attend(queries, local_keys, local_values)
        return group.gather(total.flatten(2), axis=2)


def _project_qkv(attn: FluxAttention, hidden: Tensor, layers: _StreamLayers) -> list[Tensor]:
    if attn.fused_projections:
        projected = getattr(attn, layers.fused_projection)(hidden).chunk(3, dim=-1)
    else:
        projected = [getattr(attn, name)(hidden) for name in layers.projections]
    queries, keys, values = [part.unflatten(-1, (-1, attn.head_dim)) for part in projected]
    queries = getattr(attn, layers.query_norm)(queries)
    keys = getattr(attn, layers.key_norm)(keys)
    return [queries, keys, values]


def shard_flux(model: FluxTransformer2DModel, plan: ShardingPlan, ranks: Ranks) -> Shard:
    model.token_split = FluxTokenSplit(ranks)
    if ranks.sequence.size > 1:
        model.token_split.attach(model)
    shard_attention(model)
    return shard_weights(model, plan, ranks)


def shard_attention(model: FluxTransformer2DModel) -> None:
    """Whatever sets new attention processors must call this again."""
    processors = {}
    for name, replaced in model.attn_processors.items():
        processors[name] = ShardedAttnProcessor(replaced, model.token_split)
    model.set_attn_processor(processors)
