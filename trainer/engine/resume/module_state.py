"""What a run changes in a module that ``state_dict`` does not hold, or holds only for the first rank."""

from collections.abc import Container, Mapping
from typing import Any

import pytorch_lightning as pl
import torch
from torch import nn

from trainer.chain import Refused, randomness
from trainer.chain.distributed import dtensor
from trainer.chain.runtime import State
from trainer.engine.data.fingerprint import digest

_BOOKKEEPING = {*vars(nn.Module()), "trainer", "_trainer"}
_TRACKING = "track_running_stats"


class ModuleState:
    def __init__(self, trainer: pl.Trainer) -> None:
        self.trainer, self.module = trainer, trainer.lightning_module
        self.frozen_at_start = self._frozen()
        self.in_eval_mode_at_start = [name for name, part in self.module.named_modules() if not part.training]
        self.tracking_at_start = self._tracking()
        saved = self.module.state_dict().keys()
        self.unsaved_at_start = {
            name: digest(buffer) for name, buffer in self.module.named_buffers() if name not in saved
        }

    def _frozen(self) -> list[str]:
        return [name for name, param in self.module.named_parameters() if not param.requires_grad]

    def _tracking(self) -> dict[str, bool]:
        """Whether each normalization layer updates its running statistics. Fine-tuning switches that."""
        parts = self.module.named_modules()
        return {name: vars(part)[_TRACKING] for name, part in parts if _TRACKING in vars(part)}

    def _generators(self) -> dict[str, Any]:
        trainer: Any = self.trainer
        owners: dict[str, Any] = dict(self.module.named_modules(prefix="module"))
        owners |= {f"callback.{callback.state_key}": callback for callback in trainer.callbacks}
        owners["data"] = trainer.datamodule
        return {
            f"{name}.{attribute}.{number}": generator
            for name, owner in owners.items()
            for attribute, value in getattr(owner, "__dict__", {}).items()
            if attribute not in _BOOKKEEPING
            for number, generator in enumerate(randomness.generators_in(value))
        }

    def save(self, modes: Mapping[str, bool], all_buffers: bool, gradients: bool) -> State:
        saved = self.module.state_dict().keys()
        return {
            "generators": {name: randomness.get_state(value) for name, value in self._generators().items()},
            "frozen": self._frozen(),
            "tracking": dict(sorted(self._tracking().items() - self.tracking_at_start.items())),
            "frozen_at_start": self.frozen_at_start,
            "in_eval_mode_at_start": self.in_eval_mode_at_start,
            "in_eval_mode": [name for name, training in modes.items() if not training],
            "buffers": {
                name: buffer.detach().to("cpu", copy=True)
                for name, buffer in self.module.named_buffers()
                if (all_buffers if name in saved else digest(buffer) != self.unsaved_at_start.get(name))
            },
            "gradients": {
                name: dtensor.local(param.grad)
                for name, param in self.module.named_parameters()
                if gradients and param.grad is not None
            },
        }

    def load(self, state: State, taken: Container[int]) -> list[str]:
        """Returns the parameters that this run, unlike the saved one, starts with frozen or thawed.

        ``taken`` has the ids of generators to leave alone.
        """
        frozen, asked = set(state["frozen"]), set(self.frozen_at_start) ^ set(state["frozen_at_start"])
        for name, param in self.module.named_parameters():
            if name not in asked:
                param.requires_grad_(name not in frozen)
        in_eval_mode = set(state["in_eval_mode"])
        switched = set(self.in_eval_mode_at_start) ^ set(state["in_eval_mode_at_start"])
        for name, module in self.module.named_modules():
            if name not in switched:
                module.training = name not in in_eval_mode
            if name in state.get("tracking", {}):
                setattr(module, _TRACKING, state["tracking"][name])
        for name, generator in self._generators().items():
            if name in state["generators"] and id(generator) not in taken:
                randomness.set_state(generator, state["generators"][name])
        for name, value in state["buffers"].items():
            path, _, attribute = name.rpartition(".")
            owner = self.module.get_submodule(path)
            live = getattr(owner, attribute, None)
            if live is not None and (live.shape, live.dtype) == (value.shape, value.dtype):
                live.detach().copy_(value)
            else:
                owner.register_buffer(attribute, value.to(self.module.device, copy=True), persistent=False)
        return sorted(asked)

    def load_gradients(self, gradients: State) -> None:
        params = {
            name: p for name, p in self.module.named_parameters() if name in gradients and p.requires_grad
        }
        if any(gradients[name].shape != dtensor.local(param).shape for name, param in params.items()):
            raise Refused(
                "The weights are split over the ranks in another way now, and this checkpoint was taken "
                "between merged batches. Keep the blocks, or resume from one that follows an update."
            )
        if any(map(dtensor.is_distributed, params.values())):
            for name, param in params.items():
                param.grad = dtensor.from_local(gradients[name].to(param.device), param)
        elif params:
            # Through autograd, so that DDP learns that these parameters were used.
            values = [gradients[name].to(param.device) for name, param in params.items()]
            torch.autograd.backward(list(params.values()), values)
