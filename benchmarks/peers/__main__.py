"""Runs ours and each peer in turn, and prints ours over theirs: the median of the rounds, and [min, max]."""

import argparse
import json
import os
import platform
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from importlib import import_module, metadata
from pathlib import Path

from benchmarks.peers.setting import CPU, CUDA, TOY, Setting

ROWS = {
    **dict.fromkeys(("lamb", "lars", "muon", "ema", "dgc", "compiled_updates"), "updates"),
    **dict.fromkeys(("step", "short_step", "chain", "short_chain", "compiled_chain", "checkpoint"), "steps"),
    **dict.fromkeys(("start", "sweep", "shakespeare"), "commands"),
    "more_tensors": "updates",
    "more_steps": "steps",
    "more_text": "steps",
    "more_jobs": "commands",
}
"""Each row, and the module that has a function of its name."""
DEVICE_ROWS = ("lamb", "lars", "muon", "ema", "dgc", "step", "chain", "checkpoint", "more_tensors")
GPU_ROWS = ("short_step", "compiled_updates", "compiled_chain")
"""At toy size, these would repeat the step or spend minutes compiling."""
REUSE = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184"


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.peers", description=__doc__)
    add = parser.add_argument
    add(
        "rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)} (default: all that suit the device)"
    )
    add("--toy", action="store_true", help="tiny sizes, whose figures mean nothing")
    add("--device", choices=("cpu", "cuda", "auto"), default="cpu",
        help="cuda is at GPT-2 size; auto is that, or without a GPU the same rows at toy size")  # fmt: skip
    add(
        "--reuse", action="store_true", help="have glibc keep freed memory, so that none pays for page faults"
    )
    add("--rounds", type=int, help="turns of each variant, for every row")
    add("--shakespeare", type=Path, metavar="FILE", help="Tiny Shakespeare, for the row of that name")
    add("--json", type=Path, metavar="FILE", help="also write every round's figures here")
    options = parser.parse_args(argv)
    if unknown := [row for row in options.rows if row not in ROWS]:
        parser.error(f"no row {unknown[0]}: choose from {', '.join(ROWS)}")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if options.shakespeare and not options.shakespeare.is_file():
        parser.error(f"--shakespeare: {options.shakespeare} is not a file")
    if options.reuse and platform.libc_ver()[0] != "glibc":
        parser.error("--reuse needs glibc")
    return options


def describe(device: str) -> str:
    import torch

    hardware = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, one thread, CPU time"
    parts = [f"{torch.cuda.get_device_name()}, wall time" if device == "cuda" else hardware]
    parts += [f"load {os.getloadavg()[0]:.1f}", f"Python {platform.python_version()}"]
    for name in ("torch", "pytorch-lightning", "timm", "pytorch-optimizer"):
        with suppress(metadata.PackageNotFoundError):
            parts.append(f"{name} {metadata.version(name)}")
    return "; ".join(
        [*parts, f"memory reuse {'on' if REUSE in os.environ.get('GLIBC_TUNABLES', '') else 'off'}"]
    )


def main(argv: Sequence[str]) -> None:
    options = parse(argv)
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if options.reuse and REUSE not in tunables:
        # glibc reads this once, when the process starts.
        environment = {**os.environ, "GLIBC_TUNABLES": f"{tunables}:{REUSE}".lstrip(":")}
        os.execve(sys.executable, [sys.executable, "-m", "benchmarks.peers", *argv], environment)
    # With more threads, CPU time would count their waiting.
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
    import torch

    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("--device cuda: torch finds no GPU.")
    device = "cuda" if options.device != "cpu" and torch.cuda.is_available() else "cpu"
    toy = options.toy or (options.device == "auto" and device == "cpu")
    sizes = TOY if toy else CUDA if device == "cuda" else CPU
    if options.rounds:
        sizes = replace(
            sizes, rounds=options.rounds, command_rounds=options.rounds, long_rounds=options.rounds
        )
    machine, figures, judge = describe(device), [], not toy and device == "cpu"
    if toy:
        machine += "; TOY SIZE, so the figures mean nothing"
    print(machine, flush=True)
    on_device = DEVICE_ROWS + GPU_ROWS if device == "cuda" else DEVICE_ROWS
    for row in options.rows or (ROWS if options.device == "cpu" else on_device):
        with tempfile.TemporaryDirectory(prefix="peers-") as scratch:
            setting = Setting(
                sizes, device, Path(scratch), options.shakespeare and options.shakespeare.resolve()
            )
            for figure in getattr(import_module(f"benchmarks.peers.{ROWS[row]}"), row)(setting):
                print(figure.line(judge), flush=True)
                figures.append({"row": row, **asdict(figure), "summary": figure.summary(judge)})
        if device == "cuda":
            torch.cuda.empty_cache()
        if options.json:
            options.json.write_text(json.dumps({"machine": machine, "figures": figures}) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
