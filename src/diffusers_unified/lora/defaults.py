"""A few-step adapter changes the pipeline's defaults while it is on."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

Defaults = Mapping[str, float]


@dataclass(frozen=True)
class AdapterDefaults:
    """
    Attributes:
        by_adapter: The defaults that each adapter brings.
        displaced: The pipeline's values for the keys that are changed now, to restore later.
    """

    by_adapter: Mapping[str, Defaults] = field(default_factory=dict)
    displaced: Defaults = field(default_factory=dict)

    def brought_by(self, names: Collection[str]) -> dict[str, float]:
        changes: dict[str, float] = {}
        for name, defaults in self.by_adapter.items():
            if name in names:
                changes.update(defaults)
        return changes

    def in_effect_with(self, names: Collection[str]) -> dict[str, float]:
        """What would differ from the pipeline's config if just these adapters were on."""
        return {**self.displaced, **self.brought_by(names)}

    def adding(self, name: str, defaults: Defaults) -> "AdapterDefaults":
        return replace(self, by_adapter={**self.by_adapter, name: defaults})

    def without(self, names: Collection[str]) -> "AdapterDefaults":
        kept = {name: defaults for name, defaults in self.by_adapter.items() if name not in names}
        return replace(self, by_adapter=kept)

    def keeping_for_good(self, names: Collection[str]) -> "AdapterDefaults":
        return replace(self, displaced=self.in_effect_with(names))


_ATTRIBUTE = "_adapter_defaults"


def adapter_defaults(pipeline: object) -> AdapterDefaults:
    return vars(pipeline).get(_ATTRIBUTE) or AdapterDefaults()


def set_adapter_defaults(pipeline: object, defaults: AdapterDefaults) -> None:
    vars(pipeline)[_ATTRIBUTE] = defaults
