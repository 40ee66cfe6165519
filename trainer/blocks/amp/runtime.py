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
from trainer.blocks.amp.buffers import BufferBackup
from trainer.blocks.amp.masters import MasterWeights
from trainer.blocks.amp.scaler import LossScaler
from trainer.blocks.amp.selection import low_precision_weights
from trainer.chain import Refused, Runtime, Site, Step
from trainer.chain.optimizers import dense_values
from trainer.chain.patterns import select_modules
from trainer.chain.runtime import State

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# The numbers of skipped steps in a row at which the run warns.
_WARN_AFTER_SKIPS = (10, 100, 1000, 10000)
_CPU_PROBES = {
    "bf16": ("_is_avx512_bf16_supported", "_is_amx_tile_supported"),
    "fp16": ("_is_amx_fp16_supported",),
}


class FullPrecision(Runtime):
    """Changes nothing, on hardware where no 16-bit type would be faster."""

    def describe(self) -> str:
        return "fp32, as this CPU has no native bf16"

    def precision_name(self) -> str:
        return "32-true"

    def state_dict(self) -> State:
        # The run may be resumed on hardware that has bf16.
        return {"skipped": 0, "scaler": None}


class MixedPrecision(Runtime):
    """Runs the steps under autocast, scales the loss in fp16, and checks the gradients for overflow."""

    def __init__(self, settings: Amp, site: Site) -> None:
        self.settings = settings
        self.site = site
        self.format: str = settings.dtype
        if self.format in ("auto", "native"):
            lacks_bf16 = site.device.type == "cuda" and not is_native("bf16", site.device)
            self.format = "fp16" if lacks_bf16 else "bf16"
        self.dtype = _DTYPES[self.format]
        self.scaler = LossScaler(settings) if self.format == "fp16" else None
        in_fp16 = [name for name, w in site.weights.items() if w.requires_grad and w.dtype == torch.float16]
        if self.scaler and in_fp16:
            raise Refused(
                f"amp cannot unscale the gradient of {in_fp16[0]}, which is stored in fp16. Build the model "
                f"in fp32, and set {settings.key('master_weights')}=true to store it in 16 bits."
            )
        if settings.master_weights:
            refuse_lazy(settings.key("master_weights"), site.weights.items())
        self.backup = BufferBackup(Statistics(settings.name, site.module))
        self.user_kept = select_modules(site.module, settings.keep_fp32, settings.key("keep_fp32"))
        self.kept = {
            name: module
            for name, module in site.module.named_modules()
            if name in self.user_kept or _lacks_kernel(module, self.format, site.device)
        }
        self.wrappers = {
            name: _InFp32(module, site.device.type).install()
            for name, module in callable_layers(self.kept).items()
        }
        if settings.master_weights:
            site.layout.narrow.update(
                dict.fromkeys(low_precision_weights(site.module, self.kept.values()), self.dtype)
            )
        self.masters: MasterWeights | None = None
        self.skipped = 0
        self.stalled = 0
        """The number of steps in a row that were skipped although the loss scale could not shrink."""
        self.checked_wrappers = False

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        if self.settings.master_weights:
            self.masters = MasterWeights(self.site, self.dtype, self.kept.values(), optimizers)
        if optimizers:
            self.backup.refresh()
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
        if self.site.module.training and torch.is_grad_enabled():
            self.backup.before_batch()
        # For a training step the engine swaps the weights, because its backward pass needs the same ones.
        if self.masters is None or self.masters.computing:
            return run()
        self.masters.begin_compute()
        output = run()
        self.masters.end_compute()
        return output

    def forward_context(self) -> AbstractContextManager[Any]:
        # With the cache of cast weights, a shared layer's gradients would be summed in 16 bits.
        return torch.autocast(self.site.device.type, self.dtype, cache_enabled=False)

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
        if overflowed:
            self.skipped += 1
        self.backup.after_overflow_check(overflowed)
        self._report_stall(overflowed and not (self.scaler and self.scaler.can_shrink))
        if self.scaler is None:
            return
        before = self.scaler.scale
        self.scaler.update(overflowed)
        if self.scaler.scale != before:
            # Gradients that wait for another optimizer still carry the old scale.
            waiting = dense_values(w for name, w in self.site.weights.items() if name not in step.params)
            if waiting:
                torch._foreach_mul_(waiting, self.scaler.scale / before)

    def _report_stall(self, stalled: bool) -> None:
        self.stalled = self.stalled + 1 if stalled else 0
        if self.stalled in _WARN_AFTER_SKIPS:
            self.site.say(
                f"amp has skipped {self.stalled} steps in a row, and is learning nothing: the gradients are "
                "not finite, and the loss scale cannot fall. Check the data and the learning rate, or name "
                f"the module that overflows in {self.settings.key('keep_fp32')}."
            )

    def before_update(self, step: Step) -> None:
        if self.checked_wrappers:
            return
        uncalled = [name for name, w in self.wrappers.items() if name in self.user_kept and not w.called]
        if uncalled:
            self.site.say(
                f"{self.settings.key('keep_fp32')}: the first step did not call {uncalled[0]}. If its parent "
                "uses its weights directly, they are still cast to 16 bits: name the parent."
            )
        self.checked_wrappers = True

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
        metrics: dict[str, float] = {"skipped_steps": self.skipped}
        if self.scaler:
            metrics["loss_scale"] = self.scaler.scale
        return metrics

    def state_dict(self) -> State:
        return {"skipped": self.skipped, "scaler": self.scaler.state_dict() if self.scaler else None}

    def load_state_dict(self, state: State) -> None:
        self.skipped = state["skipped"]
        if self.scaler and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def rank_state_dict(self) -> State:
        return self.backup.state_dict()

    def load_rank_state_dict(self, state: State) -> None:
        self.backup.load_state_dict(state)

    def close(self) -> None:
        for wrapper in self.wrappers.values():
            wrapper.remove()
        if self.masters:
            self.masters.close()


class _InFp32(ForwardWrapper):
    """Runs a module without autocast, on fp32 inputs."""

    def __init__(self, module: nn.Module, device_type: str) -> None:
        super().__init__(module)
        self.device_type = device_type
        self.called = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.called = True
        args, kwargs = _upcast((args, kwargs), {})
        with torch.autocast(self.device_type, enabled=False):
            return self.inner(*args, **kwargs)


def _upcast(value: Any, done: dict[int, Tensor]) -> Any:
    """Returns ``value`` with its 16-bit tensors in fp32. ``done`` makes repeated tensors stay identical.

    Unlike a library's tree map, it does not copy a container with nothing to cast, as the module may fill it.
    """
    if isinstance(value, Tensor):
        if value.dtype in _DTYPES.values() and id(value) not in done:
            done[id(value)] = value.float()
        return done.get(id(value), value)
    if not isinstance(value, list | tuple | dict):
        return value
    before = dict(value) if isinstance(value, dict) else dict(enumerate(value))
    after = {key: _upcast(item, done) for key, item in before.items()}
    if all(after[key] is item for key, item in before.items()):
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(after.values())
    result = copy.copy(value)
    for key, item in after.items():
        result[key] = item
    return result


def _any_not_finite(tensors: list[Tensor]) -> Tensor:
    """Whether any value is inf or NaN. It checks the extremes, as a sum of finite values may overflow."""
    if tensors[0].is_cpu:
        # On a CPU the infinity norm takes several times as long.
        extremes = [extreme for tensor in tensors for extreme in tensor.aminmax()]
    else:
        extremes = list(torch._foreach_norm(tensors, torch.inf))
    return ~torch.stack(extremes).isfinite().all()


def _lacks_kernel(module: nn.Module, number_format: str, device: torch.device) -> bool:
    """Whether ``module`` would fail under torch's CPU autocast."""
    if device.type != "cpu":
        return False
    if isinstance(module, nn.LSTM):
        return number_format == "fp16" or not is_native(number_format, device)
    return isinstance(module, nn.Bilinear)


def is_native(number_format: str, device: torch.device) -> bool:
    """Whether the hardware computes in ``number_format``, bf16 or fp16, without emulating it."""
    if device.type == "cuda":
        return number_format == "fp16" or torch.cuda.is_bf16_supported(including_emulation=False)
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return True  # torch has no probe for other processors, so nothing is claimed about them.
    has_onednn = torch.backends.mkldnn.is_available()
    if number_format == "bf16" and not (has_onednn and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        # ONEDNN_MAX_CPU_ISA can keep matrix products from the instructions that the processor has.
        return False
    probes = [getattr(torch.cpu, name) for name in _CPU_PROBES[number_format] if hasattr(torch.cpu, name)]
    return any(probe() for probe in probes)
