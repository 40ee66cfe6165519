"""Fine-tunes SmolLM2-135M-Instruct with our recipes and with TRL's SFTTrainer, and compares them.

    python -m benchmarks.fine_tuning [ROW ...]

Every contestant runs in a process of its own, on all cores, and trains on the same batch in every step. The
speed is real tokens a second by the wall clock, without the first step. The memory is the process's peak
resident memory, or on a GPU the peak that torch allocated. Without TRL, the peer is a plain loop over
transformers and peft.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import torch

from benchmarks.fine_tuning import head, workload
from benchmarks.fine_tuning.contestants import Job, Result
from benchmarks.fine_tuning.workload import Examples
from benchmarks.peers.figures import Figure
from trainer.blocks.amp.runtime import is_native

ROOT = Path(__file__).parents[2]
# For each row, whether it uses LoRA, and whether its examples are of mixed length.
FINE_TUNES = {"lora": (True, True), "full": (False, True), "equal": (True, False)}
ROWS = ("head", *FINE_TUNES)
LONGEST = 944
SPEED_TARGET, MEMORY_TARGET = 2.5, 0.45
# The adapters start from different random numbers, and the precision may differ.
LOSS_TOLERANCE = 0.02
# Gradient accumulation shrinks any trainer's pass, ours too, so this setting is listed but not compared.
ONE_AT_A_TIME = "one example a pass"


@dataclass
class Run:
    name: str
    seconds: float
    peak: int
    losses: list[float]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.fine_tuning", description=__doc__)
    add = parser.add_argument
    add(
        "rows",
        nargs="*",
        metavar="ROW",
        help=f"any of {', '.join(ROWS)} (default: head and lora; on a GPU, all)",
    )
    add("--device", choices=("cpu", "cuda", "auto"), default="cpu", help="auto is cuda, or else toy size")
    add("--toy", action="store_true", help="tiny sizes, whose figures mean nothing")
    add("--offline", action="store_true", help="a random model of the same shape, as always on a GPU")
    add("--layers", type=int, help="a random model with this many layers")
    add("--longest", type=int, default=LONGEST, help=f"the longest example's text, in tokens ({LONGEST})")
    add("--steps", type=int, help="default: 2, and 8 on a GPU")
    add("--all-settings", action="store_true", help="also other precisions, packing and accumulation")
    add("--only", metavar="REGEX", default="", help="only the contestants whose names match")
    add("--json", type=Path, metavar="FILE", help="also write the figures here")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no row {min(unknown)}: choose from {', '.join(ROWS)}")
    if options.steps is not None and options.steps < 2:
        parser.error("--steps must be 2 or more, as the first is not timed")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no GPU")
    if options.device == "auto":
        options.device = "cuda" if torch.cuda.is_available() else "cpu"
        options.toy |= options.device == "cpu"
    if options.toy and not options.only:
        options.only = "^ours$|padded, checkpointing"
    return options


def contestants(device: str, everything: bool) -> dict[str, tuple[str, dict[str, Any]]]:
    """Each contestant's loop and options, by name. Ours come first."""
    found: dict[str, tuple[str, dict[str, Any]]] = {"ours": ("ours", {})}
    if everything or device == "cuda":
        found["ours, no recompute"] = "ours", {"overrides": ["~strategy.recompute"]}
    native = is_native("bf16", torch.device(device))
    if native and device == "cpu":
        # This is what the recipe chooses on a CPU without bf16.
        found["ours, fp32"] = "ours", {"overrides": ["~strategy.amp", "model.dtype=fp32"]}
    peer, loop = ("TRL", "sft_trainer") if find_spec("trl") else ("plain loop", "plain_loop")
    layouts: dict[str, dict[str, Any]] = {"padded": {}}
    if peer == "TRL":
        layouts["padding_free"] = {"padding_free": True}
        if everything:
            layouts |= {"packing": {"packing": True}, ONE_AT_A_TIME: {"accumulate": True}}
    precisions = (native, not native) if everything else (native,)
    for bf16, layout, checkpointing in product(precisions, layouts, (False, True)):
        name = (
            f"{peer}, {'bf16' if bf16 else 'fp32'}, {layout}, {'' if checkpointing else 'no '}checkpointing"
        )
        found[name] = loop, {**layouts[layout], "bf16": bf16, "gradient_checkpointing": checkpointing}
    return found


def run(name: str, job: Job, scratch: Path) -> Run:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    path = folder / "job.json"
    path.write_text(json.dumps(asdict(job)))
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    program = "from benchmarks.fine_tuning.contestants import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", program, path],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(
            f"{name} failed with exit code {done.returncode}:\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
        )
    result = Result(**json.loads(path.read_text()))
    return Run(name, statistics.median(b - a for a, b in pairwise(result.ends)), result.peak, result.losses)


def fine_tune(row: str, options: argparse.Namespace, scratch: Path) -> list[Figure]:
    """Prints a line for each contestant, and returns ours against the fastest and the leanest peer."""
    lora, mixed = FINE_TUNES[row]
    on_gpu = options.device == "cuda"
    examples = Examples(48 if on_gpu else 8, 32 if options.toy else options.longest, mixed)
    model, path = scratch / "model", scratch / f"{row}.jsonl"
    tokens = workload.save_examples(path, model, examples)
    work = f"{'LoRA' if lora else 'full fine-tune'}, {'mixed' if mixed else 'equal'} lengths"
    print(f"\n{work}: {examples.count} examples, {tokens} tokens a step")
    print(f"{'':<48} {'tokens/s':>9} {'MiB':>7}  first and last loss", flush=True)
    job = Job(
        "", str(model), str(path), examples.count, options.steps or (8 if on_gpu else 2), options.device, lora
    )
    runs = []
    for name, (loop, settings) in contestants(options.device, options.all_settings).items():
        if re.search(options.only, name):
            runs.append(each := run(name, replace(job, loop=loop, options=settings), scratch))
            losses = f"{each.losses[0]:.4f} {each.losses[-1]:.4f}"
            print(f"{name:<48} {tokens / each.seconds:9.0f} {each.peak / 2**20:7.0f}  {losses}", flush=True)
    own = [each for each in runs if each.name.startswith("ours")]
    peers = [each for each in runs[len(own) :] if ONE_AT_A_TIME not in each.name]
    if not peers:
        return []
    fastest, leanest = min(peers, key=lambda each: each.seconds), min(peers, key=lambda each: each.peak)
    figures = []
    for ours in own:
        # The targets were set for the whole model on a CPU.
        is_judged = row == "lora" and options.longest == LONGEST and not (on_gpu or options.layers)
        most_time = 1 / SPEED_TARGET if is_judged and ours.name == "ours" else None
        most_memory = MEMORY_TARGET if is_judged and "no recompute" not in ours.name else None
        title = work + ours.name.removeprefix("ours")
        figures += [
            Figure(
                f"{title}, time",
                fastest.name,
                [ours.seconds],
                [fastest.seconds],
                most_time,
                failed=unequal(ours, fastest),
            ),
            Figure(
                f"{title}, memory",
                leanest.name,
                [ours.peak],
                [leanest.peak],
                most_memory,
                "B",
                failed=unequal(ours, leanest),
            ),
        ]
    return figures


def unequal(ours: Run, peer: Run) -> str:
    """Says so if the two runs' losses differ in any step."""
    worst = max(abs(one / other - 1) for one, other in zip(ours.losses, peer.losses, strict=True))
    return f"the losses differ by {worst:.1%}" if worst > LOSS_TOLERANCE else ""


def main() -> int:
    options = parse()
    on_gpu = options.device == "cuda"
    rows = options.rows or (ROWS if on_gpu else ("head", "lora"))
    shape: dict[str, int] | None = {} if options.offline or on_gpu else None
    if options.toy or options.layers:
        shape = workload.TOY_SHAPE if options.toy else {"num_hidden_layers": options.layers}
    figures: list[Figure] = []

    def add(new: list[Figure]) -> None:
        figures.extend(new)
        for figure in new:
            print(f"{figure.work}, against {figure.peer}: {figure.summary(not options.toy)}", flush=True)
        if options.json:
            listed = [{**asdict(f), "summary": f"{f.summary(False)} {f.failed}"} for f in figures]
            options.json.write_text(json.dumps({"figures": listed}) + "\n")

    if missing := [package for package in ("transformers", "peft") if not find_spec(package)]:
        reason = f"{missing[0]} is not installed"
        add([Figure(f"fine-tune, {row}", "TRL", skipped=reason) for row in rows if row != "head"])
        rows = [row for row in rows if row == "head"]
    with tempfile.TemporaryDirectory(prefix="fine-tuning-") as name:
        if FINE_TUNES.keys() & rows:
            workload.save_model(Path(name) / "model", shape)
        for row in rows:
            if row != "head":
                add(fine_tune(row, options, Path(name)))
            elif options.toy:
                add(head.compare(options.device, rows=1, width=8, rounds=1))
            else:
                add(head.compare(options.device, *((64, 768, 7) if on_gpu else (8, 256, 3))))
    return int(any(figure.failed for figure in figures))


if __name__ == "__main__":
    sys.exit(main())
