"""Register the families with transformers' Auto classes, each of which calls for this once it has been imported.

That can happen in the middle of importing transformers' models, or ours. So only the configs are imported here, and
stand-ins take the place of the other classes.
"""

import sys
from importlib import import_module
from typing import Any

from ..registration import AUTO_CONFIG, AUTO_MODEL, AUTO_PROCESSOR, LIBRARY
from .registry import FAMILIES


def register_configs() -> None:
    auto = sys.modules[AUTO_CONFIG]
    for entry in FAMILIES:
        if entry.text_classes is None:
            continue
        config_class = _exported(entry.text_classes.config)
        auto.AutoConfig.register(config_class.model_type, config_class, exist_ok=True)
        if entry.model_type is not None and entry.model_type not in auto.CONFIG_MAPPING:
            auto.CONFIG_MAPPING.register(entry.model_type, _published_config(config_class))


def register_models() -> None:
    auto_class = sys.modules[AUTO_MODEL].AutoModelForImageTextToText
    for entry in FAMILIES:
        if entry.text_classes is not None:
            auto_class.register(_exported(entry.text_classes.config), _StandIn(entry.text_classes.model))


def register_processors() -> None:
    auto_class = sys.modules[AUTO_PROCESSOR].AutoProcessor
    for entry in FAMILIES:
        if entry.text_classes is not None:
            auto_class.register(_exported(entry.text_classes.config), _StandIn(entry.text_classes.processor))


def _exported(name: str) -> Any:
    return getattr(import_module(LIBRARY), name)


class _StandIn:
    """For a class of ours, which is imported when it is first used."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute == "config_class" or attribute.startswith("__"):  # registering asks for the first
            raise AttributeError(attribute)
        return getattr(_exported(self.__name__), attribute)


def _published_config(config_class: Any) -> type:
    """What `AutoConfig` finds for a publisher's config.json. It reads that into a config of ours."""

    class PublishedConfig(config_class):
        model_type = config_class.published_model_type
        from_dict = config_class.from_dict

    # With trust_remote_code=True, transformers prefers a repository's code to its own classes, but any other registered
    # class to that code. It tells them apart by this name, and the publisher's code must stay within reach.
    PublishedConfig.__module__ = AUTO_CONFIG
    return PublishedConfig
