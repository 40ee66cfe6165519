"""Small models for the planner, and their memory as torch's profiler measures it."""

import gc
from contextlib import nullcontext
from itertools import accumulate

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile

from tasks.models.gpt import GPT
from tasks.models.resnet import ResNet
from trainer.blocks import Recompute
from trainer.blocks.recompute.planner.planning import Planning

CPU = torch.device("cpu")


class Peak:
    """The highest running sum of the allocator's events."""

    def start(self):
        # Garbage from earlier tests would otherwise be freed while the profiler counts.
        gc.disable()
        self.profiler = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
        self.profiler.start()
        return self

    def stop(self):
        self.profiler.stop()
        gc.enable()
        events = [e for e in self.profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
        return max(accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))


def run_pass(model, forward, tape=None):
    """The peak of one pass, and all that it computed."""
    model.zero_grad()
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    torch.manual_seed(1)
    peak = Peak().start()
    with nullcontext() if tape is None else tape.recording():
        loss = forward()
    loss.backward()
    peak = peak.stop()
    results = [loss.detach(), torch.get_rng_state(), *(buffer.clone() for buffer in model.buffers())]
    results += [param.grad.clone() for param in model.parameters() if param.grad is not None]
    for buffer, before in buffers:
        buffer.copy_(before)
    return peak, results


def planner_for(model, forward, real=False, device=CPU, **settings):
    planning = Planning(model, Recompute(**settings), device)
    trace = None if real else planning.on_fake_tensors(forward)
    return planning.planner(trace or planning.on_real_tensors(forward))


def gpt(layers=6):
    torch.manual_seed(0)
    model = GPT(32, 32, layers, width=32, dropout=0.1, rotary=False)
    tokens = torch.randint(32, (8, 33))
    return model, lambda: functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])


def resnet():
    torch.manual_seed(0)
    model = ResNet(10, 3, 16, depths=(7, 2), width=16)
    images, labels = torch.randn(16, 3, 16, 16), torch.randint(10, (16,))
    return model, lambda: functional.cross_entropy(model(images), labels)


def bert():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 128}
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=64, **sizes)).train()
    tokens = torch.randint(64, (8, 48))
    mask = torch.arange(48) < torch.arange(41, 49)[:, None]
    return model, lambda: model(input_ids=tokens, attention_mask=mask, labels=tokens).loss


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.inner = nn.Sequential(
            nn.Linear(width, 4 * width),
            nn.BatchNorm1d(4 * width),
            nn.ReLU(inplace=True),
            nn.Dropout(0.2),
            nn.Linear(4 * width, width),
        )

    def forward(self, x):
        return x + self.inner(x)


def residual_stack(layers=4, width=8):
    torch.manual_seed(0)
    return nn.Sequential(*(Residual(width) for _ in range(layers)))
