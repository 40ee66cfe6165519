"""The order in which a sampler gives its indices, made repeatable."""

import copy
from collections.abc import Iterator, Sized
from itertools import chain, islice
from typing import Any

from torch.utils.data import DistributedSampler

from trainer.chain import randomness
from trainer.engine.data.resumable import is_stateful

# How far ahead a sampler without a length is read.
_CHUNK = 1024


class Order:
    """Draws a sampler's indices under a given seed. Going back to a position draws indices, never data."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        inner = getattr(sampler, "sampler", None)
        self.parts = [sampler] if inner is None else [sampler, inner]
        self.stateful = [part for part in self.parts if is_stateful(part)]
        self.generators = randomness.generators_in(sampler)
        self.history: list[tuple[int, int]] = []
        """The epoch and seed of each pass, if the sampler may keep state that it does not report."""
        self._secretive = not self.stateful and not all(
            type(part).__module__.startswith("torch.") for part in self.parts
        )

    def length(self) -> int | None:
        try:
            return len(self.sampler) if isinstance(self.sampler, Sized) else None
        except (TypeError, NotImplementedError):
            return None

    def state(self) -> dict[str, Any]:
        return {
            "parts": [copy.deepcopy(part.state_dict()) for part in self.stateful],
            "generators": [randomness.get_state(generator) for generator in self.generators],
            "history": list(self.history),
        }

    def restore(self, state: dict[str, Any]) -> None:
        for epoch, seed in state["history"][len(self.history) :]:
            self.draw(epoch, seed)
        for part, saved in zip(self.stateful, state["parts"], strict=False):
            part.load_state_dict(copy.deepcopy(saved))
        self.restore_generators(state["generators"])

    def restore_generators(self, states: list[Any]) -> None:
        for generator, state in zip(self.generators, states, strict=False):
            randomness.set_state(generator, state)

    def draw(self, epoch: int, seed: int) -> Iterator[Any]:
        if self._secretive:
            self.history.append((epoch, seed))
        for part in self.parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        for _ in range(2):
            chunks = self._chunks(seed)
            # A state saved at the end of a pass can make the next pass empty.
            if (first := next(chunks, None)) is not None:
                return chain(first, chain.from_iterable(chunks))
        return iter(())

    def _chunks(self, seed: int) -> Iterator[list[Any]]:
        size, source = self.length() or _CHUNK, None
        while True:
            with randomness.preserved():
                randomness.reseed(seed := randomness.derive(seed))
                source = iter(self.sampler) if source is None else source
                # One more than its length, so that the code after the sampler's loop runs now.
                chunk = list(islice(source, size + 1))
            if chunk:
                yield chunk
            if len(chunk) <= size:
                return


def whole(sampler: DistributedSampler) -> DistributedSampler:
    """The same order, before it is dealt out to ranks."""
    return DistributedSampler(
        sampler.dataset, num_replicas=1, rank=0, shuffle=sampler.shuffle, seed=sampler.seed
    )
