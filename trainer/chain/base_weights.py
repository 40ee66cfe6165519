"""Frozen weights that a checkpoint refers to by name and fingerprint, instead of holding them."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from trainer.chain import deferred
from trainer.chain.checksums import checksums
from trainer.chain.distributed import dtensor
from trainer.chain.errors import Refused
from trainer.chain.site import Site

_ATTRIBUTE = "_chain_base_weights"
_INITIAL_FILE = "_chain_initial_file"


@dataclass
class BaseWeights:
    """The frozen weights of a module as it was built. A block's ``convert`` makes this, and attaches it.

    A weight is left out of checkpoints only while it is unchanged. To know that, the engine calls ``watch``
    whenever it has moved, sharded or loaded the weights, and ``forget_changed`` before it does so again.
    """

    digests: dict[str, str]
    """A hash of each frozen parameter's original values, under each of its names in the converted module."""
    pretrained: dict[str, str]
    """Those of these names whose values are in a model's files, each with its hub name, folder or file."""
    initial_file: str | None = None
    """The source that a new build of the module does not read by itself: see ``note_initial_file``."""
    _watched: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """Where the pretrained weights come from."""
        return ", ".join(sorted(set(self.pretrained.values())))

    def attach(self, module: nn.Module) -> None:
        """Makes this the record of ``module``, the LightningModule."""
        setattr(module, _ATTRIBUTE, self)
        self.watch(dict(module.named_parameters()))

    def watch(self, weights: Mapping[str, Tensor]) -> None:
        """Takes this rank's present ``weights``, by name, to be the unchanged ones."""
        self._watched = _signatures({name: weights[name] for name in self.digests if name in weights})

    def forget_changed(self, weights: Mapping[str, Tensor]) -> None:
        """Stops referring to those of ``weights`` that have changed since ``watch``, as by unfreezing."""
        now = _signatures({name: weights[name] for name in self._watched if name in weights})
        self.forget([name for name, signature in self._watched.items() if now.get(name) != signature])

    def forget(self, names: Collection[str]) -> None:
        """Makes checkpoints hold the weights with these names."""
        # A tied weight has the same digest under each of its names.
        lost = {self.digests[name] for name in names if name in self.digests}
        self.digests = {name: digest for name, digest in self.digests.items() if digest not in lost}
        self.refer_only_to(self.digests)

    def refer_only_to(self, names: Collection[str]) -> None:
        """Makes checkpoints hold every weight but these."""
        self.pretrained = {name: source for name, source in self.pretrained.items() if name in names}

    def fingerprint(self, names: Collection[str]) -> str:
        """Returns one hash of the original values of the weights with these names."""
        text = "\n".join(f"{name} {self.digests.get(name)}" for name in sorted(names))
        return hashlib.sha256(text.encode()).hexdigest()

    def reference(self) -> dict[str, Any]:
        """Returns what a checkpoint holds, as ``chain.base``, in place of the pretrained weights."""
        return {
            "name": self.name,
            "fingerprint": self.fingerprint(self.pretrained),
            "weights": sorted(self.pretrained),
            "initial_file": self.initial_file if self.initial_file in self.pretrained.values() else None,
        }


def note_initial_file(module: nn.Module, path: str) -> None:
    """Says that ``module`` took its weights from ``path`` after it was built, before any conversion.

    A checkpoint may then refer to that file or folder, as ``chain.base.initial_file``. Whoever calls this
    must load it again, and call this again, before the module of such a checkpoint is converted.
    """
    setattr(module, _INITIAL_FILE, path)


def initial_file(module: nn.Module) -> str | None:
    """Returns the path that ``note_initial_file`` was given, if any."""
    return getattr(module, _INITIAL_FILE, None)


def base_of(module: nn.Module) -> BaseWeights | None:
    """Returns the record that a block has attached to ``module``, if there is one."""
    return getattr(module, _ATTRIBUTE, None)


def detach(module: nn.Module) -> None:
    """Removes the record, if there is one, from a module whose conversion is undone."""
    vars(module).pop(_ATTRIBUTE, None)


def state_without_base(site: Site) -> dict[str, Any]:
    """Returns the state dict of a running module, without the weights that checkpoints refer to."""
    state, base = dict(site.module.state_dict()), base_of(site.module)
    if base is None:
        return state
    base.forget_changed(site.weights)
    return {name: value for name, value in state.items() if name not in base.pretrained}


def referred_weights(checkpoint: Mapping[str, Any], module: nn.Module) -> dict[str, Tensor]:
    """Returns the module's own tensors for the weights that ``checkpoint`` refers to, by name.

    Args:
        checkpoint: Any checkpoint. One that holds all of its weights gives an empty result.
        module: The LightningModule, converted by the checkpoint's blocks.

    Raises:
        Refused: If the module's weights are not those that the checkpoint was trained on.
    """
    saved = checkpoint.get("chain", {}).get("base")
    if saved is None:
        return {}
    base = base_of(module)
    if base is None or base.fingerprint(saved["weights"]) != saved["fingerprint"]:
        other = f", from {base.name}," if base and base.name not in ("", saved["name"]) else ""
        raise Refused(
            f"The base model has changed. The checkpoint does not hold the frozen weights of {saved['name']} "
            f"but refers to them, by the fingerprint {saved['fingerprint'][:12]}, and the model's "
            f"weights{other} differ from those. Build the model from the same files and in the same type as "
            "in training, or start a new run."
        )
    own = module.state_dict()
    return {name: own[name] for name in saved["weights"] if name in own}


def _signatures(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """Returns for each weight a value that changes with this rank's part of it."""
    signatures: dict[str, Any] = {}
    in_memory = {}
    for name, weight in weights.items():
        part = dtensor.local(weight)
        if isinstance(part, deferred.Deferred):
            signatures[name] = part.snapshot().recipe
        elif type(part) in (Tensor, nn.Parameter) and not part.is_meta and part.layout == torch.strided:
            in_memory[name] = part
        else:
            signatures[name] = "no values"
    return signatures | dict(zip(in_memory, checksums(list(in_memory.values())).tolist(), strict=True))
