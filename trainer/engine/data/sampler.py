"""Makes the order in which a sampler gives its indices repeatable."""

import copy
from collections import deque
from collections.abc import Iterator, Sequence, Sized
from itertools import chain, islice
from typing import Any

from torch.utils.data import DistributedSampler

from trainer.chain import randomness
from trainer.chain.seeds import derive
from trainer.engine.data.base import is_stateful
from trainer.engine.data.fingerprint import digest

# A sampler up to this long is read at once, and any other in chunks.
_MAX_AT_ONCE = 1 << 20
_CHUNK = 1024
_MAX_NESTED_SAMPLERS = 4


class SamplerOrder:
    """Draws a sampler's indices under a given seed, and saves and restores the sampler's state.

    Going back to a position draws indices again, but never reads data.
    """

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.parts = [sampler]
        """The sampler, and those that it wraps through attributes named ``sampler``."""
        while len(self.parts) < _MAX_NESTED_SAMPLERS:
            inner = getattr(self.parts[-1], "sampler", None)
            if inner is None:
                break
            self.parts.append(inner)
        self.stateful = [part for part in self.parts if is_stateful(part)]
        self.generators = randomness.generators_in(sampler)
        self.is_from_torch = all(type(part).__module__.startswith("torch.") for part in self.parts)
        self.history: list[list[int]] = []
        """For each pass: the epoch, the seed and the number of chunks drawn. torch's samplers need none."""
        self._settings = self._numbers()

    def _numbers(self) -> dict[str, int | float]:
        """Returns the numeric attributes of the samplers that have no ``state_dict``.

        Those that keep their first value are settings, and those that change are counters to restore.
        """
        return {
            f"{depth}.{name}": value
            for depth, part in enumerate(self.parts)
            if not is_stateful(part)
            for name, value in getattr(part, "__dict__", {}).items()
            if type(value) in (int, float)
        }

    def length(self) -> int | None:
        """Returns the sampler's length, or None if it has none."""
        try:
            return len(self.sampler) if isinstance(self.sampler, Sized) else None
        except (TypeError, NotImplementedError):
            return None

    @property
    def drawn_at_once(self) -> bool:
        """Whether a pass's whole order is drawn at its start, so that later changes do not affect it."""
        return 0 < (self.length() or 0) <= _MAX_AT_ONCE

    def state(self) -> dict[str, Any]:
        """Returns everything that decides the sampler's next order, apart from the seed."""
        parts = [copy.deepcopy(part.state_dict()) for part in self.stateful]
        numbers = self._numbers()
        return {
            "parts": parts,
            "generators": [randomness.get_state(generator) for generator in self.generators],
            "numbers": numbers,
            "counters": [key for key, value in numbers.items() if self._settings.get(key) != value],
            "history": [list(record) for record in self.history],
        }

    def restore(self, state: dict[str, Any], counters: Sequence[str] = ()) -> None:
        """Brings the sampler to ``state``. ``counters`` names further numbers that are not settings."""
        # Samplers disagree on what a state from the end of a pass means, so earlier passes are drawn again.
        for epoch, seed, chunks in state["history"][len(self.history) :]:
            deque(islice(self._chunks(epoch, seed), chunks), maxlen=0)
        # A hook or the data module's load_state_dict may have changed the counters too.
        for key in {*state["counters"], *counters} & state["numbers"].keys():
            depth, _, name = key.partition(".")
            self._settings.pop(key, None)
            if int(depth) < len(self.parts):
                setattr(self.parts[int(depth)], name, state["numbers"][key])
        for part, saved in zip(self.stateful, state["parts"], strict=False):
            if digest(part.state_dict()) != digest(saved):
                part.load_state_dict(copy.deepcopy(saved))
        self.restore_generators(state["generators"])

    def restore_generators(self, states: list[Any]) -> None:
        for generator, state in zip(self.generators, states, strict=False):
            randomness.set_state(generator, state)

    def draw(self, epoch: int, seed: int) -> Iterator[Any]:
        """Returns the sampler's indices for one pass."""
        # A state saved at the end of a pass can make the next pass empty, so that is tried twice.
        for _ in range(2):
            chunks = self._chunks(epoch, seed)
            if first := next(chunks):
                return chain(first, chain.from_iterable(chunks))
        return iter(())

    def _chunks(self, epoch: int, seed: int) -> Iterator[list[Any]]:
        """Yields one pass in chunks. Each has its own seed, and leaves the global generators unchanged."""
        record = [epoch, seed, 0]
        if not self.is_from_torch:
            self.history.append(record)
        for part in self.parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        size = len(self.sampler) if self.drawn_at_once else _CHUNK
        source = None
        while True:
            seed = derive(seed)
            with randomness.preserved():
                randomness.reseed(seed)
                if source is None:
                    source = iter(self.sampler)
                # Asking for one more than its length makes the code after the sampler's loop run now.
                chunk = [_copy_if_list(unit) for unit in islice(source, size + 1)]
            record[2] += 1
            yield chunk
            if len(chunk) <= size:
                return


def _copy_if_list(unit: Any) -> Any:
    # A batch sampler may fill one list again and again.
    return list(unit) if type(unit) is list else unit


def unsharded_sampler(sampler: DistributedSampler) -> DistributedSampler:
    """Returns a sampler with the order that ``sampler`` divides among the ranks."""
    return DistributedSampler(
        sampler.dataset, num_replicas=1, rank=0, shuffle=sampler.shuffle, seed=sampler.seed
    )
