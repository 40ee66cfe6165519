"""Saves and restores what training changes in a module, but ``state_dict`` omits or has only for rank 0."""

import copy
from collections.abc import Container, Mapping
from typing import Any

import pytorch_lightning as pl
import torch
from torch import nn

from trainer.chain import Refused, randomness
from trainer.chain.distributed import dtensor
from trainer.chain.runtime import State
from trainer.engine.data.fingerprint import digest
from trainer.engine.lightning.internals import callbacks_of

# These attributes are not searched for generators.
_BOOKKEEPING = {*vars(nn.Module()), "trainer", "_trainer"}
_OUR_MODULES = __name__.partition(".")[0] + "."
_TRACKING = "track_running_stats"


def on_host(value: Any) -> Any:
    """Returns a CPU copy of a tensor that has values, and any other value as it is."""
    return value.detach().to("cpu", copy=True) if torch.is_tensor(value) and not value.is_meta else value


def copy_of_weights(module: nn.Module) -> State:
    """Returns a CPU copy of the module's ``state_dict``."""
    weights = module.state_dict()
    for name, value in weights.items():
        weights[name] = on_host(value) if torch.is_tensor(value) else copy.deepcopy(value)
    return weights


class ModuleState:
    """The module's random generators, frozen parameters, training modes, buffers and gradients.

    It is built at the start of a fit, so that it can tell what training has changed from what the user set.
    """

    def __init__(self, trainer: pl.Trainer) -> None:
        self.trainer = trainer
        self.module = trainer.lightning_module
        self.frozen_at_start = self._frozen()
        self.in_eval_mode_at_start = [name for name, part in self.module.named_modules() if not part.training]
        self.tracking_at_start = self._tracking()
        saved = self.module.state_dict().keys()
        self.non_persistent_at_start = {
            name: digest(buffer) for name, buffer in self.module.named_buffers() if name not in saved
        }

    def _frozen(self) -> list[str]:
        return [name for name, param in self.module.named_parameters() if not param.requires_grad]

    def _tracking(self) -> dict[str, bool]:
        """Returns whether each normalization layer updates its statistics, which fine-tuning switches."""
        parts = self.module.named_modules()
        return {name: vars(part)[_TRACKING] for name, part in parts if _TRACKING in vars(part)}

    def _generators(self) -> dict[str, Any]:
        """Returns the generators of the module, the callbacks and the data module, under stable names."""
        # Our own callbacks have none, but lead to much of the run, which each save would have to search.
        callbacks = [
            callback
            for callback in callbacks_of(self.trainer, pl.Callback)
            if not type(callback).__module__.startswith(_OUR_MODULES)
        ]
        owners: dict[str, Any] = dict(self.module.named_modules(prefix="module"))
        owners |= {f"callback.{callback.state_key}": callback for callback in callbacks}
        owners["data"] = self.trainer.datamodule  # type: ignore[attr-defined]
        return {
            f"{name}.{attribute}.{number}": generator
            for name, owner in owners.items()
            for attribute, value in getattr(owner, "__dict__", {}).items()
            if attribute not in _BOOKKEEPING
            for number, generator in enumerate(randomness.generators_in(value))
        }

    def save(self, modes: Mapping[str, bool], all_buffers: bool, gradients: bool) -> State:
        """Returns this rank's state.

        Args:
            modes: Whether each submodule is in training mode, by name.
            all_buffers: Whether to save the persistent buffers too. Others are saved if they have changed.
            gradients: Whether to save the gradients.
        """
        persistent = self.module.state_dict().keys()
        buffers = {}
        for name, buffer in self.module.named_buffers():
            if name in persistent:
                is_needed = all_buffers
            else:
                is_needed = digest(buffer) != self.non_persistent_at_start.get(name)
            if is_needed:
                buffers[name] = on_host(buffer)
        return {
            "generators": {name: randomness.get_state(value) for name, value in self._generators().items()},
            "frozen": self._frozen(),
            "tracking": dict(sorted(self._tracking().items() - self.tracking_at_start.items())),
            "frozen_at_start": self.frozen_at_start,
            "in_eval_mode_at_start": self.in_eval_mode_at_start,
            "in_eval_mode": [name for name, training in modes.items() if not training],
            "buffers": buffers,
            "gradients": {
                name: dtensor.local(param.grad)
                for name, param in self.module.named_parameters()
                if gradients and param.grad is not None
            },
        }

    def load(self, state: State, skipped_generators: Container[int]) -> list[str]:
        """Restores everything but the gradients. What the user has set differently for this run is kept.

        Args:
            state: What ``save`` returned.
            skipped_generators: The ids of the generators to leave alone.

        Returns:
            The parameters that are frozen at the start of only one of the two runs.
        """
        frozen = set(state["frozen"])
        changed_by_user = set(self.frozen_at_start) ^ set(state["frozen_at_start"])
        for name, param in self.module.named_parameters():
            if name not in changed_by_user:
                param.requires_grad_(name not in frozen)
        in_eval_mode = set(state["in_eval_mode"])
        switched_by_user = set(self.in_eval_mode_at_start) ^ set(state["in_eval_mode_at_start"])
        for name, module in self.module.named_modules():
            if name not in switched_by_user:
                module.training = name not in in_eval_mode
            if name in state.get("tracking", {}):
                setattr(module, _TRACKING, state["tracking"][name])
        for name, generator in self._generators().items():
            if name in state["generators"] and id(generator) not in skipped_generators:
                randomness.set_state(generator, state["generators"][name])
        for name, value in state["buffers"].items():
            path, _, attribute = name.rpartition(".")
            owner = self.module.get_submodule(path)
            live = getattr(owner, attribute, None)
            if live is not None and (live.shape, live.dtype) == (value.shape, value.dtype):
                live.detach().copy_(value)
            else:
                owner.register_buffer(attribute, value.to(self.module.device, copy=True), persistent=False)
        return sorted(changed_by_user)

    def load_gradients(self, gradients: State) -> None:
        """Restores the gradients that ``save`` returned, or refuses if they are sharded in another way."""
        params = {
            name: p for name, p in self.module.named_parameters() if name in gradients and p.requires_grad
        }
        if any(gradients[name].shape != dtensor.local(param).shape for name, param in params.items()):
            raise Refused(
                "The weights are split over the ranks in another way now, and this checkpoint was taken "
                "in the middle of gradient accumulation. Keep the blocks, or resume from one that follows "
                "an update."
            )
        if any(map(dtensor.is_distributed, params.values())):
            for name, param in params.items():
                param.grad = dtensor.from_local(gradients[name].to(param.device), param)
        elif params:
            # Through autograd, so that DDP learns that these parameters were used.
            values = [gradients[name].to(param.device) for name, param in params.items()]
            torch.autograd.backward(list(params.values()), values)
