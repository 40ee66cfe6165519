"""Converts a config value to the type of the argument that it is for."""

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
    """Returns ``value`` as the type that ``parameter`` of ``target`` has by annotation or by default.

    Otherwise the text ``'off'`` would count as true, and ``1e5`` would be no use as a count. pydantic's lax
    mode does not serve here: it takes ``true`` for a number, and turns 1 into 1.0.

    Raises:
        Refused: If the value cannot be of that type. The message names ``key``.
    """
    accepted, is_annotated = _plain_types(target, parameter)
    if not accepted or type(value) not in _PLAIN or type(value) in accepted:
        return value
    if accepted == {str}:
        if not is_annotated:
            return value
        raise Refused(
            f"{key} takes text, but its value was read as {value}. Put it in quotes: \"{key}='TEXT'\"."
        )
    parsed = plain_scalar(value) if isinstance(value, str) else value
    serves_as_is = (type(parsed) is int and float in accepted) or (bool in accepted and parsed in (0, 1))
    if type(parsed) in accepted or serves_as_is:
        return parsed
    if type(parsed) is float and int in accepted and parsed.is_integer():
        return int(parsed)
    # A default of 0 or False does not rule out 0.5 or a word of the target's own.
    if not is_annotated and not (isinstance(parsed, str) and parsed[:1] in "+-.0123456789("):
        return value
    wanted = "a number"
    if accepted == {bool}:
        wanted = "true or false"
    elif accepted == {int} and is_annotated:
        wanted = "a whole number"
    elif accepted == {bool, int}:
        wanted = "true, false or a whole number"
    raise Refused(f"{key}={value!r}: it should be {wanted}.")


def _plain_types(target: Callable[..., Any], parameter: inspect.Parameter) -> tuple[set[Any], bool]:
    """Returns the argument's types, if they are all plain, and whether they come from an annotation."""
    annotated = annotated_types(target, parameter)
    if annotated is None:
        return {type(parameter.default)} & set(_PLAIN), False
    # torch's learning rates may be tensors, which no config holds.
    usable = [cls for cls in annotated if cls is not type(None) and getattr(cls, "__name__", "") != "Tensor"]
    accepted = {str if isinstance(cls, type) and issubclass(cls, PurePath) else cls for cls in usable}
    return (accepted if accepted <= set(_PLAIN) else set()), True


def annotated_types(target: Callable[..., Any], parameter: inspect.Parameter) -> list[Any] | None:
    """Returns the alternatives in the argument's annotation, or None if it has none that can be read."""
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
