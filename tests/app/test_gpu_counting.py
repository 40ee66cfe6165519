"""Counting and reserving GPUs, with torch's answers replaced."""

import os
import tempfile

import torch

from tests.processes import CONTEXT, on_ranks
from trainer.app.launch.gpus import count_gpus, free_gpus


def count_and_note_who_asked(folder):
    def answering(value):
        def ask():
            (folder / str(os.getpid())).touch()
            return value

        return ask

    torch.cuda.is_available, torch.cuda.device_count = answering(True), answering(3)
    return count_gpus(), os.getpid()


def test_the_process_that_will_fork_never_asks_cuda(tmp_path):
    [(count, pid)] = on_ranks(1, count_and_note_who_asked, tmp_path)
    (asker,) = tmp_path.iterdir()
    assert count == 3 and asker.name != str(pid)


def hold_one_gpu(folder, job, step, results, release):
    tempfile.tempdir = folder
    os.environ.update(SLURM_JOB_ID=job, SLURM_STEP_ID=step, CUDA_VISIBLE_DEVICES="0,1")
    with free_gpus(1, visible=2, wait=True) as chosen:
        results.put(chosen)
        release.wait()


def test_gpu_numbers_are_compared_only_within_one_slurm_step(tmp_path):
    results, release, holders = CONTEXT.Queue(), CONTEXT.Event(), []
    try:
        for job, step, expected in [("7", "0", [0]), ("8", "0", [0]), ("7", "1", [0]), ("7", "0", [1])]:
            arguments = (str(tmp_path), job, step, results, release)
            holders.append(CONTEXT.Process(target=hold_one_gpu, args=arguments))
            holders[-1].start()
            assert results.get(timeout=60) == expected
    finally:
        for holder in holders:
            holder.kill()
