"""Autocast, unscaling and the overflow check."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from trainer.blocks._wrapping import ForwardWrapper, callable_layers
from trainer.blocks.amp import Amp
from trainer.blocks.amp.masters import MasterWeights
from trainer.blocks.amp.scaler import LossScaler
from trainer.chain import Refused, Runtime, Site, Step
from trainer.chain.optimizers import dense_values
from trainer.chain.patterns import select_modules
from trainer.chain.runtime import State

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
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
        self.kept = callable_layers(
            select_modules(site.module, settings.keep_fp32, settings.key("keep_fp32"))
        )
        self.wrappers = [_InFp32(module, site.device.type).install() for module in self.kept.values()]
        self.masters: MasterWeights | None = None
        self.skipped = 0
        self.buffer_names: list[str] = []
        self.good_buffers: list[Tensor] = []

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        if self.settings.master_weights:
            self.masters = MasterWeights(self.site.module, _DTYPES[self.format], self.kept.values())
        if optimizers:
            saved = self.site.module.state_dict().keys()
            buffers = [(name, b) for name, b in self.site.module.named_buffers() if name in saved]
            self.buffer_names = [name for name, b in buffers if b.is_floating_point() and b.isfinite().all()]
            self.good_buffers = [buffer.clone() for buffer in self._buffers()]
            if not is_native(self.format, self.site.device):
                self.site.say(
                    f"amp: this hardware only emulates {self.format}, so the run will be slower than fp32."
                )

    def _buffers(self) -> list[Tensor]:
        return [self.site.module.get_buffer(name) for name in self.buffer_names]

    def forward_context(self) -> AbstractContextManager[Any]:
        # With the cache of cast weights, a shared layer's gradients would be summed in 16 bits.
        return torch.autocast(self.site.device.type, _DTYPES[self.format], cache_enabled=False)

    def loss_scale(self) -> float:
        return self.scaler.scale if self.scaler else 1.0

    def unscale(self, step: Step) -> Tensor:
        if self.masters:
            self.masters.take_gradients(step.params.values())
        overflow = torch.zeros(1, device=self.site.device)
        inverse = torch.full((1,), 1 / self.loss_scale(), device=self.site.device)
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for grad in dense_values(step.params.values()):
            real = torch.view_as_real(grad) if grad.is_complex() else grad
            by_dtype.setdefault(real.dtype, []).append(real)
        for dtype, grads in by_dtype.items():
            if dtype == torch.bfloat16:
                # The CUDA kernel has no bf16 version.
                overflow += (~torch.stack(torch._foreach_norm(grads)).isfinite()).any()
                torch._foreach_mul_(grads, inverse[0])
            else:
                torch._amp_foreach_non_finite_check_and_unscale_(grads, overflow, inverse)
        return overflow

    def conclude(self, step: Step, overflowed: bool) -> None:
        self.skipped += overflowed
        self._guard_buffers(overflowed)
        if self.scaler is None:
            return
        before = self.scaler.scale
        self.scaler.update(overflowed)
        if self.scaler.scale != before:
            # Gradients that wait for another optimizer still carry the old scale.
            waiting = dense_values(w for name, w in self.site.weights.items() if name not in step.params)
            if waiting:
                torch._foreach_mul_(waiting, self.scaler.scale / before)

    def _guard_buffers(self, overflowed: bool) -> None:
        """An overflow in the forward pass reaches running statistics before anything can skip the step."""
        for position, buffer in enumerate(self._buffers()):
            good = self.good_buffers[position]
            if buffer.shape != good.shape:
                self.good_buffers[position] = buffer.clone()
            elif overflowed and not buffer.isfinite().all():
                buffer.copy_(good)
        if self.good_buffers:
            torch._foreach_copy_(self.good_buffers, self._buffers())

    def weights_changed(self) -> None:
        if self.masters:
            self.masters.refresh()
            self.masters.drop_gradients()

    def describe(self) -> str:
        parts = [self.format]
        if self.scaler:
            parts.append(f"loss scale {self.scaler.scale:g}")
        if self.masters:
            parts.append("16-bit model with fp32 master weights")
        if self.kept:
            parts.append(f"{len(self.kept)} modules in fp32")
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
        for wrapper in self.wrappers:
            wrapper.remove()
        if self.masters:
            self.masters.close()


class _InFp32(ForwardWrapper):
    def __init__(self, module: nn.Module, device_type: str) -> None:
        super().__init__(module)
        self.device_type = device_type

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(Tensor, _widen, (args, kwargs))
        with torch.autocast(self.device_type, enabled=False):
            return self.inner(*args, **kwargs)


def _widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _DTYPES.values() else tensor


def _trains_in_fp16(weight: Tensor) -> bool:
    return weight.requires_grad and weight.dtype == torch.float16


def is_native(number_format: str, device: torch.device) -> bool:
    if device.type == "cuda":
        return number_format == "fp16" or torch.cuda.is_bf16_supported(including_emulation=False)
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return True  # torch has no probe for other processors, so nothing is claimed about them.
    return any(getattr(torch.cpu, probe, bool)() for probe in _CPU_PROBES[number_format])
