"""Saves and loads a stream's state, and removes what ``load_state_dict`` leaves behind."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from trainer.chain import randomness
from trainer.engine.data import fingerprint
from trainer.engine.data.base import is_stateful


class StreamState:
    """Saves and loads the state of ``stream``, together with the random generators that it holds.

    Many streams keep a loaded state and start every later pass from it too, as Hugging Face's do. So a saved
    state has an outline of the stream's attributes. An attribute that loading changed, although the run that
    never stopped had left it alone, is a leftover, and ``forget_load`` sets it back.
    """

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self._leftovers: dict[str, tuple[dict[str, Any], str, Any, Any]] = {}
        """For each leftover: its owner's ``__dict__``, its name, and its value before and after loading."""

    def take(self) -> Any:
        """Returns the state, or None if the stream has no ``state_dict``."""
        if not is_stateful(self.stream):
            return None
        # This runs for every batch, so the stream's objects are listed only once.
        held = list(randomness.reachable(self.stream))
        outline = {key: _outline(owner[name]) for key, owner, name in _attributes_of(held)}
        for key, (owner, name, before, loaded) in self._leftovers.items():
            if owner.get(name) is loaded:
                outline[key] = _outline(before)
        return {
            "own": copy.deepcopy(self.stream.state_dict()),
            "generators": [randomness.get_state(value) for value in held if randomness.is_generator(value)],
            "outline": outline,
        }

    def load(self, state: Any) -> None:
        """Loads what ``take`` returned, and notes the leftovers. Older states have no outline."""
        before = {key: _copy_if_empty(owner[name]) for key, owner, name in _attributes(self.stream)}
        for generator, saved in zip(randomness.generators_in(self.stream), state["generators"], strict=False):
            randomness.set_state(generator, saved)
        self.stream.load_state_dict(copy.deepcopy(state["own"]))
        if "outline" not in state:
            return
        for key, owner, name in _attributes(self.stream):
            old = before.get(key, _ABSENT)
            saved_run_kept_it = state["outline"].get(key, _outline(_ABSENT)) == _outline(old)
            if saved_run_kept_it and _outline(owner[name]) != _outline(old):
                self._leftovers[key] = owner, name, old, owner[name]

    def forget_load(self) -> None:
        """Sets back the leftovers that the stream has not cleared itself. Call it once the pass is over."""
        for owner, name, before, loaded in self._leftovers.values():
            if owner.get(name, _ABSENT) is loaded:
                if before is _ABSENT:
                    del owner[name]
                else:
                    owner[name] = before
        self._leftovers = {}

    def drop_pending(self, state: Any) -> None:
        """Drops a state that a data module has loaded into the stream, which the next pass would apply.

        That is any attribute that holds a mapping now, but was None when ``state`` was taken.
        """
        for key, owner, name in _attributes(self.stream):
            if isinstance(owner[name], Mapping) and state.get("outline", {}).get(key, _ABSENT) is None:
                owner[name] = None

    def differs_from(self, state: Any) -> bool:
        """Whether the stream's present state is not ``state``."""
        return state_digest(state) != state_digest(self.take())


class _Absent:
    """Stands for an attribute that does not exist."""


_ABSENT = _Absent()


def state_digest(state: Any) -> str:
    """Returns the digest of what ``StreamState.take`` returned, leaving out the outline."""
    return fingerprint.digest([state["own"], state["generators"]] if state else state)


def signature(stream: Any) -> str | None:
    """Returns a digest of what the stream remembers between passes, or None if that cannot be inspected."""
    if is_stateful(stream):
        return fingerprint.digest([_lasting_values(stream), _generator_states(stream)])
    if any(isinstance(value, Iterator) for value in randomness.reachable(stream)):
        return None
    return fingerprint.digest([getattr(stream, "__dict__", None), _generator_states(stream)])


def _lasting_values(stream: Any) -> list[Any]:
    """Returns the plain attribute values of the stream and of the objects that it holds.

    Private dictionaries are left out. They hold caches, and the position that each pass sets up anew.
    """
    private = [
        owner[name]
        for _, owner, name in _attributes(stream)
        if name.startswith("_") and isinstance(owner[name], Mapping)
    ]
    hidden = {id(value) for mapping in private for value in randomness.reachable(mapping)}
    holders = [value for value in randomness.reachable(stream) if value is stream or id(value) not in hidden]
    values = [owner[name] for _, owner, name in _attributes_of(holders)]
    kept = [value for value in values if value is not None and not any(value is each for each in private)]
    return [_without_objects(value) for value in kept if not _has_attributes(value)]


def _has_attributes(value: Any) -> bool:
    return bool(getattr(value, "__dict__", None))


def _without_objects(value: Any) -> Any:
    """Replaces a list of objects by their type names. Their attributes are covered separately."""
    if isinstance(value, list | tuple) and value and _has_attributes(value[0]):
        return [type(item).__name__ for item in value]
    return value


def _attributes(stream: Any) -> list[tuple[str, dict[str, Any], str]]:
    """Returns a stable key, the owner's ``__dict__`` and the name of each attribute in the stream."""
    return _attributes_of(randomness.reachable(stream))


def _attributes_of(holders: Iterable[Any]) -> list[tuple[str, dict[str, Any], str]]:
    counts: Counter[str] = Counter()
    found = []
    for holder in holders:
        owner = getattr(holder, "__dict__", None)
        if isinstance(owner, dict):
            kind = type(holder).__name__
            counts[kind] += 1
            found += [(f"{kind}.{counts[kind]}.{name}", owner, name) for name in owner]
    return found


def _outline(value: Any) -> Any:
    """Returns a number or None as it is, and for anything else its type and whether it is empty."""
    if value is None or type(value) in (bool, int, float):
        return value
    empty = isinstance(value, dict | list | tuple | str) and not value
    return f"empty {type(value).__name__}" if empty else type(value).__name__


def _copy_if_empty(value: Any) -> Any:
    # Loading may fill an empty container in place.
    return copy.copy(value) if isinstance(value, dict | list) and not value else value


def _generator_states(stream: Any) -> list[Any]:
    return [randomness.get_state(generator) for generator in randomness.generators_in(stream)]
