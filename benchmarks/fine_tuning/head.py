"""The output head and its loss alone, chunked against plain, through the task's training step."""

import warnings
from itertools import accumulate
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.peers.figures import Figure, in_turn, timed
from tasks.language_model import LanguageModel
from tasks.models.gpt import GPT

VOCABULARY = 50_000


def compare(device: str, rows: int, width: int, rounds: int) -> list[Figure]:
    """Times forward and backward on ``rows`` times 256 tokens, and finds the peak of the tensors' bytes."""
    warnings.filterwarnings("ignore", ".*self.log")
    torch.manual_seed(0)
    model = GPT(VOCABULARY, 256, layers=1, width=width, heads=2)
    model.blocks = torch.nn.ModuleList()
    model.to(device)
    batch = tuple(torch.randint(VOCABULARY, (2, rows, 256), device=device))
    tasks = {chunked: LanguageModel(model, chunked_head=chunked) for chunked in (True, False)}

    def step(chunked: bool) -> None:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = tasks[chunked].training_step(batch, 0)["loss"]
        loss.backward()
        model.zero_grad()

    variants = {"ours": timed(lambda: step(True), device), "plain": timed(lambda: step(False), device)}
    seconds = in_turn(variants, rounds, warm_up=1)
    ours, plain = ([_peak(lambda chunked=chunked: step(chunked), device)] for chunked in (True, False))
    work = f"head of {256 * rows} tokens, width {width}"
    return [
        Figure(f"{work}, time", "full logits", seconds["ours"], seconds["plain"], at_most=1.0),
        Figure(f"{work}, memory", "full logits", ours, plain, at_most=0.2, unit="B"),
    ]


def _peak(work: Any, device: str) -> int:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    results: Any = profiler.profiler
    events = [event for event in results.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
