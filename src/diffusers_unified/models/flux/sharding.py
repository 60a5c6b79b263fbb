"""FLUX on several ranks.

diffusers' own context parallel needs an accelerator to start, and with uneven lengths reads sizes back in every block.
"""

from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.embeddings import apply_rotary_emb
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor, nn

from ...layers.sharding_plan import Colwise, Cut, Heads, Rowwise, ShardingPlan
from ...parallel.ranks import Ranks
from ...parallel.sequence import Ulysses
from ...parallel.sharding import Shard, shard_weights

_IMAGE = ("to_q", "to_k", "to_v"), "to_qkv", ("norm_q", "norm_k")
_TEXT = ("add_q_proj", "add_k_proj", "add_v_proj"), "to_added_qkv", ("norm_added_q", "norm_added_k")


def sharding_plan(model: Any) -> ShardingPlan:
    """The modulation layers are over a quarter of the weights and give one token, so they are divided too."""
    heads, double, single = model.config.num_attention_heads, "transformer_blocks.*", "single_transformer_blocks.*"
    modulations = [f"{double}.norm1*.linear", f"{single}.norm.linear"]
    sums: dict[str, Cut] = {
        f"{double}.attn.to_out.0": Rowwise(),
        f"{double}.attn.to_add_out": Rowwise(),
        f"{double}.ff*.net.2": Rowwise(),
        f"{single}.proj_out": Rowwise((1, 4)),  # the attention's outputs, then the feed-forward network's
    }
    cuts: dict[str, Cut] = {
        **{f"*.*.attn.{name}": Heads(heads) for name in (*_IMAGE[0], *_TEXT[0])},
        **dict.fromkeys([f"{double}.ff*.net.0.proj", f"{single}.proj_mlp", *modulations], Colwise()),
    }
    return ShardingPlan(heads, heads, cuts | sums, summed=list(sums), gathered=modulations)


class FluxTokenSplit:
    """The hooks of the transformer. Each rank takes a stretch of the text and one of the picture."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.group = ranks, ranks.sequence
        self.lengths: list[int] = []  # of each rank's text and picture together
        self._image_lengths: list[int] = []

    def attach(self, model: nn.Module) -> None:
        model.register_forward_pre_hook(self._before, with_kwargs=True)
        model.register_forward_hook(self._after)

    def _before(self, _: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        controls = (options.get(f"controlnet_{kind}_samples") for kind in ("block", "single_block"))
        if arguments or any(samples is not None for samples in controls):
            raise ValueError("In sequence parallel, give the transformer keyword arguments only, and no ControlNet.")
        options, lengths = dict(options), []
        for tokens, ids in (("encoder_hidden_states", "txt_ids"), ("hidden_states", "img_ids")):
            lengths.append(self.group.lengths(options[tokens].shape[1]))
            own = self.group.local_range(options[tokens].shape[1])
            options |= {name: options[name][..., own.start : own.stop, :] for name in (tokens, ids)}
        if 0 in lengths[1]:
            raise ValueError(f"The picture has {sum(lengths[1])} token(s) for {self.group.size} ranks. Draw it larger.")
        self.lengths, self._image_lengths = list(map(sum, zip(*lengths, strict=True))), lengths[1]
        return (), options

    def _after(self, _: nn.Module, __: Any, output: Any) -> Any:
        whole = self.group.gather(output[0], 1, self._image_lengths)
        return (whole,) if isinstance(output, tuple) else Transformer2DModelOutput(whole)


class ShardedAttnProcessor(nn.Module):
    """Attention with this rank's heads and tokens. It takes over the IP-Adapter of the one that it replaces."""

    _attention_backend = None  # where diffusers' `set_attention_backend` puts it

    def __init__(self, replaced: Any, tokens: FluxTokenSplit) -> None:
        super().__init__()
        self.tokens, self._attention_backend = tokens, replaced._attention_backend
        self.to_k_ip, self.to_v_ip, self.scale = (getattr(replaced, n, ()) for n in ("to_k_ip", "to_v_ip", "scale"))

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Any = None,
        ip_hidden_states: list[Tensor] | None = None,
    ) -> Any:
        if attention_mask is not None:
            raise ValueError("FLUX takes no attention mask on several ranks. Remove it from joint_attention_kwargs.")
        image = both = _heads(attn, hidden_states, *_IMAGE)
        if encoder_hidden_states is not None:
            text = _heads(attn, encoder_hidden_states, *_TEXT)
            both = [torch.cat(pair, dim=1) for pair in zip(text, image, strict=True)]
        turned = (apply_rotary_emb(part, image_rotary_emb, sequence_dim=1) for part in both[:2])
        attended = self._attend_across_ranks(*turned, both[2]).flatten(2)
        if encoder_hidden_states is None:
            return attended
        start = encoder_hidden_states.shape[1]
        outputs = attn.to_out[0](attended[:, start:]), attn.to_add_out(attended[:, :start])
        return (*outputs, self._attend_to_prompts(image[0], ip_hidden_states)) if len(self.to_k_ip) else outputs

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return dispatch_attention_fn(queries, keys, values, backend=self._attention_backend)

    def _attend_across_ranks(self, *parts: Tensor) -> Tensor:
        """The tokens arrive rank by rank. Their order does not matter once they are rotated."""
        if self.tokens.group.size == 1:
            return self._attend(*parts)
        batch = len(parts[0])

        def fold(part: Tensor) -> Tensor:  # the exchange takes (tokens, heads, anything)
            return part.permute(1, 2, 0, 3).flatten(2)

        def unfold(part: Tensor) -> Tensor:
            return part.unflatten(2, (batch, -1)).permute(2, 0, 1, 3)

        def attend(_: int, *whole: Tensor) -> Tensor:
            return fold(self._attend(*map(unfold, whole)))

        return unfold(Ulysses(attend, self.tokens.group, self.tokens.lengths)(0, *map(fold, parts)))

    def _attend_to_prompts(self, queries: Tensor, prompts: list[Tensor] | None) -> Tensor:
        if prompts is None:
            raise ValueError("An IP-Adapter is loaded. Pass `ip_adapter_image`, or call unload_ip_adapter().")
        group, (batch, _, heads, head_size) = self.tokens.ranks.tensor, queries.shape
        total = torch.zeros_like(queries)
        for prompt, scale, *layers in zip(prompts, self.scale, self.to_k_ip, self.to_v_ip, strict=True):
            own = (layer(prompt).view(batch, -1, group.size, heads, head_size)[:, :, group.rank] for layer in layers)
            total += scale * self._attend(queries, *own)
        return group.gather(total.flatten(2), axis=2)


def _heads(attn: Any, hidden: Tensor, separate: tuple[str, ...], fused: str, norms: tuple[str, ...]) -> list[Tensor]:
    if attn.fused_projections:
        projected = getattr(attn, fused)(hidden).chunk(3, dim=-1)
    else:
        projected = [getattr(attn, name)(hidden) for name in separate]
    queries, keys, values = (part.unflatten(-1, (-1, attn.head_dim)) for part in projected)
    return [getattr(attn, norms[0])(queries), getattr(attn, norms[1])(keys), values]


def shard_flux(model: Any, plan: ShardingPlan, ranks: Ranks) -> Shard:
    model.token_split = FluxTokenSplit(ranks)
    if ranks.sequence.size > 1:
        model.token_split.attach(model)
    shard_attention(model)
    return shard_weights(model, plan, ranks)


def shard_attention(model: Any) -> None:
    """Whatever sets new attention processors must call this again."""
    processors = model.attn_processors.items()
    model.set_attn_processor({name: ShardedAttnProcessor(own, model.token_split) for name, own in processors})
