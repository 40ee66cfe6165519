"""The copy of a checkpoint, and the thread that writes it."""

import threading
from collections import deque

import pytest
import torch

from trainer.engine.snapshot import size_of, snapshot
from trainer.engine.writer import Writer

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
    said, done, writer = [], [], Writer(lambda: room)
    monkeypatch.setattr("trainer.engine.writer.log.info", said.append)
    for _ in range(2):
        with writer.deferring():
            writer.run(lambda: done.append("before"))
            writer.write(lambda given: done.append((given is state, threading.current_thread())), state)
            writer.run(lambda: done.append("after"))
    assert done == ["before", (True, threading.current_thread()), "after"] * 2
    assert len(said) == 1 and reason in said[0]


def test_a_failed_task_cancels_the_rest_and_is_raised_before_the_next_save():
    done, writer = [], Writer(lambda: PLENTY)
    with writer.deferring():
        writer.run(lambda: 1 / 0)
        writer.write(done.append, {})
    with pytest.raises(ZeroDivisionError), writer.deferring():
        done.append("the next save")
    assert not done
