"""What a model declares to streaming, quantisation, sharding and compilation, none of which knows a family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from torch import nn

from .forward_batch import Stage
from .sharding_plan import ShardingPlan

# (the name of a linear layer, the format that was asked for) -> its format, or None to leave it as it is
FormatRule = Callable[[str, str], str | None]


@dataclass(frozen=True, kw_only=True)
class ModelPlan:
    """A model declares one as its attribute `model_plan`. Experts need no entry, as their layer has its own class.

    Attributes:
        blocks: The names of the `ModuleList`s that hold the repeated layers, in the order in which they run.
        stages: Patterns of module names, each with the only stage that uses those modules, or None if both do. The
            first that matches counts. A module that matches none is used by both.
        stream_leaves: Promises that no module reads another's weights, so that each can be streamed alone. They are
            read ahead in the order of their definition. Otherwise the model's `_no_split_modules` are streamed whole.
        stream_embeddings: Whether an embedding may be streamed as just the rows that are looked up.
        auxiliary: The model runs once or twice a call, as a VAE does, so its weights are not worth caching.
        auxiliary_modules: The names of the modules of which that is true, such as a language model's vision tower.
        meta_state_dict: `state_dict()` shows streamed weights on the meta device rather than refuse, as diffusers'
            adapter loaders need.
        default_format: Chooses each layer's format when the user names no modules to quantise.
        sharding: How the model is split between ranks. Without it, the model runs on one.
    """

    blocks: tuple[str, ...] = ()
    stages: Mapping[str, Stage | None] = field(default_factory=dict)
    stream_leaves: bool = False
    stream_embeddings: bool = True
    auxiliary: bool = False
    auxiliary_modules: tuple[str, ...] = ()
    meta_state_dict: bool = False
    default_format: FormatRule | None = None
    sharding: ShardingPlan | None = None

    def is_auxiliary(self, module: str) -> bool:
        return self.auxiliary or any(f"{module}.".startswith(f"{name}.") for name in self.auxiliary_modules)

    def stage_of(self, module: str) -> Stage | None:
        for pattern, stage in self.stages.items():
            if fnmatchcase(module, pattern):
                return stage
        return None


def plan_of(model: nn.Module) -> ModelPlan:
    """The plan that the model declares, or else one from the `_no_split_modules` of diffusers and transformers."""
    declared = getattr(model, "model_plan", None)
    if declared is not None:
        return declared
    layer_classes = no_split_classes(model)
    blocks = []
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) and type(module[0]).__name__ in layer_classes:
            blocks.append(name)
    return ModelPlan(blocks=tuple(blocks))


def declare_plan(model: nn.Module, plan: ModelPlan) -> None:
    """For a model whose class belongs to another library."""
    vars(model)["model_plan"] = plan


def no_split_classes(model: nn.Module) -> set[str]:
    return set(getattr(model, "_no_split_modules", None) or ())


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The model's layers, in the order in which they run."""
    blocks: list[nn.Module] = []
    for name in plan_of(model).blocks:
        blocks += model.get_submodule(name).children()
    return blocks
