"""The errors that the user is meant to read, and how their messages are put together."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from trainer.chain.audience import for_reader

# Where a key takes one of several types, pydantic adds the type that it tried to an error's location.
_UNION_MEMBER = re.compile(r"(constrained-)?(bool|int|float|str)|(list|tuple|dict|literal)\[.*\]")


class Refused(ValueError):
    """What was asked for cannot run correctly.

    Args:
        problems: One message for each reason, which names its key, its cause and its fix. They are kept in
            the attribute of the same name. Outside the command line, config keys in them become arguments.
    """

    def __init__(self, *problems: str) -> None:
        self.problems = tuple(for_reader(str(problem)) for problem in problems)
        super().__init__(*self.problems)

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n".join([f"{len(self.problems)} problems:", *(f"- {problem}" for problem in self.problems)])


class Diverged(RuntimeError):
    """Training has gone wrong in a way that must not pass for a result."""


class Problems(list[str]):
    """Collects refusals, so that the user sees all of them at once."""

    @contextmanager
    def collect(self) -> Iterator[None]:
        """Catches a refusal that is raised inside, and keeps its problems."""
        try:
            yield
        except Refused as refusal:
            self.extend(refusal.problems)

    def refuse(self) -> None:
        """Raises ``Refused`` with all problems, if there are any."""
        if self:
            raise Refused(*dict.fromkeys(self))


def suggest(word: str, choices: Iterable[str], what: str = "Choices") -> str:
    """Returns a sentence that offers the nearest spellings of ``word``, or else some of the choices."""
    known = list(dict.fromkeys(choices))
    by_lower = {choice.lower(): choice for choice in known}
    matches = difflib.get_close_matches(word.lower(), by_lower, n=3)
    scores = [difflib.SequenceMatcher(None, match, word.lower()).ratio() for match in matches]
    near = [by_lower[match] for match, score in zip(matches, scores, strict=True) if score > scores[0] - 0.2]
    if near:
        return f"Did you mean {' or '.join(near)}?"
    return f"{what}: {', '.join(known[:16])}{', ...' if len(known) > 16 else ''}." if known else ""


def explain(error: ValidationError, prefix: str, keys_at: Callable[[tuple], Iterable[str]]) -> Refused:
    """Turns pydantic's errors into messages by config key. ``keys_at`` lists the valid keys at a location."""
    problems: dict[str, str] = {}
    causes: dict[str, list[str]] = {}
    for finding in error.errors():
        location = finding["loc"]
        if finding["type"] != "extra_forbidden":
            location = tuple(part for part in location if not _UNION_MEMBER.fullmatch(str(part)))
        key = ".".join(filter(None, [prefix, *map(str, location)]))
        cause = finding["msg"].removeprefix("Value error, ").replace("Input should", "it should").rstrip(".")
        if finding["type"] == "extra_forbidden":
            hint = suggest(str(location[-1]), keys_at(location[:-1]), "Keys")
            problems[key] = f"{key}: unknown key. {hint}"
        elif finding["type"] == "missing":
            problems[key] = f"{key}: a value is required."
        elif not location:
            problems[key] = f"{key}: {cause}." if key else f"{cause}."
        else:
            causes.setdefault(key, []).append(cause)
            problems[key] = f"{key}={finding['input']!r}: {', or '.join(dict.fromkeys(causes[key]))}."
    return Refused(*problems.values())
