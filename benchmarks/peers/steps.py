"""The rows that time whole training steps."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from benchmarks.peers import loops
from benchmarks.peers.contest import Entrant, Turn, started
from benchmarks.peers.figures import FLAT, LEVEL, Figure, Missing, in_turn, peer_module, timed
from benchmarks.peers.setting import TINY, Gpt, Setting

_SAVES = 9


def _contest(entrants: Mapping[str, Entrant], setting: Setting) -> dict[str, list[Turn]]:
    with started(entrants, setting) as turns:
        return in_turn(turns, setting.sizes.rounds)


def _seconds(turns: list[Turn]) -> list[float]:
    return [turn.seconds for turn in turns]


def step(setting: Setting) -> Iterator[Figure]:
    yield from _no_blocks("A step, no blocks", setting.sizes.step, 1.03, setting)


def short_step(setting: Setting) -> Iterator[Figure]:
    yield from _no_blocks("A short step, no blocks", setting.sizes.short_step, None, setting)


def _no_blocks(work: str, gpt: Gpt, at_most: float | None, setting: Setting) -> Iterator[Figure]:
    entrants = {
        name: Entrant(partial(loop, setting, gpt), setting.sizes.steps_a_turn)
        for name, loop in (
            ("ours", loops.command_line),
            ("bare", loops.bare),
            ("stock", loops.stock_lightning),
        )
    }
    ours, bare, stock = map(_seconds, _contest(entrants, setting).values())
    yield Figure(work, "a bare torch loop", ours, bare, at_most)
    yield Figure(work, "stock Lightning", ours, stock)


def chain(setting: Setting) -> Iterator[Figure]:
    yield from _four_blocks("A step of four blocks", setting.sizes.step, 1, setting)


def short_chain(setting: Setting) -> Iterator[Figure]:
    yield from _four_blocks("A short step of four blocks", setting.sizes.short_step, None, setting)


def compiled_chain(setting: Setting) -> Iterator[Figure]:
    yield from _four_blocks("A compiled step of four blocks", setting.sizes.step, 1 / 1.1, setting, True)


def _four_blocks(
    work: str, gpt: Gpt, at_most: float | None, setting: Setting, compiled: bool = False
) -> Iterator[Figure]:
    peer = "wired by hand"
    try:
        peer_module("timm.optim")
    except Missing as reason:
        yield Figure(work, peer, skipped=str(reason))
        return
    sizes, names = setting.sizes, "recompute,lamb,ema,amp,compile" if compiled else "recompute,lamb,ema,amp"
    both: list[Callable[..., None]] = [
        partial(loops.command_line, extra=[f"+strategy=[{names}]", "strategy.amp.dtype=bf16"]),
        partial(loops.wired_by_hand, compiled=compiled),
    ]
    entrants = {
        name: Entrant(partial(loop, setting, gpt), sizes.steps_a_turn, count_tensors=True)
        for name, loop in zip(("ours", peer), both, strict=True)
    }
    ours, theirs = _contest(entrants, setting).values()
    yield Figure(work, peer, _seconds(ours), _seconds(theirs), at_most)
    peaks = [ours[0].tensors], [theirs[0].tensors]
    yield Figure("Its peak of tensor memory", peer, *peaks, None if at_most is None else 1, "B")


def checkpoint(setting: Setting) -> Iterator[Figure]:
    """The wait is what a step takes longer when it is saved. All by the wall clock, as disks take no CPU."""
    run, device = setting.scratch / "saving", setting.device
    saving = ["checkpoint.every_n_steps=1", "checkpoint.keep=1", f"hydra.run.dir={run}"]
    entrants = {
        name: Entrant(partial(loops.command_line, setting, setting.sizes.saved, extra), 1, wall=True)
        for name, extra in (("saving", saving), ("plain", []))
    }
    with started(entrants, setting) as turns:
        state = torch.load(run / "checkpoints" / "last.ckpt", map_location=device)
        tensors: list[Tensor] = []
        apply_to_collection(state, Tensor, tensors.append)

        def save() -> None:
            with (setting.scratch / "blocking.ckpt").open("wb") as file:
                torch.save(state, file)
                file.flush()
                os.fsync(file.fileno())

        variants = {
            "wait": lambda: turns["saving"]().seconds - turns["plain"]().seconds,
            "save": timed(save, device, wall=True),
            "copy": timed(lambda: [tensor.to("cpu", copy=True) for tensor in tensors], device, wall=True),
        }
        times = in_turn(variants, min(_SAVES, setting.sizes.rounds))
    yield Figure("The wait for a checkpoint", "a blocking save", times["wait"], times["save"])
    yield Figure("The wait for a checkpoint", "a copy in memory", times["wait"], times["copy"], LEVEL)


def _grown(work: str, usual: str, entrants: Mapping[str, Entrant], setting: Setting) -> Iterator[Figure]:
    large, small = _contest(entrants, setting).values()
    yield Figure(f"A step {work}", usual, _seconds(large), _seconds(small), FLAT)
    yield Figure("Its resident memory", usual, [large[-1].resident], [small[-1].resident], FLAT, "B")


def more_steps(setting: Setting) -> Iterator[Figure]:
    sizes, loop = setting.sizes, partial(loops.command_line, setting, TINY, ["+strategy=[lamb,ema,clip]"])
    counts = sizes.run_steps * sizes.growth, sizes.run_steps
    entrants = {str(count): Entrant(loop, sizes.steps_a_turn, warm_up=count) for count in counts}
    yield from _grown(f"after {counts[0]}", f"after {counts[1]}", entrants, setting)


def more_text(setting: Setting) -> Iterator[Figure]:
    sizes = setting.sizes
    counts = sizes.corpus_bytes * sizes.growth, sizes.corpus_bytes
    entrants = {
        str(n): Entrant(partial(loops.command_line, setting, TINY, text=setting.text(n)), sizes.steps_a_turn)
        for n in counts
    }
    yield from _grown(f"on {counts[0] / 1e6:g} MB", f"on {counts[1] / 1e6:g} MB", entrants, setting)
