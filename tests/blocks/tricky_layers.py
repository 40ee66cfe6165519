"""Layers whose second run would differ from their first, or leave a mark, under a naive checkpoint."""

import random
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrizations

WIDTH = 8
MODELS = {}


class Layer(nn.Module):
    """Subclasses register themselves. ``drive`` is the model's forward pass over three of them."""

    def __init_subclass__(cls):
        MODELS[cls.__name__] = cls

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.prepare()

    def prepare(self):
        pass

    def middle(self, hidden):
        return hidden

    def forward(self, x):
        return x + self.down(self.middle(self.up(x)).tanh())

    @staticmethod
    def drive(model, x):
        for layer in model.layers:
            x = layer(x)
        return x


class Stack(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers = nn.ModuleList(kind() for _ in range(3))
        self.norm = nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        return self.layers[0].drive(self, x)


class BatchNormAndDropout(Layer):
    def prepare(self):
        self.inner = nn.Sequential(nn.BatchNorm1d(WIDTH, momentum=None), nn.Dropout(0.5))

    def middle(self, hidden):
        return self.inner(hidden)


class SpectralNorm(Layer):
    def prepare(self):
        parametrizations.spectral_norm(self.up)
        nn.utils.spectral_norm(self.down)


class OtherGenerators(Layer):
    def prepare(self):
        self.generator = torch.Generator().manual_seed(1)
        self.helper = SimpleNamespace(sources=[np.random.default_rng(2), random.Random(3)])

    def middle(self, hidden):
        draws = [source.random() for source in (random, np.random, *self.helper.sources)]
        return hidden * torch.rand(hidden.shape, generator=self.generator) * sum(draws)


class UsedTwice(BatchNormAndDropout):
    @staticmethod
    def drive(model, x):
        return Layer.drive(model, Layer.drive(model, x))


class WritesToItsInput(Layer):
    def forward(self, x):
        return self.down(self.up(x.mul_(1.5).relu_()).tanh())


class InputChangedLater(Layer):
    def forward(self, x):
        return self.down(self.up(x + 1).tanh())

    @staticmethod
    def drive(model, x):
        for layer in model.layers:
            x += layer(x)
        return x


class KeywordsAndNesting(Layer):
    def forward(self, *, inputs, mask=None, options=()):
        hidden = self.up(inputs["x"][0]) * ~mask * options[0]
        return {"out": self.down(hidden.tanh()), "count": 3, "none": None}

    @staticmethod
    def drive(model, x):
        mask, options = torch.zeros(x.shape, dtype=torch.bool), [1.0]
        for position, layer in enumerate(model.layers):
            x = layer(inputs={"x": (x,)}, mask=mask, options=options)["out"]
            mask[:, position] = True
            options[0] += 1
        return x


class SelfAttention(Layer):
    """torch takes another path when query, key and value are one object."""

    def prepare(self):
        self.attention = nn.MultiheadAttention(WIDTH, 2, dropout=0.2)

    def forward(self, query, key, value):
        return self.down(self.up(self.attention(query, key, value)[0]))

    @staticmethod
    def drive(model, x):
        for layer in model.layers:
            x = layer(x, x, x)
        return x


class GrowingList(Layer):
    def forward(self, features):
        features.append(super().forward(sum(features) / len(features)))

    @staticmethod
    def drive(model, x):
        features = deque([x])
        for layer in model.layers:
            layer(features)
        return features[-1]


@dataclass(slots=True)
class Slotted:
    x: torch.Tensor


class CarriedState(Layer):
    def forward(self, state, gain):
        state.inner.x = super().forward(state.inner.x * float(gain[0]))

    @staticmethod
    def drive(model, x):
        state, gain = SimpleNamespace(inner=Slotted(x)), np.ones(1)
        for layer in model.layers:
            layer(state, gain)
            gain += 0.5
        return state.inner.x


class ModuleAsArgument(Layer):
    def forward(self, x, norm):
        return super().forward(norm(x))

    @staticmethod
    def drive(model, x):
        for layer, norm in zip(model.layers, (model.norm, model.norm.forward, model.norm), strict=True):
            x = layer(x, norm)
        return x


class Scheduled(Layer):
    def prepare(self):
        self.steps, self.heat = 0, 1.0

    def middle(self, hidden):
        self.steps += 1
        self.heat *= 0.9
        return hidden * self.heat / self.steps


class CounterReadByParent(Layer):
    def prepare(self):
        self.ticks = 0

    def middle(self, hidden):
        self.ticks += 1
        return hidden

    @staticmethod
    def drive(model, x):
        return Layer.drive(model, x) / model.layers[0].ticks


class RecurrentState(Layer):
    def prepare(self):
        self.cell = nn.LSTM(WIDTH, WIDTH)
        self.state = None

    def middle(self, hidden):
        hidden, state = self.cell(hidden.float(), self.state)
        self.state = tuple(part.detach().float() for part in state)
        return hidden


class PlainTensorAttribute(Layer):
    def prepare(self):
        self.stats = {"mean": torch.zeros(WIDTH)}

    def middle(self, hidden):
        self.stats["mean"].lerp_(hidden.detach().float().mean(0), 0.5)
        return hidden - self.stats["mean"]


class AttributeMadeOnFirstUse(Layer):
    def middle(self, hidden):
        if not hasattr(self, "noise"):
            self.noise = torch.randn(WIDTH)
        return hidden * self.noise * torch.rand(WIDTH)


class AuxiliaryLosses(Layer):
    def prepare(self):
        self.losses = []

    def middle(self, hidden):
        self.losses.append(hidden.square().mean())
        return hidden

    @staticmethod
    def drive(model, x):
        x = Layer.drive(model, x)
        for layer in model.layers:
            x = x + sum(layer.losses)
            layer.losses.clear()
        return x


class Codebook(Layer):
    def prepare(self):
        self.code = nn.Parameter(torch.ones(WIDTH), requires_grad=False)

    def middle(self, hidden):
        out = hidden * self.code.clone()
        self.code.data.lerp_(hidden.detach().mean(0).to(self.code), 0.5)
        return out


class InitialisedFromData(Layer):
    def prepare(self):
        self.gain = nn.Parameter(torch.ones(WIDTH))
        self.register_buffer("ready", torch.tensor(False))

    def middle(self, hidden):
        if not self.ready:
            self.gain.data.div_(hidden.detach().std(0))
            self.ready.fill_(True)
        return hidden * self.gain


class LargeBuffers(Layer):
    def prepare(self):
        self.register_buffer("table", torch.randn(4096, WIDTH))
        self.register_buffer("queue", torch.zeros(4096, WIDTH))

    def middle(self, hidden):
        out = hidden * self.table[:4] + self.queue.sum(0)
        self.queue.copy_(torch.cat([hidden.detach(), self.queue[:-4]]))
        return out


class QueueFilledByParent(Layer):
    def prepare(self):
        self.register_buffer("queue", torch.zeros(4096, WIDTH))

    def middle(self, hidden):
        return hidden + self.queue.sum(0)

    @staticmethod
    def drive(model, x):
        x = Layer.drive(model, x)
        model.layers[1].queue[:4] = x.detach()
        return x


class TemporaryHook(Layer):
    @staticmethod
    def drive(model, x):
        with model.layers[1].up.register_forward_hook(lambda _, a, k, out: out * 2, with_kwargs=True):
            return Layer.drive(model, x)


class SwappedParameters(Layer):
    @staticmethod
    def drive(model, x):
        for layer in model.layers:
            x = torch.func.functional_call(layer, {"up.weight": layer.up.weight * 2}, (x,))
        return x


class ModeChangedLater(BatchNormAndDropout):
    @staticmethod
    def drive(model, x):
        out = Layer.drive(model.train(), x)
        return out + Layer.drive(model.eval(), x)


class FrozenForOnePass(Layer):
    @staticmethod
    def drive(model, x):
        x = model.layers[0](x)
        x = model.layers[1].requires_grad_(False)(x)
        model.layers[1].requires_grad_(True)
        return Layer.drive(model, x)


class GradientPenalty(Layer):
    @staticmethod
    def drive(model, x):
        out = Layer.drive(model, x.requires_grad_())
        return out + torch.autograd.grad(out.sum(), x, create_graph=True)[0]


class GradientInside(Layer):
    def forward(self, x):
        hidden = self.up(x)
        return x + torch.autograd.grad(self.down(hidden.tanh()).square().sum(), hidden, create_graph=True)[0]
