"""Runs the command line in a user's project, in a process that has Lightning imported already."""

import csv
import json
import os
import resource
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from tests.processes import CONTEXT

TOY = ["task=toy", "model=toy", "data=toy", "trainer.log_every_n_steps=1"]


@dataclass
class Result:
    code: int
    text: str


class Project:
    def __init__(self, path):
        self.path = path
        self.started = 0

    def start(self, *arguments, event=None, **environment):
        self.started += 1
        output = self.path / f"output-{self.started}.txt"
        environment |= {"TOY_EVENT": event} if event else {}
        process = CONTEXT.Process(target=_main, args=(self.path, output, arguments, environment))
        process.start()
        return process, output

    def run(self, *arguments, code=0, **options):
        """Runs a command to its end, and checks its exit code."""
        process, output = self.start(*arguments, **options)
        try:
            process.join(120)
            result = Result(process.exitcode, output.read_text())
        finally:
            process.kill()
        self.last_group = process.pid
        assert result.code == code, result.text
        return result

    def run_fresh(self, *arguments, code=0, **environment):
        """Runs Python with these arguments as a shell would, which takes some seconds more."""
        environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), **environment}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(
            [sys.executable, *arguments], cwd=self.path, env=environment, timeout=240, **pipes
        )
        assert done.returncode == code, done.stdout
        return Result(done.returncode, done.stdout)

    def toy(self, folder, *arguments, **options):
        return self.run(*TOY, f"hydra.run.dir={folder}", *arguments, **options)

    def survivors(self):
        """Processes of the latest command that are still alive after a few seconds."""
        members = [process for process in psutil.process_iter() if _group(process) == self.last_group]
        for _ in range(50):
            if not (members := [process for process in members if _group(process) == self.last_group]):
                break
            psutil.wait_procs(members, timeout=0.1)
        return members

    def summary(self, folder):
        return json.loads((self.path / folder / "summary.json").read_text())

    def history(self, folder):
        with (self.path / folder / "metrics.csv").open() as file:
            return list(csv.DictReader(file))

    def checkpoint(self, folder, name="last"):
        return torch.load(self.path / folder / "checkpoints" / f"{name}.ckpt", weights_only=True)

    def files(self, folder):
        return {path: path.read_bytes() for path in (self.path / folder).rglob("*") if path.is_file()}

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")

    def assert_same_run(self, first, second):
        for name in ("last", "best"):
            one, other = self.checkpoint(first, name), self.checkpoint(second, name)
            assert one["global_step"] == other["global_step"]
            torch.testing.assert_close(one["state_dict"], other["state_dict"], rtol=0, atol=0)
        assert self.history(first) == self.history(second)
        assert self.summary(first)["metrics"] == self.summary(second)["metrics"]
        assert self.summary(second)["status"] == "finished"


def _group(process):
    try:
        return None if process.status() == psutil.STATUS_ZOMBIE else os.getpgid(process.pid)
    except (psutil.Error, OSError):
        return None


def _main(folder, output, arguments, environment):
    from trainer.app.cli import main

    os.setsid()
    os.chdir(folder)
    os.environ.update(environment)
    descriptor = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if cap := environment.get("TOY_MEMORY_CAP"):
        limit = psutil.Process().memory_info().vms + int(cap)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    # A user's shell does not start programs from a fork server.
    torch.multiprocessing.set_start_method("fork", force=True)
    main(arguments)
