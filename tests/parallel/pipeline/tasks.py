"""Users' tasks that a pipeline must get right or refuse."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torchmetrics import CatMetric, MeanAbsoluteError

from tests.lightning.package import pl

WIDTH, VOCABULARY = 8, 11


class Layer(nn.Module):
    """Costs ``repeats`` times as much with the same weights."""

    def __init__(self, repeats=1, width=WIDTH):
        super().__init__()
        self.repeats, self.linear = repeats, nn.Linear(width, width)

    def forward(self, x):
        for _ in range(self.repeats):
            x = x + self.linear(x).tanh()
        return x


class Plain(pl.LightningModule):
    """Regression on batches of (tokens, targets), whose rows and length may vary."""

    def __init__(self, layer=Layer, count=4):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(layer() for _ in range(count))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def trunk(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    def forward(self, tokens):
        return self.head(self.trunk(self.embed(tokens)))

    def loss(self, tokens, targets):
        return (self(tokens).mean(-1) - targets.clamp(min=0) / VOCABULARY).square().mean()

    def training_step(self, batch, batch_idx):
        loss = self.loss(*batch)
        self.log("train_loss", loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch), batch_size=len(batch[0]))

    def predict_step(self, batch, batch_idx):
        return self(self(batch[0]).argmax(-1))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


class OwnCheckpoints(Plain):
    def trunk(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return x


class OwnClipping(Plain):
    def on_before_optimizer_step(self, optimizer):
        nn.utils.clip_grad_norm_(self.parameters(), 0.01)


class TokenMean(Plain):
    """Leaves it to cross_entropy to count the targets."""

    def loss(self, tokens, targets):
        return functional.cross_entropy(self(tokens).flatten(0, 1), targets.flatten())


class Weighted(TokenMean):
    """Says how many targets there are. Where there are none, the loss is NaN."""

    def training_step(self, batch, batch_idx):
        loss, count = self.loss(*batch), int((batch[1] != -100).sum())
        self.log("train_loss", loss, batch_size=count, on_step=True, on_epoch=True)
        return {"loss": loss, "weight": count}


class OtherWeight(Plain):
    """Its output of that name is no count."""

    def training_step(self, batch, batch_idx):
        return {"loss": super().training_step(batch, batch_idx), "weight": batch[0].float().mean()}


class MaskedMean(Plain):
    """Divides by its own count, which may be zero, after an accuracy that does the same."""

    def __init__(self, least=0):
        super().__init__()
        self.least = least

    def loss(self, tokens, targets):
        scores, mask = self(tokens).mean(-1).sigmoid(), targets != -100
        self.accuracy = ((scores > 0.5) == (targets > 5)).sum() / targets.numel()
        losses = functional.binary_cross_entropy(scores, (targets > 5).float(), reduction="none")
        return (losses * mask).sum() / mask.sum().clamp(min=self.least) / 2


class Summed(Plain):
    def loss(self, tokens, targets):
        return self(tokens).square().sum() / 1000


class NoisySum(Plain):
    """As in a variational autoencoder, no two passes give the same loss."""

    def loss(self, tokens, targets):
        scores = self(tokens)
        return (scores + torch.randn_like(scores) / 1000).square().sum() / 1000


class SelectedMean(Plain):
    """Averages the values that a mask picks, and logs its loss as a number."""

    def loss(self, tokens, targets):
        mask = targets != -100
        return functional.mse_loss(self(tokens)[mask].mean(-1), targets[mask] / VOCABULARY)

    def training_step(self, batch, batch_idx):
        loss = self.loss(*batch)
        self.log("train_loss", loss.item(), batch_size=len(batch[0]))
        return loss


class TwoMeans(Plain):
    """Its second term counts padding too, and is too small to show in the loss."""

    def loss(self, tokens, targets):
        logits = self(tokens)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten()) + logits.mean() / 1e6


class SlicedPositions(Plain):
    """Passes a view of a weight to a module."""

    def __init__(self):
        super().__init__()
        self.positions, self.norm = nn.Parameter(torch.randn(12, WIDTH)), nn.LayerNorm(WIDTH)

    def trunk(self, x):
        return super().trunk(x + self.norm(self.positions[: x.size(1)]))


class ResidualInLoop(Plain):
    def trunk(self, x):
        for layer in self.layers:
            x = x + layer(x) / 2
        return x


class SkipFromEmbedding(Plain):
    def trunk(self, x):
        return super().trunk(x) + x


class SkipsInPairs(Plain):
    """Can be cut only between the pairs."""

    def __init__(self):
        super().__init__(count=10)

    def trunk(self, x):
        for first, second in zip(self.layers[::2], self.layers[1::2], strict=True):
            x = (x + second(first(x))) / 4
        return x


class TiedLayers(Plain):
    def __init__(self):
        super().__init__()
        self.layers[3].linear.weight = self.layers[0].linear.weight


class FrozenStart(Plain):
    def __init__(self):
        super().__init__()
        for part in (self.embed, *self.layers[:2]):
            part.requires_grad_(False)


class Halving(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3, stride=2, padding=1)

    def forward(self, x):
        return self.conv(x.relu_())


class ChangingShapes(Plain):
    def __init__(self):
        super().__init__(Halving)

    def trunk(self, x):
        return super().trunk(x.transpose(1, 2)).transpose(1, 2).mean(1, keepdim=True).expand_as(x)


class Penalized(Layer):
    def forward(self, x, mask):
        x = super().forward(x) * mask
        return x, mask, x.square().mean()


class ReturnedAuxiliaryLoss(Plain):
    def __init__(self):
        super().__init__(Penalized)

    def loss(self, tokens, targets):
        x, mask, total = self.embed(tokens), (tokens > 0)[..., None], 0
        for layer in self.layers:
            x, mask, penalty = layer(x, mask)
            total = total + penalty / 10
        return (self.head(x) * mask).square().mean() + total


class Bookkeeping(Plain):
    """Does what many tasks do around their loss."""

    def __init__(self):
        super().__init__()
        self.error, self.seen = MeanAbsoluteError(), CatMetric()
        self.outputs, self.by_name, self.rows = [], {"targets": []}, torch.zeros(())
        self.returned = []

    def training_step(self, batch, batch_idx):
        tokens, targets = batch
        if batch_idx == 2:
            return None
        self.rows += len(tokens)
        guesses = self(tokens).mean(-1)
        loss = guesses.square().mean()
        self.error(guesses, targets.clamp(min=0))
        self.seen.update(guesses.flatten())
        self.outputs.append(guesses.detach().flatten())
        self.by_name["targets"].append(targets.flatten())
        self.log("error", self.error, on_step=True, on_epoch=True)
        self.log_dict({"largest": guesses.max()}, reduce_fx="max")
        self.log("rows", float(len(tokens)), reduce_fx="sum", sync_dist=True)
        self.log("rate", self.trainer.optimizers[0].param_groups[0]["lr"])
        return {"loss": loss, "guesses": guesses.detach()}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.returned.append(outputs)

    def on_train_epoch_end(self):
        self.noted = [
            *map(torch.cat, (self.outputs, self.by_name["targets"])),
            self.seen.compute(),
            self.rows,
            self.returned,
        ]


class LateAttribute(Plain):
    """Its step cannot run before training has begun."""

    def on_train_start(self):
        self.gain = 2

    def forward(self, tokens):
        return self.head(self.trunk(self.embed(tokens) * self.gain))


class Normalized(Plain):
    """Has batch norm before, in and after the layers."""

    def __init__(self):
        super().__init__(lambda: nn.Sequential(Layer(), nn.BatchNorm1d(WIDTH)))
        self.first, self.last = nn.BatchNorm1d(WIDTH), nn.BatchNorm1d(WIDTH)

    def trunk(self, x):
        return self.last(super().trunk(self.first(x.flatten(0, 1)))).view_as(x)


class Passing(nn.Linear):
    def forward(self, x):
        return x + 0 * super().forward(x)


class Denoising(Plain):
    """Draws from its own generator before and after the layers, and needs its noise at both ends."""

    def __init__(self):
        super().__init__(lambda: Passing(WIDTH, WIDTH))
        self.generator = torch.Generator().manual_seed(0)

    def training_step(self, batch, batch_idx):
        noise = torch.randn(len(batch[0]), WIDTH, generator=self.generator)
        mismatch = (self.trunk(noise) - noise).square().mean()
        self.log("mismatch", mismatch)
        return mismatch * torch.rand((), generator=self.generator)


class Skip(Plain):
    def trunk(self, x):
        early = x = self.layers[0](x)
        for layer in self.layers[1:]:
            x = layer(x)
        return x + early


class TwoCalls(Plain):
    def loss(self, tokens, targets):
        return (self(tokens) - self(tokens.flip(1))).square().mean()


class Keeping(Layer):
    def forward(self, x):
        self.penalty = x.square().mean()
        return super().forward(x)


class KeptAuxiliaryLoss(Plain):
    def __init__(self):
        super().__init__(Keeping)

    def loss(self, tokens, targets):
        return super().loss(tokens, targets) + sum(layer.penalty for layer in self.layers)


class WeightPenalty(Plain):
    def loss(self, tokens, targets):
        return super().loss(tokens, targets) + sum(p.square().sum() for p in self.parameters())


class Contrastive(Plain):
    def loss(self, tokens, targets):
        features = self(tokens).mean(1)
        return functional.cross_entropy(features @ features.T, torch.arange(len(features)))


class Counting(Layer):
    def forward(self, x):
        Counting.calls += 1
        return super().forward(x) * (1 + Counting.calls / 10)


class HiddenState(Plain):
    """Its layers share something that is no tensor."""

    def __init__(self):
        super().__init__(Counting)

    def trunk(self, x):
        Counting.calls = 0
        return super().trunk(x)


class Scaling(Layer):
    """The first one measures its input, and the last one uses that number."""

    shared = 1.0

    def forward(self, x, position):
        if position == 0:
            Scaling.shared = float(x.detach().std())
        return super().forward(x) * (Scaling.shared if position == 3 else 1)


class NumberFromLayer(Plain):
    def __init__(self):
        super().__init__(Scaling)

    def trunk(self, x):
        for position, layer in enumerate(self.layers):
            x = layer(x, position)
        return x


class LateNumber(LateAttribute):
    """Only the check on the real stages sees this step."""

    def trunk(self, x):
        x = self.layers[0](x)
        spread = float(x.detach().std())
        for layer in self.layers[1:]:
            x = layer(x)
        return x / spread


def batches(seed=0, count=5, padded=True):
    """Each has another shape. With ``padded``, rows differ in their number of targets, which may be zero."""
    generator, result = torch.Generator().manual_seed(seed), []
    for number in range(count):
        rows, length = (7, 4, 9, 1, 8)[number % 5], int(torch.randint(5, 12, (), generator=generator))
        tokens, targets = torch.randint(VOCABULARY, (2, rows, length), generator=generator)
        if padded and rows > 1:
            lengths = torch.randint(1, length, (rows, 1), generator=generator)
            lengths[0] = 0 if number else 1
            targets[torch.arange(length) >= lengths] = -100
        result.append((tokens, targets))
    return result
