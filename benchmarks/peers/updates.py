"""The rows that time one block's step, apart from any training."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, AdamW, Optimizer

from benchmarks.peers.figures import FLAT, LEVEL, Figure, Missing, in_turn, peer_module, timed
from benchmarks.peers.setting import Gpt, Setting
from trainer.blocks import Clip, Compile, Dgc, Ema, Lamb, Lars, Muon
from trainer.chain import Site, Step
from trainer.chain.distributed.group import Ranks

Shapes = Sequence[tuple[int, ...]]
Work = Callable[[], object]
Build = Callable[[nn.Module], Work]


def large_shapes(gpt: Gpt) -> Shapes:
    width = gpt.width
    norm = [(width,), (width,)]
    linear = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    layer = [*norm, *norm, *linear, *(shape[:1] for shape in linear)]
    return [(gpt.vocabulary, width), (gpt.context, width), *layer * gpt.layers, *norm]


def small_shapes(count: int) -> Shapes:
    return [(32, 32), (32,)] * (count // 2)


def convolution_shapes(channels: Sequence[int]) -> Shapes:
    return [shape for count in channels for shape in [(count, count, 3, 3), (count,), (count,)] * 5]


def weights(shapes: Shapes, device: str) -> nn.Module:
    model = nn.ParameterList(torch.empty(shape, device=device).uniform_(-0.03, 0.03) for shape in shapes)
    for param in model.parameters():
        param.grad = torch.empty_like(param).uniform_(-0.01, 0.01)
    return model


def _site(model: nn.Module, compiled: bool = False) -> Site:
    site = Site(model, next(model.parameters()).device, Ranks(), dict(model.named_parameters()))
    if compiled:
        Compile().start(site)
    return site


def our_lamb(model: nn.Module, compiled: bool = False) -> Work:
    return Lamb().start(_site(model, compiled)).replace_optimizer(AdamW(model.parameters())).step


def our_lars(model: nn.Module, compiled: bool = False) -> Work:
    return Lars().start(_site(model, compiled)).replace_optimizer(SGD(model.parameters(), 0.1, 0.9)).step


def our_muon(model: nn.Module) -> Work:
    return Muon(lr_scale=1).start(_site(model)).replace_optimizer(AdamW(model.parameters())).step


def _torch_muon(model: nn.Module) -> Work:
    return torch.optim.Muon(model.parameters(), weight_decay=0.01, adjust_lr_fn="match_rms_adamw").step


def our_clip(model: nn.Module, compiled: bool = False) -> Work:
    site = _site(model, compiled)
    step = Step(SGD(model.parameters()), 0, site.weights)
    return torch.no_grad()(partial(Clip().start(site).transform, step))


def our_ema(model: nn.Module, compiled: bool = False) -> Work:
    site, optimizer = _site(model, compiled), SGD(model.parameters())
    runtime, step = Ema().start(site), Step(optimizer, 0, site.weights)
    runtime.attach([optimizer])

    @torch.no_grad()
    def update() -> None:
        runtime.before_update(step)
        runtime.after_update(step)

    return update


def our_dgc(model: nn.Module, optimizer: Optimizer | None = None) -> Work:
    site, optimizer = _site(model), optimizer or SGD(model.parameters(), 0.1, 0.9)
    runtime, step = Dgc().start(site), Step(optimizer, 0, site.weights)
    runtime.attach([optimizer])
    grads = {param: param.grad for param in model.parameters()}

    @torch.no_grad()
    def update() -> None:
        for param, grad in grads.items():
            param.grad = grad
        runtime.exchange(step)
        runtime.before_update(step)

    return update


def dgc_on_topk(model: nn.Module) -> Work:
    (param,) = model.parameters()
    grad: Any = param.grad
    velocity, residual = torch.zeros_like(param), torch.zeros_like(param)

    @torch.no_grad()
    def update() -> None:
        torch.add(grad, velocity, alpha=0.9, out=velocity)
        residual.add_(velocity)
        indices = residual.abs().topk(round(len(residual) * 0.001), sorted=False).indices
        param.index_add_(0, indices, residual[indices], alpha=-0.1)
        residual.index_fill_(0, indices, 0)
        velocity.index_fill_(0, indices, 0)

    return update


def _one_pass(model: nn.Module) -> Work:
    (param,) = model.parameters()
    return partial(torch.zeros_like(param).copy_, param.detach())


def _peer_optimizers(classes: Mapping[str, tuple[str, str, dict[str, Any]]]) -> dict[str, dict[str, Build]]:
    def build(module: str, name: str, options: dict[str, Any], foreach: bool, model: nn.Module) -> Work:
        return getattr(peer_module(module), name)(model.parameters(), foreach=foreach, **options).step

    return {
        peer: {f"foreach={foreach}": partial(build, *spec, foreach) for foreach in (False, True)}
        for peer, spec in classes.items()
    }


# Ours does not clip, so timm's clipping is off.
_LAMBS = _peer_optimizers(
    {
        "timm": ("timm.optim", "Lamb", {"weight_decay": 0.01, "max_grad_norm": None}),
        "pytorch-optimizer": ("pytorch_optimizer", "Lamb", {"weight_decay": 0.01}),
    }
)
_LARS_OPTIONS = {"lr": 0.1, "momentum": 0.9, "weight_decay": 5e-4}
_LARSES = _peer_optimizers(
    {
        "timm": ("timm.optim", "Lars", _LARS_OPTIONS),
        "pytorch-optimizer": ("pytorch_optimizer", "LARS", _LARS_OPTIONS),
    }
)


def _timm_ema(model: nn.Module) -> Work:
    return partial(peer_module("timm.utils").ModelEmaV3(model, decay=0.999).update, model)


def _compare(
    work: str,
    shapes: Shapes,
    ours: Build,
    peers: Mapping[str, tuple[Mapping[str, Build], float | None]],
    setting: Setting,
) -> Iterator[Figure]:
    """``peers`` gives each one's settings and target. A peer counts at its fastest setting."""
    device = setting.device
    variants, missing = {"ours": timed(ours(weights(shapes, device)), device)}, {}
    for peer, (builds, _) in peers.items():
        try:
            for option, build in builds.items():
                variants[f"{peer} {option}"] = timed(build(weights(shapes, device)), device)
        except Missing as reason:
            missing[peer] = str(reason)
    times = in_turn(variants, setting.sizes.rounds, warm_up=2)
    for peer, (builds, at_most) in peers.items():
        if peer in missing:
            yield Figure(work, peer, skipped=missing[peer])
        else:
            best = min((f"{peer} {option}" for option in builds), key=lambda n: statistics.median(times[n]))
            yield Figure(work, best.strip(), times["ours"], times[best], at_most)


_FUSED_ADAMW: dict[str, Build] = {"": lambda model: AdamW(model.parameters(), fused=True).step}


def lamb(setting: Setting) -> Iterator[Figure]:
    for size, shapes, to_peers, to_fused in (
        ("large", large_shapes(setting.sizes.large), 1 / 1.5, 2.5),
        ("convolution", convolution_shapes(setting.sizes.channels), 1 / 1.5, None),
        ("small", small_shapes(setting.sizes.small_tensors), 1 / 2, None),
    ):
        peers = {
            **{name: (builds, to_peers) for name, builds in _LAMBS.items()},
            "fused AdamW": (_FUSED_ADAMW, to_fused),
        }
        yield from _compare(f"LAMB, {size} tensors", shapes, our_lamb, peers, setting)


def compiled_updates(setting: Setting) -> Iterator[Figure]:
    shapes = large_shapes(setting.sizes.large)
    for name, build in (("LAMB", our_lamb), ("LARS", our_lars), ("EMA", our_ema), ("Clipping", our_clip)):
        peers: dict[str, tuple[Mapping[str, Build], float | None]] = {"uncompiled": ({"": build}, None)}
        if build is our_lamb:
            peers["fused AdamW"] = _FUSED_ADAMW, 1.8
        yield from _compare(f"{name} under compile", shapes, partial(build, compiled=True), peers, setting)


def lars(setting: Setting) -> Iterator[Figure]:
    for size, shapes, at_most in (
        ("large", large_shapes(setting.sizes.large), None),
        ("small", small_shapes(setting.sizes.small_tensors), 1 / 2),
    ):
        peers = {name: (builds, at_most) for name, builds in _LARSES.items()}
        yield from _compare(f"LARS, {size} tensors", shapes, our_lars, peers, setting)


def muon(setting: Setting) -> Iterator[Figure]:
    """On the layers' matrices alone, which is all that torch's takes."""
    for gpt in {gpt.width: gpt for gpt in (setting.sizes.short_step, setting.sizes.saved)}.values():
        shapes = [shape for shape in large_shapes(gpt)[2:] if len(shape) == 2]
        peers = {"torch.optim.Muon": ({"": _torch_muon}, 1 / 1.5)}
        yield from _compare(f"Muon, {gpt.layers} layers of {gpt.width}", shapes, our_muon, peers, setting)


def ema(setting: Setting) -> Iterator[Figure]:
    for size, shapes, at_most in (
        ("large", large_shapes(setting.sizes.large), LEVEL),
        ("small", small_shapes(setting.sizes.small_tensors), 1 / 3),
    ):
        peers = {"timm ModelEmaV3": ({"": _timm_ema}, at_most)}
        yield from _compare(f"EMA, {size} tensors", shapes, our_ema, peers, setting)


def dgc(setting: Setting) -> Iterator[Figure]:
    peers: dict[str, tuple[Mapping[str, Build], float | None]] = {
        "the same on torch.topk": ({"": dgc_on_topk}, 1 / 2.5),
        "one memory pass": ({"": _one_pass}, 6),
    }
    yield from _compare("DGC step", [(setting.sizes.dgc_values,)], our_dgc, peers, setting)


def more_tensors(setting: Setting) -> Iterator[Figure]:
    sizes, device = setting.sizes, setting.device
    counts = sizes.small_tensors * sizes.growth, sizes.small_tensors
    for name, build in (("LAMB", our_lamb), ("LARS", our_lars), ("EMA", our_ema)):
        variants = {str(n): timed(build(weights(small_shapes(n), device)), device) for n in counts}
        times = in_turn(variants, sizes.rounds, warm_up=2)
        many, few = ([seconds / n for seconds in times[str(n)]] for n in counts)
        yield Figure(f"{name} a tensor, of {counts[0]}", f"of {counts[1]}", many, few, FLAT)
