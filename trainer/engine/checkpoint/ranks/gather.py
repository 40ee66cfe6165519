"""Brings each rank's own state to rank 0 for a checkpoint, in memory that does not grow with the ranks."""

import mmap
import pickle
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import torch
import torch.distributed as dist
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor

from trainer.chain.distributed.group import Ranks
from trainer.chain.runtime import State
from trainer.chain.trees import map_leaves
from trainer.engine.checkpoint.files.torch_file import CheckpointNotWritten
from trainer.engine.checkpoint.memory import spool
from trainer.engine.checkpoint.memory.storages import Packed, Packing, Unpacking, is_plain

_CPU = torch.device("cpu")
_CHUNK_BYTES = 1 << 22
# A state with less than this in tensors, such as a data position and random generators, is simply pickled.
_MIN_SPOOLED_BYTES = 1 << 16


def gather_for_checkpoint(state: State, ranks: Ranks, path: str) -> list[State]:
    """Returns every rank's state on rank 0, with its tensors on the CPU, and an empty list on other ranks.

    The ranks send their tensors in turn, and rank 0 writes them to a temporary file beside ``path`` as they
    arrive. If that fails or a rank is lost, all ranks that are left raise the same error.
    """
    if not ranks.needs_collective():
        return [move_data_to_device(state, _CPU)]
    if ranks.rank != 0:
        _send(state, ranks, path)
        return []
    receiver = _Receiver(ranks, path)
    try:
        others = receiver.receive_all()
    finally:
        receiver.close()
    return [move_data_to_device(state, _CPU), *others]


class RankLost(RuntimeError):
    """A rank stopped while the states were gathered."""


@contextmanager
def _communicating(peer: int, path: str) -> Iterator[None]:
    """Surrounds a send or a receive. gloo reports a lost peer as a plain ``RuntimeError``."""
    try:
        yield
    except RuntimeError as error:
        raise RankLost(
            f"Could not write {path}: rank {peer} has stopped or does not answer. Earlier checkpoints are "
            f"intact: see that rank's log for the cause, then resume. ({error})"
        ) from error


def _send_object(value: Any, peer: int, ranks: Ranks, path: str) -> None:
    # Pickled first, so that a value which cannot be pickled is not reported as a lost rank.
    data = pickle.dumps(value)
    with _communicating(peer, path):
        dist.send_object_list([data], dst=ranks.members[peer], group=ranks.host_group, device=_CPU)


def _receive_object(peer: int, ranks: Ranks, path: str) -> Any:
    box = [b""]
    with _communicating(peer, path):
        dist.recv_object_list(box, src=ranks.members[peer], group=ranks.host_group, device=_CPU)
    return pickle.loads(box[0])


def _send(state: State, ranks: Ranks, path: str) -> None:
    """Sends rank 0 an outline of ``state`` without the tensors' values, and then those in chunks."""
    packing = Packing()
    outline = map_leaves(
        state, lambda _, value: packing.add(value) if is_plain(value) and value.numel() else value
    )
    if packing.nbytes < _MIN_SPOOLED_BYTES:
        outline, packing = state, Packing()
    _send_object((move_data_to_device(outline, _CPU), packing.nbytes), 0, ranks, path)
    for chunk in _chunks(packing):
        with _communicating(0, path):
            dist.send(chunk, dst=ranks.members[0], group=ranks.host_group)
    failure = _receive_object(0, ranks, path)
    if failure is not None:
        raise failure


def _chunks(packing: Packing) -> Iterator[Tensor]:
    """Yields the packed bytes, ``_CHUNK_BYTES`` at a time. One storage at a time leaves the device."""
    chunk = torch.zeros(min(_CHUNK_BYTES, packing.nbytes), dtype=torch.uint8, device=_CPU)
    sent = 0
    for position, storage in packing.storages.items():
        remaining = torch.empty(0, dtype=torch.uint8, device=_CPU).set_(storage.cpu())
        while len(remaining):
            if position == sent + _CHUNK_BYTES:
                yield chunk
                sent = position
            target = chunk[position - sent :][: len(remaining)]
            target.copy_(remaining[: len(target)])
            position += len(target)
            remaining = remaining[len(target) :]
    if packing.nbytes:
        yield chunk[: packing.nbytes - sent]


class _Receiver:
    """Rank 0's side. After a failure it still takes what the others send, so that it can tell them of it."""

    def __init__(self, ranks: Ranks, path: str) -> None:
        self.ranks = ranks
        self.path = path
        self.folder = Path(tempfile.gettempdir()) if "://" in path else Path(path).parent
        self.file: IO[bytes] | None = None
        self.failure: Exception | None = None

    def receive_all(self) -> list[State]:
        """Returns the states of ranks 1 and up, or raises the first failure on every rank that is left."""
        outlines: dict[int, tuple[State, int]] = {}
        size = 0
        for rank in range(1, self.ranks.size):
            try:
                outline, nbytes = _receive_object(rank, self.ranks, self.path)
                self._receive_bytes(rank, size, nbytes)
            except RankLost as error:
                self.failure = self.failure or error
                continue
            outlines[rank] = outline, size
            size += -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        states = []
        if self.failure is None:
            with self._recording_disk_errors():
                states = self._unpacked(list(outlines.values()))
        for rank in outlines:
            # A rank that is lost after it has sent its state fails the next collective.
            with suppress(RankLost):
                _send_object(self.failure, rank, self.ranks, self.path)
        if self.failure is not None:
            raise self.failure
        return states

    def _receive_bytes(self, rank: int, base: int, nbytes: int) -> None:
        buffer = torch.empty(min(_CHUNK_BYTES, nbytes), dtype=torch.uint8, device=_CPU)
        for position in range(0, nbytes, _CHUNK_BYTES):
            chunk = buffer[: nbytes - position]
            with _communicating(rank, self.path):
                dist.recv(chunk, src=self.ranks.members[rank], group=self.ranks.host_group)
            if self.failure is None:
                with self._recording_disk_errors():
                    self._write(chunk, base + position)

    def _write(self, chunk: Tensor, position: int) -> None:
        if self.file is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            # It has no name, so even a kill leaves nothing behind.
            self.file = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
        self.file.seek(position)
        self.file.write(chunk.numpy().data)

    def _unpacked(self, outlines: list[tuple[State, int]]) -> list[State]:
        if self.file is None:
            return [outline for outline, _ in outlines]
        mapping = spool.map_file(self.file)
        return [_with_tensors(outline, Unpacking(mapping, base)) for outline, base in outlines]

    @contextmanager
    def _recording_disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = CheckpointNotWritten(self.folder / Path(self.path).name, error)

    def close(self) -> None:
        """Closes the temporary file. Its mapping keeps the data until the checkpoint is written."""
        if self.file is not None:
            # Closing flushes, which on a full disk fails once more.
            with suppress(OSError):
                self.file.close()


def _with_tensors(outline: State, block: Unpacking) -> State:
    return map_leaves(outline, lambda _, value: block.tensor(value) if isinstance(value, Packed) else value)
