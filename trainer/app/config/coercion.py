"""Reads a value by the type of the argument that it is for, where a target states or shows one."""

import inspect
import types
import typing
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from trainer.app.config.yaml_files import plain_scalar
from trainer.chain import Refused

_PLAIN = (bool, int, float, str)


def coerced(key: str, value: Any, target: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """``'off'`` would be true, and ``1e5`` is no use as a count."""
    kinds, stated = _kinds(target, parameter)
    if not kinds or type(value) not in _PLAIN or type(value) in kinds:
        return value
    if kinds == {str}:
        if not stated:
            return value
        raise Refused(
            f"{key} takes text, but its value was read as {value}. Put it in quotes: \"{key}='TEXT'\"."
        )
    read = plain_scalar(value) if isinstance(value, str) else value
    if type(read) in kinds or (type(read) is int and float in kinds) or (bool in kinds and read in (0, 1)):
        return read
    if type(read) is float and int in kinds and read.is_integer():
        return int(read)
    # A default of 0 or False does not rule out 0.5 or a word of the target's own.
    if not stated and not (isinstance(read, str) and read[:1] in "+-.0123456789("):
        return value
    wanted = (
        "true or false" if kinds == {bool} else "a whole number" if kinds == {int} and stated else "a number"
    )
    raise Refused(f"{key}={value!r}: it should be {wanted}.")


def _kinds(target: Callable[..., Any], parameter: inspect.Parameter) -> tuple[set[Any], bool]:
    """The argument's types, if they are all plain, and whether an annotation states them."""
    stated = stated_types(target, parameter)
    if stated is None:
        return {type(parameter.default)} & set(_PLAIN), False
    # torch's learning rates may be tensors, which no config holds.
    usable = [kind for kind in stated if kind is not type(None) and getattr(kind, "__name__", "") != "Tensor"]
    kinds = {str if isinstance(kind, type) and issubclass(kind, PurePath) else kind for kind in usable}
    return (kinds if kinds <= set(_PLAIN) else set()), True


def stated_types(target: Callable[..., Any], parameter: inspect.Parameter) -> list[Any] | None:
    """The alternatives in the argument's annotation. None if it has none that can be read."""
    annotation = parameter.annotation
    if isinstance(annotation, str):
        with suppress(Exception):
            function = getattr(target, "__init__" if isinstance(target, type) else "__wrapped__", target)
            annotation = typing.get_type_hints(function)[parameter.name]
    return None if annotation is parameter.empty or isinstance(annotation, str) else _members(annotation)


def _members(annotation: Any) -> list[Any]:
    origin, inside = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _members(inside[0])
    if origin in (typing.Union, types.UnionType):
        return [member for option in inside for member in _members(option)]
    return [origin or annotation]
