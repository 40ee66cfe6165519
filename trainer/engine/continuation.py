"""Exact resume: what each rank saves about its place in the run, and how it returns there."""

from typing import Any

import pytorch_lightning as pl
import torch

from trainer.chain import Refused, randomness
from trainer.chain.chain import Chain
from trainer.chain.runtime import State
from trainer.engine import storable
from trainer.engine.checkpoint_io import read_in
from trainer.engine.data.fingerprint import digest
from trainer.engine.data.resumable import ALLOW_CHANGED_DATA
from trainer.engine.optimizer_state import hyperparameters
from trainer.engine.seams import results
from trainer.engine.seams.exact_loops import make_exact


class Continuation:
    def __init__(self, trainer: pl.Trainer, chain: Chain, allow_changed_data: bool) -> None:
        self.trainer, self.chain, self.allow_changed_data = trainer, chain, allow_changed_data
        self.ranks, self.say = chain.site.ranks, chain.site.say
        self.loop = make_exact(trainer)
        self.fingerprint = ""
        self.checkpoint: State | None = None
        self.saved: State | None = None
        self.same_ranks = True
        self._hyperparameters: list[list[State]] = []

    def state_dict(self) -> State:
        weights = self.chain.site.weights
        merging = self.chain.window.count > 0
        gradients = {
            name: p.grad for name, p in self.chain.site.module.named_parameters() if p.grad is not None
        }
        return storable.encode(
            {
                "position": self.loop.position(),
                "layouts": [loader.layout() for loader in self.loop.loaders],
                "fingerprint": self.fingerprint,
                "generators": [randomness.get_state(generator) for generator in self._generators()],
                "frozen": [name for name, weight in weights.items() if not weight.requires_grad],
                "window": self.chain.window.state_dict(),
                # Under manual optimization, only the module knows whether its gradients are spent.
                "gradients": gradients
                if merging or not self.trainer.lightning_module.automatic_optimization
                else {},
            }
        )

    def _generators(self) -> list[Any]:
        modules = self.chain.site.module.modules()
        return [
            value for module in modules for value in vars(module).values() if randomness.is_generator(value)
        ]

    def load(self, checkpoint: State) -> None:
        shares = [share.get("continuation") for share in checkpoint.get("chain", {}).get("ranks", [{}])]
        if shares[0] is None:
            self.say(
                "This checkpoint was written without exact_resume, so the data's position is not restored."
            )
            return
        self.same_ranks = len(shares) == self.ranks.size
        self.saved = storable.decode(read_in(shares[self.ranks.rank if self.same_ranks else 0]))
        if self.saved["window"]["count"] and not self.same_ranks:
            raise Refused(
                "trainer.devices cannot change, because this checkpoint was taken between merged batches. "
                "Keep it, or resume from a checkpoint that follows an update."
            )
        self.checkpoint = {
            key: checkpoint[key] for key in ("state_dict", "callbacks", "pytorch-lightning_version")
        }

    def before_fit(self) -> None:
        loop, saved = self.loop, self.saved
        loop.forget_restart()
        if saved is not None:
            loop.load_counters(saved["position"])
        loop.setup_data()
        own = getattr(self.trainer.datamodule, "fingerprint", None)  # type: ignore[attr-defined]
        prints = [loader.take_fingerprint() for loader in loop.loaders]
        self.fingerprint = digest(own() if callable(own) else prints)
        for caveat in dict.fromkeys(caveat for loader in loop.loaders for caveat in loader.caveats()):
            self.say(caveat)
        if self.chain.site.device.type == "cuda" and not torch.are_deterministic_algorithms_enabled():
            self.say(
                "Some CUDA kernels vary from run to run. For the same bits, set trainer.deterministic=true."
            )
        if saved is not None:
            self._return_to(saved)
        if not loop.resuming:
            self.checkpoint = None

    def _return_to(self, saved: State) -> None:
        loop, position = self.loop, saved["position"]
        loop.keep_reload_rhythm(position)
        self.trainer.strategy.last_step_skipped = position["skipped"]  # type: ignore[attr-defined]
        results.load_training_results(self.trainer, position["results"], self.same_ranks)
        self._place_loaders(saved)
        self._restore_generators()
        self._hyperparameters = [hyperparameters(optimizer) for optimizer in self.chain.optimizers]
        for name, weight in self.chain.site.weights.items():
            # What a callback thawed in an earlier epoch stays thawed.
            if name not in saved["frozen"] and not weight.requires_grad:
                weight.requires_grad_(True)
        self.chain.window.load_state_dict(saved["window"])
        params = dict(self.chain.site.module.named_parameters())
        gradients = {
            params[name]: grad.to(params[name].device) for name, grad in saved.pop("gradients").items()
        }
        trainable = [param for param in gradients if param.requires_grad]
        if trainable and self.same_ranks:
            # Through autograd, so that DDP learns that these parameters were used.
            torch.autograd.backward(trainable, [gradients[param] for param in trainable])

    def _place_loaders(self, saved: State) -> None:
        loop, positions = self.loop, saved["position"]["loaders"]
        # With another number of ranks, only the first is sure to see what it saw before.
        differs = saved["fingerprint"] != self.fingerprint and (self.same_ranks or self.ranks.rank == 0)
        reloads = self.trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        if self.ranks.combine([differs and not reloads], "max")[0] or len(positions) != len(loop.loaders):
            if not self.allow_changed_data:
                raise Refused(
                    f"The training data has changed since the checkpoint was written. {ALLOW_CHANGED_DATA}"
                )
            self.say("The training data has changed, so the run goes on with a new epoch.")
            loop.end_epoch_here()
            return
        left = []
        for loader, position, layout in zip(loop.loaders, positions, saved["layouts"], strict=True):
            moved = layout != loader.layout()
            if moved and not position["over"]:
                left.append(loader.batches_left(position))
            if not moved or position.get("shared"):
                loader.load(position)
        if left:
            loop.move_in_epoch(max(left))
            self.say(
                f"The epoch goes on from the samples consumed, with {max(left)} batches of the new size left."
            )

    def _restore_generators(self) -> None:
        assert self.saved is not None
        for generator, state in zip(self._generators(), self.saved["generators"], strict=False):
            randomness.set_state(generator, state)

    def after_epoch_start(self) -> None:
        """The hooks of a resumed epoch's start have run a second time: take back what they did twice."""
        checkpoint, self.checkpoint = self.checkpoint, None
        if checkpoint is None:
            return
        strategy: Any = self.trainer.strategy
        strategy.restore_weights(checkpoint["state_dict"])
        for optimizer, groups in zip(self.chain.optimizers, self._hyperparameters, strict=True):
            for group, values in zip(optimizer.param_groups, groups, strict=False):
                group.update(values)
        self.loop.restore_callbacks(checkpoint)
        self._restore_generators()
        assert self.saved is not None
        results.load_training_results(self.trainer, self.saved["position"]["results"], self.same_ranks)
