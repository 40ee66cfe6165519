"""The figures of docs/performance.md: ``python -m benchmarks.memory_budget [PART ...]``.

The parts are budgets, targets, plot, planning, large, resident and overhead. A peak is the highest running
sum of the allocator's events in torch's profiler. The exit code is 1 if a part misses its requirement.
"""

import gc
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from tasks.models.gpt import GPT
from tasks.models.resnet import ResNet
from trainer.blocks import Recompute
from trainer.blocks.recompute.estimating import estimate
from trainer.blocks.recompute.planner.plan import Plan, Planner
from trainer.blocks.recompute.planner.planning import Planning
from trainer.blocks.recompute.planner.stores import Disk
from trainer.blocks.recompute.planner.tape import Tape
from trainer.blocks.recompute.planner.torch_internals import FakeTensorMode

MIB = 2**20
CPU = torch.device("cpu")
PLOT = Path(__file__).parents[1] / "docs" / "memory.svg"

Forward = Callable[[], Tensor]
Points = list[tuple[float, float]]


def gpt(
    layers: int = 12, rotary: bool = False, dropout: float = 0.0, width: int = 256, batch: int = 8
) -> tuple[GPT, Forward]:
    torch.manual_seed(0)
    model = GPT(256, 256, layers, width=width, heads=4, dropout=dropout, rotary=rotary)
    tokens = torch.randint(256, (batch, 257))
    return model, lambda: cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def resnet() -> tuple[ResNet, Forward]:
    torch.manual_seed(0)
    model = ResNet(10, 3, 32, depths=(9, 9, 9), width=16)
    images, labels = torch.randn(32, 3, 32, 32), torch.randint(10, (32,))
    return model, lambda: cross_entropy(model(images), labels)


def bert() -> tuple[Any, Forward]:
    from transformers import BertConfig, BertForSequenceClassification

    torch.manual_seed(0)
    sizes: Any = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024}
    model = BertForSequenceClassification(BertConfig(vocab_size=4096, num_hidden_layers=12, **sizes)).train()
    tokens, labels = torch.randint(4096, (8, 128)), torch.randint(2, (8,))
    mask = torch.arange(128) < torch.arange(121, 129)[:, None]
    return model, lambda: model(input_ids=tokens, attention_mask=mask, labels=labels).loss


def planner_for(model: nn.Module, forward: Forward, **settings: Any) -> Planner:
    planning = Planning(model, Recompute(**settings), CPU)
    return planning.planner(planning.on_fake_tensors(forward) or planning.on_real_tensors(forward))


def run(model: nn.Module, forward: Forward, plan: Plan | None) -> None:
    with nullcontext() if plan is None else Tape(model, plan, CPU, Disk(None)).recording():
        loss = forward()
    loss.backward()


def measure(
    model: nn.Module, forward: Forward, plan: Plan | None = None, new_gradients: bool = True
) -> tuple[int, Tensor]:
    """The peak, and all gradients."""
    for param in model.parameters():
        param.grad = None if new_gradients else torch.zeros_like(param)
    torch.manual_seed(1)
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run(model, forward, plan)
    results: Any = profiler.profiler
    events = [event for event in results.kineto_results.events() if event.name() == "[memory]"]
    peak = max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
    return peak, torch.cat([param.grad.flatten() for param in model.parameters() if param.grad is not None])


def first_layers(planner: Planner) -> Points:
    """The peak and the extra FLOPs when the first 0, 1, 2 ... layers are redone whole."""
    line, points = planner.search.timeline, []
    line.rollback(0)
    for step in ((), *planner.search.moves.layers):
        line.change(step)
        plan = planner.plan_of(line)
        points.append((plan.peak, plan.extra_flops))
    return points


def budgets() -> bool:
    print("model   budget  limit MiB  planned MiB  measured MiB  extra FLOPs  whole layers  same bits")
    good = True
    for build in (gpt, resnet, bert):
        model, forward = build()
        plain, expected = measure(model, forward)
        planner = planner_for(model, forward)
        layers = first_layers(planner)
        print(f"{build.__name__:7} plain {'':12}{planner.plain_peak / MIB:11.1f}{plain / MIB:14.1f}")
        for budget in (0.7, 0.5, 0.3):
            plan = planner.plan(budget * plain)
            peak, gradients = measure(model, forward, plan)
            whole = min((flops for size, flops in layers if size <= budget * plain), default=float("inf"))
            same = torch.equal(gradients, expected)
            good &= same and peak <= budget * plain and plan.peak <= 1.05 * peak and plan.extra_flops <= whole
            print(
                f"{build.__name__:7} {budget:5} {budget * plain / MIB:11.1f} {plan.peak / MIB:11.1f} "
                f"{peak / MIB:13.1f} {plan.extra_flops:12.1%} {whole:13.1%}  {same}"
            )
    return good


def targets() -> bool:
    print("rotary  budget MiB  measured MiB  extra FLOPs  target   (gradients allocated beforehand)")
    good = True
    for rotary in (False, True):
        model, forward = gpt(rotary=rotary)
        planner = planner_for(model, forward)
        for limit, target in ((264, 0.01), (207, 0.06), (110, 0.15)):
            plan = planner.plan(limit * MIB)
            peak = measure(model, forward, plan, new_gradients=False)[0]
            good &= peak <= limit * MIB and plan.extra_flops <= target
            print(f"{rotary!s:7} {limit:10} {peak / MIB:13.1f} {plan.extra_flops:12.1%} {target:7.0%}")
    return good


def plot() -> bool:
    model, forward = gpt()
    planner, blocks = planner_for(model, forward), model.blocks

    def baseline(runs: list[Any]) -> tuple[float, float]:
        """With ``runs`` in place of the model's list of layers."""
        vars(model)["blocks"] = runs
        try:
            flops = planner_for(model, forward).trace.flops
            return measure(model, forward)[0] / MIB, flops / planner.trace.flops - 1
        finally:
            del vars(model)["blocks"]

    plain = baseline(list(blocks))
    plans = [planner.plan(limit * MIB) for limit in (330, 264, 235, 207, 175, 140, 110, 90, 70, 0)]
    series = {
        "budget": [plain, *((measure(model, forward, plan)[0] / MIB, plan.extra_flops) for plan in plans)],
        "the first 3, 6, 9, 11 layers": [plain]
        + [
            baseline([*(partial(checkpoint, b, use_reentrant=False) for b in blocks[:k]), *blocks[k:]])
            for k in (3, 6, 9, 11)
        ],
        "checkpoint_sequential, 2, 3, 4, 6, 12 segments": [
            baseline([partial(checkpoint_sequential, list(blocks), segments, use_reentrant=False)])
            for segments in (2, 3, 4, 6, 12)
        ],
    }
    for name, points in series.items():
        print(f"{name}: {', '.join(f'{size:.1f} MiB {flops:.1%}' for size, flops in points)}")
    PLOT.write_text(_svg(series))
    return True


def _svg(series: dict[str, Points]) -> str:
    top = 0.05 * (1 + int(max(flops for points in series.values() for _, flops in points) / 0.05))

    def x(size: float) -> float:
        return round(70 + 560 * size / 420, 1)

    def y(flops: float) -> float:
        return round(350 - 330 * flops / top, 1)

    parts = ['<rect width="650" height="400" fill="white"/>']
    for size in range(0, 401, 50):
        parts.append(f'<text x="{x(size)}" y="368" text-anchor="middle">{size}</text>')
    for percent in range(0, round(100 * top) + 1, 5):
        parts.append(f'<path d="M70 {y(percent / 100)}H630" stroke="#ddd"/>')
        parts.append(f'<text x="62" y="{y(percent / 100) + 4}" text-anchor="end">{percent}%</text>')
    parts.append('<text x="350" y="391" text-anchor="middle">Measured peak, MiB</text>')
    parts.append('<text transform="translate(18 185) rotate(-90)" text-anchor="middle">Extra FLOPs</text>')
    styles = (("#0072b2", "none"), ("#777", "2 3"), ("#d55e00", "7 4"))
    for row, ((name, points), (colour, dashes)) in enumerate(zip(series.items(), styles, strict=True)):
        stroke = f'fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"'
        parts.append(f'<polyline points="{" ".join(f"{x(s)},{y(f)}" for s, f in points)}" {stroke}/>')
        parts += (f'<circle cx="{x(s)}" cy="{y(f)}" r="3.5" fill="{colour}"/>' for s, f in points)
        parts.append(f'<path d="M270 {33 + 18 * row}h28" {stroke}/>')
        parts.append(f'<text x="305" y="{37 + 18 * row}">{name}</text>')
    head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 650 400" '
    head += 'font-family="sans-serif" font-size="13">'
    return "\n".join([head, *parts, "</svg>\n"])


def _alone(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """The result in a fresh process, and that process's highest resident memory in MiB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_resident, function, *args).result()


def _with_resident(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    result = function(*args)
    # getrusage would include the parent's memory, from before exec.
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return result, int(status["VmHWM"].split()[0]) / 1024


def _plan_deep(dropout: float) -> float:
    model, forward = gpt(48, rotary=True, dropout=dropout)
    start = time.process_time()
    estimate(model, forward, Recompute(budget=0.3))
    return time.process_time() - start


def planning() -> bool:
    seconds = [_alone(_plan_deep, dropout)[0] for dropout in (0.0, 0.1)]
    print(f"48 layers at 0.3, in a fresh process: {seconds[0]:.1f} CPU s, and {seconds[1]:.1f} with dropout")
    return max(seconds) < 10


def _plan_large() -> str:
    with FakeTensorMode():
        model = GPT(32000, 2048, layers=35, width=4096, heads=32)
    tokens = torch.zeros(8, 2048, dtype=torch.long)
    result = estimate(
        model, lambda: cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()), Recompute(budget=0.4)
    )
    return (
        f"{sum(param.numel() for param in model.parameters()) / 1e9:.1f}B parameters: "
        f"{result.plain_peak_bytes / 2**30:.1f} GiB to {result.peak_bytes / 2**30:.1f} GiB "
        f"for {result.extra_flops:.1%}"
    )


def large() -> bool:
    start = time.perf_counter()
    text, size = _alone(_plan_large)
    seconds = time.perf_counter() - start
    print(f"{text}. The process took {seconds:.0f} s of wall time and {size:.0f} MiB")
    return seconds < 60 and size < 1900


def _train(settings: dict[str, Any] | None) -> float:
    model, forward = gpt(12, width=128, batch=32)
    planner = planner_for(model, forward, **settings or {})
    plan = None if settings is None else planner.plan(Recompute(**settings).limit(planner.plain_peak))
    # Later batches of a merge window add to gradients that exist already.
    for _ in range(2):
        run(model, forward, plan)
    return (planner.plain_peak if plan is None else plan.peak) / MIB


def resident() -> bool:
    print("width 128, batch 32, two passes        planned MiB  resident MiB")
    sizes = []
    for settings in (None, {}, {"offload": "disk"}, {"offload": "disk", "budget": 0.15}):
        planned, size = _alone(_train, settings)
        sizes.append(size)
        name = "plain" if settings is None else str(settings or "whole layers, nothing offloaded")
        print(f"{name:38} {planned:11.1f} {size:13.0f}")
    return max(sizes[2:]) < sizes[0] and sizes[2] < sizes[1]


def overhead() -> bool:
    model, forward = gpt()
    planner = planner_for(model, forward)
    plans = {"plain": None, **{f"{b}": planner.plan(b * planner.plain_peak) for b in (1, 0.7, 0.5, 0.3)}}
    seconds: dict[str, list[float]] = {name: [] for name in plans}
    for _ in range(5):
        for name, plan in plans.items():
            start = time.process_time()
            run(model, forward, plan)
            seconds[name].append(time.process_time() - start)
    for name, times in seconds.items():
        ratios = [own / plain for own, plain in zip(times, seconds["plain"], strict=True)]
        print(f"{name:6} CPU time {statistics.median(ratios):.2f} [{min(ratios):.2f}, {max(ratios):.2f}]")
    return True


def main() -> int:
    parts = {part.__name__: part for part in (budgets, targets, plot, planning, large, resident, overhead)}
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"No such part: {', '.join(unknown)}. The parts are {', '.join(parts)}.")
    missed = [name for name in sys.argv[1:] or parts if not parts[name]()]
    if missed:
        print(f"Missed: {', '.join(missed)}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
