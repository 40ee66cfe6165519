"""Remote procedure calls between asynchronous ranks, over torch.distributed's send and receive."""

import io
import pickle
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.chain.asynchronous.errors import PeerLost
from trainer.chain.distributed.group import Ranks

_REQUEST_TAG, _REPLY_TAG = 0, 1
# A peer may go without a request for any length of time. If it dies, its connection closes.
_IDLE_TIMEOUT = timedelta(days=3650)
_TIMEOUT_AFTER_FAILURE = timedelta(seconds=2)
# A message starts with a part of this fixed size, which holds its length and all of a short message.
_HEADER_BYTES = 256
_LENGTH_BYTES = 8


class Service:
    """Lets each rank answer the requests of the others, with one thread for each peer.

    All ranks must create it together. Requests and answers are plain values and tensors, which arrive on the
    CPU.

    Args:
        ranks: The group. Peers are named by their ranks in it.
        answer: Called with a peer's rank and its request, and returns the answer. It may block.
        on_failure: Called from any thread when a rank has failed, so that it can end waits in ``answer``.
    """

    def __init__(
        self, ranks: Ranks, answer: Callable[[int, Any], Any], on_failure: Callable[[BaseException], None]
    ) -> None:
        self.ranks = ranks
        self.answer = answer
        self.on_failure = on_failure
        self.failure: BaseException | None = None
        self._group = ranks.new_group("gloo")
        self._peers = [peer for peer in range(ranks.size) if peer != ranks.rank]
        self._traffic_lock = threading.Lock()
        self._threads = [threading.Thread(target=self._serve, args=(p,), daemon=True) for p in self._peers]
        for thread in self._threads:
            thread.start()

    def ask(self, requests: Mapping[int, Any]) -> dict[int, Any]:
        """Sends one request to each of several ranks, which may include this one, and returns the answers.

        Raises:
            PeerLost: If another rank has left the run.
        """
        if self.failure is not None:
            raise self.failure
        remote = [peer for peer in requests if peer != self.ranks.rank]
        sends = [work for peer in remote for work in self._send(("ask", requests[peer]), peer, _REQUEST_TAG)]
        answers = {peer: self.answer(peer, requests[peer]) for peer in requests if peer not in remote}
        for work in sends:
            work.wait()
        for peer in remote:
            status, answers[peer] = self._receive(peer, _REPLY_TAG, self.ranks.timeout)
            if status != "ok":
                error_type = PeerLost if status == "lost peer" else RuntimeError
                raise error_type(f"Rank {peer} could not answer: {answers[peer]}")
        return answers

    def _serve(self, peer: int) -> None:
        try:
            while True:
                kind, request = self._receive(peer, _REQUEST_TAG, _IDLE_TIMEOUT)
                if kind == "done":
                    return
                if kind == "failed":
                    raise _left_the_run(peer)
                for work in self._send(self._reply_to(peer, request), peer, _REPLY_TAG):
                    work.wait()
        except Exception as error:
            self._fail(error)

    def _reply_to(self, peer: int, request: Any) -> tuple[str, Any]:
        try:
            return "ok", self.answer(peer, request)
        except Exception as error:
            self._fail(error)
            status = "lost peer" if isinstance(error, PeerLost) else "error"
            return status, f"{type(error).__name__}: {error}"

    def _fail(self, error: BaseException) -> None:
        self.failure = self.failure or error
        self.on_failure(self.failure)

    def close(self, failed: bool) -> None:
        """Stops the service. Unless ``failed``, all ranks call this together, after their last request."""
        if failed:
            self._fail(_left_the_run(self.ranks.rank))
        timeout = _TIMEOUT_AFTER_FAILURE if failed else self.ranks.timeout
        for peer in self._peers:
            with suppress(RuntimeError):
                for work in self._send(("failed" if failed else "done", None), peer, _REQUEST_TAG):
                    work.wait(timeout)
        for thread in self._threads:
            thread.join(timeout.total_seconds())
        if not failed:
            dist.destroy_process_group(self._group)

    def _send(self, message: Any, peer: int, tag: int) -> list[Any]:
        """Starts sending a header, the rest of the pickle, and each tensor. Returns the work handles."""
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.dump(message)
        data = len(file.getvalue()).to_bytes(_LENGTH_BYTES, "little") + file.getvalue()
        buffer = torch.frombuffer(bytearray(data.ljust(_HEADER_BYTES, b"\0")), dtype=torch.uint8)
        parts = [buffer[:_HEADER_BYTES], buffer[_HEADER_BYTES:], *pickler.tensors]
        with self._traffic_lock:
            self.ranks.bytes_sent += sum(map(len, parts))
        return [dist.isend(part, self.ranks.members[peer], self._group, tag) for part in parts if len(part)]

    def _receive(self, peer: int, tag: int, timeout: timedelta) -> Any:
        def start_receiving(tensor: Tensor) -> Any:
            return dist.irecv(_as_bytes(tensor), self.ranks.members[peer], self._group, tag)

        header = torch.empty(_HEADER_BYTES, dtype=torch.uint8)
        start_receiving(header).wait(timeout)
        data = header.numpy().tobytes()
        missing = int.from_bytes(data[:_LENGTH_BYTES], "little") + _LENGTH_BYTES - _HEADER_BYTES
        if missing > 0:
            rest = torch.empty(missing, dtype=torch.uint8)
            start_receiving(rest).wait()
            data += rest.numpy().tobytes()
        unpickler = _Unpickler(io.BytesIO(data[_LENGTH_BYTES:]))
        message = unpickler.load()
        receives = [start_receiving(tensor) for tensor in unpickler.tensors if tensor.numel()]
        for work in receives:
            work.wait()
        return message


def _left_the_run(rank: int) -> PeerLost:
    return PeerLost(f"Rank {rank} has failed and left the run.")


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


class _Pickler(pickle.Pickler):
    """Pickles only the shape and dtype of each tensor, so that its values can be sent without a copy."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: Any) -> tuple[tuple[int, ...], torch.dtype] | None:
        if not isinstance(value, Tensor):
            return None
        if value.numel():
            self.tensors.append(_as_bytes(value.detach().resolve_conj().cpu().contiguous()))
        return tuple(value.shape), value.dtype


class _Unpickler(pickle.Unpickler):
    """Allocates an empty tensor for each one that ``_Pickler`` left out, to receive its values into."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_load(self, description: tuple[tuple[int, ...], torch.dtype]) -> Tensor:
        shape, dtype = description
        self.tensors.append(torch.empty(shape, dtype=dtype))
        return self.tensors[-1]
