"""Requests between ranks that are not in step, over torch.distributed's send and receive."""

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

from trainer.chain.distributed.group import Ranks

_REQUEST, _REPLY = 0, 1
# A peer may have nothing to ask for as long as it likes. If it dies, its connection closes.
_IDLE = timedelta(days=3650)
_FAREWELL = timedelta(seconds=2)
# A message's first part has this size, and holds the whole of a short one.
_OPENING_BYTES, _LENGTH_BYTES = 256, 8


class Service:
    """Every rank answers the others, each in a thread of its own. All ranks must create it together.

    ``answer(rank, request)`` may block. Requests and answers are plain values and tensors, which arrive on
    the CPU. ``on_failure`` is told, from any thread, that a rank is gone, so that it can end such waits.
    """

    def __init__(
        self, ranks: Ranks, answer: Callable[[int, Any], Any], on_failure: Callable[[BaseException], None]
    ) -> None:
        self.ranks, self.answer, self.on_failure = ranks, answer, on_failure
        self.failure: BaseException | None = None
        self._group = dist.new_group(backend="gloo", timeout=ranks.timeout)
        self._peers = [peer for peer in range(ranks.size) if peer != ranks.rank]
        self._counting = threading.Lock()
        self._threads = [threading.Thread(target=self._serve, args=(p,), daemon=True) for p in self._peers]
        for thread in self._threads:
            thread.start()

    def ask(self, requests: Mapping[int, Any]) -> dict[int, Any]:
        """The answers of several ranks, which work on them at the same time. One may be this rank."""
        if self.failure is not None:
            raise self.failure
        others = [peer for peer in requests if peer != self.ranks.rank]
        sending = [work for peer in others for work in self._send(("ask", requests[peer]), peer, _REQUEST)]
        answers = {peer: self.answer(peer, requests[peer]) for peer in requests if peer not in others}
        for work in sending:
            work.wait()
        for peer in others:
            failed, answers[peer] = self._receive(peer, _REPLY, self.ranks.timeout)
            if failed:
                raise RuntimeError(f"Rank {peer} could not answer: {answers[peer]}")
        return answers

    def _serve(self, peer: int) -> None:
        try:
            while (message := self._receive(peer, _REQUEST, _IDLE))[0] == "ask":
                try:
                    reply = False, self.answer(peer, message[1])
                except Exception as error:
                    self._fail(error)
                    reply = True, f"{type(error).__name__}: {error}"
                for work in self._send(reply, peer, _REPLY):
                    work.wait()
            if message[0] == "failed":
                raise RuntimeError(f"Connection closed by peer: rank {peer} has left the gloo group.")
        except Exception as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self.failure = self.failure or error
        self.on_failure(self.failure)

    def close(self, failed: bool) -> None:
        """Unless ``failed``, all ranks call this together, and have nothing more to ask."""
        if failed:
            self._fail(
                RuntimeError(f"Connection closed by peer: rank {self.ranks.rank} has left the gloo group.")
            )
        for peer in self._peers:
            with suppress(RuntimeError):
                for work in self._send(("failed" if failed else "done", None), peer, _REQUEST):
                    work.wait(_FAREWELL if failed else self.ranks.timeout)
        for thread in self._threads:
            thread.join((_FAREWELL if failed else self.ranks.timeout).total_seconds())
        if not failed:
            dist.destroy_process_group(self._group)

    def _send(self, message: Any, peer: int, tag: int) -> list[Any]:
        packer = _Packer(file := io.BytesIO())
        packer.dump(message)
        text = len(file.getvalue()).to_bytes(_LENGTH_BYTES, "little") + file.getvalue()
        whole = torch.frombuffer(bytearray(text.ljust(_OPENING_BYTES, b"\0")), dtype=torch.uint8)
        parts = [
            part for part in (whole[:_OPENING_BYTES], whole[_OPENING_BYTES:], *packer.parts) if len(part)
        ]
        with self._counting:
            self.ranks.bytes_sent += sum(map(len, parts))
        return [dist.isend(part, peer, self._group, tag) for part in parts]

    def _receive(self, peer: int, tag: int, patience: timedelta) -> Any:
        def post(tensor: Tensor) -> Any:
            return dist.irecv(_as_bytes(tensor), peer, self._group, tag)

        post(opening := torch.empty(_OPENING_BYTES, dtype=torch.uint8)).wait(patience)
        text = opening.numpy().tobytes()
        missing = int.from_bytes(text[:_LENGTH_BYTES], "little") + _LENGTH_BYTES - _OPENING_BYTES
        if missing > 0:
            post(rest := torch.empty(missing, dtype=torch.uint8)).wait()
            text += rest.numpy().tobytes()
        unpacker = _Unpacker(io.BytesIO(text[_LENGTH_BYTES:]))
        message = unpacker.load()
        for work in [post(tensor) for tensor in unpacker.parts if tensor.numel()]:
            work.wait()
        return message


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


class _Packer(pickle.Pickler):
    """Leaves the tensors out, to be sent from their own memory."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.parts: list[Tensor] = []

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        if value.numel():
            self.parts.append(_as_bytes(value.detach().resolve_conj().cpu().contiguous()))
        return tuple(value.shape), value.dtype


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.parts: list[Tensor] = []

    def persistent_load(self, described: Any) -> Tensor:
        self.parts.append(torch.empty(described[0], dtype=described[1]))
        return self.parts[-1]
