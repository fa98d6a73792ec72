"""Load an object by name, from a built-in registry or from the user's code as `my_module:NAME`."""

import os
import pkgutil
import sys
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import UsageError, check_choice, format_user_exception
from .formatting import format_list


def is_plugin_reference(text: str) -> bool:
    """Return whether `text` has the form `module:NAME` or `file.py:NAME`."""
    return ":" in text


def make_plugin_reference_absolute(reference: str) -> str:
    """Return the plugin `reference` in a form that is independent of the working directory.

    `reference` is `module:NAME` or `file.py:NAME`. A file path, or the name of a module in the
    working directory, is replaced by the absolute path of the file.
    """
    module_or_path, _, attribute_name = reference.strip().rpartition(":")
    if module_or_path.endswith(".py"):
        module_or_path = os.path.abspath(module_or_path)
    elif os.path.isfile(f"{module_or_path}.py"):
        module_or_path = os.path.abspath(f"{module_or_path}.py")
    return f"{module_or_path}:{attribute_name}"


@cache
def _execute_module(path: str, source_code: bytes) -> ModuleType:
    """Execute `source_code`, which was read from the file `path`, as a new module.

    `source_code` is part of the cache key, so an edited file is reloaded.
    """
    module_name = f"users_code_{len(sys.modules)}"
    module = sys.modules[module_name] = module_from_spec(
        ModuleSpec(module_name, SourceFileLoader(module_name, path))
    )
    module.__file__ = path
    exec(compile(source_code, path, "exec"), vars(module))
    return module


def _load_module(module_or_path: str) -> ModuleType:
    """Import `module_or_path`, which is a module name or the path of a .py file."""
    is_path = module_or_path.endswith(".py")
    search_directory = os.path.dirname(module_or_path) if is_path else os.getcwd()
    if search_directory not in sys.path:
        sys.path.append(search_directory)  # appending never shadows an installed module
    if is_path:
        return _execute_module(module_or_path, Path(module_or_path).read_bytes())
    return import_module(module_or_path)


def load_plugin(reference: str, expected_type: type, type_description: str) -> Any:
    """Import and return the object that `reference` (`module:NAME` or `file.py:NAME`) names.

    Raises:
        UsageError: The module fails to load, or the object is missing or is not an instance of
            `expected_type`. The message refers to that type as `type_description`.
    """
    module_or_path, _, attribute_name = make_plugin_reference_absolute(reference).rpartition(":")
    try:
        namespace = vars(_load_module(module_or_path))
    except (Exception, SystemExit) as error:
        raise UsageError(f"can't load {reference} ({format_user_exception(error)})") from error
    plugin = namespace.get(attribute_name)
    if not isinstance(plugin, expected_type):
        matching_attribute_names = [
            name for name, value in namespace.items() if isinstance(value, expected_type)
        ]
        raise UsageError(
            f"{module_or_path} has no {type_description} called {attribute_name} "
            f"(found: {format_list(matching_attribute_names)})"
        )
    return plugin


@dataclass(frozen=True)
class ModuleRegistry[Entry]:
    """A registry that imports its entries from `package`, in which each module defines one entry."""

    package: str
    attribute: str  # the name of the module-level variable that holds the entry
    option_name: str  # the option that selects an entry, for error messages

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the modules in `package`."""
        modules = pkgutil.iter_modules(import_module(self.package).__path__)
        return tuple(module.name for module in modules)

    def __getitem__(self, name: str) -> Entry:
        check_choice(self.option_name, name, self.names)
        return getattr(import_module(f"{self.package}.{name}"), self.attribute)
