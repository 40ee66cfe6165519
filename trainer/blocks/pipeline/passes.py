"""The forward and backward passes of one batch on one rank."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainer.blocks.pipeline.layers import Layers, StagePass
from trainer.blocks.pipeline.links import Links
from trainer.chain import Refused
from trainer.chain.seeds import derive


class BatchPasses:
    """What a ``Schedule`` calls: receives a message, runs this rank's layers, and sends the result on.

    Args:
        layers: The wrapped layers.
        links: To the neighbours.
        length: That of a header.
        seed: The batch's seed, which is the same on all stages.
        step: Runs ``training_step`` on a micro-batch, given its number and whether this rank runs it again.
        finish: On the last stage, takes that number and the step's output, and returns the loss to start the
            backward pass from.
        buffers: The buffers that must not keep what the skipped part of a step writes to them.
    """

    def __init__(
        self,
        layers: Layers,
        links: Links,
        length: int,
        seed: int,
        step: Callable[[int, bool], Any],
        finish: Callable[[int, Any], Tensor | None],
        buffers: Callable[[], Mapping[str, Tensor]] = dict,
    ) -> None:
        self.layers, self.links, self.length, self.seed = layers, links, length, seed
        self.step, self.finish, self.buffers = step, finish, buffers
        self._in_flight: dict[tuple[int, int], tuple[Sequence[Tensor], Sequence[Tensor | None]]] = {}
        """What each pass has received and computed, until its backward pass."""
        self._nothing = torch.zeros(1, length, dtype=torch.float64)

    def _announce(self, part: int) -> None:
        """Tells sharding which layers come next, so that it keeps an order of collectives for each run."""
        self.layers.site.layout.run = part // self.layers.ranks.size

    def forward(self, part: int, micro_batch: int, header: Tensor) -> Tensor:
        layers, runs = self.layers, self.layers.cuts.runs
        self._announce(part)
        received: Any = self.links.of[-1].receive(header) if part else []
        current = StagePass(runs[part], received)
        if part:
            current.buffers = {buffer: buffer.clone() for buffer in self.buffers().values()}
        step = partial(self.step, micro_batch, part + layers.ranks.size < len(runs))
        output = run_step(layers, current, derive(self.seed, micro_batch), step)
        is_last = part == len(runs) - 1
        reached_end = current.next_position == runs[-1].stop if is_last else current.outgoing is not None
        # A step that returns None skips its batch, which it may decide before it calls the model.
        if output is not None and not reached_end:
            raise Refused(
                f"training_step returned a loss without calling {layers.cuts.layers[current.next_position]}, "
                "but pipeline needs every micro-batch to pass each layer once. Switch off whatever skips "
                "layers, or remove pipeline."
            )
        if is_last:
            self._in_flight[part, micro_batch] = received, [self.finish(micro_batch, output)]
            return self._nothing
        # Other blocks may have hooked the tensors that the step returned, which are these.
        self._in_flight[part, micro_batch] = received, current.outgoing or []
        return self.links.to[1].send(current.outgoing or [], self.length)

    def backward(self, part: int, micro_batch: int, header: Tensor) -> Tensor:
        self._announce(part)
        received, computed = self._in_flight.pop((part, micro_batch))
        if part == len(self.layers.cuts.runs) - 1:
            grads = [None if loss is None else torch.ones_like(loss) for loss in computed]
        else:
            grads = self.links.of[1].receive(header)
        pairs = [
            (t, g)
            for t, g in zip(computed, grads, strict=True)
            if g is not None and t is not None and t.requires_grad
        ]
        if pairs:
            self.layers.in_backward = True
            try:
                torch.autograd.backward([tensor for tensor, _ in pairs], [grad for _, grad in pairs])
            finally:
                self.layers.in_backward = False
        return self.links.to[-1].send([t.grad for t in received], self.length) if part else self._nothing


def run_step(layers: Layers, current: StagePass | None, seed: int, step: Callable[[], Any]) -> Any:
    """Returns the output of ``step``: as the pass ``current``, or if that is None on all stages together."""
    layers.current, layers.seed = current, seed
    layers.reseed("start")
    try:
        return step()
    finally:
        layers.current = layers.seed = None
