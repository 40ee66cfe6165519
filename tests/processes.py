"""Runs a function on real ranks. They fork from a server that has imported Lightning, to start at once."""

import io
import logging
import multiprocessing
import os
import tempfile
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from tests.lightning.package import NAME

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["tests.lightning.package", "torch._dynamo", "trainer.app.cli", "trainer.app.commands.job"]
)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def on_ranks(size, function, *args, **kwargs):
    """Each rank's result of a module-level ``function``, called inside a gloo group of ``size``."""
    with tempfile.TemporaryDirectory() as folder:
        pipes, processes = [], []
        for index in range(size):
            reader, writer = CONTEXT.Pipe(duplex=False)
            process = CONTEXT.Process(
                target=_main, args=(index, size, folder, writer, function, args, kwargs)
            )
            process.start()
            writer.close()
            pipes.append(reader)
            processes.append(process)
        try:
            results = {}
            while len(results) < size:
                for pipe in wait([pipe for pipe in pipes if pipe not in results]):
                    failed, value = torch.load(io.BytesIO(pipe.recv_bytes()), weights_only=False)
                    assert not failed, f"rank {pipes.index(pipe)} failed:\n{value}"
                    results[pipe] = value
            return [results[pipe] for pipe in pipes]
        finally:
            for process in processes:
                process.kill()
                process.join()


def _main(index, size, folder, pipe, function, args, kwargs):
    os.environ.update(LOCAL_RANK=str(index), MASTER_ADDR="127.0.0.1")
    logging.getLogger(NAME).setLevel(logging.ERROR)
    buffer = io.BytesIO()
    try:
        if size > 1:
            dist.init_process_group("gloo", f"file://{folder}/store", rank=index, world_size=size)
        torch.save((False, function(*args, **kwargs)), buffer)
    except BaseException:
        torch.save((True, traceback.format_exc()), buffer := io.BytesIO())
    pipe.send_bytes(buffer.getvalue())
    # A rank that left early would break the others' last collective.
    multiprocessing.parent_process().join()
