"""Reads a stream in a forked process, so that a failed attempt leaves the real stream untouched."""

import io
import logging
import multiprocessing
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch

from trainer.chain import randomness

T = TypeVar("T")

# Larger shared tensors hold data, which reading does not change.
_MAX_SHARED_VALUES = 1024


def in_forked_process(attempt: Callable[[], T], stream: Any, seconds: float) -> T | None:
    """Returns the result of ``attempt``, or None if it fails, crashes or takes longer than ``seconds``.

    ``attempt`` may read ``stream``, which stays as it is in this process.
    """
    if multiprocessing.current_process().daemon:
        # Such a process, as in a multiprocessing.Pool, may not have children.
        return None
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_run_and_send, args=(attempt, sender))
    with receiver, _shared_parts_preserved(stream):
        with sender:
            process.start()
        try:
            result = pickle.loads(receiver.recv_bytes()) if receiver.poll(seconds) else None
            # The process needs a moment to end its own loader workers.
            process.join(5)
            return result
        except EOFError:
            return None
        finally:
            process.kill()
            process.join()


def _run_and_send(attempt: Callable[[], Any], sender: Connection) -> None:
    # The parent's thread pool does not exist here.
    torch.set_num_threads(1)
    # What the stream logs during a trial does not apply to the real run.
    logging.disable()
    try:
        result = attempt()
    except Exception:
        # If the fault is the stream's own, the real read raises it again, with its traceback.
        result = None
    # Connection.send would pass tensors as handles, which end with this process.
    sender.send_bytes(pickle.dumps(result))


@contextmanager
def _shared_parts_preserved(stream: Any) -> Iterator[None]:
    """Restores what a forked process shares with its parent: file offsets and tensors in shared memory."""
    offsets = {}
    tensors = []
    for value in randomness.reachable(stream):
        if isinstance(value, io.IOBase):
            with suppress(OSError, ValueError):
                offsets[value.fileno()] = os.lseek(value.fileno(), 0, os.SEEK_CUR)
        elif isinstance(value, torch.Tensor) and value.numel() <= _MAX_SHARED_VALUES and value.is_shared():
            tensors.append((value, value.clone()))
    try:
        yield
    finally:
        for descriptor, offset in offsets.items():
            os.lseek(descriptor, offset, os.SEEK_SET)
        for tensor, before in tensors:
            if not tensor.equal(before):
                tensor.detach().copy_(before)
