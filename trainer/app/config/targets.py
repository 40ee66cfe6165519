"""Calls a config's ``_target_``, with errors that name the config key."""

import inspect
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from pydantic import ValidationError

from trainer.app.config.coercion import coerced
from trainer.app.config.saved import escaped
from trainer.app.config.schema import Config
from trainer.chain import Refused
from trainer.chain.errors import Problems, explain, suggest

_HYDRA_KEYS = ("_target_", "_partial_", "_convert_", "_recursive_", "_args_")


def locate(key: str, name: Any) -> Callable[..., Any]:
    """Returns the class or function with the dotted ``name``. ``key`` is its section, for messages."""
    found = find(key, name)
    if not callable(found):
        raise Refused(f"{key}._target_={name}: that is not a class or a function. Name one.")
    return found


def find(key: str, name: Any, load: Callable[[str], Any] = import_module) -> Any:
    """Returns the object with the dotted ``name``. ``load`` imports the modules on the way."""
    found: Any = None
    path = ""
    for part in str(name).split("."):
        parent = path
        path = f"{parent}.{part}".lstrip(".")
        try:
            found = getattr(found, part) if parent and hasattr(found, part) else load(path)
        except Refused:
            raise
        except (ModuleNotFoundError, ValueError) as error:
            missing = getattr(error, "name", path)
            if missing not in (path, parent):
                raise Refused(
                    f"{key}._target_: {path} imports {missing}, which is missing. Install it."
                ) from error
            names = [name for name in dir(found) if name[0] != "_"]
            hint = suggest(part, names, "It has") if parent else "Names resolve from the working folder."
            raise Refused(f"{key}._target_={name}: there is no {path}. {hint}") from error
    return found


def parameters(target: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Returns the target's parameters. One without a signature counts as taking any keyword."""
    try:
        return inspect.signature(target).parameters
    except (TypeError, ValueError):
        return {"kwargs": inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)}


def required(target: Callable[..., Any]) -> list[str]:
    """Returns the names of the target's parameters that have no default."""
    return [
        name
        for name, parameter in parameters(target).items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    ]


def takes_any_keyword(target: Callable[..., Any]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters(target).values())


def check_keys(key: str, section: Config) -> None:
    """Refuses the keys in ``section`` that its target does not take."""
    target = locate(key, section["_target_"])
    known = [*parameters(target), *_HYDRA_KEYS]
    Problems(
        f"{key}.{name}: unknown key for {section['_target_']}. "
        f"{suggest(str(name), parameters(target), 'It takes')}"
        for name in section
        if name not in known and not takes_any_keyword(target)
    ).refuse()


def build(key: str, section: Config, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the target of ``section`` with the section's values, and returns the result.

    ``args`` and ``kwargs`` are passed as they are, whereas Hydra would copy or convert them.
    """
    check_keys(key, section)
    target = locate(key, section["_target_"])
    positional = len(args) + len(section.get("_args_", ()))
    Problems(
        f"{key}.{name}: {section['_target_']} needs a value for it. Add +{key}.{name}=VALUE."
        for name in required(target)[positional:]
        if name not in section and name not in kwargs
    ).refuse()
    known = parameters(target)
    section = {
        name: coerced(f"{key}.{name}", value, target, known[name]) if name in known else value
        for name, value in section.items()
    }
    with refusing(key):
        return instantiate(escaped({"_convert_": "all", **section, "_partial_": True}))(*args, **kwargs)


def sections_in(key: str, value: Any) -> dict[str, Config]:
    """Returns the sections with a ``_target_`` by dotted key. ``value`` is one, or a container of them."""
    if value is None or value is False:
        return {}
    if isinstance(value, dict) and "_target_" in value:
        return {key: value}
    if not isinstance(value, dict | list):
        raise Refused(f"{key}={value!r}: it should be a mapping with a _target_, or several of those.")
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: section for name, item in items for k, section in sections_in(f"{key}.{name}", item).items()}


def build_all(key: str, value: Any) -> list[Any]:
    """Builds every section that ``sections_in`` finds."""
    return [build(name, section) for name, section in sections_in(key, value).items()]


@contextmanager
def refusing(key: str) -> Iterator[None]:
    """Turns errors from a bad value or a missing file into ``Refused``. Others keep their traceback."""
    try:
        try:
            yield
        except InstantiationException as error:
            raise error.__cause__ or error from None
    except Refused:
        raise
    except ValidationError as error:
        raise explain(error, key, lambda _: ()) from error
    except (ValueError, OSError, ImportError) as error:
        if re.match(r"(data|model|task|predict)\.\w|.*pip install", str(error)):
            raise Refused(str(error)) from error
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise Refused(f"{key}: {error} (raised at {frame.filename}:{frame.lineno})") from error
