"""The order in which a sampler gives its indices, made repeatable."""

import copy
from collections import deque
from collections.abc import Iterator, Sequence, Sized
from itertools import chain, islice
from typing import Any

from torch.utils.data import DistributedSampler

from trainer.chain import randomness
from trainer.engine.data.base import is_stateful
from trainer.engine.data.fingerprint import digest

# A sampler up to this long is read at once, and any other in chunks.
_MOST_AT_ONCE = 1 << 20
_CHUNK = 1024


class SamplerOrder:
    """Draws a sampler's indices under a given seed. Going back to a position draws indices, never data."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.parts = [sampler]
        while (inner := getattr(self.parts[-1], "sampler", None)) is not None and len(self.parts) < 4:
            self.parts.append(inner)
        self.stateful = [part for part in self.parts if is_stateful(part)]
        self.generators = randomness.generators_in(sampler)
        self.is_torchs = all(type(part).__module__.startswith("torch.") for part in self.parts)
        self.history: list[list[int]] = []
        """The epoch, seed and chunks drawn of each pass, unless the sampler is known to remember none."""
        self._settings = self._numbers()

    def _numbers(self) -> dict[str, int | float]:
        return {
            f"{place}.{name}": value
            for place, part in enumerate(self.parts)
            if not is_stateful(part)
            for name, value in getattr(part, "__dict__", {}).items()
            if type(value) in (int, float)
        }

    def length(self) -> int | None:
        try:
            return len(self.sampler) if isinstance(self.sampler, Sized) else None
        except (TypeError, NotImplementedError):
            return None

    @property
    def drawn_at_once(self) -> bool:
        return 0 < (self.length() or 0) <= _MOST_AT_ONCE

    def state(self) -> dict[str, Any]:
        return {
            "parts": [copy.deepcopy(part.state_dict()) for part in self.stateful],
            "generators": [randomness.get_state(generator) for generator in self.generators],
            "numbers": (numbers := self._numbers()),
            "counters": [key for key, value in numbers.items() if self._settings.get(key) != value],
            "history": [list(record) for record in self.history],
        }

    def restore(self, state: dict[str, Any], counters: Sequence[str] = ()) -> None:
        """``counters`` names more of the sampler's numbers that are state, and not settings."""
        # Samplers disagree on what a state from the end of a pass means, so earlier passes are drawn again.
        for epoch, seed, chunks in state["history"][len(self.history) :]:
            deque(islice(self._pass(epoch, seed), chunks), maxlen=0)
        # A hook or the data module's load_state_dict may have moved them too.
        for key in {*state["counters"], *counters} & state["numbers"].keys():
            place, _, name = key.partition(".")
            self._settings.pop(key, None)
            if int(place) < len(self.parts):
                setattr(self.parts[int(place)], name, state["numbers"][key])
        for part, saved in zip(self.stateful, state["parts"], strict=False):
            if digest(part.state_dict()) != digest(saved):
                part.load_state_dict(copy.deepcopy(saved))
        self.restore_generators(state["generators"])

    def restore_generators(self, states: list[Any]) -> None:
        for generator, state in zip(self.generators, states, strict=False):
            randomness.set_state(generator, state)

    def draw(self, epoch: int, seed: int) -> Iterator[Any]:
        # A state saved at the end of a pass can make the next pass empty.
        for _ in range(2):
            chunks = self._pass(epoch, seed)
            if first := next(chunks):
                return chain(first, chain.from_iterable(chunks))
        return iter(())

    def _pass(self, epoch: int, seed: int) -> Iterator[list[Any]]:
        record = [epoch, seed, 0]
        if not self.is_torchs:
            self.history.append(record)
        for part in self.parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        size, source = (self.drawn_at_once and self.length()) or _CHUNK, None
        while True:
            with randomness.preserved():
                randomness.reseed(seed := randomness.derive(seed))
                source = iter(self.sampler) if source is None else source
                # One more than its length, so that the code after the sampler's loop runs now.
                chunk = [_kept(unit) for unit in islice(source, size + 1)]
            record[2] += 1
            yield chunk
            if len(chunk) <= size:
                return


def _kept(unit: Any) -> Any:
    """A batch sampler may fill one list again and again."""
    return list(unit) if type(unit) is list else unit


def whole(sampler: DistributedSampler) -> DistributedSampler:
    """The same order, before it is dealt out to ranks."""
    return DistributedSampler(
        sampler.dataset, num_replicas=1, rank=0, shuffle=sampler.shuffle, seed=sampler.seed
    )
