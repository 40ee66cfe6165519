"""DDPStrategy's handling of processes, extended to a run that has only one."""

import inspect
import logging
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy
from torch import Tensor, nn
from torch.distributed.constants import default_pg_timeout
from torch.nn.parallel import DistributedDataParallel

from trainer.chain import Refused, Split
from trainer.chain.distributed.group import Ranks
from trainer.chain.errors import suggest
from trainer.engine.checkpoint.async_writer import AsyncWriter
from trainer.engine.checkpoint.io import CheckpointNotWritten, SafeCheckpointIO
from trainer.engine.checkpoint.sharded.load import open_folder, parameters_hidden
from trainer.engine.distributed.buffers import copy_from_first
from trainer.engine.distributed.network import choose_gloo_interface
from trainer.engine.lightning import internals


class _OneProcess(LightningEnvironment):
    """A run of its own, whatever a launcher's variables say about the other tasks of the job."""

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return 0


class ProcessStrategy(DDPStrategy):
    splits = Split.NOTHING
    """The most that any block divides among the ranks."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # One process never builds DDP, and so would never notice a misspelt argument.
        known = inspect.signature(DistributedDataParallel).parameters
        for name in self._ddp_kwargs.keys() - known.keys():
            choices = [
                *inspect.signature(type(self)).parameters,
                *inspect.signature(DDPStrategy).parameters,
                *known,
            ]
            raise Refused(f"{type(self).__name__} has no argument {name}. {suggest(name, choices)}")
        self._was_given_environment = self.cluster_environment is not None
        self.ranks = Ranks()
        self.writer: AsyncWriter | None = None
        """While this defers, ``save_checkpoint`` leaves the writing to it."""
        self._writing_ranks: Ranks | None = None
        self.requested_precision: Any = None
        self._told_alone = False
        self.uneven_batches = False
        """Whether the ranks' batches may differ in size at this moment."""

    @property
    def checkpoint_io(self) -> Any:
        return SafeCheckpointIO() if self._checkpoint_io is None else super().checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: Any) -> None:
        self._checkpoint_io = io

    @property
    def has_io_plugin(self) -> bool:
        return self._checkpoint_io is not None

    @property
    def broadcasts_buffers(self) -> bool:
        return self.world_size > 1 and self._ddp_kwargs.get("broadcast_buffers", True)

    @property
    def spawns(self) -> bool:
        """Whether the ranks end with each Trainer call, and the first process only waits for them."""
        return isinstance(self._launcher, internals.ReturningLauncher)

    def _configure_launcher(self) -> None:
        self.requested_precision = internals.requested_precision()
        if self.num_processes * self.num_nodes == 1:
            self._launcher = None
            if not self._was_given_environment and (self.world_size, self.global_rank) != (1, 0):
                # Lightning runs one device without a cluster environment, also under srun or torchrun.
                self.cluster_environment = _OneProcess()
        elif self._start_method == "popen":
            super()._configure_launcher()
        else:
            self._launcher = internals.ReturningLauncher(self, start_method=self._start_method)

    def setup_distributed(self) -> None:
        if self.world_size == 1:
            return
        super().setup_distributed()
        if self._timeout is not None and self._timeout != default_pg_timeout:
            # The default group, which DDP and FSDP use, may be older than this strategy.
            assert dist.group.WORLD is not None
            dist.group.WORLD.set_timeout(self._timeout)
        if self.ranks.size == 1:
            if self.num_nodes > 1 and dist.get_backend() == "nccl":
                assert self.cluster_environment is not None
                choose_gloo_interface(self.cluster_environment.main_address)
            # Also under gloo, which does not need it, so that CPU runs take the path that GPU runs take.
            host = dist.new_group(backend="gloo", timeout=self._timeout)
            self.ranks = Ranks(self.global_rank, self.world_size, host)
            self.ranks.timeout = self._timeout or self.ranks.timeout

    @property
    def splits_weights(self) -> bool:
        return self.splits == Split.WEIGHTS and self.world_size > 1

    def replicate(self, module: nn.Module) -> None:
        """Puts the module on the device, the same on all ranks, but for weights that a block will split."""
        if self.splits != Split.NOTHING and self.has_io_plugin:
            raise Refused(
                "A CheckpointIO plugin would not be used: each rank writes its own part. Remove it."
            )
        with parameters_hidden(module) if self.splits_weights else nullcontext():
            self.model_to_device()
            if self.world_size > 1:
                tensors = [*module.named_parameters(), *module.named_buffers()]
                copy_from_first(tensors, module, self.ranks)

    def wrap_in_ddp(self, fixed_buckets: bool) -> None:
        if fixed_buckets and not self._ddp_kwargs.get("static_graph"):
            # With this DDP never reorders its buckets, so sums round alike before and after a resume.
            self._ddp_kwargs.setdefault("find_unused_parameters", True)
        self.configure_ddp()
        if self._ddp_comm_hook is not None and self.root_device.type != "cuda":
            wrap = self._ddp_comm_wrapper or (lambda hook: hook)
            self.model.register_comm_hook(self._ddp_comm_state, wrap(self._ddp_comm_hook))  # type: ignore

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self.world_size > 1 and not self.ranks.collectives_disabled:
            super().barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return (
            super().broadcast(obj, src)
            if self.world_size > 1 and not self.ranks.collectives_disabled
            else obj
        )

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self.ranks.collectives_disabled and not self._told_alone and self.is_global_zero:
            self._told_alone = True
            logging.getLogger("trainer").warning(
                "The workers go at their own pace, so what a training batch logs is one worker's own, "
                "whatever sync_dist says."
            )
        if self.world_size == 1 or self.ranks.collectives_disabled:
            return tensor
        if isinstance(tensor, Tensor) and reduce_op in ("mean", "avg") and not tensor.is_floating_point():
            # Lightning rounds the mean of an integer down, and so miscounts samples.
            tensor = tensor.to(torch.get_default_dtype())
        return super().reduce(tensor, group, reduce_op)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if not self.ranks.needs_collective():
            return tensor
        if self.uneven_batches and group in (None, dist.group.WORLD):
            shapes = self.ranks.all_gather_object(tuple(tensor.shape))
            if len(set(shapes)) > 1:
                raise Refused(
                    "all_gather needs one shape on every rank, but evaluation counts each sample once, and "
                    f"so has {shapes}. Gather with a torchmetrics metric, or pass pad_evaluation=True to "
                    "ChainStrategy."
                )
        return super().all_gather(tensor, group, sync_grads)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        if self.has_io_plugin or not Path(checkpoint_path).is_dir():
            return super().load_checkpoint(checkpoint_path, weights_only)
        assert self.lightning_module is not None
        return open_folder(
            Path(checkpoint_path),
            self.ranks,
            weights_only is not False,
            self.lightning_module,
            self.splits_weights,
        )

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        writer = self.writer if self.writer is not None and self.writer.defers else None
        if self.splits != Split.NOTHING:
            self._save_folder(checkpoint, filepath, writer)
        elif writer is None:
            self._save_file(checkpoint, filepath, storage_options)
        elif self.is_global_zero:
            writer.write(partial(self.checkpoint_io.save_checkpoint, path=filepath), checkpoint)

    def _save_folder(self, checkpoint: dict[str, Any], filepath: Any, writer: AsyncWriter | None) -> None:
        from trainer.engine.checkpoint.sharded.save import own_part, write_folder

        part = own_part(checkpoint, filepath, self.ranks)
        if writer is None:
            write_folder(part, self.ranks)
            return
        if self._writing_ranks is None:
            # The writers' collectives must not mix with training's.
            group = dist.new_group(backend="gloo", timeout=self._timeout) if self.world_size > 1 else None
            self._writing_ranks = Ranks(self.ranks.rank, self.ranks.size, group)
        writer.write(partial(write_folder, ranks=self._writing_ranks), part)

    def _save_file(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any) -> None:
        failure = None
        try:
            super().save_checkpoint(checkpoint, filepath, storage_options)
        except CheckpointNotWritten as error:
            failure = error
        # The other ranks would wait for the first one until their timeout.
        shared = self.ranks.broadcast_object(failure)
        if shared is not None:
            raise failure or shared
