"""Limits on a config's size, which count its aliases and interpolations as if written out."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import yaml
from hydra.core.override_parser.types import ChoiceSweep, Override, RangeSweep
from omegaconf import Node, OmegaConf
from omegaconf.grammar_visitor import GrammarVisitor
from omegaconf.resolvers import oc

from trainer.chain import Refused

MAX_FILE_BYTES = 1 << 20
MAX_FILE_VALUES = 20_000
MAX_VALUES = 50_000
MAX_CHARACTERS = 4 << 20
MAX_DEPTH = 32
MAX_INTERPOLATIONS = 5_000
MAX_INCLUDED_FILES = 250
MAX_JOBS = 20_000


@dataclass
class SizeLimit:
    """Adds up what ``source`` holds, and refuses as soon as that is too much."""

    source: object
    max_values: int = MAX_VALUES
    values: int = 0
    characters: int = 0

    def add(self, value: Any, depth: int = 0) -> None:
        """Counts plain data or YAML nodes. A shared part counts each time that it occurs."""
        if isinstance(value, yaml.Node):
            value = dict(value.value) if isinstance(value, yaml.MappingNode) else value.value
        self.values += 1
        if isinstance(value, str | bytes):
            self.characters += len(value)
        self.check(depth)
        if isinstance(value, dict):
            for key, item in value.items():
                self.values -= 1  # A key and its value count as one.
                self.add(key, depth + 1)
                self.add(item, depth + 1)
        elif isinstance(value, list | tuple):
            for item in value:
                self.add(item, depth + 1)

    def check(self, depth: int) -> None:
        if self.values > self.max_values or self.characters > MAX_CHARACTERS or depth > MAX_DEPTH:
            raise Refused(
                f"{self.source} holds more than {self.max_values} values, {MAX_CHARACTERS >> 20} MiB of text "
                f"or {MAX_DEPTH} levels, with its aliases and interpolations written out. "
                "Keep data out of it."
            )


def check_yaml(text: str, source: object, max_values: int = MAX_VALUES) -> None:
    """Refuses YAML that is too large, before anything expands it. Raises PyYAML's errors."""
    # Composing is recursive and slow, so the depth and the count come first, from the parser's events.
    limit = SizeLimit(source, max_values)
    depth = 0
    for number, event in enumerate(yaml.parse(text, yaml.SafeLoader)):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH:
            raise Refused(f"{source} nests deeper than {MAX_DEPTH} levels. Flatten it.")
        # A value takes at most three events: its key, its start and its end.
        limit.values = number // 3
        limit.check(depth)
    SizeLimit(source, max_values).add(yaml.compose(text, yaml.SafeLoader))


def check_grid_size(overrides: Sequence[Override]) -> None:
    """Refuses a sweep with too many jobs. Hydra would list every combination before starting one."""
    jobs = 1
    for override in overrides:
        sweep = override.value()
        if isinstance(sweep, RangeSweep):
            jobs *= max(1, math.ceil(((sweep.stop or 0) - (sweep.start or 0)) / (sweep.step or 1e-9)))
        elif isinstance(sweep, ChoiceSweep):
            jobs *= len(sweep.list)
        if jobs > MAX_JOBS:
            raise Refused(f"{override.key_or_group}: the sweep has more than {MAX_JOBS} jobs. Split it.")


class _Exceeded(BaseException):
    """Carries a refusal through OmegaConf, which wraps or ignores ordinary exceptions."""


@contextmanager
def limited_interpolation(source: object) -> Iterator[None]:
    """Refuses if the interpolations that are resolved inside the block are too many or too large.

    OmegaConf has no such limit and no hook, so this wraps the method that evaluates each ``${...}``.
    """
    visit = GrammarVisitor.visitInterpolation
    limit = SizeLimit(source)
    count = 0

    def visit_and_count(visitor: GrammarVisitor, context: Any) -> Any:
        nonlocal count
        count += 1
        if count > MAX_INTERPOLATIONS:
            raise _Exceeded(
                f"{source} takes more than {MAX_INTERPOLATIONS} interpolations to resolve. Use fewer."
            )
        result = visit(visitor, context)
        with _passing_through_omegaconf():
            limit.characters += context.stop.stop - context.start.start
            limit.add(_plain(result))
        return result

    def create(value: Any, _parent_: Any) -> Any:
        if isinstance(value, str):
            with _passing_through_omegaconf():
                check_yaml(value, source)
        return oc.create(value, _parent_)

    OmegaConf.register_new_resolver("oc.create", create, replace=True)
    GrammarVisitor.visitInterpolation = visit_and_count  # type: ignore[method-assign, assignment]
    try:
        yield
    except _Exceeded as error:
        raise Refused(*error.args) from None
    except RecursionError:
        raise Refused(f"{source} nests too deeply, or refers to itself. Flatten it.") from None
    finally:
        GrammarVisitor.visitInterpolation = visit  # type: ignore[method-assign]
        OmegaConf.register_new_resolver("oc.create", oc.create, replace=True)


@contextmanager
def _passing_through_omegaconf() -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        raise _Exceeded(*refusal.problems) from None


def _plain(result: Any) -> Any:
    """Returns the result of an interpolation as plain data."""
    if OmegaConf.is_config(result):
        return OmegaConf.to_container(result)
    return str(result) if isinstance(result, Node) else result
