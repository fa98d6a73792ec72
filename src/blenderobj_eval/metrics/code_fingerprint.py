"""Fingerprint a user's function, so that scores from two definitions of a metric are not mixed.

The fingerprint covers the function's code and what it refers to: the user's other functions and
classes, default arguments, and the values in its closure and globals. It omits state, which is any
name that this code assigns or mutates, such as a network that is loaded on first use. It cannot
cover files, network weights or the internals of installed libraries.
"""

import ast
import dis
import hashlib
import inspect
import re
import sys
import sysconfig
import textwrap
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from itertools import pairwise
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

_FINGERPRINT_HEX_DIGIT_COUNT = 12
_MAX_RECURSION_DEPTH = 30
_MAX_SERIALIZED_TENSOR_ELEMENT_COUNT = 1024
_LITERAL_TYPES = int, float, complex, str, bytes, range, slice, Enum, PurePath, np.generic, np.dtype
_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# Device names are excluded from the fingerprint, because they differ between distributed ranks.
_DEVICE_NAME_PATTERN = re.compile(r"(cpu|cuda|mps)(:\d+)?")
_STORE_OPNAMES = "STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"
_LOAD_OPNAMES = "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR"
_MUTATING_METHOD_NAMES = "append", "extend", "setdefault", "update"
_CONSTRUCTOR_NAMES = "__init__", "__post_init__"


def _is_user_file(path: str | None) -> bool:
    """Return whether `path` is outside the standard library and the installed packages."""
    return path is not None and not path.startswith((*_LIBRARY_DIRECTORIES, "<frozen"))


def _is_user_class(cls: type) -> bool:
    module_path = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return cls.__module__ == "__main__" or _is_user_file(module_path)


def _iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and the code of each function and generator nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_objects(constant)


def _iter_modified_names(code: CodeType) -> Iterator[str]:
    """Yield the globals, closure variables and attributes that `code` assigns or mutates."""

    def get_start_position(instruction: dis.Instruction) -> object:
        position = instruction.positions
        return position and (position.lineno, position.col_offset)

    instructions = list(dis.get_instructions(code))
    subscript_store_positions = {
        get_start_position(instruction)
        for instruction in instructions
        if instruction.opname == "STORE_SUBSCR"
    }
    for instruction, next_instruction in pairwise(instructions):
        is_mutated = (
            next_instruction.opname == "LOAD_ATTR"
            and next_instruction.argval in _MUTATING_METHOD_NAMES
        )
        is_mutated = is_mutated or get_start_position(instruction) in subscript_store_positions
        if instruction.opname in _STORE_OPNAMES or (
            instruction.opname in _LOAD_OPNAMES and is_mutated
        ):
            yield instruction.argval


def _collect_referenced_variables(function: FunctionType) -> dict[str, Any]:
    """Return the globals and closure variables that `function` reads, sorted by name."""
    values_by_name = {}
    for code in _iter_code_objects(function.__code__):
        for instruction in dis.get_instructions(code):
            if instruction.opname == "LOAD_GLOBAL" and instruction.argval in function.__globals__:
                values_by_name[instruction.argval] = function.__globals__[instruction.argval]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable is not yet bound
            values_by_name[name] = cell.cell_contents
    return dict(sorted(values_by_name.items()))


def _serialize_source(code: CodeType) -> str:
    """Return the source of a `def` with whitespace collapsed, plus each statement's nesting depth."""
    source = inspect.getsource(code)
    definition = ast.parse(textwrap.dedent(source)).body[0]
    statements = [node for node in ast.walk(definition) if isinstance(node, ast.stmt)][1:]
    column_offsets = [node.col_offset for node in sorted(statements, key=lambda node: node.lineno)]
    nesting_depths = [
        sorted(set(column_offsets)).index(column_offset) for column_offset in column_offsets
    ]
    return " ".join(source.split()) + (str(nesting_depths) if any(nesting_depths) else "")


def _serialize_library_object(value: Any) -> str:
    """Serialize `value`, an object from an installed library, as its name, elements or `repr`.

    Return "" if `value` is neither a callable nor a small tensor.
    """
    if callable(value) and hasattr(value, "__name__"):
        return str(value.__name__)
    # A torch tensor is detected by its `numel` method, so that torch is not imported.
    if hasattr(value, "numel") and value.numel() <= _MAX_SERIALIZED_TENSOR_ELEMENT_COUNT:
        return str(value.tolist())
    if callable(value):  # a torch module's `repr` contains its constructor arguments
        return re.sub(r"0x[0-9a-fA-F]+", "", repr(value))
    return ""


class _ValueSerializer:
    """Serializes a value to text that is identical in every process.

    Args:
        attribute_names: The attributes to follow in the user's objects and modules.
        state_names: The variables and attributes to omit.
    """

    def __init__(self, attribute_names: set[str], state_names: set[str]) -> None:
        self._attribute_names, self._state_names = attribute_names, state_names
        self._visited_by_id: dict[int, object] = {}  # retains the values, so that no id is reused
        self.code_objects: list[CodeType] = []

    def serialize_value(self, value: Any, depth: int = 0) -> str:
        """Serialize `value`. Return "" if it was already visited or `depth` exceeds the limit."""
        if isinstance(value, str) and _DEVICE_NAME_PATTERN.fullmatch(value):
            return "device"
        if value is Ellipsis or isinstance(value, _LITERAL_TYPES):
            return repr(value)
        if value is None or id(value) in self._visited_by_id or depth > _MAX_RECURSION_DEPTH:
            return ""
        self._visited_by_id[id(value)] = value
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return f"{value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
        if isinstance(value, FunctionType) and _is_user_file(value.__code__.co_filename):
            defaults = {"defaults": value.__defaults__, "keywords": value.__kwdefaults__}
            references = defaults | self._omit_state(_collect_referenced_variables(value))
            return self._serialize_code(value.__code__) + self._serialize_members(references, depth)
        members = self._collect_members(value)
        if members is None:
            return _serialize_library_object(value)
        return self._serialize_members(members, depth)

    def _omit_state(self, members: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in members.items() if name not in self._state_names}

    def _serialize_members(self, members: dict[Any, Any], depth: int) -> str:
        """Serialize the (name, value) pairs of `members`, whose owner is at recursion `depth`."""
        serialized_by_name = {
            name: self.serialize_value(value, depth + 1) for name, value in members.items()
        }
        # Omit a library function whose variable name equals its `__name__`, because the serialized
        # source already contains that name.
        return "".join(
            f"({name}={serialized_value})"
            for name, serialized_value in serialized_by_name.items()
            if serialized_value not in ("", name)
        )

    def _serialize_code(self, code: CodeType) -> str:
        """Return the source text of `code`, or its bytecode as text if the source is unavailable.

        Also append `code` and its nested code objects to `code_objects`.
        """
        self.code_objects += _iter_code_objects(code)
        if code.co_name.isidentifier():  # `getsource` can't isolate a lambda from its line
            with suppress(OSError, TypeError, SyntaxError):
                return _serialize_source(code)
        serialized_code_objects = []
        for nested_code in _iter_code_objects(code):
            constants = [
                value for value in nested_code.co_consts if not isinstance(value, CodeType)
            ]
            serialized_code_objects.append(
                f"{nested_code.co_code.hex()} {nested_code.co_names} {self.serialize_value(constants)}"
            )
        return " ".join(serialized_code_objects)

    def _read_attributes(self, owner: object) -> dict[str, Any]:
        """Return the attributes of `owner` that are listed in `attribute_names`, by name.

        Properties, dunder attributes and the attributes in `state_names` are omitted.
        """
        attributes = {}
        for name in sorted(self._attribute_names - self._state_names):
            is_property = isinstance(getattr(type(owner), name, None), property | cached_property)
            if not (is_property or name.startswith("__")):
                with suppress(AttributeError, KeyError):
                    attributes[name] = getattr(owner, name)
        return attributes

    def _collect_members(self, value: Any) -> dict[Any, Any] | None:
        """Return the members of `value` if it is a container, wrapper or user object, else None."""
        if isinstance(value, list | tuple):
            return dict(enumerate(value))
        if isinstance(value, set | frozenset):
            return dict(
                enumerate(
                    sorted(repr(member) for member in value if isinstance(member, _LITERAL_TYPES))
                )
            )
        if isinstance(value, dict):
            return {
                repr(key): member
                for key, member in value.items()
                if isinstance(key, _LITERAL_TYPES)
            }
        if isinstance(value, partial):
            return {"function": value.func, "arguments": value.args, "keywords": value.keywords}
        if isinstance(value, MethodType):
            return {"function": value.__func__, "self": value.__self__}
        if isinstance(value, property | cached_property):
            return {"function": value.fget if isinstance(value, property) else value.func}
        if isinstance(value, ModuleType):
            return (
                self._read_attributes(value) if _is_user_file(vars(value).get("__file__")) else {}
            )
        if hasattr(type(value), "__wrapped__") or "__wrapped__" in getattr(value, "__dict__", ()):
            return {"function": inspect.unwrap(value)}  # removes decorators like `torch.no_grad()`
        if isinstance(value, type) and _is_user_class(value):
            bases = [base for base in value.__bases__ if base is not object]
            return {"bases": bases, **self._omit_state(dict(_iter_class_members(value)))}
        if _is_user_class(type(value)) or isinstance(value, SimpleNamespace | Namespace):
            return {"class": type(value), **self._read_attributes(value)}
        return None


def _iter_class_members(cls: type) -> Iterable[tuple[str, Any]]:
    """Yield (name, member) for `cls`, omitting dunder names except `__call__` and `__init__`."""
    for name, member in vars(cls).items():
        if name in ("__call__", "__init__") or not name.startswith("__"):
            yield name, member


def compute_fingerprint(function: Any) -> str:
    """Return a short digest of the definition of the callable `function`."""
    attribute_names, state_names = set[str](), set[str]()
    while True:  # iterate to a fixed point: newly visited code can add attribute and state names
        serializer = _ValueSerializer(attribute_names, state_names)
        definition_text = serializer.serialize_value(function) or type(function).__name__
        previous_name_counts = len(attribute_names), len(state_names)
        for code in serializer.code_objects:
            attribute_names.update(code.co_names)
            if code.co_name not in _CONSTRUCTOR_NAMES:
                state_names.update(_iter_modified_names(code))
        if previous_name_counts == (len(attribute_names), len(state_names)):
            break
    return hashlib.sha256(definition_text.encode(errors="backslashreplace")).hexdigest()[
        :_FINGERPRINT_HEX_DIGIT_COUNT
    ]
