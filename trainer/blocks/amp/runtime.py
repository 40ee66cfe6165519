"""Autocast, unscaling and the overflow check."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.blocks._common.tensors import Statistics, as_real, refuse_lazy
from trainer.blocks._common.wrapping import ForwardWrapper, callable_layers
from trainer.blocks.amp import Amp
from trainer.blocks.amp.masters import MasterWeights, narrowed
from trainer.blocks.amp.scaler import LossScaler
from trainer.chain import Refused, Runtime, Site, Step
from trainer.chain.optimizers import dense_values
from trainer.chain.patterns import select_modules
from trainer.chain.runtime import State

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# The numbers of skipped steps in a row at which the run warns.
_STALLS = (10, 100, 1000, 10000)
_CPU_PROBES = {
    "bf16": ("_is_avx512_bf16_supported", "_is_amx_tile_supported"),
    "fp16": ("_is_amx_fp16_supported",),
}


class MixedPrecision(Runtime):
    def __init__(self, settings: Amp, site: Site) -> None:
        self.settings, self.site = settings, site
        self.format: str = settings.dtype
        if self.format == "auto":
            self.format = (
                "fp16" if site.device.type == "cuda" and not is_native("bf16", site.device) else "bf16"
            )
        self.scaler = LossScaler(settings) if self.format == "fp16" else None
        if self.scaler and (halves := [n for n, w in site.weights.items() if _trains_in_fp16(w)]):
            raise Refused(
                f"amp cannot unscale the gradient of {halves[0]}, which is stored in fp16. Build the model "
                f"in fp32, and set {settings.key('master_weights')}=true to store it in 16 bits."
            )
        if settings.master_weights:
            refuse_lazy(settings.key("master_weights"), site.weights.items())
        self.statistics = Statistics(settings.name, site.module)
        self.named = select_modules(site.module, settings.keep_fp32, settings.key("keep_fp32"))
        self.kept = {
            name: module
            for name, module in site.module.named_modules()
            if name in self.named or _lacks_kernel(module, self.format, site.device)
        }
        self.wrappers = {
            name: _InFp32(module, site.device.type).install()
            for name, module in callable_layers(self.kept).items()
        }
        if settings.master_weights:
            site.layout.narrow.update(
                dict.fromkeys(narrowed(site.module, self.kept.values()), _DTYPES[self.format])
            )
        self.masters: MasterWeights | None = None
        self.skipped = self.hopeless = 0
        self.checked = False
        self.good_buffers: dict[str, Tensor] = {}

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        if self.settings.master_weights:
            self.masters = MasterWeights(self.site, _DTYPES[self.format], self.kept.values(), optimizers)
        if optimizers:
            self._guard_buffers(overflowed=False)
            if not is_native(self.format, self.site.device):
                self.site.say(
                    f"amp: this hardware only emulates {self.format}, so the run will be slower than fp32."
                )

    def begin_compute(self) -> None:
        if self.masters:
            self.masters.begin_compute()

    def end_compute(self) -> None:
        if self.masters:
            self.masters.end_compute()

    def around_step(self, run: Callable[[], Any]) -> Any:
        # The engine does this for a training step, whose backward pass needs the same weights.
        if self.masters is None or self.masters.computing:
            return run()
        self.masters.begin_compute()
        output = run()
        self.masters.end_compute()
        return output

    def forward_context(self) -> AbstractContextManager[Any]:
        # With the cache of cast weights, a shared layer's gradients would be summed in 16 bits.
        return torch.autocast(self.site.device.type, _DTYPES[self.format], cache_enabled=False)

    def precision_name(self) -> str:
        return "16-mixed" if self.format == "fp16" else "bf16-mixed"

    def loss_scale(self) -> float:
        return self.scaler.scale if self.scaler else 1.0

    def unscale(self, step: Step) -> Tensor:
        if self.masters:
            self.masters.begin_update(step.params.values())
        overflow = torch.zeros(1, device=self.site.device)
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for grad in map(as_real, dense_values(step.params.values())):
            if grad.numel():
                by_dtype.setdefault(grad.dtype, []).append(grad)
        scale = self.loss_scale()
        inverse = torch.full((1,), 1 / scale, device=self.site.device)
        for dtype, grads in by_dtype.items():
            if scale == 1:
                overflow += _any_not_finite(grads)
            elif dtype == torch.bfloat16:
                # The CUDA kernel below has no bf16 version.
                overflow += _any_not_finite(grads)
                torch._foreach_mul_(grads, inverse[0])
            else:
                torch._amp_foreach_non_finite_check_and_unscale_(grads, overflow, inverse)
        return overflow

    def after_overflow_check(self, step: Step, overflowed: bool) -> None:
        self.skipped += overflowed
        self._guard_buffers(overflowed)
        self._report_stall(overflowed and not (self.scaler and self.scaler.can_fall))
        if self.scaler is None:
            return
        before = self.scaler.scale
        self.scaler.update(overflowed)
        if self.scaler.scale != before:
            # Gradients that wait for another optimizer still carry the old scale.
            waiting = dense_values(w for name, w in self.site.weights.items() if name not in step.params)
            if waiting:
                torch._foreach_mul_(waiting, self.scaler.scale / before)

    def _report_stall(self, hopeless: bool) -> None:
        self.hopeless = self.hopeless + 1 if hopeless else 0
        if self.hopeless in _STALLS:
            self.site.say(
                f"amp has skipped {self.hopeless} steps in a row, and is learning nothing: the gradients are "
                "not finite, and the loss scale cannot fall. Check the data and the rate, or name the module "
                f"that overflows in {self.settings.key('keep_fp32')}."
            )

    def _guard_buffers(self, overflowed: bool) -> None:
        """An overflow in the forward pass reaches running statistics before anything can skip the step."""
        goods, buffers = [], []
        for name in self.statistics.places:
            buffer, good = self.statistics.get(name), self.good_buffers.get(name)
            if buffer is None:
                continue
            if good is None or buffer.shape != good.shape:
                self.good_buffers[name] = buffer.detach().clone()
                continue
            if overflowed:
                buffer.copy_(torch.where(buffer.isfinite().all(), buffer, good))
            goods.append(good)
            buffers.append(buffer)
        if goods:
            torch._foreach_copy_(goods, buffers)

    def before_update(self, step: Step) -> None:
        if self.checked:
            return
        if idle := [
            name for name, wrapper in self.wrappers.items() if name in self.named and not wrapper.called
        ]:
            self.site.say(
                f"{self.settings.key('keep_fp32')}: the first step did not call {idle[0]}. If its parent "
                "uses its weights directly, they are still cast to 16 bits: name the parent."
            )
        self.checked = True

    def describe(self) -> str:
        parts = [self.format]
        if self.scaler:
            parts.append(f"loss scale {self.scaler.scale:g}")
        if self.masters:
            parts.append("16-bit model with fp32 master weights")
        if self.wrappers:
            parts.append(f"{len(self.wrappers)} modules in fp32")
        return ", ".join(parts)

    def metrics(self) -> Mapping[str, float | Tensor]:
        return {"skipped_steps": self.skipped, **({"loss_scale": self.scaler.scale} if self.scaler else {})}

    def state_dict(self) -> State:
        return {"skipped": self.skipped, "scaler": self.scaler.state_dict() if self.scaler else None}

    def load_state_dict(self, state: State) -> None:
        self.skipped = state["skipped"]
        if self.scaler and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def close(self) -> None:
        for wrapper in self.wrappers.values():
            wrapper.remove()
        if self.masters:
            self.masters.close()


class _InFp32(ForwardWrapper):
    def __init__(self, module: nn.Module, device_type: str) -> None:
        super().__init__(module)
        self.device_type, self.called = device_type, False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.called = True
        args, kwargs = _widened((args, kwargs), {})
        with torch.autocast(self.device_type, enabled=False):
            return self.inner(*args, **kwargs)


def _widened(value: Any, done: dict[int, Tensor]) -> Any:
    """Arguments in fp32. A container with nothing to cast stays the caller's, as the module may fill it."""
    if isinstance(value, Tensor):
        if value.dtype in _DTYPES.values() and id(value) not in done:
            done[id(value)] = value.float()
        return done.get(id(value), value)
    if not isinstance(value, list | tuple | dict):
        return value
    before = dict(value) if isinstance(value, dict) else dict(enumerate(value))
    after = {key: _widened(item, done) for key, item in before.items()}
    if all(after[key] is item for key, item in before.items()):
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(after.values())
    result = copy.copy(value)
    for key, item in after.items():
        result[key] = item
    return result


def _any_not_finite(tensors: list[Tensor]) -> Tensor:
    """Only reads the tensors. It looks at their extremes, because a sum of finite values may overflow."""
    if tensors[0].is_cpu:
        # There the infinity norm takes several times as long.
        extremes = [extreme for tensor in tensors for extreme in tensor.aminmax()]
    else:
        extremes = list(torch._foreach_norm(tensors, torch.inf))
    return ~torch.stack(extremes).isfinite().all()


def _lacks_kernel(module: nn.Module, number_format: str, device: torch.device) -> bool:
    """Layers that fail under torch's CPU autocast."""
    if device.type != "cpu":
        return False
    if isinstance(module, nn.LSTM):
        return number_format == "fp16" or not is_native(number_format, device)
    return isinstance(module, nn.Bilinear)


def _trains_in_fp16(weight: Tensor) -> bool:
    return weight.requires_grad and weight.dtype == torch.float16


def is_native(number_format: str, device: torch.device) -> bool:
    if device.type == "cuda":
        return number_format == "fp16" or torch.cuda.is_bf16_supported(including_emulation=False)
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return True  # torch has no probe for other processors, so nothing is claimed about them.
    return any(getattr(torch.cpu, probe, bool)() for probe in _CPU_PROBES[number_format])
