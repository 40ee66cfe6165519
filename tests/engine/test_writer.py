"""The copy of a checkpoint, and the thread that writes it."""

import threading
from collections import deque
from types import SimpleNamespace

import pytest
import torch

from trainer.engine.checkpoint.async_writer import AsyncWriter
from trainer.engine.checkpoint.memory.snapshot import size_of, snapshot

PLENTY = 1 << 40


def test_a_snapshot_keeps_values_layouts_and_ties_and_shares_nothing_with_the_original():
    base = torch.arange(24.0).view(2, 3, 4)

    def build(base):
        return {
            "tied": [base, base.detach(), base[1].T],
            "odd": (base.to_sparse(), torch.nn.Parameter(base.bfloat16()), (base * 1j).conj(), base[:0]),
            "inside": deque([base + 1]),
        }

    state, expected = build(base), build(base.clone())
    copy = snapshot(state)
    with torch.no_grad():
        for tensor in (base, *state["odd"], *state["inside"]):
            tensor.zero_()
    torch.testing.assert_close(copy, expected, rtol=0, atol=0)
    assert copy["tied"][2].stride() == (1, 4) and type(copy["odd"][1]) is torch.nn.Parameter
    assert len({tensor.untyped_storage().data_ptr() for tensor in copy["tied"]}) == 1
    assert size_of(state["tied"]) == 96


@pytest.mark.parametrize(
    ("room", "state", "reason"),
    [
        (0, [torch.ones(3)], "no room"),
        (PLENTY, [[torch.ones(3, requires_grad=True).to_sparse() * 2]], "copied"),
    ],
)
def test_without_a_copy_the_tasks_run_at_once_and_in_order(room, state, reason, monkeypatch):
    said, done, writer = [], [], AsyncWriter(lambda: room)
    monkeypatch.setattr("trainer.engine.checkpoint.async_writer.log.info", said.append)
    for _ in range(2):
        with writer.deferring():
            writer.run(lambda: done.append("before"))
            writer.write(lambda given: done.append((given is state, threading.current_thread())), state)
            writer.run(lambda: done.append("after"))
    assert done == ["before", (True, threading.current_thread()), "after"] * 2
    assert len(said) == 1 and reason in said[0]


def test_a_failed_task_cancels_the_rest_and_is_raised_before_the_next_save():
    done, writer = [], AsyncWriter(lambda: PLENTY)
    with writer.deferring():
        writer.run(lambda: 1 / 0)
        writer.write(done.append, {})
    with pytest.raises(ZeroDivisionError), writer.deferring():
        done.append("the next save")
    assert not done


def test_copies_from_a_gpu_take_turns_in_one_pinned_buffer_of_their_exact_size(monkeypatch):
    pinned = {}
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, nbytes, flags: pinned.update({address: nbytes}),
        cudaHostUnregister=pinned.pop,
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "check_error", lambda code: None)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    monkeypatch.setattr("trainer.engine.checkpoint.memory.snapshot._gpus", lambda tensors: {"a GPU"})
    # There is room for one copy, of which the host counts the pinned buffer as used.
    writer, seen = AsyncWriter(lambda: (1 << 27) + 70_000 - sum(pinned.values())), []

    def note(copy):
        [(address, nbytes)] = pinned.items()
        seen.append((float(copy[0][0]), nbytes, all(0 <= t.data_ptr() - address < nbytes for t in copy)))

    for value, size in ((1.0, 4112), (2.0, 4112), (3.0, 16), (4.0, 8208)):
        with writer.deferring():
            writer.write(note, [torch.full((size,), value), torch.zeros(size)])
            if value == 3:
                # The buffer is still in use.
                writer.write(note, [torch.full((size,), -value)])
    writer.finish()
    small, large = 2 * 4 * 4112, 2 * 4 * 8208
    assert seen == [
        (1, small, True),
        (2, small, True),
        (3, small, True),
        (-3, small, False),
        (4, large, True),
    ]
    del writer
    assert not pinned
