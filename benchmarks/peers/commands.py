"""The rows that time whole commands, from the start of Python to its exit."""

import json
import os
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.peers.contest import CONTEXT, send_output_to
from benchmarks.peers.figures import FLAT, Figure, in_turn
from benchmarks.peers.setting import TINY, Setting

ROOT = Path(__file__).parents[2]
_GOAL = 1.88


@dataclass(frozen=True)
class Ran:
    seconds: float
    resident: int
    folder: Path

    @property
    def output(self) -> str:
        return (self.folder / "output.txt").read_text()


def run(setting: Setting, module: str, arguments: Sequence[str] = (), code: int = 0) -> Ran:
    """``python -m module``. The toy size forks a process that has the imports, so its times mean nothing."""
    folder, began = Path(tempfile.mkdtemp(dir=setting.scratch)), time.perf_counter()
    ended, usage = (_forked if setting.sizes.toy else _fresh)(module, arguments, folder)
    seconds = usage.ru_utime + usage.ru_stime if setting.device == "cpu" else time.perf_counter() - began
    ran = Ran(seconds, usage.ru_maxrss * 1024, folder)
    if ended != code:
        raise RuntimeError(f"python -m {module} {' '.join(arguments)} ended with {ended}:\n{ran.output}")
    return ran


def _fresh(module: str, arguments: Sequence[str], folder: Path) -> tuple[int, resource.struct_rusage]:
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    with (folder / "output.txt").open("w") as output:
        command = [sys.executable, "-m", module, *arguments]
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
    # The usage includes the children that the command has waited for.
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return process.returncode, usage


def _forked(module: str, arguments: Sequence[str], folder: Path) -> tuple[int, resource.struct_rusage]:
    reader, writer = CONTEXT.Pipe(duplex=False)
    process = CONTEXT.Process(target=_as_main, args=(module, arguments, folder, writer))
    process.start()
    writer.close()
    usage = reader.recv()
    process.join()
    return process.exitcode or 0, usage


def _as_main(module: str, arguments: Sequence[str], folder: Path, pipe: Connection) -> None:
    os.chdir(folder)
    send_output_to(folder / "output.txt")
    sys.argv[1:] = arguments
    try:
        runpy.run_module(module, run_name="__main__")
    finally:
        pipe.send(resource.getrusage(resource.RUSAGE_SELF))


def _seconds(runs: list[Ran], units: int = 1) -> list[float]:
    return [ran.seconds / units for ran in runs]


def start(setting: Setting) -> Iterator[Figure]:
    variants = {
        "--help": lambda: run(setting, "trainer", ["--help"]),
        "A mistyped key": lambda: run(setting, "trainer", ["trainer.max_stepz=1"], code=2),
        # A module that does nothing when it is run, inside a package that is imported first.
        "import": lambda: run(setting, "pytorch_lightning.__about__"),
    }
    runs = in_turn(variants, setting.sizes.command_rounds)
    imports = _seconds(runs.pop("import"))
    for work, ours in runs.items():
        yield Figure(work, "importing Lightning", _seconds(ours), imports, 1 / 3)


def _short_job(setting: Setting) -> list[str]:
    return [*setting.command(TINY, setting.text(2000)), "trainer.max_steps=5"]


def _sweep(setting: Setting, jobs: int) -> Ran:
    return run(setting, "trainer", ["-m", f"seed=range({jobs})", *_short_job(setting)])


def sweep(setting: Setting) -> Iterator[Figure]:
    jobs, job = setting.sizes.sweep_jobs, _short_job(setting)
    variants = {
        "sweep": lambda: _sweep(setting, jobs).seconds,
        "apart": lambda: sum(run(setting, "trainer", [f"seed={n}", *job]).seconds for n in range(jobs)),
    }
    times = in_turn(variants, setting.sizes.long_rounds)
    yield Figure(f"A sweep of {jobs} short jobs", f"{jobs} commands", times["sweep"], times["apart"], 1 / 2)


def more_jobs(setting: Setting) -> Iterator[Figure]:
    few = setting.sizes.sweep_jobs
    many = few * setting.sizes.growth
    variants = {"many": lambda: _sweep(setting, many), "few": lambda: _sweep(setting, few)}
    large, small = in_turn(variants, setting.sizes.long_rounds).values()
    yield Figure(f"A sweep's job, of {many}", f"of {few}", _seconds(large, many), _seconds(small, few), FLAT)
    peaks = [[ran.resident for ran in runs] for runs in (large, small)]
    yield Figure("Its resident memory", f"of {few}", peaks[0], peaks[1], FLAT, "B")


def shakespeare(setting: Setting) -> Iterator[Figure]:
    toy = setting.sizes.toy
    text = setting.text() if toy else setting.shakespeare
    if text is None:
        yield Figure(f"Shakespeare to {_GOAL}", "nanoGPT's loop", skipped="name the text with --shakespeare")
        return
    recipe = ["+experiment=shakespeare_quick", f"data.path={text}", "hydra.run.dir=run"]
    recipe += [f"data.cache_dir={setting.scratch / 'cache'}", "trainer.accelerator=cpu"]
    variants = {
        "ours": lambda: run(setting, "trainer", [*recipe, *["trainer.max_steps=2"] * toy]),
        "theirs": lambda: run(setting, "benchmarks.peers.nanogpt", [str(text), *["--toy"] * toy]),
    }
    ours, theirs = in_turn(variants, setting.sizes.long_rounds).values()
    loss = max(
        json.loads((ran.folder / "run/summary.json").read_text())["metrics"]["val_loss"] for ran in ours
    )
    yield Figure(
        f"Shakespeare, to loss {loss:.3f}",
        f"nanoGPT's loop, to loss {float(theirs[0].output.split()[-1]):.3f}",
        _seconds(ours),
        _seconds(theirs),
        1 / 2,
        failed="" if loss <= _GOAL else f"the loss is above {_GOAL}",
    )
