"""Provide the built-in model adapters. Each module defines `MODEL`, and its name is a `--model` value."""

from typing import TYPE_CHECKING

from ... import plugins
from ...errors import check_choice

if TYPE_CHECKING:
    from ..bundle import Model

_MODEL_REGISTRY: "plugins.ModuleRegistry[Model]" = plugins.ModuleRegistry(
    __name__, "MODEL", "--model"
)
MODEL_NAMES = _MODEL_REGISTRY.names


def load_model(name: str) -> "Model":
    """Return the built-in model called `name`, or a user-defined one if `name` is `module:NAME`."""
    if plugins.is_plugin_reference(name):
        from ..user_model import load_user_model

        return load_user_model(name)
    check_choice("--model", name.lower(), [*MODEL_NAMES, "module:NAME"])
    return _MODEL_REGISTRY[name.lower()]
